"""Gradient rules for trained layers and for pools, in the forms that run fastest."""

import math

import numpy as np

from hwexport.autodiff.adjoints import RULES, Backward, GradientRule, Gradients, scatter
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, concat
from hwexport.ir.graph import Array, Builder, Node, Op, Value
from hwexport.ir.ops.floating import ArgMax, Arithmetic
from hwexport.ir.ops.movement import Concat, Reshape, Take, resized
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.reductions import MatMul, Pool
from hwexport.ir.ops.window import WindowAxis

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


def _is_padding(builder: Builder, x: Value) -> Array:
    """True for the elements of `x` that a concatenation took from a constant."""
    node = builder.producers.get(x)
    if node and isinstance(node.op, Concat | Reshape):
        parts = (_is_padding(builder, part)[None] for part in node.inputs)
        return np.asarray(node.op.evaluate(*parts)[0])
    return np.full(x.shape, constant_of(node) is not None)


def _take(op: Take, p: Backward) -> Gradients:
    """Many taps read the padding, and nothing needs its gradient. So that is not summed."""
    if p.g.is_constant:
        return RULES[op](op, p)
    others = tuple(axis for axis in range(p.x.rank) if axis != op.axis)
    is_used = np.asarray(~_is_padding(p.g.builder, p.x.value).all(others))
    count = int(is_used.sum())
    places = np.maximum(np.cumsum(is_used) - 1, 0)
    indices = np.where(is_used, places, count)[op.indices]
    found = _depthwise(p.g, indices, count) if op.axis == 1 else None
    found = found or scatter(p.g, op.axis, indices, count)
    if not is_used[:count].all():
        return [found.take(op.axis, places)]  # the padding gets a neighbour's, and drops it
    rest = p.g.like(np.zeros(resized(p.x.shape, op.axis, len(is_used) - count)))
    return [concat([found, rest], op.axis)]


def _pool(op: Pool, p: Backward) -> Gradients:
    """Where the windows of a 2-D max pool tile the image, each pixel looks up its own winner."""
    tiles = all(x == WindowAxis(x.kernel, x.kernel) for x in op.window)
    if not (op.kind == "max" and len(op.window) == 2 and tiles) or p.g.is_constant:
        return RULES[op](op, p)
    *batch, rows, columns, channels = p.y.shape
    height, width = (axis.kernel for axis in op.window)
    covered = p.x.take(-3, range(rows * height)).take(-2, range(columns * width))
    windows = covered.reshape((math.prod(batch) * rows, height, columns, width, channels))
    winners = windows.move_axis(1, 2).merged(2, 4).apply(ArgMax(2))
    shape = windows.shape[0], 1, columns, 1, channels
    taps = np.arange(height * width).reshape(height, 1, width, 1)
    distances = winners.reshape(shape).expand(windows.shape) - taps
    g = abs(distances).clip(0, 1).select(p.g.like(0.0), p.g.reshape(shape)).reshape(covered.shape)
    for axis in g.rank - 3, g.rank - 2:
        rest = resized(g.shape, axis, p.x.shape[axis] - g.shape[axis])
        g = concat([g, g.like(np.zeros(rest))], axis)
    return [g]


STEP_RULES: dict[type[Op], GradientRule] = {MatMul: _matmul, Pool: _pool, Take: _take}
