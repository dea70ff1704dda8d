"""Stages that pass a stream on unchanged: in other beats, or later."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from amaranth import hdl

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, count_loops
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Logic, Wire


@dataclass(frozen=True)
class _Split:
    """How the beats of a narrow link make up those of a wide one."""

    narrow: StreamType
    wide: StreamType

    @property
    def parts(self) -> int:
        return ceil_div(self.wide.lanes, self.narrow.lanes)

    @property
    def ragged(self) -> bool:
        return self.narrow.planes % self.parts != 0

    def ends(self) -> tuple[Array, Array]:
        """For each wide beat, its first and its last narrow one."""
        row, plane = np.divmod(np.arange(self.wide.beats), self.wide.planes)
        start = row * self.narrow.planes
        planes = self.narrow.planes
        return start + plane * self.parts, start + np.minimum((plane + 1) * self.parts, planes) - 1

    def count(self, dp: Datapath) -> None:
        count_loops(dp, self.parts, self.narrow.planes if self.ragged else 1)

    def counter(self, logic: Logic, taken: Wire) -> tuple[Wire, Wire]:
        """Which part of the wide beat this is, and whether it is the last."""
        if not self.ragged:
            (count,) = logic.loops(taken, self.parts)
            return count.value, count.last
        (plane,) = logic.loops(taken, self.narrow.planes)
        part = hdl.Signal(range(self.parts), name="part")
        full = hdl.Signal(name="full")
        done = logic.wire(plane.last | full, name="done")
        logic.load(part, hdl.Mux(done, 0, part + 1), taken)
        logic.load(full, ~done & (part == self.parts - 2), taken)
        return part, done


class Narrow(Stage):
    """Cuts each beat into several."""

    def list_steps(self) -> Steps:
        first, last = _Split(self.output, self.inputs[0]).ends()
        return Steps([first], [last], np.arange(self.output.beats))

    def describe(self, dp: Datapath) -> int:
        split = _Split(self.output, self.inputs[0])
        valid = None
        part = None
        split.count(dp)
        if logic := dp.logic:
            valid = logic.i[0].valid
            part, done = split.counter(logic, logic.wire(valid & dp.moves[0], name="taken"))
            logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0] & done)
        (lanes,) = self.operands(dp)
        size = self.output.lanes
        # A short last part is padded with the lanes of the part before, which needs no mux.
        lanes += lanes[len(lanes) - size : len(lanes) - len(lanes) % size][: -len(lanes) % size]
        options = [lanes[at : at + size] for at in range(0, len(lanes), size)]
        return self.finish(dp, valid, pick(dp, dp.number(0, split.parts - 1, part), options))


class Widen(Stage):
    """Joins several beats of a row into one, in its output register."""

    def list_steps(self) -> Steps:
        each = np.arange(self.inputs[0].beats)
        return Steps([each], [each], _Split(self.inputs[0], self.output).ends()[1])

    @property
    def holds(self) -> Array:
        return self.steps.emits + 1

    def describe(self, dp: Datapath) -> int:
        split = _Split(self.inputs[0], self.output)
        split.count(dp)
        dp.bill.add(ff=self.output.width, gate=split.parts * split.ragged)
        if logic := dp.logic:
            (i,) = logic.i
            o = logic.o
            taken = logic.wire(i.valid & dp.moves[0], name="taken")
            part, done = split.counter(logic, taken)
            if split.ragged:
                slots = [logic.held(i.payload, taken & (part == n)) for n in range(split.parts)]
            else:
                slots = [logic.held(i.payload, taken)]
                while len(slots) < split.parts:
                    slots.insert(0, logic.held(slots[0], taken))
            offered = dp.connect(i.valid & done, 1, o.ready)
            logic.m.d.comb += [
                i.ready.eq(dp.moves[0]),
                o.valid.eq(offered),
                o.payload.eq(hdl.Cat(slots)),
            ]
        return 1


@dataclass(eq=False)
class Skid(Stage):
    """Cuts the path of `ready`. A beat passes straight through, or waits in a register."""

    write_delay: ClassVar[int] = 0

    def __post_init__(self) -> None:
        self.depth = 1

    def describe(self, dp: Datapath) -> int:
        dp.bill.add(mux=self.output.width, ff=self.output.width + 1, gate=1)
        if logic := dp.logic:
            (i,) = logic.i
            o = logic.o
            empty = hdl.Signal(init=1, name="empty")
            word = hdl.Mux(empty, i.payload, logic.held(i.payload, empty, "waiting"))
            logic.m.d.comb += [i.ready.eq(empty), o.valid.eq(i.valid | ~empty), o.payload.eq(word)]
            logic.m.d.sync += empty.eq(o.ready | ~o.valid)
        return 0
