"""Models that are quantized already keep their formats and their rounding."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import hwexport
from hwexport.frontend.operators.qonnx import QONNX
from tests.support.builder import Net, oracle, quantized
from tests.support.targets import check_both, check_spirv


def exact_results(g, outputs, folder, x, **options):
    report = hwexport.quantize(g.save(outputs, folder), folder / "model.hwx", **options)
    assert report["warnings"] == [], "a quantized model needs no calibration"
    return list(hwexport.run(folder / "model.hwx", x).values())


class Feed(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(({"x": x} for x in self.samples), None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_output_of_onnxruntimes_quantizer(form, per_channel, tmp_path):
    g = Net()
    a = g.op("LeakyRelu", g.conv(g.input(3, 6, 6), 3, 4, pads=[1] * 4), alpha=0.2)
    b = g.op("Mul", g.op("Sigmoid", g.conv(a, 4, 4, pads=[1] * 4, group=2)), a)
    x = g.op("Concat", g.op("Add", a, b), g.relu(g.conv(a, 4, 2, (1, 1))), axis=1)
    x = g.pool("AveragePool", g.pool("MaxPool", x, 2, 1), 3, 1)
    x = g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), 6, 8)
    model = g.model(g.op("Softmax", g.op("MatMul", x, 3 * g.weights(8, 5)), out="y"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 5]))
    onnx.save(model, tmp_path / "float.onnx")
    calib, test = g.calibration_and_test()
    quantization.quantize_static(
        tmp_path / "float.onnx",
        path := tmp_path / "model.onnx",
        Feed(calib["x"]),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,  # or onnxruntime's own sums saturate on some processors
    )
    assert hwexport.quantize(path, tmp_path / "model.hwx")["warnings"] == []
    difference = np.abs(hwexport.run(tmp_path / "model.hwx", test)["y"] - oracle(path, test)["y"])
    assert np.mean(difference < 1e-6) > 0.9
    assert difference.max() < 3 / 255
    check_both(tmp_path / "model.hwx")


@pytest.mark.parametrize("zero_point", [0, 1, -3, 4])
def test_requantizing_rounds_ties_to_even_before_the_zero_point(zero_point, tmp_path):
    g = Net()
    real = g.op("DequantizeLinear", g.input(256, dtype=np.int8), 0.25, g.const(1, np.int8))
    y = g.op("QuantizeLinear", real, 1.0, g.const(zero_point, np.int8))
    x = np.arange(-128, 128)[None]
    (found,) = exact_results(g, y, tmp_path, x)
    np.testing.assert_array_equal(found, np.rint((x - 1) / 4) + zero_point)


def test_integer_convolution_and_product(tmp_path):
    g = Net()
    x = g.input(2, 4, 5, dtype=np.uint8, low=0, high=255)
    zero = g.const(17, np.uint8)
    w = g.const(g.rng.randint(0, 256, (3, 2, 2, 2)), np.uint8)
    matrix = g.const(g.rng.randint(0, 256, (5, 2)), np.uint8)
    outputs = [
        g.op("ConvInteger", x, w, zero, g.const(130, np.uint8), pads=[1, 0, 0, 1]),
        g.op("MatMulInteger", x, matrix, zero, g.const([3, 200], np.uint8)),
    ]
    samples = g.draw(16)
    results = exact_results(g, outputs, tmp_path, samples)
    for found, expected in zip(
        results, oracle(tmp_path / "model.onnx", samples).values(), strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


ROUNDINGS = {
    "ROUND": [-2, -2, -1, 0, 0, 1, 2, 2],
    "FLOOR": [-3, -2, -2, -1, 0, 1, 1, 2],
    "CEIL": [-2, -1, -1, 0, 1, 2, 2, 3],
    "UP": [-3, -2, -2, -1, 1, 2, 2, 3],
    "DOWN": [-2, -1, -1, 0, 0, 1, 1, 2],
    "HALF_UP": [-3, -2, -1, -1, 1, 1, 2, 3],
    "HALF_DOWN": [-2, -1, -1, 0, 0, 1, 1, 2],
}


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_qonnx_rounding_mode(mode, tmp_path):
    g = Net()
    y = g.op(
        "Quant", g.input(10), 0.5, 0, 4, signed=1, narrow=1, rounding_mode=mode, domain=QONNX[0]
    )
    x = 0.5 * np.array([[-2.5, -1.5, -1.1, -0.5, 0.5, 1.1, 1.5, 2.5, -99, 99]])
    (found,) = exact_results(g, y, tmp_path, x)
    assert (2 * found[0]).tolist() == [*ROUNDINGS[mode], -7, 7]


@pytest.mark.parametrize("domain", QONNX)
def test_qonnx_operators_in_each_domain(domain, tmp_path):
    g = Net()
    x = g.op("IntQuant", g.input(5), 0.25, 3, 6, signed=0, narrow=0, domain=domain)
    outputs = [
        x,
        g.op("BipolarQuant", x, 0.7, domain=domain),
        g.op("Trunc", x, 0.25, 0, 6, 4, rounding_mode="FLOOR", domain=domain),
        g.op("Trunc", x, 0.25, 0, 6, 1.0, 3, rounding_mode="ROUND", signed=1, domain=domain),
    ]
    results = exact_results(g, outputs, tmp_path, np.array([[-2, -0.1, 0.125, 2.6, 20]]))
    expected = (
        [-0.75, 0, 0.25, 2.5, 15],
        [-0.7, 0.7, 0.7, 0.7, 0.7],
        [-0.25, 0, 0, 0.5, 3.75],
        [-1, 0, 0, 2, 3],
    )
    np.testing.assert_allclose(np.concatenate(results), expected, 1e-6)


def test_binary_convolution_pads_with_a_zero_that_has_no_code(tmp_path):
    g = Net()
    x = g.input(2, 4, 3, sampler=lambda n: g.rng.choice([-1, 1], (n, 24)))
    w = g.weights(3, 2, 3, 3)
    samples = g.draw(8)
    expected = oracle(g.save(g.op("Conv", x, 0.5 * np.sign(w), pads=[1] * 4), tmp_path), samples)
    g.nodes.clear()
    signs, weights = (g.op("BipolarQuant", t, s, domain=QONNX[0]) for t, s in ((x, 1.0), (w, 0.5)))
    (found,) = exact_results(g, g.op("Conv", signs, weights, pads=[1] * 4), tmp_path, samples)
    np.testing.assert_array_equal(found, *expected.values())
    check_both(tmp_path / "model.hwx")


def test_only_the_float_part_of_a_partly_quantized_model_is_calibrated(tmp_path):
    g = Net()
    format_ = g.const(0.02), g.const(100, np.uint8)
    hidden = g.op(
        "DequantizeLinear", g.op("QuantizeLinear", g.input(6), *format_), *format_, out="kept"
    )
    path = g.save([g.dense(g.relu(g.dense(hidden, 6, 5)), 5, 2), hidden], tmp_path)
    calib, test = g.calibration_and_test()
    report = hwexport.inspect(saved := quantized(path, calib=calib))
    assert [layer["name"] for layer in report["layers"]] == ["Gemm_2", "Gemm_4"]
    assert (report["inputs"][0]["scale"], report["inputs"][0]["zero_point"]) == (
        np.float32(0.02),
        100,
    )
    np.testing.assert_allclose(hwexport.run(saved, test)["kept"], oracle(path, test)["kept"], 1e-6)
    check_spirv(saved)
