"""Chooses a tensor's range from its statistics, by minimizing the mean squared error.

Candidates run from clipping to headroom, and from one range for all channels to one for each. The
clipping error is cross-validated over the groups of samples, and extrapolated with an exponential
tail.
"""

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
"""The factors on the observed range that are tried. Those under 1 clip."""
_EQUALIZATIONS = 0.0, 0.25, 0.5, 0.75
"""Exponents on a channel's share of the widest range. 0 gives all channels one range."""
_MAX_RANGE_RATIO = 2
"""With the last exponent, a channel's range is at most this many times its observed one."""
_MAX_MEASURED_CHANNELS = 2048
_MIN_SHARE = 2.0**-26


@dataclass(frozen=True)
class _ChannelRanges:
    """Channel c runs from anchor - down * factors[c] to anchor + up * factors[c]."""

    anchor: Array
    down: float
    up: float
    factors: Array
    error: float


def _stretches(bits: int) -> Array:
    """Above 10 bits there is always headroom: clipping would cost more than a coarser step."""
    if bits <= 10:
        return np.asarray(_STRETCHES)
    return np.unique(np.maximum(2 * _STRETCHES, 2 ** ((min(bits, 16) - 10) / 3)))


def _leave_one_out(peaks: Array) -> Array:
    """Leave-one-out peaks: for each group, the peak of all the other groups."""
    ordered = np.sort(peaks, 0)
    return np.asarray(np.where(peaks == ordered[-1], ordered[-min(len(peaks), 2)], ordered[-1]))


