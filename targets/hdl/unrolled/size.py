"""Counts a graph's operations, to decide whether it is small enough to unroll."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.pointwise import Lookup, Rescale, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.rtl.csd import csd_digit_counts

MAX_OPERATIONS = 1 << 15
_ENTRIES_PER_OPERATION = 64
_LUTS_PER_BIT = 0.25

OPERATION_RULES = Rules[Callable[[Graph, Node], int]]("The count of unrolled operations")


def operations(graph: Graph) -> int:
    """Products with nonzero weights, plus the elements of the inputs and of the other nodes."""
    nodes = sum(OPERATION_RULES[node.op](graph, node) for node in graph.nodes)
    return nodes + sum(x.size for x in graph.inputs)


def _share_read(node: Node, x: Value) -> float:
    """How much of `x` all of a node's results read. It can be above one, where windows overlap."""
    op = node.op
    if isinstance(op, Conv | Pool):
        return node.output.rows * math.prod(axis.kernel for axis in op.window) / x.rows
    return node.output.size / x.size if isinstance(op, Take) else 1


def least_unrolled_luts(graph: Graph) -> float:
    """A low estimate of the unrolled design's LUTs, which leaves out what no output depends on."""
    shares = defaultdict[Value, float](float, dict.fromkeys(graph.outputs, 1))
    total = 0.0
    for node in reversed(graph.nodes):
        share = min(sum(shares[y] for y in node.outputs), 1)
        varying = max(float(np.mean(y.bounds.lo < y.bounds.hi)) for y in node.outputs)
        total += share * varying * least_luts(graph, node)
        for x in node.inputs:
            shares[x] += share * _share_read(node, x)
    return total


def least_luts(graph: Graph, node: Node) -> float:
    """A low estimate of the LUTs that compute all of a node's results in one cycle."""
    op = node.op
    if isinstance(op, Scan):
        return op.steps * least_unrolled_luts(op.body)
    if op.has(Trait.MOVEMENT) or not node.inputs:
        return 0
    terms: float = OPERATION_RULES[op](graph, node)
    if isinstance(op, Conv):
        terms = node.output.rows * int(csd_digit_counts(op.weights).sum())
    elif isinstance(op, Rescale):
        terms *= max(sum(float(csd_digit_counts(x).mean()) for x in op.multipliers) - 1, 0)
    elif isinstance(op, MatMul):
        terms *= node.inputs[1].bounds.bits
    return _LUTS_PER_BIT * terms * node.inputs[0].bounds.bits


@OPERATION_RULES.rule(Trait.POINTWISE, Trait.MOVEMENT, Reduce)
def _one_per_element(graph: Graph, node: Node) -> int:
    return node.output.size


@OPERATION_RULES.rule(Conv)
def _conv(graph: Graph, node: Node) -> int:
    assert isinstance(node.op, Conv)
    return node.output.rows * int(np.count_nonzero(node.op.weights))


@OPERATION_RULES.rule(Pool)
def _pool(graph: Graph, node: Node) -> int:
    assert isinstance(node.op, Pool)
    return node.output.size * math.prod(axis.kernel for axis in node.op.window)


@OPERATION_RULES.rule(MatMul)
def _matmul(graph: Graph, node: Node) -> int:
    return macs(node)


@OPERATION_RULES.rule(Table, Lookup)
def _table(graph: Graph, node: Node) -> int:
    """Each element gets its own copy of the table."""
    op = node.op
    assert isinstance(op, Table | Lookup)
    entries = op.entries if isinstance(op, Table) else op.rows
    return node.output.size * ceil_div(len(entries), _ENTRIES_PER_OPERATION)


@OPERATION_RULES.rule(Scan)
def _scan(graph: Graph, node: Node) -> int:
    assert isinstance(node.op, Scan)
    results = sum(result.size for _, result in graph.used_outputs(node))
    return node.op.steps * operations(node.op.body) + results
