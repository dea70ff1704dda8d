"""The code that computes one element of each primitive's result.

Convolutions, pools, matrix products and scans have emitters of their own instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.rules import Rules
from hwexport.kernels.codegen.index import Index, Position, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, fits_word, select
from hwexport.kernels.groups import is_view
from hwexport.kernels.storage import Packing

if TYPE_CHECKING:
    from hwexport.kernels.codegen.elements import Elements

ELEMENT_RULES = Rules[Callable[["Elements", Node, Position], Int]]("Kernel generation")


@ELEMENT_RULES.rule(Conv, MatMul, Pool, Scan)
def _from_an_emitter(code: Elements, node: Node, at: Position) -> Int:
    raise AssertionError(f"the emitter of {node.label!r} has not provided this element")


@ELEMENT_RULES.rule(Constant)
def _constant(code: Elements, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Constant)
    return code.constant(node.op.data, node.output, at)


@ELEMENT_RULES.rule(Binary)
def _binary(code: Elements, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Binary)
    methods = {"multiply": Int.__mul__, "min": Int.min, "max": Int.max, "shift": Int.__rshift__}
    return methods[node.op.kind](*code.operands(node, at))


@ELEMENT_RULES.rule(Select)
def _select(code: Elements, node: Node, at: Position) -> Int:
    condition, a, b = code.operands(node, at)
    return select(condition.is_nonzero(), a, b)


@ELEMENT_RULES.rule(BitLength)
def _bit_length(code: Elements, node: Node, at: Position) -> Int:
    (x,) = code.operands(node, at)
    return x.bit_length()


@ELEMENT_RULES.rule(Lookup)
def _lookup(code: Elements, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Lookup)
    (index,) = code.operands(node, at)
    return code.row_of(node.op.rows, node.output, index, at[1])


@ELEMENT_RULES.rule(Table)
def _table(code: Elements, node: Node, at: Position) -> Int:
    op = node.op
    assert isinstance(op, Table)
    (x,) = code.operands(node, at)
    offset = x.max(op.start).min(op.end) - op.start
    index = code.safe_index(offset >> op.shift, len(op.entries))
    if not op.shift:
        return code.lookup(op.entries, index)
    entry, slope = _entry_and_slope(code, op, index)
    rise = slope * offset.low_bits(op.shift)
    return entry + (rise + (1 << op.shift - 1) >> op.shift)


def _entry_and_slope(code: Elements, op: Table, index: Index) -> tuple[Int, Int]:
    """They share one word if they fit, since a load that differs by lane is slow."""
    slopes = op.slopes
    least = int(slopes.min())
    span = int(np.ptp(slopes))
    bits = span.bit_length()
    if not fits_word(int(op.entries.min()) << bits, int(op.entries.max()) + 1 << bits):
        return code.lookup(op.entries, index), code.lookup(slopes, index)
    both = code.lookup((op.entries << bits) + slopes - least, index)
    return both >> bits, both.low_bits(bits).within(0, span) + least


@ELEMENT_RULES.rule(Rescale)
def _rescale(code: Elements, node: Node, at: Position) -> Int:
    op = node.op
    y = node.output
    assert isinstance(op, Rescale)
    operands = code.operands(node, at)
    total, shift, lo, hi = (code.constant(a, y, at) for a in (op.bias, op.shift, op.lo, op.hi))
    for x, value, factor in zip(operands, node.inputs, op.multipliers):
        product = value.bounds.times(Bounds.of(factor, factor))
        term = x * code.constant(factor, y, at)
        total = total + term.within(product.min, product.max)
    proved = op.total(*node.inputs)
    total = total.within(proved.min, proved.max)
    if op.rounding == "even":
        odd = (total >> shift).low_bits(1) * shift.min(1)
        total = total + code.constant(((1 << op.shift) - 1) >> 1, y, at) + odd
    free = op.unclamped(*node.inputs)
    return (total >> shift).within(free.min, free.max).max(lo).min(hi)


def _inside(y: Value, at: Position) -> Position:
    """A spare invocation's row would give coordinates outside the operand."""
    return at[0].clamped(0, y.rows - 1), at[1]


@ELEMENT_RULES.rule(Reshape)
def _reshape(code: Elements, node: Node, at: Position) -> Int:
    (x,) = node.inputs
    if is_view(node):
        return code.at(x, *at)
    row, channel = _inside(node.output, at)
    return code.at(x, *divmod(row * node.output.channels + channel, x.channels))


@ELEMENT_RULES.rule(Transpose)
def _transpose(code: Elements, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Transpose)
    parts = code.coordinates(node.output, _inside(node.output, at))
    moved = [parts[node.op.axes.index(axis)] for axis in range(len(parts))]
    return code.at_coordinates(node.inputs[0], moved)


class _Line:
    """The elements that differ from one element of a result only along an axis."""

    def __init__(self, code: Elements, y: Value, at: Position, axis: int) -> None:
        self._code = code
        self._axis = axis
        self._row = at[0]
        self.is_row = axis == len(y.shape) - 1
        self._parts: Sequence[Index] = code.coordinates(y, at if self.is_row else _inside(y, at))
        self.position = self._parts[axis]

    def element(self, source: Value, position: Index) -> Int:
        if self.is_row:  # the row keeps its form, so that what is known of it is found again
            return self._code.at(source, self._row, position)
        before = self._parts[: self._axis]
        after = self._parts[self._axis + 1 :]
        return self._code.at_coordinates(source, [*before, position, *after])


@ELEMENT_RULES.rule(Take)
def _take(code: Elements, node: Node, at: Position) -> Int:
    op = node.op
    assert isinstance(op, Take)
    line = _Line(code, node.output, at, op.axis)
    strides = np.unique(np.diff(op.indices))
    if len(strides) > 1:
        return line.element(node.inputs[0], Index.of(code.lookup(op.indices, line.position)))
    return line.element(node.inputs[0], line.position * int(strides.sum()) + int(op.indices[0]))


@ELEMENT_RULES.rule(Reduce)
def _reduce(code: Elements, node: Node, at: Position) -> Int:
    op = node.op
    y = node.output
    assert isinstance(op, Reduce)
    (x,) = node.inputs
    line = _Line(code, y, at, op.axis)
    total = RunningTotal(code.builder, op.kind, y.bounds.min, y.bounds.max)
    lanes = Packing.of(x).lanes if line.is_row else 1
    together = lanes if x.shape[op.axis] % lanes == 0 else 1
    with repeat(code.builder, x.shape[op.axis] // together) as i:
        for lane in range(together):
            total.take(line.element(x, i * together + lane))
        total.commit()
    return total.result()


@ELEMENT_RULES.rule(Concat)
def _concat(code: Elements, node: Node, at: Position) -> Int:
    assert isinstance(node.op, Concat)
    line = _Line(code, node.output, at, node.op.axis)
    result = None
    start = 0
    for source in node.inputs:
        local = line.position + -start
        length = source.shape[node.op.axis]
        if local.hi >= 0 and local.lo < length:
            found = line.element(source, local.clamped(0, length - 1))
            result = select(local.value().less(0), result, found) if result else found
        start += length
    assert result
    return result
