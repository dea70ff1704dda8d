"""The stages that carry a scan's state from one step to the next."""

from dataclasses import dataclass, replace

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, estimate_counters
from hwexport.targets.hdl.dataflow.stages.movement import Fifo
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath


class Backlog(Fifo):
    """A FIFO that holds the next state until its iteration begins, and drops the final state."""

    @staticmethod
    def parts(stream: StreamType, trip_count: int) -> tuple[StreamType, AddressGenerator]:
        """The output stream and the address generator of a backlog on `stream`."""
        output = replace(stream, rows=stream.rows // trip_count * (trip_count - 1))
        each = [np.arange(output.beats)]
        return output, AddressGenerator.of(each, each)


@dataclass(eq=False)
class Feedback(Stage):
    """Sends the initial state, and then each state that returns, one every `period` cycles.

    The period is the latency round the loop, so waiting it out loses no time, and it gives the loop
    a static schedule like any other stage's. The latency is one or two cycles. The period's counter
    pauses while a state is late or the output is stalled.
    """

    trip_count: int
    period: int = 0

    def set_period(self, period: int) -> None:
        self.period = period
        for cached in "steps", "estimate", "offers":
            vars(self).pop(cached, None)

    @property
    def beats(self) -> int:
        """The beats of one state."""
        return self.inputs[0].beats

    @property
    def step_count(self) -> int:
        return self.trip_count * self.period

    def list_steps(self) -> Steps:
        each = np.add.outer(np.arange(self.trip_count) * self.period, np.arange(self.beats))
        uses = [each[0], each[1:].ravel()]
        return Steps(uses, uses, each.ravel())

    def describe(self, dp: Datapath) -> int:
        valid = None
        returning = None
        estimate_counters(dp, self.trip_count, self.period)
        dp.resources.add(gate=6, ff=2)
        if logic := dp.logic:
            first, back = logic.i
            returning = hdl.Signal(name="again")
            open_ = hdl.Signal(init=1, name="passing")
            valid = logic.wire(open_ & hdl.Mux(returning, back.valid, first.valid), name="valid")
            advance = logic.wire(~open_ | valid & dp.moves[0], name="advance")
            iteration, cycle = logic.loops(advance, iteration=self.trip_count, cycle=self.period)
            logic.load(open_, cycle.last | open_ & (cycle.value != self.beats - 1), advance)
            logic.load(returning, ~iteration.last, iteration.step)
            logic.m.d.comb += [
                first.ready.eq(open_ & ~returning & dp.moves[0]),
                back.ready.eq(open_ & returning & dp.moves[0]),
            ]
        return self.finish(
            dp, valid, pick(dp, dp.number(0, 1, returning, "again"), self.operands(dp))
        )
