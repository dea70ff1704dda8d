"""A slice of the hunt, what it has found so far, and proof that it can find things."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import hwexport
from hwexport.frontend.operators.activations import FUNCTIONS
from hwexport.ir import hwx
from tests.hunt import training
from tests.hunt.cases import Case, cut, draw
from tests.hunt.checks import Failure, check, compiled
from tests.hunt.draft import Draft
from tests.hunt.shrink import shrink
from tests.support.builder import oracle, sqnr

FOUND = sorted(Path(__file__).with_name("found").glob("*.npz"))


@pytest.mark.parametrize("seed", range(1, 18))
def test_random_model(seed, tmp_path):
    assert "vulkan" in check(draw(seed), tmp_path)


@pytest.mark.parametrize("number", range(2))
def test_random_training(number, tmp_path):
    assert "trained" in training.check(number, tmp_path)


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_what_once_failed(path, tmp_path):
    case = Case.load(path)
    assert len({*check(case, tmp_path)} - {"warned", "reloadable"}) == len(
        case.choices.keys() & {"spirv", "webgpu", "c", "verilog"}
    )


def test_eight_bits_serve_most_models(tmp_path):
    """The bound of `check` is loose at this width."""
    levels = []
    for case in map(draw, range(100, 116)):
        onnx.save(case.model, path := tmp_path / "model.onnx")
        (saved := tmp_path / "model.hwx").write_bytes(
            hwx.dumps(compiled(path, replace(case, choices={}), {}))
        )
        found = hwexport.run(saved, case.samples)
        levels += [sqnr(y, found[name]) for name, y in oracle(path, case.samples).items()]
    assert np.median(levels) > 40
    assert np.quantile(levels, 0.1, method="lower") > 20


def test_a_failure_shrinks_to_the_node_at_fault(tmp_path, monkeypatch):
    m = Draft(0, 64)
    x = m.source([1, 4], "f4")
    both = m.op("Add", m.op("Erf", m.op("Gemm", x, np.eye(4), np.ones(4))), m.relu(x))
    outputs = [m.op("Softmax", both), m.op("Neg", x)]
    values = {name: tensor.data for name, tensor in m.tensors.items()}
    case = cut(m.model(outputs), values, outputs, {"quantize": {"bits": 8}})
    monkeypatch.setitem(FUNCTIONS, "Erf", lambda x: np.tanh(x))
    with pytest.raises(Failure, match="too far from onnxruntime") as caught:
        check(case, tmp_path)
    small, _ = shrink(case, caught.value, tmp_path)
    small.save(tmp_path / "small.npz")
    assert [node.op_type for node in Case.load(tmp_path / "small.npz").model.graph.node] == ["Erf"]
