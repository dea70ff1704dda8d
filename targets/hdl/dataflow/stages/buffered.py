"""What windows, reorderings and FIFOs share: a ring buffer on their input."""

from dataclasses import dataclass, field

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps
from hwexport.targets.hdl.dataflow.stages.ring import Ring, count_walk, ring_bill
from hwexport.targets.hdl.devices.cost import ResourceEstimate
from hwexport.targets.hdl.rtl.arithmetic import choose
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire


@dataclass(eq=False)
class Buffered(Stage):
    """Its input is written round a buffer of `depth` beats, and read in the order of a walk."""

    walk: AddressGenerator | None = field(default=None, kw_only=True)
    """With none there is no buffer, and each step takes a beat of the input."""

    def __post_init__(self) -> None:
        if self.walk and not self.depth:  # a guess, until the timing model knows better
            self.depth = self.walk.reach + min(self.walk.reach, 2 * self.inputs[0].planes) + 8

    @property
    def step_count(self) -> int:
        return self.walk.count if self.walk else self.inputs[0].beats

    def steps_for(self, emits: Array) -> Steps:
        beats = self.inputs[0].beats
        needs, frees = self.walk.uses(beats) if self.walk else (np.arange(beats),) * 2
        return Steps([needs], [frees], emits)

    def buffer_bill(self, depth: int) -> ResourceEstimate:
        return ring_bill(self.walk, self.inputs[0], depth) if self.walk else ResourceEstimate()

    @property
    def bill(self) -> ResourceEstimate:
        own = self.sketch.bill
        more = self.buffer_bill(self.depth)
        return ResourceEstimate(own.amounts + more.amounts, own.memories + more.memories)

    def read(self, dp: Datapath) -> tuple[Wire, list[list[Num]]]:
        """A `valid` for level 0 of `dp`, and the lanes that each port reads."""
        (x,) = self.inputs
        walk = self.walk
        logic = dp.logic
        if walk is None:
            if logic:
                logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0])
            return logic and logic.i[0].valid, self.operands(dp)
        count_walk(dp, walk, x)
        ring = logic and Ring(logic, walk, x, self.depth, dp.moves[0])

        def port(index: int) -> list[Num]:
            lanes = dp.lanes(ring and ring.words[index], x.lanes, x.bounds, level=1)
            if not walk.borders:
                return lanes
            inside = dp.number(0, 1, ring and ring.insides[index])
            pad_value = dp.constant(walk.pad_value)
            return [choose(dp, inside, lane, pad_value) for lane in lanes]

        return ring and ring.valid, dp.each(range(len(walk.ports)), port)
