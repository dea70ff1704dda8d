"""The memory plan: the layout of a tensor, its offset in the arena, and the pool of constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import fits_word
from hwexport.kernels.codegen.ir import QUAD
from hwexport.kernels.codegen.memory import ALIGNMENT
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.profiles import Profile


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

    def repeated(self, number: int) -> int:
        """The bits of a cell that has this number in every lane."""
        element = number & (1 << self.bits) - 1
        return sum(element << lane * self.bits for lane in range(self.lanes))

    def view(self, memory: Array, offset: int) -> Array:
        """The tensor at word `offset` of a buffer of bytes, as [row, plane, lane]."""
        dtype = f"<{'i' if self.signed else 'u'}{self.bits // 8}"
        cells = memory[4 * offset : 4 * (offset + self.words)].view(dtype)
        if self.interleaved:
            return cells.reshape(self.rows, self.planes, self.lanes)
        return cells.reshape(self.planes, self.rows, self.lanes).transpose(1, 0, 2)


class ByteForm(NamedTuple):
    """Turns integers of 8 or 16 bits into bytes of one signedness, for dot products.

    After its word is XORed with `flip`, an integer is `offset + low byte + 256 * high byte`.
    """

    flip: int
    offset: int

    @staticmethod
    def of(packing: Packing, signed: bool) -> ByteForm:
        top = 1 << packing.bits - 1
        lower = 0x80 if packing.bits > 8 else 0
        if signed:
            offset = lower if packing.signed else lower + top
        else:
            offset = -top if packing.signed else 0
        return ByteForm(packing.repeated(abs(offset)), offset)


@dataclass(frozen=True)
class Layout(Packing):
    """A packing with two more choices, which suit a GPU. A port makes neither."""

    blocked: bool = False
    """Whether memory holds [block, row, plane], with four planes in a block. One wide load then
    brings 16 bytes of a row."""
    flip: int = 0
    """Words are stored XORed with this, so that they are in the `ByteForm` that a reader wants."""

    @staticmethod
    def plain(packing: Packing) -> Layout:
        return Layout(*astuple(packing))

    @staticmethod
    def for_profile(packing: Packing, profile: Profile, multiplied: bool = False) -> Layout:
        """`multiplied` says that a convolution reads the tensor."""
        blocked = profile.wide_loads and packing.cell_words == 1 and packing.planes > QUAD // 2
        dotted = multiplied and profile.traits.dot and packing.bits <= 16
        flip = ByteForm.of(packing, not profile.traits.mixed_dot).flip if dotted else 0
        return replace(Layout.plain(packing), blocked=blocked, flip=flip)

    @property
    def words(self) -> int:
        return ceil_div(self.planes, QUAD) * QUAD * self.rows if self.blocked else super().words

    @property
    def strides(self) -> tuple[int, int]:
        """If the layout is blocked, the second is from one block to the next."""
        return (QUAD, QUAD * self.rows) if self.blocked else super().strides

    def word(self, row: Index, plane: Index) -> Index:
        """The first word of a cell, counted from the start of the tensor."""
        outer, within = divmod(plane, QUAD if self.blocked else 1)
        return row * self.strides[0] + outer * self.strides[1] + within


class LoadedArray(NamedTuple):
    """Marks an array that a parameter determines. Kernels may rely only on its `bounds`."""

    key: Hashable
    bounds: Bounds

    @staticmethod
    def of(node: Node, attribute: str, part: int = 0) -> LoadedArray | None:
        declared = node.op.declared_range(attribute)
        return LoadedArray((node, attribute, part), declared) if declared else None

    def derived(self, role: str, lo: int, hi: int) -> LoadedArray:
        return LoadedArray((self.key, role), Bounds.of(lo, hi))


class ConstantPool:
    """The contents of the weights file. Equal constants are stored once."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Hashable, int], int] = {}
        self._parts: list[bytes] = []
        self.words = 0

    def add(self, array: Array, alignment: int = QUAD, key: Hashable = None) -> int:
        """Returns the array's offset in words. By default it suits doubles and wide loads.

        A parameter is told apart by its `key`, so that no offset depends on its values.
        """
        data = array.tobytes() + bytes(-array.nbytes % 4)
        key = key or data
        if (key, alignment) not in self._offsets:
            gap = -self.words % alignment
            self._offsets[key, alignment] = self.words + gap
            self._parts += bytes(4 * gap), data
            self.words += gap + len(data) // 4
        return self._offsets[key, alignment]

    def tobytes(self, words: int) -> bytes:
        """The contents, padded with zeros to this many words."""
        return b"".join([*self._parts, bytes(4 * (words - self.words))])


