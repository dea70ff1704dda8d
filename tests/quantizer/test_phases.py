"""The quantizer's phases pass values to each other."""

import numpy as np
import pytest

from hwexport.compiler import compile_onnx
from hwexport.config.options import ModelOptions
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import Clip
from hwexport.ir.ops.reductions import Conv
from hwexport.quantizer.calibration import statistics
from hwexport.quantizer.formats.plan import plan_formats
from hwexport.quantizer.lowering.graph import lower
from hwexport.quantizer.settings import Settings
from tests.support.builder import Net


def test_a_plan_lowers_to_the_same_model_twice():
    generator = np.random.default_rng(0)
    builder = Builder()
    builder.origin = ("dense",)
    x = Value((4,))
    sums = builder.add(Conv(generator.normal(size=(3, 1, 4))), x)
    graph = builder.finish([x], [builder.add(Clip(np.array(0.0), np.array(np.inf)), sums)])
    model = Model(graph, (Port("x", "float32", (4,), (0,)),), (Port("y", "float32", (3,), (0,)),))
    samples = [generator.normal(size=(32, 4))]
    plan = plan_formats(model, statistics.Calibration(graph, samples, True), Settings(), {})

    first = lower(plan)
    second = lower(plan)
    codes = first.model.encode_arranged(samples)
    np.testing.assert_array_equal(run(first.model.graph, codes), run(second.model.graph, codes))
    assert [(x.name, x.format.bits) for x in second.layers] == [("x", 8), ("dense", 16)]
    assert second.used_statistics


def test_a_model_that_stays_exact_is_never_calibrated(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "calibrate", lambda *_: pytest.fail("it was calibrated"))
    g = Net()
    path = g.save(g.op("Mul", g.input(4), 3), tmp_path)
    assert compile_onnx(path, ModelOptions(input_format="int8")).model.warnings == ()
