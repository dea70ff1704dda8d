"""The stage for a fusion group that has only inline nodes: pointwise, movement and `Reduce`."""

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Node, Value
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.costs import WORKGROUP_COST
from hwexport.kernels.groups import FUSION_KINDS, FusionGroup, FusionKind, is_row_reduction, is_view
from hwexport.kernels.profiles import Profile
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.storage import Packing

_ELEMENT_COST = 8
_MAX_PLANES = 4


def _row_invariants(group: FusionGroup) -> list[Value]:
    """The one-channel values that a whole row of the result shares, such as a softmax's sum."""
    in_row = {group.result}
    for node in reversed(group.nodes):
        keeps = node.op.has(Trait.POINTWISE) or is_view(node) or is_row_reduction(node)
        if keeps and node.output in in_row:
            in_row.update(node.inputs)
    return [n.output for n in group.nodes if n.output in in_row and n.output.channels == 1]


def _evaluations(node: Node) -> int:
    """The elements that a node computes or, if it is a loop, reads."""
    is_loop = FUSION_KINDS[node.op] is FusionKind.INLINE_LOOP
    return node.inputs[0].size if is_loop else node.output.size


class GeneralStage(KernelStage):
    """An invocation computes up to four cells of a row, or all if the group reduces rows."""

    def __init__(self, group: FusionGroup, profile: Profile) -> None:
        self.group = group
        y = Packing.of(group.result)
        size = profile.workgroup_size
        self._by_rows = y.rows >= 4 * size
        """With enough rows, all invocations of a workgroup compute the same planes."""
        if any(map(is_row_reduction, group.nodes)):
            self._planes = y.planes
        elif self._by_rows:
            self._planes = max(d for d in divisors(y.planes) if d <= _MAX_PLANES)
        else:
            self._planes = 1
        self._chunks = y.planes // self._planes
        invocations = y.rows * self._chunks
        if self._by_rows:
            self.workgroups = ceil_div(y.rows, size) * self._chunks
        else:
            self.workgroups = ceil_div(invocations, size)
        elements = sum(max(_evaluations(node), group.result.size) for node in group.nodes)
        per_element = _ELEMENT_COST + profile.load_cost / y.lanes
        self.cost = WORKGROUP_COST + elements / invocations * per_element

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        rows = self.group.result.rows
        memory = emitter.memory
        if self._by_rows:
            block, chunk = divmod(workgroup, self._chunks)
            row = block * memory.workgroup_size + memory.invocation
            in_range = row.inside(rows)
        else:
            index = workgroup * memory.workgroup_size + memory.invocation
            in_range = index.inside(rows * self._chunks)
            chunk, row = divmod(index.clamped(0, rows * self._chunks - 1), rows)
        for value in _row_invariants(self.group):
            emitter.at(value, row, emitter.zero)  # hoisted out of the loops that use it
        with repeat(emitter.builder, self._planes) as i:
            plane = chunk * self._planes + i
            words = emitter.result_cell(row, plane)
            with emitter.builder.when(in_range):
                emitter.store(row, plane, words)
