"""Shapes and data movement."""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array


@lowers("Shape", folds=True)
def shape_of(call: Call) -> Tensor:
    dims = call[0].shape[call.attribute("start", 0) : call.attribute("end", None)]
    return call.tensor(dims, np.int64)


@lowers("Size", folds=True)
def size_of(call: Call) -> Tensor:
    return call.tensor(math.prod(call[0].shape), np.int64)


@lowers("Identity", folds=True)
def identity(call: Call) -> Tensor:
    return call[0]


@lowers("Dropout", folds=True)
def dropout(call: Call) -> list[Tensor]:
    """Not in training mode."""
    call.ignore("ratio", "seed")
    if call.constant(2, "training_mode", False) and call.constant(1, "ratio", 0.5):
        raise Unsupported("it is in training mode; export the model for inference")
    mask = call.tensor(np.ones(call[0].shape), bool if call.version >= 10 else call[0].dtype)
    return [call[0], mask]


@lowers("Reshape", folds=True)
def reshape(call: Call) -> Tensor:
    x = call[0]
    dims = [int(n) for n in call.constant(1, "shape")]
    if not call.attribute("allowzero", 0):
        dims = [n or x.shape[i] for i, n in enumerate(dims)]
    if dims.count(-1) == 1:
        dims[dims.index(-1)] = math.prod(x.shape) // max(-math.prod(dims), 1)
    return x.reshape(dims)


@lowers("Flatten", folds=True)
def flatten(call: Call) -> Tensor:
    x = call[0]
    axis = call.attribute("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze", folds=True)
def squeeze(call: Call) -> Tensor:
    x = call[0]
    axes = call.setting("axes", 1, 13, None)
    units = [i for i, n in enumerate(x.shape) if n == 1]
    removed = units if axes is None else [x.axis(axis) for axis in np.ravel(axes)]
    return x.reshape(n for i, n in enumerate(x.shape) if i not in removed)


@lowers("Unsqueeze", folds=True)
def unsqueeze(call: Call) -> Tensor:
    axes = tuple(int(axis) for axis in np.ravel(call.setting("axes", 1, 13)))
    return call[0].reshape(np.expand_dims(np.broadcast_to(0, call[0].shape), axes).shape)


@lowers("Transpose")
def transpose(call: Call) -> Tensor:
    return call[0].transpose(call.attribute("perm", reversed(range(call[0].rank))))


@lowers("Concat")
def concatenate(call: Call) -> Tensor:
    return concat(call.inputs, call.attribute("axis"))


@lowers("Split")
def split(call: Call) -> list[Tensor]:
    x = call[0]
    axis = x.axis(call.attribute("axis", 0))
    length = x.shape[axis]
    count = call.attribute("num_outputs", len(call.outputs))
    sizes = call.setting("split", 1, 13, None)
    if not sizes:
        part_size = ceil_div(length, count)
        sizes = [part_size] * (count - 1) + [length - part_size * (count - 1)]
    if sum(sizes) != length:
        raise Unsupported(f"parts of {sizes} do not add up to an axis of {length}")
    return [_take(x, axis, np.arange(end - n, end)) for n, end in zip(sizes, np.cumsum(sizes))]


def _take(x: Tensor, axis: int, indices: Array) -> Tensor:
    """An empty result is a constant, which a later Concat can drop."""
    if len(indices):
        return x.take(axis, indices)
    return x.like(np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :])))


def sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    length = x.shape[axis]
    first = max(start, -length)  # ONNX clamps a backward start to 0, where Python stops
    return _take(x, axis, np.arange(length)[first:end:step])


@lowers("Slice")
def slice_(call: Call) -> Tensor:
    x = call[0]
    starts = call.setting("starts", 1, 10)
    ends = call.setting("ends", 2, 10)
    axes = call.setting("axes", 3, 10, range(len(starts)))
    steps = call.constant(4, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = sliced(x, x.axis(axis), start, end, int(step))
    return x


def _pad_constant(x: Tensor, axis: int, before: int, after: int, pad_value: Tensor) -> Tensor:
    def border(length: int) -> Tensor:
        return pad_value.reshape(()).expand((*x.shape[:axis], length, *x.shape[axis + 1 :]))

    parts = [x]
    if before:
        parts.insert(0, border(before))
    if after:
        parts.append(border(after))
    return concat(parts, axis).typed(x.dtype)


@lowers("Pad")
def pad(call: Call) -> Tensor:
    x = call[0]
    pads = call.setting("pads", 1, 11)
    mode = call.choice("mode", "constant", ("constant", "reflect", "edge", "wrap"))
    pad_value = call.optional(2) or x.like(call.attribute("value", 0.0))
    axes = [x.axis(axis) for axis in call.constant(3, "axes", range(x.rank))]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        before = max(before, 0)
        after = max(after, 0)
        if mode == "constant":
            x = _pad_constant(_take(x, axis, kept), axis, before, after, pad_value)
        else:
            x = x.take(axis, np.pad(kept, (before, after), mode))
    return x


@lowers("Trilu")
def triangle(call: Call) -> Tensor:
    x = call[0]
    k = np.asarray(call.constant(1, "k", 0)).item()
    rows, columns = np.indices(x.shape[-2:])
    kept = columns - rows >= k if call.attribute("upper", 1) else columns - rows <= k
    return call.tensor(kept).select(x, x.like(0)) if not x.is_integer else x * kept


@lowers("Expand")
def expand(call: Call) -> Tensor:
    return call[0].expand(tuple(int(n) for n in call.constant(1, "shape")))


@lowers("Tile")
def tile(call: Call) -> Tensor:
    x = call[0]
    for axis, count in zip(range(x.rank), call.constant(1, "repeats"), strict=True):
        x = x.take(axis, np.tile(np.arange(x.shape[axis]), int(count)))
    return x


def _regroup(x: Tensor, dims: Sequence[int], axes: Sequence[int], result: Sequence[int]) -> Tensor:
    """Rearrange an image with its channels last, which is how the targets hold it."""
    moved = x.move_axis(1, -1).reshape(dims).transpose(axes)
    return moved.reshape(result).move_axis(-1, 1)


@lowers("DepthToSpace")
def depth_to_space(call: Call) -> Tensor:
    (n, c, h, w) = call[0].shape
    b = call.attribute("blocksize")
    result = n, h * b, w * b, c // b**2
    if call.choice("mode", "DCR", ("DCR", "CRD")) == "DCR":
        return _regroup(call[0], (n, h, w, b, b, c // b**2), (0, 1, 3, 2, 4, 5), result)
    return _regroup(call[0], (n, h, w, c // b**2, b, b), (0, 1, 4, 2, 5, 3), result)


@lowers("SpaceToDepth")
def space_to_depth(call: Call) -> Tensor:
    (n, c, h, w) = call[0].shape
    b = call.attribute("blocksize")
    blocks_first = call.choice("mode", "DCR", ("DCR", "CRD")) == "DCR"
    axes = (0, 1, 3, 2, 4, 5) if blocks_first else (0, 1, 3, 5, 2, 4)
    return _regroup(call[0], (n, h // b, b, w // b, b, c), axes, (n, h // b, w // b, c * b**2))
