"""Symbolic tensor indices: affine expressions in run-time integers.

Because the terms and their ranges are known, most divisions and remainders fold at compile time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hwexport.ir.factors import ceil_div
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Opcode, Ref


@dataclass(frozen=True)
class Index:
    """`offset + sum(x * factor for x, factor in terms)`. `value` emits the code for it."""

    builder: KernelBuilder
    terms: tuple[tuple[Int, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(x: Int) -> Index:
        return Index(x.builder, offset=x.lo) if x.lo == x.hi else Index(x.builder, ((x, 1),))

    @property
    def lo(self) -> int:
        return self.offset + sum(min(x.lo * k, x.hi * k) for x, k in self.terms)

    @property
    def hi(self) -> int:
        return self.offset + sum(max(x.lo * k, x.hi * k) for x, k in self.terms)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.builder, self.terms, self.offset + other)
        factors = dict(self.terms)
        for x, k in other.terms:
            factors[x] = factors.get(x, 0) + k
        terms = sorted(((x, k) for x, k in factors.items() if k), key=lambda term: term[0].low)
        return Index(self.builder, tuple(terms), self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        terms = tuple((x, k * factor) for x, k in self.terms if factor)
        return Index(self.builder, terms, self.offset * factor)

    def __divmod__(self, n: int) -> tuple[Index, Index]:
        """The index must not be negative. Only terms that `n` does not divide can need code."""
        builder = self.builder
        quotient = Index(builder, tuple((x, k // n) for x, k in self.terms if k % n == 0))
        rest = Index(builder, tuple((x, k) for x, k in self.terms if k % n), self.offset)
        carried = rest.lo // n
        quotient = quotient + carried
        rest = rest + -carried * n
        if rest.hi >= n:
            common = math.gcd(n, *(k for _, k in rest.terms))
            divisor = n // common
            terms = tuple((x, k // common) for x, k in rest.terms)
            dividend = Index(builder, terms, rest.offset // common).value()
            extra = Int(builder, (_quotient(dividend, divisor),), 0, rest.hi // n)
            if divisor.bit_count() == 1:
                remainder = dividend.low_bits(divisor.bit_length() - 1)
            else:
                remainder = (dividend - extra * divisor).within(0, divisor - 1)
            quotient = quotient + Index.of(extra)
            rest = Index.of(remainder) * common + rest.offset % common
        return quotient, rest

    def value(self) -> Int:
        total = Int.of(self.builder, 0)
        for x, k in self.terms:
            total = total + x * k
        return total + self.offset

    def clamped(self, lo: int, hi: int) -> Index:
        if lo == hi:
            return Index(self.builder, offset=lo)
        inside = lo <= self.lo and self.hi <= hi
        return self if inside else Index.of(self.value().max(lo).min(hi))

    def inside(self, count: int) -> Ref | None:
        """The condition `0 <= index < count`, or None if the range proves it."""
        if self.lo >= 0 and self.hi < count:
            return None
        return self.builder.condition(
            Opcode.LESS_UNSIGNED, self.value().low, self.builder.constant(count)
        )

    def unravel(self, shape: Sequence[int]) -> list[Index]:
        """The coordinates of this row-major index in `shape`."""
        rest = self
        parts = []
        for length in reversed(shape[1:]):
            rest, part = divmod(rest, length)
            parts.append(part)
        return [rest, *reversed(parts)] if shape else []


def _quotient(x: Int, divisor: int) -> Ref:
    """A small number is divided by a multiplication and a shift, which need no high word."""
    builder = x.builder
    if divisor.bit_count() == 1:
        return builder.bitwise(Opcode.SHIFT_RIGHT_UNSIGNED, x.low, divisor.bit_length() - 1)
    for shift in range(32):
        factor = ceil_div(1 << shift, divisor)
        is_exact = x.hi * (factor * divisor - (1 << shift)) < 1 << shift
        if is_exact and x.hi * factor < 1 << 32:
            product = builder.bitwise(Opcode.MULTIPLY, x.low, factor)
            return builder.bitwise(Opcode.SHIFT_RIGHT_UNSIGNED, product, shift)
    return builder.compute(Opcode.DIVIDE_UNSIGNED, x.low, builder.constant(divisor))


Position = tuple[Index, Index]
"""A row and a channel of a tensor."""


def ravel(builder: KernelBuilder, parts: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major index of the coordinates `parts`."""
    flat = Index(builder)
    for part, length in zip(parts, shape):
        flat = flat * length + part
    return flat


@contextmanager
def repeat(builder: KernelBuilder, count: int, unroll: bool = False) -> Iterator[Index]:
    """A loop that yields its counter. One iteration needs no loop."""
    if count == 1:
        yield Index(builder)
    else:
        with builder.loop(count, unroll) as counter:
            yield Index.of(Int(builder, (counter,), 0, count - 1))
