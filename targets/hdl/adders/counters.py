"""The levels of a compressor tree for 6-input LUTs: counters whose digits share the adders' LUTs.

`schedule.py` says how many counters and carry chains each column gets. This module picks their
bits. An adder is self-dual, so a chain whose partners are all inverted needs no inverter.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from hwexport.targets.hdl.adders.circuit import Bit, Circuit, Columns, Digit, Digits
from hwexport.targets.hdl.adders.schedule import AdderStep, Height, levels_for, plan_level

_MAX_PLANS = 4
"""A plan is a heuristic, and can leave a column too tall. After this many, plain adders finish."""
_LEVEL_COST = 0.04
"""The fraction of a tree's LUTs that a level must save."""


@lru_cache(maxsize=4096)
def _truth_tables(weights: tuple[int, ...], constant: int) -> list[tuple[list[int], int]]:
    """For each digit of a weighted sum of bits: the bits that it reads, and its truth table."""

    def total(places: Sequence[int], row: int) -> int:
        return constant + sum(weights[at] for n, at in enumerate(places) if row >> n & 1)

    tables = []
    for digit in range((sum(weights) + constant).bit_length()):
        places = [at for at, weight in enumerate(weights) if weight % (2 << digit)]
        rows = range(1 << len(places))
        tables.append((places, sum((total(places, row) >> digit & 1) << row for row in rows)))
    return tables


def _add_counter(
    columns: Columns, digits: Digits, c: int, weighted: Sequence[tuple[Bit, int]]
) -> None:
    """Add the digits of a weighted sum of bits, from column `c` up.

    Constant ones of `columns` join the sum as long as it needs no further digit for them.
    """
    constant = sum(weight for bit, weight in weighted if bit == 1)
    live = sorted((weight, bit) for bit, weight in weighted if bit > 1)
    weights = tuple(weight for weight, _ in live)
    size = (sum(weights) + constant).bit_length()
    for at, column in enumerate(columns[c : c + size]):
        if 1 in column and sum(weights) + constant + (1 << at) < 1 << size:
            column.remove(1)
            constant += 1 << at
    for own, (places, truth) in zip(digits[c:], _truth_tables(weights, constant)):
        if truth:
            own.append(Digit(tuple(live[at][1] for at in places), truth))


@dataclass
class _CounterChain:
    """A carry chain from column `start` upwards."""

    start: int
    has_carry: bool
    length: int = 0
    inverted: bool = False
    carry: Bit = 0
    partners: list[Bit] = field(default_factory=list)
    digits: list[Digit | Bit] = field(default_factory=list)

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.length)


def _chains(steps: Sequence[AdderStep]) -> list[_CounterChain]:
    """The oldest chains run longest, and are the last to go without a digit."""
    chains = []
    crossing: list[_CounterChain] = []
    for c, step in enumerate(steps):
        new = [_CounterChain(c, n < step.carries) for n in range(step.chains - len(crossing))]
        chains += new
        crossing = crossing[: step.chains] + new
        for chain in crossing:
            chain.length += 1
    return chains


def _choose_polarities(
    chains: Sequence[_CounterChain], steps: Sequence[AdderStep], wires: Columns
) -> None:
    supplies = [[sum(b == 1 or b & 1 == flip for b in bits) for bits in wires] for flip in (0, 1)]
    upright = [0] * len(wires)
    crossing = [0] * len(wires)
    for chain in chains:
        plain, dual = (sum(own[c] <= 0 for c in chain.span) for own in supplies)
        # An inverted chain pays where it has no digit, and where no upright sum is left to meet it.
        dual += sum((crossing[c] >= steps[c].fused) + (not upright[c]) for c in chain.span)
        chain.inverted = dual < plain
        for c in chain.span:
            supplies[chain.inverted][c] -= 1
            crossing[c] += 1
            upright[c] += not chain.inverted


def _take_partner(circuit: Circuit, bits: list[Bit], inverted: bool, before: Bit) -> Bit:
    """The next bit of the same word is best, since it keeps the word in one slice."""

    def price(bit: Bit) -> tuple[int, bool]:
        if bit == 1:
            return 1, True
        luts = 0 if bit & 1 == inverted else 3 - circuit.has_inverter(bit)
        return luts, bit != before + 2

    bits.remove(best := min(bits, key=price))
    return best


