"""A slice of the hunt, what it has found so far, and proof that it can find things."""

from pathlib import Path

import pytest

from tests.hunt.cases import Case, draw
from tests.hunt.checks import check

FOUND = sorted(Path(__file__).with_name("found").glob("*.npz"))


@pytest.mark.parametrize("seed", range(1, 25))
def test_random_model(seed, tmp_path):
    assert "vulkan" in check(draw(seed), tmp_path)


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_what_once_failed(path, tmp_path):
    case = Case.load(path)
    assert len(check(case, tmp_path)) == len(case.choices.keys() & {"spirv", "verilog"})
