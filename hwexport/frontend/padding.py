"""Tensors with one axis whose length depends on the data, and has a static bound.

Such a tensor is held at the size of its bound, with flags that tell which entries are real. The
others may lie anywhere, until `packed` moves the real ones to the front.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.frontend.tensor import Operand, Tensor, Unsupported, concat, floats
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.ir.ops.movement import resized
from hwexport.ir.ops.pointwise import Lookup


@dataclass(frozen=True, eq=False)
class Count:
    """A run-time number from 0 to `bound`, from which lengths and shapes follow."""

    tensor: Tensor
    bound: int

    @staticmethod
    def of(flags: Tensor) -> Count:
        bound = flags.shape[0]
        return Count(flags.reduce("sum", [0]).clip(0, bound).typed(np.int64), bound)

    def tabulate(self, x: Tensor) -> Array:
        """The value of `x`, which depends on nothing else, for each value of the count."""
        part = between(x.builder.producers, [self.tensor.value], [x.value])
        (table,) = run(part, [np.arange(self.bound + 1.0)[:, None]])
        return table.clip(-(2.0**62), 2.0**62).astype(np.int64) if x.is_integer else table


def _shifted(x: Tensor, axis: int, distance: int) -> Tensor:
    """Each entry is replaced by a later one. The last entry repeats."""
    length = x.shape[axis]
    return x.take(axis, np.minimum(np.arange(length) + distance, length - 1))


def _running_sum(x: Tensor) -> Tensor:
    """The inclusive prefix sum of a vector, in log2 steps."""
    length = x.shape[0]
    for step in range((length - 1).bit_length()):
        distance = 1 << step
        x = x + concat([x.like(np.zeros(distance)), x.take(0, range(length - distance))], 0)
    return x


@dataclass(frozen=True, eq=False)
class Extent:
    """Which entries of a padded axis are real."""

    count: Count
    lengths: Array
    """The number of real entries, for each value of `count`."""
    flags: Tensor | None = None
    """One for each real entry, and zero for the others. None if the real ones come first."""
    source: Hashable = None
    """What the flags were made from."""

    @staticmethod
    def of(flags: Tensor, source: Hashable) -> Extent:
        return Extent(Count.of(flags), np.arange(flags.shape[0] + 1), flags, source)

    @property
    def key(self) -> Hashable:
        """Extents with equal keys have their real entries in the same places."""
        return self.source if self.flags else (self.count, self.lengths.tobytes())

    @property
    def bound(self) -> int:
        return self.flags.shape[0] if self.flags else int(self.lengths.max())

    @cached_property
    def length(self) -> Tensor:
        """The number of real entries at run time, with the shape [1]."""
        if np.array_equal(self.lengths, np.arange(len(self.lengths))):
            return self.count.tensor
        return self.count.tensor.apply(Lookup(floats(self.lengths)[:, None]))

    @cached_property
    def real(self) -> Tensor:
        return self.flags or (self.length - np.arange(self.bound)).clip(0, 1)

    @cached_property
    def packed(self) -> Extent:
        return Extent(self.count, self.lengths) if self.flags else self

    @cached_property
    def arrivals(self) -> list[Tensor]:
        """For each step s of the packing: where an entry arrives from 2^s places further on.

        An entry must move forward by the number of gaps before it. It does so by one binary digit
        of that number in each step, the lowest first, and so never meets another.
        """
        length = self.bound
        distance = self.real.select(_running_sum(1 - self.real), self.real.like(0))
        arrivals = []
        for step in range((length - 1).bit_length()):
            rest = distance.round("floor", 2, lo=0, hi=ceil_div(length, 2 << step))
            leaves = (distance - rest * 2).clip(0, 1)
            arrives = _shifted(leaves, 0, 1 << step) * (np.arange(length) < length - (1 << step))
            stays = leaves.select(rest.like(0), rest)
            distance = arrives.select(_shifted(rest, 0, 1 << step), stays)
            arrivals.append(arrives)
        return arrivals


@dataclass(frozen=True, eq=False, kw_only=True)
class Padded(Tensor):
    """Only the rules for padded operands see one. They compute with `bare` tensors."""

    along: int
    extent: Extent
    shortened: Callable[[int], Padded] | None = None
    """Computes it again, at less cost, for a reader of only so many leading entries."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Measured(Tensor):
    """A run-time tensor that follows from one count alone, as a padded tensor's shape does."""

    table: Array
    """Its value for each value of the count."""
    extents: tuple[Extent, ...]
    """Those that were measured. They have the same count."""


