"""FINN's MultiThreshold: the number of a channel's thresholds that each element reaches."""

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.finn import FINN
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import StraightThrough
from hwexport.ir.ops.pointwise import Lookup

_MAX_COMPARED = 15
"""Up to this many uneven thresholds get a comparison each, and more get a binary search."""
_MAX_THRESHOLDS = 1 << 16
_MAX_UNSEARCHABLE = 1 << 10
_FLOAT32_BITS = 24
_FLOAT32_NOISE = 2.0**-21
_MAX_SPREAD = 1 << 8
_ROUND_NUMBER = 0.25


def _reaches(x: Tensor, threshold: Tensor | Array) -> Tensor:
    return (x - threshold).round("floor", zero=1, lo=0, hi=1)


def _by_comparisons(x: Tensor, thresholds: Array) -> Tensor:
    if thresholds.shape[1] > _MAX_UNSEARCHABLE:
        raise Unsupported(
            f"it has more than {_MAX_UNSEARCHABLE:,} thresholds, and some are infinite or far from "
            "the others; export it with fewer bits"
        )
    terms = []
    for column in thresholds.T:
        finite = np.isfinite(column)
        terms.append(_reaches(x, np.where(finite, column, 0)).affine(finite, column == -np.inf))
    return sum(terms[1:], terms[0])


def _by_rounding(x: Tensor, thresholds: Array) -> Tensor | None:
    """One rounding, if the thresholds are evenly spaced, as those made from a quantizer are."""
    count = thresholds.shape[1]
    if count < 3 or not np.isfinite(thresholds).all():
        return None
    step = (thresholds[:, -1] - thresholds[:, 0]) / (count - 1)
    origins = thresholds - np.outer(step, np.arange(1, count + 1))
    noise = _FLOAT32_NOISE * np.abs(thresholds).max(1)
    if np.any(np.ptp(origins, axis=1) > noise) or np.any(8 * noise >= np.minimum(step, 1)):
        return None
    # Unless the step is a power of two, the multiplier for it is not exact. A value on a threshold
    # must pass all the same, and inputs such as pixels often lie on a round one.
    is_exact = (np.frexp(step)[0] == 0.5) & (np.ptp(origins, axis=1) == 0)
    if np.any(thresholds[~is_exact] % _ROUND_NUMBER == 0):
        return None
    origin: Array = origins.min(1) - np.where(is_exact, 0, noise)
    return (x - origin).round("floor", step, 0, 0, count, StraightThrough(0, count))


def _by_search(x: Tensor, thresholds: Array) -> Tensor | None:
    """A binary search in a table, which holds whole numbers so that it is not rounded."""
    channels, count = thresholds.shape
    sizes = np.abs(thresholds)
    if count <= _MAX_COMPARED or not np.isfinite(sizes).all():
        return None
    gain = np.ones(channels)
    if np.any(thresholds != np.rint(thresholds)) or sizes.max() >= 2.0**32:
        if np.any(sizes.max(1) > _MAX_SPREAD * np.median(sizes, 1)):
            return None
        gain = np.ldexp(1.0, _FLOAT32_BITS - np.frexp(sizes.max(1))[1])
    levels = count.bit_length()
    filled = np.pad(thresholds, ((0, 0), (0, (1 << levels) - 1 - count)), "edge")
    table = np.floor(filled * gain[:, None])
    x = x * gain
    found = _reaches(x, table[:, len(table[0]) // 2])
    for level in range(1, levels):
        stride = 1 << levels - level
        rows = table[:, stride // 2 - 1 :: stride].reshape(-1, 1)
        index = (found + (np.arange(channels) << level)).reshape((*x.shape, 1))
        found = found * 2 + _reaches(x, index.apply(Lookup(rows)).reshape(x.shape))
    return found.clip(hi=count)


def _channel_axis(call: Call, x: Tensor, channels: int) -> int:
    layout = call.attribute("data_layout", "")
    if channels == 1 or layout.endswith("C"):
        return x.rank - 1
    if layout:
        return x.axis(layout.index("C") if "C" in layout else 1)
    # With three axes, qonnx assumes NWC, and its older releases NCW.
    return 2 if x.rank == 3 and x.shape[2] == channels else x.axis(1)


@lowers("MultiThreshold", domains=FINN)
def multi_threshold(call: Call) -> Tensor:
    """See [FINN and QONNX](optimized.md#finn-and-qonnx)."""
    call.ignore("out_dtype")  # it describes the result, and does not change it
    given = call.constant(1, "thresholds")
    if given.ndim != 2 or not 1 <= given.shape[1] <= _MAX_THRESHOLDS:
        raise Unsupported(f"it needs a row of 1 to {_MAX_THRESHOLDS:,} thresholds for each channel")
    x = call[0].ranked(1)
    axis = _channel_axis(call, x, len(given))
    if len(given) not in (1, x.shape[axis]):
        raise Unsupported(f"it has thresholds for {len(given)} channels, not {x.shape[axis]}")
    thresholds = np.sort(floats(given), 1)
    if np.all(thresholds == thresholds[0]):
        thresholds = thresholds[:1]
    x = x.move_axis(axis, -1)
    y = _by_rounding(x, thresholds) or _by_search(x, thresholds) or _by_comparisons(x, thresholds)
    y = y.affine(call.attribute("out_scale", 1.0), call.attribute("out_bias", 0.0))
    return y.move_axis(-1, axis).reshape(call[0].shape).as_quantized()
