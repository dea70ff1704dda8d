"""How tensors and constants lie in the two buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.integers import fits_word
from hwexport.kernels.groups import FusionGroup

_ALIGNMENT = 16


def element_bits(bounds: Bounds) -> int:
    if bounds.bits <= 16:
        return 8 if bounds.bits <= 8 else 16
    return 32 if fits_word(bounds.min, bounds.max) else 64


@dataclass(frozen=True)
class Packing:
    """A cell holds `lanes` neighbouring channels of one row, in one word (two at 64 bits).

    The cells of one set of channels form a plane, in which rows follow each other. If the tensor is
    `interleaved`, the cells of one row follow each other instead.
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
        return 0 <= number + (self.signed << self.bits - 1) < 1 << self.bits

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
        """The word at which the array starts, which is an even one."""
        data = array.tobytes() + bytes(-array.nbytes % 8)
        if data not in self._offsets:
            self._offsets[data] = self.words
            self.words += len(data) // 4
        return self._offsets[data]

    def tobytes(self, words: int) -> bytes:
        return b"".join([*self._offsets, bytes(4 * (words - self.words))])


class Arena:
    """The places of the stored tensors. Those that are never live together can share one.

    Ports keep their place throughout, so a host may write and read them at any time. `longest` is
    the most words that a binding holds, if the kernels use bindings.
    """

    def __init__(
        self, steps: Sequence[FusionGroup], ports: Sequence[Value], longest: int | None
    ) -> None:
        self._longest = longest
        last = {x: index for index, step in enumerate(steps) for x in step.reads}
        lives = dict.fromkeys(ports, (0, len(steps)))
        for index, step in enumerate(steps):
            for y in step.result, *step.others:
                lives.setdefault(y, (index, last.get(y, index)))
        margin = _aligned(max(map(self._overhang, steps), default=0))
        placed: list[tuple[int, int, int, int]] = []
        self.offsets: dict[Value, int] = {}
        for x in sorted(lives, key=lambda x: -Packing.of(x).words):
            (first, final) = lives[x]
            size = _aligned(Packing.of(x).words)
            start = margin
            for begin, end, born, dead in sorted(placed):
                if born <= final and first <= dead and begin < start + size:
                    start = max(start, end)
            placed.append((start, start + size, first, final))
            self.offsets[x] = start
        self.words = max(end for _, end, _, _ in placed)

    def packing(self, x: Value) -> Packing:
        """A tensor too large for a binding is interleaved, so that a band of rows fits in one."""
        planar = Packing.of(x)
        return replace(planar, interleaved=planar.words > (self._longest or planar.words))

    def _overhang(self, step: FusionGroup) -> int:
        """A tap in the padding loads a word from before its tensor, and then ignores it."""
        if not step.window:
            return 0
        assert isinstance(step.window.op, Conv | Pool)
        g = Geometry.of(step.window.op.window, step.window.inputs[0].shape)
        return (g.y.before * g.width + g.x.before) * self.packing(step.source).strides[0]


def _aligned(words: int) -> int:
    return ceil_div(words, _ALIGNMENT) * _ALIGNMENT
