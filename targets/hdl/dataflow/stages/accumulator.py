"""The end of a sum or a maximum: running totals, and a register from which they leave in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.dataflow.stage import StreamType, count_loops
from hwexport.targets.hdl.rtl.arithmetic import plain
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Logic, Wire, add_with_carry, fit, shape_of, span


def combined(combine: Combine, total: Wire, value: Wire) -> Wire:
    """In the shape of `total`. A sum may wrap on the way, since its result is known to fit."""
    value = fit(value, total.shape())
    if combine == "max":
        return hdl.Mux(total < value, value, total)
    return fit(add_with_carry(value, total, hdl.C(0, 1)), total.shape())


@dataclass(frozen=True)
class Accumulator:
    """Combines `length` steps into `count` channels of `output`, which leave over a few beats."""

    combine: Combine
    length: int
    count: int
    output: StreamType

    @property
    def _rounds(self) -> int:
        """How often it is filled for a row."""
        return ceil_div(self.output.channels, self.count)

    @property
    def _beats(self) -> int:
        return self.count // self.output.lanes

    def emits(self) -> Array:
        row, plane = np.divmod(np.arange(self.output.beats), self.output.planes)
        return np.asarray((row * self._rounds + plane // self._beats + 1) * self.length - 1)

    def describe(
        self, dp: Datapath, valid: Wire, terms: Sequence[Num], starts: Sequence[int] = ()
    ) -> int:
        """Each sum begins from its `starts`. Gives the stage's latency."""
        lo = self.output.bounds.min
        hi = self.output.bounds.max
        if self.combine == "max":  # a candidate can lie below the range of the maximum
            lo = min(x.lo << x.zeros for x in terms)
            hi = max(x.hi << x.zeros for x in terms)
        bits = width(lo, hi)
        adds = self.length > 1 or any(starts)
        luts = (self._beats > 1) + (self.combine == "max")
        delay = adds * dp.fabric.adder_delay(bits) + luts * dp.fabric.delays.lut
        level = dp.level_for(terms, delay)
        terms = dp.each(terms, lambda x: plain(dp, dp.at(x, level)))
        dp.slowest = max(dp.slowest, delay)

        running = bits * self.count * (self.length > 1)
        kept = self.output.bounds.bits * self.count
        dp.bill.add(ff=running + kept, mux=kept - self.output.width, gate=4)
        if self.combine == "max":
            dp.bill.add(compare=running, mux=running)
        else:
            dp.bill.add(adder=running)
        count_loops(
            dp, self.length, self._beats, self._rounds if self.output.planes % self._beats else 1
        )
        if dp.logic:
            firsts = [lo] * self.count if self.combine == "max" else starts or [0] * self.count
            self._build(
                dp.logic, dp, (valid, level), terms, [hdl.C(n, span(lo, hi)) for n in firsts]
            )
        return level + 1

    def _build(
        self,
        logic: Logic,
        dp: Datapath,
        source: tuple[Wire, int],
        terms: Sequence[Num],
        firsts: Sequence[Wire],
    ) -> None:
        m = logic.m
        o = logic.o
        lanes = self.output.lanes
        ready = hdl.Signal(name="ready")
        more = hdl.Signal(name="more")
        valid = dp.connect(*source, ready)
        taken = logic.wire(valid & ready, name="taken")
        moves = logic.wire(~o.valid | o.ready)
        turn, step = logic.loops(taken, self._rounds, self.length)
        m.d.comb += ready.eq(~step.last | (moves & ~more))
        logic.load(o.valid, more | (valid & step.last), moves)

        results = []
        restart = logic.wire(hdl.ResetSignal() | turn.step, name="restart")
        for term, first in zip(terms, firsts):
            total = first
            if self.length > 1:
                total = hdl.Signal(first.shape(), init=first.value, name="total", reset_less=True)
            alone = self.length == 1 and (self.combine == "max" or not first.value)
            results.append(
                logic.wire(
                    term.wire if alone else combined(self.combine, total, term.wire), first.shape()
                )
            )
            if self.length > 1:
                m.d.sync += total.eq(hdl.Mux(restart, first, hdl.Mux(taken, results[-1], total)))

        shape = shape_of(self.output.bounds)
        bank = [hdl.Signal(shape, name="result", reset_less=True) for _ in results]
        for at, (register, result) in enumerate(zip(bank, results)):
            behind = bank[at + lanes : at + lanes + 1]
            logic.load(
                register, hdl.Mux(more, *behind, fit(result, shape)) if behind else result, moves
            )
        m.d.comb += o.payload.eq(hdl.Cat(bank[:lanes]))
        if self._beats > 1:
            # The beats behind the first, of which a row's last round may have fewer.
            left = hdl.Signal(range(self._beats), name="left")
            usual = self._beats - 1
            short = (self.output.planes - 1) % self._beats
            fresh = usual if short == usual else hdl.Mux(turn.last, short, usual)
            logic.load(left, hdl.Mux(more, left - 1, fresh), moves)
            logic.load(more, hdl.Mux(more, left != 1, valid & step.last & (fresh != 0)), moves)
