"""The base class of stages: one description gives a stage's timing, its cost and its hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.names import identifier
from hwexport.targets.hdl.dataflow.turns import Turn
from hwexport.targets.hdl.devices.cost import Cost, Memory, ResourceEstimate
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.devices.layouts import MemoryLayout
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, shape_of

_PLACES = {"block": "block RAM", "huge": "UltraRAM or SPRAM", "lut": "LUTs"}


@dataclass(frozen=True, eq=False)
class StreamType:
    """One stream, which carries a tensor row by row, `lanes` channels a beat, the first lowest.

    Each row starts on a new beat. Unused lanes of its last beat are undefined. Streams compare by
    identity, so an instance also names a connection in a network.
    """

    rows: int
    channels: int
    lanes: int
    bounds: Bounds

    @staticmethod
    def of(x: Value, lanes: int) -> StreamType:
        return StreamType(x.rows, x.channels, lanes, x.bounds.overall)

    @property
    def row_beats(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def beats(self) -> int:
        return self.rows * self.row_beats

    @property
    def width(self) -> int:
        return self.lanes * self.bounds.bits

    def with_lanes(self, lanes: int) -> StreamType:
        return replace(self, lanes=lanes)

    def __str__(self) -> str:
        bounds = self.bounds
        kind = f"{'int' if bounds.signed else 'uint'}{bounds.bits}"
        return (
            f"{self.rows} x {self.channels} codes from {bounds.min} to {bounds.max}, "
            f"in {self.beats} beat(s) of {self.lanes} x {kind}"
        )


@dataclass(frozen=True)
class Steps:
    """A stage's static schedule. It runs the same steps for every sample, at most one a cycle."""

    needs: Sequence[Array]
    """For each input and beat, the first step that waits for it."""
    frees: Sequence[Array]
    """For each input and beat, the last step that uses it."""
    emits: Array
    """For each output beat, the step that completes it. Beats of one step leave one a cycle."""

    @staticmethod
    def in_step(beats: int, inputs: int) -> Steps:
        """The schedule of a stage that gives one beat for each beat that it takes."""
        each = np.arange(beats)
        return Steps([each] * inputs, [each] * inputs, each)


@dataclass(frozen=True)
class StageEstimate:
    """The result of a stage's dry run."""

    resources: ResourceEstimate
    latency: int
    """The cycles from a step until the beat that it completes is offered."""
    slowest: float
    """The longest path between two registers, in nanoseconds."""


def estimate_counters(dp: Datapath, *lengths: int) -> None:
    """Add the resources of `Logic.loops` to the estimate."""
    for place, length in enumerate(n for n in lengths if n > 1):
        bits = (length - 1).bit_length()
        dp.resources.add(counter=bits, gate=2 + (place > 0), ff=bits + 1 + (place > 0))


def estimate_skid(resources: ResourceEstimate, stream: StreamType) -> None:
    resources.add(mux=stream.width, ff=stream.width + 1, gate=1)


