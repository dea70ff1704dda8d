"""Operators that only the float graph has. The quantizer lowers each to integer primitives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Graph, Op, Shape, broadcast
from hwexport.ir.interpreter import run
from hwexport.ir.ops.movement import check_axis, resized
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait

Rounding = Literal["even", "up", "floor", "ceil"]

ROUND: dict[str, Callable[[Array], Array]] = {
    "even": np.rint,
    "up": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


MASK_FLOOR = -(2.0**15)
"""The logit at which the input of a masked softmax saturates."""


def _like(x: Array, constant: Array) -> Array:
    """`constant` in float32 if `x` is, so that a run in float32 is not promoted to float64."""
    return constant.astype(x.dtype) if x.dtype == np.float32 else constant


class FloatOp(Op):
    in_integer_graph = False


class Elementwise(FloatOp):
    """A unary pointwise operator. Its array attributes broadcast to the operand's shape."""

    traits = frozenset({Trait.POINTWISE})

    def batched(self, count: int) -> Op:
        return self

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if broadcast(x, *(array.shape for array in self.arrays.values())) != x:
            raise IRError(f"a constant is larger than its operand of shape {list(x)}")
        return x

    @property
    def arrays(self) -> dict[str, Array]:
        return {k: v for k, v in self.attributes.items() if isinstance(v, np.ndarray)}


@dataclass(frozen=True, eq=False)
class ExactConv(Conv):
    """A convolution whose weights the model has quantized already. They are not rounded again."""

    in_integer_graph = False


@dataclass(frozen=True, eq=False)
class FourierConv(Conv):
    """A dense layer of a Fourier transform. The tensors around it get more bits than others."""

    in_integer_graph = False


@dataclass(frozen=True, eq=False)
class Affine(Elementwise):
    scale: Array
    offset: Array

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        scaled = x if np.all(self.scale == 1) else x * _like(x, self.scale)
        return np.asarray(scaled + _like(x, self.offset))


@dataclass(frozen=True, eq=False)
class Clip(Elementwise):
    traits = frozenset({Trait.POINTWISE, Trait.MONOTONE})

    lo: Array
    hi: Array
    slope: float | None = None
    """If set, the gradient everywhere: one in a part of a quantizer, and zero in its scale."""

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        return np.asarray(np.clip(x, _like(x, self.lo), _like(x, self.hi)))


@dataclass(frozen=True)
class StraightThrough:
    """The gradient of a quantizer: `slope / step` where the code before its clamp is in lo..hi."""

    lo: float = -np.inf
    hi: float = np.inf
    slope: float = 1


@dataclass(frozen=True, eq=False)
class Round(Elementwise):
    """clamp(round(x / step) + zero, lo, hi): a rounding or comparison in the model itself."""

    step: Array
    zero: Array
    lo: float = -np.inf
    hi: float = np.inf
    mode: Rounding = "even"
    through: StraightThrough | None = None
    """Set if the rounding is a quantizer of the model, or a part of one."""

    @property
    def compares(self) -> bool:
        """Whether the operator is the comparison `x / step > 0`, with results 0 and 1."""
        return (self.mode, self.lo, self.hi) == ("ceil", 0, 1) and not self.zero.any()

    @property
    def takes_sign(self) -> bool:
        """Whether the result has two values, and depends only on the operand's sign."""
        level = {"ceil": self.lo, "floor": self.hi}.get(self.mode)
        return self.hi - self.lo == 1 and bool(np.all(self.zero == level))

    def evaluate(self, *arrays: Array) -> Array:
        rounded = ROUND[self.mode](arrays[0] / self.step)
        return np.asarray(np.clip(rounded + self.zero, self.lo, self.hi))


@dataclass(frozen=True, eq=False)
class Function(Elementwise):
    """Any scalar function, applied to each element. `slope` is its derivative, if it has one."""

    title: str
    apply: Callable[[Array], Array]
    slope: Callable[[Array], Array] | None = None
    wide: bool = False
    """Its operand needs 16 bits whatever the model's width, as a position in an image does."""

    def evaluate(self, *arrays: Array) -> Array:
        return self.apply(arrays[0])


