"""Stages that reorder and join streams."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, estimate_counters
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.rtl.arithmetic import choose, pick
from hwexport.targets.hdl.rtl.datapath import Datapath


class Reorder(Buffered):
    """Sends whole beats in another order. It can repeat beats, drop them and insert padding.

    The latency is two cycles from a step, or three if the padding mux needs its own register. Under
    back-pressure the input runs on until the buffer is full.
    """

    def list_steps(self) -> Steps:
        return self.steps_for(np.arange(self.output.beats))

    def describe(self, dp: Datapath) -> int:
        valid, (lanes,) = self.read(dp)
        return self.finish(dp, valid, lanes)


class Fifo(Reorder):
    """A `Reorder` that keeps the order."""

    @staticmethod
    def before(stage: Stage, stream: StreamType) -> Fifo:
        each = [np.arange(stream.beats)]
        return Fifo(
            stage.label,
            stage.fabric,
            [stream],
            replace(stream),
            addresses=AddressGenerator.of(each, each),
        )


@dataclass(eq=False)
class Shuffle(Stage):
    """Takes a beat from every input, and wires the lanes in `picks` to the output register.

    The latency is one cycle. All inputs wait until all are valid and the register is free.
    """

    picks: Array

    def describe(self, dp: Datapath) -> int:
        lanes = [lane for operand in self.operands(dp) for lane in operand]
        valid = self.joined(dp)
        return self.finish(dp, valid, [lanes[index] for index in self.picks])


class Register(Shuffle):
    """A pipeline register on a stream."""

    @staticmethod
    def before(stage: Stage, stream: StreamType) -> Register:
        return Register(
            stage.label, stage.fabric, [stream], replace(stream), np.arange(stream.lanes)
        )


@dataclass(eq=False)
class Interleave(Stage):
    """Concatenates: it forwards `runs[n]` beats from each input n in turn.

    An input of one short beat leaves the other lanes undefined.

    The latency is one cycle, or more if the mux has to be pipelined. Only the selected input sees
    `ready`, and only while the pipeline has room.
    """

    runs: list[int]

    def list_steps(self) -> Steps:
        each = np.arange(self.output.beats)
        source = np.repeat(np.arange(len(self.runs)), self.runs)[each % sum(self.runs)]
        uses = [np.flatnonzero(source == n) for n in range(len(self.runs))]
        return Steps(uses, uses, each)

    def describe(self, dp: Datapath) -> int:
        valid = None
        selected = None
        runs = np.array(self.runs)
        estimate_counters(dp, len(runs), max(self.runs) + 1)
        dp.resources.add(gate=2 * len(runs))
        if logic := dp.logic:
            # The beats left in the run, less two. Its sign bit marks the last beat.
            left = hdl.Signal(range(-1, max(self.runs)), init=self.runs[0] - 2, name="left")
            valid = hdl.Signal(name="valid")
            taken = logic.wire(valid & dp.moves[0], name="taken")
            selected = logic.loops(logic.wire(taken & left[-1]), source=len(runs))[0].value
            following = logic.entry(np.roll(runs, -1) - 2, selected)
            logic.load(left, hdl.Mux(left[-1], following, left - 1), taken)
            offers = hdl.Cat(i.valid & (selected == n) for n, i in enumerate(logic.i))
            logic.m.d.comb += valid.eq(offers.any())
            logic.m.d.comb += [
                i.ready.eq(dp.moves[0] & (selected == n)) for n, i in enumerate(logic.i)
            ]
        index = dp.number(0, len(runs) - 1, selected, "source")
        size = self.output.lanes
        options = [lanes + lanes[-1:] * (size - len(lanes)) for lanes in self.operands(dp)]
        return self.finish(dp, valid, pick(dp, index, options))


@dataclass(eq=False)
class LineFill(Stage):
    """Puts `value` in the unused lanes of each row's last beat. The latency is a mux's."""

    value: int

    def describe(self, dp: Datapath) -> int:
        (x,) = self.inputs
        (lanes,) = self.operands(dp)
        valid = self.joined(dp)
        last = None
        estimate_counters(dp, x.row_beats)
        if logic := dp.logic:
            taken = logic.wire(valid & dp.moves[0], name="taken")
            last = logic.loops(taken, beat=x.row_beats)[0].last
        is_last = dp.number(0, 1, last, "last")
        used = x.channels % x.lanes
        value = dp.constant(self.value)
        rest = [choose(dp, is_last, value, lane, name="filled") for lane in lanes[used:]]
        return self.finish(dp, valid, [*lanes[:used], *rest])
