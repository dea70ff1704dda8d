"""Gives an integer graph a batch axis, so that it computes several samples at once."""

from hwexport.errors import InputError
from hwexport.ir.graph import MAX_ELEMENTS, Graph, Node, Value, stacked


def batched_value(x: Value, count: int) -> Value:
    """`x` with a batch axis. Its channels stay the same, and so do their ranges."""
    shape = stacked(x.shape, count)
    return Value(shape, x.bounds.per_channel(shape))


def batched_node(node: Node, count: int, new: dict[Value, Value]) -> Node:
    """`node` with a batch axis. `new` maps its operands and results to their batched values."""
    inputs = tuple(new[x] for x in node.inputs)
    outputs = tuple(new[y] for y in node.outputs)
    return Node(node.op.batched(count), inputs, outputs, node.origin)


def batched(graph: Graph, count: int) -> Graph:
    if count == 1:
        return graph
    most = MAX_ELEMENTS // max(x.size for x in graph.values)
    if count > most:
        raise InputError(
            f"--batch {count} takes a tensor past the limit of 2^28 elements. Give at most {most}."
        )
    new = {x: batched_value(x, count) for x in graph.values}
    return Graph(
        tuple(new[x] for x in graph.inputs),
        tuple(batched_node(node, count, new) for node in graph.nodes),
        tuple(new[y] for y in graph.outputs),
    )
