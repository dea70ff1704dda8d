"""Matrix products."""

import math

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array, broadcast
from hwexport.ir.ops.floating import ExactConv
from hwexport.ir.ops.reductions import Conv, MatMul
from hwexport.ir.ops.window import Window


def weighted_sum(
    x: Tensor, source: Tensor, weights: Array, window: Window = (), groups: int = 1
) -> Tensor:
    """A convolution with `weights`, which are a rearrangement of the constant `source`."""
    if not np.all(np.isfinite(floats(weights))):
        raise Unsupported("its weights hold NaN or infinity")
    kind = ExactConv if source.quantized or source.is_integer else Conv
    return x.apply(kind(np.ascontiguousarray(floats(weights)), window, groups))


def product(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `a @ b`."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Unsupported(f"shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    if b.rank == 1:
        column = product(a, b.reshape((*b.shape, 1)))
        return column.reshape(column.shape[:-1])
    if a.rank == 1:
        row = product(a.ranked(2), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    if b.is_constant:
        return _by_constant(a, b)
    if a.is_constant:
        return product(b.move_axis(-1, -2), a.move_axis(-1, -2)).move_axis(-1, -2)
    if a.shape[-1] == 1:
        return a * b
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    a = a.expand((*batch, *a.shape[-2:]))
    if math.prod(b.shape[:-2]) == 1 < math.prod(batch):  # one matrix serves all rows
        y = a.merged(0, a.rank - 1).apply(MatMul(), b.reshape(b.shape[-2:]))
        return y.reshape((*a.shape[:-1], b.shape[-1]))
    return a.apply(MatMul(), b.expand((*batch, *b.shape[-2:])))


def _by_constant(a: Tensor, b: Tensor) -> Tensor:
    """A dense layer, with a group for each of the constant's matrices."""
    rank = max(a.rank, b.rank)
    a = a.ranked(rank)
    b = b.ranked(rank)
    weights = b.array.swapaxes(-1, -2).reshape(-1, 1, a.shape[-1])
    own = [axis for axis in range(rank - 2) if b.shape[axis] > 1]
    if not own:
        return weighted_sum(a, b, weights)
    order = [*(axis for axis in range(rank - 1) if axis not in own), *own, rank - 1]
    moved = a.expand((*b.shape[:-2], 1, 1)).transpose(order)
    rows = moved.merged(rank - 1 - len(own), rank)
    y = weighted_sum(rows, b, weights, groups=math.prod(b.shape[:-2]))
    return y.reshape((*moved.shape[:-1], b.shape[-1])).transpose(np.argsort(order))


@lowers("MatMul")
def matmul(call: Call) -> Tensor:
    return product(call[0], call[1])


def general_product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Gemm without its addend."""
    a = a.move_axis(-1, -2) if call.attribute("transA", 0) else a
    b = b.move_axis(-1, -2) if call.attribute("transB", 0) else b
    return product(a, b) * float(call.attribute("alpha", 1.0))


@lowers("Gemm")
def gemm(call: Call) -> Tensor:
    y = general_product(call, call[0], call[1])
    addend = call.optional(2)
    beta = call.attribute("beta", 1.0)
    return y if addend is None else y + addend * beta
