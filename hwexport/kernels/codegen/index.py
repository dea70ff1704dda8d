"""Positions in tensors, as sums of multiples of run-time numbers.

They stay symbolic so that most divisions and remainders are done while compiling.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Id, Opcode


@dataclass(frozen=True)
class Index:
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
        """For an index that is not negative."""
        m = self.builder
        whole = Index(m, tuple((x, k // n) for x, k in self.terms if k % n == 0))
        rest = Index(m, tuple((x, k) for x, k in self.terms if k % n), self.offset)
        carried = rest.lo // n
        whole = whole + carried
        rest = rest + -carried * n
        if rest.hi >= n:
            shared = math.gcd(n, *(k for _, k in rest.terms))
            small = Index(m, tuple((x, k // shared) for x, k in rest.terms), rest.offset // shared)
            word = m.compute(Opcode.DIVIDE_UNSIGNED, small.value().low, m.constant(n // shared))
            quotient = Int(m, (word,), 0, rest.hi // n)
            left = (small.value() - quotient * (n // shared)).within(0, n // shared - 1)
            whole = whole + Index.of(quotient)
            rest = Index.of(left) * shared + rest.offset % shared
        return whole, rest

    def value(self) -> Int:
        total = Int.of(self.builder, 0)
        for x, k in self.terms:
            total = total + x * k
        return total + self.offset

    def clamped(self, lo: int, hi: int) -> Index:
        inside = lo <= self.lo and self.hi <= hi
        return self if inside else Index.of(self.value().max(lo).min(hi))

    def inside(self, count: int) -> Id | None:
        """The test for lying in 0..count-1, or None if that is certain."""
        if self.lo >= 0 and self.hi < count:
            return None
        return self.builder.test(
            Opcode.LESS_UNSIGNED, self.value().low, self.builder.constant(count)
        )

    def unravel(self, shape: Sequence[int]) -> list[Index]:
        rest = self
        parts = []
        for length in reversed(shape[1:]):
            rest, part = divmod(rest, length)
            parts.append(part)
        return [rest, *reversed(parts)] if shape else []


Position = tuple[Index, Index]
"""A row and a channel."""


def ravel(builder: KernelBuilder, parts: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = Index(builder)
    for part, length in zip(parts, shape):
        flat = flat * length + part
    return flat


@contextmanager
def repeat(builder: KernelBuilder, count: int, unroll: bool = False) -> Iterator[Index]:
    if count == 1:
        yield Index(builder)
    else:
        with builder.loop(count, unroll) as counter:
            yield Index.of(Int(builder, (counter,), 0, count - 1))