def _take_inputs(bits: list[Bit], count: int) -> list[Bit]:
    """Inverted bits go first. A constant goes last, since a counter may take it for nothing."""
    bits.sort(key=lambda bit: (bit == 1, not bit & 1))
    taken = bits[:count]
    del bits[:count]
    return taken


def _build(circuit: Circuit, chain: _CounterChain, columns: Columns) -> None:
    flip = int(chain.inverted)
    top = [0] if chain.start + chain.length < len(columns) else []  # for the carry out
    a = [bit ^ flip for bit in chain.partners]
    b = [bit ^ flip for bit in circuit.virtual(chain.digits)]
    for c, bit in enumerate(circuit.add(a + top, b + top, chain.carry ^ flip), chain.start):
        columns[c].append(bit ^ flip)


def _heights(circuit: Circuit, columns: Columns, digits: Digits, level: int) -> tuple[Height, ...]:
    def height(bits: Sequence[Bit], own: Sequence[Digit]) -> Height:
        waits = Counter(max(circuit.levels[bit >> 1] - level, 0) for bit in bits)
        later = tuple(waits[n + 1] for n in range(max(waits, default=0)))
        return Height(waits[0], len(own), later)

    return tuple(map(height, columns, digits))


def _level(circuit: Circuit, columns: Columns, digits: Digits, level: int, left: int) -> None:
    heights = _heights(circuit, columns, digits, level)
    # A full counter has room for a constant, so it takes no place in the plan of an early level.
    riders = [1 in bits and left > 1 for bits in columns]
    heights = tuple(h._replace(wires=h.wires - rides) for h, rides in zip(heights, riders))
    steps = plan_level(heights, left)
    wires = [[bit for bit in bits if circuit.levels[bit >> 1] <= level] for bits in columns]
    for bits, own, rides in zip(columns, wires, riders):
        bits[:] = [bit for bit in bits if circuit.levels[bit >> 1] > level] + [1] * rides
        if rides:
            own.remove(1)
    chains = _chains(steps)
    _choose_polarities(chains, steps, wires)
    for chain in chains:
        for c in chain.span:
            before = chain.partners[-1] if chain.partners else 0
            chain.partners.append(_take_partner(circuit, wires[c], chain.inverted, before))
    for chain in chains:
        if chain.has_carry:
            chain.carry = min(wires[chain.start], key=lambda bit: bit & 1 != chain.inverted)
            wires[chain.start].remove(chain.carry)
    for c, step in enumerate(steps):
        for here, above in step.counters:
            weighted = [(bit, 1) for bit in _take_inputs(wires[c], here)]
            weighted += [(bit, 2) for bit in _take_inputs(wires[c + 1], above)] if above else []
            _add_counter(columns, digits, c, weighted)
        columns[c] += wires[c]
    for chain in chains:
        chain.digits = [digits[c].pop(0) if digits[c] else 0 for c in chain.span]
        if not chain.carry and any(chain.digits) and 1 in columns[chain.start]:
            columns[chain.start].remove(1)
            chain.carry = 1
        if any(chain.digits) or chain.carry:
            _build(circuit, chain, columns)
        else:
            for c, bit in zip(chain.span, chain.partners):
                columns[c].append(bit)


def fits_one_adder(columns: Columns, digits: Digits) -> bool:
    """Whether one adder with a carry-in can sum the columns."""
    heights = [len(x) + len(y) for x, y in zip(columns, digits)]
    tall = [height for height in heights if height > 1]
    return not tall or (tall[0] <= 3 and max(tall[1:], default=0) <= 2)


def compress(circuit: Circuit, columns: Columns, digits: Digits) -> None:
    """Reduce the columns in place. Digits are left only if one adder can sum the columns."""
    arrivals = (circuit.levels[bit >> 1] for bits in columns for bit in bits if bit > 1)
    level = min(arrivals, default=0)
    end = level
    plans = 0
    while not fits_one_adder(columns, digits):
        for bits, own in zip(columns, digits):
            if own and not bits:  # no partner will come
                bits.append(circuit.wire(own.pop()))
        if end - level < 2:
            if (plans := plans + 1) > _MAX_PLANS:
                for bits, own in zip(columns, digits):
                    bits += filter(None, map(circuit.wire, own))
                    own.clear()
                return
            end = level + max(levels_for(_heights(circuit, columns, digits, level), _LEVEL_COST), 2)
        _level(circuit, columns, digits, level, end - level - 1)
        level += 1
