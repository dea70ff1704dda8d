"""MatMulNBits: weights of 2, 4 or 8 bits, with a scale and a zero point for each block."""

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.products import product, weighted_sum
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, checked_shape


def _unpacked(packed: Array, rows: int, count: int, bits: int, role: str) -> Array:
    """`count` codes for each row. A byte holds its first code in its lowest bits."""
    if packed.dtype != np.uint8 or packed.size != rows * ceil_div(count * bits, 8):
        raise Unsupported(f"its input `{role}` does not hold {rows}x{count} codes of {bits} bits")
    checked_shape([rows, count])
    codes = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return floats(codes.reshape(rows, -1)[:, :count] & (1 << bits) - 1)


def _zero_points(call: Call, rows: int, blocks: int, bits: int) -> Array:
    zeros = call.constant(3, "zero_points", None)
    if zeros is None:
        return np.full((rows, blocks), 2.0 ** (bits - 1))
    if call[3].is_integer:
        return _unpacked(zeros, rows, blocks, bits, "zero_points")
    return floats(zeros).reshape(rows, blocks)


def _blockwise_product(x: Tensor, codes: Array, scales: Array, block_of: Array) -> Tensor:
    """A grouped dense layer with a group for each block, and then the sum of the scaled groups."""
    rows, blocks = scales.shape
    members = [np.flatnonzero(block_of == block) for block in range(blocks)]
    size = max(map(len, members))
    checked_shape([rows, blocks, size])
    # A short block is filled up with the last input, at a weight of zero.
    last = len(block_of) - 1
    columns = np.array([np.pad(m, (0, size - len(m)), constant_values=last) for m in members])
    present = np.arange(size) < np.array([[len(m)] for m in members])
    weights = (codes[:, columns] * present).swapaxes(0, 1).reshape(-1, 1, size)
    source = Tensor(x.builder, weights, x.dtype, quantized=True)
    sums = weighted_sum(x.take(-1, columns.ravel()), source, weights, groups=blocks)
    parts = (sums * scales.T.ravel()).reshape((*x.shape[:-1], blocks, rows))
    return parts.reduce("sum", [-2]).reshape((*x.shape[:-1], rows))


@lowers("MatMulNBits", domains=MICROSOFT)
def matmul_nbits(call: Call) -> Tensor:
    """See [block-quantized weights](optimized.md#block-quantized-weights)."""
    call.ignore("accuracy_level")  # a lower bound on the precision of a float implementation
    call.choice("weight_prepacked", 0, (0,))
    bits = call.choice("bits", 4, (2, 4, 8))
    inputs, rows, size = (call.attribute(name) for name in ("K", "N", "block_size"))
    x = call[0]
    if x.shape[-1:] != (inputs,) or min(rows, size) < 1:
        raise Unsupported(f"its K, N and block_size do not fit an input of shape {list(x.shape)}")
    blocks = ceil_div(inputs, size)
    codes = _unpacked(call.constant(1, "B"), rows, blocks * size, bits, "B")[:, :inputs]
    scales = floats(call.constant(2, "scales")).reshape(rows, blocks)
    zeros = _zero_points(call, rows, blocks, bits)
    block_of = call.constant(4, "g_idx", np.arange(inputs) // size)[:inputs]
    if block_of.shape != (inputs,) or block_of.min() < 0 or block_of.max() >= blocks:
        raise Unsupported(f"its input `g_idx` must give each input one of {blocks} blocks")
    codes -= zeros[:, block_of]
    if np.array_equal(zeros, np.rint(zeros)):
        y = _blockwise_product(x, codes, scales, block_of)
    else:  # the weights lie on no integer grid, and are rounded like float ones
        y = product(x, x.like((codes * scales[:, block_of]).T))
    bias = call.optional(5)
    return y + bias if bias else y