POLE_TEST = "IsInf"
"""The title of a comparison with infinity. No code is infinite, so it must share a table with the
function whose pole it guards."""


def is_pole_test(op: Op) -> bool:
    return isinstance(op, Function) and op.title == POLE_TEST


@dataclass(frozen=True, eq=False)
class Map(Elementwise):
    """A scalar function that is given as a graph, applied to each element."""

    body: Graph

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        return run(self.body, [x.ravel()])[0].reshape(x.shape)


@dataclass(frozen=True, eq=False)
class Arithmetic(FloatOp):
    """A binary pointwise operator. The operands have the same rank, and broadcast."""

    traits = frozenset({Trait.POINTWISE})

    kind: Literal["add", "multiply", "divide", "min", "max"]
    single: bool = False
    """It computes in float32, which decides the ties of a rounding after it as runtimes do."""

    def batched(self, count: int) -> Op:
        return self

    def infer(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if len(a) != len(b):
            raise IRError("operands must have one rank")
        return broadcast(a, b)

    def evaluate(self, *arrays: Array) -> Array:
        name = {"min": "minimum", "max": "maximum"}.get(self.kind, self.kind)
        if self.single:
            result = getattr(np, name)(*(x.astype(np.float32) for x in arrays))
            return np.asarray(result, np.result_type(np.float32, *arrays))
        return np.asarray(getattr(np, name)(*arrays))


@dataclass(frozen=True, eq=False)
class AlongAxis(FloatOp):
    traits = frozenset({Trait.REDUCTION})

    axis: int

    def batched(self, count: int) -> Op:
        return replace(self, axis=self.axis + 1)

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        check_axis(self.axis, x)
        return x


@dataclass(frozen=True, eq=False)
class Softmax(AlongAxis):
    log: bool = False
    masked: Literal["", "even", "zero"] = ""
    """If set, the operand saturates at `MASK_FLOOR` and its negative.

    The value says what a fully masked row gives: `even` a uniform distribution, `zero` zeros.
    """

    def evaluate(self, *arrays: Array) -> Array:
        x = np.clip(arrays[0], MASK_FLOOR, -MASK_FLOOR) if self.masked else arrays[0]
        peak = x.max(self.axis + 1, keepdims=True)
        x = x - (np.maximum(peak, 0.99 * MASK_FLOOR) if self.masked == "zero" else peak)
        if self.log:  # log1p keeps the terms that are tiny next to the maximum's 1
            others = np.where(x == 0, 0, np.exp(x)).sum(self.axis + 1, keepdims=True)
            return np.asarray(x - np.log1p((x == 0).sum(self.axis + 1, keepdims=True) - 1 + others))
        return np.asarray(np.exp(x) / np.maximum(np.exp(x).sum(self.axis + 1, keepdims=True), 1))


@dataclass(frozen=True, eq=False)
class Normalize(AlongAxis):
    """x / sqrt(mean(x^2) + epsilon), after subtracting the mean if `center` is set."""

    epsilon: float
    center: bool = True

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        if self.center:
            x = x - x.mean(self.axis + 1, keepdims=True)
        return np.asarray(x / np.sqrt((x * x).mean(self.axis + 1, keepdims=True) + self.epsilon))


@dataclass(frozen=True, eq=False)
class ArgMax(AlongAxis):
    """The positions of the `count` greatest elements, greatest first. A tie goes to the first."""

    count: int = 1

    def infer(self, *shapes: Shape) -> Shape:
        x = super().infer(*shapes)
        if self.count > x[self.axis]:
            raise IRError(f"an axis of length {x[self.axis]} has no {self.count} elements")
        return resized(x, self.axis, self.count)

    def evaluate(self, *arrays: Array) -> Array:
        if self.count == 1:
            return np.asarray(arrays[0].argmax(self.axis + 1, keepdims=True), np.float64)
        order = np.argsort(-arrays[0], self.axis + 1, kind="stable")
        return np.asarray(order.take(range(self.count), self.axis + 1), np.float64)
