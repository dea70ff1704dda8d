"""Families of models for `--reloadable`. Each draws other weights from another `Training`."""

import numpy as np

from tests.support.builder import Net


class Training(Net):
    """`gain` scales each layer's weights. With `dead`, that share of its channels is zero."""

    def __init__(self, name, gain=1.0, dead=0.0, untrained=False):
        super().__init__(name)
        self.gain = gain
        self.dead = dead
        self.untrained = untrained

    def weights(self, *shape, fan_in=None):
        w = super().weights(*shape, fan_in=fan_in) * self.gain
        w[self.rng.permutation(len(w))[: int(self.dead * len(w))]] = 0
        return w

    def bias(self, n):
        return super().bias(n) * (not self.untrained)

    def gains(self, n):
        return np.ones(n) if self.untrained else self.rng.uniform(-1.5, 1.5, n)

    def batch_norm(self, x, n):
        return self.op(
            "BatchNormalization", x, self.gains(n), self.bias(n), self.bias(n), np.ones(n)
        )

    def rows(self, x, n_in, n_out):
        return self.op("Add", self.op("MatMul", x, self.weights(n_out, n_in).T), self.bias(n_out))

    def fake_quantized(self, x, reach):
        zero = self.const(self.rng.randint(100, 156), np.uint8)
        scale = self.const(reach * self.rng.uniform(1, 1.2) / 100)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, scale, zero), scale, zero)

    def quantized(self, w):
        scale = np.abs(w).max() / 127
        return self.op("DequantizeLinear", self.const(np.rint(w / scale), np.int8), scale)


def trigger_cnn(g):
    h = g.op("Flatten", g.pool("MaxPool", g.relu(g.conv(g.input(1, 8, 8), 1, 4)), 2, 2))
    return g.dense(g.relu(g.dense(h, 36, 8)), 8, 3, out="y")


def residual(g):
    same = {"pads": [1] * 4}
    x = g.relu(g.batch_norm(g.conv(g.input(2, 4, 4), 2, 8, **same), 8))
    y = g.op("Clip", g.conv(x, 8, 8, group=8, **same), g.const(0), g.const(6))
    x = g.batch_norm(g.relu(g.op("Add", x, g.conv(y, 8, 8, (1, 1)))), 8)
    x = g.op("Concat", g.pool("AveragePool", x, 3, 1, [1] * 4), y, axis=1)
    return g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), 16, 4, out="y")


def tables(g):
    x = g.batch_norm(g.op("Tanh", g.dense(g.input(6), 6, 8)), 8)
    h = g.dense(x, 8, 8)
    h = g.op("PRelu", g.dense(g.op("Mul", h, g.op("Sigmoid", h)), 8, 8), g.gains(8) / 4)
    return g.op("Softmax", g.dense(h, 8, 4), out="y")


def attention(g):
    tokens = g.op("Gather", g.weights(12, 8, fan_in=1), g.input(4, low=0, high=11, dtype=np.int64))
    x = g.op("Add", tokens, g.bias(32).reshape(1, 4, 8))
    h = g.op("LayerNormalization", x, g.gains(8) / g.gain, g.bias(8))
    q, k, v = (g.rows(h, 8, 8) for _ in range(3))
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 1])), 8**-0.5)
    return g.op("Add", x, g.op("MatMul", g.op("Softmax", scores), v), out="y")


def recurrent(g):
    x = g.op("Transpose", g.input(4, 3), perm=[1, 0, 2])
    w, r = (g.weights(12, n)[None] for n in (3, 4))
    _, last = g.op("GRU", x, w, r / g.gain, g.bias(24)[None], hidden_size=4, results=2)
    return g.dense(g.op("Flatten", last), 4, 2, out="y")


def qdq(g):
    x = g.fake_quantized(g.input(2, 4, 4), 1)
    x = g.op("Conv", x, g.quantized(g.weights(4, 2, 3, 3)), g.bias(4), pads=[1] * 4)
    x = g.fake_quantized(g.relu(x), 2 * g.gain + 0.25)
    x = g.op("Conv", x, g.quantized(g.weights(4, 4, 3, 3)), g.bias(4), pads=[1] * 4)
    x = g.fake_quantized(g.op("Sigmoid", g.fake_quantized(x, 2 * g.gain**2 + 0.5)), 1)
    return g.op("Identity", x, out="y")


FAMILIES = trigger_cnn, residual, tables, attention, recurrent, qdq


def trained(family, folder, **training):
    """The model's path, and samples to calibrate and to test it on."""
    folder.mkdir(exist_ok=True)
    g = Training(f"{family.__name__} {training}", **training)
    return g.save(family(g), folder), *g.calibration_and_test()
