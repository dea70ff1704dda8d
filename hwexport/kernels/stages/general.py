"""The stage for everything but convolutions and pools."""

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Value
from hwexport.ir.ops.reductions import Reduce
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.costs import GROUP
from hwexport.kernels.groups import FusionGroup, is_row_reduction, is_view
from hwexport.kernels.profiles import Profile
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.storage import Packing

_ELEMENT = 8
_PLANES = 4


def _of_whole_rows(step: FusionGroup) -> list[Value]:
    """The values of one channel that a row of the result needs the same row of."""
    in_row = {step.result}
    for node in reversed(step.nodes):
        keeps = node.op.has(Trait.POINTWISE) or is_view(node) or is_row_reduction(node)
        if keeps and node.output in in_row:
            in_row.update(node.inputs)
    return [n.output for n in step.nodes if n.output in in_row and n.output.channels == 1]


class GeneralStage(KernelStage):
    """An invocation computes a few cells of a row, or all of it if it is reduced on the way."""

    def __init__(self, step: FusionGroup, profile: Profile) -> None:
        self.step = step
        y = Packing.of(step.result)
        workgroup = profile.workgroup
        self._row_blocks = ceil_div(y.rows, workgroup) if y.rows >= 4 * workgroup else 0
        """With enough rows to fill them, workgroups keep to the same planes."""
        few = max(d for d in divisors(y.planes) if d <= _PLANES) if self._row_blocks else 1
        self._planes = y.planes if any(map(is_row_reduction, step.nodes)) else few
        self._chunks = y.planes // self._planes
        self.groups = self._row_blocks * self._chunks or ceil_div(y.rows * self._chunks, workgroup)
        sizes = (
            max(x.size for x in (n.output, *n.inputs * isinstance(n.op, Reduce)))
            for n in step.nodes
        )
        elements = sum(max(size, step.result.size) for size in sizes) / (y.rows * self._chunks)
        self.cost = GROUP + elements * (_ELEMENT + profile.load_cost / y.lanes)

    def emit(self, code: Elements, group: Index) -> None:
        rows = self.step.result.rows
        memory = code.memory
        if self._row_blocks:
            block, chunk = divmod(group, self._chunks)
            row = block * memory.workgroup + memory.lane
            wanted = row.inside(rows)
        else:
            cell = group * memory.workgroup + memory.lane
            wanted = cell.inside(rows * self._chunks)
            chunk, row = divmod(cell.clamped(0, rows * self._chunks - 1), rows)
        for value in _of_whole_rows(self.step):
            code.at(value, row, code.zero)  # once, ahead of the loops that use it
        with repeat(code.builder, self._planes) as i:
            plane = chunk * self._planes + i
            words = code.result_cell(row, plane)
            with code.builder.when(wanted):
                code.store(row, plane, words)
