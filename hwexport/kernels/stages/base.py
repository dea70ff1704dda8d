"""The base classes of kernel stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hwexport.ir.cost import macs
from hwexport.ir.graph import Node
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Ref
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.storage import Packing


@dataclass(frozen=True, eq=False)
class Repetition:
    """A loop on the host: adjacent stages that share this object run in order, `count` times."""

    count: int


class KernelStage(ABC):
    """Computes one fusion group, as `workgroups` independent workgroups."""

    group: FusionGroup
    workgroups: int
    cost: float
    """The estimated cost of one workgroup, in the profile's units."""
    uses_shared_memory = False
    has_barriers = False
    """Whether an invocation loads from the arena what others of its workgroup have stored."""
    repetition: Repetition | None = None

    @property
    def macs(self) -> int:
        return sum(map(macs, self.group.nodes))

    @abstractmethod
    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        """Emit the code of the workgroup with this index."""


class SumStage(KernelStage):
    """A stage in which each invocation accumulates `node` for a tile of rows by channels."""

    node: Node
    schedule: Schedule

    def channels(self, tile: Index, count: int) -> list[Index]:
        """The first `count` channels of a tile, clamped to the result's last channel."""
        last = self.group.result.channels - 1
        return [(tile * self.schedule.channels + t).clamped(0, last) for t in range(count)]

    def finish_row(
        self,
        emitter: ElementEmitter,
        row: Index,
        in_range: Ref | None,
        tile: Index,
        sums: Sequence[Int],
    ) -> None:
        """Apply the group's epilogue to one row of sums, and store it where `in_range` holds."""
        result = Packing.of(self.group.result)
        builder = emitter.builder
        tile_planes = self.schedule.channels // result.lanes
        for channel, total in zip(self.channels(tile, len(sums)), sums):
            emitter.provide(self.node.output, row, channel, total)
        planes = [tile * tile_planes + i for i in range(min(tile_planes, result.planes))]
        cells = [emitter.result_cell(row, plane) for plane in planes]
        with builder.when(in_range):
            for plane, cell in zip(planes, cells):
                with builder.when(plane.inside(result.planes)):
                    emitter.store(row, plane.clamped(0, result.planes - 1), cell)
