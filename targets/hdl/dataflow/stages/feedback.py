"""The stages that carry a scan's state from one step to the next."""

from dataclasses import dataclass, replace

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, count_loops
from hwexport.targets.hdl.dataflow.stages.movement import Fifo
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath


class Backlog(Fifo):
    """It holds the next state until its step begins, and drops the last one of a sample."""

    @staticmethod
    def parts(link: StreamType, turns: int) -> tuple[StreamType, AddressGenerator]:
        """Its output and its walk."""
        output = replace(link, rows=link.rows // turns * (turns - 1))
        each = [np.arange(output.beats)]
        return output, AddressGenerator.of(each, each)


@dataclass(eq=False)
class Feedback(Stage):
    """Gives out the first state, and then what comes back, a state every `period` cycles.

    The period is as long as the way round the cell. Counting it out costs no time, and it makes
    the loop a stage like any other, whose steps give the interval.
    """

    turns: int
    period: int = 0

    def set_period(self, period: int) -> None:
        self.period = period
        for cached in "steps", "sketch", "offers":
            vars(self).pop(cached, None)

    @property
    def beats(self) -> int:
        """Of one state."""
        return self.inputs[0].beats

    @property
    def step_count(self) -> int:
        return self.turns * self.period

    def list_steps(self) -> Steps:
        each = np.add.outer(np.arange(self.turns) * self.period, np.arange(self.beats))
        uses = [each[0], each[1:].ravel()]
        return Steps(uses, uses, each.ravel())

    def describe(self, dp: Datapath) -> int:
        valid = None
        again = None
        count_loops(dp, self.turns, self.period)
        dp.bill.add(gate=6, ff=2)
        if logic := dp.logic:
            (first, back) = logic.i
            again = hdl.Signal(name="again")
            open_ = hdl.Signal(init=1, name="passing")
            valid = logic.wire(open_ & hdl.Mux(again, back.valid, first.valid), name="valid")
            advance = logic.wire(~open_ | valid & dp.moves[0], name="advance")
            turn, cycle = logic.loops(advance, self.turns, self.period)
            logic.load(open_, cycle.last | open_ & (cycle.value != self.beats - 1), advance)
            logic.load(again, ~turn.last, turn.step)
            logic.m.d.comb += [
                first.ready.eq(open_ & ~again & dp.moves[0]),
                back.ready.eq(open_ & again & dp.moves[0]),
            ]
        return self.finish(dp, valid, pick(dp, dp.number(0, 1, again), self.operands(dp)))
