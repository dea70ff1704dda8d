"""How far a result may lie from the true one: as far as noise on every tensor moves it.

A fixed tolerance would be too tight behind a comparison or a steep function, and so too loose
everywhere else.
"""

import numpy as np

from hwexport.ir.interpreter import run
from hwexport.ir.movement import Movement

_RUNS = 8


def _whole(array):
    return np.array_equal(array, np.rint(array))


def _single(array):
    return np.array_equal(array, array.astype(np.float32)) and _whole(array * 2**16)


def spread(real, samples, level, exact=_whole):
    """Each output's greatest change, element by element, under noise of `level` times each tensor's
    peak. Tensors that are `exact` get none."""
    graph, clean, generator = real.graph, {}, np.random.default_rng(0)
    run(graph, real.arrange(samples), lambda x, a: clean.setdefault(x, []).append(a))
    clean = {x: np.concatenate(parts) for x, parts in clean.items()}

    def disturbed(x, array):
        truth = clean[x]
        if exact(truth) and np.abs(truth).max() > 0 and x not in graph.inputs:
            return array
        signs = generator.choice([-1.0, 1.0], (_RUNS // 2, *truth.shape))
        signs[0] = 1
        noise = level * np.abs(truth).max() * np.concatenate([*signs, *-signs])
        if (
            x in graph.inputs
            and next(p for p, v in zip(real.inputs, graph.inputs) if v is x).dtype[0] != "f"
        ):
            return array
        moved = array + noise
        # A function's operand must stay in its domain.
        return np.where(
            moved * np.sign(truth.min()) * (truth.min() * truth.max() >= 0) < 0, array, moved
        )

    with np.errstate(all="ignore"):
        noisy = {x: disturbed(x, np.concatenate([clean[x]] * _RUNS)) for x in graph.inputs}
        for node in graph.nodes:
            y = node.output
            array = node.op.evaluate(*(noisy[x] for x in node.inputs))
            array = np.broadcast_to(array, (_RUNS * len(clean[y]), *y.shape))
            noisy[y] = array if isinstance(node.op, Movement) else disturbed(y, array)
        changes = (noisy[y].reshape(_RUNS, *clean[y].shape) - clean[y] for y in graph.outputs)
        return real.restore(
            [np.nan_to_num(np.abs(c), nan=1e30, posinf=1e30).max(0) for c in changes]
        )
