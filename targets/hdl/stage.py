"""What the planner knows of every stage, without elaborating it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Value
from hwexport.targets.hdl.logic import Logic


@dataclass(frozen=True, eq=False)
class Link:
    """A stream. It carries a tensor row by row, `lanes` channels a beat, the first one lowest.

    A row starts on a new beat. The spare lanes of its last beat hold anything.
    """

    rows: int
    channels: int
    lanes: int
    bounds: Bounds

    @staticmethod
    def of(x: Value, lanes: int) -> Link:
        return Link(x.rows, x.channels, lanes, x.bounds.overall)

    @property
    def planes(self) -> int:
        """The beats of one row."""
        return -(-self.channels // self.lanes)

    @property
    def beats(self) -> int:
        return self.rows * self.planes

    @property
    def width(self) -> int:
        return self.lanes * self.bounds.bits

    def with_lanes(self, lanes: int) -> Link:
        return replace(self, lanes=lanes)


@dataclass(frozen=True)
class Jobs:
    """A stage works through the same jobs for every sample, one after the other."""

    count: int
    needs: Sequence[Array]
    """For each input and job, the last beat that must have come before the job starts."""
    emits: Array
    delays: Array | int
    """For each output beat, its job and the cycles from the start of that job."""
    duration: int = 1
    keeps: Array | None = None
    """In a stage with a buffer, the oldest beat that each job, or a later one, reads."""

    @staticmethod
    def in_step(beats: int, inputs: int, latency: int) -> Jobs:
        """A beat out for each beat in."""
        each = np.arange(beats)
        return Jobs(beats, [each] * inputs, each, latency)


@dataclass(frozen=True)
class Cost:
    """An estimate for a fabric of 6-input LUTs, 18 by 25 multipliers and 18-kbit block RAMs."""

    lut: float = 0
    ff: float = 0
    dsp: float = 0
    bram_kbit: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other))))

    def __mul__(self, count: float) -> Cost:
        return Cost(*(a * count for a in astuple(self)))

    @staticmethod
    def of_memory(depth: int, width: int, writable: bool) -> Cost:
        shapes = [(512 << n, w) for n, w in enumerate((36, 18, 9, 4, 2, 1))]
        blocks = min(math.ceil(depth / d) * math.ceil(width / w) for d, w in shapes)
        luts = math.ceil(depth / 64) * width * (1.4 if writable else 1)
        if depth == 1 and not writable:
            return Cost()
        return (
            Cost(lut=luts, ff=width)
            if luts < blocks * (90 if writable else 130)
            else Cost(bram_kbit=18 * blocks)
        )

    @staticmethod
    def of_product(a: int, b: int) -> Cost:
        if min(a, b) < 2 or a + b < 9:
            return Cost(lut=a * b, ff=a + b)
        return Cost(dsp=math.ceil((max(a, b) - 1) / 24) * math.ceil((min(a, b) - 1) / 17))


@dataclass(eq=False)
class Stage(ABC):
    """Streams follow AXI4-Stream's handshake. No stage lets its `valid` depend on `ready`."""

    label: str
    inputs: list[Link]
    output: Link

    paced: ClassVar[bool] = False
    """It can wait without holding anyone up, so its jobs are planned evenly over the interval."""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def multipliers(self) -> int:
        """Its lanes of products with weights."""
        return 0

    @cached_property
    def jobs(self) -> Jobs:
        return self.list_jobs()

    @property
    def cycles(self) -> int:
        """The least interval between samples."""
        return max(
            self.jobs.count * self.jobs.duration, *(x.beats for x in (*self.inputs, self.output))
        )

    @abstractmethod
    def list_jobs(self) -> Jobs: ...

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def build(self, logic: Logic) -> None: ...
