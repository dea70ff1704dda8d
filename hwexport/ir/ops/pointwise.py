"""The pointwise operators of the integer graph.

Each operand has the result's shape, or that shape with a last axis of one. An array attribute may
broadcast along any axis.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hwexport.ir.bounds import Bounds, IRError, check_magnitude
from hwexport.ir.graph import Array, Node, Op, Shape, Value, broadcast, stacked
from hwexport.ir.traits import Trait

MAX_SHIFT = 62


def _require_integers(*arrays: Array) -> None:
    if any(array.dtype != np.int64 for array in arrays):
        raise IRError("constants must be 64-bit integers")


def _common_shape(operands: tuple[Shape, ...], *constants: Array) -> Shape:
    result = broadcast(*operands, *(array.shape for array in constants))
    if any(len(shape) != len(result) or shape[:-1] != result[:-1] for shape in operands):
        raise IRError("operands may differ only in a last axis of length one")
    return result


class Pointwise(Op):
    traits = frozenset({Trait.POINTWISE})
    in_float_graph = False

    def batched(self, count: int) -> Op:
        return self


@dataclass(frozen=True, eq=False)
class Constant(Pointwise):
    """`data`, broadcast to `shape`. Both graphs use it."""

    in_float_graph = True
    replaceable = ("data",)

    data: Array
    shape: Shape

    def infer(self, *shapes: Shape) -> Shape:
        if shapes or broadcast(self.data.shape, self.shape) != self.shape:
            raise IRError(f"a constant of shape {list(self.data.shape)} is not {list(self.shape)}")
        return self.shape

    def evaluate(self, *arrays: Array) -> Array:
        return np.broadcast_to(self.data, (1, *self.shape))

    def batched(self, count: int) -> Op:
        return replace(self, shape=stacked(self.shape, count))

    def prove(self, *operands: Value) -> Bounds:
        _require_integers(self.data)
        return self.range_of("data", self.data)


def constant_of(node: Node | None) -> Array | None:
    """The data of a `Constant` node, or None for any other. A parameter gives its current data."""
    return node.op.data if node and isinstance(node.op, Constant) else None


@dataclass(frozen=True, eq=False)
class Rescale(Pointwise):
    """clamp((sum of operand * multiplier + bias) / 2^shift, lo, hi), rounded once.

    `floor` rounds down, and gives half-up if the bias includes 2^(shift - 1). `even` rounds to the
    nearest integer, and a tie to the even one.
    """

    replaceable = "multipliers", "bias", "shift", "lo", "hi"

    multipliers: tuple[Array, ...]
    bias: Array
    shift: Array
    lo: Array
    hi: Array
    rounding: Literal["floor", "even"] = "floor"

    @property
    def _constants(self) -> tuple[Array, ...]:
        return (*self.multipliers, self.bias, self.shift, self.lo, self.hi)

    def infer(self, *shapes: Shape) -> Shape:
        if not shapes or len(shapes) != len(self.multipliers):
            raise IRError("a rescale needs one multiplier for each operand")
        return _common_shape(shapes, *self._constants)

    def evaluate(self, *arrays: Array) -> Array:
        terms = (x if np.all(m == 1) else x * m for x, m in zip(arrays, self.multipliers))
        total = sum(terms, self.bias)
        return np.asarray(np.clip(self._divide(total, self.shift), self.lo, self.hi))

    def _divide(self, total: Array, shift: Array) -> Array:
        if self.rounding == "even":
            odd = (total >> shift) & 1
            total = total + (((1 << shift) - 1 + odd) >> 1) * (shift > 0)
        return np.asarray(total >> shift)

    def total(self, *operands: Value) -> Bounds:
        """The range of the sum, before it is divided."""
        _require_integers(*self._constants)
        shift = self.range_of("shift", self.shift)
        if shift.min < 0 or shift.max > MAX_SHIFT or np.any(self.lo > self.hi):
            raise IRError("a rescale's shift or clamp is out of range")
        bias = self.range_of("bias", self.bias)
        factors = (self.range_of("multipliers", m) for m in self.multipliers)
        pairs = [(x.bounds, m) for x, m in zip(operands, factors)]
        slack = bias.magnitude + 2.0 ** (shift.hi - 1)
        check_magnitude(sum((x.magnitude * m.magnitude for x, m in pairs), slack))
        terms = [x.times(m) for x, m in pairs]
        return Bounds.of(sum((t.lo for t in terms), bias.lo), sum((t.hi for t in terms), bias.hi))

    def unclamped(self, *operands: Value) -> Bounds:
        """The range of the quotient, before it is clamped."""
        total = self.total(*operands)
        shift = self.range_of("shift", self.shift)
        shifts = (shift.lo, shift.hi) if self.declared_range("shift") else (self.shift,)
        return Bounds.around(*(self._divide(x, n) for x in (total.lo, total.hi) for n in shifts))

    def prove(self, *operands: Value) -> Bounds:
        unclamped = self.unclamped(*operands)
        lo = self.range_of("lo", self.lo)
        hi = self.range_of("hi", self.hi)
        return Bounds.of(np.clip(unclamped.lo, lo.lo, hi.lo), np.clip(unclamped.hi, lo.hi, hi.hi))


@dataclass(frozen=True, eq=False)
class Binary(Pointwise):
    """A function of operands a and b. `shift` is `a >> b`, and b must be proved to lie in 0..62."""

    kind: Literal["multiply", "min", "max", "shift"]

    def infer(self, *shapes: Shape) -> Shape:
        a, b = shapes
        return _common_shape((a, b))

    def evaluate(self, *arrays: Array) -> Array:
        functions: dict[str, np.ufunc] = {
            "multiply": np.multiply,
            "min": np.minimum,
            "max": np.maximum,
            "shift": np.right_shift,
        }
        return np.asarray(functions[self.kind](*arrays))

    def prove(self, *operands: Value) -> Bounds:
        a, b = (x.bounds for x in operands)
        if self.kind == "multiply":
            check_magnitude(a.magnitude * b.magnitude)
        if self.kind == "shift" and (b.min < 0 or b.max > MAX_SHIFT):
            raise IRError("a shift's amount could leave 0..62")
        return Bounds.around(*(self.evaluate(x, y) for x in (a.lo, a.hi) for y in (b.lo, b.hi)))


@dataclass(frozen=True, eq=False)
class Select(Pointwise):
    """The second operand where the first is not zero, else the third. Both graphs use it."""

    in_float_graph = True

    def infer(self, *shapes: Shape) -> Shape:
        condition, a, b = shapes
        return _common_shape((condition, a, b))

    def evaluate(self, *arrays: Array) -> Array:
        return np.where(arrays[0] != 0, arrays[1], arrays[2])

    def prove(self, *operands: Value) -> Bounds:
        _, a, b = (x.bounds for x in operands)
        return Bounds.around(a.lo, a.hi, b.lo, b.hi)


@dataclass(frozen=True, eq=False)
class BitLength(Pointwise):
    """The number of binary digits in the operand: 0 for zero and for a negative one."""

    traits = frozenset({Trait.POINTWISE, Trait.MONOTONE})

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return x

    def evaluate(self, *arrays: Array) -> Array:
        powers = 1 << np.arange(63, dtype=np.int64)
        return np.asarray(np.searchsorted(powers, arrays[0], side="right"), np.int64)


@dataclass(frozen=True, eq=False)
class Table(Pointwise):
    """A lookup table for a scalar function. Entry i is the result for `start + i * 2^shift`.

    Between entries the result is interpolated linearly, rounding half up. Beyond the first or the
    last entry, it is that entry.
    """

    replaceable = ("entries",)

    entries: Array
    start: int = 0
    shift: int = 0

    @property
    def end(self) -> int:
        """The operand that the last entry stands for."""
        return self.start + ((len(self.entries) - 1) << self.shift)

    @property
    def slopes(self) -> Array:
        return np.diff(self.entries, append=self.entries[-1])

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if self.entries.ndim != 1 or not len(self.entries) or not 0 <= self.shift <= 30:
            raise IRError("a table needs a list of entries and a shift of 0 to 30")
        return x

    def evaluate(self, *arrays: Array) -> Array:
        offset = np.clip(arrays[0], self.start, self.end) - self.start
        if not self.shift:
            return np.asarray(self.entries[offset])
        index = offset >> self.shift
        fraction = offset & ((1 << self.shift) - 1)
        rise = (self.slopes[index] * fraction + (1 << self.shift >> 1)) >> self.shift
        return np.asarray(self.entries[index] + rise)

    def prove(self, *operands: Value) -> Bounds:
        _require_integers(self.entries)
        entries = self.range_of("entries", self.entries).overall
        check_magnitude(2 * entries.magnitude)
        # Only a slope is multiplied by the fraction. That of a parameter can span its whole range.
        is_parameter = self.declared_range("entries") is not None
        steepest = 2 * entries.magnitude if is_parameter else np.abs(self.slopes).max()
        check_magnitude(steepest * 2.0**self.shift)
        check_magnitude(float(abs(self.start) + abs(self.end)))
        return entries


@dataclass(frozen=True, eq=False)
class Lookup(Pointwise):
    """An embedding: row x of `rows`, with x clamped. Both graphs use it.

    The operand's last axis has length one, and the result's holds the row.
    """

    in_float_graph = True
    replaceable = ("rows",)

    rows: Array

    @property
    def weight_count(self) -> int:
        return self.rows.size

    def infer(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if self.rows.ndim != 2 or not self.rows.size or x[-1:] != (1,):
            raise IRError("a lookup needs a matrix, and an operand whose last axis is one")
        return (*x[:-1], self.rows.shape[1])

    def evaluate(self, *arrays: Array) -> Array:
        return np.take(self.rows, arrays[0][..., 0].astype(np.int64), 0, mode="clip")

    def prove(self, *operands: Value) -> Bounds:
        _require_integers(self.rows)
        check_magnitude(max(-float(self.rows.min()), float(self.rows.max())))
        return self.declared_range("rows") or Bounds.of(self.rows.min(0), self.rows.max(0))
