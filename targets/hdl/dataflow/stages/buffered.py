"""The base of stages with a ring buffer on their input: windows, reorderings and FIFOs."""

from dataclasses import dataclass, field

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps
from hwexport.targets.hdl.dataflow.stages.ring import Ring, estimate_addressing, ring_resources
from hwexport.targets.hdl.devices.cost import ResourceEstimate
from hwexport.targets.hdl.rtl.arithmetic import choose
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire


@dataclass(eq=False)
class Buffered(Stage):
    """Writes its input to a ring buffer of `depth` beats, and reads it in the order of `addresses`.

    A beat can be read one cycle after it arrives, and the read takes one more. While the output is
    stalled, the input is accepted until the buffer is full.
    """

    addresses: AddressGenerator | None = field(default=None, kw_only=True)
    """If None there is no buffer, and each step takes one input beat."""

    def __post_init__(self) -> None:
        if self.addresses and not self.depth:  # an estimate, which `timing.schedule` replaces
            self.depth = (
                self.addresses.reach + min(self.addresses.reach, 2 * self.inputs[0].row_beats) + 8
            )

    @property
    def step_count(self) -> int:
        return self.addresses.count if self.addresses else self.inputs[0].beats

    def steps_for(self, emits: Array) -> Steps:
        beats = self.inputs[0].beats
        needs, frees = self.addresses.uses(beats) if self.addresses else (np.arange(beats),) * 2
        return Steps([needs], [frees], emits)

    def buffer_resources(self, depth: int) -> ResourceEstimate:
        return (
            ring_resources(self.addresses, self.inputs[0], depth)
            if self.addresses
            else ResourceEstimate()
        )

    @property
    def resources(self) -> ResourceEstimate:
        own = self.estimate.resources
        more = self.buffer_resources(self.depth)
        return ResourceEstimate(own.amounts + more.amounts, own.memories + more.memories)

    def read(self, dp: Datapath) -> tuple[Wire, list[list[Num]]]:
        """The `valid` for level 0 of `dp`, and the lanes that each port reads."""
        (x,) = self.inputs
        addresses = self.addresses
        logic = dp.logic
        if addresses is None:
            if logic:
                logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0])
            return logic and logic.i[0].valid, self.operands(dp)
        estimate_addressing(dp, addresses, x)
        ring = logic and Ring(logic, addresses, x, self.depth, dp.moves[0])

        def port(index: int) -> list[Num]:
            lanes = dp.lanes(ring and ring.words[index], x.lanes, x.bounds, f"tap{index}", level=1)
            if not addresses.borders:
                return lanes
            inside = dp.number(0, 1, ring and ring.insides[index], f"tap{index}_inside")
            pad_value = dp.constant(addresses.pad_value)
            return [choose(dp, inside, lane, pad_value, name="padded") for lane in lanes]

        return ring and ring.valid, dp.each(range(len(addresses.ports)), port)
