"""The vector-Jacobian product of each float operator, in the table `RULES`.

A rule takes the gradient of a node's result, and returns the gradient of each operand. The rule for
`Map` is recursive, so backward.py adds it. A scan has several results, and scans.py serves it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.frontend.products import product, transposed_convolution
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import Array, Builder, Op, Value
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    FourierConv,
    Function,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, resized
from hwexport.ir.ops.pointwise import Constant, Lookup, Select, constant_of
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.rules import Rules


@dataclass(frozen=True)
class Backward:
    """A node's operands, its result `y`, and the gradient `g` with respect to `y`."""

    operands: Sequence[Tensor]
    y: Tensor
    g: Tensor

    @property
    def x(self) -> Tensor:
        return self.operands[0]

    def where(self, condition: Tensor) -> Tensor:
        """The gradient where `condition` is one, and zero where it is zero."""
        if self.g.is_constant or condition.is_constant:
            return self.g * condition
        return condition.select(self.g, self.g.like(0.0))


Gradients = Sequence[Tensor | None]
"""One for each operand. That of a broadcast operand may have the result's shape."""
GradientRule = Callable[[Any, Backward], Gradients]


def tensor_of(builder: Builder, x: Value) -> Tensor:
    data = constant_of(builder.producers.get(x))
    return Tensor(builder, x if data is None else np.broadcast_to(data, x.shape), np.dtype(float))


def _zeros(x: Tensor, axis: int, length: int) -> Tensor:
    return x.like(np.zeros(resized(x.shape, axis, length)))


def scatter(g: Tensor, axis: int, indices: Array, length: int) -> Tensor:
    """The adjoint of a gather: add slice i of `g` to position `indices[i]` of a new tensor.

    Indices outside 0..length-1 are ignored.
    """
    inside = np.flatnonzero((indices >= 0) & (indices < length))
    if not inside.size:
        return _zeros(g, axis, length)
    order = inside[np.argsort(indices[inside], kind="stable")]
    first = int(indices[order[0]])
    last = int(indices[order[-1]])
    counts = np.bincount(indices[order] - first)
    sources = np.full((len(counts), counts.max()), len(indices))  # the index of an appended zero
    sources[np.arange(counts.max()) < counts[:, None]] = order
    padded = concat([g, _zeros(g, axis, int(counts.min() < counts.max()))], axis)
    shape = (*g.shape[:axis], *sources.shape, *g.shape[axis + 1 :])
    sums = padded.take(axis, sources.ravel()).reshape(shape).reduce("sum", [axis + 1])
    sums = sums.reshape(resized(g.shape, axis, len(counts)))
    return concat([_zeros(g, axis, first), sums, _zeros(g, axis, length - 1 - last)], axis)


def _clip(op: Clip, p: Backward) -> Gradients:
    """The limits are tested on the result, which is kept anyway, and not on the operand."""
    if op.slope is not None:
        return [p.g * op.slope]
    tests = [
        (p.y * sign - np.where(np.isfinite(end), end * sign, 0)).positive().maximum(np.isinf(end))
        for end, sign in ((op.lo, 1), (op.hi, -1))
        if np.isfinite(end).any()
    ]
    return [p.where(functools.reduce(Tensor.minimum, tests)) if tests else p.g]


def _round(op: Round, p: Backward) -> Gradients:
    """The straight-through estimator. A rounding with one more code at each end shows a clamp."""
    if not op.through:
        raise Unsupported("it has uneven steps or a single one, and so no gradient")
    lo = op.through.lo - 1
    hi = op.through.hi + 1
    codes = p.x.round(op.mode, op.step, op.zero, lo, hi)
    (g,) = _clip(Clip(np.array(lo), np.array(hi)), Backward(p.operands, codes, p.g))
    return [g and g * (op.through.slope / op.step)]


def _function(op: Function, p: Backward) -> Gradients:
    if op.slope is None:
        raise Unsupported("it has no gradient")
    return [p.g * p.x.map(f"{op.title}'", op.slope)]


def _arithmetic(op: Arithmetic, p: Backward) -> Gradients:
    a, b = p.operands
    if op.kind == "add":
        return p.g, p.g
    if op.kind == "multiply":
        return (p.g * a * 2, None) if a.data is b.data else (p.g * b, p.g * a)
    if op.kind == "divide":
        quotient = p.g / b
        return quotient, -(quotient * p.y)
    second = (b - a if op.kind == "max" else a - b).positive()
    return p.where(1 - second), p.where(second)


