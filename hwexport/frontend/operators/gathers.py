"""The Gather operators, with indices that are constant or computed at run time."""

import math

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, floats
from hwexport.ir.ops.pointwise import Lookup
from hwexport.ir.ops.reductions import MatMul


def _position(indices: Tensor, length: int) -> Tensor:
    """A negative index counts from the end, and one that is out of range clamps."""
    return (indices + (-indices).positive() * length).clip(0, length - 1)


def gather_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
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


@lowers("GatherND")
def gather_nd(call: Call) -> Tensor:
    """With constant indices and no batch axes."""
    call.choice("batch_dims", 0, (0,))
    x = call[0]
    indices = np.moveaxis(call.constant(1, "indices").astype(np.int64), -1, 0)
    flat_indices = np.arange(math.prod(x.shape[: len(indices)])).reshape(x.shape[: len(indices)])
    return gather_along(x.merged(0, len(indices)), call.tensor(flat_indices[tuple(indices)]), 0)


@lowers("GatherElements")
def gather_elements(call: Call) -> Tensor:
    x = call[0]
    wanted = call[1]
    axis = x.axis(call.attribute("axis", 0))
    position = _position(wanted, x.shape[axis])
    if x.is_constant or wanted.is_constant:
        where = list(np.indices(wanted.shape))
        where[axis] = np.zeros_like(where[axis])
        flat = position * math.prod(x.shape[axis + 1 :]) + np.ravel_multi_index(where, x.shape)
        return gather_along(x.merged(0, x.rank), flat, 0)
    for other in set(range(x.rank)) - {axis}:
        x = x.take(other, range(wanted.shape[other]))
    rows = x.move_axis(axis, -1)
    position = position.move_axis(axis, -1)
    chosen = position.reshape((*position.shape, 1)).one_hot(rows.shape[-1])
    found = chosen.apply(
        MatMul(transposed=True), rows.reshape((*rows.shape[:-1], 1, rows.shape[-1]))
    )
    return found.reshape(position.shape).move_axis(-1, axis).typed(x.dtype)
