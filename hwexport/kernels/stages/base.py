"""What every kind of kernel looks like from outside."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hwexport.ir.cost import macs
from hwexport.ir.graph import Node
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Id
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.storage import Packing


@dataclass(frozen=True, eq=False)
class Repetition:
    """Neighbouring stages that share one run `count` times over, as a group."""

    count: int


class KernelStage(ABC):
    """The work of one step, as workgroups that do not depend on each other."""

    step: FusionGroup
    groups: int
    cost: float
    """Of one workgroup, in the profile's units."""
    uses_shared_memory = False
    has_barriers = False
    """It reads what other invocations of its workgroup have stored."""
    repetition: Repetition | None = None

    @property
    def macs(self) -> int:
        return sum(map(macs, self.step.nodes))

    @abstractmethod
    def emit(self, code: Elements, group: Index) -> None:
        """Write the code of one workgroup."""


class SumStage(KernelStage):
    """An invocation ends with the sums of `node` for a tile of rows by channels."""

    node: Node
    schedule: Schedule

    def channels(self, tile: Index, count: int) -> list[Index]:
        """Those past the last channel repeat it."""
        last = self.step.result.channels - 1
        return [(tile * self.schedule.channels + t).clamped(0, last) for t in range(count)]

    def finish_row(
        self, code: Elements, row: Index, wanted: Id | None, tile: Index, sums: Sequence[Int]
    ) -> None:
        """Take the sums through the rest of the step, and store the results."""
        result = Packing.of(self.step.result)
        m = code.builder
        share = self.schedule.channels // result.lanes
        for channel, total in zip(self.channels(tile, len(sums)), sums):
            code.provide(self.node.output, row, channel, total)
        planes = [tile * share + i for i in range(min(share, result.planes))]
        cells = [code.result_cell(row, plane) for plane in planes]
        with m.when(wanted):
            for plane, cell in zip(planes, cells):
                with m.when(plane.inside(result.planes)):
                    code.store(row, plane.clamped(0, result.planes - 1), cell)
