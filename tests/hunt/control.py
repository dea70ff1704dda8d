"""Steps that branch at run time, mask a policy's logits or draw at random. See `rules.py`.

onnxruntime's generator cannot be followed, so each draw here has only one possible result.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.hunt.draft import Discard, value_info
from tests.hunt.rules import rule


def condition_on(m, x):
    """A condition that holds in about half of the samples."""
    if m.odds(0.3):
        return m.source([1] * m.pick(0, 1, 2), "?")
    peak = m.op("ReduceMax", x, keepdims=m.pick(0, 1))
    levels = np.unique(peak.data)
    if len(levels) < 2:
        raise Discard
    return m.op("Greater", peak, levels[len(levels) // 2 - 1 :][:2].mean())


@rule(2)
def run_time_branch(m, x):
    x = m.within(x, -4, 4)

    def body(side):
        steps = []
        y = x
        for name in m.each(m.pick(1, 2), "Tanh", "Abs", "Neg", "Sigmoid", "Relu", "Identity"):
            steps.append(helper.make_node(name, [y], [f"{side}{len(m.nodes)}_{len(steps)}"]))
            y = steps[-1].output[0]
        return helper.make_graph(steps, side, [], [value_info(y, x.data)])

    return m.op("If", condition_on(m, x), then_branch=body("then"), else_branch=body("else"))


def flags(m, shape, data):
    x = m.source(shape, "f4")
    if x.shape != tuple(shape):
        raise Discard
    x.data[:] = data
    return x


@rule()
def only_action(m, x):
    x = m.within(m.ranked(x, 2), -4, 4)
    rows, classes = x.shape
    mask = flags(m, x.shape, np.eye(classes)[m.rng.randint(classes, size=(len(x.data), rows))])
    logits = m.op("Sub", m.op("Mul", x, mask), m.op("Mul", m.op("Sub", 1, mask), 1e8))
    if m.odds():
        logits = m.op("LogSoftmax", logits, axis=1)
    kind = m.pick(TensorProto.INT32, TensorProto.INT64)
    return m.op("Multinomial", logits, sample_size=m.pick(1, 1, 3), dtype=kind)


@rule()
def certain_noise(m, x):
    value = m.pick(0.5, -2.0)
    name = m.pick("RandomNormal", "RandomUniform")
    settings = {"mean": value, "scale": 0.0, "low": value, "high": value}
    if m.odds() or not x.rank:
        return m.op("Mul", x, m.op(f"{name}Like", x, **settings))
    return m.op("Add", x, m.op(name, shape=list(x.shape), **settings))


@rule()
def certain_coin(m, x):
    """Two coins are compared, because onnxruntime's Bernoulli gives one with probability 1 - p."""
    coins = (m.op("Bernoulli", flags(m, x.shape, m.rng.random(x.data.shape) < 0.5)) for _ in "ab")
    return m.op("Mul", x, m.op("Abs", m.op("Sub", *coins)))
