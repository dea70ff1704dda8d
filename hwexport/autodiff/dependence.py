"""Activity analysis: which values depend on which through a path that has a gradient."""

from collections.abc import Collection, Iterable

import numpy as np

from hwexport.ir.graph import Graph, Node, Op, Value
from hwexport.ir.ops.floating import ArgMax, Clip, Round
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress


def has_zero_gradient(op: Op) -> bool:
    """Whether the operator is piecewise constant and no quantizer, or is taken as a constant."""
    if isinstance(op, Round):
        if op.through:
            return op.through.slope == 0
        return op.compares or bool(np.isinf([op.lo, op.hi]).any())
    return isinstance(op, ArgMax | Suppress) or (isinstance(op, Clip) and op.slope == 0)


def differentiable_in_body(node: Node, outside: Collection[Value]) -> set[Value]:
    """The values of a scan's body that depend on the values `outside`, at some step."""
    op = node.op
    assert isinstance(op, Scan)
    body = op.body
    sources = {inner for inner, x in zip(body.inputs, node.inputs) if x in outside}
    while True:
        found = differentiable_from(body, sources)
        carried = {x for x, y in zip(body.inputs[: op.states], body.outputs) if y in found}
        if carried <= sources:
            return found
        sources |= carried


def differentiable_from(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the values that depend on them through a differentiable path."""
    found = set(sources)
    for node in graph.nodes:
        if found.isdisjoint(node.inputs) or has_zero_gradient(node.op):
            continue
        if isinstance(node.op, Scan):
            inside = differentiable_in_body(node, found)
            found.update(
                y for y, inner in zip(node.outputs, node.op.body.outputs) if inner in inside
            )
        else:
            found.update(node.outputs)
    return found