def _tail(peaks: Array) -> Callable[[Array], Array]:
    """A function from a limit to the squared clipping error expected in as many new samples.

    About one new value will exceed the highest so far. The gaps between the highest peaks give the
    decay of an exponential tail. One channel has too few gaps, so all channels share the tail's
    shape.
    """
    ordered = np.sort(peaks, 0)[::-1][: max(len(peaks) // 6, 1) + 1]
    excess = ordered - ordered[-1]
    spread = excess.sum(0) / np.maximum(np.count_nonzero(excess, 0), 1)
    gaps = (ordered[:2].mean(0) - ordered[:3][-1])[spread > 0] / spread[spread > 0]
    decay = np.maximum(spread * (gaps.sum() + 1) / (len(gaps) + 1), 1e-100)
    return lambda limit: 2 * decay**2 * np.exp(-np.maximum(limit - ordered[0], 0) / decay)


def _channel_ranges(extents: Array, seen: Array, power: float) -> Array:
    """Each channel's range: the widest one, times the channel's share of it to the `power`.

    `seen` is the fraction of groups in which a channel left its anchor. The smaller that is, the
    closer the channel's range is moved to the median.
    """
    peak = np.maximum(extents.max(-1, keepdims=True), 1e-300)
    typical = np.median(extents[extents > 0]) if extents.any() else 0
    likely = extents + np.maximum(typical - extents, 0) * np.where(extents > 0, (1 - seen) ** 2, 1)
    shares = np.clip(likely / peak, _MIN_SHARE, 1)
    pulled = shares**power
    return np.asarray(
        peak
        * (np.minimum(pulled, _MAX_RANGE_RATIO * shares) if power == _EQUALIZATIONS[-1] else pulled)
    )


def _search(
    stats: Statistics, anchor: Array, bits: int, powers: tuple[float, ...], weights: Array
) -> _ChannelRanges:
    """The ranges around `anchor` with the least weighted error, over all stretches and `powers`."""
    up = max((stats.hi - anchor).max(), 0.0)
    down = max((anchor - stats.lo).max(), 0.0)

    def measured(x: Array) -> tuple[Array, Array]:
        """The distance from the anchor as a share of the extent on that side, and that extent."""
        extent = np.where(x > anchor, up, down)
        return np.abs(x - anchor) / np.where(extent > 0, extent, 1), extent

    sides = [measured(np.minimum(stats.lo, anchor)), measured(np.maximum(stats.hi, anchor))]
    peaks = np.maximum(sides[0][0], sides[1][0])
    seen = np.mean(peaks > 0, 0)
    # With very many channels, the error is measured on a subset.
    subset = slice(None, None, ceil_div(peaks.shape[1], _MAX_MEASURED_CHANNELS))
    rows, row_extent = (part[:, subset] for part in measured(stats.rows))
    sides = [(x[:, subset], extent[:, subset]) for x, extent in sides]
    active = (np.count_nonzero(rows, 0) + 1) / (len(rows) + 1)  # the anchor is exact
    signal = np.square(rows * row_extent).mean(0)
    step = (up + down) / (2**bits - 1)
    beyond = [(_tail(x), extent) for (x, _), extent in zip(sides, (down, up))]

    def attempts(power: float) -> Iterator[_ChannelRanges]:
        """One candidate for each stretch. The stretch is the first axis of these arrays."""
        stretches = _stretches(bits)
        whole = _channel_ranges(peaks.max(0), seen, power)
        held_out = _channel_ranges(_leave_one_out(peaks[:, subset]), seen[subset], power)
        limits = np.outer(stretches, whole[subset])
        unseen = np.multiply.outer(stretches, held_out)
        noise = np.square(limits * step) / 12
        rounding = np.minimum(noise * active, signal + noise / (len(rows) + 1))
        bulk = np.zeros_like(limits)
        for index in np.flatnonzero(stretches < 1):  # a loop, to stay in the CPU cache
            bulk[index] = np.square(np.maximum(rows - limits[index], 0) * row_extent).mean(0)
        tails = np.zeros_like(limits)
        for x, extent in sides:
            for index in np.flatnonzero(stretches < (x / held_out).max()):
                tails[index] += np.square(np.maximum(x - unseen[index], 0) * extent).sum(0)
        tails = (tails + sum(tail(limits) * r**2 for tail, r in beyond)) / 2
        errors = (rounding + bulk + tails / stats.count) @ weights[subset]
        # Above 12 bits, per-channel ranges save little, and risk clipping an unusual channel.
        penalty = 64 if power and bits > 12 else 1
        for stretch, error in zip(stretches, errors):
            yield _ChannelRanges(anchor, down, up, stretch * whole, float(error) * penalty)

    return min((x for power in powers for x in attempts(power)), key=lambda found: found.error)


def bits_under_mask(stats: Statistics) -> int:
    """The extra bits needed to resolve a tensor's ordinary values beside a huge mask constant."""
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
    """The format of `bits` bits with the least error.

    `weights` gives the importance of each channel, and the tensor cannot leave `limits`. With
    `may_change_sign`, a format of over 10 bits leaves room on both sides of its anchor.
    """

    def covering(lo: float, hi: float) -> Format:
        symmetric = need.wide or need.centered
        return _covering(max(lo, limits[0]), min(hi, limits[1]), bits, symmetric, power_of_two)

    lo = float(stats.lo.min())
    hi = float(stats.hi.max())
    swing = (stats.hi.max(0) - stats.lo.min(0)).max()
    if swing <= 1e-12 * max(-lo, hi) or max(-lo, hi) < 1e-30:  # it never varied
        size = 2 * max(-lo, hi) if max(-lo, hi) >= 1e-30 else 1
        return covering(-size, size)
    if bits <= 10:  # an extreme that recurs in 3 groups is a hard limit of the data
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


def extended(to: Format, cover: tuple[float, float], max_bits: int, power_of_two: bool) -> Format:
    """A format that also holds `cover`. To keep its resolution, it grows up to `max_bits`."""
    bottoms = to.real(to.lo)
    tops = to.real(to.hi)
    if np.all(bottoms - to.scale <= cover[0]) and np.all(tops + to.scale >= cover[1]):
        return to
    lo = min(float(bottoms.min()), cover[0])
    hi = max(float(tops.max()), cover[1])
    spare = 2 if to.bits >= WIDE else 0  # its headroom is no longer needed
    bits = math.ceil(math.log2((hi - lo) / to.scale.min())) - spare
    return _covering(lo, hi, max(min(bits, max_bits), to.bits), True, power_of_two)


def smoothed(to: Format, stats: Statistics, weights: Array, room: float) -> Format:
    """Make scales up to `room` times coarser, to even out the `weights` that they fold into.

    The idea is that of SmoothQuant. A weight's error counts by the standard deviation of its input,
    and a large weight coarsens the step of its row. The two balance where a channel's scale is the
    square root of their ratio.
    """
    shares = np.square(weights).sum(1)
    sizes = np.sqrt((shares / (shares.sum(1, keepdims=True) + 1e-300)).mean(0)) + 1e-30
    ideal = np.sqrt((stats.rows.std(0) + to.scale) / sizes) / to.scale
    return Format.of(
        to.scale * np.clip(ideal / np.quantile(ideal, 0.05), 1, room), to.zero, to.lo, to.hi
    )


def _covering(lo: float, hi: float, bits: int, symmetric: bool, power_of_two: bool) -> Format:
    """A format for `lo` to `hi`: symmetric if asked and possible, else with a zero point."""
    if hi <= lo:
        lo = min(lo, 0.0) - 1
        hi = max(hi, 0.0) + 1
    top = (1 << bits) - 1
    if power_of_two or (symmetric and lo <= 0 <= hi):
        bottom, top = (0, top) if lo >= 0 else (-(top + 1) // 2, top // 2)
        scale = max(-lo, hi) / top
        if power_of_two:  # a step that clips a little beats one that is twice as coarse
            scale = 2.0 ** math.ceil(math.log2(scale) - 0.1)
        return Format.of(scale, 0, bottom, top)
    scale = (hi - lo) / top
    return Format.of(scale, round(-lo / scale), 0, top)
