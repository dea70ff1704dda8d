"""Rounds float weights.

With real calibration data, a layer is first refitted so that it gives the float model's results
from the inputs that the integer graph really delivers. Weights are then rounded a column at a time,
and the columns still to come make up for each error.
"""

import math
from dataclasses import dataclass

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import Geometry

NARROW = 6
"""Up to this width, weights repay a wider search."""

_PATCH_ELEMENTS = 1 << 23
_MAX_PATCHES = 1 << 15
_BLOCK = 1152
_BATCH = 64
_RIDGES = 10.0 ** np.arange(-5, 3.1, 0.5)
_SEARCH_WORK = 2e9
_MAX_TRIALS = 24
_SWEEPS = 3
_JUDGED_COLUMNS = 640
_JUDGED_ELEMENTS = 1 << 20
_JUDGED_OUTPUTS = 64
_FEWEST_EXAMPLES = 11
_DOUBLE_WORK = 1e9
"""Past this many MACs over all examples, a narrow layer is fitted in single precision."""
_SINGLE_BITS = 10


def _code_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def candidate_steps(
    weights: Array, bits: int, energy: Array, unit: Array | None, digits: int
) -> Array:
    """Steps for the rows of `weights`, as [rank, row], best first. `energy` weighs the columns.

    With a `unit`, a step is that times a power of two and an integer of `digits` bits.
    The rescale after the layer then needs no multiplier, or a very short one.
    """
    lo, hi = _code_range(bits)
    full = np.maximum(np.maximum(weights.max(1) / hi, weights.min(1) / lo), 1e-300)
    shrinks = 2.0 ** (-np.arange(-4, 32) / 16) if bits <= NARROW else np.array([1.0, 0.9])
    steps = full * shrinks[:, None]
    if unit is not None:
        fraction, exponent = np.frexp(steps / unit)
        steps = unit * np.ldexp(np.ceil(np.ldexp(fraction, digits)), exponent - digits)
    errors = [
        (np.square(weights - s * np.clip(np.rint(weights / s), lo, hi)) * energy).sum(1)
        for s in steps[:, :, None]
    ]
    return np.take_along_axis(steps, np.argsort(errors, 0, kind="stable"), 0)


def patches(op: Conv, samples: Array, pad_value: float, bits: int) -> Array:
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
    single = bits <= _SINGLE_BITS and count * op.weights.size > _DOUBLE_WORK
    taken = seen.astype(np.float32 if single else np.float64)
    taken[~inside] = pad_value
    grouped = taken.reshape(count, geometry.taps, op.groups, -1).transpose(2, 0, 1, 3)
    return np.asarray(grouped.reshape(op.groups, count, -1))


@dataclass(frozen=True)
class Examples:
    """What a layer gets from the integer graph, and what it should make of that."""

    inputs: Array  # [group, example, column]
    targets: Array  # [group, example, output]


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _surprise(x: Array) -> Array:
    """The energy of one full-scale value. A column that was quiet may yet get one."""
    return np.asarray(np.maximum(x.max((1, 2)), -x.min((1, 2))) ** 2 + 1e-9)


