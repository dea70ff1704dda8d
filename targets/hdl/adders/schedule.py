"""Plans one level of a compressor tree for 6-input LUTs, from the heights of its columns alone.

A LUT of a carry chain adds a wire, its partner, to any function of five more wires. That function
is one digit of a counter, so the LUTs of a tree are the digits of its counters. A counter with five
inputs and three digits is best, at 0.6 LUT a bit. A digit may wait for a partner until a later
level. A beam search from the lowest column up picks the counters and the ends of the chains.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_BIT_COST = 0.6
_LATE = 8.0
"""The price in LUTs of a column that needs a level more than is left."""
_CHAIN_COST = 0.25
"""Starting a chain takes no LUT, but it takes carry cells."""
_IDLE_COST = 0.1
"""The price of a digit that waits, and of a chain that crosses a column without one."""
_BEAM = 10
_TALL = 14
"""Above this height, the estimate tries only full counters."""

Counter = tuple[int, int]
"""How many bits it takes from its own column, and from the next."""
_ODD_COUNTERS: tuple[tuple[Counter, ...], ...] = (
    (),
    ((4, 1),),
    ((3, 2),),
    ((3, 0),),
    ((1, 0),),
    ((2, 2),),
    ((2, 0),),
    ((3, 0), (3, 0)),
    ((1, 0), (1, 0)),
    ((3, 0), (1, 0)),
)


class Height(NamedTuple):
    """What a column holds at the start of a level."""

    wires: int
    digits: int
    later: tuple[int, ...]
    """The wires that arrive at each of the following levels."""


class AdderStep(NamedTuple):
    """What a level does in one column."""

    counters: tuple[Counter, ...]
    chains: int
    """The carry chains that cross the column. Each takes a wire."""
    fused: int
    """How many of them also take a digit."""
    carries: int
    """How many of the new ones take a wire as their carry-in."""


@lru_cache(maxsize=1 << 16)
def remaining_luts(levels: int, wires: int, digits: int, later: tuple[int, ...]) -> float:
    """The LUTs still to pay if all columns were like this one. Digits are paid for already."""
    if not later and wires + digits <= 1:
        return 0
    if not levels:
        return _LATE + remaining_luts(1, wires, digits, later)
    if not wires and not later:
        return remaining_luts(levels, 1, digits - 1, later)
    arriving = later[0] if later else 0
    natural = max(wires - digits + 4, 0) // 8
    if wires > _TALL:
        options = [(fives, 0, 0) for fives in (natural - 1, natural) if fives >= 0]
    else:
        options = [
            (fives, threes, rest)
            for fives in range(max(natural - 1, 0), natural + 2)
            for threes in range(3)
            for rest in range(3)
        ]
    best = float("inf")
    for fives, threes, rest in options:
        left = wires - 5 * fives - 3 * threes - rest
        made = 3 * fives + 2 * threes + rest
        idle = levels == 1 and not (made or later or (digits and left))
        if left >= (not later) and not idle:
            waiting = max(digits + made - left, 0)
            luts = made - 0.5 * (rest == 2)  # two columns of two bits are a three-digit counter
            best = min(best, luts + remaining_luts(levels - 1, left + arriving, waiting, later[1:]))
    return best


def _digits(counter: Counter) -> int:
    return (counter[0] + 2 * counter[1]).bit_length()


@lru_cache(maxsize=1 << 14)
def _moves(wires: int, digits: int, chains: int) -> list[tuple[AdderStep, int, int, int, int, int]]:
    """Each step, with the wires and digits that it leaves here, its digits for the next two
    columns, and the wires that it borrows from the next."""

    def counter_sets() -> Iterator[tuple[Counter, ...]]:
        natural = max(wires - digits + 2, 0) // 6
        for fives in range(max(natural - 1, 0), natural + 1):
            yield from (((5, 0),) * fives + odd for odd in _ODD_COUNTERS)

    moves = []
    for counters in counter_sets():
        free = wires - sum(own for own, _ in counters)
        if free < 0:
            continue
        ready = digits + len(counters)
        ahead = [sum(_digits(counter) > n for counter in counters) for n in (1, 2)]
        borrowed = sum(above for _, above in counters)
        most = min(ready, free)
        if most > chains:  # fewer new chains can leave each a carry-in
            counts = {most, min(most, (free + chains) // 2)}
        else:
            counts = {most, min(chains, free)}
        for count in sorted(counts):
            fused = min(most, count)
            carries = min(max(count - chains, 0), free - count)
            left = free - carries + max(chains - count, 0)
            step = AdderStep(counters, count, fused, carries)
            moves.append((step, left, ready - fused, ahead[0], ahead[1], borrowed))
    return moves


@lru_cache(maxsize=4096)
def plan_level(heights: tuple[Height, ...], levels: int) -> list[AdderStep]:
    """A step for each column, with `levels` more levels to follow this one."""
    # A state is the open chains, the digits for this column and the next, and the wires borrowed.
    beam: list[tuple[tuple[int, int, int, int], tuple[float, tuple[AdderStep, ...]]]]
    beam = [((0, 0, 0, 0), (0, ()))]
    for c, (wires, digits, later) in enumerate(heights):
        above = heights[c + 1].wires if c + 1 < len(heights) else 0
        has_next = c + 1 < len(heights)
        has_second = c + 2 < len(heights)
        arriving = later[0] if later else 0
        found: dict[tuple[int, int, int, int], tuple[float, tuple[AdderStep, ...]]] = {}
        for (chains, now, soon, lent), (cost, steps) in beam:
            for step, left, waiting, first, second, borrowed in _moves(
                wires - lent, digits + now, chains
            ):
                if borrowed > above:
                    continue
                total = (
                    cost
                    + len(step.counters)
                    + first * has_next
                    + second * has_second
                    + _CHAIN_COST * max(step.chains - chains, 0)
                    + _IDLE_COST * (step.chains - step.fused + waiting)
                    + remaining_luts(levels, left + arriving, waiting, later[1:])
                )
                state = step.chains, soon + first, second, borrowed
                if state not in found or total < found[state][0]:
                    found[state] = total, (*steps, step)
        owed = _BIT_COST * has_next
        beam = sorted(found.items(), key=lambda x: x[1][0] + owed * (x[0][0] - x[0][3]))[:_BEAM]
    return list(beam[0][1][1])


def levels_for(heights: tuple[Height, ...], level_cost: float) -> int:
    """The levels that the columns should get, if a level is worth `level_cost` of their LUTs."""

    def luts(levels: int) -> float:
        return sum(remaining_luts(levels, *height) for height in heights)

    levels = max(len(height.later) for height in heights) + 1
    while luts(levels) > luts(levels + 1) * (1 + level_cost) + 1e-9:
        levels += 1
    return levels
