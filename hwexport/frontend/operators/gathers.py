"""The Gather operators, with indices that are constant or computed at run time."""

import math
from dataclasses import replace

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.pointwise import Lookup
from hwexport.ir.ops.reductions import MatMul


def _position(indices: Tensor, length: int) -> Tensor:
    """A negative index counts from the end, and one that is out of range clamps."""
    return (indices + (-indices).positive() * length).clip(0, length - 1)


def gather_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    if not math.prod((*before, *after)):
        return x.like(np.empty((*before, *indices.shape, *after)))
    if indices.is_constant:
        wanted = indices.array.astype(np.int64).ravel()
        picked = x.take(axis, np.where(wanted < 0, wanted + length, wanted))
        return picked.reshape((*before, *indices.shape, *after))
    position = _position(indices, length).reshape((math.prod(indices.shape), 1))
    if x.is_constant:
        rows = floats(np.moveaxis(x.array, axis, 0)).reshape(length, -1)
        found = position.apply(Lookup(rows)).typed(x.dtype)
    else:
        chosen = position.one_hot(length)
        found = chosen.apply(MatMul(), x.move_axis(axis, 0).merged(1, x.rank)).typed(x.dtype)
    found = found.reshape((position.shape[0], math.prod(before), math.prod(after)))
    return found.transpose((1, 0, 2)).reshape((*before, *indices.shape, *after))


@lowers("Gather")
def gather(call: Call) -> Tensor:
    """A run-time index that is out of range clamps."""
    return gather_along(call[0], call[1], call[0].axis(call.attribute("axis", 0)))


def unexpanded(x: Tensor) -> Tensor:
    """`x` before an Expand: the axes along which it only repeats have a length of one."""
    if x.is_constant:
        for axis in range(x.rank):
            if np.all(x.array == (first := x.array.take([0], axis))):
                x = replace(x, data=first)
        return x
    node = x.builder.producers.get(x.value)
    if node and isinstance(node.op, Take) and node.inputs[0].shape[node.op.axis] == 1:
        return unexpanded(replace(x, data=node.inputs[0]))
    return x


def index_order(indices: Tensor, axis: int) -> tuple[list[int], list[int]]:
    """The axes besides `axis` along which the indices vary, and those along which they do not."""
    others = [other for other in range(indices.rank) if other != axis]
    return [a for a in others if indices.shape[a] > 1], [a for a in others if indices.shape[a] == 1]


@lowers("GatherND")
def gather_nd(call: Call) -> Tensor:
    """A run-time index that is out of range clamps."""
    x = call[0]
    indices = call[1]
    batch = call.attribute("batch_dims", 0)
    depth = indices.shape[-1]
    if batch + depth > x.rank or batch >= indices.rank or x.shape[:batch] != indices.shape[:batch]:
        raise Unsupported(f"indices of shape {list(indices.shape)} do not suit {list(x.shape)}")
    flat = indices.like(0)
    for column, length in enumerate(x.shape[batch : batch + depth]):
        part = indices.take(-1, [column])
        if part.is_constant and np.any((part.array < -length) | (part.array >= length)):
            raise Unsupported(f"an index is outside an axis of length {length}")
        flat = flat * length + _position(part, length)
    rows = x.merged(batch, batch + depth)
    shape = (*indices.shape[:-1], *x.shape[batch + depth :])
    count = math.prod(x.shape[:batch])
    if count == 1:
        return gather_along(rows.merged(0, batch + 1), flat, 0).reshape(shape)
    rows = rows.reshape((count, rows.shape[batch], math.prod(rows.shape[batch + 1 :])))
    flat = flat.reshape((count, math.prod(flat.shape) // count, 1))
    return gather_each(rows, flat.expand((1, 1, rows.shape[2])), 1).reshape(shape)


def gather_each(x: Tensor, wanted: Tensor, axis: int) -> Tensor:
    """NumPy's `take_along_axis`."""
    if wanted.rank != x.rank:
        raise Unsupported(f"indices of shape {list(wanted.shape)} do not suit {list(x.shape)}")
    if x.is_constant or wanted.is_constant:
        where = list(np.indices(wanted.shape))
        where[axis] = np.zeros_like(where[axis])
        steps = _position(wanted, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
        return gather_along(x.merged(0, x.rank), steps + np.ravel_multi_index(where, x.shape), 0)
    for other in set(range(x.rank)) - {axis}:
        x = x.take(other, range(wanted.shape[other]))
    # Elements that share an index also share its one-hot code, and form the columns of a matrix.
    position = _position(unexpanded(wanted), x.shape[axis])
    batch, columns = index_order(position, axis)
    order = [*batch, axis, *columns]
    rows = x.transpose(order).merged(len(batch) + 1, x.rank)
    chosen = position.transpose(order).merged(len(batch) + 1, x.rank).one_hot(x.shape[axis])
    if rows.shape[-1] == 1:
        found = chosen.apply(MatMul(transposed=True), rows.move_axis(-1, -2))
    else:
        found = chosen.apply(MatMul(), rows)
    found = found.reshape((*chosen.shape[:-1], *(x.shape[other] for other in columns)))
    return found.transpose(np.argsort(order)).expand(wanted.shape).typed(x.dtype)


@lowers("GatherElements")
def gather_elements(call: Call) -> Tensor:
    return gather_each(call[0], call[1], call[0].axis(call.attribute("axis", 0)))
