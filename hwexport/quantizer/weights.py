"""Rounds float weights.

With real calibration data, a layer is first refitted so that it gives the float model's results
from the inputs that the integer graph really delivers. Weights are then rounded a column at a time,
and the columns still to come make up for each error.
"""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.sums import Conv
from hwexport.ir.window import Geometry

_PATCH_ELEMENTS = 1 << 23
_MAX_PATCHES = 1 << 15
_BLOCK = 1152
_BATCH = 64
_RIDGES = 10.0 ** np.arange(-5, 3.1, 0.5)


def choose_steps(
    weights: Array, bits: int, energy: Array, unit: Array | None, digits: int
) -> Array:
    """A step for each row of `weights`, with the least error. `energy` weighs the columns.

    With a `unit`, a step is that times a power of two and an integer of `digits` bits.
    The rescale after the layer then needs no multiplier, or a very short one.
    """
    top = (1 << bits - 1) - 1
    full = np.maximum(np.maximum(weights.max(1) / top, -weights.min(1) / (top + 1)), 1e-300)
    shrinks = 2.0 ** (-np.arange(17) / 8) if bits < 7 else np.array([1.0, 0.9])
    candidates = full * shrinks[:, None]
    if unit is not None:
        fraction, exponent = np.frexp(candidates / unit)
        candidates = unit * np.ldexp(np.ceil(np.ldexp(fraction, digits)), exponent - digits)
    errors = [
        (np.square(weights - s * np.clip(np.rint(weights / s), -top - 1, top)) * energy).sum(1)
        for s in candidates[:, :, None]
    ]
    return np.asarray(candidates[np.argmin(errors, 0), np.arange(len(weights))])


def patches(op: Conv, samples: Array, fill: float) -> Array:
    """The inputs of randomly chosen results, as [group, result, tap and input], in sample order."""
    geometry = Geometry.of(op.window, samples.shape[1:])
    images = samples.reshape(-1, geometry.height, geometry.width, geometry.channels)
    shape = len(images), geometry.out_height, geometry.out_width
    total = int(np.prod(shape))
    count = min(total, _MAX_PATCHES, max(_PATCH_ELEMENTS // (geometry.taps * geometry.channels), 1))
    picks = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
    image, row, column = np.unravel_index(picks, shape)
    ys = geometry.y.taps(geometry.height)[row][:, :, None]
    xs = geometry.x.taps(geometry.width)[column][:, None, :]
    inside = (ys >= 0) & (ys < geometry.height) & (xs >= 0) & (xs < geometry.width)
    seen = images[image[:, None, None], ys % geometry.height, xs % geometry.width]
    taken = np.where(inside[..., None], seen.astype(np.float64), fill)
    grouped = taken.reshape(count, geometry.taps, op.groups, -1).transpose(2, 0, 1, 3)
    return grouped.reshape(op.groups, count, -1)


@dataclass(frozen=True)
class Examples:
    """What a layer gets from the integer graph, and what it should make of that."""

    inputs: Array  # [group, example, column]
    targets: Array  # [group, example, output]


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _correction(x: Array, miss: Array) -> Array:
    """The change of weights that best explains `miss`, damped as far as held-out rows advise."""
    cut = x.shape[1] * 3 // 4
    if cut < 8:
        return np.zeros((len(x), miss.shape[2], x.shape[2]))
    gram = _t(x[:, :cut]) @ x[:, :cut]
    levels, basis = np.linalg.eigh(gram)
    levels, typical = np.maximum(levels, 0), levels.mean(1)[:, None] + 1e-9
    pull, held = _t(basis) @ (_t(x[:, :cut]) @ miss[:, :cut]), x[:, cut:] @ basis
    left = [
        np.square(miss[:, cut:] - held @ (pull / (levels + r * typical)[..., None])).sum((1, 2))
        for r in _RIDGES
    ]
    ridge = _RIDGES[np.argmin(left, 0)] * typical[:, 0]
    gram += _t(x[:, cut:]) @ x[:, cut:] + 2 * ridge[:, None, None] * np.eye(x.shape[2])
    return _t(np.linalg.solve(gram, _t(x) @ miss))


def _round_with_feedback(w: Array, x: Array, lo: int, hi: int) -> Array:
    """Round `w` [group, output, column] so that its products with `x` change least."""
    gram, columns = _t(x) @ x, w.shape[2]
    energy = np.einsum("gii->gi", gram)
    order = np.argsort(-energy.sum(0), kind="stable")  # those that matter most have most helpers
    # The fewer the examples, the less their correlations can be trusted.
    trust = min(0.003 + 0.1 * columns / x.shape[1], 1)
    damping = trust * energy + (0.001 * energy.mean(1, keepdims=True) + 1e-9)
    gram = (gram + damping[:, None] * np.eye(columns))[:, order][:, :, order]
    spread = _t(np.linalg.cholesky(np.linalg.inv(gram)))
    spread = spread / np.einsum("gii->gi", spread)[:, :, None]
    w = _t(w[:, :, order]).copy()
    for start in range(0, columns, _BATCH):
        stop = min(start + _BATCH, columns)
        errors = np.zeros_like(w[:, start:stop])
        for i, column in enumerate(range(start, stop)):
            wanted = w[:, column] - (spread[:, None, start:column, column] @ errors[:, :i])[:, 0]
            w[:, column] = np.clip(np.rint(wanted), lo, hi)
            errors[:, i] = wanted - w[:, column]
        w[:, stop:] -= _t(spread[:, start:stop, stop:]) @ errors
    return _t(w)[:, :, np.argsort(order)]


def round_weights(w: Array, bits: int, examples: Examples | None) -> tuple[Array, Array]:
    """Codes for `w` [group, output, column], given in steps, and a bias for each output."""
    lo, hi = -(1 << bits - 1), (1 << bits - 1) - 1
    if examples is None:
        return np.clip(np.rint(w), lo, hi), np.zeros(w.shape[:2])
    means = examples.inputs.mean(1, keepdims=True)
    x, w = examples.inputs - means, w.copy()
    miss = examples.targets - examples.targets.mean(1, keepdims=True) - x @ _t(w)
    alive = w.any(2, keepdims=True)
    for block in np.array_split(np.arange(w.shape[2]), -(-w.shape[2] // _BLOCK)):
        part = x[:, :, block]
        fitted = w[:, :, block] + _correction(part, miss) * alive
        codes = _round_with_feedback(fitted, part, lo, hi)
        miss -= part @ _t(codes - w[:, :, block])
        w[:, :, block] = codes
    return w, examples.targets.mean(1) - (means @ _t(w))[:, 0]
