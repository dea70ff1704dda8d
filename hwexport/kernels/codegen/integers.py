"""Integers of up to 64 bits in a kernel. Each knows its range, and takes one word if it can."""

from __future__ import annotations

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.ir import Id, Opcode

_LONG = 1 << 63


def fits_word(lo: int, hi: int) -> bool:
    return lo >= -(1 << 31) and hi < 1 << 31


def words_for(lo: int, hi: int) -> int:
    return 1 if fits_word(lo, hi) else 2


class Int:
    """`words` has the low word and, if the range from `lo` to `hi` needs one, the high word."""

    __slots__ = "builder", "hi", "lo", "words"

    def __init__(self, builder: KernelBuilder, words: tuple[Id, ...], lo: int, hi: int) -> None:
        self.builder = builder
        self.words = words
        self.lo = lo
        self.hi = hi

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Int):
            return NotImplemented
        return (self.words, self.lo, self.hi) == (other.words, other.lo, other.hi)

    def __hash__(self) -> int:
        return hash(self.words)

    @staticmethod
    def of(builder: KernelBuilder, number: int) -> Int:
        parts = (number,) if fits_word(number, number) else (number, number >> 32)
        return Int(builder, tuple(map(builder.constant, parts)), number, number)

    @property
    def low(self) -> Id:
        return self.words[0]

    @property
    def high(self) -> Id:
        if len(self.words) == 2:
            return self.words[1]
        if self.lo >= 0:
            return self.builder.constant(0)
        return self.builder.compute(Opcode.SHIFT_RIGHT_SIGNED, self.low, self.builder.constant(31))

    def like(self, other: Int | int) -> Int:
        return other if isinstance(other, Int) else Int.of(self.builder, other)

    def within(self, lo: int, hi: int) -> Int:
        """The same number, whose range is known to be no wider than this."""
        lo = max(lo, self.lo)
        hi = min(hi, self.hi)
        if lo >= hi:
            return self.like(lo)
        return Int(self.builder, self.words[: words_for(lo, hi)], lo, hi)

    def _result(self, lo: int, hi: int, *words: Id) -> Int:
        # Ranges over all channels can overshoot; the graph proves that each value fits 64 bits.
        return Int(self.builder, words, -_LONG, _LONG - 1).within(lo, hi)

    def _bit(self, condition: Id) -> Id:
        return self.builder.compute(Opcode.SELECT, condition, self.like(1).low, self.like(0).low)

    def __add__(self, other: Int | int) -> Int:
        a = self
        b = self.like(other)
        m = self.builder
        if b.lo == b.hi == 0 or a.lo == a.hi == 0:
            return a if b.lo == b.hi == 0 else b
        lo = a.lo + b.lo
        hi = a.hi + b.hi
        low = m.compute(Opcode.ADD, a.low, b.low)
        if fits_word(lo, hi):
            return self._result(lo, hi, low)
        carry = self._bit(m.test(Opcode.LESS_UNSIGNED, low, a.low))
        return self._result(
            lo, hi, low, m.compute(Opcode.ADD, m.compute(Opcode.ADD, a.high, b.high), carry)
        )

    def __sub__(self, other: Int | int) -> Int:
        return self + self.like(other) * -1

    def __mul__(self, other: Int | int) -> Int:
        a = self
        b = self.like(other)
        m = self.builder
        if b.lo == b.hi == 1:
            return a
        corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        lo = min(corners)
        hi = max(corners)
        if fits_word(lo, hi):
            return self._result(lo, hi, m.compute(Opcode.MULTIPLY, a.low, b.low))
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, *m.wide_multiply(Opcode.WIDE_MULTIPLY_SIGNED, a.low, b.low))
        low, high = m.wide_multiply(Opcode.WIDE_MULTIPLY_UNSIGNED, a.low, b.low)
        for x, y in (a.low, b.high), (a.high, b.low):
            high = m.compute(Opcode.ADD, high, m.compute(Opcode.MULTIPLY, x, y))
        return self._result(lo, hi, low, high)

    def __rshift__(self, other: Int | int) -> Int:
        """Division by a power of two, rounding down. The amount lies in 0..63."""
        a = self
        n = self.like(other)
        m = self.builder
        if n.hi == 0:
            return a
        lo = min(a.lo >> n.lo, a.lo >> n.hi)
        hi = max(a.hi >> n.lo, a.hi >> n.hi)
        if len(a.words) == 1:
            return self._result(lo, hi, m.compute(Opcode.SHIFT_RIGHT_SIGNED, a.low, n.min(31).low))
        part = n.low_bits(5)
        # Two steps, because a shift by 32 is undefined.
        doubled = m.compute(Opcode.ADD, a.high, a.high)
        spill = m.compute(Opcode.SHIFT_LEFT, doubled, (self.like(31) - part).low)
        low = m.compute(Opcode.OR, m.compute(Opcode.SHIFT_RIGHT_UNSIGNED, a.low, part.low), spill)
        high = m.compute(Opcode.SHIFT_RIGHT_SIGNED, a.high, part.low)
        near = Int(m, (low, high), -_LONG, _LONG - 1)
        far = Int(m, (high,), -(1 << 31), (1 << 31) - 1)
        result = near if n.hi < 32 else far if n.lo >= 32 else select(n.less(32), near, far)
        return self._result(lo, hi, result.low, result.high)

    def low_bits(self, count: int) -> Int:
        mask = (1 << count) - 1
        if self.lo >> count == self.hi >> count:
            return self - (self.lo & ~mask)
        word = self.builder.compute(Opcode.AND, self.low, self.builder.constant(mask))
        return Int(self.builder, (word,), 0, mask)

    def less(self, other: Int | int) -> Id:
        """The id of a boolean."""
        a = self
        b = self.like(other)
        m = self.builder
        if len(a.words) == len(b.words) == 1:
            return m.test(Opcode.LESS_SIGNED, a.low, b.low)
        tied = m.test(
            Opcode.BOTH,
            m.test(Opcode.EQUAL, a.high, b.high),
            m.test(Opcode.LESS_UNSIGNED, a.low, b.low),
        )
        return m.test(Opcode.EITHER, m.test(Opcode.LESS_SIGNED, a.high, b.high), tied)

    def is_nonzero(self) -> Id:
        word = self.low if len(self.words) == 1 else self.builder.compute(Opcode.OR, *self.words)
        return self.builder.test(Opcode.NOT_EQUAL, word, self.builder.constant(0))

    def min(self, other: Int | int) -> Int:
        a = self
        b = self.like(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return a if a.hi <= b.lo else b
        lo = min(a.lo, b.lo)
        hi = min(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.builder.compute(Opcode.MIN_SIGNED, a.low, b.low))
        return select(a.less(b), a, b).within(lo, hi)

    def max(self, other: Int | int) -> Int:
        a = self
        b = self.like(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return b if a.hi <= b.lo else a
        lo = max(a.lo, b.lo)
        hi = max(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.builder.compute(Opcode.MAX_SIGNED, a.low, b.low))
        return select(a.less(b), b, a).within(lo, hi)

    def bit_length(self) -> Int:
        x = self.max(0)
        m = self.builder
        lengths = [Int(m, (m.compute(Opcode.HIGHEST_BIT, word),), -1, 31) + 1 for word in x.words]
        if len(lengths) == 2:
            lengths[0] = select(lengths[1].is_nonzero(), lengths[1] + 32, lengths[0])
        return lengths[0].within(x.lo.bit_length(), x.hi.bit_length())


def select(condition: Id, a: Int, b: Int) -> Int:
    lo = min(a.lo, b.lo)
    hi = max(a.hi, b.hi)
    pairs = [(a.low, b.low)] if fits_word(lo, hi) else [(a.low, b.low), (a.high, b.high)]
    return Int(
        a.builder, tuple(a.builder.compute(Opcode.SELECT, condition, *p) for p in pairs), lo, hi
    )


class RunningTotal:
    """A running sum or maximum, whose final value lies between `lo` and `hi`.

    A sum may wrap on its way there, since it ends on the right bits all the same.
    """

    def __init__(self, builder: KernelBuilder, kind: str, lo: int, hi: int) -> None:
        self.builder = builder
        self.kind = kind
        self.lo = lo
        self.hi = hi
        self.wide = not fits_word(lo, hi)
        start = Int.of(builder, lo if kind == "max" else 0)
        self._variables = [builder.variable(w) for w in (start.low, start.high)[: 1 + self.wide]]
        self._current: Int | None = None

    def _read(self) -> Int:
        words = tuple(map(self.builder.load, self._variables))
        return Int(self.builder, words, self.lo, self.hi)

    def take(self, x: Int, factor: Int | None = None) -> None:
        total = self._current or self._read()
        m = self.builder
        if self.kind == "max":
            self._current = total.max(x)
        elif self.wide:
            self._current = Int(m, total.words, -_LONG, _LONG - 1) + (x * factor if factor else x)
        else:
            term = m.emit(Opcode.MULTIPLY, x.low, factor.low) if factor else x.low
            self._current = Int(m, (m.emit(Opcode.ADD, total.low, term),), self.lo, self.hi)

    def commit(self) -> None:
        """Call this at the end of the loop's body."""
        if total := self._current:
            for variable, word in zip(
                self._variables, (total.low, total.high) if self.wide else total.words
            ):
                self.builder.store(variable, word)
        self._current = None

    def result(self) -> Int:
        return self._read().within(self.lo, self.hi)
