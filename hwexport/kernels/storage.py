"""The memory plan: the layout of a tensor, its offset in the arena, and the pool of constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.integers import fits_word
from hwexport.kernels.groups import FusionGroup

_ALIGNMENT = 16


def element_bits(bounds: Bounds) -> int:
    """The width in which a value is stored. At 32 and 64 bits it is always signed."""
    if bounds.bits <= 16:
        return 8 if bounds.bits <= 8 else 16
    return 32 if fits_word(bounds.min, bounds.max) else 64


@dataclass(frozen=True)
class Packing:
    """The channel-blocked layout of a tensor, seen as a matrix of rows by channels.

    A *cell* holds `lanes` adjacent channels of one row, in one word, or in two at 64 bits. A
    *plane* is the cells of the same channels in all rows. Memory holds [plane, row], so that
    adjacent invocations read adjacent words, or [row, plane] if the tensor is `interleaved`.
    """

    rows: int
    channels: int
    bits: int
    signed: bool
    interleaved: bool = False

    @staticmethod
    def of(x: Value) -> Packing:
        bits = element_bits(x.bounds)
        return Packing(x.rows, x.channels, bits, x.bounds.signed or bits >= 32)

    @property
    def lanes(self) -> int:
        return max(32 // self.bits, 1)

    @property
    def cell_words(self) -> int:
        return max(self.bits // 32, 1)

    @property
    def planes(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def words(self) -> int:
        return self.planes * self.rows * self.cell_words

    @property
    def strides(self) -> tuple[int, int]:
        """The words from one row to the next, and from one plane to the next."""
        row, plane = (self.planes, 1) if self.interleaved else (1, self.rows)
        return row * self.cell_words, plane * self.cell_words

    def holds(self, number: int) -> bool:
        """Whether an element can represent the number."""
        lowest = -(1 << self.bits - 1) if self.signed else 0
        return lowest <= number < lowest + (1 << self.bits)

    def view(self, memory: Array, offset: int) -> Array:
        """The tensor at word `offset` of a buffer of bytes, as [row, plane, lane]."""
        dtype = f"<{'i' if self.signed else 'u'}{self.bits // 8}"
        cells = memory[4 * offset : 4 * (offset + self.words)].view(dtype)
        if self.interleaved:
            return cells.reshape(self.rows, self.planes, self.lanes)
        return cells.reshape(self.planes, self.rows, self.lanes).transpose(1, 0, 2)


class ConstantPool:
    """The contents of the weights file. Equal arrays are stored once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self.words = 0

    def add(self, array: Array) -> int:
        """Returns the array's offset in words. It is even, so that doubles are aligned."""
        data = array.tobytes() + bytes(-array.nbytes % 8)
        if data not in self._offsets:
            self._offsets[data] = self.words
            self.words += len(data) // 4
        return self._offsets[data]

    def tobytes(self, words: int) -> bytes:
        """The contents, padded with zeros to this many words."""
        return b"".join([*self._offsets, bytes(4 * (words - self.words))])


class _Allocation(NamedTuple):
    """The words `start` to `stop - 1`, live from the fusion group `first` to the group `last`."""

    start: int
    stop: int
    first: int
    last: int


class Arena:
    """Gives each stored tensor an offset, in words: first fit, from the largest tensor down.

    Tensors whose live ranges do not overlap can share memory. Ports are live throughout, so a host
    may write and read them at any time. `binding_words` is the size of the largest binding, or None
    if the kernels use device addresses.
    """

    def __init__(
        self, groups: Sequence[FusionGroup], ports: Sequence[Value], binding_words: int | None
    ) -> None:
        self._binding_words = binding_words
        last_read = {x: index for index, group in enumerate(groups) for x in group.reads}
        live_ranges = dict.fromkeys(ports, (0, len(groups)))
        for index, group in enumerate(groups):
            for y in group.result, *group.scan_results:
                live_ranges.setdefault(y, (index, last_read.get(y, index)))
        margin = _aligned(max(map(self._overhang, groups), default=0))
        allocations: list[_Allocation] = []
        self.offsets: dict[Value, int] = {}
        for x in sorted(live_ranges, key=lambda x: -Packing.of(x).words):
            first, last = live_ranges[x]
            size = _aligned(Packing.of(x).words)
            start = margin
            for other in sorted(allocations):
                live_together = other.first <= last and first <= other.last
                if live_together and other.start < start + size:
                    start = max(start, other.stop)
            allocations.append(_Allocation(start, start + size, first, last))
            self.offsets[x] = start
        self.words = max(allocation.stop for allocation in allocations)

    def packing(self, x: Value) -> Packing:
        """A tensor too large for a binding is interleaved, so that a band of rows fits in one."""
        planar = Packing.of(x)
        too_large = self._binding_words is not None and planar.words > self._binding_words
        return replace(planar, interleaved=too_large)

    def _overhang(self, group: FusionGroup) -> int:
        """How many words before its tensor a window can load. A tap in the padding does that."""
        if not group.window:
            return 0
        assert isinstance(group.window.op, Conv | Pool)
        geometry = Geometry.of(group.window.op.window, group.window.inputs[0].shape)
        return (geometry.y.before * geometry.width + geometry.x.before) * self.packing(
            group.source
        ).strides[0]


def _aligned(words: int) -> int:
    return ceil_div(words, _ALIGNMENT) * _ALIGNMENT
