"""The stage for a fusion group that has only inline nodes: pointwise, movement and `Reduce`."""

import math

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Node, Value
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.ir import QUAD, Ref
from hwexport.kernels.codegen.teams import Team
from hwexport.kernels.costs import WORKGROUP_COST
from hwexport.kernels.groups import FUSION_KINDS, FusionGroup, FusionKind, is_row_reduction, is_view
from hwexport.kernels.profiles import Profile
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.storage import Packing

_ELEMENT_COST = 8
_SHUFFLE_COST = 12
_EXCHANGE_COST = 40
"""The costs of halving a team's parts of a total, by a shuffle and through shared memory."""
_MAX_PLANES = 4


def row_invariants(group: FusionGroup) -> list[Value]:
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


def _length(node: Node) -> int:
    """The iterations of a `Reduce`'s loop."""
    (x,) = node.inputs
    unrolled = Packing.of(x).lanes if is_row_reduction(node) else 1
    return ceil_div(x.size // node.output.size, unrolled)


class GeneralStage(KernelStage):
    """An invocation computes up to four cells of a row, or all if the group reduces rows.

    On a GPU a team can take the invocation's place. Its members share the loop of each `Reduce`,
    and then the cells.
    """

    def __init__(self, group: FusionGroup, profile: Profile) -> None:
        self.group = group
        self._profile = profile
        y = Packing.of(group.result)
        size = profile.workgroup_size
        self._by_rows = y.rows >= 4 * size and not profile.wide_loads
        """With enough rows, all invocations of a workgroup compute the same planes."""
        self._whole_rows = any(map(is_row_reduction, group.nodes))
        if self._whole_rows:
            self._planes = y.planes
        elif self._by_rows:
            self._planes = max(d for d in divisors(y.planes) if d <= _MAX_PLANES)
        else:
            self._planes = 1
        self._chunks = y.planes // self._planes
        self._invariants = row_invariants(group)
        self._loops = [
            node
            for node in group.nodes
            if FUSION_KINDS[node.op] is FusionKind.INLINE_LOOP
            and (node.output in self._invariants or not self._whole_rows)
        ]
        """The nodes whose loops a team can share."""
        longest = max(map(_length, self._loops), default=1) if profile.teams else 1
        self._team = min((n for n in divisors(size) if n < 2 * longest), key=self._time)
        self.workgroups = self._workgroups(self._team)
        self.cost = self._cost(self._team)
        self.shuffles = 1 < self._team <= (profile.traits.subgroup or 0)
        if self._team > 1 and not self.shuffles:
            self.shared_words = 2 * size

    def _workgroups(self, team: int) -> int:
        size = self._profile.workgroup_size
        rows = self.group.result.rows
        if self._by_rows:
            return ceil_div(rows, size) * self._chunks
        return ceil_div(rows * self._chunks * team, size)

    def _cost(self, team: int) -> float:
        profile = self._profile
        result = self.group.result
        lanes = Packing.of(result).lanes
        per_element = (_ELEMENT_COST + profile.load_cost / lanes) / (result.rows * self._chunks)
        cost: float = WORKGROUP_COST + ceil_div(self._planes, team) * profile.latency
        for node in self.group.nodes:
            elements = max(_evaluations(node), result.size)
            is_shared = self._whole_rows or elements > result.size
            cost += elements * per_element / (team if is_shared else 1)
        rounds = math.log2(team)
        exchange = _SHUFFLE_COST if team <= (profile.traits.subgroup or 0) else _EXCHANGE_COST
        for node in self._loops:
            cost += ceil_div(_length(node), team) * profile.latency
            cost += rounds * exchange * (1 if self._whole_rows else lanes)
        return cost

    def _time(self, team: int) -> float:
        return self._profile.waves(self._workgroups(team)) * self._cost(team)

    def _locate(self, emitter: ElementEmitter, index: Index) -> tuple[Index, Index, Ref | None]:
        """The row and the chunk of planes of the invocation or team with this index."""
        layout = emitter.layout(self.group.result)
        near = QUAD if layout.blocked and not self._whole_rows else 1
        shape = ceil_div(self._chunks, near), layout.rows, near
        # A tensor that outgrows a binding is bound in bands of whole rows.
        tensors = *self.group.reads, self.group.result
        is_banded = any(emitter.layout(x).interleaved for x in tensors)
        if is_banded or self._chunks % near:
            shape = 1, layout.rows, self._chunks
        count = math.prod(shape)
        outer, row, inner = index.clamped(0, count - 1).unravel(shape)
        return row, outer * near + inner, index.inside(count)

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder
        memory = emitter.memory
        member = emitter.zero
        if self._by_rows:
            block, chunk = divmod(workgroup, self._chunks)
            row = block * memory.workgroup_size + memory.invocation
            in_range = row.inside(self.group.result.rows)
        else:
            number = memory.invocation
            if self._team > 1:
                number, member = memory.grid_position(self._team)
            index = workgroup * (memory.workgroup_size // self._team) + number
            row, chunk, in_range = self._locate(emitter, index)
        if self._team > 1:
            emitter.team = Team(memory, self._team, 1, member, self.shuffles)
        for value in self._invariants:
            emitter.at(value, row, emitter.zero)  # hoisted out of the loops that use it
        if self._whole_rows:
            emitter.team = None
        with repeat(builder, ceil_div(self._planes, self._team)) as i:
            own = i * self._team + member
            plane = chunk * self._planes + own.clamped(0, self._planes - 1)
            words = emitter.result_cell(row, plane)
            with builder.when(builder.both(in_range, own.inside(self._planes))):
                emitter.store(row, plane, words)
