"""Finds a uniform grid that given numbers already lie on, so that they can be kept exact."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hwexport.ir.graph import Array
from hwexport.quantizer.lowering.linear import Linear
from hwexport.quantizer.number_format import Format, is_whole

_MAX_FACTOR = 1 << 20


def common_step(numbers: Array, tolerance: float, limit: int) -> float | None:
    """An approximate greatest common divisor, with no number more than `limit` times as large.

    `tolerance` is relative. The `limit` does not apply to whole numbers.
    """
    sizes = np.unique(np.abs(numbers))
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return 1.0
    if np.all(sizes == np.rint(sizes)) and sizes[-1] < 2**53:
        return float(np.gcd.reduce(sizes.astype(np.int64)))
    count = 1
    while (ratios := sizes / sizes[0] * count)[-1] <= limit + 0.5:
        codes = np.rint(ratios)
        off = np.abs(ratios - codes) > tolerance * ratios
        if not off.any():
            return float(sizes[-1] / codes[-1])
        count *= _denominator(float(ratios[off][0]), tolerance)
    return None


def _denominator(ratio: float, tolerance: float) -> int:
    limit = 2
    while abs((guess := Fraction(ratio).limit_denominator(limit)) - ratio) > tolerance * ratio:
        limit *= 2
    return max(guess.denominator, 2)


def common_grid(parts: Sequence[Linear], through_zero: bool = False) -> Format | None:
    """A format that holds every value of every part exactly, or None.

    With `through_zero`, its zero point is 0.
    """
    steps = []
    points = []
    for part in parts:
        steps += [term.scale.ravel() for term in part.terms]
        origin = part.offset + sum(t.scale * (np.rint(t.zero) - t.zero) for t in part.terms)
        points += [np.ravel(origin), *(end[np.isfinite(end)] for end in (part.lo, part.hi))]
    scales = np.concatenate([[0.0], *steps])
    anchors = np.concatenate(points)
    if not np.isfinite(anchors).all():
        return None
    lo = min(p.range()[0] for p in parts)
    hi = max(p.range()[1] for p in parts)
    if np.all(is_whole(scales)) and np.all(is_whole(anchors)) and np.abs(scales).max() >= 0.5:
        scales = np.rint(scales)
        anchors = np.rint(anchors)
    base = 0.0 if through_zero else float(anchors[0])
    gaps = anchors - base
    gaps = gaps[np.abs(gaps) > 1e-9 * np.abs(scales).max()]
    step = common_step(scales, 1e-13, _MAX_FACTOR) if scales.any() else None
    if step is None or not np.all(is_whole(gaps / step)):
        step = common_step(np.concatenate([scales, gaps]), 1e-13, _MAX_FACTOR)
    if step is None or max(abs(lo), abs(hi), abs(base)) / step >= 2**62:
        return None
    zero = 0.0 if is_whole(base / step) else -base / step % 1
    return Format.of(step, zero, round(lo / step + zero), round(hi / step + zero))
