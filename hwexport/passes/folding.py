"""Peephole passes: common subexpressions, folded scales and pads, hoisted elementwise operators."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import compact, is_per_channel
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Value, rewrite
from hwexport.ir.ops.floating import Affine, Clip, Elementwise, is_pole_test
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.traits import Trait

_SMALL = 1 << 12
"""Arrays of up to this many elements are compared by value, and larger ones by identity."""


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Merge equal nodes. Exporters often repeat a computation for each of its users."""
    return _merged(graph, lambda op: True)


def eliminate_weightless_subexpressions(graph: Graph) -> Graph:
    """The same, but layers with equal weights stay apart, since training can part them."""
    return _merged(graph, lambda op: not op.weight_count)


def _merged(graph: Graph, may_merge: Callable[[Op], bool]) -> Graph:
    seen: dict[Hashable, Value] = {}

    def key(item: object) -> Hashable:
        if isinstance(item, np.ndarray):
            return (item.shape, item.dtype, item.tobytes()) if item.size <= _SMALL else id(item)
        return item

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        identity = type(node.op), operands, tuple(map(key, node.op.attributes.values()))
        if identity not in seen or not may_merge(node.op):
            seen[identity] = builder.add(node.op, *operands)
        return seen[identity]

    return rewrite(graph, rule)


def _can_fold_scale(op: Conv, scale: Array) -> bool:
    """Whether `scale` can be folded into the weights. Integer weights are kept, to stay exact."""
    integral = np.array_equal(op.weights, np.rint(op.weights))
    return is_per_channel(scale) and bool(np.any(scale != 1)) and not integral


def fold_affine(graph: Graph) -> Graph:
    """Merge consecutive `Affine` nodes, and fold a scale into the convolution before it.

    This is what folds a batch normalisation.
    """
    shared: set[Value] = set()

    def unshared_producer(builder: Builder, x: Value) -> Node | None:
        """The node that produces `x`, unless `x` has other users."""
        return None if x in shared else builder.producers.get(x)

    def affine(builder: Builder, op: Affine, x: Value) -> Value:
        scale = op.scale
        offset = op.offset
        origin = builder.origin
        if (source := unshared_producer(builder, x)) and isinstance(source.op, Affine):
            scale, offset = source.op.scale * scale, source.op.offset * scale + offset
            x = source.inputs[0]
            origin = source.origin + origin
        source = unshared_producer(builder, x)
        if source and type(source.op) is Conv and _can_fold_scale(source.op, scale):
            conv = replace(source.op, weights=source.op.weights * compact(scale).reshape(-1, 1, 1))
            x = builder.add(conv, *source.inputs, origin=source.origin + origin)
            scale = np.ones(())
        if np.all(scale == 1) and not np.any(offset):
            return x
        return builder.add(Affine(compact(scale), compact(offset)), x, origin=origin)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        op = node.op
        x = affine(builder, op, *operands) if isinstance(op, Affine) else builder.add(op, *operands)
        if graph.uses(node.output) > 1:
            shared.add(x)
        return x

    return rewrite(graph, rule)


def _is_padding(node: Node | None, pad_value: float) -> bool:
    """Whether `node` is a constant that equals `pad_value`. The lowest float32 counts as -inf."""
    data = constant_of(node)
    if data is None:
        return False
    return bool(np.all(data <= -1e38 if pad_value == -np.inf else data == pad_value))


def fold_padding(graph: Graph) -> Graph:
    """Fold an explicit Pad into the window that follows, if both pad with the same value."""

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        if not isinstance(op, Conv | Pool):
            return None
        (x,) = operands
        window = list(op.window)
        axes = tuple(range(len(x.shape)))  # the window reads `x` with its axes in this order
        while source := builder.producers.get(x):
            if isinstance(source.op, Transpose):
                x = source.inputs[0]
                axes = tuple(source.op.axes[axis] for axis in axes)
                continue
            if not isinstance(source.op, Concat):
                break
            index = axes.index(source.op.axis) - (len(axes) - 1 - len(window))
            is_padding = [
                _is_padding(builder.producers.get(part), op.pad_value) for part in source.inputs
            ]
            if not 0 <= index < len(window) or is_padding.count(False) != 1:
                break
            lengths = [part.shape[source.op.axis] for part in source.inputs]
            data_index = is_padding.index(False)
            window_axis = window[index]
            before = window_axis.before + sum(lengths[:data_index])
            after = window_axis.after + sum(lengths[data_index + 1 :])
            x = source.inputs[data_index]
            window[index] = replace(window_axis, before=before, after=after)
        return builder.add(replace(op, window=tuple(window)), builder.add(Transpose(axes), x))

    return rewrite(graph, rule)


def forward_slices(graph: Graph) -> Graph:
    """Read a slice of a concatenation from the one part that holds it.

    A detector joins boxes and scores, and splits them again. Joined, they would share a format.
    """

    def taken(builder: Builder, op: Take, x: Value) -> Value | None:
        source = builder.producers.get(x)
        if not (source and isinstance(source.op, Concat) and source.op.axis == op.axis):
            return None
        indices = op.indices
        for part in source.inputs:
            length = part.shape[op.axis]
            if np.array_equal(indices, np.arange(length)):
                return part
            if indices.min() >= 0 and indices.max() < length:
                inner = Take(op.axis, indices)
                return taken(builder, inner, part) or builder.add(inner, part)
            indices = indices - length
        return None

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        return taken(builder, node.op, *operands) if isinstance(node.op, Take) else None

    return rewrite(graph, rule)


def _commutes(op: Elementwise, source: Node) -> bool:
    """Whether `op` gives the same result on the operands of `source` as on its result."""
    rank = max((array.ndim for array in op.arrays.values()), default=0)
    if isinstance(source.op, Reshape):
        return rank == 0 or (rank == 1 and keeps_channels(source))
    if isinstance(source.op, Pool):
        return op.has(Trait.MONOTONE) and source.op.kind == "max" and rank <= 1
    moves = source.op.has(Trait.MOVEMENT) if isinstance(op, Clip) else type(source.op) is Transpose
    return rank == 0 and moves


def hoist_elementwise(graph: Graph) -> Graph:
    """Move scales, clamps and roundings up to the layer whose rescale can absorb them."""
    shared: set[Value] = set()

    def hoisted(builder: Builder, op: Elementwise, x: Value) -> Value:
        source = None if x in shared else builder.producers.get(x)
        if source is None or not _commutes(op, source):
            return builder.add(op, x)
        operands = [hoisted(builder, op, operand) for operand in source.inputs]
        return builder.add(source.op, *operands, origin=source.origin)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        op = node.op
        guarded = any(is_pole_test(reader.op) for reader in graph.consumers[node.output])
        if isinstance(op, Elementwise) and not guarded:
            x = hoisted(builder, op, *operands)
        else:
            x = builder.add(op, *operands)
        if graph.uses(node.output) > 1:
            shared.add(x)
        return x

    return rewrite(graph, rule)