def _softmax(op: Softmax, p: Backward) -> Gradients:
    if op.log:
        return [p.g - p.y.map("Exp", np.exp) * p.g.reduce("sum", [op.axis])]
    return [p.y * (p.g - (p.g * p.y).reduce("sum", [op.axis]))]


def _normalize(op: Normalize, p: Backward) -> Gradients:
    x, g = (v - v.mean([op.axis]) if op.center else v for v in (p.x, p.g))
    gain = (x * x).mean([op.axis]).map("InvStdDev", lambda v: (v + op.epsilon) ** -0.5)
    return [(g - p.y * (p.g * p.y).mean([op.axis])) * gain]


def _concat(op: Concat, p: Backward) -> Gradients:
    lengths = [x.shape[op.axis] for x in p.operands]
    return [p.g.take(op.axis, range(end - n, end)) for n, end in zip(lengths, np.cumsum(lengths))]


def _reduce(op: Reduce, p: Backward) -> Gradients:
    if op.kind == "sum":
        return [p.g.expand(p.x.shape)]
    return [p.where(p.x.apply(ArgMax(op.axis)).one_hot(p.x.shape[op.axis], op.axis))]


def _conv(op: Conv, p: Backward) -> Gradients:
    rank = len(op.window)
    source = p.g.like(op.weights)
    weights = op.weights.reshape(
        -1, *(window_axis.kernel for window_axis in op.window), op.weights.shape[2]
    )
    lengths = p.x.shape[p.x.rank - 1 - rank : -1]
    crops = [
        range(window_axis.before, window_axis.before + n)
        for window_axis, n in zip(op.window, lengths)
    ]
    g = p.g.merged(0, p.g.rank - 1 - rank)
    found = transposed_convolution(
        g, source, np.moveaxis(weights, -1, 1), op.window, crops, op.groups
    )
    return [found.reshape(p.x.shape)]


def _pool(op: Pool, p: Backward) -> Gradients:
    """The pool is differentiated one axis at a time. A tie still goes to the first element."""

    def back(x: Tensor, window_axes: Sequence[WindowAxis], axis: int) -> Tensor:
        if not window_axes:
            return p.g
        taps = window_axes[-1].taps(x.shape[axis])
        length = x.shape[axis]
        inside = (taps >= 0) & (taps < length)
        if op.kind == "max":  # repeat the window's first element in place of padding
            first = np.take_along_axis(taps, inside.argmax(1)[:, None], 1).clip(0, length - 1)
            taps = np.where(inside, taps, first)
        shape = (*x.shape[:axis], *taps.shape, *x.shape[axis + 1 :])
        windows = x.take(axis, taps.ravel().clip(0, length - 1)).reshape(shape)
        pooled = windows.reduce(op.kind, [axis + 1])
        g = back(pooled.merged(axis, axis + 2), window_axes[:-1], axis - 1).reshape(pooled.shape)
        (of_windows,) = _reduce(Reduce(op.kind, axis + 1), Backward([windows], pooled, g))
        assert of_windows
        return scatter(of_windows.merged(axis, axis + 2), axis, taps.ravel(), length)

    return [back(p.x, op.window, p.x.rank - 2)]


def _matmul(op: MatMul, p: Backward) -> Gradients:
    a, b = p.operands
    b = b if op.transposed else b.move_axis(-1, -2)
    second = product(a.move_axis(-1, -2), p.g)
    return product(p.g, b), second.move_axis(-1, -2) if op.transposed else second


def _no_gradient(what: str) -> GradientRule:
    def rule(op: Op, p: Backward) -> Gradients:
        raise Unsupported(f"{what} has no gradient")

    return rule


RULES = Rules[GradientRule](
    "Differentiation",
    {
        ArgMax: _no_gradient("an argmax"),
        Constant: lambda op, p: [],
        Forest: _no_gradient("a tree"),
        Lookup: _no_gradient("a lookup"),
        Suppress: _no_gradient("a non-maximum suppression"),
        Affine: lambda op, p: [p.g * op.scale],
        Arithmetic: _arithmetic,
        Clip: _clip,
        Concat: _concat,
        Conv: _conv,
        ExactConv: _conv,
        FourierConv: _conv,
        Function: _function,
        MatMul: _matmul,
        Normalize: _normalize,
        Pool: _pool,
        Reduce: _reduce,
        Reshape: lambda op, p: [p.g.reshape(p.x.shape)],
        Round: _round,
        Select: lambda op, p: [None, p.where(p.x), p.where(1 - p.x)],
        Softmax: _softmax,
        Take: lambda op, p: [scatter(p.g, op.axis, op.indices, p.x.shape[op.axis])],
        Transpose: lambda op, p: [p.g.transpose(np.argsort(op.axes))],
    },
)
