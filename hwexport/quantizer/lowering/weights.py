"""Rounds float weights to integers, by ridge regression and GPTQ-style error feedback.

With the user's samples, a layer is first refitted so that it gives the float model's results from
the inputs that the integer graph delivers. The weights are then rounded one column at a time, and
the remaining columns compensate for each error. With no samples, they are rounded to nearest.
"""

import math
from dataclasses import dataclass

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import Geometry

_NARROW_BITS = 6
"""Up to this width, more steps are tried and the rounding is refined by coordinate descent."""

_PATCH_ELEMENTS = 1 << 23
_MAX_PATCHES = 1 << 15
_BLOCK = 1152
_BATCH = 64
_RIDGES = 10.0 ** np.arange(-5, 3.1, 0.5)
_SEARCH_MACS = 2e9
_MAX_TRIALS = 24
_SWEEPS = 3
_VALIDATION_COLUMNS = 640
_VALIDATION_ELEMENTS = 1 << 20
_VALIDATION_OUTPUTS = 64
_MIN_EXAMPLES = 11
_MAX_FLOAT64_MACS = 1e9
"""Beyond this many MACs over all examples, a layer of up to 10 bits is fitted in float32."""
_MAX_FLOAT32_BITS = 10


def _code_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def candidate_steps(
    weights: Array, bits: int, energy: Array, unit: Array | None, multiplier_bits: int
) -> Array:
    """Candidate steps for each row of `weights`, as [rank, row], best first.

    `energy` weights the error of each column. With a `unit`, each step is `unit` times a power of
    two times an integer of `multiplier_bits` bits. The rescale after the layer then needs no
    multiplier, or a very short one.
    """
    lo, hi = _code_range(bits)
    full = np.maximum(np.maximum(weights.max(1) / hi, weights.min(1) / lo), 1e-300)
    shrinks = 2.0 ** (-np.arange(-4, 32) / 16) if bits <= _NARROW_BITS else np.array([1.0, 0.9])
    steps = full * shrinks[:, None]
    if unit is not None:
        fraction, exponent = np.frexp(steps / unit)
        steps = unit * np.ldexp(
            np.ceil(np.ldexp(fraction, multiplier_bits)), exponent - multiplier_bits
        )
    errors = [
        (np.square(weights - s * np.clip(np.rint(weights / s), lo, hi)) * energy).sum(1)
        for s in steps[:, :, None]
    ]
    return np.take_along_axis(steps, np.argsort(errors, 0, kind="stable"), 0)


def patches(op: Conv, samples: Array, pad_value: float, bits: int) -> Array:
    """im2col for a random subset of output pixels: [group, pixel, tap * input], in sample order."""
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
    single = bits <= _MAX_FLOAT32_BITS and count * op.weights.size > _MAX_FLOAT64_MACS
    taken = seen.astype(np.float32 if single else np.float64)
    taken[~inside] = pad_value
    grouped = taken.reshape(count, geometry.taps, op.groups, -1).transpose(2, 0, 1, 3)
    return np.asarray(grouped.reshape(op.groups, count, -1))


@dataclass(frozen=True)
class Examples:
    """A layer's inputs in the integer graph, and the float model's results for them."""

    inputs: Array  # [group, example, column]
    targets: Array  # [group, example, output]


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _peak_energy(x: Array) -> Array:
    """The energy of one full-scale value, which even a column that was always zero may get."""
    return np.asarray(np.maximum(x.max((1, 2)), -x.min((1, 2))) ** 2 + 1e-9)


