"""Integers of up to 64 bits in a kernel. Each knows its range, and takes one word if it can."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hwexport.targets.spirv.module import Module
from hwexport.targets.spirv.opcodes import Glsl, Op

_LONG = 1 << 63


def fits_word(lo: int, hi: int) -> bool:
    return lo >= -(1 << 31) and hi < 1 << 31


def words_for(lo: int, hi: int) -> int:
    return 1 if fits_word(lo, hi) else 2


@dataclass(frozen=True)
class Int:
    module: Module
    words: tuple[int, ...]
    """The ids of the low word and, if the range needs one, the high word."""
    lo: int
    hi: int

    @staticmethod
    def of(module: Module, number: int) -> Int:
        parts = (number,) if fits_word(number, number) else (number, number >> 32)
        return Int(module, tuple(map(module.constant, parts)), number, number)

    @property
    def low(self) -> int:
        return self.words[0]

    @property
    def high(self) -> int:
        if len(self.words) == 2:
            return self.words[1]
        if self.lo >= 0:
            return self.module.constant(0)
        return self.module.compute(Op.ShiftRightArithmetic, self.low, self.module.constant(31))

    def like(self, other: Int | int) -> Int:
        return other if isinstance(other, Int) else Int.of(self.module, other)

    def within(self, lo: int, hi: int) -> Int:
        """The same number, whose range is known to be no wider than this."""
        lo, hi = max(lo, self.lo), min(hi, self.hi)
        if lo >= hi:
            return self.like(lo)
        return replace(self, words=self.words[: words_for(lo, hi)], lo=lo, hi=hi)

    def _result(self, lo: int, hi: int, *words: int) -> Int:
        # Ranges over all channels can overshoot; the graph proves that each value fits 64 bits.
        return Int(self.module, words, -_LONG, _LONG - 1).within(lo, hi)

    def _bit(self, condition: int) -> int:
        return self.module.compute(Op.Select, condition, self.like(1).low, self.like(0).low)

    def __add__(self, other: Int | int) -> Int:
        a, b, m = self, self.like(other), self.module
        if b.lo == b.hi == 0 or a.lo == a.hi == 0:
            return a if b.lo == b.hi == 0 else b
        lo, hi, low = a.lo + b.lo, a.hi + b.hi, m.compute(Op.IAdd, a.low, b.low)
        if fits_word(lo, hi):
            return self._result(lo, hi, low)
        carry = self._bit(m.test(Op.ULessThan, low, a.low))
        return self._result(
            lo, hi, low, m.compute(Op.IAdd, m.compute(Op.IAdd, a.high, b.high), carry)
        )

    def __sub__(self, other: Int | int) -> Int:
        return self + self.like(other) * -1

    def __mul__(self, other: Int | int) -> Int:
        a, b, m = self, self.like(other), self.module
        if b.lo == b.hi == 1:
            return a
        corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        lo, hi = min(corners), max(corners)
        if fits_word(lo, hi):
            return self._result(lo, hi, m.compute(Op.IMul, a.low, b.low))
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, *m.extended(Op.SMulExtended, a.low, b.low))
        low, high = m.extended(Op.UMulExtended, a.low, b.low)
        for x, y in (a.low, b.high), (a.high, b.low):
            high = m.compute(Op.IAdd, high, m.compute(Op.IMul, x, y))
        return self._result(lo, hi, low, high)

    def __rshift__(self, other: Int | int) -> Int:
        """Division by a power of two, rounding down. The amount lies in 0..63."""
        a, n, m = self, self.like(other), self.module
        if n.hi == 0:
            return a
        lo, hi = min(a.lo >> n.lo, a.lo >> n.hi), max(a.hi >> n.lo, a.hi >> n.hi)
        if len(a.words) == 1:
            return self._result(lo, hi, m.compute(Op.ShiftRightArithmetic, a.low, n.min(31).low))
        part = n.low_bits(5)
        # Two steps, because a shift by 32 is undefined.
        doubled = m.compute(Op.IAdd, a.high, a.high)
        spill = m.compute(Op.ShiftLeftLogical, doubled, (self.like(31) - part).low)
        low = m.compute(Op.BitwiseOr, m.compute(Op.ShiftRightLogical, a.low, part.low), spill)
        high = m.compute(Op.ShiftRightArithmetic, a.high, part.low)
        near = Int(m, (low, high), -_LONG, _LONG - 1)
        far = Int(m, (high,), -(1 << 31), (1 << 31) - 1)
        result = near if n.hi < 32 else far if n.lo >= 32 else select(n.less(32), near, far)
        return self._result(lo, hi, result.low, result.high)

    def low_bits(self, count: int) -> Int:
        mask = (1 << count) - 1
        if self.lo >> count == self.hi >> count:
            return self - (self.lo & ~mask)
        word = self.module.compute(Op.BitwiseAnd, self.low, self.module.constant(mask))
        return Int(self.module, (word,), 0, mask)

    def less(self, other: Int | int) -> int:
        """The id of a boolean."""
        a, b, m = self, self.like(other), self.module
        if len(a.words) == len(b.words) == 1:
            return m.test(Op.SLessThan, a.low, b.low)
        tied = m.test(
            Op.LogicalAnd, m.test(Op.IEqual, a.high, b.high), m.test(Op.ULessThan, a.low, b.low)
        )
        return m.test(Op.LogicalOr, m.test(Op.SLessThan, a.high, b.high), tied)

    def is_nonzero(self) -> int:
        word = self.low if len(self.words) == 1 else self.module.compute(Op.BitwiseOr, *self.words)
        return self.module.test(Op.INotEqual, word, self.module.constant(0))

    def min(self, other: Int | int) -> Int:
        a, b = self, self.like(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return a if a.hi <= b.lo else b
        lo, hi = min(a.lo, b.lo), min(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.module.glsl(Glsl.SMin, a.low, b.low))
        return select(a.less(b), a, b).within(lo, hi)

    def max(self, other: Int | int) -> Int:
        a, b = self, self.like(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return b if a.hi <= b.lo else a
        lo, hi = max(a.lo, b.lo), max(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.module.glsl(Glsl.SMax, a.low, b.low))
        return select(a.less(b), b, a).within(lo, hi)

    def bit_length(self) -> Int:
        x, m = self.max(0), self.module
        lengths = [Int(m, (m.glsl(Glsl.FindUMsb, word),), -1, 31) + 1 for word in x.words]
        if len(lengths) == 2:
            lengths[0] = select(lengths[1].is_nonzero(), lengths[1] + 32, lengths[0])
        return lengths[0].within(x.lo.bit_length(), x.hi.bit_length())


def select(condition: int, a: Int, b: Int) -> Int:
    lo, hi = min(a.lo, b.lo), max(a.hi, b.hi)
    pairs = [(a.low, b.low)] if fits_word(lo, hi) else [(a.low, b.low), (a.high, b.high)]
    return Int(a.module, tuple(a.module.compute(Op.Select, condition, *p) for p in pairs), lo, hi)


class Accumulator:
    """A running sum or maximum, whose final value lies between `lo` and `hi`.

    A sum may wrap on its way there, since it ends on the right bits all the same.
    """

    def __init__(self, module: Module, kind: str, lo: int, hi: int) -> None:
        self.module, self.kind, self.lo, self.hi = module, kind, lo, hi
        self.wide = not fits_word(lo, hi)
        start = Int.of(module, lo if kind == "max" else 0)
        self._variables = [module.variable(w) for w in (start.low, start.high)[: 1 + self.wide]]
        self._current: Int | None = None

    def _read(self) -> Int:
        words = tuple(map(self.module.get, self._variables))
        return Int(self.module, words, self.lo, self.hi)

    def take(self, x: Int, factor: Int | None = None) -> None:
        total, m = self._current or self._read(), self.module
        if self.kind == "max":
            self._current = total.max(x)
        elif self.wide:
            self._current = replace(total, lo=-_LONG, hi=_LONG - 1) + (x * factor if factor else x)
        else:
            term = m.fresh(Op.IMul, m.word, x.low, factor.low) if factor else x.low
            self._current = Int(m, (m.fresh(Op.IAdd, m.word, total.low, term),), self.lo, self.hi)

    def commit(self) -> None:
        """Call this at the end of the loop's body."""
        if total := self._current:
            for variable, word in zip(
                self._variables, (total.low, total.high) if self.wide else total.words
            ):
                self.module.set(variable, word)
        self._current = None

    def result(self) -> Int:
        return self._read().within(self.lo, self.hi)
