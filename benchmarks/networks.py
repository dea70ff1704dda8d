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


def mobilenetv2(g):
    def activated(x, *shape):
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
