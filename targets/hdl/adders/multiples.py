"""Counters for bits that a sum holds more than once, as it does for a weight of several digits.

A counter's five inputs can have any weights. A bit of weight 3 then takes one input and not two,
and five such bits need four digits, where plain counters would need six.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hwexport.targets.hdl.adders.circuit import Bit, Circuit, Columns
from hwexport.targets.hdl.adders.schedule import BIT_COST

_INPUTS = 5
_MAX_DIGITS = 6
_MIN_SAVING = 0.3

Weighted = list[tuple[Bit, int]]


class _Part(NamedTuple):
    """A part of a net's weight, in units of the counter's lowest column."""

    net: int
    weight: int
    digits: int
    """The signed digits that the net's weight loses with it."""


def _digit_count(value: int) -> int:
    return (3 * abs(value) ^ abs(value)).bit_count()


@lru_cache(maxsize=4096)
def _low_parts(weight: int) -> list[tuple[int, int]]:
    """The smallest low part of `weight` that holds one of its signed digits, two, and so on."""
    sizes = (1 << bits for bits in range(1, _MAX_DIGITS + 1))
    parts = {part for size in sizes for part in (weight % size, weight % size - size)}
    found: dict[int, int] = {}
    for part in sorted(parts, key=lambda part: (abs(part), -part * weight)):
        if (digits := _digit_count(weight) - _digit_count(weight - part)) > 0:
            found.setdefault(digits, part)
    return [(part, digits) for digits, part in found.items()]


def _best_counter(weights: dict[int, int]) -> list[_Part]:
    """Greedily fill a counter of each size, and keep the one that saves the most, if any does."""
    parts = [
        _Part(net, *part)
        for net, weight in weights.items()
        if weight & 3
        for part in _low_parts(weight)
    ]
    several = sorted((x for x in parts if x.digits > 1), key=lambda x: abs(x.weight) / (x.digits - 1))
    if not any(x.weight & 1 for x in several):
        return []
    useful = {x.net for x in several}
    singles = sorted(
        (x for x in parts if x.digits == 1), key=lambda x: (abs(x.weight), x.net in useful)
    )
    best = _MIN_SAVING, list[_Part]()
    for size in range(3, _MAX_DIGITS + 1):
        room = (1 << size) - 1
        taken: dict[int, _Part] = {}
        for part in several + singles:
            others = _INPUTS - len(taken) - 1
            if others >= 0 and part.net not in taken and abs(part.weight) + others <= room:
                taken[part.net] = part
                room -= abs(part.weight)
        saving = BIT_COST * sum(x.digits for x in taken.values()) - size
        if saving > best[0]:
            best = saving, list(taken.values())
    return best[1]


def weighted_counters(
    circuit: Circuit, columns: Columns, level: int
) -> Iterator[tuple[int, Weighted]]:
    """Take bits that have arrived by `level` from `columns`, and yield each counter's lowest column
    and its inputs."""
    arrived = [[b for b in bits if b > 1 and circuit.levels[b >> 1] <= level] for bits in columns]
    weights: dict[int, int] = defaultdict(int)
    constant = 0
    for c, bits in enumerate(arrived):
        for bit in bits:
            weights[bit >> 1] += (-1 if bit & 1 else 1) << c
            constant += (bit & 1) << c
    if len(weights) == sum(map(len, arrived)):
        return
    counters = []
    for c, bits in enumerate(columns):
        constant += bits.count(1) << c
        bits[:] = [bit for bit in bits if circuit.levels[bit >> 1] > level]
        while parts := _best_counter(weights):
            counters.append((c, [(2 * x.net + (x.weight < 0), abs(x.weight)) for x in parts]))
            for net, weight, _ in parts:
                weights[net] -= weight
                constant += min(weight, 0) << c
        for net, weight in weights.items():
            if weight & 1:
                digit = _low_parts(weight)[0][0]
                bits.append(2 * net + (digit < 0))
                weights[net] -= digit
                constant += min(digit, 0) << c
        weights = {net: weight >> 1 for net, weight in weights.items() if weight}
    for c, bits in enumerate(columns):
        bits += [1] * (constant >> c & 1)
    yield from counters
