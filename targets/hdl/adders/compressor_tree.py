"""A compressor tree: sums columns of bits, in which each bit of column c is worth 2^c.

Bits of one column are interchangeable, so an adder may mix bits of different words. Each LUT of a
carry chain removes one bit. With 6-input LUTs it removes more, by the counters of `counters.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.adders.circuit import Bit, Bits, Circuit, Columns, Digit, Digits
from hwexport.targets.hdl.adders.counters import compress, fits_one_adder
from hwexport.targets.hdl.adders.leaves import merge_leaves


def add_up(circuit: Circuit, columns: Columns) -> Bits:
    """The sum, modulo 2 to the number of columns."""
    digits: Digits = [[] for _ in columns]
    columns = list(map(list, columns))
    merge_leaves(circuit, columns, digits)
    if circuit.fabric.family.fuses_counters:
        compress(circuit, columns, digits)
    level = min(
        (circuit.levels[bit >> 1] for bits in columns for bit in bits if bit > 1), default=0
    )
    while not fits_one_adder(columns, digits):
        columns = _Level(circuit, columns, level).reduced()
        level += 1
    return _last_adder(circuit, columns, digits)


def _last_adder(circuit: Circuit, columns: Columns, digits: Digits) -> Bits:
    """An inverted bit or a digit is cheaper as the second operand."""
    ranked: list[list[Bit | Digit]] = [
        [*sorted(bits, key=lambda bit: (bit > 1 and bit & 1, -bit)), *own]
        for bits, own in zip(columns, digits)
    ]
    start = next((c for c, bits in enumerate(ranked) if len(bits) > 1), len(ranked))
    low = tuple(circuit.wire(bits[0]) if bits else 0 for bits in ranked[:start])
    if start == len(ranked):
        return low
    carry = circuit.wire(ranked[start].pop(0)) if len(ranked[start]) == 3 else 0
    a, b = zip(*map(_as_operands, ranked[start:]))
    return low + circuit.add(list(map(circuit.wire, a)), circuit.virtual(b), carry)


def _as_operands(bits: Sequence[Bit | Digit]) -> tuple[Bit | Digit, Bit | Digit]:
    if len(bits) == 1 and (isinstance(bits[0], Digit) or bits[0] & 1):
        return 0, bits[0]
    first, second = (*bits, 0, 0)[:2]
    return first, second


def _take(pool: list[Bit], preferences: Sequence[tuple[Bit, int]]) -> list[Bit]:
    """Remove and return one bit of `pool` for each preference.

    A preference is the bit taken in the column before, and whether an inverted bit is wanted. The
    next bit of the same word is best, since it keeps the word in one slice.
    """
    free = dict.fromkeys(pool)
    taken = []
    for before, _ in preferences:
        taken.append(before + 2 if before > 1 and before + 2 in free else -1)
        free.pop(taken[-1], None)
    for index, (_, inverted) in enumerate(preferences):
        if taken[index] < 0:
            taken[index] = next((bit for bit in free if bit & 1 == inverted), next(iter(free), -1))
            free.pop(taken[index], None)
        if taken[index] < 0:  # the same bit can be in a column more than once
            left = list(pool)
            for bit in filter(left.__contains__, taken):
                left.remove(bit)
            taken[index] = left[0]
    for bit in taken:
        pool.remove(bit)
    return taken


@dataclass
class _Chain:
    """A carry chain under construction, from column `start` upwards."""

    start: int
    carry: Bit = 0
    a: list[Bit] = field(default_factory=list)
    b: list[Bit] = field(default_factory=list)


class _Level:
    """One level of a tree of plain adders. It reduces the bits that have arrived by `level`."""

    def __init__(self, circuit: Circuit, columns: Columns, level: int) -> None:
        self.circuit = circuit
        self.width = len(columns)
        self.ready = [[b for b in bits if circuit.levels[b >> 1] <= level] for bits in columns]
        self.later = [[b for b in bits if circuit.levels[b >> 1] > level] for bits in columns]

    def _height(self, c: int) -> int:
        """The height of column `c` after this level, if no carry chain ends in it."""
        return len(self.later[c]) + ceil_div(len(self.ready[c]), 2)

    def reduced(self) -> Columns:
        target = max(2, *map(self._height, range(self.width)))
        chains = list[_Chain]()
        for c, ready in enumerate(self.ready):
            room = target - self._height(c)
            pairs, spare = divmod(len(ready), 2)
            singles = min(max(len(chains) - pairs - room, 0), spare)
            count = pairs + singles
            for chain in chains[count:]:
                self._close(chain)
            new = [_Chain(c) for _ in range(count - len(chains))]
            chains = chains[:count] + new
            preferences = [(x.a[-1] if x.a and not x.a[-1] & 1 else 0, 0) for x in chains]
            preferences += [(x.b[-1], x.b[-1] & 1) if x.b else (0, 1) for x in chains[:pairs]]
            bits = _take(ready, preferences + [(0, 0)] * min(len(new), spare - singles))
            seconds = bits[count : count + pairs] + [0] * singles
            for chain, first, second in zip(chains, bits, seconds):
                chain.a.append(first)
                chain.b.append(second)
            for chain, carry in zip(new, bits[count + pairs :]):
                chain.carry = carry
        for chain in chains:
            self._close(chain)
        return [x + y for x, y in zip(self.ready, self.later)]

    def _close(self, chain: _Chain) -> None:
        top = [0] if chain.start + len(chain.a) < self.width else []  # for the carry out
        total = self.circuit.add(chain.a + top, chain.b + top, chain.carry)
        for c, bit in enumerate(total, chain.start):
            self.later[c].append(bit)
