"""Operators that select elements by their size or by a condition."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.arithmetic import non_zero_flags
from hwexport.frontend.operators.gathers import gather_each
from hwexport.frontend.padding import Extent, Padded, bare, padded
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import checked_shape
from hwexport.ir.ops.floating import ArgMax
from hwexport.ir.ops.scan import MAX_STEPS
from hwexport.ir.ops.suppression import Suppress


def _check_count(count: int, remedy: str) -> None:
    if count > MAX_STEPS:
        raise Unsupported(
            f"it selects {count:,} elements, past the limit of {MAX_STEPS:,}; {remedy}"
        )


@lowers("TopK")
def top_k(call: Call) -> list[Tensor]:
    """`K` must be constant. The result is always sorted, and a tie goes to the lower index."""
    x = call[0]
    axis = x.axis(call.attribute("axis", -1))
    count = np.asarray(call.setting("k", 1, 10)).item()
    call.ignore("sorted")
    if not 0 < count <= x.shape[axis]:
        raise Unsupported(f"it selects {count} of {x.shape[axis]} elements")
    _check_count(count, "lower its K")
    ranked = x if call.attribute("largest", 1) else -x
    indices = ranked.apply(ArgMax(axis, count)).typed(np.int64)
    return [gather_each(x, indices, axis), indices]


def _corners(boxes: Tensor) -> Tensor:
    """From a centre and a size. A box of negative size overlaps nothing."""
    centres = boxes.take(2, [0, 1])
    halves = boxes.take(2, [2, 3]).clip(lo=0) * 0.5
    return concat([centres - halves, centres + halves], 2)


def suppressed(call: Call, boxes: Tensor, scores: Tensor, candidates: Tensor) -> Padded:
    """The result of a NonMaxSuppression. `candidates` is zero for each box that is not real."""
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Unsupported(f"boxes {list(boxes.shape)} do not suit scores {list(scores.shape)}")
    batch, classes, length = scores.shape
    bound = min(np.asarray(call.constant(2, "max_output_boxes_per_class", 0)).item(), length)
    if bound < 1:
        raise Unsupported("its result is always empty; set `max_output_boxes_per_class`")
    _check_count(bound, "lower its `max_output_boxes_per_class`")
    overlap = np.asarray(call.constant(3, "iou_threshold", 0.0)).item()
    if not 0 <= overlap <= 1:
        raise Unsupported(f"its `iou_threshold` of {overlap} is outside 0 to 1")
    if call.choice("center_point_box", 0, (0, 1)):
        boxes = _corners(boxes)
    least = call.optional(4)
    if least and not (least.is_constant and least.array.item() <= np.finfo(np.float32).min):
        candidates = candidates.minimum((scores - bare(least).reshape(())).positive())
    candidates = candidates.expand(scores.shape)
    origin = call.builder.origin

    @cache
    def selected(most: int) -> Padded:
        count = min(most, bound)
        rows = batch * classes * count
        outer, call.builder.origin = call.builder.origin, origin
        picks = boxes.apply(Suppress(count, overlap), scores, candidates).reshape((rows, 1))
        groups = np.indices((batch, classes, count))[:2].reshape(2, rows).T
        flags = (picks.reshape((rows,)) + 1).clip(0, 1)
        extent = Extent.of(flags, flags)
        y = concat([call.tensor(groups, np.int64), picks], 1)
        call.builder.origin = outer
        return replace(padded(y, 0, extent if rows > count else extent.packed), shortened=selected)

    return selected(bound)


@lowers("NonMaxSuppression")
def non_max_suppression(call: Call) -> Tensor:
    """The result is [padded](indexing.md). Only the score threshold may be given at run time."""
    return suppressed(call, call[0], call[1], call[1].like(1))


def _extent_of(x: Tensor, length: int) -> Extent:
    """The first `length` elements of `x` are flags, or numbers that count as one unless zero."""
    flags = x.merged(0, x.rank).take(0, range(length))
    flags = flags if x.dtype.kind == "b" else non_zero_flags(flags)
    return Extent.of(flags.typed(np.int64), (x.value, length))


@lowers("NonZero")
def non_zero(call: Call) -> Tensor:
    """The result is [padded](indexing.md) to the size of the input."""
    x = call[0]
    if not x.rank:
        raise Unsupported("its input is a scalar")
    shape = checked_shape((x.rank, math.prod(x.shape)))
    coordinates = call.tensor(np.indices(x.shape).reshape(shape), np.int64)
    return padded(coordinates, 1, _extent_of(x, shape[1]))


@lowers("Compress")
def compress(call: Call) -> Tensor:
    """With a run-time condition, the result is [padded](indexing.md)."""
    x = call[0]
    condition = call[1]
    axis = call.attribute("axis", None)
    x, axis = (x.merged(0, x.rank), 0) if axis is None else (x, x.axis(axis))
    length = min(math.prod(condition.shape), x.shape[axis])
    if condition.is_constant:
        return x.take(axis, np.flatnonzero(condition.array.ravel()[:length]))
    return padded(x.take(axis, range(length)), axis, _extent_of(condition, length))
