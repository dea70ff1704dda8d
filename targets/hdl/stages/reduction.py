"""Sums and maxima along one axis, as the tensor streams by."""

import operator
from dataclasses import dataclass

import numpy as np
from amaranth import hdl
from amaranth.lib import memory

from hwexport.ir.sums import Combine
from hwexport.targets.hdl.logic import Logic, Pipe, fit, greater, shape_of, split, tree_levels
from hwexport.targets.hdl.stage import Cost, Jobs, Stage


@dataclass(eq=False)
class Reduction(Stage):
    """Combines `length` beats that lie `stride` apart and, for an output of one lane, the lanes."""

    combine: Combine
    length: int
    stride: int

    @property
    def latency(self) -> int:
        return 2 + tree_levels(self.inputs[0].lanes // self.output.lanes)

    def list_jobs(self) -> Jobs:
        outer, inner = np.divmod(np.arange(self.output.beats), self.stride)
        last = ((outer + 1) * self.length - 1) * self.stride + inner
        return Jobs(self.inputs[0].beats, [np.arange(self.inputs[0].beats)], last, self.latency)

    def cost(self) -> Cost:
        width, tree = self.output.width, self.inputs[0].width
        return Cost(lut=width * (1 + self.stride / 48) + tree + 16, ff=2 * width + tree / 3 + 16)

    def build(self, logic: Logic) -> None:
        (i,), m, shape = logic.i, logic.m, shape_of(self.output.bounds)
        combine, result = operator.add, shape
        if self.combine == "max":  # a candidate can lie below the range of the maximum
            combine, shape = greater, shape_of(self.inputs[0].bounds)
        pipe, lanes = Pipe(logic, i.valid), split(i.payload, shape_of(self.inputs[0].bounds))
        m.d.comb += i.ready.eq(pipe.ready)
        along, slot = logic.loops(pipe.taken, self.length, self.stride)
        if self.stride == 1:
            pipe.carried.update(first=along.first, last=along.last)
            groups = [lanes] if self.output.lanes == 1 else [[lane] for lane in lanes]
            totals = pipe.accumulate(pipe.reduce(groups, combine, shape), combine, shape)
        else:
            m.submodules.totals = store = memory.Memory(
                shape=shape.width * len(lanes), depth=self.stride, init=[]
            )
            read, write = store.read_port(domain="comb"), store.write_port()
            totals = [
                logic.wire(hdl.Mux(along.first, lane, combine(total, lane)), shape)
                for total, lane in zip(split(read.data, shape), lanes)
            ]
            m.d.comb += [read.addr.eq(slot.value), write.addr.eq(slot.value)]
            m.d.comb += [
                write.en.eq(pipe.taken),
                write.data.eq(hdl.Cat(fit(t, shape) for t in totals)),
            ]
            totals = pipe.register(totals, passes=along.last)
        pipe.finish(pipe.register(totals), result, self.latency)
