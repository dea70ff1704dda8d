"""How tensors and constants lie in the two buffers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Value
from hwexport.targets.spirv.integers import fits_word

ARENA, CONSTANTS = 0, 1
"""The bindings of the two storage buffers."""

_ALIGNMENT = 16


def element_bits(bounds: Bounds) -> int:
    if bounds.bits <= 16:
        return 8 if bounds.bits <= 8 else 16
    return 32 if fits_word(bounds.min, bounds.max) else 64


@dataclass(frozen=True)
class Packing:
    """A cell holds `lanes` neighbouring channels of one row, in one word (two at 64 bits).

    The cells of one set of channels form a plane, in which rows follow each other.
    """

    rows: int
    channels: int
    bits: int
    signed: bool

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
        return -(-self.channels // self.lanes)

    @property
    def words(self) -> int:
        return self.planes * self.rows * self.cell_words

    def view(self, memory: Array, offset: int) -> Array:
        """The tensor at word `offset` of a buffer of bytes, as [row, plane, lane]."""
        dtype = f"<{'i' if self.signed else 'u'}{self.bits // 8}"
        cells = memory[4 * offset : 4 * (offset + self.words)].view(dtype)
        return cells.reshape(self.planes, self.rows, self.lanes).transpose(1, 0, 2)


class ConstantPool:
    """The contents of the weights file. Equal arrays are stored once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._words = 0

    def add(self, array: Array, bits: int) -> int:
        """The word at which the array starts. Each element takes `bits`."""
        data = np.ascontiguousarray(array).astype(f"<i{bits // 8}").tobytes()
        data += bytes(-len(data) % 4)
        if data not in self._offsets:
            self._offsets[data] = self._words
            self._words += len(data) // 4
        return self._offsets[data]

    def tobytes(self) -> bytes:
        return b"".join(self._offsets) or bytes(4)  # Vulkan has no empty buffer


def allocate(lifetimes: Iterable[tuple[Value, int, int]]) -> tuple[dict[Value, int], int]:
    """Offsets in the arena, and its size, for tensors that live from one step to another."""
    placed: list[tuple[int, int, int, int]] = []
    offsets = {}
    for x, first, last in sorted(lifetimes, key=lambda item: -Packing.of(item[0]).words):
        size, start = -(-Packing.of(x).words // _ALIGNMENT) * _ALIGNMENT, 0
        for begin, end, born, dead in sorted(placed):
            if born <= last and first <= dead and begin < start + size:
                start = max(start, end)
        placed.append((start, start + size, first, last))
        offsets[x] = start
    return offsets, max(end for _, end, _, _ in placed)
