"""Chooses a calibrated tensor's format: the range with the least error on held-out samples."""

import itertools
import math

import numpy as np

from hwexport.ir.graph import Array
from hwexport.quantizer.calibration import Statistics
from hwexport.quantizer.demands import Need
from hwexport.quantizer.linear import Format

_STRETCHES = 2.0 ** (np.arange(-20, 9) / 8)
_EQUALIZATIONS = 0.0, 0.25, 0.5, 0.75, 1.0
_FAINTEST = 2.0**-10
# A clipped value has clipped neighbours, and their errors add up in the next layer.
_CLIPPING_WEIGHT = 4.0


def _headroom(bits: int) -> float:
    """Past 10 bits, a value that calibration did not see costs more than a coarser step."""
    return float(2 ** ((min(bits, 16) - 10) / 3)) if bits > 10 else 0.0


def _without_each(peaks: Array) -> Array:
    """For each group, the peak of all the other groups."""
    ordered = np.sort(peaks, 0)
    return np.asarray(np.where(peaks == ordered[-1], ordered[-min(len(peaks), 2)], ordered[-1]))


def _shares(extents: Array, power: float) -> Array:
    """Each channel's part of the widest range, pulled towards the whole by a power under one."""
    peak = np.maximum(extents.max(-1, keepdims=True), 1e-300)
    return np.asarray(peak * np.maximum(extents / peak, _FAINTEST) ** power)


def _search(
    stats: Statistics, anchor: float, bits: int, powers: tuple[float, ...], weights: Array
) -> tuple[Array, float, float]:
    """Factors per channel, and the reach below and above the anchor that they multiply."""
    up, down = max(stats.hi.max() - anchor, 0.0), max(anchor - stats.lo.min(), 0.0)

    def relative(x: Array) -> Array:
        above, below = (x - anchor) / (up or np.inf), (anchor - x) / (down or np.inf)
        return np.asarray(np.maximum(np.maximum(above, below), 0))

    def reach(x: Array) -> Array:
        return np.where(x > anchor, up, down)

    sides = [(relative(x), reach(x)) for x in (stats.lo, stats.hi)]
    peaks = np.maximum(sides[0][0], sides[1][0])
    rows, row_reach = relative(stats.rows), reach(stats.rows)
    others, active = _without_each(peaks), (np.count_nonzero(rows, 0) + 1) / (len(rows) + 1)
    step = (up + down) / (2**bits - 1)

    def error(choice: tuple[float, float]) -> float:
        power, stretch = choice
        limit, unseen = _shares(peaks.max(0), power) * stretch, _shares(others, power) * stretch
        rounding = np.minimum(
            np.square(limit * step) / 12 * active,
            np.square(rows * row_reach).mean(0) + np.square(limit * step) / 12 / (len(rows) + 1),
        )
        bulk = np.square(np.maximum(rows - limit, 0) * row_reach).mean(0) if stretch < 1 else 0
        tails = sum(np.square(np.maximum(x - unseen, 0) * r).sum(0) for x, r in sides) / stats.count
        return float(weights @ (rounding + bulk + _CLIPPING_WEIGHT * tails))

    floor = _headroom(bits)
    stretches = np.unique(np.maximum(_STRETCHES * (1 + (floor > 1)), floor))
    power, stretch = min(itertools.product(powers, stretches), key=error)
    return _shares(peaks.max(0), power) * stretch, down, up


def choose_format(
    stats: Statistics,
    bits: int,
    need: Need,
    weights: Array,
    limits: tuple[float, float] = (-np.inf, np.inf),
    power_of_two: bool = False,
) -> Format:
    """`weights` says how much each channel matters. The tensor cannot leave `limits`."""
    lo, hi = float(stats.lo.min()), float(stats.hi.max())
    if hi - lo <= 1e-12 * max(-lo, hi) or max(-lo, hi) < 1e-30:  # it never varied
        size = max(-lo, hi) if max(-lo, hi) >= 1e-30 else 0.5
        return _covering(
            max(-2 * size, limits[0]), min(2 * size, limits[1]), bits, need, power_of_two
        )
    far = not (need.padded or power_of_two) and (lo > hi / 4 or hi < lo / 4)
    anchor = (lo + hi) / 2 if far else 0.0
    equalize = need.per_channel and not (far or power_of_two) and bits <= 12 and len(stats.lo) > 3
    factors, down, up = _search(
        stats, anchor, bits, _EQUALIZATIONS if equalize else (0.0,), weights
    )
    top = float(factors.max())
    whole = _covering(
        max(anchor - down * top, limits[0]),
        min(anchor + up * top, limits[1]),
        bits,
        need,
        power_of_two,
    )
    return Format.of(whole.scale * factors / top, whole.zero, whole.lo, whole.hi)


def _covering(lo: float, hi: float, bits: int, need: Need, power_of_two: bool) -> Format:
    """Narrow tensors are unsigned with a zero point. Wide ones have none, if they hold zero."""
    if hi <= lo:
        lo, hi = min(lo, 0.0) - 1, max(hi, 0.0) + 1
    top = (1 << bits) - 1
    if power_of_two or (need.wide and lo <= 0 <= hi):
        bottom, top = (0, top) if lo >= 0 else (-(top + 1) // 2, top // 2)
        scale = max(-lo, hi) / top
        return Format.of(
            2.0 ** math.ceil(math.log2(scale) - 1e-9) if power_of_two else scale, 0, bottom, top
        )
    scale = (hi - lo) / top
    return Format.of(scale, round(-lo / scale), 0, top)
