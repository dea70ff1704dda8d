"""The last part of a sum or a maximum: accumulators, and a shift register for their results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.dataflow.stage import StreamType, estimate_counters
from hwexport.targets.hdl.rtl.arithmetic import materialize
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Logic, Wire, add_with_carry, fit, shape_of, span


def combined(combine: Combine, total: Wire, value: Wire) -> Wire:
    """One accumulation, in the shape of `total`. A partial sum may wrap, since the result fits."""
    value = fit(value, total.shape())
    if combine == "max":
        return hdl.Mux(total < value, value, total)
    return fit(add_with_carry(value, total, hdl.C(0, 1)), total.shape())


@dataclass(frozen=True)
class Accumulator:
    """Combines `length` steps into `count` channels of `output`, which leave over several beats.

    It adds one cycle of latency. It goes on accumulating while earlier results wait, and stalls
    only its last step until they have all left.
    """

    combine: Combine
    length: int
    count: int
    output: StreamType

    @property
    def _rounds(self) -> int:
        """The number of accumulations per output row."""
        return ceil_div(self.output.channels, self.count)

    @property
    def _beats(self) -> int:
        return self.count // self.output.lanes

    def emits(self) -> Array:
        row, row_beat = np.divmod(np.arange(self.output.beats), self.output.row_beats)
        return np.asarray((row * self._rounds + row_beat // self._beats + 1) * self.length - 1)

    def describe(
        self, dp: Datapath, valid: Wire, terms: Sequence[Num], starts: Sequence[int] = ()
    ) -> int:
        """Accumulate `terms`, starting each sum from its `starts`. Returns the stage's latency."""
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
        terms = dp.each(terms, lambda x: materialize(dp, dp.at(x, level)))
        dp.slowest = max(dp.slowest, delay)

        running = bits * self.count * (self.length > 1)
        kept = self.output.bounds.bits * self.count
        dp.resources.add(ff=running + kept, mux=kept - self.output.width, gate=4)
        if self.combine == "max":
            dp.resources.add(compare=running, mux=running)
        else:
            dp.resources.add(adder=running)
        estimate_counters(
            dp, self.length, self._beats, self._rounds if self.output.row_beats % self._beats else 1
        )
        if dp.logic:
            initials = [lo] * self.count if self.combine == "max" else starts or [0] * self.count
            self._build(
                dp.logic, dp, (valid, level), terms, [hdl.C(n, span(lo, hi)) for n in initials]
            )
        return level + 1

    def _build(
        self,
        logic: Logic,
        dp: Datapath,
        source: tuple[Wire, int],
        terms: Sequence[Num],
        initials: Sequence[Wire],
    ) -> None:
        m = logic.m
        o = logic.o
        lanes = self.output.lanes
        ready = hdl.Signal(name="accepts")
        more = hdl.Signal(name="more_beats") if self._beats > 1 else hdl.C(0, 1)
        valid = dp.connect(*source, ready)
        taken = logic.wire(valid & dp.moves[source[1]], name="term_taken")
        moves = logic.wire(~o.valid | o.ready, name="output_moves")
        round_, step = logic.loops(taken, round=self._rounds, term=self.length)
        logic.load(o.valid, more | (valid & step.last), moves)

        results = []
        restart = logic.wire(hdl.ResetSignal() | round_.step, name="restart")
        for lane, (term, initial) in enumerate(zip(terms, initials)):
            total = initial
            if self.length > 1:
                total = hdl.Signal(
                    initial.shape(), init=initial.value, name=f"out{lane}_total", reset_less=True
                )
            alone = self.length == 1 and (self.combine == "max" or not initial.value)
            results.append(
                logic.wire(
                    term.wire if alone else combined(self.combine, total, term.wire),
                    initial.shape(),
                    f"out{lane}_next_total",
                )
            )
            if self.length > 1:
                m.d.sync += total.eq(hdl.Mux(restart, initial, hdl.Mux(taken, results[-1], total)))

        shape = shape_of(self.output.bounds)
        bank = [
            hdl.Signal(shape, name=f"out{n}_result", reset_less=True) for n in range(self.count)
        ]
        for at, (register, result) in enumerate(zip(bank, results)):
            behind = bank[at + lanes : at + lanes + 1]
            logic.load(
                register, hdl.Mux(more, *behind, fit(result, shape)) if behind else result, moves
            )
        m.d.comb += o.payload.eq(hdl.Cat(bank[:lanes]))
        if self._beats > 1:
            # The beats left after the first. A row's last round may have fewer.
            left = hdl.Signal(range(self._beats), name="beats_left")
            usual = self._beats - 1
            short = (self.output.row_beats - 1) % self._beats
            fresh = usual if short == usual else hdl.Mux(round_.last, short, usual)
            logic.load(left, hdl.Mux(more, left - 1, fresh), moves)
            logic.load(more, hdl.Mux(more, left != 1, valid & step.last & (fresh != 0)), moves)
        last, waiting, leaves, others = map(logic.ahead, (step.last, o.valid, o.ready, more))
        m.d.comb += ready.eq(~last | ((~waiting | leaves) & ~others))
