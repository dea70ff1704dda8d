"""Gives each gate of a cell its own product, where the model takes one product and cuts it up.

Each gate then has its own format, and on an FPGA none waits for the others' results to pass.
"""

from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.graph import Array, Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Arithmetic
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.reductions import Conv


def _picks(node: Node) -> Array | None:
    op = node.op
    return op.indices if isinstance(op, Take) and op.axis == len(node.output.shape) - 1 else None


def _is_cut_up(graph: Graph, x: Value) -> bool:
    """Whether all its readers take channels of it, and no two the same."""
    parts = [picks for picks in map(_picks, graph.consumers[x]) if picks is not None]
    return len(parts) == graph.uses(x) and np.bincount(np.concatenate(parts)).max() == 1


def _is_sum(graph: Graph, x: Value) -> bool:
    """Whether it adds up products that nothing else reads."""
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

    def taken(builder: Builder, x: Value, picks: Array) -> Value:
        node = graph.producers[x]
        op = node.op
        operands = []
        if isinstance(op, Conv):
            own = replace(op, weights=op.weights[picks])
            return builder.add(own, new[node.inputs[0]], origin=node.origin)
        if isinstance(op, Affine):
            arrays = (
                compact(a[..., picks]) if a.shape[-1:] > (1,) else a for a in op.arrays.values()
            )
            op = Affine(*arrays)
        for y in node.inputs:
            if _is_addend(graph, y, x):
                operands.append(taken(builder, y, picks))
            else:
                whole = new[y]
                last = len(y.shape) - 1
                operands.append(builder.add(Take(last, picks), whole) if y.channels > 1 else whole)
        return builder.add(op, *operands, origin=node.origin)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        picks = _picks(node)
        if picks is not None and _is_sum(graph, x := node.inputs[0]) and _is_cut_up(graph, x):
            return taken(builder, x, picks)
        return None

    return rewrite(graph, rule, new)