def _best_ridge(x: Array, residual: Array) -> Array:
    """The ridge parameter with the least held-out error, relative to a column's mean energy.

    It depends on the ratio of examples to columns, so a large layer uses a subset of both.
    """
    part = math.ceil(math.sqrt(x[0].size / _VALIDATION_ELEMENTS))
    part = min(max(part, ceil_div(x.shape[2], _VALIDATION_COLUMNS)), x.shape[1] // _MIN_EXAMPLES)
    x = np.ascontiguousarray(x[:, ::part, : ceil_div(x.shape[2], part)])
    residual = np.ascontiguousarray(
        residual[:, ::part, :: ceil_div(residual.shape[2], _VALIDATION_OUTPUTS)]
    )
    cut = x.shape[1] * 3 // 4
    eigenvalues, basis = np.linalg.eigh(_t(x[:, :cut]) @ x[:, :cut])
    typical = np.abs(eigenvalues).mean(1)[:, None] + 1e-9
    eigenvalues = np.maximum(eigenvalues, 0)
    gradient = _t(basis) @ (_t(x[:, :cut]) @ residual[:, :cut])
    held_out = x[:, cut:] @ basis
    errors = []
    for ridge in _RIDGES.tolist():
        explained = held_out @ (gradient / (eigenvalues + ridge * typical)[..., None])
        errors.append(np.square(residual[:, cut:] - explained).sum((1, 2)))
    return np.asarray(1.5 * _RIDGES[np.argmin(errors, 0)])


def _plus_diagonal(matrices: Array, diagonals: Array) -> Array:
    total = matrices.copy()
    np.einsum("gii->gi", total)[:] += diagonals
    return total


def _correction(x: Array, gram: Array, residual: Array, ridge: Array) -> Array:
    """The change of weights that best explains `residual`, by ridge regression."""
    damping = ridge * np.einsum("gii->gi", gram).mean(1) + _peak_energy(x) / 2
    damped = _plus_diagonal(gram, damping[:, None])
    gradient = _t(x) @ residual
    if len(x) > 1 or x.dtype == np.float64:
        return _t(np.linalg.solve(damped, gradient))
    from scipy.linalg import lu_factor, lu_solve  # NumPy would solve in double precision

    return _t(
        lu_solve(lu_factor(damped[0], check_finite=False), gradient[0], check_finite=False)[None]
    )


def _damped(x: Array, gram: Array) -> Array:
    """The Gram matrix with a larger diagonal: few examples give unreliable correlations."""
    energy = np.einsum("gii->gi", gram)
    columns = x.shape[2]
    shrinkage = min(0.001 + 0.1 * columns / x.shape[1], 1)
    return _plus_diagonal(
        gram.astype(np.float64), shrinkage * energy + _peak_energy(x)[:, None] / 20
    )


def _round_with_feedback(wanted: Array, gram: Array, bits: int) -> Array:
    """Round [group, output, column] greedily, to minimize the error in the metric `gram`."""
    lo, hi = _code_range(bits)
    columns = wanted.shape[2]
    # The columns that matter most go first, so that the most columns can compensate.
    order = np.argsort(-np.einsum("gii->gi", gram), 1, kind="stable")
    gram = np.take_along_axis(np.take_along_axis(gram, order[:, None], 2), order[:, :, None], 1)
    wanted = np.take_along_axis(_t(wanted), order[:, :, None], 1)
    # With gram = U D U', column j of U says how column j compensates for the earlier errors.
    upper = np.linalg.cholesky(gram[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = np.ascontiguousarray(_t(upper / np.einsum("gii->gi", upper)[:, None]), wanted.dtype)
    w = wanted.copy()
    errors = np.zeros_like(wanted)
    for start in range(0, columns, _BATCH):
        stop = min(start + _BATCH, columns)
        w[:, start:stop] += feedback[:, start:stop, :start] @ errors[:, :start]
        for column in range(start, stop):
            near = (feedback[:, None, column, start:column] @ errors[:, start:column])[:, 0]
            w[:, column] = np.clip(np.rint(w[:, column] + near), lo, hi)
            errors[:, column] = wanted[:, column] - w[:, column]
    sweeps = _SWEEPS if bits <= _NARROW_BITS else 0
    for column in list(range(columns)) * sweeps:  # coordinate descent
        gradient = (gram[:, None, column] @ errors)[:, 0] / gram[:, column, column, None]
        w[:, column] = np.clip(np.rint(w[:, column] + gradient), lo, hi)
        errors[:, column] = wanted[:, column] - w[:, column]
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
    trials = min(int(_SEARCH_MACS / (w.size * columns)), _MAX_TRIALS) if columns <= _BLOCK else 1
    steps = steps[: max(trials, 1)]
    count = examples.inputs.shape[1]
    means = examples.inputs.mean(1, keepdims=True)
    x = examples.inputs - means
    codes = np.zeros_like(w)
    live = w.any(2, keepdims=True)
    # Each row is expressed in units of its best step, so that float32 cannot over- or underflow.
    unit = steps[0, ..., None]
    scaled = (w / unit).astype(x.dtype)
    targets = (examples.targets - examples.targets.mean(1, keepdims=True)) / _t(unit)
    residual = targets.astype(x.dtype) - x @ _t(scaled)
    factors = steps / steps[0]
    ridge = None
    # A block with far more columns than there are examples costs time and gains nothing.
    block = columns if columns <= _BLOCK else min(_BLOCK, max(2 * count, 2 * _BATCH))
    size = ceil_div(columns, ceil_div(columns, block))
    for start in range(0, columns, size):
        span = slice(start, start + size)
        part = np.ascontiguousarray(x[:, :, span])
        gram = _t(part) @ part
        wanted = scaled[..., span]
        if count >= _MIN_EXAMPLES:
            ridge = _best_ridge(part, residual) if ridge is None else ridge
            wanted = wanted + _correction(part, gram, residual, ridge) * live
        codes[..., span], factors = _best_of(wanted, factors, _damped(part, gram), bits)
        if start + size < columns:
            change = codes[..., span] * factors[0, ..., None] - scaled[..., span]
            residual -= part @ _t(change).astype(x.dtype)
    step = steps[0] * factors[0]
    return codes, step, examples.targets.mean(1, dtype=float) - (means @ _t(codes))[:, 0] * step
