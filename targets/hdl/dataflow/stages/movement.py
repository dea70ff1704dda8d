"""Stages that reorder and join streams."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, count_loops
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath


class Reorder(Buffered):
    """Gives out whole beats in another order, some of them twice or never, with padding."""

    def list_steps(self) -> Steps:
        return self.steps_for(np.arange(self.output.beats))

    def describe(self, dp: Datapath) -> int:
        valid, (lanes,) = self.read(dp)
        return self.finish(dp, valid, lanes)


class Fifo(Reorder):
    @staticmethod
    def before(stage: Stage, link: StreamType) -> Fifo:
        each = [np.arange(link.beats)]
        return Fifo(
            stage.label, stage.fabric, [link], replace(link), walk=AddressGenerator.of(each, each)
        )


@dataclass(eq=False)
class Shuffle(Stage):
    """Takes a beat from every input, and picks the lanes of one beat from them."""

    picks: Array

    def describe(self, dp: Datapath) -> int:
        lanes = [lane for operand in self.operands(dp) for lane in operand]
        valid = self.joined(dp)
        return self.finish(dp, valid, [lanes[index] for index in self.picks])


class Register(Shuffle):
    @staticmethod
    def before(stage: Stage, link: StreamType) -> Register:
        return Register(stage.label, stage.fabric, [link], replace(link), np.arange(link.lanes))


@dataclass(eq=False)
class Interleave(Stage):
    """Passes on a run of beats from each input in turn."""

    runs: list[int]

    def list_steps(self) -> Steps:
        each = np.arange(self.output.beats)
        source = np.repeat(np.arange(len(self.runs)), self.runs)[each % sum(self.runs)]
        uses = [np.flatnonzero(source == n) for n in range(len(self.runs))]
        return Steps(uses, uses, each)

    def describe(self, dp: Datapath) -> int:
        valid = None
        turn = None
        runs = np.array(self.runs)
        count_loops(dp, len(runs), max(self.runs) + 1)
        dp.bill.add(gate=2 * len(runs))
        if logic := dp.logic:
            # The beats of the run that are left after this one, less one: negative for its last.
            left = hdl.Signal(range(-1, max(self.runs)), init=self.runs[0] - 2, name="left")
            valid = hdl.Signal(name="valid")
            taken = logic.wire(valid & dp.moves[0], name="taken")
            turn = logic.loops(logic.wire(taken & left[-1]), len(runs))[0].value
            following = logic.entry(np.roll(runs, -1) - 2, turn)
            logic.load(left, hdl.Mux(left[-1], following, left - 1), taken)
            offers = hdl.Cat(i.valid & (turn == n) for n, i in enumerate(logic.i))
            logic.m.d.comb += valid.eq(offers.any())
            logic.m.d.comb += [i.ready.eq(dp.moves[0] & (turn == n)) for n, i in enumerate(logic.i)]
        index = dp.number(0, len(runs) - 1, turn)
        return self.finish(dp, valid, pick(dp, index, self.operands(dp)))
