"""Rules for shapes and data movement, where a length or a shape depends on the data."""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.frontend.operators.shapes import sliced
from hwexport.frontend.padded_rules.dispatch import PaddedCall, pads, unfit
from hwexport.frontend.padding import (
    Extent,
    Measured,
    Padded,
    aligned,
    bare,
    filled,
    measured,
    packed,
    padded,
    varies,
    with_lengths,
)
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import Array, Shape, checked_shape
from hwexport.ir.ops.movement import resized

_TWO_AXES = "the lengths of two axes of its result would depend on the data"


def _varying_axis(dims: Array) -> int | None:
    """The column of a table of shapes that is not constant."""
    axes = [axis for axis, column in enumerate(dims.T) if varies(column)]
    if len(axes) > 1:
        raise Unsupported(_TWO_AXES)
    return axes[0] if axes else None


def _lengths(call: PaddedCall, x: Tensor, axis: int) -> Array:
    """The length of an axis that is about to change, for each value of the count."""
    if not isinstance(x, Padded):
        return np.full(call.count.bound + 1, x.shape[axis])
    if axis != x.along:
        raise Unsupported(_TWO_AXES)
    return x.extent.lengths


@pads("Shape", "Size")
def shape_of(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    (fixed,) = call.plain()
    if call.type == "Size":
        size = x.extent.length.reshape(()) * (math.prod(x.shape) // x.extent.bound)
        return measured(size, [x.extent])
    axes = np.arange(x.rank)[call.attribute("start", 0) : call.attribute("end", None)]
    if x.along not in axes:
        return fixed
    own = axes == x.along
    return measured(x.extent.length.affine(own, np.where(own, 0, fixed.array)), [x.extent])


def _reshaped(x: Padded, before: Shape, after: Shape) -> Tensor:
    """`x` with the axes `before` and `after` around one axis that takes up the rest."""
    outer, outer_rest = divmod(math.prod(x.shape[: x.along]), math.prod(before))
    old = math.prod(x.shape[x.along + 1 :])
    new = math.prod(after)
    extent = x.extent
    if not outer_rest and old % new == 0:  # other axes merge into the padded one
        inner = old // new
        if outer * inner > 1:
            flags = extent.real.reshape((1, extent.bound, 1)).expand((outer, 1, inner)).merged(0, 3)
            in_front = outer == 1 and not extent.flags
            lengths = extent.lengths * outer * inner
            extent = Extent(
                extent.count, lengths, None if in_front else flags, (extent.key, outer, inner)
            )
        return padded(bare(x).reshape((*before, extent.bound, *after)), len(before), extent)
    if outer != 1 or outer_rest or np.any(extent.lengths * old % new):
        raise unfit(f"it splits axis {x.along}")
    lengths = extent.lengths * old // new
    y = bare(packed(x)).reshape((*before, lengths.max(), *after))
    return with_lengths(y, len(before), extent.count, lengths)


@pads("Reshape")
def reshape(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    lengths = x.extent.lengths
    dims = call.table(1, "shape").copy()
    if not call.attribute("allowzero", 0):
        for axis in np.flatnonzero(~dims.any(0)):
            dims[:, axis] = lengths if axis == x.along else x.shape[axis]
    sizes = lengths * (math.prod(x.shape) // x.extent.bound)
    for axis in np.flatnonzero(np.all(dims == -1, 0)):
        rest = np.delete(dims, axis, 1).prod(1)
        found = sizes // np.maximum(rest, 1)
        dims[:, axis] = np.where(rest > 0, found, found[rest.argmax()])
    along = _varying_axis(dims)
    if along is None or np.any(dims.prod(1) != sizes) or not all(x.shape):
        raise unfit(f"its shape does not follow axis {x.along} of its input")
    shape = tuple(map(int, dims[-1]))
    return _reshaped(x, shape[:along], shape[along + 1 :])


@pads("Flatten")
def flatten(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    rows, columns = call.plain()[0].shape
    axis = call.attribute("axis", 1)
    in_rows = x.along < (axis + x.rank if axis < 0 else axis)
    return _reshaped(x, (), (columns,)) if in_rows else _reshaped(x, (rows,), ())


@pads("Squeeze")
def squeeze(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    named = call.setting("axes", 1, 13, None)
    axes = [x.along] if named is None else [x.axis(axis) for axis in np.ravel(named)]
    if x.along in axes:
        raise unfit(f"it can remove axis {x.along}")
    return padded(call.plain()[0], x.along - sum(axis < x.along for axis in axes), x.extent)


@pads("Unsqueeze")
def unsqueeze(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    (y,) = call.plain()
    added = [y.axis(axis) for axis in np.ravel(call.setting("axes", 1, 13))]
    return padded(y, [axis for axis in range(y.rank) if axis not in added][x.along], x.extent)


@pads("Transpose")
def transpose(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    axes = list(call.attribute("perm", reversed(range(x.rank))))
    return padded(call.plain()[0], axes.index(x.along), x.extent)


@pads("Split")
def split(call: PaddedCall) -> Sequence[Tensor]:
    x = call.only_padded()
    if x.axis(call.attribute("axis", 0)) == x.along:
        raise unfit(f"it splits axis {x.along}")
    return call.alike(x)


@pads("Tile")
def tile(call: PaddedCall) -> Sequence[Tensor]:
    x = call.only_padded()
    if call.constant(1, "repeats")[x.along] != 1:
        raise unfit(f"it repeats axis {x.along}")
    return call.alike(x)


def _joined(parts: Sequence[Tensor], axis: int) -> Extent:
    """The extent of parts that follow each other along their padded axis."""
    extents = [x.extent for x in parts if isinstance(x, Padded)]
    ones = extents[0].real.like
    each = [x.extent.real if isinstance(x, Padded) else ones(np.ones(x.shape[axis])) for x in parts]
    flags = concat(each, 0)
    source = "concat", *(x.extent.key if isinstance(x, Padded) else x.shape[axis] for x in parts)
    if len({extent.count for extent in extents}) > 1:
        return Extent.of(flags, source)
    lengths = sum(x.extent.lengths if isinstance(x, Padded) else x.shape[axis] for x in parts)
    return Extent(extents[0].count, np.asarray(lengths), flags, source)


@pads("Concat")
def concatenate(call: PaddedCall) -> Tensor:
    axis = call[0].axis(call.attribute("axis"))
    parts = [x for x in call.inputs if x.shape[axis]] or [call[0]]
    axes = {x.along for x in parts if isinstance(x, Padded)}
    if len(parts) == 1:
        return parts[0]
    if axes == {axis}:
        return padded(concat(list(map(bare, parts)), axis), axis, _joined(parts, axis))
    parts = aligned(parts)
    first = parts[0]
    if len(axes) > 1 or not (isinstance(first, Padded) and all(type(x) is Padded for x in parts)):
        raise Unsupported("the lengths of its inputs depend on the data in different ways")
    return padded(concat(list(map(bare, parts)), axis), first.along, first.extent)


def _slice_axis(call: PaddedCall, x: Tensor, axis: int, ends: Array, step: int) -> Tensor:
    """`ends` holds the start and the stop for each value of the count."""
    start, stop = ends[0].tolist()
    if not varies(ends) and not (isinstance(x, Padded) and axis == x.along):
        y = sliced(bare(x), axis, start, stop, step)
        return padded(y, x.along, x.extent) if isinstance(x, Padded) else y
    lengths = _lengths(call, x, axis)[:, None]
    first, last = np.where(ends < 0, ends + lengths, ends).clip(0, lengths).T
    if step == 1 and np.array_equal(last - first, lengths[:, 0]):
        return x
    if step != 1 or start < 0 or varies(ends[:, 0]):
        raise unfit(f"it slices axis {axis} with a step, or not from a fixed start")
    if isinstance(x, Padded) and x.shortened and stop > 0 and not varies(ends):
        x = x.shortened(stop)
        kept = (x.extent.lengths.clip(max=stop) - start).clip(min=0)
    else:
        kept = (last - first).clip(min=0)
    count = x.extent.count if isinstance(x, Padded) else call.count
    y = bare(packed(x) if isinstance(x, Padded) else x)
    return with_lengths(sliced(y, axis, start, y.shape[axis], 1), axis, count, kept)


@pads("Slice")
def slice_(call: PaddedCall) -> Tensor:
    x = call[0]
    ends = np.stack([call.table(1, "starts", 10), call.table(2, "ends", 10)], 2)
    axes = call.setting("axes", 3, 10, range(ends.shape[1]))
    steps = call.constant(4, "steps", [1] * ends.shape[1])
    if varies(ends) and isinstance(x, Padded):  # the tables hold for its present count alone
        x = padded(x, x.along, x.extent)
    for axis, own, step in zip(axes, ends.swapaxes(0, 1), steps, strict=True):
        x = _slice_axis(
            call, bare(x) if isinstance(x, Measured) else x, x.axis(axis), own, int(step)
        )
    return x


@pads("Pad")
def pad(call: PaddedCall) -> Tensor | Sequence[Tensor]:
    x = call[0]
    axes = [x.axis(axis) for axis in call.constant(3, "axes", range(x.rank))]
    amounts = call.table(1, "pads", 11).reshape(-1, 2, len(axes))
    changed = [axis for i, axis in enumerate(axes) if amounts[:, :, i].any()]
    if isinstance(x, Padded) and x.along not in changed and not varies(amounts):
        return call.alike(x)
    axis, *others = changed
    before, after = amounts[:, :, axes.index(axis)].T
    if (
        others
        or varies(before)
        or before[0] < 0
        or call.attribute("mode", "constant") != "constant"
    ):
        raise unfit(f"it does more than add a constant to the ends of axis {axis}")
    value = bare(call.optional(2) or call.tensor(call.attribute("value", 0), x.dtype)).reshape(())
    lengths = (before + _lengths(call, x, axis) + after).clip(min=0)
    y = filled(packed(x), value) if isinstance(x, Padded) else bare(x)
    checked_shape(resized(y.shape, axis, lengths.max()))

    def border(length: int) -> list[Tensor]:
        return [value.expand(resized(y.shape, axis, length))] if length > 0 else []

    parts = [*border(before[0]), y, *border(lengths.max() - before[0] - y.shape[axis])]
    return with_lengths(concat(parts, axis).typed(x.dtype), axis, call.count, lengths)


@pads("Expand")
def expand(call: PaddedCall) -> Tensor:
    x = call[0]
    dims = call.table(1, "shape")
    dims = np.pad(dims, ((0, 0), (max(x.rank - dims.shape[1], 0), 0)), constant_values=1)
    rank = dims.shape[1]
    axis = _varying_axis(dims)
    if isinstance(x, Padded):
        extent = x.extent
        if axis not in (None, axis := x.along + rank - x.rank):
            raise Unsupported(_TWO_AXES)
        fits = np.all(dims[:, axis] == 1) or np.array_equal(dims[:, axis], extent.lengths)
    else:
        assert axis is not None
        extent = call.extent_for(dims[:, axis])
        fits = bare(x).ranked(rank).shape[axis] == 1
    if not fits:
        raise unfit(f"its input does not broadcast along axis {axis}")
    shape = call.tensor(resized(tuple(dims[-1]), axis, extent.bound), np.int64)
    return padded(call.plain(x, shape)[0], axis, extent)


@pads("ConstantOfShape")
def constant_of_shape(call: PaddedCall) -> Tensor:
    dims = call.table(0, "input")
    axis = _varying_axis(dims)
    assert axis is not None
    extent = call.extent_for(dims[:, axis].clip(min=0))
    shape = call.tensor(resized(tuple(dims[-1]), axis, extent.bound), np.int64)
    return padded(call.plain(shape)[0], axis, extent)


@pads("Range")
def range_(call: PaddedCall) -> Tensor:
    start = call.constant(0, "start").item()
    delta = call.constant(2, "delta").item()
    lengths = np.ceil((call.table(1, "limit")[:, 0] - start) / delta).clip(min=0).astype(np.int64)
    (most,) = checked_shape([lengths.max()])
    numbers = call.tensor(start + delta * np.arange(most), call[0].dtype)
    return with_lengths(numbers, 0, call.count, lengths)