def _best_ridge(x: Array, miss: Array) -> Array:
    """The damping that held-out rows advise, relative to a column's typical energy.

    It depends on the examples for each column, so a large layer is judged by a part of both.
    """
    part = math.ceil(math.sqrt(x[0].size / _JUDGED_ELEMENTS))
    part = min(max(part, ceil_div(x.shape[2], _JUDGED_COLUMNS)), x.shape[1] // _FEWEST_EXAMPLES)
    x = np.ascontiguousarray(x[:, ::part, : ceil_div(x.shape[2], part)])
    miss = np.ascontiguousarray(miss[:, ::part, :: ceil_div(miss.shape[2], _JUDGED_OUTPUTS)])
    cut = x.shape[1] * 3 // 4
    levels, basis = np.linalg.eigh(_t(x[:, :cut]) @ x[:, :cut])
    levels, typical = np.maximum(levels, 0), np.abs(levels).mean(1)[:, None] + 1e-9
    pull = _t(basis) @ (_t(x[:, :cut]) @ miss[:, :cut])
    held_out = x[:, cut:] @ basis
    left = []
    for ridge in _RIDGES.tolist():
        explained = held_out @ (pull / (levels + ridge * typical)[..., None])
        left.append(np.square(miss[:, cut:] - explained).sum((1, 2)))
    return np.asarray(1.5 * _RIDGES[np.argmin(left, 0)])


def _plus_diagonal(matrices: Array, diagonals: Array) -> Array:
    total = matrices.copy()
    np.einsum("gii->gi", total)[:] += diagonals
    return total


def _correction(x: Array, gram: Array, miss: Array, ridge: Array) -> Array:
    """The change of weights that best explains `miss`, by ridge regression."""
    damping = ridge * np.einsum("gii->gi", gram).mean(1) + _surprise(x) / 2
    damped = _plus_diagonal(gram, damping[:, None])
    pull = _t(x) @ miss
    if len(x) > 1 or x.dtype == np.float64:
        return _t(np.linalg.solve(damped, pull))
    from scipy.linalg import lu_factor, lu_solve  # NumPy would solve in double precision

    return _t(lu_solve(lu_factor(damped[0], check_finite=False), pull[0], check_finite=False)[None])


def _damped(x: Array, gram: Array) -> Array:
    """The fewer the examples, the less their correlations can be trusted."""
    energy = np.einsum("gii->gi", gram)
    columns = x.shape[2]
    doubt = min(0.001 + 0.1 * columns / x.shape[1], 1)
    return _plus_diagonal(gram.astype(np.float64), doubt * energy + _surprise(x)[:, None] / 20)


def _round_with_feedback(wanted: Array, gram: Array, bits: int) -> Array:
    """Round [group, output, column] so that the error is least in the metric `gram`."""
    (lo, hi) = _code_range(bits)
    columns = wanted.shape[2]
    # The columns that matter most go first, and so have the most helpers.
    order = np.argsort(-np.einsum("gii->gi", gram), 1, kind="stable")
    gram = np.take_along_axis(np.take_along_axis(gram, order[:, None], 2), order[:, :, None], 1)
    wanted = np.take_along_axis(_t(wanted), order[:, :, None], 1)
    # With gram = U D U', column j of U says how the errors before it are made up for there.
    upper = np.linalg.cholesky(gram[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = np.ascontiguousarray(_t(upper / np.einsum("gii->gi", upper)[:, None]), wanted.dtype)
    w = wanted.copy()
    left = np.zeros_like(wanted)
    for start in range(0, columns, _BATCH):
        stop = min(start + _BATCH, columns)
        w[:, start:stop] += feedback[:, start:stop, :start] @ left[:, :start]
        for column in range(start, stop):
            near = (feedback[:, None, column, start:column] @ left[:, start:column])[:, 0]
            w[:, column] = np.clip(np.rint(w[:, column] + near), lo, hi)
            left[:, column] = wanted[:, column] - w[:, column]
    for column in list(range(columns)) * _SWEEPS * (bits <= NARROW):  # second thoughts
        pull = (gram[:, None, column] @ left)[:, 0] / gram[:, column, column, None]
        w[:, column] = np.clip(np.rint(w[:, column] + pull), lo, hi)
        left[:, column] = wanted[:, column] - w[:, column]
    return _t(np.take_along_axis(w, np.argsort(order, 1)[:, :, None], 1))


def _best_of(wanted: Array, steps: Array, gram: Array, bits: int) -> tuple[Array, Array]:
    """Round with each of `steps` [trial, group, output], and keep each output's best."""
    groups, outputs, _ = wanted.shape
    scaled = np.concatenate(wanted / steps[..., None], 1).astype(wanted.dtype)
    codes = _round_with_feedback(scaled, gram, bits)
    if len(steps) == 1:
        return codes, steps
    losses = ((scaled - codes) @ gram * (scaled - codes)).sum(2).reshape(groups, -1, outputs)
    winner = np.argmin(losses * np.square(steps.swapaxes(0, 1)), 1)
    rows = winner * outputs + np.arange(outputs)
    return np.take_along_axis(codes, rows[..., None], 1), np.take_along_axis(steps, winner[None], 0)


def round_weights(
    w: Array, candidates: Array, bits: int, examples: Examples | None
) -> tuple[Array, Array, Array]:
    """Codes for `w` [group, output, column], and a step and a bias for each output."""
    groups, outputs, columns = w.shape
    steps = candidates.reshape(-1, groups, outputs)
    if examples is None:
        codes = np.clip(np.rint(w / steps[0, ..., None]), *_code_range(bits))
        return codes, steps[0], np.zeros((groups, outputs))
    trials = min(int(_SEARCH_WORK / (w.size * columns)), _MAX_TRIALS) if columns <= _BLOCK else 1
    steps = steps[: max(trials, 1)]
    count = examples.inputs.shape[1]
    means = examples.inputs.mean(1, keepdims=True)
    x = examples.inputs - means
    codes = np.zeros_like(w)
    live = w.any(2, keepdims=True)
    # Each row is taken in its first step, which keeps single precision far from its limits.
    unit = steps[0, ..., None]
    scaled = (w / unit).astype(x.dtype)
    targets = (examples.targets - examples.targets.mean(1, keepdims=True)) / _t(unit)
    miss = targets.astype(x.dtype) - x @ _t(scaled)
    factors = steps / steps[0]
    ridge = None
    # A block that is far wider than the examples are many costs time, and tells no more.
    block = columns if columns <= _BLOCK else min(_BLOCK, max(2 * count, 2 * _BATCH))
    for start in range(0, columns, size := ceil_div(columns, ceil_div(columns, block))):
        span = slice(start, start + size)
        part = np.ascontiguousarray(x[:, :, span])
        gram = _t(part) @ part
        wanted = scaled[..., span]
        if count >= _FEWEST_EXAMPLES:
            ridge = _best_ridge(part, miss) if ridge is None else ridge
            wanted = wanted + _correction(part, gram, miss, ridge) * live
        codes[..., span], factors = _best_of(wanted, factors, _damped(part, gram), bits)
        if start + size < columns:
            change = codes[..., span] * factors[0, ..., None] - scaled[..., span]
            miss -= part @ _t(change).astype(x.dtype)
    step = steps[0] * factors[0]
    return codes, step, examples.targets.mean(1, dtype=float) - (means @ _t(codes))[:, 0] * step
