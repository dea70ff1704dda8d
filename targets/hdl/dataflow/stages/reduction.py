"""Sums and maxima along one axis of a streaming tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import Bounds
from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, estimate_counters
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator, combined
from hwexport.targets.hdl.devices.cost import Memory
from hwexport.targets.hdl.rtl.arithmetic import min_or_max, total, tree
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Logic, fit, shape_of, split

_TOTALS = "totals"


def combine_all(dp: Datapath, combine: Combine, lanes: Sequence[Num]) -> Num:
    return (
        total(dp, lanes) if combine == "sum" else tree(dp, lanes, lambda a, b: min_or_max(dp, a, b))
    )


@dataclass(eq=False)
class ReductionStage(Stage):
    """Combines `length` beats that are `stride` apart. If the output has fewer lanes, it first
    combines those of a beat that are `inner` apart.

    With a stride of one it is an `Accumulator`. Otherwise the running totals are in a RAM, the
    latency is two or three cycles, and back-pressure stalls only the steps that finish a total.
    """

    combine: Combine
    length: int
    stride: int
    inner: int = 1

    def list_steps(self) -> Steps:
        outer, inner = np.divmod(np.arange(self.output.beats), self.stride)
        each = np.arange(self.inputs[0].beats)
        return Steps([each], [each], ((outer + 1) * self.length - 1) * self.stride + inner)

    @property
    def _running(self) -> Bounds:
        return self.output.bounds if self.combine == "sum" else self.inputs[0].bounds

    def describe(self, dp: Datapath) -> int:
        (lanes,) = self.operands(dp)
        logic = dp.logic
        if logic:
            logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0])
        if self.stride == 1:
            run = len(lanes) // self.output.lanes * self.inner
            starts = range(0, len(lanes), run)
            groups = [
                lanes[at + n : at + run : self.inner] for at in starts for n in range(self.inner)
            ]
            terms = dp.each(groups, lambda own: combine_all(dp, self.combine, own))
            beats = self.output.with_lanes(len(terms))
            accumulator = Accumulator(self.combine, self.length, len(terms), beats)
            return accumulator.describe(dp, logic and logic.i[0].valid, terms)
        # A total must be written back before it is read again. That leaves time for a register
        # after the RAM only if the stride is at least three.
        level = min(self.stride - 1, 2)
        bits = self._running.bits * len(lanes)
        lanes = [dp.at(x, level) for x in lanes]
        dp.resources.memories.append(Memory(_TOTALS, self.stride, bits, writable=True))
        dp.resources.add(ff=bits * (level - 1) + self.output.width, mask=bits, gate=3)
        dp.resources.add(
            **{"adder": bits} if self.combine == "sum" else {"compare": bits, "mux": bits}
        )
        estimate_counters(dp, self.length, self.stride, self.stride)
        if logic:
            self._build(logic, dp, lanes, level)
        return level + 1

    def _build(self, logic: Logic, dp: Datapath, lanes: Sequence[Num], level: int) -> None:
        (i,) = logic.i
        o = logic.o
        shape = shape_of(self._running)
        ready = hdl.Signal(name="accepts")
        first = hdl.Signal(init=1, name="first")
        valid = dp.connect(i.valid, level, ready)
        word = hdl.Signal(shape.width * len(lanes), name="next_totals")
        taken = logic.wire(valid & dp.moves[level], name="taken")
        moves = logic.wire(~o.valid | o.ready)
        (head,) = logic.loops(logic.wire(i.valid & dp.moves[0]), read_slot=self.stride)
        along, slot = logic.loops(taken, term=self.length, slot=self.stride)
        logic.load(first, along.last, along.step)

        stored = logic.ram(_TOTALS, self.stride, (taken, slot.value, word), head.value, dp.moves[0])
        stored = logic.register(stored, dp.moves[1], "totals_s2") if level > 1 else stored
        start = hdl.C(0 if self.combine == "sum" else self._running.min, shape)
        totals = [
            logic.wire(
                combined(self.combine, logic.wire(hdl.Mux(first, start, old)), x.wire), shape
            )
            for old, x in zip(split(stored, shape), lanes)
        ]
        results = hdl.Cat(fit(x, shape_of(self.output.bounds)) for x in totals)
        logic.load(o.valid, valid & along.last, moves)
        last, waiting, leaves = map(logic.ahead, (along.last, o.valid, o.ready))
        logic.m.d.comb += [word.eq(hdl.Cat(totals)), ready.eq(~last | ~waiting | leaves)]
        logic.m.d.comb += o.payload.eq(logic.register(results, moves, "results"))