def bare(x: Tensor) -> Tensor:
    return Tensor(x.builder, x.data, x.dtype, x.quantized)


def padded(x: Tensor, axis: int, extent: Extent) -> Padded:
    assert x.shape[axis] == extent.bound
    return Padded(x.builder, x.data, x.dtype, x.quantized, along=axis, extent=extent)


def varies(table: Array) -> bool:
    return bool(np.any(table != table[:1]))


def measured(x: Tensor, extents: Sequence[Extent]) -> Tensor:
    """`x` with its table, or as a constant if the count makes no difference to it."""
    if x.is_constant:
        return x
    table = extents[0].count.tabulate(x)
    if not varies(table):
        return Tensor(x.builder, np.asarray(table[0], x.dtype), x.dtype)
    return Measured(x.builder, x.data, x.dtype, table=table, extents=tuple(extents))


def leading(x: Tensor, axis: int, length: int) -> Tensor:
    if length and all(x.shape):
        return x.take(axis, range(length))
    return x.like(np.empty(resized(x.shape, axis, length)))


def with_lengths(x: Tensor, axis: int, count: Count, lengths: Array) -> Tensor:
    """The leading entries of `x`, whose number is `lengths` for each value of the count."""
    x = leading(x, axis, int(lengths.max()))
    return padded(x, axis, Extent(count, lengths.astype(np.int64))) if varies(lengths) else x


def _on_axis(flags: Tensor, x: Padded) -> Tensor:
    return flags.reshape(resized((1,) * x.rank, x.along, flags.shape[0]))


def packed(x: Padded) -> Padded:
    """The same tensor with its real entries first. This is a stream compaction in log2 steps."""
    if not x.extent.flags:
        return x
    y = bare(x)
    for step, arrives in enumerate(x.extent.arrivals if all(x.shape) else ()):
        y = _on_axis(arrives, x).select(_shifted(y, x.along, 1 << step), y)
    return padded(leading(y, x.along, x.extent.packed.bound), x.along, x.extent.packed)


def filled(x: Padded, value: Operand) -> Tensor:
    """The bare tensor, with `value` in place of the entries that are not real."""
    y = bare(x)
    return _on_axis(x.extent.real, x).select(y, y.like(value)) if all(x.shape) else y


def aligned(operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands, packed if that is needed to have their real entries in the same places."""

    def agree(tensors: Sequence[Tensor]) -> bool:
        return len({x.extent.key for x in tensors if isinstance(x, Padded)}) <= 1

    if agree(operands):
        return list(operands)
    if agree(found := [packed(x) if isinstance(x, Padded) else x for x in operands]):
        return found
    raise Unsupported("the lengths of its inputs depend on the data in different ways")


def padding_value(dtype: np.dtype[np.generic]) -> int:
    """What an output holds after its real entries. No index or class is -1."""
    return -1 if dtype.kind == "i" else 0


def as_output(x: Tensor) -> Tensor:
    return filled(packed(x), padding_value(x.dtype)) if isinstance(x, Padded) else x


def stack_outputs(arrays: Sequence[Array], name: str, model: Model | None) -> Array:
    """Stack what the ONNX file gives for some samples, padded as the imported `model` pads it.

    Nothing is cut off, so a result that exceeds its bound shows as a wrong shape.
    """
    if model is None or (axis := model.padded_axes.get(name)) is None or axis >= arrays[0].ndim:
        return np.stack(arrays)
    (bound,) = (port.shape[axis] for port in model.outputs if port.name == name)
    length = max(bound, *(array.shape[axis] for array in arrays))
    shape = len(arrays), *resized(arrays[0].shape, axis, length)
    stacked = np.full(shape, padding_value(arrays[0].dtype), arrays[0].dtype)
    for row, array in zip(stacked, arrays):
        row[*map(slice, array.shape)] = array
    return stacked


def padding_notes(model: Model) -> Iterator[str]:
    for port in model.outputs:
        if (axis := model.padded_axes.get(port.name)) is not None:
            yield (
                f"The length of output {port.name!r} along axis {axis} depends on the data. The "
                f"export always gives {port.shape[axis]} entries: first the model's own, in their "
                f"order, and then entries filled with {padding_value(np.dtype(port.dtype))}."
            )
