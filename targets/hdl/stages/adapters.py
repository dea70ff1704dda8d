"""Stages that pass a stream on unchanged: in other beats, or later."""

from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.logic import Logic, Pipe
from hwexport.targets.hdl.stage import Cost, Jobs, Stage

FIFO_LATENCY = 2


class Narrow(Stage):
    """Cuts each beat into several."""

    @property
    def _parts(self) -> int:
        return -(-self.inputs[0].lanes // self.output.lanes)

    def list_jobs(self) -> Jobs:
        row, plane = np.divmod(each := np.arange(self.output.beats), self.output.planes)
        return Jobs(len(each), [row * self.inputs[0].planes + plane // self._parts], each, 1)

    def cost(self) -> Cost:
        return Cost(lut=self.inputs[0].width / 3 + 8, ff=self.output.width + 8)

    def build(self, logic: Logic) -> None:
        (i,), bits = logic.i, self.output.width
        pipe = Pipe(logic, i.valid)
        (plane,) = logic.loops(pipe.taken, self.output.planes)
        part = hdl.Signal(range(max(self._parts, 2)))
        done = logic.wire(plane.last | (part == self._parts - 1), name="done")
        with logic.m.If(pipe.taken):
            logic.m.d.sync += part.eq(hdl.Mux(done, 0, part + 1))
        logic.m.d.comb += i.ready.eq(pipe.ready & done)
        choices = [i.payload[at : at + bits] for at in range(0, len(i.payload), bits)]
        for bit in part:  # a tree, where an indexed select would cost a multiplier
            pairs = zip(choices[::2], [*choices[1::2], choices[-1]])
            choices = [logic.wire(hdl.Mux(bit, b, a)) for a, b in pairs]
        pipe.finish(pipe.register(choices), hdl.unsigned(bits), 1)


class Widen(Stage):
    """Joins several beats of a row into one."""

    @property
    def _parts(self) -> int:
        return -(-self.output.lanes // self.inputs[0].lanes)

    def list_jobs(self) -> Jobs:
        (x,) = self.inputs
        row, plane = np.divmod(np.arange(self.output.beats), self.output.planes)
        last = row * x.planes + np.minimum((plane + 1) * self._parts, x.planes) - 1
        return Jobs(x.beats, [np.arange(x.beats)], last, 2)

    def cost(self) -> Cost:
        return Cost(lut=self._parts + 8, ff=2 * self.output.width + 8)

    def build(self, logic: Logic) -> None:
        (i,), m = logic.i, logic.m
        pipe = Pipe(logic, i.valid)
        (plane,) = logic.loops(pipe.taken, self.inputs[0].planes)
        part = hdl.Signal(range(max(self._parts, 2)))
        done = logic.wire(plane.last | (part == self._parts - 1), name="done")
        slots = [
            hdl.Signal(len(i.payload), name="slot", reset_less=True) for _ in range(self._parts)
        ]
        m.d.comb += i.ready.eq(pipe.ready)
        with m.If(pipe.taken):
            m.d.sync += part.eq(hdl.Mux(done, 0, part + 1))
        for index, slot in enumerate(slots):
            with m.If(pipe.taken & (part == index)):
                m.d.sync += slot.eq(i.payload)
        pipe.register(passes=done)
        pipe.finish(pipe.register([hdl.Cat(slots)]), hdl.unsigned(self.output.width), 2)


@dataclass(eq=False)
class Fifo(Stage):
    depth: int

    def list_jobs(self) -> Jobs:
        return Jobs.in_step(self.output.beats, 1, FIFO_LATENCY)

    def cost(self) -> Cost:
        counters = 3 * self.depth.bit_length()
        return Cost.of_memory(self.depth, self.output.width, True) + Cost(1.5 * counters, counters)

    def build(self, logic: Logic) -> None:
        (i,), level = logic.i, hdl.Signal(range(self.depth + 1))
        pipe, push = Pipe(logic, level != 0), logic.wire(i.valid & i.ready, name="push")
        logic.m.d.comb += i.ready.eq(level != self.depth)
        logic.m.d.sync += level.eq(level + push - pipe.taken)
        (head,), (tail,) = logic.loops(pipe.taken, self.depth), logic.loops(push, self.depth)
        word = logic.ram(self.depth, (push, tail.value, i.payload), head.value, pipe.enable)
        pipe.register()
        pipe.finish([word], word.shape(), FIFO_LATENCY - 1)
