"""Networks with seeded weights. Batch norms count as folded in."""

import numpy as np

RELU_GAIN = 2**0.5


def _conv(g, x, inputs, outputs, kernel=1, stride=1, group=1, gain=1.0):
    w = gain * g.weights(outputs, inputs // group, kernel, kernel)
    shape = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": group}
    return g.conv(x, inputs, outputs, (kernel, kernel), w, **shape)


def _classifier(g, x, channels):
    features = g.op("Flatten", g.op("GlobalAveragePool", x))
    return g.op("Gemm", features, g.weights(1000, channels).T, g.bias(1000))


def resnet18(g):
    x = g.relu(_conv(g, g.input(3, 224, 224), 3, 64, 7, 2))
    width = 64
    x = g.pool("MaxPool", x, 3, 2, [1] * 4)
    for channels in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = channels // width
        y = _conv(g, g.relu(_conv(g, x, width, channels, 3, stride)), channels, channels, 3)
        skip = x if stride == 1 else _conv(g, x, width, channels, 1, stride)
        x = g.relu(g.op("Add", y, skip))
        width = channels
    return _classifier(g, x, 512)


def mobilenetv2(g, relu6=True):
    def activated(x, *shape):
        if not relu6:
            return g.relu(_conv(g, x, *shape))
        return g.op("Clip", _conv(g, x, *shape, gain=RELU_GAIN), g.const(0), g.const(6))

    x = activated(g.input(3, 224, 224), 3, 32, 3, 2)
    width = 32
    stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1))
    for channels, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            inner = width if channels == 16 else 6 * width
            y = x if inner == width else activated(x, width, inner)
            y = _conv(g, activated(y, inner, inner, 3, stride, inner), inner, channels)
            x = g.op("Add", x, y) if (stride, width) == (1, channels) else y
            width = channels
    return _classifier(g, activated(x, width, 1280), 1280)


def resnet8(g, depth=1, width=1.0):
    """MLPerf Tiny's, with `depth` times its blocks and `width` times its channels."""
    widths = [round(n * width) for n in (16, 32, 64)]
    x = g.relu(_conv(g, g.input(3, 32, 32), 3, widths[0], 3))
    before = widths[0]
    for channels in (n for n in widths for _ in range(depth)):
        stride = 1 + (channels > before)
        y = g.relu(_conv(g, x, before, channels, 3, stride))
        y = _conv(g, y, channels, channels, 3, gain=depth**-0.5)
        skip = x if stride == 1 else _conv(g, x, before, channels, 1, stride)
        x = g.relu(g.op("Add", y, skip))
        before = channels
    return g.op("Softmax", g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), before, 10))


def chain(g, nodes):
    """Dense layers of two units, each of four nodes. They rotate, so the signal lasts."""
    x = g.input(2, low=2, high=4)
    for angle in g.rng.uniform(-0.3, 0.3, nodes // 4):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        x = g.op("Add", g.op("MatMul", x, turn), 3 - 3 * turn.sum(0))
        x = g.relu(g.op("BatchNormalization", x, [1, 1], [3, 3], [3, 3], [1, 1]))
    return x


def detector(g, size=160, width=16):
    """A single-shot detector with a feature pyramid: SiLU, residuals, upsampling and two heads."""

    def activated(x, *shape):
        y = _conv(g, x, *shape, gain=RELU_GAIN)
        return g.op("Mul", y, g.op("Sigmoid", y))

    x = activated(g.input(3, size, size), 3, width, 3, 2)
    levels = []
    for channels in (width * n for n in (2, 4, 8, 16)):
        x = activated(x, channels // 2, channels, 3, 2)
        y = activated(activated(x, channels, channels // 2), channels // 2, channels, 3)
        x = g.op("Add", x, y)
        levels.append((x, channels))
    x, channels = levels.pop()
    x = g.op("Concat", x, g.pool("MaxPool", x, 5, 1, [2] * 4), axis=1)
    x = activated(x, 2 * channels, channels)
    heads = []
    for skip, narrower in reversed(levels[1:]):
        x = g.op("Resize", activated(x, channels, narrower), "", [1, 1, 2, 2], mode="nearest")
        x = activated(g.op("Concat", x, skip, axis=1), 2 * narrower, narrower, 3)
        channels = narrower
        heads.append(_conv(g, x, channels, 75))
    return heads


def encoder(g, tokens=64, width=128, heads=4, depth=2):
    """A transformer encoder with layer normalisation after each block."""

    def linear(x, inputs, outputs):
        return g.op("Add", g.op("MatMul", x, g.weights(outputs, inputs).T), g.bias(outputs))

    def by_head(x, *axes):
        parts = g.op("Reshape", linear(x, width, width), g.ints(1, tokens, heads, -1))
        return g.op("Transpose", parts, perm=axes)

    def normalised(x, y):
        return g.op("LayerNormalization", g.op("Add", x, y), 1 + g.bias(width), g.bias(width))

    x = g.input(tokens, width)
    for _ in range(depth):
        scores = g.op("MatMul", by_head(x, 0, 2, 1, 3), by_head(x, 0, 2, 3, 1))
        shares = g.op("Softmax", g.op("Mul", scores, (width / heads) ** -0.5))
        mixed = g.op("Transpose", g.op("MatMul", shares, by_head(x, 0, 2, 1, 3)), perm=(0, 2, 1, 3))
        x = normalised(x, linear(g.op("Reshape", mixed, g.ints(1, tokens, width)), width, width))
        x = normalised(x, linear(g.relu(linear(x, width, 4 * width)), 4 * width, width))
    return x


def _per_row(g, x, inputs, outputs):
    product = g.op("MatMul", x, g.weights(inputs, outputs, fan_in=inputs))
    return g.op("Add", product, g.bias(outputs))


def trigger_mlp(g):
    x = g.relu(g.dense(g.input(16), 16, 32))
    return g.dense(g.relu(g.dense(x, 32, 16)), 16, 5)


def trigger_cnn(g):
    x = g.pool("MaxPool", g.relu(g.conv(g.input(1, 8, 8), 1, 4)), 2, 2)
    return g.dense(g.relu(g.dense(g.op("Flatten", x), 36, 8)), 8, 3)


def deep_sets(g):
    """Sixteen particles of three features."""
    x = g.relu(_per_row(g, g.input(16, 3), 3, 8))
    x = g.op("ReduceMean", g.relu(_per_row(g, x, 8, 8)), axes=[1], keepdims=0)
    return g.dense(g.relu(g.dense(x, 8, 16)), 16, 5)


def radio(g):
    """A 1-D CNN on 1,024 I/Q samples."""
    x = g.relu(g.conv(g.input(2, 1024), 2, 8, (5,), pads=[2, 2]))
    x = g.relu(g.conv(x, 8, 8, (3,), pads=[1, 1]))
    return g.conv(x, 8, 2, (3,), pads=[1, 1])
