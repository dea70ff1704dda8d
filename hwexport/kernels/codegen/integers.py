"""Signed integers of up to 64 bits, lowered to 32-bit words.

Each integer carries its range, and takes a second word only if the range needs one.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from hwexport.ir.ops.reductions import Combine
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.ir import Opcode, Ref

_INT64_LIMIT = 1 << 63
WORD_RANGE = -(1 << 31), (1 << 31) - 1


def fits_word(lo: int, hi: int) -> bool:
    """Whether the range fits a signed 32-bit word."""
    return lo >= -(1 << 31) and hi < 1 << 31


def words_for(lo: int, hi: int) -> int:
    return 1 if fits_word(lo, hi) else 2


@dataclass(slots=True)
class Int:
    """A run-time integer that lies in `lo..hi`. Its operators emit code."""

    builder: KernelBuilder = field(compare=False)
    words: tuple[Ref, ...]
    """The low word, and then the high word if the range needs one. Two's complement."""
    lo: int
    hi: int

    def __hash__(self) -> int:
        return hash(self.words)

    @staticmethod
    def of(builder: KernelBuilder, number: int) -> Int:
        parts = (number,) if fits_word(number, number) else (number, number >> 32)
        return Int(builder, tuple(map(builder.constant, parts)), number, number)

    @property
    def low(self) -> Ref:
        return self.words[0]

    @property
    def high(self) -> Ref:
        if len(self.words) == 2:
            return self.words[1]
        if self.lo >= 0:
            return self.builder.constant(0)
        return self.builder.compute(Opcode.SHIFT_RIGHT_SIGNED, self.low, self.builder.constant(31))

    def coerce(self, other: Int | int) -> Int:
        return other if isinstance(other, Int) else Int.of(self.builder, other)

    def within(self, lo: int, hi: int) -> Int:
        """The same integer with a narrower range, which the caller has proved."""
        lo = max(lo, self.lo)
        hi = min(hi, self.hi)
        if lo >= hi:
            return self.coerce(lo)
        return Int(self.builder, self.words[: words_for(lo, hi)], lo, hi)

    def _result(self, lo: int, hi: int, *words: Ref) -> Int:
        # A range over all channels can pass 64 bits, but the graph proves that no value does.
        return Int(self.builder, words, -_INT64_LIMIT, _INT64_LIMIT - 1).within(lo, hi)

    def _bit(self, condition: Ref) -> Ref:
        return self.builder.compute(
            Opcode.SELECT, condition, self.coerce(1).low, self.coerce(0).low
        )

    def __add__(self, other: Int | int) -> Int:
        a = self
        b = self.coerce(other)
        builder = self.builder
        if b.lo == b.hi == 0:
            return a
        if a.lo == a.hi == 0:
            return b
        lo = a.lo + b.lo
        hi = a.hi + b.hi
        low = builder.compute(Opcode.ADD, a.low, b.low)
        if fits_word(lo, hi):
            return self._result(lo, hi, low)
        carry = self._bit(builder.condition(Opcode.LESS_UNSIGNED, low, a.low))
        high = builder.compute(Opcode.ADD, a.high, b.high)
        return self._result(lo, hi, low, builder.compute(Opcode.ADD, high, carry))

    def __sub__(self, other: Int | int) -> Int:
        return self + self.coerce(other) * -1

    def __mul__(self, other: Int | int) -> Int:
        a = self
        b = self.coerce(other)
        builder = self.builder
        if b.lo == b.hi == 1:
            return a
        corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        lo = min(corners)
        hi = max(corners)
        if fits_word(lo, hi):
            return self._result(lo, hi, builder.compute(Opcode.MULTIPLY, a.low, b.low))
        if len(a.words) == len(b.words) == 1:
            low, high = builder.wide_multiply(Opcode.WIDE_MULTIPLY_SIGNED, a.low, b.low)
            return self._result(lo, hi, low, high)
        low, high = builder.wide_multiply(Opcode.WIDE_MULTIPLY_UNSIGNED, a.low, b.low)
        for x, y in (a.low, b.high), (a.high, b.low):
            high = builder.compute(Opcode.ADD, high, builder.compute(Opcode.MULTIPLY, x, y))
        return self._result(lo, hi, low, high)

    def __rshift__(self, other: Int | int) -> Int:
        """An arithmetic shift, which rounds down. The amount lies in 0..63."""
        a = self
        n = self.coerce(other)
        builder = self.builder
        if n.hi == 0:
            return a
        lo = min(a.lo >> n.lo, a.lo >> n.hi)
        hi = max(a.hi >> n.lo, a.hi >> n.hi)
        if len(a.words) == 1:
            low = builder.compute(Opcode.SHIFT_RIGHT_SIGNED, a.low, n.min(31).low)
            return self._result(lo, hi, low)
        part = n.low_bits(5)
        # The high word moves left by 32 - part, in two shifts, because a shift by 32 is undefined.
        doubled = builder.compute(Opcode.ADD, a.high, a.high)
        spill = builder.compute(Opcode.SHIFT_LEFT, doubled, (self.coerce(31) - part).low)
        low = builder.compute(Opcode.SHIFT_RIGHT_UNSIGNED, a.low, part.low)
        low = builder.compute(Opcode.OR, low, spill)
        high = builder.compute(Opcode.SHIFT_RIGHT_SIGNED, a.high, part.low)
        below_32 = Int(builder, (low, high), -_INT64_LIMIT, _INT64_LIMIT - 1)
        from_32 = Int(builder, (high,), -(1 << 31), (1 << 31) - 1)
        if n.hi < 32:
            result = below_32
        elif n.lo >= 32:
            result = from_32
        else:
            result = select(n.less(32), below_32, from_32)
        return self._result(lo, hi, result.low, result.high)

    def low_bits(self, count: int) -> Int:
        """The integer modulo 2^count, for a count below 32."""
        mask = (1 << count) - 1
        if self.lo >> count == self.hi >> count:
            return self - (self.lo & ~mask)
        word = self.builder.compute(Opcode.AND, self.low, self.builder.constant(mask))
        return Int(self.builder, (word,), 0, mask)

    def less(self, other: Int | int) -> Ref:
        """The condition `self < other`."""
        a = self
        b = self.coerce(other)
        builder = self.builder
        if len(a.words) == len(b.words) == 1:
            return builder.condition(Opcode.LESS_SIGNED, a.low, b.low)
        high_equal = builder.condition(Opcode.EQUAL, a.high, b.high)
        low_less = builder.condition(Opcode.LESS_UNSIGNED, a.low, b.low)
        less_by_low = builder.condition(Opcode.LOGICAL_AND, high_equal, low_less)
        high_less = builder.condition(Opcode.LESS_SIGNED, a.high, b.high)
        return builder.condition(Opcode.LOGICAL_OR, high_less, less_by_low)

    def is_nonzero(self) -> Ref:
        word = self.low if len(self.words) == 1 else self.builder.compute(Opcode.OR, *self.words)
        return self.builder.condition(Opcode.NOT_EQUAL, word, self.builder.constant(0))

    def min(self, other: Int | int) -> Int:
        a = self
        b = self.coerce(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return a if a.hi <= b.lo else b
        lo = min(a.lo, b.lo)
        hi = min(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.builder.compute(Opcode.MIN_SIGNED, a.low, b.low))
        return select(a.less(b), a, b).within(lo, hi)

    def max(self, other: Int | int) -> Int:
        a = self
        b = self.coerce(other)
        if a.hi <= b.lo or b.hi <= a.lo:
            return b if a.hi <= b.lo else a
        lo = max(a.lo, b.lo)
        hi = max(a.hi, b.hi)
        if len(a.words) == len(b.words) == 1:
            return self._result(lo, hi, self.builder.compute(Opcode.MAX_SIGNED, a.low, b.low))
        return select(a.less(b), b, a).within(lo, hi)

    def bit_length(self) -> Int:
        x = self.max(0)
        builder = self.builder
        lengths = [
            Int(builder, (builder.compute(Opcode.HIGHEST_BIT, word),), -1, 31) + 1
            for word in x.words
        ]
        if len(lengths) == 2:
            lengths[0] = select(lengths[1].is_nonzero(), lengths[1] + 32, lengths[0])
        return lengths[0].within(x.lo.bit_length(), x.hi.bit_length())


def select(condition: Ref, a: Int, b: Int) -> Int:
    lo = min(a.lo, b.lo)
    hi = max(a.hi, b.hi)
    pairs = [(a.low, b.low)] if fits_word(lo, hi) else [(a.low, b.low), (a.high, b.high)]
    words = tuple(a.builder.compute(Opcode.SELECT, condition, *pair) for pair in pairs)
    return Int(a.builder, words, lo, hi)


def combined(kind: Combine, a: Int, b: Int, lo: int, hi: int) -> Int:
    """The sum or the maximum of two parts of a total that lies in `lo..hi`.

    A part of a sum may lie outside that range, and wraps at the total's width.
    """
    builder = a.builder
    if kind == "max":
        return a.max(b)
    if fits_word(lo, hi):
        return Int(builder, (builder.compute(Opcode.ADD, a.low, b.low),), lo, hi)
    total = Int(builder, (a.low, a.high), -_INT64_LIMIT, _INT64_LIMIT - 1) + b
    return Int(builder, total.words, lo, hi)


class RunningTotal:
    """An accumulator for a sum or a maximum, whose final value lies in `lo..hi`.

    A partial sum may wrap, because the final sum is still right modulo the accumulator's width.
    """

    def __init__(
        self, builder: KernelBuilder, kind: Combine, lo: int, hi: int, start: Int | None = None
    ) -> None:
        self.builder = builder
        self.kind = kind
        self.lo = lo
        self.hi = hi
        self.wide = not fits_word(lo, hi)
        start = start or Int.of(builder, lo if kind == "max" else 0)
        words = (start.low, start.high)[: words_for(lo, hi)]
        self._variables = [builder.variable(word) for word in words]
        self._current: Int | None = None

    def _read(self) -> Int:
        words = tuple(map(self.builder.load, self._variables))
        return Int(self.builder, words, self.lo, self.hi)

    def accumulate(self, x: Int, factor: Int | None = None) -> None:
        """Add `x`, times `factor` if there is one. A maximum takes no factor."""
        total = self._current or self._read()
        builder = self.builder
        if self.kind == "max":
            self._current = total.max(x)
        elif self.wide:
            product = x * factor if factor else x
            self._current = Int(builder, total.words, -_INT64_LIMIT, _INT64_LIMIT - 1) + product
        else:
            term = builder.emit(Opcode.MULTIPLY, x.low, factor.low) if factor else x.low
            word = builder.emit(Opcode.ADD, total.low, term)
            self._current = Int(builder, (word,), self.lo, self.hi)

    def apply(self, intrinsic: str, *words: Ref) -> None:
        """Replace a total of one word by an `INTRINSIC` of it and the words."""
        total = self._current or self._read()
        word = self.builder.emit(Opcode.INTRINSIC, total.low, *words, attribute=intrinsic)
        self._current = Int(self.builder, (word,), self.lo, self.hi)

    def commit(self) -> None:
        """Store the total to its variables. Call this at the end of the loop's body."""
        if total := self._current:
            words = (total.low, total.high) if self.wide else total.words
            for variable, word in zip(self._variables, words):
                self.builder.store(variable, word)
        self._current = None

    def result(self) -> Int:
        return self._read().within(self.lo, self.hi)
