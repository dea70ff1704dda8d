"""`--grad` through recurrent layers and loops."""

import numpy as np
import onnx
import pytest

import hwexport
from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import evaluate
from tests.autodiff.test_gradient import differentiated
from tests.support import recurrent
from tests.support.builder import Net, quantized, sqnr
from tests.support.recurrent import Body, layer
from tests.support.targets import check_both, check_webgpu


def stacked_layers():
    g, (y, _) = layer("GRU", batch=1)
    weights = (g.weights(1, 4, 4, fan_in=4) for _ in "WR")
    return g, g.op("RNN", g.op("Squeeze", y, g.ints(1)), *weights, results=2, hidden_size=4)[1:]


def late_state():
    """The input reaches one state only through another, and a third not at all."""
    g = Net("late")
    x = g.input(3, batch=4)
    b = Body(g, **dict.fromkeys(("a", "b", "c", "entry"), (np.float32, 3)))
    body = b.graph(b.op("Mul", "b", "c"), b.op("Sin", "entry"), b.op("Cos", "c"), "entry")
    return g, g.op("Scan", *g.weights(3, 3), x, results=4, body=body, num_scan_inputs=1)


CASES = {
    "LSTM": lambda: layer("LSTM", states=True, peepholes=True, direction="bidirectional"),
    "clipped LSTM": lambda: layer("LSTM", clip=0.7, input_forget=1, lengths=[5, 2]),
    "GRU": lambda: layer("GRU", states=True, lengths=True),
    "GRU, linear before reset": lambda: layer("GRU", linear_before_reset=1, direction="reverse"),
    "RNN": lambda: layer("RNN", activations=["Relu"]),
    "one step": lambda: layer("RNN", steps=1, states=True, activations=["Softsign"]),
    "stacked": stacked_layers,
    "late state": late_state,
    "filter": recurrent.filter_scan,
    "sliding": recurrent.sliding_loop,
    "image": recurrent.image_loop,
    "attending": recurrent.attending_loop,
}


def scored(g, outputs, weighted=True):
    """The output `y`, a sum over all of `outputs`."""
    ports = import_model(g.model(outputs)).outputs
    if weighted:
        outputs = [g.op("Mul", x.name, g.rng.normal(size=x.shape)) for x in ports]
    return g.op("Sum", *(g.op("ReduceSum", y, keepdims=0) for y in outputs), out="y")


def differences(model, sample, name):
    x = sample[name].astype(float)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape[1:])
    others = {k: v.repeat(x.size, 0) for k, v in sample.items()}
    plain = import_model(model)
    up, down = (evaluate(plain, others | {name: x + sign * nudges})["y"] for sign in (1, -1))
    return ((up - down) / 2e-6).reshape(x.shape)


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_of_each_input_matches_finite_differences(case, weighted):
    g, outputs = CASES[case]()
    model = g.model(scored(g, outputs, weighted))
    sample = g.draw(1)
    for name in (name for name, x in sample.items() if x.dtype.kind == "f"):
        found = differentiated(model, f"y:{name}", sample)[f"grad_{name}"]
        assert sqnr(differences(model, sample, name), found) > 100, name


@pytest.mark.parametrize(
    ("case", "bits", "decibels"),
    [("LSTM", 16, 55), ("GRU", 8, 25), ("filter", 16, 55), ("attending", 16, 50)],
)
def test_the_integer_gradient_is_near(case, bits, decibels, tmp_path):
    g, outputs = CASES[case]()
    path = g.save(scored(g, outputs), tmp_path)
    calib, test = g.calibration_and_test()
    expected = differentiated(onnx.load(path), "y:x", test)["grad_x"]
    found = hwexport.run(quantized(path, calib=calib, grad="y:x", bits=bits), test)["grad_x"]
    assert sqnr(expected, found) > decibels


def test_the_backward_scan_runs_on_every_target(tmp_path):
    g, outputs = layer("RNN", batch=1, steps=3)
    path = quantized(g.save(scored(g, outputs), tmp_path), calib=g.draw(32), grad="y:x")
    check_both(path)
    check_webgpu(path)
    hwexport.c(path, tmp_path / "c")
    assert hwexport.verify(tmp_path / "c", samples=8)["passed"]


def test_the_forward_steps_are_not_computed_again(tmp_path):
    g, outputs = layer("LSTM")
    path = g.save(outputs[0], tmp_path)
    both = hwexport.inspect(path, grad=f"{outputs[0]}:x")["macs"]
    assert both == 2 * hwexport.inspect(path)["macs"]


def test_two_outputs_share_one_scan():
    g, (y, last) = layer("GRU", states=True)
    total = g.op("ReduceSum", y, keepdims=0, out="y")
    model = g.model([total, last])
    sample = g.draw(1)
    found = differentiated(model, f"{last}:h", sample, "y:x")
    assert sqnr(differences(model, sample, "x"), found["grad_x"]) > 100
    assert sqnr(differentiated(model, f"{last}:h", sample)["grad_h"], found["grad_h"]) > 200
