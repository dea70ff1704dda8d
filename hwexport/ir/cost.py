"""Counts the arithmetic in a graph: multiply-accumulates (MACs) and bit operations."""

from collections.abc import Callable

from hwexport.ir.bounds import width
from hwexport.ir.graph import Graph, Node
from hwexport.ir.ops.reductions import Conv, MatMul
from hwexport.ir.ops.scan import Scan
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait


def macs(node: Node) -> int:
    """The multiply-accumulates of a node for one sample."""
    return node.op.macs(node)


def weight_width(node: Node) -> int:
    """The bits of a node's widest weight, or zero if it has none."""
    op = node.op
    return width(int(op.weights.min()), int(op.weights.max())) if isinstance(op, Conv) else 0


PRODUCT_BITS = Rules[Callable[[Node], int]](
    "The count of bit operations",
    {
        Conv: lambda node: weight_width(node) * node.inputs[0].bounds.bits,
        MatMul: lambda node: node.inputs[0].bounds.bits * node.inputs[1].bounds.bits,
    },
)
"""Only operators that have MACs need a row."""


def product_bits(node: Node) -> int:
    """The bit operations in one MAC of a node: the product of its two factors' widths.

    A loop has no MACs of its own, only those of its body.
    """
    if node.op.has(Trait.LOOP) or not macs(node):
        return 0
    return PRODUCT_BITS[node.op](node)


def bit_operations(graph: Graph) -> int:
    return sum(
        node.op.body_runs * bit_operations(node.op.body)
        if isinstance(node.op, Scan)
        else macs(node) * product_bits(node)
        for node in graph.nodes
    )


def run_cost(graph: Graph) -> int:
    """An estimate of the interpreter's time for one sample, in MACs. An element counts as 100."""
    return 1 + sum(
        node.op.body_runs * run_cost(node.op.body)
        if isinstance(node.op, Scan)
        else macs(node) + 100 * node.output.size
        for node in graph.nodes
    )
