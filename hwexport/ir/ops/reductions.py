"""Operators that combine many elements into one. Both graphs use them."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hwexport.ir.bounds import Bounds, IRError, check_magnitude
from hwexport.ir.graph import Array, Node, Op, Shape, Value
from hwexport.ir.ops.movement import check_axis, resized
from hwexport.ir.ops.window import Geometry, Window, is_padded, windowed_shape
from hwexport.ir.traits import Trait

Combine = Literal["sum", "max"]
COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum}


def _peak(x: Array) -> float:
    return max(-float(x.min()), float(x.max()))


def _exact_type(peak: float) -> np.dtype[Any]:
    """The fastest type that is exact for sums up to `peak`. Only floats can use BLAS."""
    return np.dtype(np.float32 if peak < 2.0**24 else np.float64 if peak < 2.0**53 else np.int64)


def _with_padding(x: Value, window: Window, pad_value: float) -> Bounds:
    if pad_value != int(pad_value):
        raise IRError("padding must be an integer")
    if not is_padded(window):
        return x.bounds
    return Bounds.around(x.bounds.lo, x.bounds.hi, int(pad_value))


def _combined(bounds: Bounds, kind: Combine, count: int) -> Bounds:
    if kind == "max":
        return bounds
    check_magnitude(bounds.magnitude * count)
    return Bounds.of(bounds.lo * count, bounds.hi * count)


class _Reduction(Op):
    traits = frozenset({Trait.REDUCTION})

    def batched(self, count: int) -> Op:
        """Windows and matrices use the last axes, so a leading batch axis changes nothing."""
        return self


@dataclass(frozen=True, eq=False)
class Conv(_Reduction):
    """A channels-last convolution with weights [output, tap, input of the group].

    With an empty window it is a dense layer on the last axis.
    """

    replaceable = ("weights",)

    weights: Array
    window: Window = ()
    groups: int = 1
    pad_value: float = 0

    @property
    def weight_count(self) -> int:
        return self.weights.size

    @functools.cached_property
    def weight_range(self) -> tuple[int, int]:
        """The least and the greatest integer weight that a target must allow for."""
        if declared := self.declared_range("weights"):
            return declared.min, declared.max
        return int(self.weights.min()), int(self.weights.max())

    def macs(self, node: Node) -> int:
        return node.output.rows * self.weights.size

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        positions = windowed_shape(self.window, x)
        outputs, taps, inputs = self.weights.shape
        if taps != math.prod(axis.kernel for axis in self.window):
            raise IRError("the weights do not have the kernel's shape")
        if self.groups < 1 or outputs % self.groups or inputs * self.groups != x[-1]:
            raise IRError(
                f"weights for {inputs} inputs and {outputs} outputs in {self.groups} group(s) "
                f"do not suit {x[-1]} input channels"
            )
        return (*positions, outputs)

    @functools.cached_property
    def _gain(self) -> float:
        """The largest L1 norm of the weights of one output channel."""
        return float(np.abs(self.weights, dtype=np.float64).sum((1, 2)).max())

    @functools.cached_property
    def _float32_weights(self) -> Array:
        """Cached, since the conversion takes as long as evaluating one small sample."""
        return np.ascontiguousarray(self.weights, np.float32)

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        outputs, taps, inputs = self.weights.shape
        dtype = x.dtype
        if dtype.kind == "i":
            dtype = _exact_type(max(_peak(x), abs(self.pad_value)) * self._gain)
        weights = (
            self._float32_weights if dtype == np.float32 else self.weights.astype(dtype, copy=False)
        )
        weights = weights.reshape(self.groups, -1, taps, inputs)
        geometry = Geometry.of(self.window, x.shape[1:])
        images = x.astype(dtype, copy=False)
        if inputs == 1 and self.groups > 1:
            views = geometry.views(images, self.pad_value)
            parts = (view[..., None] * weights[:, :, tap, 0] for tap, view in enumerate(views))
            total = functools.reduce(operator.iadd, parts)
        else:
            patches = geometry.patches(images, self.pad_value, self.groups)
            matrices = weights.reshape(self.groups, -1, taps * inputs).transpose(0, 2, 1)
            total = (patches @ matrices).transpose(1, 0, 2)
        shape = (len(x), *windowed_shape(self.window, x.shape[1:]), outputs)
        return np.asarray(total, x.dtype).reshape(shape)

    def prove(self, *operands: Value) -> Bounds:
        if self.weights.dtype.kind != "i":
            raise IRError("weights must be integers")
        x = _with_padding(operands[0], self.window, self.pad_value)
        if declared := self.declared_range("weights"):
            return self._range_for_any_weights(x, declared)
        shape = self.groups, -1, self.weights.shape[2]
        positive = np.maximum(self.weights, 0).sum(1, np.int64).reshape(shape)
        negative = np.minimum(self.weights, 0).sum(1, np.int64).reshape(shape)
        lo, hi, magnitude = (a.reshape(self.groups, 1, -1) for a in (x.lo, x.hi, x.magnitude))
        check_magnitude(((positive - negative) * magnitude).sum(2))
        return Bounds.of(
            (positive * lo + negative * hi).sum(2).ravel(),
            (positive * hi + negative * lo).sum(2).ravel(),
        )

    def _range_for_any_weights(self, x: Bounds, weights: Bounds) -> Bounds:
        """All weights have one range, so all output channels of a group have one too."""
        outputs, taps, _ = self.weights.shape

        def sums(terms: Array) -> Array:
            return np.repeat(terms.reshape(self.groups, -1).sum(1) * taps, outputs // self.groups)

        check_magnitude(sums(x.magnitude * weights.magnitude))
        products = x.times(weights)
        return Bounds.of(sums(products.lo), sums(products.hi))


@dataclass(frozen=True, eq=False)
class Pool(_Reduction):
    """The sum or the maximum of each channel over a window, padded with `pad_value`."""

    kind: Combine
    window: Window
    pad_value: float = 0

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return (*windowed_shape(self.window, x), x[-1])

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        views = Geometry.of(self.window, x.shape[1:]).views(x, self.pad_value)
        return functools.reduce(COMBINE[self.kind], views).reshape(-1, *self.infer(x.shape[1:]))

    def prove(self, *operands: Value) -> Bounds:
        taps = math.prod(axis.kernel for axis in self.window)
        return _combined(_with_padding(operands[0], self.window, self.pad_value), self.kind, taps)


@dataclass(frozen=True, eq=False)
class Reduce(_Reduction):
    """The sum or the maximum along one axis, which keeps a length of one."""

    kind: Combine
    axis: int

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        check_axis(self.axis, x)
        return resized(x, self.axis, 1)

    def evaluate(self, *arrays: Array) -> Array:
        return np.asarray(COMBINE[self.kind].reduce(arrays[0], self.axis + 1, keepdims=True))

    def batched(self, count: int) -> Op:
        return replace(self, axis=self.axis + 1)

    def prove(self, *operands: Value) -> Bounds:
        (x,) = operands
        if self.axis < len(x.shape) - 1:
            return _combined(x.bounds, self.kind, x.shape[self.axis])
        if self.kind == "sum":
            check_magnitude(x.bounds.magnitude.sum())
        combine = COMBINE[self.kind].reduce
        return Bounds.of(combine(x.bounds.lo), combine(x.bounds.hi))


@dataclass(frozen=True, eq=False)
class MatMul(_Reduction):
    """[..., M, K] times [..., K, N], or times [..., N, K] if the second is `transposed`."""

    transposed: bool = False

    def macs(self, node: Node) -> int:
        return node.output.size * node.inputs[0].channels

    def infer(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if len(a) == len(b) >= 2 and a[:-2] == b[:-2]:
            terms, columns = (b[-1], b[-2]) if self.transposed else (b[-2], b[-1])
            if a[-1] == terms:
                return (*a[:-1], columns)
        raise IRError(f"shapes {list(a)} and {list(b)} do not multiply")

    def evaluate(self, *arrays: Array) -> Array:
        a = arrays[0]
        b = arrays[1].swapaxes(-1, -2) if self.transposed else arrays[1]
        dtype = _exact_type(_peak(a) * _peak(b) * a.shape[-1]) if a.dtype.kind == "i" else a.dtype
        return np.asarray(a.astype(dtype, copy=False) @ b.astype(dtype, copy=False), a.dtype)

    def prove(self, *operands: Value) -> Bounds:
        a, b = (x.bounds for x in operands)
        right = (-1, 1) if self.transposed else (1, -1)
        check_magnitude((a.magnitude[:, None] * b.magnitude.reshape(right)).sum(0))
        corners = (x[:, None] * y.reshape(right) for x in (a.lo, a.hi) for y in (b.lo, b.hi))
        terms = Bounds.around(*corners)
        return Bounds.of(terms.lo.sum(0), terms.hi.sum(0))
