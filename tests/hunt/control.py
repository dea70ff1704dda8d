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


def hidden(m, *tensors):
    """Keep later steps from reading tensors that hold a mask, or that runtimes disagree on."""
    for x in tensors:
        del m.tensors[x]


@rule()
def only_action(m, x):
    x = m.within(m.ranked(x, 2), -4, 4)
    rows, classes = x.shape
    mask = flags(m, x.shape, np.eye(classes)[m.rng.randint(classes, size=(len(x.data), rows))])
    before = set(m.tensors)
    logits = m.op("Sub", m.op("Mul", x, mask), m.op("Mul", m.op("Sub", 1, mask), 1e8))
    if m.odds():
        logits = m.op("LogSoftmax", logits, axis=1)
    kind = m.pick(TensorProto.INT32, TensorProto.INT64)
    y = m.op("Multinomial", logits, sample_size=m.pick(1, 1, 3), dtype=kind)
    hidden(m, *(m.tensors.keys() - before - {y}))
    return y


@rule()
def certain_noise(m, x):
    whole = m.pick(2, -3)
    name = m.pick("RandomNormal", "RandomUniform")
    settings = {"mean": whole + 0.5, "scale": 0.02, "low": whole + 0.25, "high": whole + 0.75}
    if m.odds() or not x.rank:
        noise = m.op(f"{name}Like", x, **settings)
    else:
        noise = m.op(name, shape=list(x.shape), **settings)
    y = m.op(m.pick("Add", "Mul"), x, m.op("Floor", noise))
    hidden(m, noise)
    return y


@rule()
def certain_coin(m, x):
    """Two coins are compared, because onnxruntime's Bernoulli gives one with probability 1 - p."""
    coins = [m.op("Bernoulli", flags(m, x.shape, m.rng.random(x.data.shape) < 0.5)) for _ in "ab"]
    difference = m.op("Sub", *coins)
    y = m.op("Mul", x, m.op("Abs", difference))
    hidden(m, *coins, difference)
    return y
