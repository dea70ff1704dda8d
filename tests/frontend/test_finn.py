"""FINN's operators and QONNX's channels-last ones, against their definitions in NumPy."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import hwexport
from hwexport.errors import Refusal
from hwexport.frontend.importer import import_model
from hwexport.frontend.operators.finn import CHANNELS_LAST, FINN
from hwexport.ir.interpreter import evaluate
from tests.support.builder import Net, oracle, quantized
from tests.support.targets import check_both

RNG = np.random.default_rng(0)
THRESHOLDS = {
    "one": [[0], [3]],
    "shared": [[-3, 40, 2]],
    "even": np.outer([3, 7], np.arange(-9, 11)),
    "thirds": np.outer([4, 10], np.arange(-9, 11)) / 3,
    "from a quantizer": np.outer([0.737, 3.1416], np.arange(-9, 11) + 0.5),
    "binary fractions": np.outer([0.5, 4], np.arange(-9, 11)),
    "repeated": [[5] * 4, [-2, -2, 9, 9]],
    "searched": RNG.integers(-120, 120, (2, 255)),
    "searched fractions": RNG.integers(-500, 500, (2, 21)) / 5,
    "infinite": [[-np.inf, 0, np.inf], [-3e38, 1, 3e38]],
}


def imported_result(g, y, samples):
    return evaluate(import_model(g.model(y)), samples)[y]


@pytest.mark.parametrize("name", THRESHOLDS)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_every_threshold_is_in_its_place(name, dtype, tmp_path):
    g = Net()
    thresholds = np.float32(THRESHOLDS[name])
    x = g.op("Cast", g.input(2, dtype=dtype), to=onnx.TensorProto.FLOAT)
    y = g.op("MultiThreshold", x, thresholds, out_scale=2.0, out_bias=-3.0, domain=FINN[0])
    values = np.arange(-128, 128).repeat(2).reshape(-1, 1, 2).astype(dtype)
    found = hwexport.run(quantized(g.save(y, tmp_path), calib=values), values)[y]
    np.testing.assert_array_equal(found, 2 * (values[..., None] >= thresholds).sum(-1) - 3)


@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [
        ((3, 3, 3), None, 1),
        ((3, 3, 3), "NHWC", 3),
        ((3, 3), "NCW", 1),
        ((3, 3), None, 2),
        ((3, 2), None, 1),
        ((3,), "NHWC", 1),
    ],
)
def test_the_channels_of_a_threshold(shape, layout, axis):
    g = Net()
    thresholds = np.float32(g.bias((3, 2)))
    y = g.op("MultiThreshold", g.input(*shape), thresholds, data_layout=layout, domain="finn")
    samples = g.draw(8)
    counts = (np.moveaxis(samples["x"], axis + 1, -1)[..., None] >= thresholds).sum(-1)
    np.testing.assert_array_equal(imported_result(g, y, samples), np.moveaxis(counts, -1, axis + 1))


def test_thresholds_for_other_channels_are_refused():
    g = Net()
    y = g.op("MultiThreshold", g.input(3), np.zeros((2, 1)), domain=FINN[0])
    with pytest.raises(Refusal, match="2 channels, not 3"):
        import_model(g.model(y))


def test_a_streamlined_network_is_exact_on_both_targets(tmp_path):
    g = Net()
    first = g.rng.randint(0, 2, (8, 3))
    thresholds = g.rng.randint(0, 9, (3, 17))
    second = np.array([[-128, 5], [127, 3], [1, -77]])
    x = g.op("MultiThreshold", g.input(1, 3, 2), [[0.1]], data_layout="NHWC", domain=FINN[1])
    window = {"kernel_size": [2, 2], "stride": [1, 1], "pad_amount": [1, 0, 0, 0]}
    x = g.op("Im2Col", x, input_shape="(1,1,3,2)", domain=FINN[1], **window)
    x = g.op("XnorPopcountMatMul", x, first, domain=FINN[1])
    x = g.op("MultiThreshold", x, thresholds, data_layout="NHWC", domain=FINN[1])
    x = g.op("MaxPoolNHWC", x, kernel_shape=[1, 2], domain=FINN[1])
    model = g.model(g.op("MatMul", x, g.const(second, name="second"), out="y"))
    note = model.graph.quantization_annotation.add(tensor_name="second")
    note.quant_parameter_tensor_names.add(key="finn_datatype", value="INT8")
    onnx.save(model, path := tmp_path / "model.onnx")

    samples = g.draw(32)["x"]
    bits = np.pad(samples[:, 0] >= np.float32(0.1), [(0, 0), (1, 0), (0, 0), (0, 0)])
    patches = np.moveaxis(sliding_window_view(bits, (2, 2), (1, 2)), 3, -1).reshape(32, 2, 8, 1)
    counts = ((patches == first).sum(2)[..., None] >= thresholds).sum(-1)
    found = hwexport.run(saved := quantized(path), samples)["y"]
    np.testing.assert_array_equal(found.reshape(32, 2), counts.max(1) @ second)
    check_both(saved)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_quantized_average_drops_low_bits(layout):
    g = Net()
    x = g.input(2, 2, 2, sampler=lambda n: g.rng.randint(-8, 8, (n, 8)))
    settings = {"kernel": 2, "stride": 2, "ibits": 4, "obits": 3, "signed": 1}
    y = g.op("QuantAvgPool2d", x, data_layout=layout, domain=FINN[0], **settings)
    samples = g.draw(16)
    sums = samples["x"].sum((3, 4) if layout == "NCHW" else (2, 3), keepdims=True)
    np.testing.assert_array_equal(imported_result(g, y, samples), sums // 8)


@pytest.mark.parametrize("domain", CHANNELS_LAST)
@pytest.mark.parametrize("lengths", [(7,), (6, 7)])
def test_channels_last_layers(domain, lengths):
    def build(domain):
        g = Net()
        rank = len(lengths)
        x = g.input(4, *lengths)
        w = g.weights(6, 2, *(3, 2)[:rank])
        if domain:
            x = g.op("Transpose", x, perm=[0, *range(2, rank + 2), 1])
            w = np.moveaxis(w, 1, -1)
        x = g.op("Conv", x, w, g.bias(6), group=2, pads=[1] * 2 * rank, domain=domain)
        x = g.op("BatchNormalization", x, *g.bias((3, 6)), 1 + g.bias(6), domain=domain)
        x = g.op("MaxPool", x, kernel_shape=[2] * rank, strides=[2] * rank, domain=domain)
        return g, g.op("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)]) if domain else x

    g, y = build("")
    samples = g.draw(4)
    expected = oracle(g.model(y), samples)[y]
    np.testing.assert_allclose(imported_result(*build(domain), samples), expected, atol=1e-6)
