"""The stage that starts a state which lasts from one sample to the next."""

from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.stage import Stage, Steps, estimate_counters
from hwexport.targets.hdl.rtl.arithmetic import choose
from hwexport.targets.hdl.rtl.datapath import Datapath


@dataclass(eq=False)
class Preset(Stage):
    """After a reset it sends one sample of the code `initial`, and from then on its input.

    So its output is one sample behind its input, and no memory needs to be cleared. The latency is
    one or two cycles.
    """

    initial: int

    def list_steps(self) -> Steps:
        each = np.arange(self.output.beats)
        following = [each + self.output.beats]
        return Steps(following, following, each)

    def describe(self, dp: Datapath) -> int:
        valid = None
        started = None
        estimate_counters(dp, self.output.beats)
        dp.resources.add(gate=3, ff=1)
        if logic := dp.logic:
            (i,) = logic.i
            started = hdl.Signal(name="started")
            valid = logic.wire(~started | i.valid, name="valid")
            presets = logic.wire(~started & dp.moves[0], name="presets")
            (beat,) = logic.loops(presets, beat=self.output.beats)
            logic.load(started, beat.last, presets)
            logic.m.d.comb += i.ready.eq(started & dp.moves[0])
        passes = dp.number(0, 1, started, "started")
        first = dp.constant(self.initial)
        (lanes,) = self.operands(dp)
        return self.finish(dp, valid, [choose(dp, passes, x, first, name="state") for x in lanes])
