"""Matrix products."""

import math

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array
from hwexport.ir.real import ExactConv
from hwexport.ir.sums import Conv
from hwexport.ir.window import Window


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
    if b.is_constant and math.prod(b.shape[:-2]) == 1:
        return weighted_sum(a.ranked(b.rank), b, b.array.reshape(b.shape[-2:]).T[:, None])
    if a.is_constant and math.prod(a.shape[:-2]) == 1:
        return product(b.move_axis(-1, -2), a.move_axis(-1, -2)).move_axis(-1, -2)
    terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return terms.reduce("sum", [-2]).reshape((*terms.shape[:-2], b.shape[-1]))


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
    y, addend = general_product(call, call[0], call[1]), call.optional(2)
    beta = call.attribute("beta", 1.0)
    return y if addend is None else y + addend * beta
