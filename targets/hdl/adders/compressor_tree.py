"""A compressor tree: sums columns of bits, in which each bit of column c is worth 2^c.

Bits of one column are interchangeable, so an adder may mix bits of different words. Each LUT of a
carry chain removes one bit. With 6-input LUTs, 3:2 and 5:3 counters go first. Their outputs are
called virtual, because they cost no LUT as an adder's second operand.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.adders.circuit import Bit, Bits, Circuit

Columns = list[list[Bit]]


def add_up(circuit: Circuit, columns: Columns) -> Bits:
    """The sum, modulo 2 to the number of columns."""
    level = min(
        (circuit.levels[bit >> 1] for bits in columns for bit in bits if bit > 1), default=0
    )
    while not _fits_one_adder(columns):
        columns = _Level(circuit, columns, level).reduced()
        level += 1
    start = next((c for c, bits in enumerate(columns) if len(bits) > 1), len(columns))
    low = tuple(bits[0] if bits else 0 for bits in columns[:start])
    if start == len(columns):
        return low
    ranked = [
        sorted(bits, key=lambda bit: (circuit.is_virtual(bit), bit & 1, -bit))
        for bits in columns[start:]
    ]
    carry = ranked[0].pop(0) if len(ranked[0]) == 3 else 0
    pairs = (_as_operands(circuit, bits) for bits in ranked)
    a, b = zip(*pairs)
    return low + circuit.add(a, b, carry)


def _as_operands(circuit: Circuit, bits: Sequence[Bit]) -> tuple[Bit, Bit]:
    """A column's bits as two operands. An inverted or virtual bit is cheaper as the second."""
    if len(bits) == 1 and (bits[0] & 1 or circuit.is_virtual(bits[0])):
        return 0, bits[0]
    first, second = (*bits, 0, 0)[:2]
    return first, second


def _fits_one_adder(columns: Columns) -> bool:
    """Whether one adder with a carry-in can sum the columns."""
    heights = [len(bits) for bits in columns if len(bits) > 1]
    return not heights or (heights[0] <= 3 and max(heights[1:], default=0) <= 2)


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
    """One level of the tree, an adder deep. It reduces the bits that have arrived by `level`."""

    def __init__(self, circuit: Circuit, columns: Columns, level: int) -> None:
        self.circuit = circuit
        self.width = len(columns)
        self.real: Columns = [[] for _ in columns]
        self.virtual: Columns = [[] for _ in columns]
        self.later: Columns = [[] for _ in columns]
        for bits, real, virtual, later in zip(columns, self.real, self.virtual, self.later):
            for bit in bits:
                if circuit.levels[bit >> 1] > level:
                    later.append(bit)
                elif circuit.is_virtual(bit):
                    virtual.append(bit)
                else:
                    real.append(bit)
            while not later and len(virtual) > len(real) + 1:  # none is left to pair them with
                real.append(virtual.pop())

    def reduced(self) -> Columns:
        if self.circuit.fabric.family.fuses_counters:
            self._count()
        self._add()
        return [x + y + z for x, y, z in zip(self.real, self.virtual, self.later)]

    def _count(self) -> None:
        tallest = max(map(self._size, range(self.width)))
        coming = [len(bits) for bits in self.virtual] + [0, 0]
        lanes: dict[tuple[int, int], list[tuple[int, list[Bit]]]] = defaultdict(list)
        for c, real in enumerate(self.real):
            # A 5:3 counter and its adders consume eight bits, and a 3:2 counter and its adders
            # five.
            fives, rest = divmod(max(len(real) - len(self.virtual[c]), 0), 8)
            n = len(real) - 5 * fives
            v = coming[c] + fives
            if tallest > 5 and len(real) >= 5:
                threes = rest // 5
            else:  # in the last levels, minimising the column's height saves a level
                threes = min(range(n // 3 + 1), key=lambda k: max(n - 3 * k, k + v))
            keys = [(5, i) for i in range(fives)] + [(3, i) for i in range(threes)]
            previous = (lanes[key][-1][1] if lanes[key] else [0] * key[0] for key in keys)
            bits = iter(_take(real, [(bit, 1) for before in previous for bit in before]))
            for key in keys:
                lanes[key].append((c, [next(bits) for _ in range(key[0])]))
            coming[c + 1] += fives + threes
            coming[c + 2] += fives
        for lane in lanes.values():
            places, groups = zip(*lane)
            for digit, row in enumerate(self.circuit.count(list(zip(*groups)))):
                for c, bit in zip(places, row):
                    if c + digit < self.width:
                        self.virtual[c + digit].append(bit)

    def _size(self, c: int) -> int:
        return len(self.real[c]) + len(self.virtual[c]) + len(self.later[c])

    def _height(self, c: int) -> int:
        """The height of column `c` after this level, if no carry chain ends in it."""
        n = len(self.real[c])
        v = len(self.virtual[c])
        return len(self.later[c]) + (
            max(n, v) if self.circuit.fabric.family.fuses_counters else ceil_div(n, 2)
        )

    def _add(self) -> None:
        target = max(2, *map(self._height, range(self.width)))
        chains = list[_Chain]()
        for c, (real, virtual) in enumerate(zip(self.real, self.virtual)):
            room = target - self._height(c)
            fused = min(len(real), len(virtual))
            if target > 2 and room > 0 and 2 * fused - len(chains) > len(real):
                # Leave each new chain a bit for its carry-in, which offsets its carry-out.
                less = min(fused - max((len(real) + len(chains)) // 2, 0), room)
                fused -= less
                room -= less
            pairs = (len(real) - fused) // 2
            if self.circuit.fabric.family.fuses_counters:
                # Two real bits are worth a LUT only where they keep a carry chain going.
                pairs = min(pairs, max(len(chains) - fused, 0))
                room += pairs
            spare = len(real) - fused - 2 * pairs
            singles = min(max(len(chains) - fused - pairs - room, 0), spare)
            count = fused + pairs + singles
            for chain in chains[count:]:
                self._close(chain)
            new = [_Chain(c) for _ in range(count - len(chains))]
            chains = chains[:count] + new
            preferences = [(x.a[-1] if x.a and not x.a[-1] & 1 else 0, 0) for x in chains]
            preferences += [
                (x.b[-1], x.b[-1] & 1) if x.b else (0, 1) for x in chains[fused:][:pairs]
            ]
            bits = _take(real, preferences + [(0, 0)] * min(len(new), spare - singles))
            seconds = _take(virtual, [(x.b[-1] if x.b else 0, 0) for x in chains[:fused]])
            seconds += bits[count : count + pairs] + [0] * singles
            for chain, first, second in zip(chains, bits, seconds):
                chain.a.append(first)
                chain.b.append(second)
            for chain, carry in zip(new, bits[count + pairs :]):
                chain.carry = carry
        for chain in chains:
            self._close(chain)

    def _close(self, chain: _Chain) -> None:
        top = [0] if chain.start + len(chain.a) < self.width else []  # for the carry out
        total = self.circuit.add(chain.a + top, chain.b + top, chain.carry)
        for c, bit in enumerate(total, chain.start):
            self.later[c].append(bit)
