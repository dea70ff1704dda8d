"""The base classes of kernel stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Node
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import QUAD, Opcode, Ref
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.profiles import Profile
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
    can_chain = True
    """Whether the stage can share a kernel with others."""
    shared_words = 0
    """The shared memory that it uses. It puts a barrier before its first store there."""
    shuffles = False
    """Whether it shuffles within subgroups."""
    has_barriers = False
    """Whether an invocation loads from the arena what others of its workgroup have stored."""
    repetition: Repetition | None = None

    @property
    def macs(self) -> int:
        return sum(map(macs, self.group.nodes))

    def is_small(self, profile: Profile, dispatch_cost: float) -> bool:
        """Whether it loses less time in the single workgroup of a chain than a dispatch costs."""
        serial_penalty = (self.workgroups - profile.waves(self.workgroups)) * self.cost
        return self.can_chain and serial_penalty < dispatch_cost

    @abstractmethod
    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        """Emit the code of the workgroup with this index."""


class SumStage(KernelStage):
    """A stage in which each invocation accumulates `node` for a tile of rows by channels."""

    node: Node
    schedule: Schedule


class RowCells(NamedTuple):
    """Cells of the group's result: those of one row from `plane` on, to store if `in_range`."""

    row: Index
    in_range: Ref | None
    plane: Index
    cells: list[list[Ref]]


def tile_channels(group: FusionGroup, first: Index, count: int) -> list[Index]:
    """Adjacent channels, clamped to the last channel of the group's result."""
    return [(first + i).clamped(0, group.result.channels - 1) for i in range(count)]


def epilogue(
    emitter: ElementEmitter, node: Node, row: Index, plane: Index, sums: Sequence[Int]
) -> list[list[Ref]]:
    """The cells of the group's result from `plane` on, given the sums of `node` for them."""
    result = Packing.of(emitter.group.result)
    for channel, total in zip(tile_channels(emitter.group, plane * result.lanes, len(sums)), sums):
        emitter.provide(node.output, row, channel, total)
    count = min(ceil_div(len(sums), result.lanes), result.planes)
    return [emitter.result_cell(row, plane + i) for i in range(count)]


def store_rows(emitter: ElementEmitter, rows: Sequence[RowCells]) -> None:
    """Store the results of a register tile."""
    builder = emitter.builder
    first, *others = rows
    zero = emitter.memory.zero_after([word for row in rows for cell in row.cells for word in cell])
    if zero and first.in_range:
        is_zero = builder.condition(Opcode.EQUAL, zero, builder.constant(0))
        first = first._replace(in_range=builder.both(first.in_range, is_zero))
    elif zero:
        first.cells[0][0] = builder.compute(Opcode.XOR, first.cells[0][0], zero)
    for row in first, *others:
        _store_row(emitter, *row)


def _store_row(
    emitter: ElementEmitter,
    row: Index,
    in_range: Ref | None,
    plane: Index,
    cells: Sequence[Sequence[Ref]],
) -> None:
    """A whole block of the layout takes one store."""
    layout = emitter.layout(emitter.group.result)
    aligned = all(k % QUAD == 0 for k in (plane.offset, *(factor for _, factor in plane.terms)))
    step = QUAD if layout.blocked and aligned else 1
    count = ceil_div(layout.planes, step)
    with emitter.builder.when(in_range):
        for i in range(0, len(cells), step):
            at, _ = divmod(plane + i, step)
            words = [word for cell in cells[i : i + step] for word in cell]
            with emitter.builder.when(at.inside(count)):
                emitter.store(row, at.clamped(0, count - 1) * step, words)
