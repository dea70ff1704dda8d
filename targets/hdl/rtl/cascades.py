"""Sums of products in cascaded DSPs: each DSP's own adder adds the sum of the one before it.

Packed products are summed side by side. The spare bits between them limit a cascade's length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.factors import even_runs
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit
from hwexport.targets.hdl.rtl.products import SharedDsp, product_range

_SUM_BITS = 48
_INPUT_REGISTERS = 2
_MAX_LEVELS = 4
"""Each level of a cascade needs its operands a cycle later. Beyond this many, the registers that
delay them cost more than the adders that are saved."""


@dataclass(frozen=True)
class Cascades:
    """How `count` output lanes that share DSPs each add up `operands` products."""

    dsp: SharedDsp
    count: int
    operands: int
    fabric: Fabric

    @cached_property
    def _per_level(self) -> int:
        """The DSPs that a sum can pass in one cycle."""
        return max(int(self.fabric.logic_ns / self.fabric.delays.cascade), 1)

    def _fits(self, length: int) -> bool:
        wide, narrow = self.fabric.family.dsp
        weights = replace(self.dsp, terms=length).packed(self.count)
        lo, hi = product_range(self.dsp.x, weights)
        sizes = (weights, wide), (self.dsp.x, narrow), ((lo * length, hi * length), _SUM_BITS - 1)
        return all(width(min(lo, -1), hi) <= bits for (lo, hi), bits in sizes)

    @cached_property
    def runs(self) -> list[range]:
        """The operands of each cascade. It is empty where cascades would save nothing."""
        family = self.fabric.family
        if not family.dsp_cell:
            return []
        most = min(self.operands, self._per_level * _MAX_LEVELS)
        longest = next((n for n in range(most, 0, -1) if self._fits(n)), 0)
        return even_runs(self.operands, longest) if longest > family.dsp_adds else []

    def _waits(self, place: int) -> tuple[int, int]:
        """The cycles that a DSP's operands wait before it, and in its own input registers."""
        waits = 1 + place // self._per_level
        return max(waits - _INPUT_REGISTERS, 0), min(waits, _INPUT_REGISTERS)

    def staggered(self, dp: Datapath, xs: Sequence[Num], level: int) -> list[Num]:
        """The operands, each delayed from `level` until its DSP takes it."""
        places = (place for run in self.runs for place in range(len(run)))
        return [dp.at(replace(x), level + self._waits(n)[0]) for x, n in zip(xs, places)]

    def sums(
        self, dp: Datapath, xs: Sequence[Num], weights: Sequence[Sequence[Num]], level: int
    ) -> list[list[Num]]:
        """For each cascade, the sum of each lane, with the offsets of `SharedDsp.multiply`.

        `xs` come from `staggered`, and `weights` is indexed by operand, then lane.
        """

        def cascade(run: range) -> list[Num]:
            return self._cascade(dp, [(xs[n], weights[n]) for n in run], level)

        return dp.each_alike(self.runs, cascade, len)

    def _cascade(
        self, dp: Datapath, operands: Sequence[tuple[Num, Sequence[Num]]], level: int
    ) -> list[Num]:
        length = len(operands)
        dsp = replace(self.dsp, terms=length)
        offset = dsp.offset(self.count)
        lo, hi = (n * length + offset for n in product_range(dsp.x, dsp.packed(self.count)))
        shape = hdl.signed(width(min(lo, -1), hi))
        onward = hdl.C(offset, _SUM_BITS)
        total = None
        for place, (x, fields) in enumerate(operands):
            before, inside = self._waits(place)
            start = level + before
            fields = [dp.at(replace(field), start) for field in fields]
            if not dp.logic:
                continue
            a = fit(dsp.joined(*(field.wire for field in fields)), _signed(*dsp.packed(self.count)))
            b = fit(x.wire, _signed(*dsp.x))
            total = hdl.Signal(shape, name=dp.logic.numbered(f"{dp.prefix}cascade"))
            given, onward = onward, hdl.Signal(_SUM_BITS, name=f"{total.name}_onward")
            dp.logic.instance(
                "dsp",
                f"{total.name}_dsp",
                p_A_WIDTH=len(a),
                p_B_WIDTH=len(b),
                p_WIDTH=shape.width,
                p_INPUT_REGISTERS=inside,
                p_SUM_REGISTERS=int(place == length - 1 or (place + 1) % self._per_level == 0),
                p_FIRST=int(place == 0),
                i_enable_early=dp.moves[start],
                i_enable_operands=dp.moves[start + inside - 1],
                i_enable_product=dp.moves[start + inside],
                i_enable_sum=dp.moves[start + inside + 1],
                i_a=a,
                i_b=b,
                i_given=given,
                o_sum=total,
                o_onward=onward,
            )
        dp.resources.add(dsp=length)
        dp.slowest = max(dp.slowest, min(length, self._per_level) * self.fabric.delays.cascade)
        name = dp.logic.numbered(f"{dp.prefix}products") if dp.logic else ""
        word = dp.number(lo, hi, total, name, level + sum(self._waits(length - 1)) + 2)
        return dsp.split(dp, word, self.count)


def _signed(lo: int, hi: int) -> Wire:
    return hdl.signed(width(min(lo, -1), hi))