@dataclass(eq=False)
class Stage(ABC):
    """A module with input streams and one output stream, which use AXI4-Stream's handshake.

    `valid` never depends on `ready`. Unless a subclass says otherwise, a stage is an elastic
    pipeline: while its output is stalled it runs on until its registers are full, and then lowers
    `ready`.
    """

    label: str
    fabric: Fabric
    inputs: list[StreamType]
    output: StreamType

    depth: int = field(default=0, kw_only=True)
    """The beats that its input buffer holds. If it has a buffer, its `ready` is registered."""
    layouts: dict[str, MemoryLayout] = field(default_factory=dict, kw_only=True)
    """The implementation of each of its memories, by role."""
    registers_ready: bool = field(default=False, init=False)
    """Whether it ends in a skid buffer of its own, so that all its enables are registers."""
    turn: Turn | None = field(default=None, init=False)
    """If it shares a multiplier, the only cycles in which it can take a step."""
    planned_turn: Turn | None = field(default=None, init=False)
    """If its reader shares one, the cycles in which the schedule puts its steps."""

    write_delay: ClassVar[int] = 1
    """The cycles from a beat's arrival in the buffer until it can be read."""

    @property
    def recovery(self) -> int:
        """The cycles for which its output must be empty before it can offer the next beat.

        With one, its enables do not depend on `ready`, so they are registers with no skid buffer.
        """
        return 0

    @property
    def kind(self) -> str:
        return type(self).__name__.removesuffix("Stage").lower()

    @property
    def multipliers(self) -> int:
        """The number of multiply-accumulate lanes."""
        return 0

    @property
    def step_count(self) -> int:
        return max(x.beats for x in (*self.inputs, self.output))

    @property
    def cycles(self) -> int:
        """The stage's shortest initiation interval."""
        return max(self.step_count, *(x.beats for x in (*self.inputs, self.output)))

    @cached_property
    def steps(self) -> Steps:
        return self.list_steps()

    @cached_property
    def estimate(self) -> StageEstimate:
        dp = Datapath(self.fabric)
        latency = self.describe(dp)
        dp.resources.add(gate=latency + len(self.inputs), ff=latency)
        return StageEstimate(dp.resources, latency, dp.slowest)

    @property
    def latency(self) -> int:
        return self.estimate.latency

    @cached_property
    def offers(self) -> Array:
        """For each output beat, the cycles from its step until it is offered."""
        emits = self.steps.emits
        return np.asarray(self.latency + np.arange(len(emits)) - np.searchsorted(emits, emits))

    @property
    def holds(self) -> Array:
        """For each output beat, the first step that stalls until the beat is taken."""
        emits = self.steps.emits
        following = np.append(emits, emits[0] + self.step_count)
        stalled = following[np.searchsorted(emits, emits, "right")]
        return np.asarray(stalled + self.latency - 1 - self.recovery)

    @property
    def resources(self) -> ResourceEstimate:
        return self.estimate.resources

    @property
    def memories(self) -> list[Memory]:
        return self.resources.memories

    @property
    def cost(self) -> Cost:
        """The cost of the logic, and of the memories that have a layout so far."""
        memories = Cost.total(layout.cost for layout in self.layouts.values())
        return Cost.of(self.resources.amounts, self.fabric.family) + memories

    def register_ready(self) -> None:
        self.registers_ready = True
        estimate_skid(self.estimate.resources, self.output)
        self.estimate.resources.add(gate=self.latency, ff=self.latency + 1)

    def list_steps(self) -> Steps:
        return Steps.in_step(self.output.beats, len(self.inputs))

    @abstractmethod
    def describe(self, dp: Datapath) -> int:
        """Describe the stage on `dp` and return its latency. With `dp.logic`, this builds it."""

    @property
    def remarks(self) -> list[str]:
        """What the header of its module says about this kind of stage."""
        return []

    @property
    def header(self) -> list[str]:
        """The comment above its module. A layer's name is the user's, so it is made harmless."""
        lines = [f"The {self.kind} stage of layer {identifier(self.label)}.", *self.remarks]
        lines += (f"i{n}: {x}." for n, x in enumerate(self.inputs))
        lines.append(f"o: {self.output}.")
        lines.append(
            f"Timing: {self.cycles} cycle(s) a sample, and a latency of {self.latency}, "
            f"for {self.fabric.mhz:g} MHz."
        )
        if self.registers_ready:
            lines.append("It ends in a skid buffer, and its enables are worked out a cycle ahead.")
        for memory in self.memories:
            place = _PLACES[self.layouts[memory.role].kind]
            copies = f", {memory.copies} times" if memory.copies > 1 else ""
            lines.append(
                f"Memory {memory.role}: {memory.depth} x {memory.width} bits in {place}{copies}."
            )
        return lines

    def build(self, logic: Logic) -> None:
        logic.header = self.header
        with logic.registering_ready(self.registers_ready, bool(self.recovery)):
            latency = self.describe(Datapath(self.fabric, logic))
        assert latency == self.latency, f"{latency} registers, but {self.latency} were planned"

    def operands(self, dp: Datapath) -> list[list[Num]]:
        words = [i.payload for i in dp.logic.i] if dp.logic else [None] * len(self.inputs)
        return [
            dp.lanes(word, x.lanes, x.bounds, f"i{n}")
            for n, (word, x) in enumerate(zip(words, self.inputs))
        ]

    def joined(self, dp: Datapath) -> Wire:
        """Join the inputs' handshakes, and return the `valid` of a step that reads them all."""
        if not (logic := dp.logic):
            return None
        valid = logic.wire(hdl.Cat(i.valid for i in logic.i).all(), name="valid")
        logic.m.d.comb += [i.ready.eq(valid & dp.moves[0]) for i in logic.i]
        return valid

    def finish(self, dp: Datapath, valid: Wire, lanes: Sequence[Num]) -> int:
        """Register the lanes and drive the output with them. Returns the latency."""
        lanes, latency = dp.results(lanes)
        if logic := dp.logic:
            word = hdl.Cat(fit(x.wire, shape_of(self.output.bounds)) for x in lanes)
            offered = dp.connect(valid, latency, logic.ahead(logic.o.ready))
            logic.m.d.comb += [logic.o.payload.eq(word), logic.o.valid.eq(offered)]
        return latency
