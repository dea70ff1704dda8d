"""Tasks, which are the units of scheduling, and the tensors that pass between them.

A tensor is a sequence of pixels, each a vector of channels. A task works in steps. Each step reads
a range of each input's pixels, and writes an equal share of each output's.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Graph, Value


@dataclass(eq=False)
class StoredTensor:
    """In memory, a code is unsigned: `offset` is subtracted. A wide one is cut into planes."""

    pixels: int
    channels: int
    lo: int
    hi: int
    """The range of its codes, and of the padding that its readers add."""

    @staticmethod
    def of(x: Value) -> "StoredTensor":
        return StoredTensor(x.rows, x.channels, x.bounds.min, x.bounds.max)

    def planes(self, bits: int) -> int:
        return ceil_div(width(self.lo, self.hi), bits)

    def offset(self, bits: int) -> int:
        return -(1 << self.planes(bits) * bits - 1) if self.lo < 0 else 0

    def pitch(self, lanes: int, bits: int) -> int:
        """The words of one pixel. The planes of `lanes` channels follow each other, low first."""
        return ceil_div(self.channels, lanes) * self.planes(bits)


@dataclass(eq=False)
class Task:
    label: str
    inputs: list[StoredTensor]
    outputs: list[StoredTensor]
    steps: int

    def reads(self, index: int) -> tuple[Array, Array]:
        """For each step, the first pixel of an input that it reads, and the end of that range."""
        edges = np.arange(self.steps + 1) * (self.inputs[index].pixels // self.steps)
        return edges[:-1], edges[1:]

    @cached_property
    def windows(self) -> list[tuple[Array, Array]]:
        """For each input, and each count of finished steps: the first pixel that is still needed,
        and the end of those that have been read."""
        found = []
        for index, x in enumerate(self.inputs):
            starts, ends = self.reads(index)
            needed = np.minimum.accumulate(np.append(starts, x.pixels)[::-1])[::-1]
            found.append((needed, np.maximum.accumulate(np.append(0, ends))))
        return found


@dataclass(eq=False)
class Transfer(Task):
    """Receives an input port's sample, or sends an output port's. It overlaps with the rest."""

    port: int
    front: Graph | None = None
    """What each step of an input passes through on its way in."""


@dataclass(eq=False)
class FunctionTask(Task):
    """Nodes that the engine cannot run. They get dataflow stages, for which a step is a sample."""

    graph: Graph
    picks: Array | None = field(default=None)
    """For a gather of whole slices, the one that each step copies."""

    def reads(self, index: int) -> tuple[Array, Array]:
        if self.picks is None:
            return super().reads(index)
        size = self.graph.inputs[0].rows
        return self.picks * size, (self.picks + 1) * size
