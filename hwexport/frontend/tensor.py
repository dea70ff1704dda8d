"""`Tensor`, the NumPy-like value with which lowerings compute.

An operation on constants is folded at once. Any other adds nodes to the float graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hwexport.ir.graph import Array, Builder, Op, Shape, Value, broadcast
from hwexport.ir.ops import floating, movement
from hwexport.ir.ops.pointwise import Constant, Select
from hwexport.ir.ops.reductions import Combine, Reduce

Operand: TypeAlias = "Tensor | ArrayLike"
ScalarFunction = Callable[[Array], Array]


class Unsupported(Exception):
    """Why a node cannot be compiled. The message is a clause that follows the node's name.

    Each of `cures` is a group of run-time tensors. It would help if all of one group were constant.
    """

    def __init__(self, cause: str, *cures: Sequence[Tensor]) -> None:
        super().__init__(cause)
        self.cures = cures


def floats(data: ArrayLike) -> Array:
    return np.asarray(data).astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Tensor:
    builder: Builder
    data: Value | Array
    dtype: np.dtype[Any]
    """The ONNX type. It is only a label: the float graph computes in double precision."""
    quantized: bool = False
    """Whether this is a constant that the model itself has quantized."""

    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to `__rmul__`

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.data, Value)

    @property
    def is_integer(self) -> bool:
        return "float" not in self.dtype.name

    @property
    def array(self) -> Array:
        assert not isinstance(self.data, Value)
        return self.data

    @property
    def value(self) -> Value:
        """The tensor as a value of the graph. For a constant, each call adds a node."""
        if isinstance(self.data, Value):
            return self.data
        return self.builder.add(Constant(floats(self.data), self.shape))

    def axis(self, axis: int) -> int:
        """Normalize an ONNX axis, which may count from the end."""
        if not -self.rank <= axis < self.rank:
            raise Unsupported(f"axis {axis} is outside a tensor of shape {list(self.shape)}")
        return int(axis) % self.rank

    def like(self, other: Operand) -> Tensor:
        """`other` as a tensor. An array gets this tensor's builder and type."""
        if isinstance(other, Tensor):
            return other
        return Tensor(self.builder, np.asarray(other), self.dtype)

    def typed(self, dtype: DTypeLike) -> Tensor:
        return replace(self, dtype=np.dtype(dtype))

    def as_quantized(self) -> Tensor:
        """Mark a constant as quantized by the model, so that it is not rounded again."""
        return replace(self, quantized=self.is_constant)

    def apply(self, op: Op, *others: Tensor) -> Tensor:
        operands = (self, *others)
        if not all(x.is_constant for x in operands):
            value = self.builder.add(op, *(x.value for x in operands))
            return Tensor(self.builder, value, self.dtype)
        op.infer(*(x.shape for x in operands))
        return replace(self, data=op.evaluate(*(floats(x.array)[None] for x in operands))[0, ...])

    # Data movement

    def reshape(self, shape: Iterable[int]) -> Tensor:
        if isinstance(self.data, Value):
            return replace(self, data=movement.reshape(self.builder, self.data, tuple(shape)))
        return replace(self, data=self.data.reshape(tuple(shape)))

    def ranked(self, rank: int) -> Tensor:
        """The tensor with leading axes of length one, up to `rank` axes."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def transpose(self, axes: Iterable[int]) -> Tensor:
        return self.apply(movement.Transpose(tuple(map(int, axes))))

    def move_axis(self, source: int, target: int) -> Tensor:
        axes = list(range(self.rank))
        axes.insert(self.axis(target), axes.pop(self.axis(source)))
        return self.transpose(axes)

    def take(self, axis: int, indices: ArrayLike) -> Tensor:
        positions = np.asarray(indices, np.int64)
        if np.array_equal(positions, np.arange(self.shape[axis])):
            return self
        return self.apply(movement.Take(self.axis(axis), positions))

    def expand(self, shape: Shape) -> Tensor:
        shape = broadcast(self.shape, shape)
        if isinstance(self.data, Value):
            return replace(self, data=movement.expand(self.builder, self.data, shape))
        return replace(self, data=np.broadcast_to(self.data, shape))

    # Arithmetic

    def affine(self, scale: ArrayLike, offset: ArrayLike) -> Tensor:
        a = floats(scale)
        b = floats(offset)
        return self.expand(broadcast(a.shape, b.shape)).apply(floating.Affine(a, b))

    def clip(
        self, lo: ArrayLike = -np.inf, hi: ArrayLike = np.inf, slope: float | None = None
    ) -> Tensor:
        top = floats(hi)
        bottom = floats(np.minimum(floats(lo), top))
        return self.expand(bottom.shape).apply(floating.Clip(bottom, top, slope))

    def round(
        self,
        mode: floating.Rounding = "even",
        step: ArrayLike = 1,
        zero: ArrayLike = 0,
        lo: float = -np.inf,
        hi: float = np.inf,
        through: floating.StraightThrough | None = None,
    ) -> Tensor:
        if not np.all(np.isfinite(floats(step)) & (floats(step) != 0)):
            raise Unsupported("its scale is zero or not finite")
        x = self.expand(broadcast(np.shape(step), np.shape(zero)))
        return x.apply(floating.Round(floats(step), floats(zero), lo, hi, mode, through))

    def truncate(self) -> Tensor:
        return self.round("floor", lo=0) + self.round("ceil", hi=0)

    def map(
        self, title: str, function: ScalarFunction, slope: ScalarFunction | None = None
    ) -> Tensor:
        return self.apply(floating.Function(title, function, slope))

    def positive(self) -> Tensor:
        """One where the tensor is above zero, and zero elsewhere."""
        return self.round("ceil", lo=0, hi=1)

    def one_hot(self, length: int, axis: int = -1) -> Tensor:
        """One-hot encode integers along `axis`, which grows from length one to `length`."""
        positions = np.arange(length).reshape(-1, *(1,) * (self.rank - self.axis(axis) - 1))
        # A sum broadcasts by itself. Copies of the index would be one very wide beat in hardware.
        distances = self.apply(floating.Arithmetic("add"), self.like(-positions).ranked(self.rank))
        return 1 - abs(distances).clip(0, 1)

    def _combine(
        self, kind: Literal["add", "multiply", "divide", "min", "max"], other: Operand
    ) -> Tensor:
        a = self
        b = self.like(other)
        if a.is_constant and not b.is_constant and kind != "divide":
            a, b = b, a
        if not b.is_constant:
            rank = max(a.rank, b.rank)
            return a.ranked(rank).apply(floating.Arithmetic(kind), b.ranked(rank))
        constant = floats(b.array)
        if kind in ("min", "max"):
            return a.clip(hi=constant) if kind == "min" else a.clip(lo=constant)
        if kind == "add":
            return a.affine(1, constant)
        return a.affine(constant if kind == "multiply" else 1 / constant, 0)

    def __add__(self, other: Operand) -> Tensor:
        return self._combine("add", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self._combine("multiply", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Tensor:
        return self * -1

    def __sub__(self, other: Operand) -> Tensor:
        return self + -self.like(other)

    def __rsub__(self, other: Operand) -> Tensor:
        return -self + other

    def __truediv__(self, other: Operand) -> Tensor:
        return self._combine("divide", other)

    def __abs__(self) -> Tensor:
        return self.maximum(-self)

    def minimum(self, other: Operand) -> Tensor:
        return self._combine("min", other)

    def maximum(self, other: Operand) -> Tensor:
        return self._combine("max", other)

    def select(self, a: Tensor, b: Tensor) -> Tensor:
        shape = broadcast(self.shape, a.shape, b.shape)
        return self.expand(shape).apply(Select(), a.expand(shape), b.expand(shape)).typed(a.dtype)

    # Reductions, which keep their axes

    def merged(self, start: int, stop: int) -> Tensor:
        """Flatten the axes from `start` up to, but not including, `stop` into one."""
        dims = self.shape
        return self.reshape((*dims[:start], math.prod(dims[start:stop]), *dims[stop:]))

    def reduce(self, kind: Combine, axes: Iterable[int]) -> Tensor:
        chosen = sorted({self.axis(axis) for axis in axes})
        x = self
        while chosen:
            stop = chosen[-1] + 1
            start = chosen.pop()
            while chosen and chosen[-1] == start - 1:
                start = chosen.pop()
            if math.prod(x.shape[start:stop]) != 1:
                shape = (*x.shape[:start], *(1,) * (stop - start), *x.shape[stop:])
                x = x.merged(start, stop).apply(Reduce(kind, start)).reshape(shape)
        return x

    def mean(self, axes: Sequence[int]) -> Tensor:
        total = self.reduce("sum", axes)
        return total * (math.prod(total.shape) / math.prod(self.shape))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    first, *rest = (part for part in parts if part.shape[axis])
    return first.apply(movement.Concat(axis), *rest) if rest else first
