"""The manual's commands work, and its links lead somewhere."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import hwexport
from hwexport.cli.commands import app
from tests.support.boards import plugged_in
from tests.support.builder import Net

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(text):
    lines = re.findall(r"^ *hwexport ([a-z]+ .*|tools)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def samples(here):
    g = Net()
    g.save(g.dense(g.relu(g.dense(g.input(6, batch="N"), 6, 4)), 4, 2), here)
    for name, arrays in zip(("calib", "test"), g.calibration_and_test()):
        np.savez(f"{name}.npz", x=arrays["x"][:, 0])
    return np.load("calib.npz")["x"]


def test_the_tutorial(samples, here):
    for arguments in commands("".join(blocks(ROOT / "docs/tutorial.md", "sh"))):
        with ExitStack() as stack:
            if "--serial" in arguments:
                port = stack.enter_context(plugged_in(here / "design"))
                arguments[arguments.index("--serial") + 1] = port
            done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    assert (here / "board.npz").read_bytes() == (here / "reference.npz").read_bytes()
    assert "Built for icebreaker" in (here / "design/report.html").read_text()
    assert b"\x7e\xaa\x99\x7e" in (here / "design/board/model.bin").read_bytes()  # the sync word
    hwexport.verilog("model.hwx", "design", board="icebreaker", baud=115200)
    assert not (here / "design/board/model.bin").exists(), "a stale bitstream was kept"
    assert "Bit-exact" in (here / "kernels/report.html").read_text()
    assert all(x in (here / "core/report.html").read_text() for x in ("Bit-exact", "Fits xc7z020"))


def test_the_python_example(samples):
    (code,) = blocks(ROOT / "docs/usage.md", "python")
    names = {"samples": samples}
    exec(code, names)
    assert [y.shape for y in names["results"].values()] == [(len(samples), 2)]


def test_every_other_command_has_flags_that_exist():
    group = get_command(app)
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    found = commands("\n".join(texts + [x.epilog for x in (group, *group.commands.values())]))
    assert {arguments[0] for arguments in found} == set(group.commands)
    for name, *arguments in found:
        group.commands[name].make_context(name, arguments)


def test_every_flag_is_in_the_reference():
    page = (ROOT / "docs/usage.md").read_text()
    for command in get_command(app).commands.values():
        for flag in (x.opts[0] for x in command.params if x.opts[0].startswith("-")):
            assert re.search(rf"{flag}\b", page), flag


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:hwexport|targets|sim|tests|benchmarks)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
