"""Pending sums, kept as rows of bits so that biases and further terms join one compressor tree.

Every row is unsigned, and one constant corrects for the signs. With no sign extension, an adder
takes LUTs only where both operands have bits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.graph import Array
from hwexport.targets.hdl.adders.circuit import Bits, Circuit, Columns
from hwexport.targets.hdl.adders.compressor_tree import add_up
from hwexport.targets.hdl.rtl.datapath import Num


def bits_of(x: Num, count: int | None = None) -> Bits:
    """The circuit bits of `x` in two's complement, truncated or extended to `count`."""
    count = x.bits if count is None else count
    if x.is_constant:
        return tuple(x.lo >> at & 1 for at in range(count))
    return (*x.wire, *[x.wire[-1] if x.lo < 0 else 0] * count)[:count]


def narrowed(x: Num, lo: int, hi: int) -> Num:
    """`x`, which is known to lie from `lo` to `hi`."""
    lo = max(lo, x.lo)
    hi = min(hi, x.hi)
    return Num(lo, hi, bits_of(x, width(lo, hi)))


def new_input(circuit: Circuit, lo: int, hi: int) -> Num:
    """A new input of the circuit."""
    return Num(lo, hi, circuit.cell("input", (), width(lo, hi)))


def patterns(operands: Iterable[Num]) -> list[Array]:
    """Each operand's value in every row of a truth table over all of their bits."""
    operands = list(operands)
    values = []
    rest = np.arange(1 << sum(x.bits for x in operands))
    for x in operands:
        size = 1 << x.bits
        rest, code = np.divmod(rest, size)
        values.append(
            np.where((x.lo < 0) & (code >= size // 2), code - size, code).clip(x.lo, x.hi)
        )
    return values


@dataclass(frozen=True, eq=False)
class Sum:
    """The sum of `rows` and `constant`, which lies from `lo` to `hi`."""

    rows: tuple[tuple[int, Bits], ...]
    """Each row with the column of its lowest bit."""
    constant: int
    lo: int
    hi: int
    products: tuple[tuple[Num, int], ...] | None = None
    """If known, the sum as a linear form: these (number, factor) pairs, plus `offset`."""
    offset: int = 0

    @staticmethod
    def of(x: Num) -> Sum:
        if x.is_constant:
            return Sum.fixed(x.lo)
        signed = x.lo < 0
        row = (*x.wire[:-1], x.wire[-1] ^ signed)
        return Sum(((0, row),), -signed << x.bits - 1, x.lo, x.hi, ((x, 1),))

    @staticmethod
    def fixed(value: int) -> Sum:
        return Sum((), value, value, value, (), value)

    def scaled(self, shift: int, sign: int = 1) -> Sum:
        rows = tuple((at + shift, row) for at, row in self.rows)
        factor = sign << shift
        constant = self.constant * factor
        lo, hi = sorted((self.lo * factor, self.hi * factor))
        if sign < 0:  # -u equals ~u minus all ones
            constant -= sum((1 << len(row)) - 1 << at for at, row in rows)
            rows = tuple((at, tuple(bit ^ 1 for bit in row)) for at, row in rows)
        products = self.products and tuple((x, k * factor) for x, k in self.products)
        return Sum(rows, constant, lo, hi, products, self.offset * factor)

    @staticmethod
    def total(parts: Iterable[Sum]) -> Sum:
        parts = list(parts)
        known = all(x.products is not None for x in parts)
        return Sum(
            tuple(row for x in parts for row in x.rows),
            sum(x.constant for x in parts),
            sum(x.lo for x in parts),
            sum(x.hi for x in parts),
            tuple(product for x in parts for product in x.products or ()) if known else None,
            sum(x.offset for x in parts),
        )

    @property
    def _fixed(self) -> int:
        """`constant`, plus the constant bits of the rows."""
        ones = (1 << at for start, row in self.rows for at, b in enumerate(row, start) if b == 1)
        return self.constant + sum(ones)

    def _added(self, circuit: Circuit, constant: int, count: int) -> Bits:
        """The bits that vary, plus `constant`, modulo 2^count."""
        columns: Columns = [[1] if constant >> at & 1 else [] for at in range(count)]
        for start, row in self.rows:
            for bit, column in zip(row, columns[start:]):
                if bit > 1:
                    column.append(bit)
        return add_up(circuit, columns)

    def number(self, circuit: Circuit) -> Num:
        """Build the compressor tree. Bits above the sum's range are left out."""
        if self.lo == self.hi:
            return Num(self.lo, self.hi)
        return Num(self.lo, self.hi, self._added(circuit, self._fixed, width(self.lo, self.hi)))

    def row(self, circuit: Circuit) -> Sum:
        """The same sum, added up into a single row that several outputs can share."""
        if self.lo == self.hi:
            return Sum.fixed(self.lo)
        fixed = self._fixed
        bits = self._added(circuit, 0, (self.hi - fixed).bit_length())
        return Sum(((0, bits),), fixed, self.lo, self.hi)
