"""Networks of whole numbers that are stored as floats have one exact result."""

import numpy as np
import pytest
from onnx import TensorProto

import hwexport
from hwexport.bundle.folder import read_hwx
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.targets import check_both


def whole_input(net, *shape, low=0, high=255, **settings):
    count = np.prod(shape)
    return net.input(
        *shape, sampler=lambda n: net.rng.randint(low, high + 1, n * count), **settings
    )


def network(reach, division, low=0, high=255):
    """Two layers in double precision, in which onnxruntime is exact too."""
    net = Net(f"{reach}{division}")
    x = whole_input(net, 6, low=low, high=high, dtype=np.float64)

    def const(value):
        return net.const(value, np.float64)

    for _ in range(2):
        weights = net.rng.randint(-reach, reach, (6, 6))
        weights[0] = -reach
        x = net.op("MatMul", x, const(weights))
        x = net.op("Mul", x, const(net.rng.randint(1000, 2000, 6)))
        x = net.op("Add", x, const(net.rng.randint(0, 200_000 * reach, 6)))
        divisor = 4096 * reach
        if division == "integer":
            x = net.op("Cast", x, to=TensorProto.INT64)
            x = net.op("Cast", net.op("Div", x, net.ints(divisor - 1)), to=TensorProto.DOUBLE)
        else:
            x = net.op(division, net.op("Div", x, const(divisor)))
        x = net.op("Clip", x, const(0), const(255))
    return net, net.op("MatMul", x, const(net.rng.randint(-reach, reach, (6, 3))))


@pytest.mark.parametrize("division", ["Floor", "Round", "integer"])
@pytest.mark.parametrize("reach", [2, 128, 32768])
@pytest.mark.parametrize("given", ["input_format", "calib"])
def test_exact_at_the_default_width(division, reach, given, tmp_path):
    net, y = network(reach, division)
    path = net.save(y, tmp_path)
    model = quantized(path, **{given: "uint8" if given == "input_format" else net.draw(50)})
    samples = net.draw(300)
    np.testing.assert_array_equal(hwexport.run(model, samples)[y], oracle(path, samples)[y])
    assert not read_hwx(model).warnings


def test_a_calibrated_port_has_room_for_unseen_integers(tmp_path):
    net, y = network(128, "Floor", 10, 90)
    path = net.save(y, tmp_path)
    model = quantized(path, calib=net.draw(50))
    samples = {"x": np.float64(net.rng.randint(-300, 300, (50, 1, 6)))}
    np.testing.assert_array_equal(hwexport.run(model, samples)[y], oracle(path, samples)[y])


def test_given_weight_bits_are_kept_to(tmp_path):
    net, y = network(2048, "Floor")
    model = read_hwx(quantized(net.save(y, tmp_path), calib=net.draw(50), weight_bits=6))
    weights = [node.op.weights for node in model.graph.nodes if node.op.weight_count]
    assert max(np.abs(w).max() for w in weights) <= 32


def test_fractions_in_the_samples_are_kept(tmp_path):
    net = Net("fractions")
    y = net.op("MatMul", net.input(6), net.rng.randint(-9, 9, (6, 3)))
    path = net.save(y, tmp_path)
    calib, samples = net.calibration_and_test()
    found = hwexport.run(quantized(path, calib=calib, bits=16), samples)
    assert sqnr(oracle(path, samples)[y], found[y]) > 60


def test_sums_past_64_bits_are_rounded_and_not_refused(tmp_path):
    net = Net("deep")
    x = whole_input(net, 6)
    for _ in range(6):
        x = net.op("MatMul", x, net.rng.randint(-2000, 2000, (6, 6)))
    path = net.save(x, tmp_path)
    calib, samples = net.calibration_and_test()
    found = hwexport.run(quantized(path, calib=calib, bits=16), samples)
    assert sqnr(oracle(path, samples)[x], found[x]) > 50


def test_a_convolution_on_both_targets(tmp_path):
    net = Net("convolution")
    weights = net.rng.randint(-300, 300, (2, 1, 3, 3))
    x = net.conv(whole_input(net, 1, 4, 4), 1, 2, w=weights, b=[5, -7], pads=[1] * 4)
    y = net.pool("MaxPool", net.op("Floor", net.op("Div", x, 48.0)), 2, 2)
    path = net.save(y, tmp_path)
    model = quantized(path, calib=net.draw(50))
    samples = net.draw(100)
    np.testing.assert_array_equal(hwexport.run(model, samples)[y], oracle(path, samples)[y])
    check_both(model)
