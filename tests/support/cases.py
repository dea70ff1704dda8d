"""Tiny models, each with one trait that has broken a model compiler."""

import numpy as np

CASES = {}


def case(build):
    """Register a function that fills in a `Net` and returns its output names."""
    CASES[build.__name__] = build
    return build


# Windows: padding, strides, dilation and groups


@case
def same_upper_stride2(g):
    """SAME_UPPER at stride 2 on an 8x7 image pads rows by (0, 1) and columns by (1, 1)."""
    return [g.conv(g.input(3, 8, 7), 3, 4, strides=[2, 2], auto_pad="SAME_UPPER", out="y")]


@case
def average_pool_divisor(g):
    """Two padded AveragePools of one input differ only in count_include_pad."""
    x = g.input(2, 5, 7, low=0.0)
    return [
        g.pool("AveragePool", x, 3, 2, [1] * 4, count_include_pad=0, out="excluding"),
        g.pool("AveragePool", x, 3, 2, [1] * 4, count_include_pad=1, out="including"),
    ]


@case
def grouped_conv(g):
    """A two-group Conv that is not depthwise feeds a depthwise one with multiplier 2."""
    x = g.relu(g.conv(g.input(4, 7, 6), 4, 6, group=2, pads=[1] * 4))
    return [g.conv(x, 6, 12, group=6, out="y")]


@case
def conv_transpose(g):
    """ConvTranspose keeps its output channels, of unequal gain, on weight axis 1."""
    gain = np.array([1.0, 0.5, 2.0, 0.25, 1.0]).reshape(1, 5, 1, 1)
    w = g.weights(3, 5, 3, 3, fan_in=12) * gain
    attrs = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    return [g.op("ConvTranspose", g.input(3, 4, 5), w, g.bias(5), out="y", **attrs)]


# Matrices, shapes and layouts


@case
def gemm_attributes(g):
    """Gemms use alpha, beta and both transB values on square weights that hide a mix-up."""
    x = g.op("Gemm", g.input(8), g.weights(8, 8), g.bias(8), alpha=0.6, beta=2.5, transB=1)
    return [g.op("Gemm", g.relu(x), g.weights(8, 8), g.bias((1, 8)), alpha=-1.7, beta=0.4, out="y")]


@case
def matmul_rank3(g):
    """A rank-3 activation meets a rank-2 weight, so the last axis is the channel axis."""
    x = g.op("MatMul", g.input(5, 6), g.weights(7, 6).T)
    return [g.op("Add", g.bias(7), x, out="y")]


@case
def flatten_after_conv(g):
    """A 4x3x5 feature map is flattened channel-first into a dense layer."""
    x = g.relu(g.conv(g.input(2, 5, 7), 2, 4))
    return [g.dense(g.op("Flatten", x, axis=1), 60, 6, out="y")]


@case
def dynamic_batch_reshape(g):
    """The batch is symbolic and Reshape's target comes from Shape, Gather, Unsqueeze, Concat."""
    x = g.relu(g.conv(g.input(2, 6, 5, batch="N"), 2, 3))
    n = g.op("Gather", g.op("Shape", x), g.const(0, np.int64), axis=0)
    n = g.op("Unsqueeze", n, g.const([0], np.int64))
    target = g.op("Concat", n, g.const([-1], np.int64), axis=0)
    return [g.dense(g.op("Reshape", x, target), 36, 5, out="y")]


@case
def concat_unequal(g):
    """Concat joins three tensors of unequal width and range, one a second graph input."""
    x = g.input(2, 4, 6)
    side = g.input(1, 4, 6, name="side", low=-0.25, high=0.25)
    signed = g.conv(x, 2, 5, (1, 1), w=2 * g.weights(5, 2, 1, 1))
    unsigned = g.relu(g.conv(x, 2, 3, pads=[1] * 4))
    return [g.op("Concat", signed, side, unsigned, axis=1, out="y")]


