"""An element emitter whose tensors may be rings of lines in scratch memory."""

from collections.abc import Mapping
from typing import NamedTuple

from hwexport.ir.graph import Value
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.groups import FusionGroup
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.routine import Buffer, Routine


class LineRing(NamedTuple):
    start: Buffer
    lines: int
    length: int
    """The elements of a line."""


class RingEmitter(LaneEmitter):
    def __init__(
        self, group: FusionGroup, routine: Routine, rings: Mapping[Value, LineRing]
    ) -> None:
        super().__init__(group, routine)
        self._rings = rings

    def address(self, x: Value, index: Index) -> Buffer:
        """Where an element lies, by its row-major index. The rest of its line follows it."""
        size = x.bounds.dtype.itemsize
        ring = self._rings.get(x)
        if not ring:
            return self.routine.tensor(x) + index * size
        line, within = divmod(index, ring.length)
        slot = divmod(line, ring.lines)[1] if ring.lines > 1 else self.zero
        return ring.start + (slot * ring.length + within) * size

    def _flat(self, x: Value, index: Index) -> Int:
        at = self.address(x, index.clamped(0, x.size - 1))
        return self.routine.read(at, self.zero, x.bounds.dtype, x.bounds.min, x.bounds.max)

    def store_result(self, row: Index, channel: Index) -> None:
        y = self.group.result
        at = self.address(y, row * y.channels + channel)
        self.routine.write(at, self.zero, y.bounds.dtype, self.at(y, row, channel))
