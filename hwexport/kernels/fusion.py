"""Decides which tensors are stored. The step for each computes the rest inline."""

from collections import defaultdict
from collections.abc import Hashable

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.traits import Trait
from hwexport.kernels.groups import FusionGroup, is_row_reduction, is_view, underlying
from hwexport.kernels.strides import Strides, strides_of

_MAX_INLINE_COST = 64
_MAX_REPEATED_COST = 8
_MAX_EPILOGUE = 8
_SHORT_ROW = 256


def _epilogue_ends(graph: Graph, stored: set[Value]) -> tuple[set[Value], set[Node]]:
    """Follow each sum through the pointwise nodes that only it feeds."""
    ends = set()
    claimed = set()
    for node in reversed(graph.nodes):
        if not node.op.has(Trait.REDUCTION) or _stays_in_row(node):
            continue
        x = node.output
        for _ in range(_MAX_EPILOGUE):
            user = None if x in stored else graph.sole_consumer(x)
            if not user or not (user.op.has(Trait.POINTWISE) or is_view(user)):
                break
            if user in claimed or user.output.size != x.size:
                break
            claimed.add(user)
            x = user.output
        ends.add(underlying(graph, x))
    return ends, claimed


def _stays_in_row(node: Node) -> bool:
    """A reduction that one invocation does for itself, as in a softmax."""
    return is_row_reduction(node) and (
        node.inputs[0].channels <= _SHORT_ROW or node.output.rows >= 64
    )


def _stored_values(graph: Graph) -> set[Value]:
    windowed = (n.inputs[0] for n in graph.nodes if isinstance(n.op, Conv | Pool))
    matrices = (x for n in graph.nodes if isinstance(n.op, MatMul) for x in n.inputs)
    factors = ((strides_of(graph, x) or Strides.plain(x)).source for x in matrices)
    stored = {underlying(graph, x) for x in (*graph.inputs, *graph.outputs, *windowed, *factors)}
    loops = (n for n in graph.nodes if n.op.has(Trait.LOOP))
    stored |= {underlying(graph, x) for node in loops for x in (*node.inputs, *node.outputs)}
    ends, epilogues = _epilogue_ends(graph, stored)
    stored |= ends
    code: dict[Value, set[Hashable]] = {}  # an operand at one position is computed once
    reduced: set[Value] = set()  # what is cheap only while the row stays the same
    for node in (node for node in graph.nodes if not node.op.has(Trait.LOOP)):
        moves = (node.op.has(Trait.MOVEMENT) or isinstance(node.op, Reduce)) and not is_view(node)
        inline = [x for x in node.inputs if underlying(graph, x) not in stored]
        cost = len(set().union(*(code[x] for x in inline)))
        for x in inline:
            if x in reduced:
                spoils = (moves and not _stays_in_row(node)) or node in epilogues
            else:  # each loop over the row would compute it again
                spoils = _stays_in_row(node) and graph.uses(x) > 1 and cost > _MAX_REPEATED_COST
            if spoils or (cost > _MAX_INLINE_COST and node not in epilogues):
                stored.add(underlying(graph, x))
        inline = [x for x in inline if underlying(graph, x) not in stored]
        parts = {(node, part) if moves else part for x in inline for part in code[x]}
        code[node.output] = {node, *parts}
        if _stays_in_row(node) or reduced.intersection(inline):
            reduced.add(node.output)
    long = {x for x, parts in code.items() if len(parts) > _MAX_REPEATED_COST}
    return stored | _wanted_twice(graph, stored, reduced | long)


def _wanted_twice(graph: Graph, stored: set[Value], costly: set[Value]) -> set[Value]:
    """The costly values that more than one step would compute."""
    steps: dict[Value, set[Value]] = defaultdict(set)
    found = set()
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        if y in costly and len(steps[y]) > 1 and not is_view(node):
            found.add(y)
        for x in node.inputs:
            steps[x] |= {y} if y in stored or y in found else steps[y]
    return found


def partition(graph: Graph) -> list[FusionGroup]:
    stored = _stored_values(graph)
    steps = []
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
        used = graph.used_outputs(last) if last.op.has(Trait.LOOP) else []
        steps.append(FusionGroup(last.outputs[0], ordered, tuple(reads), tuple(y for _, y in used)))
    return steps
