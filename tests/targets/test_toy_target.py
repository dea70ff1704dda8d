"""A new target in one file, which runs through the commands with no other change.

It compiles a model with one small input into a table of the outputs for every input code.
"""

import itertools

import numpy as np
import pytest
from typer.testing import CliRunner

import hwexport
from hwexport.bundle.manifest import Figure, Figures
from hwexport.cli.commands import app
from hwexport.commands.exporting import export
from hwexport.config.options import ExportOptions
from hwexport.ir.interpreter import run
from hwexport.report.section import Card, TargetSection
from hwexport.targets.base import Engine, Exported, Runner, Target
from hwexport.targets.table import TARGETS
from tests.support.builder import Net

TABLE = "truth.table"


class ToyOptions(ExportOptions):
    entry_bytes: int = 4


class ToyFigures(Figures):
    entries: Figure
    entry_bytes: Figure


class ToyRunner(Runner):
    def __init__(self, export):
        figures = export.manifest.design
        entries = np.frombuffer(export.read(TABLE), f"<i{figures.entry_bytes}")
        self.table = entries.reshape(figures.entries, -1)
        (self.port,) = export.manifest.inputs

    def run(self, inputs):
        digits = inputs[0].reshape(len(inputs[0]), -1) - self.port.min
        base = self.port.max - self.port.min + 1
        return [self.table[np.ravel_multi_index(digits.T, [base] * digits.shape[1])]]


class ToyTarget(Target):
    name = "toy"
    noun = "a truth table"
    engines = (Engine("lookup"),)
    options = ToyOptions
    figures = ToyFigures

    def export(self, model, options):
        (x,) = model.graph.inputs
        every = list(itertools.product(range(x.bounds.min, x.bounds.max + 1), repeat=x.size))
        (table,) = run(model.graph, [np.reshape(every, (-1, *x.shape))])
        figures = ToyFigures(entries=len(table), entry_bytes=options.entry_bytes)
        files = {TABLE: table.astype(f"<i{options.entry_bytes}").tobytes()}
        return Exported(files, figures, packings=[{}, {}])

    def is_data(self, name):
        return name == TABLE

    def open(self, export, engine, device):
        return ToyRunner(export)

    def summary(self, manifest, brief):
        yield f"{manifest.design.entries} entries"

    def report(self, manifest, read, results):
        return TargetSection("Truth table", [Card("Size", f"{len(read(TABLE))} bytes", [])])


@pytest.fixture
def folder(here, monkeypatch):
    monkeypatch.setitem(TARGETS, "toy", ToyTarget())
    g = Net()
    model = g.save(g.relu(g.dense(g.input(2), 2, 3)), here)
    (here / "toy.toml").write_text('entry-bytes = 8\ninput-format = "Q1.3"\nii = 5')
    export("toy", model, here / "out", {"config": here / "toy.toml"})
    return here / "out"


def test_it_runs_and_verifies_and_has_a_report(folder):
    samples = np.random.default_rng(0).uniform(-1, 0.8, (20, 1, 2))
    (found,) = hwexport.run(folder, samples).values()
    (expected,) = hwexport.run(folder, samples, on="reference").values()
    assert found.any()
    np.testing.assert_array_equal(found, expected)
    assert "256 entries" in CliRunner().invoke(app, ["inspect", str(folder)]).stdout
    assert "Bit-exact: 8 samples" in CliRunner().invoke(app, ["verify", str(folder)]).stdout
    page = (folder / "report.html").read_text()
    assert f"{256 * 3 * 8} bytes" in page
    assert "8 samples matched the reference on lookup" in page


def test_verify_finds_a_changed_entry(folder):
    table = bytearray((folder / TABLE).read_bytes())
    table[0] ^= 1
    (folder / TABLE).write_bytes(table)
    found = hwexport.verify(folder)
    assert (found["passed"], found["mismatches"] > 0) == (False, True)
    assert found["altered"] == [f"{TABLE}, byte 0: expected {table[0] ^ 1}, found {table[0]}"]


@pytest.mark.parametrize("command", ["bench", "tune", "synth"])
def test_a_command_that_it_lacks_is_refused(command, folder):
    with pytest.raises(hwexport.InputError, match=f"is a truth table. `hwexport {command}` does"):
        getattr(hwexport, command)(folder)


def test_a_release_without_the_target_says_so(folder, monkeypatch):
    monkeypatch.delitem(TARGETS, "toy")
    with pytest.raises(hwexport.InputError, match=r"export for 'toy'.*Upgrade"):
        hwexport.verify(folder)
