"""`ELEMENT_RULES`: for each primitive, the code that computes one element of its result.

A rule gets the emitter, the node and the element's position, and returns an `Int`. A new pointwise
primitive needs nothing in this package but its rule here. Convolutions, pools, matrix products and
scans are computed by stages of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import BatchedScan, Scan
from hwexport.ir.rules import Rules
from hwexport.kernels.codegen.index import Index, Position, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, fits_word, select
from hwexport.kernels.groups import is_row_reduction, is_view
from hwexport.kernels.storage import Loaded, Packing

if TYPE_CHECKING:
    from hwexport.kernels.codegen.elements import ElementEmitter

ELEMENT_RULES = Rules[Callable[["ElementEmitter", Node, Position], Int]]("Kernel generation")


@ELEMENT_RULES.rule(Conv, MatMul, Pool, Scan, BatchedScan)
def _from_stage(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    raise AssertionError(f"the stage of {node.label!r} has not provided this element")


@ELEMENT_RULES.rule(Constant)
def _constant(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Constant)
    return emitter.constant(node.op.data, node.output, at, Loaded.of(node, "data"))


@ELEMENT_RULES.rule(Binary)
def _binary(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Binary)
    methods = {"multiply": Int.__mul__, "min": Int.min, "max": Int.max, "shift": Int.__rshift__}
    return methods[node.op.kind](*emitter.operands(node, at))


@ELEMENT_RULES.rule(Select)
def _select(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    condition, a, b = emitter.operands(node, at)
    return select(condition.is_nonzero(), a, b)


@ELEMENT_RULES.rule(BitLength)
def _bit_length(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    (x,) = emitter.operands(node, at)
    return x.bit_length()


@ELEMENT_RULES.rule(Lookup)
def _lookup(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Lookup)
    (index,) = emitter.operands(node, at)
    return emitter.lookup_row(node.op.rows, node.output, index, at[1], Loaded.of(node, "rows"))


@ELEMENT_RULES.rule(Table)
def _table(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    op = node.op
    assert isinstance(op, Table)
    (x,) = emitter.operands(node, at)
    offset = x.max(op.start).min(op.end) - op.start
    index = emitter.safe_index(offset >> op.shift, len(op.entries))
    loaded = Loaded.of(node, "entries")
    if not op.shift:
        return emitter.lookup(op.entries, index, loaded)
    if loaded:
        span = loaded.bounds.max - loaded.bounds.min
        entry = emitter.lookup(op.entries, index, loaded)
        slope = emitter.lookup(op.slopes, index, loaded.derived("slopes", -span, span))
    else:
        entry, slope = _entry_and_slope(emitter, op, index)
    rise = slope * offset.low_bits(op.shift)
    return entry + (rise + (1 << op.shift - 1) >> op.shift)


def _entry_and_slope(emitter: ElementEmitter, op: Table, index: Index) -> tuple[Int, Int]:
    """A table's entry and slope share one word if they fit, which saves a gather."""
    slopes = op.slopes
    least = int(slopes.min())
    span = int(np.ptp(slopes))
    bits = span.bit_length()
    if not fits_word(int(op.entries.min()) << bits, int(op.entries.max()) + 1 << bits):
        return emitter.lookup(op.entries, index), emitter.lookup(slopes, index)
    packed = emitter.lookup((op.entries << bits) + slopes - least, index)
    return packed >> bits, packed.low_bits(bits).within(0, span) + least


