"""Each real operator's gradient: from that of its result, those of its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.frontend.operators.matrices import product
from hwexport.frontend.operators.windows import transposed_convolution
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import Array, Op
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    Function,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, resized
from hwexport.ir.ops.pointwise import Constant, Lookup, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.rules import Rules


@dataclass(frozen=True)
class Backward:
    """A node's operands and result, and the gradient `g` that has come back to its result."""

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
"""One may have the result's shape, where its operand is broadcast."""
GradientRule = Callable[[Any, Backward], Gradients]


def _zeros(x: Tensor, axis: int, length: int) -> Tensor:
    return x.like(np.zeros(resized(x.shape, axis, length)))


def scatter(g: Tensor, axis: int, indices: Array, length: int) -> Tensor:
    """Each position's sum of the elements that were taken from it. An index outside has none."""
    inside = np.flatnonzero((indices >= 0) & (indices < length))
    if not inside.size:
        return _zeros(g, axis, length)
    order = inside[np.argsort(indices[inside], kind="stable")]
    first = int(indices[order[0]])
    last = int(indices[order[-1]])
    counts = np.bincount(indices[order] - first)
    sources = np.full((len(counts), counts.max()), len(indices))  # a zero lies there
    sources[np.arange(counts.max()) < counts[:, None]] = order
    padded = concat([g, _zeros(g, axis, int(counts.min() < counts.max()))], axis)
    shape = (*g.shape[:axis], *sources.shape, *g.shape[axis + 1 :])
    sums = padded.take(axis, sources.ravel()).reshape(shape).reduce("sum", [axis + 1])
    sums = sums.reshape(resized(g.shape, axis, len(counts)))
    return concat([_zeros(g, axis, first), sums, _zeros(g, axis, length - 1 - last)], axis)


def _clip(op: Clip, p: Backward) -> Gradients:
    """The result tells as well as the operand does, and has to be kept anyway."""
    tests = [
        (p.y * sign - np.where(np.isfinite(end), end * sign, 0)).positive().maximum(np.isinf(end))
        for end, sign in ((op.lo, 1), (op.hi, -1))
        if np.isfinite(end).any()
    ]
    return [p.where(tests[0].minimum(tests[1]) if len(tests) > 1 else tests[0]) if tests else p.g]


def _round(op: Round, p: Backward) -> Gradients:
    raise Unsupported("it rounds, as a quantized model does, and so has no gradient")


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
        return (share := p.g / b), -(share * p.y)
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
    """An axis at a time: the first greatest of a window is that of the first row that has one."""

    def back(x: Tensor, window_axes: Sequence[WindowAxis], axis: int) -> Tensor:
        if not window_axes:
            return p.g
        taps = window_axes[-1].taps(x.shape[axis])
        length = x.shape[axis]
        inside = (taps >= 0) & (taps < length)
        if op.kind == "max":  # in place of padding, the first element comes again
            first = np.take_along_axis(taps, inside.argmax(1)[:, None], 1).clip(0, length - 1)
            taps = np.where(inside, taps, first)
        shape = (*x.shape[:axis], *taps.shape, *x.shape[axis + 1 :])
        windows = x.take(axis, taps.ravel().clip(0, length - 1)).reshape(shape)
        pooled = windows.reduce(op.kind, [axis + 1])
        g = back(pooled.merged(axis, axis + 2), window_axes[:-1], axis - 1).reshape(pooled.shape)
        (spread,) = _reduce(Reduce(op.kind, axis + 1), Backward([windows], pooled, g))
        assert spread
        return scatter(spread.merged(axis, axis + 2), axis, taps.ravel(), length)

    return [back(p.x, op.window, p.x.rank - 2)]


def _matmul(op: MatMul, p: Backward) -> Gradients:
    a, b = p.operands
    b = b if op.transposed else b.move_axis(-1, -2)
    second = product(a.move_axis(-1, -2), p.g)
    return product(p.g, b), second.move_axis(-1, -2) if op.transposed else second


def _refusing(what: str) -> GradientRule:
    def rule(op: Op, p: Backward) -> Gradients:
        raise Unsupported(f"{what} has no gradient")

    return rule


RULES = Rules[GradientRule](
    "Differentiation",
    {
        ArgMax: _refusing("an argmax"),
        Constant: lambda op, p: [],
        Lookup: _refusing("a lookup"),
        Scan: _refusing("a recurrent layer or loop"),
        Affine: lambda op, p: [p.g * op.scale],
        Arithmetic: _arithmetic,
        Clip: _clip,
        Concat: _concat,
        Conv: _conv,
        ExactConv: _conv,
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