# Branching graphs


@case
def output_also_consumed(g):
    """A graph output also feeds later layers, and outputs are listed out of node order."""
    hidden = g.dense(g.input(10), 10, 6, out="hidden")
    return [g.dense(g.relu(hidden), 6, 3, out="y"), hidden]


@case
def long_skip(g):
    """A skip bypasses four padded Convs, so a streaming design must buffer over four rows."""
    skip = x = g.relu(g.conv(g.input(1, 12, 16), 1, 2, (1, 1), w=[[[[1.0]]], [[[-1.0]]]]))
    for _ in range(3):
        x = g.relu(g.conv(x, 2, 2, pads=[1] * 4, w=1.4 * g.weights(2, 2, 3, 3), b=[0.2, 0.2]))
    return [g.op("Add", g.conv(x, 2, 2, pads=[1] * 4), skip, out="y")]


# Number ranges


@case
def accumulator_overflow(g):
    """2048 same-signed, near-full-scale products add up, or cancel only at the very end."""
    n = 2048
    x = g.input(
        n, sampler=lambda k: g.rng.uniform(-0.9, 0.9, (k, 1)) + g.rng.uniform(-0.1, 0.1, (k, n))
    )
    halves = np.repeat([1.0, -1.0], n // 2)
    signs = np.stack([np.ones(n), -np.ones(n), halves, -halves])
    w = signs * g.rng.uniform(0.9, 1.0, (4, n)) * 2 / n
    return [g.op("Gemm", x, w, g.bias(4), transB=1, out="y")]


@case
def zero_point_padding(g):
    """A padded QDQ Conv reads uint8 with zero point 102, which is what padding must hold."""

    def dequantized(codes, dtype, scale):
        return g.op("DequantizeLinear", g.const(codes, dtype), scale, g.const(0, dtype))

    def requantized(x, scale, zero_point, out=None):
        params = g.const(scale), g.const(zero_point, np.uint8)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *params), *params, out=out)

    x_scale = np.float32(1.5 / 255)
    w_scale = np.float32(0.4 / 127)
    x = requantized(g.input(2, 5, 6, low=-0.6, high=0.9), x_scale, 102)
    w = dequantized(g.rng.randint(-127, 128, (3, 2, 3, 3)), np.int8, w_scale)
    b = dequantized(g.rng.randint(-9000, 9000, 3), np.int32, x_scale * w_scale)
    return [requantized(g.conv(x, 2, 3, w=w, b=b, pads=[1] * 4), 4.5 / 255, 120, out="y")]


@case
def softmax_close_logits(g):
    """Softmax sees logits that lie close together, so a coarse exp table changes the winner."""
    x = g.op("Gemm", g.input(12), 0.5 * g.weights(10, 12), 2 + g.bias(10), transB=1)
    return [g.op("Softmax", x, axis=-1, out="y")]


# File format


@case
def odd_names(g):
    """Names hold punctuation, digits or HDL keywords, and several collide once sanitised."""
    x = g.input(6, name="serving_default/input.1:0")
    w1 = g.const(g.weights(5, 6), name="fc-1.weight")
    w2 = g.const(g.weights(5, 6), name="fc_1.weight")
    a = g.relu(g.op("Gemm", x, w1, g.const(g.bias(5), name="17"), transB=1, out="wire"), out="a.b")
    b = g.op("Gemm", x, w2, g.const(g.bias(5), name="gr\u00f6\u00dfe 2"), transB=1, out="a/b")
    outputs = [g.op("Add", a, b, out="/head/Add_output_0"), g.op("Sub", a, b, out="output")]
    for node in g.nodes:
        node.ClearField("name")
    return outputs


@case
def external_data(g):
    """All weights live at offsets in model.onnx.data, next to the model."""
    g.external_data = True
    return [g.dense(g.relu(g.dense(g.input(16), 16, 12)), 12, 4, out="y")]
