"""Chooses a calibrated tensor's format: the range with the least error on held-out samples."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.quantizer.calibration.statistics import Statistics
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.settings import WIDE

_STRETCHES = 2.0 ** (np.arange(-20, 9) / 8)
_EQUALIZATIONS = 0.0, 0.25, 0.5, 0.75
_MOST_PULL = 2
"""With the last of these powers, a channel has at most this many times its own range."""
_JUDGED_CHANNELS = 2048
_FAINTEST = 2.0**-26


@dataclass(frozen=True)
class _ChannelRanges:
    """Channel c runs from anchor - down * factor[c] to anchor + up * factor[c]."""

    anchor: Array
    down: float
    up: float
    factors: Array
    error: float


def _stretches(bits: int) -> Array:
    """Past 10 bits, a value that calibration did not see costs more than a coarser step."""
    if bits <= 10:
        return np.asarray(_STRETCHES)
    return np.unique(np.maximum(2 * _STRETCHES, 2 ** ((min(bits, 16) - 10) / 3)))


def _without_each(peaks: Array) -> Array:
    """For each group, the peak of all the other groups."""
    ordered = np.sort(peaks, 0)
    return np.asarray(np.where(peaks == ordered[-1], ordered[-min(len(peaks), 2)], ordered[-1]))


def _tail(peaks: Array) -> Callable[[Array], Array]:
    """The squared excess over a limit that as much data again is expected to have.

    About one value will pass the highest so far. How far shows in the gaps between the highest
    peaks. One channel's gaps are too few to trust, so all channels share the tail's shape.
    """
    ordered = np.sort(peaks, 0)[::-1][: max(len(peaks) // 6, 1) + 1]
    excess = ordered - ordered[-1]
    spread = excess.sum(0) / np.maximum(np.count_nonzero(excess, 0), 1)
    gaps = (ordered[:2].mean(0) - ordered[:3][-1])[spread > 0] / spread[spread > 0]
    decay = np.maximum(spread * (gaps.sum() + 1) / (len(gaps) + 1), 1e-100)
    return lambda limit: 2 * decay**2 * np.exp(-np.maximum(limit - ordered[0], 0) / decay)


def _shares(extents: Array, seen: Array, power: float) -> Array:
    """Each channel's part of the widest range, pulled towards the whole by a power under one.

    The less often a channel was `seen` to move, the more it is taken to be a typical one.
    """
    peak = np.maximum(extents.max(-1, keepdims=True), 1e-300)
    typical = np.median(extents[extents > 0]) if extents.any() else 0
    likely = extents + np.maximum(typical - extents, 0) * np.where(extents > 0, (1 - seen) ** 2, 1)
    shares = np.clip(likely / peak, _FAINTEST, 1)
    pulled = shares**power
    return np.asarray(
        peak * (np.minimum(pulled, _MOST_PULL * shares) if power == _EQUALIZATIONS[-1] else pulled)
    )


def _search(
    stats: Statistics, anchor: Array, bits: int, powers: tuple[float, ...], weights: Array
) -> _ChannelRanges:
    up = max((stats.hi - anchor).max(), 0.0)
    down = max((anchor - stats.lo).max(), 0.0)

    def measured(x: Array) -> tuple[Array, Array]:
        """The distance from the anchor as a share of the reach on that side, and that reach."""
        reach = np.where(x > anchor, up, down)
        return np.abs(x - anchor) / np.where(reach > 0, reach, 1), reach

    sides = [measured(np.minimum(stats.lo, anchor)), measured(np.maximum(stats.hi, anchor))]
    peaks = np.maximum(sides[0][0], sides[1][0])
    seen = np.mean(peaks > 0, 0)
    # Of very many channels, some stand for all.
    some = slice(None, None, ceil_div(peaks.shape[1], _JUDGED_CHANNELS))
    rows, row_reach = (part[:, some] for part in measured(stats.rows))
    sides = [(x[:, some], reach[:, some]) for x, reach in sides]
    active = (np.count_nonzero(rows, 0) + 1) / (len(rows) + 1)  # the anchor itself has a code
    signal = np.square(rows * row_reach).mean(0)
    step = (up + down) / (2**bits - 1)
    beyond = [(_tail(x), reach) for (x, _), reach in zip(sides, (down, up))]

    def attempts(power: float) -> Iterator[_ChannelRanges]:
        """One for each stretch, which is the first axis of these arrays."""
        stretches = _stretches(bits)
        whole = _shares(peaks.max(0), seen, power)
        held_out = _shares(_without_each(peaks[:, some]), seen[some], power)
        limits = np.outer(stretches, whole[some])
        unseen = np.multiply.outer(stretches, held_out)
        noise = np.square(limits * step) / 12
        rounding = np.minimum(noise * active, signal + noise / (len(rows) + 1))
        bulk = np.zeros_like(limits)
        for index in np.flatnonzero(stretches < 1):  # all at once, they would leave the cache
            bulk[index] = np.square(np.maximum(rows - limits[index], 0) * row_reach).mean(0)
        tails = np.zeros_like(limits)
        for x, reach in sides:
            for index in np.flatnonzero(stretches < (x / held_out).max()):
                tails[index] += np.square(np.maximum(x - unseen[index], 0) * reach).sum(0)
        tails = (tails + sum(tail(limits) * r**2 for tail, r in beyond)) / 2
        errors = (rounding + bulk + tails / stats.count) @ weights[some]
        # With bits to spare, a channel that surprises costs more than a range of its own saves.
        caution = 64 if power and bits > 12 else 1
        for stretch, error in zip(stretches, errors):
            yield _ChannelRanges(anchor, down, up, stretch * whole, float(error) * caution)

    return min((x for power in powers for x in attempts(power)), key=lambda found: found.error)


def bits_under_mask(stats: Statistics) -> int:
    """The further bits that it takes to resolve the values that a huge constant leaves alone."""
    sizes = np.abs(stats.rows)
    small = sizes[sizes < sizes.max() / 64]
    if not small.any() or np.any((sizes >= sizes.max() / 64) & (sizes < sizes.max() / 4)):
        return 0
    return math.ceil(math.log2(sizes.max() / small.max()))


def choose_format(
    stats: Statistics,
    bits: int,
    need: Need,
    weights: Array,
    limits: tuple[float, float] = (-np.inf, np.inf),
    power_of_two: bool = False,
    may_change_sign: bool = False,
) -> Format:
    """`weights` says how much each channel matters. The tensor cannot leave `limits`."""

    def covering(lo: float, hi: float) -> Format:
        plain = need.wide or need.centered
        return _covering(max(lo, limits[0]), min(hi, limits[1]), bits, plain, power_of_two)

    lo = float(stats.lo.min())
    hi = float(stats.hi.max())
    swing = (stats.hi.max(0) - stats.lo.min(0)).max()
    if swing <= 1e-12 * max(-lo, hi) or max(-lo, hi) < 1e-30:  # it never varied
        size = 2 * max(-lo, hi) if max(-lo, hi) >= 1e-30 else 1
        return covering(-size, size)
    if bits <= 10:  # an extreme that comes again and again is a limit of the data
        floor, ceiling = (
            np.sum(x == end) >= 3 for x, end in ((stats.lo.min(1), lo), (stats.hi.max(1), hi))
        )
        limits = min(lo, 0) if floor else limits[0], max(hi, 0) if ceiling else limits[1]
    movable = not (need.padded or power_of_two)  # the range need not hold zero
    equalize = need.per_channel and not power_of_two and len(stats.lo) > 3
    anchors = [np.array((lo + hi) / 2 if movable and (lo > hi / 4 or hi < lo / 4) else 0.0)]
    if movable and equalize and lo and hi:  # after a ReLU, zero is the natural anchor
        anchors.append((stats.lo.min(0) + stats.hi.max(0)) / 2)
    searches = (
        _search(stats, a, bits, _EQUALIZATIONS if equalize else (0,), weights) for a in anchors
    )
    best = min(searches, key=lambda found: found.error * (1 + found.anchor.ndim / 4))
    if best.anchor.ndim:
        scale = (best.up + best.down) * best.factors / (2**bits - 1)
        return Format.of(
            scale, np.rint((best.down * best.factors - best.anchor) / scale), 0, 2**bits - 1
        )
    top = float(best.factors.max())
    anchor = float(best.anchor)
    least = max(best.down, best.up) / 4 if bits > 10 and may_change_sign else 0
    whole = covering(anchor - max(best.down, least) * top, anchor + max(best.up, least) * top)
    scale = whole.scale * best.factors / top
    return Format.of(
        scale, np.rint(whole.zero + anchor / whole.scale - anchor / scale), whole.lo, whole.hi
    )


def extended(to: Format, cover: tuple[float, float], most: int, power_of_two: bool) -> Format:
    """A format that holds `cover` too. It gets up to `most` bits, to keep its resolution."""
    bottoms = to.real(to.lo)
    tops = to.real(to.hi)
    if np.all(bottoms - to.scale <= cover[0]) and np.all(tops + to.scale >= cover[1]):
        return to
    lo = min(float(bottoms.min()), cover[0])
    hi = max(float(tops.max()), cover[1])
    spare = 2 if to.bits >= WIDE else 0  # its headroom is no longer needed
    bits = math.ceil(math.log2((hi - lo) / to.scale.min())) - spare
    return _covering(lo, hi, max(min(bits, most), to.bits), True, power_of_two)


def smoothed(to: Format, stats: Statistics, weights: Array, room: float) -> Format:
    """Scales up to `room` times coarser, which suit the narrow `weights` that they fold into.

    An error in a weight matters by its input's spread, and a large weight widens its row's step.
    The two balance where a channel's scale is the root of their ratio.
    """
    shares = np.square(weights).sum(1)
    sizes = np.sqrt((shares / (shares.sum(1, keepdims=True) + 1e-300)).mean(0)) + 1e-30
    ideal = np.sqrt((stats.rows.std(0) + to.scale) / sizes) / to.scale
    return Format.of(
        to.scale * np.clip(ideal / np.quantile(ideal, 0.05), 1, room), to.zero, to.lo, to.hi
    )


def _covering(lo: float, hi: float, bits: int, plain: bool, power_of_two: bool) -> Format:
    """Unsigned with a zero point, or if it is to be `plain` and holds zero, with none."""
    if hi <= lo:
        lo = min(lo, 0.0) - 1
        hi = max(hi, 0.0) + 1
    top = (1 << bits) - 1
    if power_of_two or (plain and lo <= 0 <= hi):
        bottom, top = (0, top) if lo >= 0 else (-(top + 1) // 2, top // 2)
        scale = max(-lo, hi) / top
        if power_of_two:  # a step that clips a little beats one that is twice as coarse
            scale = 2.0 ** math.ceil(math.log2(scale) - 0.1)
        return Format.of(scale, 0, bottom, top)
    scale = (hi - lo) / top
    return Format.of(scale, round(-lo / scale), 0, top)
