"""Lowers a `Forest` to comparators, a tree of multiplexers for each tree, and a sum.

All trees are computed together, one level at a time from the leaves up, with a channel for each
node. The work is therefore proportional to the number of nodes.
"""

import math

import numpy as np

from hwexport.ir.arrays import is_per_channel
from hwexport.ir.bisection import first_true
from hwexport.ir.graph import Array, Builder, Node, Shape, Value
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.pointwise import Binary, Constant, Select
from hwexport.ir.ops.reductions import Conv, Reduce
from hwexport.quantizer.lowering.context import EXACT_PRECISION, LoweringContext
from hwexport.quantizer.lowering.convolution import FLOAT32_NOISE, layer_end
from hwexport.quantizer.lowering.grids import common_step
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import combine, integers
from hwexport.quantizer.number_format import is_whole, select_channels

_UNEVEN_RATIO = 4
"""Targets whose leaves differ in range by this factor get a step each."""
_MAX_LEAF_BITS = 32


def _take(builder: Builder, x: Value, channels: Array) -> Value:
    if np.array_equal(channels, np.arange(x.channels)):
        return x
    return builder.add(Take(len(x.shape) - 1, channels.astype(np.int64)), x)


def _join(builder: Builder, parts: list[Value]) -> Value:
    return builder.add(Concat(len(parts[0].shape) - 1), *parts) if parts[1:] else parts[0]


