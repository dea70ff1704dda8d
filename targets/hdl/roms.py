"""Tables of constants, stored with only the bits that change."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array

_CHUNK = 1 << 18


def _bit_lengths(values: Array) -> Array:
    return np.searchsorted(1 << np.arange(63, dtype=np.int64), values, "right")


@dataclass(frozen=True, eq=False)
class Rom:
    """Rows of fields. Each field is as wide as its own column needs, and the first is lowest."""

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
    def widths(self) -> Array:
        bits = _bit_lengths(np.maximum(self.hi, ~self.lo)) + (self.lo < 0)
        return np.where(self.lo == self.hi, 0, bits)

    @cached_property
    def width(self) -> int:
        return int(self.widths.sum())

    def fields(self, word: Any) -> list[Any]:
        fields, at = [], 0
        for lo, bits in zip(self.lo.tolist(), self.widths.tolist()):
            field = word[at : (at := at + bits)] if bits else hdl.C(lo)
            fields.append(field.as_signed() if lo < 0 and bits else field)
        return fields

    def hex_lines(self, depth: int) -> bytes:
        """What `$readmemh` reads. Line n holds the rows n, n + depth and so on."""
        columns = np.repeat(np.arange(len(self.widths)), self.widths)
        places = np.arange(self.width) - (np.cumsum(self.widths) - self.widths)[columns]
        tiles = np.resize(self.words, (-(-self.depth // depth), depth, len(self.widths)))
        rows, lines = max(_CHUNK // (len(tiles) * self.width), 1), []
        for start in range(0, depth, rows):
            part = tiles[:, start : start + rows].transpose(1, 0, 2)
            bits = (part[:, :, columns] >> places & 1).astype(np.uint8).reshape(len(part), -1)
            nibbles = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 4))).reshape(len(part), -1, 4)
            values = nibbles[:, ::-1] @ np.array([1, 2, 4, 8], np.uint8)
            text = np.frombuffer(b"0123456789abcdef", np.uint8)[values]
            lines.append(np.pad(text, ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes())
        return b"".join(lines)
