"""Gradient rules for the products of `frontend/patches.py`, in the forms that run fastest."""

import numpy as np

from hwexport.autodiff.adjoints import RULES, Backward, GradientRule, Gradients, scatter
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, concat
from hwexport.ir.graph import Array, Builder, Node, Op, Value
from hwexport.ir.ops.floating import Arithmetic
from hwexport.ir.ops.movement import Concat, Reshape, Take, resized
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.reductions import MatMul

_FULL_ROW = 16
"""A row of this many elements fills a vector."""


def _swapped(x: Tensor) -> Tensor:
    if 1 in x.shape[-2:]:
        return x.reshape((*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return x.move_axis(-1, -2)


def _matmul(op: MatMul, p: Backward) -> Gradients:
    """For the second gradient, the smaller factor is transposed, and the larger fills the lanes."""
    a, b = p.operands
    if a.is_constant or b.is_constant or p.g.is_constant:
        return RULES[op](op, p)
    first = p.g.apply(MatMul(not op.transposed), b)
    is_flipped = a.shape[-1] > p.g.shape[-1]
    if a.shape[-2] == 1 and min(a.shape[-1], p.g.shape[-1]) >= _FULL_ROW:
        is_flipped = op.transposed
    second = product(_swapped(p.g), a) if is_flipped else product(_swapped(a), p.g)
    return first, second if is_flipped == op.transposed else _swapped(second)


def _maker(builder: Builder, x: Value) -> Node | None:
    """The node that makes the elements of `x`, before any reshapes."""
    node = builder.producers.get(x)
    return _maker(builder, node.inputs[0]) if node and isinstance(node.op, Reshape) else node


def _depthwise_factors(g: Tensor) -> tuple[Tensor, Tensor] | None:
    """If `g` is [row, 1, channel] times [1, tap, channel]: those two."""
    node = _maker(g.builder, g.value)
    if not (node and isinstance(node.op, Arithmetic) and node.op.kind == "multiply"):
        return None
    repeated, kernel = node.inputs
    repeat = g.builder.producers.get(repeated)
    if not (repeat and isinstance(repeat.op, Take) and len(repeated.shape) == 3):
        return None
    rows, taps, channels = repeated.shape
    shapes = repeat.inputs[0].shape, kernel.shape, g.shape[-1]
    if shapes != ((rows, 1, channels), (1, taps, channels), channels):
        return None
    return Tensor(g.builder, repeat.inputs[0], g.dtype), Tensor(g.builder, kernel, g.dtype)


def _depthwise(g: Tensor, indices: Array, length: int) -> Tensor | None:
    """The scatter of a depthwise layer's products, as a gather of their factors."""
    if g.rank != 3 or not (factors := _depthwise_factors(g)):
        return None
    rows, kernel = factors
    batch, _, channels = g.shape
    taps = kernel.shape[1]
    inside = np.flatnonzero(indices < length)
    places = indices[inside] * taps + inside % taps
    if len(indices) % taps or len(np.unique(places)) < len(places):
        return None
    count = len(indices) // taps
    sources = np.full(length * taps, count)
    sources[places] = inside // taps
    zeros = g.like(np.zeros((batch, 1, channels)))
    patches = concat([rows.reshape((batch, count, channels)), zeros], 1).take(1, sources)
    sums = (patches.reshape((batch * length, taps, channels)) * kernel).reduce("sum", [1])
    return sums.reshape((batch, length, channels))


def _take(op: Take, p: Backward) -> Gradients:
    """Padding is one constant entry that many taps read. Its gradient is not summed."""
    producers = p.g.builder.producers
    length = used = p.x.shape[op.axis]
    node = producers.get(p.x.value)
    if node and isinstance(node.op, Concat) and node.op.axis == op.axis:
        last = node.inputs[-1]
        used -= 0 if constant_of(producers.get(last)) is None else last.shape[op.axis]
    found = _depthwise(p.g, op.indices, used) if op.axis == 1 and not p.g.is_constant else None
    rest = p.g.like(np.zeros(resized(p.x.shape, op.axis, length - used)))
    return [concat([found or scatter(p.g, op.axis, op.indices, used), rest], op.axis)]


PRODUCT_RULES: dict[type[Op], GradientRule] = {MatMul: _matmul, Take: _take}
