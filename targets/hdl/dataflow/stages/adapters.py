"""Stages that leave the data unchanged: width adapters, and the skid buffer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from amaranth import hdl

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.stage import (
    Stage,
    Steps,
    StreamType,
    estimate_counters,
    estimate_skid,
)
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Logic, Wire


@dataclass(frozen=True)
class _Split:
    """How the beats of a narrow stream make up those of a wide one."""

    narrow: StreamType
    wide: StreamType

    @property
    def parts(self) -> int:
        return ceil_div(self.wide.lanes, self.narrow.lanes)

    @property
    def ragged(self) -> bool:
        return self.narrow.row_beats % self.parts != 0

    def ends(self) -> tuple[Array, Array]:
        """For each wide beat, its first and last narrow beat."""
        row, row_beat = np.divmod(np.arange(self.wide.beats), self.wide.row_beats)
        start = row * self.narrow.row_beats
        row_beats = self.narrow.row_beats
        return start + row_beat * self.parts, start + np.minimum(
            (row_beat + 1) * self.parts, row_beats
        ) - 1

    def count(self, dp: Datapath) -> None:
        estimate_counters(dp, self.parts, self.narrow.row_beats if self.ragged else 1)

    def counter(self, logic: Logic, taken: Wire) -> tuple[Wire, Wire]:
        """The index of the current part of the wide beat, and whether it is the last."""
        if not self.ragged:
            (count,) = logic.loops(taken, part=self.parts)
            return count.value, count.last
        (row_beat,) = logic.loops(taken, beat=self.narrow.row_beats)
        part = hdl.Signal(range(self.parts), name="part")
        full = hdl.Signal(name="full")
        done = logic.wire(row_beat.last | full, name="done")
        logic.load(part, hdl.Mux(done, 0, part + 1), taken)
        logic.load(full, ~done & (part == self.parts - 2), taken)
        return part, done


class Narrow(Stage):
    """Splits each beat into several.

    The latency is one cycle, or more if the mux has to be pipelined. The input beat is acknowledged
    only with its last part, so it waits while the output is stalled.
    """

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
        return self.finish(
            dp, valid, pick(dp, dp.number(0, split.parts - 1, part, "part"), options)
        )


class Widen(Stage):
    """Joins several beats of a row into one.

    The latency is one cycle from the last part. Parts collect in the output register, so the input
    stalls whenever a finished beat is waiting.
    """

    def list_steps(self) -> Steps:
        each = np.arange(self.inputs[0].beats)
        return Steps([each], [each], _Split(self.inputs[0], self.output).ends()[1])

    @property
    def holds(self) -> Array:
        return self.steps.emits + 1

    def describe(self, dp: Datapath) -> int:
        split = _Split(self.inputs[0], self.output)
        split.count(dp)
        dp.resources.add(ff=self.output.width, gate=split.parts * split.ragged)
        if logic := dp.logic:
            (i,) = logic.i
            o = logic.o
            taken = logic.wire(i.valid & dp.moves[0], name="taken")
            part, done = split.counter(logic, taken)
            if split.ragged:
                slots = [
                    logic.register(i.payload, taken & (part == n), f"part{n}_data")
                    for n in range(split.parts)
                ]
            else:
                slots = [i.payload]
                for n in reversed(range(split.parts)):
                    slots.insert(0, logic.register(slots[0], taken, f"part{n}_data"))
                slots.pop()
            offered = dp.connect(i.valid & done, 1, logic.ahead(o.ready))
            logic.m.d.comb += [
                i.ready.eq(dp.moves[0]),
                o.valid.eq(offered),
                o.payload.eq(hdl.Cat(slots)),
            ]
        return 1


@dataclass(eq=False)
class Skid(Stage):
    """A skid buffer, which registers `ready`.

    The latency is zero. If the output stalls, one beat waits in a register, and `ready` falls in
    the next cycle.
    """

    write_delay: ClassVar[int] = 0

    def __post_init__(self) -> None:
        self.depth = 1

    def describe(self, dp: Datapath) -> int:
        estimate_skid(dp.resources, self.output)
        if logic := dp.logic:
            (i,) = logic.i
            o = logic.skid_before(logic.o)
            logic.m.d.comb += [i.ready.eq(o.ready), o.valid.eq(i.valid), o.payload.eq(i.payload)]
        return 0
