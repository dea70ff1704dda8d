"""The examples' accuracy. `./dev bench examples` runs them whole, with both targets."""

import importlib
from pathlib import Path

import onnx
import pytest

import hwexport
from tests.support.builder import quantized, sqnr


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
