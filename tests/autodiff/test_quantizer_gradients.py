"""`--grad` through a model's own quantizers: straight through, and zero where they clamp."""

import numpy as np
import pytest

import hwexport
from hwexport.frontend.operators.qonnx import QONNX
from tests.autodiff.test_gradient import differentiated
from tests.support.builder import Net, quantized, sqnr
from tests.support.targets import check_both

X = np.arange(-30, 30)[None, None] / 10 + 0.03


def qdq(g, x, scale, zero=0, dtype=np.int8, **attributes):
    operands = scale, g.const(zero, dtype)
    codes = g.op("QuantizeLinear", x, *operands, **attributes)
    return g.op("DequantizeLinear", codes, *operands, **attributes)


def quant(mode, bits=3, signed=1):
    settings = {"signed": signed, "narrow": 0, "rounding_mode": mode, "domain": QONNX[0]}
    return lambda g, x: g.op("Quant", x, 0.5, 0, bits, **settings)


def thresholds(*levels):
    return lambda g, x: g.op("MultiThreshold", x, [levels], out_scale=0.5, domain=QONNX[0])


def dynamic(g, x):
    codes, scale, zero = g.op("DynamicQuantizeLinear", x, results=3)
    return g.op("DequantizeLinear", codes, scale, zero)


QUANTIZERS = {  # each with the inputs that it does not clamp
    "int8": (lambda g, x: qdq(g, x, 0.01, 28), -1.565, 0.995),
    "uint8": (lambda g, x: qdq(g, x, 0.01, 0, np.uint8), -0.005, 2.555),
    "round": (quant("ROUND"), -2.25, 1.75),
    "floor": (quant("FLOOR"), -2, 2),
    "half up": (quant("HALF_UP"), -2.25, 1.75),
    "down": (quant("DOWN"), -2.5, 2),
    "up": (quant("UP"), -2, 1.5),
    "one bit": (quant("ROUND", 1, 0), -0.25, 0.75),
    "sign": (lambda g, x: g.op("BipolarQuant", x, 1.0, domain=QONNX[0]), -1, 1),
    "thresholds": (thresholds(0.25, 0.75, 1.25), -0.25, 1.75),
    "dynamic": (dynamic, -9, 9),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_gradient_passes_where_nothing_is_clamped(name, tmp_path):
    quantizer, lo, hi = QUANTIZERS[name]
    g = Net(name)
    weights = g.rng.uniform(1, 2, 60).astype(np.float32)
    y = g.op("Mul", quantizer(g, g.input(60)), weights, out="y")
    expected = weights * ((lo < X) & (hi > X))
    np.testing.assert_allclose(
        differentiated(g.model(y), "y:x", {"x": X})["grad_x"], expected, 1e-6
    )
    path = quantized(g.save(y, tmp_path), calib=X.repeat(8, 0), grad="y:x", bits=16)
    np.testing.assert_allclose(hwexport.run(path, X)["grad_x"], expected, atol=0.01)


def test_uneven_thresholds_are_refused(tmp_path):
    g = Net()
    path = g.save(g.op("Neg", thresholds(0, 1, 5)(g, g.input(4)), out="y"), tmp_path)
    with pytest.raises(hwexport.InputError, match=r"'MultiThreshold_0'.*uneven steps.*--outputs"):
        quantized(path, grad="y:x")


def test_a_quantized_network_keeps_its_outputs_and_gets_a_gradient(tmp_path):
    g = Net()
    first, second = g.rng.randint(-99, 99, (2, 6, 6))
    scales = g.rng.uniform(0.002, 0.004, 6).astype(np.float32)
    hidden = qdq(g, g.input(6, low=-1.2, high=1.2), 2.0**-7)
    hidden = g.op("MatMul", hidden, g.op("DequantizeLinear", g.const(first, np.int8), 2.0**-7))
    hidden = qdq(g, hidden, scales, np.zeros(6), np.uint8, axis=1)  # it is the ReLU too
    hidden = qdq(g, g.op("Tanh", hidden), 2.0**-7)
    weights = g.op("DequantizeLinear", g.const(second, np.int8), 2.0**-7)
    path = g.save(g.op("MatMul", hidden, weights, out="y"), tmp_path)
    calib, test = g.calibration_and_test()

    codes = np.rint(test["x"] * 128)
    steps = np.rint(codes.clip(-128, 127) @ first / 128**2 / scales)
    slope = np.cosh(steps.clip(0, 255) * scales) ** -2 * (steps == steps.clip(0, 255))
    expected = (second.sum(1) * slope) @ first.T / 128**2 * (codes == codes.clip(-128, 127))
    plain = hwexport.run(quantized(path, calib=calib, bits=16), test)
    found = hwexport.run(quantized(path, calib=calib, bits=16, grad="y:x"), test)
    np.testing.assert_allclose(found["y"], plain["y"], atol=1e-4)  # only the port rounds
    assert sqnr(expected, found["grad_x"]) > 55
    check_both(quantized(path, calib=calib, grad="y:x"))
