"""The examples' accuracy. `./dev bench examples` runs them whole, with both targets."""

import importlib
import json
from pathlib import Path

import onnx
import pytest

import hwexport
from tests.support.builder import Net, oracle, quantized, sqnr


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


def test_the_attention_block_reaches_40_db(example, tmp_path):
    attention = example("attention")
    onnx.save(model := attention.build(), tmp_path / "model.onnx")
    path = quantized(tmp_path / "model.onnx", calib=attention.draw(32, 1), bits=16)
    test = attention.draw(4, 2)
    assert sqnr(example("common").in_float(model, test)["y"], hwexport.run(path, test)["y"]) > 40


def test_the_forces_are_within_a_percent(example, tmp_path):
    potential = example("potential")
    onnx.save(model := potential.build(), tmp_path / "model.onnx")
    options = {"bits": 16, "grad": "energy:positions"}
    test = potential.draw(4, 2)
    path = quantized(tmp_path / "model.onnx", calib=potential.draw(64, 1), **options)
    assert sqnr(potential.slopes(model, test), hwexport.run(path, test)["grad_positions"]) > 40


def test_the_notebook_runs_with_a_stand_in_for_pytorch(here):
    """`./dev bench notebook` runs all of it, in Jupyter."""
    g = Net()
    image = g.pool("MaxPool", g.input(1, 16, 16, name="image"), 4, 4)
    model = g.model(g.dense(g.op("Flatten", image), 16, 4, out="scores"))
    notebook = json.loads((Path(__file__).parents[1] / "examples" / "pytorch.ipynb").read_text())
    names = {}
    for cell in (cell for cell in notebook["cells"] if cell["cell_type"] == "code"):
        assert not cell["outputs"], "outputs go stale, so none are committed"
        code = compile("".join(cell["source"]), cell["id"], "exec")
        if "pytorch" in cell["metadata"].get("tags", ()):
            scores = oracle(model, {"image": names["test_images"][:, None]})["scores"][:, 0]
            names |= {"model": model, "float_scores": scores}
        else:
            exec(code, names)
    assert sqnr(names["float_scores"], names["fpga_scores"]) > 30
    for export in "kernels", "core":
        assert "Bit-exact" in (names["work"] / export / "report.html").read_text()