def _maximum(builder: Builder, x: Value, width: int) -> Value:
    """The maximum over the groups of `width` channels. Unlike a reshape, this keeps one row."""
    while x.channels > width:
        half = np.arange((x.channels // width + 1) // 2 * width)
        ends = _take(builder, x, half), _take(builder, x, half + x.channels - len(half))
        x = builder.add(Binary("max"), *ends)
    return x


def _features(context: LoweringContext, node: Node, index: int) -> Term:
    """An operand, which is not rounded again if it is one integer tensor already."""
    x = node.inputs[index]
    term = context.forms[x].as_term()
    if not term or not is_per_channel(term.scale, term.zero) or context.chooser.has_forced_width(x):
        return context.operand(node, index)
    if any(end is x for _, end in context.float_layers.values()):
        context.note_rounding(x, term, term.format)
    return term


def _first_codes_above(x: Term, channels: Array, thresholds: Array) -> Array:
    """Found by evaluating the float comparison itself, so that no code can go the other way."""
    scale = select_channels(x.scale, channels)
    zero = select_channels(x.zero, channels)
    bounds = x.value.bounds
    return first_true(
        lambda codes: (codes - zero) * scale > thresholds, bounds.lo[channels], bounds.hi[channels]
    )


def _failures(context: LoweringContext, node: Node, op: Forest) -> tuple[Value, Array]:
    """Flags that are 1 where a condition fails, and the channel of each condition among them."""
    builder = context.builder
    splits = op.splits
    places = np.zeros(len(splits.features), np.int64)
    parts: list[Value] = []
    for index in range(len(node.inputs)):
        own, channels = splits.of_operand([x.shape for x in node.inputs], index)
        x = _features(context, node, index)
        pairs = np.stack([channels, _first_codes_above(x, channels, splits.thresholds[own])], 1)
        distinct, numbers = np.unique(pairs, return_inverse=True, axis=0)
        places[own] = sum(part.channels for part in parts) + numbers.ravel()
        compared = _take(builder, x.value, distinct[:, 0])
        # With a negative multiplier, hardware builds this rescale as one comparator.
        parts.append(combine(builder, [(compared, -1)], distinct[:, 1], lo=0, hi=1))
    below = _join(builder, parts)
    count = splits.sets.shape[2]
    if not count:
        return below, places
    lower, upper = (_take(builder, below, places[side.ravel()]) for side in splits.sets)
    inside = _maximum(builder, combine(builder, [(upper, 1), (lower, -1)], lo=0, hi=1), count)
    flags = _join(builder, [below, combine(builder, [(inside, -1)], 1)])
    return flags, np.concatenate([places, below.channels + np.arange(count)])


def _leaf_steps(context: LoweringContext, node: Node, op: Forest) -> tuple[Array, bool]:
    """The step of each target's leaves, and whether all leaves are multiples of it."""
    lo, hi = op.trees.extremes
    spans = (hi - lo).max(0) if op.kind == "sum" else hi.max(0) - lo.min(0)
    end, gain = layer_end(context, node)
    weight_bits = context.chooser.weight_bits(end)
    # The rounding errors of n leaves add up to the square root of n times one.
    guard = math.ceil(math.log2(len(lo)) / 2) if op.kind == "sum" else 0
    top = 2 ** (weight_bits + guard) - 1
    leaves = np.concatenate([level.leaves for level in op.trees.levels])
    if step := common_step(leaves, FLOAT32_NOISE, top):
        limit = 2**EXACT_PRECISION if is_whole(leaves).all() else top
        if spans.max() <= step * limit:
            return np.full(len(spans), step), True
    if spans.max() <= _UNEVEN_RATIO * spans.min():
        spans = np.full(len(spans), spans.max())
    sizes = np.maximum(-lo, hi).max(0)
    spans = np.where(spans > 0, spans, np.where(sizes > 0, sizes, spans.max()))
    steps = spans / top
    if end in context.chooser.max_steps and gain is not None:
        finest = context.chooser.max_steps[end] / gain / 2**guard
        steps = np.clip(finest, spans / 2.0**_MAX_LEAF_BITS, steps)
    if context.settings.power_of_two:
        steps = 2.0 ** np.ceil(np.log2(steps))
    context.float_layers[node] = weight_bits, end
    return steps, False


def _nodes(
    builder: Builder, rows: Shape, branches: Value | None, leaves: Array, *picks: Array
) -> list[Value]:
    """For each of `picks`, the results of those nodes of one level."""

    def constant(data: Array) -> Value:
        return builder.add(Constant(integers(data), (*rows, len(data))))

    count = branches.channels if branches else 0
    parts = [branches] if branches else []
    every = _join(builder, [*parts, constant(leaves)] if leaves.size else parts)
    return [
        constant(leaves[own - count])
        if own.min() >= count
        else _take(builder, branches if branches and own.max() < count else every, own)
        for own in picks
    ]


def lower_forest(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    assert isinstance(op, Forest)
    rows = node.output.shape[:-1]
    roots = op.trees.roots
    count, targets = roots.shape
    fails, places = _failures(context, node, op)
    steps, exact = _leaf_steps(context, node, op)
    # Each tree counts up from its least leaf, so that it is only as wide as its own range.
    floors = np.rint(op.trees.extremes[0] / steps)
    zero = -floors.sum(0) if op.kind == "sum" else -floors.min(0)
    floors = floors if op.kind == "sum" else np.broadcast_to(-zero, floors.shape)
    codes = [
        np.rint(level.leaves / steps[level.trees % targets]) - floors.ravel()[level.trees]
        for level in op.trees.levels
    ]
    branches = None
    for level, leaves in reversed(list(zip(op.trees.levels, codes[1:]))):
        children = _nodes(builder, rows, branches, leaves, *level.children)
        branches = builder.add(Select(), _take(builder, fails, places[level.conditions]), *children)
    order = roots.T if op.kind == "sum" else roots
    (reached,) = _nodes(builder, rows, branches, codes[0], order.ravel())
    if op.kind == "max" or count == 1:
        result = _maximum(builder, reached, targets)
    elif targets == 1:
        result = builder.add(Reduce("sum", len(rows)), reached)
    else:
        result = builder.add(Conv(np.ones((targets, 1, count), np.int64), (), targets), reached)
    return Term.of(result, steps, zero, exact).linear()
