"""Splits the fused matrix product of a recurrent cell into one product for each gate.

Each gate then gets its own number format, and on an FPGA no gate waits for another's results.
"""

from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.graph import Array, Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Arithmetic
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.reductions import Conv


def _selected_channels(node: Node) -> Array | None:
    """The channels that `node` selects, if it is a `Take` along the last axis."""
    op = node.op
    return op.indices if isinstance(op, Take) and op.axis == len(node.output.shape) - 1 else None


def _is_split(graph: Graph, x: Value) -> bool:
    """Whether every user of `x` selects channels of it, and no channel is selected twice."""
    parts = [
        channels for channels in map(_selected_channels, graph.consumers[x]) if channels is not None
    ]
    return len(parts) == graph.uses(x) and np.bincount(np.concatenate(parts)).max() == 1


def _is_sum(graph: Graph, x: Value) -> bool:
    """Whether `x` is a convolution, or a sum with a convolution that has no other user."""
    if not (node := graph.producers.get(x)):
        return False
    if isinstance(node.op, Conv):
        return node.op.groups == 1
    adds = isinstance(node.op, Arithmetic) and node.op.kind == "add"
    return (adds or isinstance(node.op, Affine)) and any(
        _is_addend(graph, y, x) for y in node.inputs
    )


def _is_addend(graph: Graph, x: Value, total: Value) -> bool:
    return graph.uses(x) == 1 and x.channels == total.channels and _is_sum(graph, x)


def split_gates(graph: Graph) -> Graph:
    new: dict[Value, Value] = {}

    def sliced(builder: Builder, x: Value, channels: Array) -> Value:
        """Compute only these channels of the sum `x`."""
        node = graph.producers[x]
        op = node.op
        operands = []
        if isinstance(op, Conv):
            conv = replace(op, weights=op.weights[channels])
            return builder.add(conv, new[node.inputs[0]], origin=node.origin)
        if isinstance(op, Affine):
            arrays = (
                compact(a[..., channels]) if a.shape[-1:] > (1,) else a for a in op.arrays.values()
            )
            op = Affine(*arrays)
        for y in node.inputs:
            if _is_addend(graph, y, x):
                operands.append(sliced(builder, y, channels))
            else:
                whole = new[y]
                last = len(y.shape) - 1
                operands.append(
                    builder.add(Take(last, channels), whole) if y.channels > 1 else whole
                )
        return builder.add(op, *operands, origin=node.origin)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        channels = _selected_channels(node)
        if channels is not None and _is_sum(graph, x := node.inputs[0]) and _is_split(graph, x):
            return sliced(builder, x, channels)
        return None

    return rewrite(graph, rule, new)
