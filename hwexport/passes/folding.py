"""Local simplifications: merged constants, folded batch norms and pads, shared results."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import compact, is_per_channel
from hwexport.ir.graph import Array, Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Clip, Elementwise
from hwexport.ir.ops.movement import Concat, Reshape, Transpose
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.traits import Trait

_SMALL = 1 << 12


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Compute once what the model computes twice, as exporters do for each user of a tensor."""
    seen: dict[Hashable, Value] = {}

    def key(item: object) -> Hashable:
        if isinstance(item, np.ndarray):
            return (item.shape, item.dtype, item.tobytes()) if item.size <= _SMALL else id(item)
        return item

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        identity = type(node.op), operands, tuple(map(key, node.op.attributes.values()))
        if identity not in seen:
            seen[identity] = builder.add(node.op, *operands)
        return seen[identity]

    return rewrite(graph, rule)


def _takes_scale(op: Conv, scale: Array) -> bool:
    """Whole weights stay whole, so that their sums can be exact."""
    whole = np.array_equal(op.weights, np.rint(op.weights))
    return is_per_channel(scale) and bool(np.any(scale != 1)) and not whole


def fold_affine(graph: Graph) -> Graph:
    """Merge runs of scales and offsets, and put a scale into the float weights before it."""
    shared: set[Value] = set()

    def private(builder: Builder, x: Value) -> Node | None:
        return None if x in shared else builder.producers.get(x)

    def affine(builder: Builder, op: Affine, x: Value) -> Value:
        scale = op.scale
        offset = op.offset
        origin = builder.origin
        if (source := private(builder, x)) and isinstance(source.op, Affine):
            scale, offset = source.op.scale * scale, source.op.offset * scale + offset
            x = source.inputs[0]
            origin = source.origin + origin
        source = private(builder, x)
        if source and type(source.op) is Conv and _takes_scale(source.op, scale):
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


def _is_border(node: Node | None, pad_value: float) -> bool:
    """Under a maximum, models write the least float32 for minus infinity."""
    data = constant_of(node)
    return data is not None and bool(
        np.all(data <= -1e38 if pad_value == -np.inf else data == pad_value)
    )


def fold_padding(graph: Graph) -> Graph:
    """Let a window make its own border, where the model pads with the same value first."""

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
            filled = [
                _is_border(builder.producers.get(part), op.pad_value) for part in source.inputs
            ]
            if not 0 <= index < len(window) or filled.count(False) != 1:
                break
            lengths = [part.shape[source.op.axis] for part in source.inputs]
            at = filled.index(False)
            window_axis = window[index]
            before = window_axis.before + sum(lengths[:at])
            after = window_axis.after + sum(lengths[at + 1 :])
            x = source.inputs[at]
            window[index] = replace(window_axis, before=before, after=after)
        return builder.add(replace(op, window=tuple(window)), builder.add(Transpose(axes), x))

    return rewrite(graph, rule)


def _commutes(op: Elementwise, source: Node) -> bool:
    rank = max((array.ndim for array in op.arrays.values()), default=0)
    if isinstance(source.op, Reshape):
        return rank <= (source.output.channels == source.inputs[0].channels)
    if isinstance(source.op, Pool):
        return op.has(Trait.MONOTONE) and source.op.kind == "max" and rank <= 1
    moves = source.op.has(Trait.MOVEMENT) if isinstance(op, Clip) else type(source.op) is Transpose
    return rank == 0 and moves


def hoist_elementwise(graph: Graph) -> Graph:
    """Bring scales, clamps and roundings up to the layer whose rescale can absorb them."""
    shared: set[Value] = set()

    def hoisted(builder: Builder, op: Elementwise, x: Value) -> Value:
        source = None if x in shared else builder.producers.get(x)
        if source is None or not _commutes(op, source):
            return builder.add(op, x)
        operands = [hoisted(builder, op, operand) for operand in source.inputs]
        return builder.add(source.op, *operands, origin=source.origin)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        op = node.op
        x = (
            hoisted(builder, op, *operands)
            if isinstance(op, Elementwise)
            else builder.add(op, *operands)
        )
        if graph.uses(node.output) > 1:
            shared.add(x)
        return x

    return rewrite(graph, rule)
