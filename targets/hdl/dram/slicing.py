"""Cuts a subgraph into equal, independent slices, so that its stages can run band by band."""

import math
from dataclasses import replace

from hwexport.ir.factors import divisors
from hwexport.ir.graph import Array, Graph, Node, Shape, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Constant, Rescale
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.traits import Trait


def _varies_from(array: Array, rank: int) -> int:
    """The first axis of a result along which a broadcast constant varies."""
    return rank - array.ndim + next((n for n, x in enumerate(array.shape) if x > 1), array.ndim)


def _free_axes(node: Node) -> int:
    """How many leading axes the node treats as a batch."""
    op = node.op
    rank = len(node.outputs[0].shape)
    if isinstance(op, Constant):
        return _varies_from(op.data, rank)
    if isinstance(op, Rescale):
        arrays = *op.multipliers, op.bias, op.shift, op.lo, op.hi
        return min(_varies_from(array, rank) for array in arrays)
    if isinstance(op, Reduce | Concat | Take):
        return op.axis
    if isinstance(op, Transpose):
        return next((n for n, axis in enumerate(op.axes) if axis != n), rank)
    if isinstance(op, Conv | Pool):
        return rank - 1 - len(op.window)
    if isinstance(op, MatMul):
        return rank - 2
    return rank if op.has(Trait.POINTWISE) else 0


def _slice_shape(shape: Shape, count: int) -> Shape | None:
    """The shape of one of `count` consecutive slices, if they are boxes of whole pixels."""
    dims = list(shape)
    for axis, length in enumerate(shape[:-1]):
        if length % count and count % length:
            return None
        dims[axis] = max(length // count, 1)
        count = max(count // length, 1)
    return tuple(dims) if count == 1 else None


def slice_counts(node: Node) -> set[int]:
    """The numbers of slices into which a node can be cut."""
    y = node.outputs[0]
    batch = y.rows if isinstance(node.op, Reshape) else math.prod(y.shape[: _free_axes(node)])
    shapes = [x.shape for x in (*node.inputs, *node.outputs)]
    return {n for n in divisors(batch) if all(_slice_shape(x, n) is not None for x in shapes)}


def one_slice(graph: Graph, count: int) -> Graph:
    if count == 1:
        return graph
    cut = {x: Value(_slice_shape(x.shape, count) or (), x.bounds) for x in graph.values}
    nodes = []
    for node in graph.nodes:
        op = node.op
        y = cut[node.output]
        if isinstance(op, Reshape | Constant):
            op = replace(op, shape=y.shape)
        nodes.append(Node(op, tuple(cut[x] for x in node.inputs), (y,), node.origin))
    inputs, outputs = (tuple(cut[x] for x in side) for side in (graph.inputs, graph.outputs))
    return Graph(inputs, tuple(nodes), outputs)
