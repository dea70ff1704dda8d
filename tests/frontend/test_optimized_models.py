"""Files that onnxruntime's optimiser and its dynamic and block quantizers have written."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.errors import Refusal
from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import evaluate
from hwexport.ir.ops.reductions import Conv
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.optimized import MS, attend, packed, rotary_tables
from tests.support.targets import check_both, check_spirv


def check_import(g, outputs, decibels=100):
    model = g.model(outputs)
    samples = g.draw(8)
    expected = oracle(model, samples)
    found = evaluate(import_model(model), samples)
    assert_close(expected, {k: found[k].astype(y.dtype) for k, y in expected.items()}, decibels)


def check_export(g, path, decibels, bits=16):
    calib, _ = g.calibration_and_test()
    saved = quantized(path, calib=calib, bits=bits)
    assert read_hwx(saved).error_report.reference == "onnxruntime"
    assert_close(oracle(path, calib), hwexport.run(saved, calib), decibels)
    return saved


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return path.with_name("optimized.onnx")


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def weight_sizes(saved):
    nodes = read_hwx(saved).graph.all_nodes()
    return [np.abs(node.op.weights).max() for node in nodes if isinstance(node.op, Conv)]


def test_output_of_the_optimiser(tmp_path):
    g = Net()
    x = g.op("HardSigmoid", g.conv(g.input(2, 4, 4), 2, 3), alpha=0.4, beta=0.3)
    x = g.op("Selu", g.dense(g.op("Flatten", x), 12, 4), alpha=1.2, gamma=0.7)
    y = g.op("Mul", g.op("MatMul", g.op("Transpose", x), x), 0.3)
    path = optimized(g.save(y, tmp_path))
    assert {"FusedConv", "FusedGemm", "FusedMatMul"} <= operators(path)
    check_export(g, path, 55)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.2, 0.7]),
        ("HardSigmoid", [0.6, 0.1]),
    ],
)
def test_fused_convolution_adds_before_its_activation(name, parameters):
    g = Net()
    x = g.input(2, 4, 3)
    settings = {"activation": name, "activation_params": parameters, "pads": [1] * 4}
    operands = x, g.weights(2, 2, 3, 3), g.bias(2), g.input(2, 4, 3, name="z")
    check_import(g, g.op("FusedConv", *operands, domain=MS, **settings))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 0) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, 1) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *((name, 2) for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh")),
    ],
)
def test_fused_gemm(name, count):
    g = Net()
    settings = dict([("activation_alpha", 0.3), ("activation_beta", 0.8)][:count])
    settings |= {"alpha": 1.5, "beta": 0.5, "transA": 1, "activation": name}
    operands = g.input(2, batch=5), g.weights(5, 3), g.bias(3)
    check_import(g, g.op("FusedGemm", *operands, domain=MS, **settings))


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul_transposes(flags):
    g = Net()
    names = "transA", "transB", "transBatchA", "transBatchB"
    settings = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    a, b = (g.input(3, 3, 3, batch=3, name=name) for name in "ab")
    check_import(g, g.op("FusedMatMul", a, b, alpha=0.5, domain=MS, **settings))


def dense_layers(g):
    hidden = g.relu(g.dense(g.input(6), 6, 5))
    branches = (g.op("MatMul", hidden, g.weights(3, 5).T) for _ in range(2))
    return g.op("Sub", *branches), {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}


def convolutions(g):
    hidden = g.relu(g.conv(g.input(2, 5, 4), 2, 4, pads=[1] * 4))
    return g.conv(hidden, 4, 2, group=2), {"ConvInteger"}


def lstm(g):
    weights = g.weights(2, 12, 4, fan_in=4), g.weights(2, 12, 3, fan_in=3), g.bias((2, 24))
    y = g.op("LSTM", g.input(2, 4, batch=3), *weights, hidden_size=3, direction="bidirectional")
    return y, {"DynamicQuantizeLSTM"}


def encoder(g):
    ids = g.input(4, dtype=np.int32, low=0, high=6)
    tables = g.weights(7, 8), g.weights(4, 8), "", 1 + g.bias(8), g.bias(8)
    x, _ = g.op("EmbedLayerNormalization", ids, "", *tables, epsilon=1e-5, domain=MS, results=2)
    y = g.op("Attention", x, g.weights(24, 8).T, g.bias(24), num_heads=2, domain=MS)
    return y, {"QEmbedLayerNormalization", "QAttention"}


def dynamically_quantized(g, y, folder, **settings):
    quantization.quantize_dynamic(
        g.save(y, folder),
        folder / "dynamic.onnx",
        reduce_range=True,  # or onnxruntime's own sums saturate on some processors
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT, "MatMulConstBOnly": False},
        **settings,
    )
    return folder / "dynamic.onnx"


@pytest.mark.parametrize("build", [dense_layers, convolutions, lstm, encoder])
@pytest.mark.parametrize(("kind", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_output_of_quantize_dynamic(build, kind, per_channel, tmp_path):
    g = Net()
    y, expected = build(g)
    settings = {"weight_type": quantization.QuantType[kind], "per_channel": per_channel}
    plain = dynamically_quantized(g, y, tmp_path, **settings)
    fused = optimized(plain)
    assert expected <= operators(fused)
    for path in (plain, fused) if build is dense_layers else (fused,):
        assert max(weight_sizes(check_export(g, path, 45))) <= 128


def test_dynamic_quantization_on_both_targets(tmp_path):
    g = Net()
    y = g.op("MatMul", g.input(2, 3), g.input(3, 2, name="other"))
    check_both(check_export(g, dynamically_quantized(g, y, tmp_path), 45))


def test_a_dynamic_format_follows_each_sample(tmp_path):
    g = Net()
    x = g.input(4)
    codes, scale, zero = g.op("DynamicQuantizeLinear", x, results=3)
    path = g.save([codes, zero, g.op("DequantizeLinear", codes, scale, zero)], tmp_path)
    rows = [[1, 2.2, 3, 4.1], [-3, -1.2, -2.4, -0.6], [0, 0, 0, 0], [-0.1, 0.23, 0.05, 0]]
    samples = {x: np.float32(rows)[:, None]}
    assert_close(oracle(path, samples), hwexport.run(quantized(path, calib=samples), samples), 60)


def test_silence_has_the_scale_one(tmp_path):
    g = Net()
    _, scale, _ = g.op("DynamicQuantizeLinear", g.input(2), results=3)
    samples = np.float32([[[0, 0]], [[-51, 25.5]]])
    found = hwexport.run(quantized(g.save(scale, tmp_path), calib=samples), samples)[scale]
    np.testing.assert_allclose(found, [1, 0.3], 1e-3)


def test_silence_costs_faint_samples_no_accuracy(tmp_path):
    g = Net()
    x = g.input(8, sampler=lambda n: g.rng.normal(0, 1e-3, (n, 8)) * g.rng.randint(0, 2, (n, 1)))
    y = g.op("Sub", *(g.op("MatMul", x, g.weights(3, 8).T) for _ in range(2)))
    plain = dynamically_quantized(g, y, tmp_path)
    for path in plain, optimized(plain):
        check_export(g, path, 50)


def nbits(g, inputs, bits, zeros, **settings):
    blocks = -(-inputs // 16)
    codes = g.rng.randint(0, 1 << bits, (3, blocks, 16))
    points = {
        "": "",
        "packed": g.const(packed(g.rng.randint(0, 1 << bits, (3, blocks)), bits), np.uint8),
        "fractions": g.const(g.rng.uniform(0, 3, (3, blocks))),
    }[zeros]
    order = settings.pop("order", "")
    scales = g.rng.uniform(-1, 1, (3, blocks)) / (1 << bits)
    operands = g.const(packed(codes, bits), np.uint8), scales, points, order, g.bias(3)
    shape = {"K": inputs, "N": 3, "bits": bits, "block_size": 16}
    return g.op("MatMulNBits", g.input(2, inputs), *operands, domain=MS, **shape, **settings)


@pytest.mark.parametrize("inputs", [9, 32, 40])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, "packed"), (4, ""), (4, "packed"), (4, "fractions"), (8, "packed")]
)
def test_block_formats(inputs, bits, zeros):
    g = Net()
    check_import(g, nbits(g, inputs, bits, zeros))


def test_blocks_of_reordered_inputs():
    g = Net()
    order = g.const(g.rng.permutation(48) // 16, np.int32)
    check_import(g, nbits(g, 48, 4, "", order=order))


def test_zero_points_count_where_onnxruntime_ignores_them(tmp_path):
    g = Net()
    order = np.arange(32) % 2
    zeros = g.const(packed(np.array([[3, 5]]), 4), np.uint8)
    operands = g.const(np.zeros((1, 2, 8)), np.uint8), [[1, 2]], zeros, g.const(order, np.int32)
    y = g.op("MatMulNBits", g.input(32), *operands, K=32, N=1, block_size=16, bits=4, domain=MS)
    samples = np.eye(32)[:, None]
    found = hwexport.run(quantized(g.save(y, tmp_path), calib=samples, bits=16), samples)[y]
    np.testing.assert_allclose(found.ravel(), np.where(order, -10, -3), 1e-3)


def test_block_weights_stay_narrow(tmp_path):
    g = Net()
    saved = check_export(g, g.save(nbits(g, 40, 4, "", accuracy_level=4), tmp_path), 40, bits=8)
    assert weight_sizes(saved) == [8]
    check_both(saved)


ATTENTIONS = {
    "prompt": {"tokens": 4, "held": 0, "total": 4, "lengths": (4, 4)},
    "padded prompt": {"tokens": 4, "held": 6, "total": 4, "lengths": (1, 4), "batch": 2},
    "growing cache": {"tokens": 1, "held": 4, "total": 5, "lengths": (5, 5)},
    "fixed cache": {"tokens": 1, "held": 6, "total": 6, "lengths": (1, 6), "batch": 2},
    "chunk": {"tokens": 2, "held": 6, "total": 6, "lengths": (2, 6)},
}


@pytest.mark.parametrize("sizes", ATTENTIONS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rotated": 16, "softcap": 0.7, "scale": 0.5, "joined": True},
        {"rotated": 16, "rotary_interleaved": 1, "channels": 32, "local_window_size": 2},
        {"rotated": 16, "positions": True, "smooth_softmax": 1},
        {"bias": True, "sink": True, "softcap": 2.0},
        {"causal": 0},
    ],
    ids=str,
)
def test_grouped_query_attention(sizes, settings):
    g = Net()
    check_import(g, attend(g, **ATTENTIONS[sizes], **settings))


def test_a_decoder_step(tmp_path):
    g = Net()
    settings = {"rotated": 16, "local_window_size": 2, "heads": (2, 1)}
    outputs = attend(g, tokens=1, held=3, total=3, lengths=(1, 3), **settings)
    check_spirv(check_export(g, g.save(outputs, tmp_path), 55), ["cpu"])


def test_a_cache_of_unknown_size_is_refused():
    g = Net()
    outputs = attend(g, **ATTENTIONS["chunk"])
    g.nodes[-1].input[6] = g.input(batch=None, name="total", dtype=np.int32)
    with pytest.raises(Refusal, match="--const total=VALUE"):
        import_model(g.model(outputs))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    g = Net()
    positions = g.input(3, name="positions", dtype=np.int64, low=0, high=8)
    settings = {"interleaved": interleaved, "domain": MS}
    partial = {"rotary_embedding_dim": 4, "num_heads": 2, **settings}
    flat = g.input(3, 12)
    heads = g.input(2, 3, 6, name="heads")
    outputs = [
        g.op("RotaryEmbedding", flat, positions, *rotary_tables(g, 9, 6), **settings),
        g.op("RotaryEmbedding", heads, g.ints(2), *rotary_tables(g, 9, 4), **partial),
    ]
    check_import(g, outputs)


def test_silence_costs_no_accuracy_in_a_loop(tmp_path):
    step = Net("step")
    codes, scale, zero = step.op("DynamicQuantizeLinear", step.input(8, name="row"), results=3)
    weights = step.const(step.rng.randint(0, 99, (8, 3)), np.uint8)
    sums = step.op("Cast", step.op("MatMulInteger", codes, weights, zero), to=1)
    body = step.model(step.op("Mul", sums, step.op("Mul", scale, 0.01))).graph
    g = Net()
    rows = [[[1e-3]], [[0]], [[1e-3]]]
    x = g.input(1, 8, batch=3, sampler=lambda n: g.rng.normal(0, 1, (n, 3, 1, 8)) * rows)
    y = g.op("Scan", x, body=body, num_scan_inputs=1, out="y")
    check_export(g, g.save(y, tmp_path), 45)
