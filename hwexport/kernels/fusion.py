"""Operator fusion: cuts an integer graph into fusion groups.

Fusion decides which tensors are stored. Each stored tensor gets a group, which computes all other
values that it needs inline. A cheap node may therefore belong to several groups.

The cost of an inline value is the number of nodes that are evaluated for one of its elements.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.traits import Trait
from hwexport.kernels.groups import (
    FUSION_KINDS,
    FusionGroup,
    FusionKind,
    is_row_reduction,
    is_view,
    view_source,
)
from hwexport.kernels.strides import StridedView, strided_view

_MAX_INLINE_COST = 64
_MAX_RECOMPUTED_COST = 8
_MAX_EPILOGUE_NODES = 8
_SHORT_ROW = 256
_MANY_ROWS = 64
_FEWEST_PATCH_ROWS = 16


def partition(graph: Graph) -> list[FusionGroup]:
    """The fusion groups, in an order in which they can run."""
    stored = _stored_values(graph)
    groups = []
    position = {node: index for index, node in enumerate(graph.nodes)}
    for last in (node for node in graph.nodes if node.outputs[0] in stored):
        nodes = {last}
        reads = dict[Value, None]()
        pending = list(last.inputs)
        while pending:
            if (x := pending.pop()) in stored:
                reads[x] = None
            elif (node := graph.producers[x]) not in nodes:
                nodes.add(node)
                pending += node.inputs
        ordered = tuple(sorted(nodes, key=position.__getitem__))
        used = graph.used_outputs(last) if FUSION_KINDS[last.op] is FusionKind.SCAN else []
        scan_results = tuple(y for _, y in used)
        groups.append(FusionGroup(last.outputs[0], ordered, tuple(reads), scan_results))
    return groups


def _stored_values(graph: Graph) -> set[Value]:
    stored = {view_source(graph, x) for x in _must_be_stored(graph)}
    ends, epilogue_nodes = _epilogues(graph, stored)
    stored |= ends
    # The evaluations behind one element of each value. Those at the same position are shared.
    evaluations: dict[Value, set[Hashable]] = {}
    # Values that contain a row reduction, which is cheap only if it runs once for each row.
    row_reduced: set[Value] = set()
    for node in graph.nodes:
        kind = FUSION_KINDS[node.op]
        if kind is FusionKind.SCAN:
            continue
        moves = node.op.has(Trait.MOVEMENT) and not is_view(node)
        reindexes = moves or kind is FusionKind.INLINE_LOOP
        fused_reduction = _is_fused_row_reduction(node)
        inline = [x for x in node.inputs if view_source(graph, x) not in stored]
        cost = len(set().union(*(evaluations[x] for x in inline)))
        for x in inline:
            if x in row_reduced:
                recomputed = (reindexes and not fused_reduction) or node in epilogue_nodes
            else:  # each loop over the row would compute it again
                recomputed = fused_reduction and graph.uses(x) > 1 and cost > _MAX_RECOMPUTED_COST
            if recomputed or (cost > _MAX_INLINE_COST and node not in epilogue_nodes):
                stored.add(view_source(graph, x))
        inline = [x for x in inline if view_source(graph, x) not in stored]
        parts = {(node, part) if reindexes else part for x in inline for part in evaluations[x]}
        evaluations[node.output] = {node, *parts}
        if fused_reduction or row_reduced.intersection(inline):
            row_reduced.add(node.output)
    costly = {x for x, parts in evaluations.items() if len(parts) > _MAX_RECOMPUTED_COST}
    return stored | _shared_between_groups(graph, stored, row_reduced | costly)


def _must_be_stored(graph: Graph) -> Iterator[Value]:
    """The ports, and the tensors that a specialised stage reads or writes in memory."""
    yield from (*graph.inputs, *graph.outputs)
    for node in graph.nodes:
        match FUSION_KINDS[node.op]:
            case FusionKind.WINDOW:
                yield node.inputs[0]
            case FusionKind.MATMUL:
                for x in node.inputs:
                    yield (strided_view(graph, x) or StridedView.plain(x)).source
            case FusionKind.SCAN:
                yield from (*node.inputs, *node.outputs)
        if _gathers_patches(node):
            yield node.inputs[0]
            source = graph.producers.get(view_source(graph, node.inputs[0]))
            if source and isinstance(source.op, Concat):  # what it pads may have other readers
                yield from (x for x in source.inputs if graph.uses(view_source(graph, x)) > 1)


def _gathers_patches(node: Node) -> bool:
    """Whether it reads each of many rows several times, so that inline work would be repeated."""
    op = node.op
    if not isinstance(op, Take):
        return False
    rows = node.inputs[0].shape[op.axis]
    overlaps = bool((op.indices[1:] < op.indices[:-1]).any())
    return overlaps and rows >= _FEWEST_PATCH_ROWS and len(op.indices) >= 2 * rows


def _epilogues(graph: Graph, stored: set[Value]) -> tuple[set[Value], set[Node]]:
    """The last value of each reduction's epilogue, and the nodes of all epilogues.

    An epilogue is the chain of pointwise nodes after a reduction, such as a bias and a rescale, in
    which each node is the only consumer of the one before.
    """
    ends = set()
    claimed = set()
    for node in reversed(graph.nodes):
        if not node.op.has(Trait.REDUCTION) or _is_fused_row_reduction(node):
            continue
        x = node.output
        for _ in range(_MAX_EPILOGUE_NODES):
            user = None if x in stored else graph.sole_consumer(x)
            if not user or not (user.op.has(Trait.POINTWISE) or is_view(user)):
                break
            if user in claimed or user.output.size != x.size:
                break
            claimed.add(user)
            x = user.output
        ends.add(view_source(graph, x))
    return ends, claimed


def _is_fused_row_reduction(node: Node) -> bool:
    """Whether the invocation that uses a row's reduction also computes it, as in a softmax."""
    return is_row_reduction(node) and (
        node.inputs[0].channels <= _SHORT_ROW or node.output.rows >= _MANY_ROWS
    )


def _shared_between_groups(graph: Graph, stored: set[Value], costly: set[Value]) -> set[Value]:
    """The costly values that more than one group would compute."""
    users: dict[Value, set[Value]] = defaultdict(set)  # the results of the groups that need a value
    found = set()
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        if y in costly and len(users[y]) > 1 and not is_view(node):
            found.add(y)
        for x in node.inputs:
            users[x] |= {y} if y in stored or y in found else users[y]
    return found
