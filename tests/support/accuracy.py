"""Models that tempt a compiler into wrong numbers. Each function builds one."""

import numpy as np

from tests.support.builder import sqnr

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def normal(g, *shape, name="x"):
    return g.input(*shape, name=name, sampler=lambda n: g.rng.normal(0, 1, (n, *shape)))


def total(g, x):
    return g.op("ReduceSum", x, g.ints(-1))


def mean(g, x):
    return g.op("ReduceMean", x, axes=[-1])


def worst_channel(expected, found):
    """The least SQNR along axis 1 and the last axis of [sample, *shape]. Masked entries aside."""
    kept = np.abs(expected) < 1e8
    expected, found = expected * kept, found.reshape(expected.shape) * kept
    axes = {2, expected.ndim - 1}
    pairs = ((axis, index) for axis in axes for index in range(expected.shape[axis]))
    return min(sqnr(expected.take(i, axis), found.take(i, axis)) for axis, i in pairs)


@case
def logit_on_raw_pressure(g):
    w = np.array([[0, 0], [0.7, 0.5]])
    means = np.array([101325, 3])
    x = g.input(2, sampler=lambda n: g.rng.normal(means, 2, (n, 2)))
    return g.op("Softmax", g.op("Gemm", x, w, -w @ means, transB=1))


@case
def logits_that_are_all_far_down(g):
    return g.op("Softmax", g.op("Add", g.dense(normal(g, 8), 8, 4), [-4e4, -4e4, -4e4, -4e4]))


@case
def large_scores_beside_a_mask(g):
    keep = g.const(np.arange(6) < 4, bool)
    return g.op("Softmax", g.op("Where", keep, g.op("Add", normal(g, 6), 5e4), -1e9))


@case
def clipped_zscore(g):
    def spiky(n):
        return g.rng.normal(0, 1, (n, 256)) + 30 * (g.rng.random((n, 256)) < 0.01)

    x = g.input(256, sampler=spiky)
    centered = g.op("Sub", x, mean(g, x))
    spread = g.op("Sqrt", g.op("Add", mean(g, g.op("Mul", centered, centered)), 1e-5))
    z = g.op("Clip", g.op("Div", centered, spread), -5, 5)
    return g.op("Sub", z, mean(g, z))


def rbf_weights(g, guard):
    d = g.op("Sub", normal(g, 1, 8), g.rng.normal(0, 1, (16, 8)))
    distances = g.op("ReduceSum", g.op("Mul", d, d), g.ints(-1), keepdims=0)
    k = g.op("Exp", g.op("Mul", distances, -2))
    return g.op("Div", k, g.op(guard, total(g, k), 1e-8))


@case
def rbf_weights_with_epsilon(g):
    return rbf_weights(g, "Add")


@case
def rbf_weights_with_a_floor(g):
    return rbf_weights(g, "Max")


@case
def constant_batch_norm(g):
    g.opset = 13
    constants = g.rng.normal(1, 2, (1, 4, 16)), *g.rng.normal(0, 1, (3, 4))
    folded = g.op("BatchNormalization", *constants, g.rng.uniform(0.01, 0.3, 4), momentum=0.9)
    return g.op("Add", normal(g, 4, 16), folded)


@case
def constant_hardmax_and_pool(g):
    g.opset = 11
    image = g.rng.normal(0, 1, (1, 2, 5, 5))
    pooled = g.op("MaxPool", image, kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER")
    return g.op("Add", normal(g, 2, 3, 3), g.op("Add", pooled, g.op("Hardmax", pooled)))


@case
def detector_boxes_and_scores(g):
    h = g.relu(g.conv(normal(g, 3, 8, 8), 3, 16, pads=[1] * 4))
    boxes = g.op("Mul", g.op("Sigmoid", g.conv(h, 16, 4, (1, 1))), 640)
    scores = g.op("Sigmoid", g.op("Add", g.conv(h, 16, 5, (1, 1)), -2))
    return g.op("Reshape", g.op("Concat", boxes, scores, axis=1), g.ints(1, 9, 64))


@case
def masked_logits_output(g):
    mask = g.input(6, name="m", sampler=lambda n: np.arange(6) < g.rng.randint(2, 7, (n, 1)))
    return g.op("Add", g.dense(normal(g, 8), 8, 6), g.op("Mul", g.op("Sub", 1, mask), -1e9))


def table(g, count):
    """Age, income and a rate."""
    ages = g.rng.randint(18, 90, count)
    incomes = g.rng.lognormal(10.5, 0.5, count)
    return np.stack([ages, incomes, g.rng.normal(0.002, 0.0005, count)], 1)


@case
def raw_table(g):
    rows = table(g, 5000)
    x = g.input(3, sampler=lambda n: table(g, n))
    standard = g.op("Div", g.op("Sub", x, rows.mean(0)), rows.std(0))
    return g.dense(g.relu(g.dense(standard, 3, 32)), 32, 3)


@case
def regression_in_unlike_units(g):
    return g.op("Mul", g.dense(g.relu(g.dense(normal(g, 8), 8, 16)), 16, 3), [1e6, 1, 1e-3])


@case
def log_mel(g):
    def tones(n):
        phase = np.arange(1024) * g.rng.uniform(0.02, 0.3, (n, 1))
        tone = sum(np.sin(h * phase) / h**2 for h in (1, 2, 3))
        return (tone + g.rng.normal(0, 0.003, phase.shape)) * 10 ** g.rng.uniform(
            -2.5, -0.3, (n, 1)
        )

    x = g.input(1, 1024, sampler=tones)
    t = np.arange(128)
    k = np.arange(65)[:, None]
    waves = (f(2 * np.pi * k * t / 128) * np.hanning(128) for f in (np.cos, np.sin))
    re, im = (g.op("Conv", x, w[:, None], strides=[64]) for w in waves)
    bank = np.maximum(0, 1 - np.abs(k.T - np.linspace(2, 62, 16)[:, None]) / 4)
    power = g.op("Add", g.op("Mul", re, re), g.op("Mul", im, im))
    return g.op("Log", g.op("Add", g.op("Conv", power, bank[:, :, None]), 1e-6))
