"""The graph that computes several independent samples at once."""

from hwexport.errors import InputError
from hwexport.ir.graph import MAX_ELEMENTS, Graph, Node, Value
from hwexport.ir.lifting import lifted, stacked


def batched(graph: Graph, count: int) -> Graph:
    """Every tensor gains a first axis. Its channels, and so its proved ranges, stay the same."""
    if count == 1:
        return graph
    values = graph.values
    if count > (most := MAX_ELEMENTS // max(x.size for x in values)):
        raise InputError(
            f"--batch {count} takes a tensor past the limit of 2^28 elements. Give at most {most}."
        )

    new = {x: Value(shape := stacked(x.shape, count), x.bounds.per_channel(shape)) for x in values}
    nodes = (
        Node(lifted(n.op, count), tuple(new[x] for x in n.inputs), new[n.output], n.origin)
        for n in graph.nodes
    )
    return Graph(
        tuple(new[x] for x in graph.inputs), tuple(nodes), tuple(new[x] for x in graph.outputs)
    )
