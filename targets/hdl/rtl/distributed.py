"""Sums of products in 6-input LUTs, by distributed arithmetic on pairs of operands.

One bit of each of two weights picks a row: 0, x, y or x + y. The LUT that picks a bit of the row
also adds it to a running sum, so two products take one LUT for each pair of bits, with no other
adder. All output lanes share x + y.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.factors import even_runs
from hwexport.targets.hdl.devices.families import Family
from hwexport.targets.hdl.rtl.arithmetic import add
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit, span
from hwexport.targets.hdl.rtl.products import Range, Terms

_MIN_BITS = 3
_MAX_ROWS = 12
"""Longer running sums save few adders, and their carries pass through ever more LUT sites."""
_MAX_LEVELS = 3


def suits_pairs(x: Range, operands: int, family: Family) -> bool:
    return family.fuses_counters and operands > 1 and width(*x) >= _MIN_BITS


class _Pair(NamedTuple):
    first: int
    """The index of `x` among the operands."""
    x: Num
    y: Num
    both: Num
    level: int


@dataclass(frozen=True)
class Pairs:
    """Operands in pairs. Each run of pairs feeds one running sum for each bit of the weights."""

    runs: list[list[_Pair]]

    @staticmethod
    def of(dp: Datapath, xs: Sequence[Num]) -> "Pairs":
        fabric = dp.fabric
        delay = fabric.adder_delay(max(x.bits for x in xs) + 1 + _MAX_ROWS.bit_length())
        per_level = max(int(fabric.logic_ns / delay), 1)
        xs = [*xs, dp.constant(0)]

        def pairs(run: range) -> list[_Pair]:
            # In a dry run one Num may stand for many, and each needs its own registers.
            found = [(replace(xs[2 * n]), replace(xs[2 * n + 1])) for n in run]
            sums = [add(dp, x, y) for x, y in found]
            start = max(dp.level_for(sums, float("inf")), 2)
            levels = (start + place // per_level for place in range(len(run)))
            return [
                _Pair(2 * n, dp.at(x, level), dp.at(y, level), dp.at(both, level), level)
                for n, (x, y), both, level in zip(run, found, sums, levels)
            ]

        longest = min(per_level * _MAX_LEVELS, _MAX_ROWS)
        return Pairs([pairs(run) for run in even_runs(len(xs) // 2, longest)])

    def times(self, dp: Datapath, weights: Sequence[Num]) -> Terms:
        """The sum of the operands' products with `weights`, which all have one range."""
        bits = weights[0].bits
        is_signed = weights[0].lo < 0
        weights = [*weights, Num(0, 0, hdl.C(0, bits))]

        def sums(run: list[_Pair]) -> list[Num]:
            own = [
                [dp.at(replace(weights[pair.first + n]), pair.level) for n in (0, 1)]
                for pair in run
            ]
            return dp.each(range(bits), lambda place: _running_sum(dp, run, own, place))

        terms = Terms()
        for found in dp.each_alike(self.runs, sums, lambda run: (len(run), run[-1].y.is_constant)):
            for place, total in enumerate(found):
                side = terms.minus if is_signed and place == bits - 1 else terms.plus
                side.append(replace(total, zeros=place))
        return terms


def _running_sum(
    dp: Datapath, run: Sequence[_Pair], weights: Sequence[Sequence[Num]], place: int
) -> Num:
    """The sum of the rows that bit `place` of the weights picks."""
    total = dp.constant(0)
    for pair, own in zip(run, weights):
        total = _add_row(dp, total, pair, own, place)
    return total


def _add_row(dp: Datapath, total: Num, pair: _Pair, weights: Sequence[Num], place: int) -> Num:
    rows = pair.x, pair.y, pair.both
    least = min(0, *(row.lo for row in rows))
    most = max(0, *(row.hi for row in rows))
    lo = total.lo + least
    hi = total.hi + most
    bits = width(lo, hi)

    def make(before: Wire, a: Wire, b: Wire, *wires: Wire) -> Wire:
        x, y, both = (fit(wire, span(least, most)) for wire in wires)
        row = hdl.Mux(a[place], hdl.Mux(b[place], both, x), hdl.Mux(b[place], y, 0))
        if total.is_constant:
            return row
        # Only the second operand's logic can share the adder's LUTs. Yosys may swap the operands
        # of a sum, so this is a difference. Its spare low bit keeps the adders apart.
        inverse = fit(~fit(fit(row, span(least, most)), hdl.signed(bits)), hdl.unsigned(bits))
        return (hdl.Cat(hdl.C(0, 1), fit(before, hdl.signed(bits))) - hdl.Cat(1, inverse))[1:]

    delay = dp.fabric.delays.lut if total.is_constant else dp.fabric.adder_delay(bits)
    luts = bits if least < 0 else width(least, most)
    return dp.apply(make, [total, *weights, *rows], lo, hi, delay, f"bit{place}_rows", lut=luts)
