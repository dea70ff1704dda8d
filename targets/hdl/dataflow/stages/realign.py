"""A gather along a long axis whose items keep their neighbours, as in slices, shifts and flips."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, InductionVariable
from hwexport.targets.hdl.dataflow.stage import Steps, StreamType, estimate_counters
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.rtl.arithmetic import pick
from hwexport.targets.hdl.rtl.datapath import Datapath

_MAX_PORTS = 4
_MAX_PATTERNS = 8


@dataclass(frozen=True, eq=False)
class Alignment:
    """Item n of an output line is item `indices[n]` of the input's. A beat has `inputs` items on
    one side, and `outputs` on the other."""

    indices: Array
    inputs: int
    outputs: int

    @cached_property
    def _sources(self) -> Array:
        """As [output beat, item]. The unused items of the last beat repeat the one before."""
        padded = np.pad(self.indices, (0, -len(self.indices) % self.outputs), "edge")
        return padded.reshape(-1, self.outputs)

    @cached_property
    def _firsts(self) -> Array:
        """For each output beat, the first input beat that it reads."""
        return np.asarray(self._sources.min(1) // self.inputs)

    @cached_property
    def _places(self) -> Array:
        """Each item's place, counted from the first input beat that its own beat reads."""
        places = self._sources - self._firsts[:, None] * self.inputs
        used = len(self.indices) % self.outputs
        if used and len(alike := places[:-1][np.all(places[:-1, :used] == places[-1, :used], 1)]):
            places[-1] = alike[-1]
        return np.asarray(places)

    @property
    def ports(self) -> int:
        return int(self._places.max()) // self.inputs + 1

    @cached_property
    def patterns(self) -> tuple[Array, Array]:
        """The different wirings of a beat, and for each output beat the number of its own."""
        patterns, numbers = np.unique(self._places, axis=0, return_inverse=True)
        return patterns, numbers.ravel()

    @property
    def is_simple(self) -> bool:
        return self.ports <= _MAX_PORTS and len(self.patterns[0]) <= _MAX_PATTERNS

    def addresses(self, stream: StreamType) -> AddressGenerator:
        firsts = self._firsts
        tables = firsts, self._sources.max(1) // self.inputs
        oldest = np.minimum.accumulate(firsts[::-1])[::-1]
        lines = np.arange(stream.rows) * stream.row_beats
        read, need, keep = (InductionVariable({0: lines, 1: x}) for x in (*tables, oldest))
        lengths = len(lines), len(firsts)
        names = "line", "beat"
        return AddressGenerator(lengths, read, need, keep, range(self.ports), loop_names=names)


@dataclass(eq=False)
class Realign(Buffered):
    """Wires each output beat from a few consecutive input beats, in one of a few patterns.

    The latency is the buffer's read, a mux and the output register. Under back-pressure the input
    runs on until the buffer is full.
    """

    alignment: Alignment

    def list_steps(self) -> Steps:
        return self.steps_for(np.arange(self.output.beats))

    def describe(self, dp: Datapath) -> int:
        valid, ports = self.read(dp)
        lanes = [lane for port in ports for lane in port]
        unit = self.output.lanes // self.alignment.outputs
        patterns, numbers = self.alignment.patterns
        options = [
            [lane for at in pattern for lane in lanes[at * unit : (at + 1) * unit]]
            for pattern in patterns.tolist()
        ]
        number = None
        if len(options) > 1:
            estimate_counters(dp, len(numbers))
            dp.resources.add(gate=2 * len(options))
        if (logic := dp.logic) and len(options) > 1:
            taken = logic.wire(valid & dp.moves[0], name="pattern_taken")
            (beat,) = logic.loops(taken, pattern_beat=len(numbers))
            number = logic.entry(numbers, beat.value)
        index = dp.number(0, len(options) - 1, number, "pattern", time=dp.fabric.delays.lut)
        return self.finish(dp, valid, pick(dp, index, options))
