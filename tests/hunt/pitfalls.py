"""Steps that tempt a compiler into a wrong rewrite, or into one scale for all. See `rules.py`."""

import numpy as np

from tests.hunt.rules import RULES, rule


def total(m, x):
    return m.op("ReduceSum", x, axes=[x.rank - 1])


def mean(m, x):
    return m.op("ReduceMean", x, axes=[x.rank - 1])


@rule(2)
def nearly_a_softmax(m, x):
    x = m.within(m.ranked(x, max(x.rank, 1)), -4, 4)
    powers = m.op("Exp", m.op("Add", x, m.pick(0, 0, -6, -14)))
    guard = m.pick("Add", "Max")
    epsilon = m.pick(0, 1e-8, 1e-6, 1e-2)
    return m.op("Div", powers, m.op(guard, total(m, powers), epsilon))


@rule(2)
def nearly_a_normalization(m, x):
    x = m.ranked(x, max(x.rank, 1))
    centered = m.op("Sub", x, mean(m, x))
    variance = mean(m, m.op("Mul", centered, centered))
    spread = float(np.sqrt(variance.data.mean()))
    match m.pick("inside", "outside", "floored"):
        case "inside":
            divisor = m.op("Sqrt", m.op("Add", variance, 1e-3 * spread**2))
        case "outside":
            divisor = m.op("Add", m.op("Sqrt", variance), 0.05 * spread)
        case "floored":
            divisor = m.op("Max", m.op("Sqrt", variance), 0.8 * spread)
    z = m.op("Div", centered, divisor)
    if m.odds():
        z = m.op("Clip", z, min=-1.5, max=m.pick(1.2, 5.0))
        return m.op("Sub", z, mean(m, z))
    return z


@rule()
def softmax_with_a_large_bias(m, x):
    """The bias cancels the mean of the sums, and is no mask."""
    x = m.op("Add", m.within(m.ranked(x, 2), -2, 2), m.pick(3e3, 1e5))
    w = m.rng.uniform(0, 1, (3, x.shape[1])) * [[0], [1], [m.pick(0, 1)]]
    return m.op("Softmax", m.op("Gemm", x, w, -w @ x.data.mean((0, 1)), transB=1), axis=1)


@rule()
def float_mask(m, x):
    x = m.op("Mul", x, 9 / x.peak)
    mask = m.source(m.narrower(x.shape), "f4", "flags")
    # In a softmax's row that is masked throughout, -1e8 would leave onnxruntime no digits.
    constant = m.pick(-1e4, -1e4, -1e8)
    y = m.op("Add", x, m.op("Mul", m.op("Sub", 1, mask), constant))
    return m.op("Softmax", y, axis=m.axis(y)) if constant == -1e4 and m.odds(0.7) else y


@rule(2)
def scores_beside_boxes(m, x):
    boxes = m.op("Mul", x, m.pick(640, 1e5) / x.peak)
    scores = m.op("Sigmoid", m.within(m.twin(x), -6, 2))
    return m.op("Concat", *m.r.sample([boxes, scores], 2), axis=m.axis(x))


@rule(2)
def standardize(m, x):
    x = m.ranked(x, max(x.rank, 1))
    columns = x.data.reshape(-1, x.shape[-1]).astype(np.float64)
    spreads = np.where(columns.std(0) > 1e-5 * np.abs(columns).max(0), columns.std(0), x.peak)
    return m.op("Div", m.op("Sub", x, columns.mean(0)), spreads)


@rule()
def log_of_a_power(m, x):
    return m.op("Log", m.op("Add", m.op("Mul", x, x), m.pick(1e-3, 1e-6) * x.peak**2))


@rule(5)
def constant_subgraph(m, x):
    """Any other step, on a constant, so that it is folded."""
    x = m.ranked(x, max(x.rank, 1))
    constant = m.op("Identity", m.rng.normal(0, 1, m.pick([2, 6], [1, 4, 5], [1, 2, 5, 6])))
    y = m.cast(m.pick(*RULES)(m, constant), "f4")
    row = m.op("Reshape", y, m.ints(y.size))
    mixed = m.op("MatMul", row, m.rng.normal(0, x.peak / y.peak, (y.size, x.shape[-1])))
    return m.op("Add", x, mixed)
