"""Steps that make tree ensembles, and integer layers that are stored as floats. See `rules.py`."""

import numpy as np

from tests.hunt.draft import Discard
from tests.hunt.rules import ML, maybe, rule
from tests.support.forests import AGGREGATES, MODES, grow, listed


def _trees(m, x):
    """Thresholds lie in the widest gaps between a feature's values, or on an input's own values.

    A computed feature needs a gap that the rounding of its tensor leaves open.
    """
    rows = x.data.reshape(-1, x.shape[-1]).astype(np.float64)
    is_input = x in {info.name for info in m.inputs}
    modes = MODES[:4]
    values = []
    for column in map(np.unique, rows.T):
        widest = np.argsort(-np.diff(column))[:3]
        widest = widest[np.diff(column)[widest] > (0 if is_input else x.peak / 64)]
        values.append((column[widest] + column[widest + 1]) / 2 if widest.size else [2 * x.peak])
    if is_input and np.array_equal(4 * rows, np.rint(4 * rows)):
        modes = MODES[:6]
        values = rows.T
    return [grow(m.rng, values, m.pick(1, 2, 3), modes) for _ in range(m.pick(1, 2, 5))]


@rule(2)
def tree_regressor(m, x):
    x = m.ranked(x, 2)
    targets = m.pick(1, 1, 2, 3)
    shared = m.odds()

    def vote(tree):
        return {i: m.rng.uniform(-1, 1) for i in (range(targets) if shared else [tree % targets])}

    return m.op(
        "TreeEnsembleRegressor",
        x,
        domain=ML,
        n_targets=targets,
        aggregate_function=m.pick(*AGGREGATES),
        post_transform=m.pick("NONE", "NONE", "LOGISTIC", "SOFTMAX"),
        base_values=maybe(m, m.rng.uniform(-1, 1, targets).tolist()),
        **listed(_trees(m, x), "target", vote),
    )


@rule(2)
def tree_classifier(m, x):
    x = m.ranked(x, 2)
    classes = m.pick(2, 2, 3, 4)
    voting = 1 if classes == 2 else classes
    least = m.pick(-1, 0)
    label, scores = m.op(
        "TreeEnsembleClassifier",
        x,
        results=2,
        domain=ML,
        classlabels_int64s=m.r.sample(range(-3, 9), classes),
        post_transform=m.pick("NONE", "LOGISTIC", "SOFTMAX"),
        base_values=maybe(m, m.rng.uniform(-1, 1, voting).tolist()),
        **listed(_trees(m, x), "class", lambda _: dict(enumerate(m.rng.uniform(least, 1, voting)))),
    )
    return m.pick(label, scores, scores)


@rule(1, takes=None)
def integer_layer(m, x):
    """As DORY writes it: whole weights, a multiplier, a division that rounds down, and a ReLU."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
        raise Discard
    reach = m.pick(1, 128, 1000)
    weights = m.rng.randint(-reach, reach, (x.shape[-1], m.pick(1, 3, 8)))
    sums = m.op("MatMul", m.cast(x, "f4"), weights)
    divisor = 2.0 ** np.ceil(np.log2(sums.peak / 64))
    return m.op("Relu", m.op("Floor", m.op("Div", m.op("Mul", sums, m.pick(1, 3)), divisor)))
