"""Counts the arithmetic in a graph."""

from hwexport.ir.bounds import width
from hwexport.ir.graph import Graph, Node
from hwexport.ir.ops.reductions import Conv, MatMul
from hwexport.ir.ops.scan import Scan


def macs(node: Node) -> int:
    """The products that a node adds up for one sample."""
    return node.op.macs(node)


def weight_width(node: Node) -> int:
    """The bits of a node's widest weight, or zero if it has none."""
    op = node.op
    return width(int(op.weights.min()), int(op.weights.max())) if isinstance(op, Conv) else 0


def product_bits(node: Node) -> int:
    """The widths of the two factors in each of a node's MACs, multiplied."""
    if isinstance(node.op, MatMul):
        return node.inputs[0].bounds.bits * node.inputs[1].bounds.bits
    return weight_width(node) and weight_width(node) * node.inputs[0].bounds.bits


def bit_operations(graph: Graph) -> int:
    return sum(
        node.op.steps * bit_operations(node.op.body)
        if isinstance(node.op, Scan)
        else macs(node) * product_bits(node)
        for node in graph.nodes
    )


def run_cost(graph: Graph) -> int:
    """Roughly what a sample costs the interpreter, in MACs."""
    return 1 + sum(
        node.op.steps * run_cost(node.op.body)
        if isinstance(node.op, Scan)
        else macs(node) + 100 * node.output.size
        for node in graph.nodes
    )