@ELEMENT_RULES.rule(Rescale)
def _rescale(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    op = node.op
    y = node.output
    assert isinstance(op, Rescale)
    operands = emitter.operands(node, at)
    total, shift, lo, hi = (
        emitter.constant(getattr(op, name), y, at, Loaded.of(node, name))
        for name in ("bias", "shift", "lo", "hi")
    )
    for n, (x, value, factor) in enumerate(zip(operands, node.inputs, op.multipliers)):
        product = value.bounds.times(op.range_of("multipliers", factor))
        term = x * emitter.constant(factor, y, at, Loaded.of(node, "multipliers", n))
        total = total + term.within(product.min, product.max)
    proved = op.total(*node.inputs)
    total = total.within(proved.min, proved.max)
    if op.rounding == "even":
        odd = (total >> shift).low_bits(1) * shift.min(1)
        loaded = Loaded.of(node, "shift")
        halves = loaded.derived("halves", 0, (1 << loaded.bounds.max) - 1 >> 1) if loaded else None
        total = total + emitter.constant(np.asarray((1 << op.shift) - 1 >> 1), y, at, halves) + odd
    unclamped = op.unclamped(*node.inputs)
    return (total >> shift).within(unclamped.min, unclamped.max).max(lo).min(hi)


def _clamp_row(y: Value, at: Position) -> Position:
    """An out-of-range invocation's row would give coordinates outside the operand."""
    return at[0].clamped(0, y.rows - 1), at[1]


@ELEMENT_RULES.rule(Reshape)
def _reshape(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    (x,) = node.inputs
    if is_view(node):
        return emitter.at(x, *at)
    row, channel = _clamp_row(node.output, at)
    return emitter.at(x, *divmod(row * node.output.channels + channel, x.channels))


@ELEMENT_RULES.rule(Transpose)
def _transpose(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Transpose)
    parts = emitter.coordinates(node.output, _clamp_row(node.output, at))
    moved = [parts[node.op.axes.index(axis)] for axis in range(len(parts))]
    return emitter.at_coordinates(node.inputs[0], moved)


class _AxisSlice:
    """The positions that differ from `at` only along one axis."""

    def __init__(self, emitter: ElementEmitter, y: Value, at: Position, axis: int) -> None:
        self._code = emitter
        self._axis = axis
        self._row = at[0]
        self.is_row = axis == len(y.shape) - 1
        self._parts: Sequence[Index] = emitter.coordinates(
            y, at if self.is_row else _clamp_row(y, at)
        )
        self.position = self._parts[axis]

    def element(self, source: Value, position: Index) -> Int:
        if self.is_row:  # with the same row index, elements that are cached are reused
            return self._code.at(source, self._row, position)
        before = self._parts[: self._axis]
        after = self._parts[self._axis + 1 :]
        return self._code.at_coordinates(source, [*before, position, *after])


@ELEMENT_RULES.rule(Take)
def _take(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    op = node.op
    assert isinstance(op, Take)
    along = _AxisSlice(emitter, node.output, at, op.axis)
    strides = np.unique(np.diff(op.indices))
    if len(strides) > 1:
        return along.element(node.inputs[0], Index.of(emitter.lookup(op.indices, along.position)))
    return along.element(node.inputs[0], along.position * int(strides.sum()) + int(op.indices[0]))


@ELEMENT_RULES.rule(Reduce)
def _reduce(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    """A reduction over rows takes all channels of a cell in one loop, and provides the others."""
    op = node.op
    y = node.output
    assert isinstance(op, Reduce)
    (x,) = node.inputs
    row, channel = at
    length = x.shape[op.axis]
    lanes = Packing.of(x).lanes
    channels = [channel]
    unrolled = 1
    if is_row_reduction(node):
        unrolled = lanes if length % lanes == 0 else 1
    else:
        lanes = math.gcd(lanes, Packing.of(emitter.group.result).lanes, y.channels)
        if all(factor % lanes == 0 for _, factor in channel.terms):
            channels = [channel + (lane - channel.offset % lanes) for lane in range(lanes)]
    slices = [_AxisSlice(emitter, y, (row, other), op.axis) for other in channels]
    builder = emitter.builder
    totals = [RunningTotal(builder, op.kind, y.bounds.min, y.bounds.max) for _ in channels]
    count = length // unrolled
    team = emitter.team
    emitter.team = None  # within the loop, the members ask for different elements
    with repeat(builder, ceil_div(count, team.size if team else 1)) as trip:
        i = trip * team.size + team.member if team else trip
        with builder.when(i.inside(count)):
            for along, total in zip(slices, totals):
                for lane in range(unrolled):
                    total.accumulate(along.element(x, i.clamped(0, count - 1) * unrolled + lane))
                total.commit()
    emitter.team = team
    results = [team.total(op.kind, total.result()) if team else total.result() for total in totals]
    for other, result in zip(channels, results):
        emitter.provide(y, row, other, result)
    return results[channels.index(channel)]


@ELEMENT_RULES.rule(Concat)
def _concat(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Concat)
    along = _AxisSlice(emitter, node.output, at, node.op.axis)
    result = None
    start = 0
    for source in node.inputs:
        local = along.position + -start
        length = source.shape[node.op.axis]
        if local.hi >= 0 and local.lo < length:
            found = along.element(source, local.clamped(0, length - 1))
            result = found if result is None else select(local.value().less(0), result, found)
        start += length
    assert result
    return result
