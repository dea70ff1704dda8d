"""Stages that reorder and join streams."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array
from hwexport.targets.hdl.logic import Logic, Pipe, fit, shape_of, split
from hwexport.targets.hdl.stage import Cost, Jobs, Stage
from hwexport.targets.hdl.stages.buffered import Buffered


@dataclass(frozen=True)
class Walk:
    """One loop of a reordering. The beat to read is the sum of all loops' offsets.

    The sum of their floors is a beat before which nothing is read again.
    """

    offsets: Array
    floors: Array


def _summed(tables: list[Array]) -> Array:
    return np.ravel(functools.reduce(np.add.outer, tables))


@dataclass(eq=False)
class Reorder(Buffered):
    """Gives out whole beats in another order, some of them twice or never."""

    walks: list[Walk]

    def list_jobs(self) -> Jobs:
        reads = _summed([walk.offsets for walk in self.walks])
        keeps = _summed([walk.floors for walk in self.walks])
        return Jobs(len(reads), [reads], np.arange(len(reads)), 1, keeps=keeps)

    def cost(self) -> Cost:
        return self.buffer_cost(1)

    def build(self, logic: Logic) -> None:
        pipe = Pipe(logic, 1)
        counts = logic.loops(pipe.taken, *(len(walk.offsets) for walk in self.walks))
        address = logic.wire(sum(logic.follow(c, w.offsets) for c, w in zip(counts, self.walks)))
        keep = sum(logic.follow(count, walk.floors) for count, walk in zip(counts, self.walks))
        pipe, (word,) = self.read(logic, pipe, counts[0].wraps, [address], address + 1, keep)
        pipe.register()
        pipe.finish([word], word.shape(), 1)


@dataclass(eq=False)
class Shuffle(Stage):
    """Takes a beat from every input, and picks the lanes of one beat from them."""

    picks: Array

    def list_jobs(self) -> Jobs:
        return Jobs.in_step(self.output.beats, len(self.inputs), 1)

    def cost(self) -> Cost:
        return Cost(lut=4, ff=self.output.width)

    def build(self, logic: Logic) -> None:
        pipe = Pipe(logic, hdl.Cat(i.valid for i in logic.i).all())
        logic.m.d.comb += [i.ready.eq(pipe.taken) for i in logic.i]
        streams = zip(logic.i, self.inputs)
        lanes = [lane for i, x in streams for lane in split(i.payload, shape_of(x.bounds))]
        pipe.finish(
            pipe.register([lanes[pick] for pick in self.picks]), shape_of(self.output.bounds), 1
        )


@dataclass(eq=False)
class Interleave(Stage):
    """Passes on a run of beats from each input in turn."""

    runs: list[int]

    def list_jobs(self) -> Jobs:
        each = np.arange(self.output.beats)
        source = np.repeat(np.arange(len(self.runs)), self.runs)[each % sum(self.runs)]
        needs = [
            np.where(source == n, np.cumsum(source == n) - 1, -1) for n in range(len(self.runs))
        ]
        return Jobs(len(each), needs, each, 1)

    def cost(self) -> Cost:
        return Cost(lut=(self.output.width / 2 + 8) * len(self.runs), ff=self.output.width + 12)

    def build(self, logic: Logic) -> None:
        shape, offered = shape_of(self.output.bounds), hdl.Signal()
        pipe, word = Pipe(logic, offered), hdl.Signal(self.output.width)
        (beat,) = logic.loops(pipe.taken, sum(self.runs))
        for i, x, end, run in zip(logic.i, self.inputs, np.cumsum(self.runs).tolist(), self.runs):
            lanes = hdl.Cat(fit(lane, shape) for lane in split(i.payload, shape_of(x.bounds)))
            with logic.m.If((beat.value >= end - run) & (beat.value < end)):
                logic.m.d.comb += [offered.eq(i.valid), word.eq(lanes), i.ready.eq(pipe.ready)]
        pipe.finish(pipe.register([word]), word.shape(), 1)
