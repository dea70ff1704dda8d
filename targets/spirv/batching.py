"""The graph that computes several independent samples at once."""

from dataclasses import replace

from hwexport.errors import InputError
from hwexport.ir.graph import MAX_ELEMENTS, Graph, Node, Op, Shape, Value
from hwexport.ir.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.pointwise import Constant
from hwexport.ir.sums import Reduce


def batched(graph: Graph, count: int) -> Graph:
    """Every tensor gains a first axis. Its channels, and so its proved ranges, stay the same."""
    if count == 1:
        return graph
    values = [*graph.inputs, *(node.output for node in graph.nodes)]
    if count > (most := MAX_ELEMENTS // max(x.size for x in values)):
        raise InputError(
            f"--batch {count} takes a tensor past the limit of 2^28 elements. Give at most {most}."
        )

    def stacked(shape: Shape) -> Shape:
        return (count, *(shape or (1,)))

    def lifted(op: Op) -> Op:
        if isinstance(op, Reshape | Constant):
            return replace(op, shape=stacked(op.shape))
        if isinstance(op, Transpose):
            return Transpose((0, *(axis + 1 for axis in op.axes or (0,))))
        return replace(op, axis=op.axis + 1) if isinstance(op, Take | Concat | Reduce) else op

    new = {x: Value(shape := stacked(x.shape), x.bounds.per_channel(shape)) for x in values}
    nodes = (
        Node(lifted(n.op), tuple(new[x] for x in n.inputs), new[n.output], n.origin)
        for n in graph.nodes
    )
    return Graph(
        tuple(new[x] for x in graph.inputs), tuple(nodes), tuple(new[x] for x in graph.outputs)
    )
