"""Loop unrolling: replaces a scan with one copy of its body for each step."""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Builder, Graph, Node, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, reshape
from hwexport.ir.ops.scan import Scan


def unroll_scan(builder: Builder, op: Scan, operands: Sequence[Value]) -> list[Value]:
    """Add a copy of the body for each step to `builder`, and return the scan's results."""
    body = op.body
    states = list(operands[: op.states])
    emitted = list[list[Value]]()
    for step in range(op.steps):
        new = dict(zip(body.inputs, states))
        for x, sequence in zip(body.inputs[op.states :], operands[op.states :]):
            entry = builder.add(Take(0, np.array([step])), sequence) if op.steps > 1 else sequence
            new[x] = reshape(builder, entry, x.shape)
        for node in body.nodes:
            inputs = (new[x] for x in node.inputs)
            new[node.output] = builder.add(node.op, *inputs, origin=node.origin)
        states = [new[y] for y in body.outputs[: op.states]]
        emitted.append([reshape(builder, new[y], (1, *y.shape)) for y in body.outputs[op.states :]])
    stacks = zip(*emitted)
    return states + [builder.add(Concat(0), *xs) if op.steps > 1 else xs[0] for xs in stacks]


def without_scans(graph: Graph, longest: int) -> Graph:
    """Unroll each scan of at most `longest` steps. The graph's values keep their identity."""
    builder = Builder(integer=True)
    for node in graph.nodes:
        builder.origin = node.origin
        if isinstance(node.op, Scan) and node.op.steps <= longest:
            found = unroll_scan(builder, node.op, node.inputs)
            for index, y in graph.used_outputs(node):
                builder.put(Node(Reshape(y.shape), (found[index],), (y,), node.origin))
        else:
            builder.put(node)
    return builder.finish(graph.inputs, graph.outputs)
