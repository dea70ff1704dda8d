"""Operators that move elements without changing them. Both graphs use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Builder, Op, Shape, Value, stacked
from hwexport.ir.traits import Trait


def check_axis(axis: int, shape: Shape) -> None:
    if not 0 <= axis < len(shape):
        raise IRError(f"axis {axis} is outside a tensor of shape {list(shape)}")


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Movement(Op):
    traits = frozenset({Trait.MOVEMENT})


@dataclass(frozen=True, eq=False)
class Reshape(Movement):
    shape: Shape

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if math.prod(x) != math.prod(self.shape):
            raise IRError(f"shape {list(x)} cannot become {list(self.shape)}")
        return self.shape

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].reshape(-1, *self.shape)

    def batched(self, count: int) -> Op:
        return Reshape(stacked(self.shape, count))

    def prove(self, *operands: Value) -> Bounds:
        (x,) = operands
        return x.bounds if x.shape[-1:] == self.shape[-1:] else x.bounds.overall


@dataclass(frozen=True, eq=False)
class Transpose(Movement):
    axes: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if sorted(self.axes) != list(range(len(x))):
            raise IRError(f"{list(self.axes)} does not permute the axes of shape {list(x)}")
        return tuple(x[axis] for axis in self.axes)

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].transpose(0, *(axis + 1 for axis in self.axes))

    def batched(self, count: int) -> Op:
        return Transpose((0, *(axis + 1 for axis in self.axes or (0,))))

    def prove(self, *operands: Value) -> Bounds:
        (x,) = operands
        return x.bounds if self.axes[-1:] == (len(x.shape) - 1,) else x.bounds.overall


@dataclass(frozen=True, eq=False)
class Take(Movement):
    """Pick positions along one axis: a slice, a gather, a repeat or a reflection."""

    axis: int
    indices: Array

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        check_axis(self.axis, x)
        if self.indices.ndim != 1 or np.any((self.indices < 0) | (self.indices >= x[self.axis])):
            raise IRError(f"an index is outside an axis of length {x[self.axis]}")
        return resized(x, self.axis, len(self.indices))

    def evaluate(self, *arrays: Array) -> Array:
        return np.take(arrays[0], self.indices, self.axis + 1)

    def batched(self, count: int) -> Op:
        return replace(self, axis=self.axis + 1)

    def prove(self, *operands: Value) -> Bounds:
        (x,) = operands
        if self.axis < len(x.shape) - 1:
            return x.bounds
        return Bounds.of(x.bounds.lo[self.indices], x.bounds.hi[self.indices])


@dataclass(frozen=True, eq=False)
class Concat(Movement):
    axis: int

    def infer(self, *shapes: Shape) -> Shape:
        for shape in shapes:
            check_axis(self.axis, shape)
        if len({resized(shape, self.axis, 0) for shape in shapes}) != 1:
            raise IRError(f"shapes {[list(s) for s in shapes]} differ outside axis {self.axis}")
        return resized(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))

    def evaluate(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis + 1)

    def batched(self, count: int) -> Op:
        return replace(self, axis=self.axis + 1)

    def prove(self, *operands: Value) -> Bounds:
        los = [x.bounds.lo for x in operands]
        his = [x.bounds.hi for x in operands]
        if self.axis < len(operands[0].shape) - 1:
            return Bounds.around(*los, *his)
        return Bounds.of(np.concatenate(los), np.concatenate(his))


def reshape(builder: Builder, x: Value, shape: Sequence[int]) -> Value:
    """Reshape `x`. Consecutive reshapes are merged, and one that changes nothing is left out."""
    source = builder.producers.get(x)
    if source and isinstance(source.op, Reshape):
        x = source.inputs[0]
    dims = tuple(int(n) for n in shape)
    return x if x.shape == dims else builder.add(Reshape(dims), x)


def expand(builder: Builder, x: Value, shape: Shape) -> Value:
    """Repeat the unit axes of `x` until it has `shape`."""
    x = reshape(builder, x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis in reversed(range(len(shape))):
        if x.shape[axis] != shape[axis]:
            x = builder.add(Take(axis, np.zeros(shape[axis], np.int64)), x)
    return x