class _Allocation(NamedTuple):
    """The words `start` to `stop - 1`, live from the fusion group `first` to the group `last`."""

    start: int
    stop: int
    first: int
    last: int


class Arena:
    """Gives each stored tensor an offset, in words: first fit, from the largest tensor down.

    Tensors whose live ranges do not overlap can share memory. Ports are live throughout, so a host
    may write and read them at any time.
    """

    def __init__(
        self,
        groups: Sequence[FusionGroup],
        ports: Sequence[Value],
        profile: Profile,
        pinned: Mapping[Value, int] | None = None,
        reserved_words: int = 0,
    ) -> None:
        self._profile = profile
        last_read = {x: index for index, group in enumerate(groups) for x in group.reads}
        live_ranges = dict.fromkeys(ports, (0, len(groups)))
        for index, group in enumerate(groups):
            for y in group.result, *group.scan_results:
                live_ranges.setdefault(y, (index, last_read.get(y, index)))
        multiplied = {group.source for group in groups if group.convolves}
        self._layouts = {
            x: self._chosen_layout(x, x in multiplied) for x in live_ranges.keys() - set(ports)
        }
        margin = _aligned(max([reserved_words, *map(self._overhang, groups)]))
        allocations: list[_Allocation] = []
        self.offsets = dict(pinned or {})
        for group in (group for group in groups if group.window and group.source in self.offsets):
            assert self._overhang(group) <= self.offsets[group.source]
        free = [x for x in live_ranges if x not in self.offsets]
        for x in sorted(free, key=lambda x: -self.layout(x).words):
            first, last = live_ranges[x]
            size = _aligned(self.layout(x).words)
            start = margin
            for other in sorted(allocations):
                live_together = other.first <= last and first <= other.last
                if live_together and other.start < start + size:
                    start = max(start, other.stop)
            allocations.append(_Allocation(start, start + size, first, last))
            self.offsets[x] = start
        self.words = max(allocation.stop for allocation in allocations)

    def _outgrows_binding(self, packing: Packing) -> bool:
        limit = self._profile.binding_words
        return limit is not None and packing.words > limit

    def packing(self, x: Value) -> Packing:
        """A port's packing. One that outgrows a binding is interleaved, so that bands fit."""
        planar = Packing.of(x)
        return replace(planar, interleaved=self._outgrows_binding(planar))

    def _chosen_layout(self, x: Value, multiplied: bool) -> Layout:
        layout = Layout.for_profile(self.packing(x), self._profile, multiplied)
        return replace(layout, blocked=False) if self._outgrows_binding(layout) else layout

    def layout(self, x: Value) -> Layout:
        return self._layouts.get(x) or Layout.plain(self.packing(x))

    def _overhang(self, group: FusionGroup) -> int:
        """How many words before its tensor a window can load. A tap in the padding does that."""
        if not group.window:
            return 0
        assert isinstance(group.window.op, Conv | Pool)
        geometry = Geometry.of(group.window.op.window, group.window.inputs[0].shape)
        rows = geometry.y.before * geometry.width + geometry.x.before
        return rows * self.layout(group.source).strides[0]


def _aligned(words: int) -> int:
    return ceil_div(words, ALIGNMENT) * ALIGNMENT
