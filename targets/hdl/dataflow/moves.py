"""Lowers transposes, gathers and concatenations to stages that reorder and join streams."""

import math
from dataclasses import replace

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.movement import Concat, Take, Transpose
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.beats import BeatShape, count_per_beat, round_count
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.movement import Interleave, Reorder, Shuffle
from hwexport.targets.hdl.dataflow.stages.realign import Alignment, Realign
from hwexport.targets.hdl.dataflow.streams import ValueStreams, shaped_like

_LONG_LINE = 32
"""A shorter line of elements is cheaper to hold in registers than to pass through a buffer."""


def _around(x: Value, axis: int) -> tuple[int, int, int]:
    """The sizes before, of and after an axis."""
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def lower_reordering(net: ValueStreams, node: Node) -> StreamType:
    """The axes from `first` up to `kept` move, and those after them stay together."""
    op = node.op
    assert isinstance(op, Transpose | Take)
    (x,) = node.inputs
    y = node.output
    rank = len(y.shape)
    size = max(x.size, y.size)
    moved = [op.axis] if isinstance(op, Take) else [n for n in range(rank) if op.axes[n] != n]
    if not moved:
        return net.streams[x]
    first = moved[0]
    kept = moved[-1] + 1
    if size // math.prod(x.shape[kept:]) > net.ii:
        sliced = _sliced(net, x, y, op) if isinstance(op, Take) else None
        return sliced or _shuffled(net, node, first)
    last = kept if net.is_wide(x, y) else rank - 1
    row = math.prod(x.shape[last:])
    lanes = count_per_beat(row, net.ii // (size // row), 1) if kept < rank else 1
    stream = net.shaped(x, BeatShape(row, lanes))
    dims = (*x.shape[:last], stream.row_beats)
    offsets = [np.arange(n) * math.prod(dims[axis + 1 :]) for axis, n in enumerate(dims)]
    floors = [table * (axis < first) for axis, table in enumerate(offsets)]
    if isinstance(op, Take):
        floors = list(offsets) if np.all(np.diff(op.indices) > 0) else floors
        offsets[first] = offsets[first][op.indices]
        floors[first] = np.minimum.accumulate(offsets[first][::-1])[::-1]
    else:
        axes = op.axes[: last + 1]
        offsets, floors = ([tables[axis] for axis in axes] for tables in (offsets, floors))
    shape = BeatShape(math.prod(y.shape[last:]), lanes)
    output = replace(shaped_like(y, shape), bounds=stream.bounds)
    addresses = AddressGenerator.of(offsets, floors)
    return _fitted(net, net.add(Reorder, [stream], output, addresses=addresses), y)


def _fitted(net: ValueStreams, stream: StreamType, y: Value) -> StreamType:
    """Narrow a stream to the range of `y`, which can shrink when channels are dropped."""
    if (stream.bounds.min, stream.bounds.max) == (y.bounds.min, y.bounds.max):
        return stream
    output = replace(stream, bounds=y.bounds.overall)
    return net.add(Shuffle, [stream], output, np.arange(stream.lanes))


def _is_long(net: ValueStreams, length: int, unit: int, held: int) -> bool:
    """Whether a line should stream through a stage that holds `held` of its items at a time."""
    return net.trip_count == 1 and length * unit >= _LONG_LINE and length > 2 * held


def _realigned(
    net: ValueStreams, stream: StreamType, alignment: Alignment, y: Value, unit: int
) -> StreamType:
    shape = BeatShape(y.size // stream.rows, alignment.outputs * unit)
    output = replace(shaped_like(y, shape), bounds=stream.bounds)
    addresses = alignment.addresses(stream)
    return _fitted(net, net.add(Realign, [stream], output, alignment, addresses=addresses), y)


def _sliced(net: ValueStreams, x: Value, y: Value, op: Take) -> StreamType | None:
    """A slice, a shift or a reversal of a long axis, at several items a beat."""
    outer, length, unit = _around(x, op.axis)
    indices = op.indices
    if outer > net.ii:
        return None
    beats = net.ii // outer
    stride = max(int(np.median(np.abs(np.diff(indices)))), 1) if len(indices) > 1 else 1
    outputs = max(
        round_count(ceil_div(len(indices), beats)),
        ceil_div(count_per_beat(length, beats, unit), stride),
    )
    # A step that is longer than a beat skips whole beats.
    for inputs in outputs * stride, outputs, count_per_beat(length, beats, unit):
        if inputs < length and ceil_div(length, inputs) <= beats:
            alignment = Alignment(indices, inputs, min(outputs, len(indices)))
            if alignment.is_simple and _is_long(net, length, unit, inputs * alignment.ports):
                stream = net.shaped(x, BeatShape(length * unit, inputs * unit))
                return _realigned(net, stream, alignment, y, unit)
    return None


def _shuffled(net: ValueStreams, node: Node, first: int) -> StreamType:
    """Put all axes from `first` on into one beat, so that moving elements is only wiring."""
    y = node.output
    outer = math.prod(y.shape[:first])
    count = count_per_beat(outer, net.ii, y.size // outer) if outer > net.ii else 1

    def beat(x: Value) -> BeatShape:
        return BeatShape(x.size if count > 1 else x.size // outer, count * x.size // outer)

    blocks = [net.shaped(x, beat(x)) for x in node.inputs]
    places = []
    start = 0
    for x, block in zip(node.inputs, blocks):
        leading = (count, *(1,) * first)[:first]
        places.append(start + np.arange(block.lanes).reshape(1, *leading, *x.shape[first:]))
        start += block.lanes
    stream = net.add(Shuffle, blocks, shaped_like(y, beat(y)), node.op.evaluate(*places).ravel())
    return net.regroup(stream, y.channels) if net.is_regular(y) else stream


def lower_concat(net: ValueStreams, node: Node) -> StreamType:
    assert isinstance(node.op, Concat)
    axis = node.op.axis
    y = node.output
    outer, _, unit = _around(y, axis)
    if axis == len(y.shape) - 1:
        row = y.channels
        rows = [x.channels for x in node.inputs]
        lanes = net.lanes(y.size, math.gcd(*rows))
        is_slow = y.size // lanes > net.ii
    else:
        row = unit if net.is_wide(y) else y.channels
        rows = [row] * len(node.inputs)
        is_slow = y.size // row > net.ii
        lanes = count_per_beat(row, max(net.ii // (y.size // row), 1), 1)
    is_lavish = lanes > 2 * net.natural_shape(y).lanes
    if (is_slow or is_lavish) and (spliced := _spliced(net, node, axis)):
        return spliced
    if is_slow:
        return _shuffled(net, node, axis)
    parts = [net.shaped(x, BeatShape(own, lanes)) for x, own in zip(node.inputs, rows)]
    runs = [part.beats // outer for part in parts]
    return net.add(Interleave, parts, shaped_like(y, BeatShape(row, lanes)), runs)


def _spliced(net: ValueStreams, node: Node, axis: int) -> StreamType | None:
    """Joins lines of any lengths. Each starts on a new beat, and then the gaps are closed."""
    y = node.output
    outer, length, unit = _around(y, axis)
    lengths = np.array([x.shape[axis] for x in node.inputs])
    beats = net.ii // outer
    if beats < len(lengths):
        return None
    count = round_count(ceil_div(length, beats))
    while (runs := -(-lengths // count)).sum() > beats:
        count = round_count(count + 1)
    starts = (np.cumsum(runs) - runs) * count
    indices: Array = np.concatenate([at + np.arange(n) for at, n in zip(starts, lengths)])
    alignment = Alignment(indices, count, count)
    if not (alignment.is_simple and _is_long(net, length, unit, count * alignment.ports)):
        return None
    parts = [
        net.shaped(x, BeatShape(n * unit, min(count, n) * unit))
        for x, n in zip(node.inputs, lengths.tolist())
    ]
    gapped = StreamType(outer, (int(indices[-1]) + 1) * unit, count * unit, y.bounds.overall)
    net.add(Interleave, parts, gapped, runs.tolist())
    return gapped if indices[-1] == length - 1 else _realigned(net, gapped, alignment, y, unit)
