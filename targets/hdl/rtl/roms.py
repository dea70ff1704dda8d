"""ROM contents. Bits that are the same in every row are not stored."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import hdl

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array

_CHUNK = 1 << 18
PLACES = np.arange(64, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Rom:
    """`words` is [row, field]. A stored word has the bits that vary, the first field lowest."""

    words: Array

    @property
    def depth(self) -> int:
        return len(self.words)

    @cached_property
    def lo(self) -> Array:
        return np.asarray(self.words.min(0), np.int64)

    @cached_property
    def hi(self) -> Array:
        return np.asarray(self.words.max(0), np.int64)

    @cached_property
    def _widths(self) -> Array:
        digits = np.searchsorted(1 << PLACES[:-1], np.maximum(self.hi, ~self.lo), "right")
        return np.asarray(np.maximum(digits + (self.lo < 0), 1))

    @cached_property
    def _stored(self) -> Array:
        """As [field, bit]: whether that bit is stored."""
        changing = np.bitwise_or.reduce(self.words ^ self.words[0], 0)
        return np.asarray((changing[:, None] >> PLACES & 1 > 0) & (self._widths[:, None] > PLACES))

    @cached_property
    def width(self) -> int:
        return int(self._stored.sum())

    def tiled(self, depth: int) -> Rom:
        """Cut into tiles that lie side by side: row n has the rows n, n + depth and so on."""
        if depth >= self.depth:
            return self
        padded = np.pad(self.words, ((0, -self.depth % depth), (0, 0)), "edge")
        return Rom(np.hstack(np.split(padded, len(padded) // depth)))

    def fields(self, word: Any) -> list[Any]:
        """Rebuild the fields from the wires of a stored word, by inserting the constant bits."""
        fields = []
        at = 0
        for first, lo, bits, stored in zip(self.words[0], self.lo, self._widths, self._stored):
            parts = []
            place = 0
            for kept, run in itertools.groupby(stored[:bits]):
                count = len(list(run))
                if kept:
                    parts.append(word[at : at + count])
                    at += count
                else:
                    parts.append(hdl.C((int(first) >> place) % (1 << count), count))
                place += count
            field = hdl.Cat(parts) if len(parts) > 1 else parts[0]
            fields.append(field.as_signed() if lo < 0 else field)
        return fields

    def packed(self) -> Iterator[Array]:
        """The stored words as [row, byte], the highest byte first, a few rows at a time."""
        columns, places = np.nonzero(self._stored)
        rows = _CHUNK // self.width + 1
        for start in range(0, self.depth, rows):
            bits = (self.words[start : start + rows, columns] >> places & 1).astype(np.uint8)
            yield np.packbits(bits, axis=1, bitorder="little")[:, ::-1]

    def hex_lines(self) -> bytes:
        """The file that `$readmemh` reads."""
        digits = ceil_div(self.width, 4)
        lines = []
        for words in self.packed():
            lines += [word[-digits:] for word in words.tobytes().hex(" ", words.shape[1]).split()]
        return "\n".join([*lines, ""]).encode()
