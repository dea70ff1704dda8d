"""Emits the code for one element of a tensor: a load if it is stored, or else its computation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.sums import Reduce
from hwexport.targets.spirv.index import Index, ravel, repeat
from hwexport.targets.spirv.integers import Accumulator, Int, fits_word, select, words_for
from hwexport.targets.spirv.memory import Memory
from hwexport.targets.spirv.opcodes import Glsl, Op
from hwexport.targets.spirv.steps import Step, is_view
from hwexport.targets.spirv.storage import Arena, ConstantPool, Packing, element_bits

Position = tuple[Index, Index]
"""A row and a channel."""


class Elements:
    """A spare invocation may ask for a row past the last. It gets any value, and does no harm."""

    def __init__(self, step: Step, memory: Memory, arena: Arena, pool: ConstantPool) -> None:
        self.step, self.memory, self.module, self.pool = step, memory, memory.module, pool
        self.packing = cache(arena.packing)
        self.offsets: Mapping[Value, Index | int] = arena.offsets
        self.zero = Index(self.module)
        self._producers = {node.output: node for node in step.nodes}
        self._starts: dict[Value, int] = {}

    # Memory

    def field(self, word: int, bits: int, lane: Index, signed: bool) -> Int:
        m, at = self.module, lane * bits
        if signed:
            top = m.compute(Op.ShiftLeftLogical, word, (at * -1 + (32 - bits)).value().low)
            word = m.compute(Op.ShiftRightArithmetic, top, m.constant(32 - bits))
            return Int(m, (word,), -(1 << bits - 1), (1 << bits - 1) - 1)
        shifted = m.compute(Op.ShiftRightLogical, word, at.value().low)
        return Int(m, (shifted,), 0, (1 << 32) - 1).low_bits(bits)

    def unpack(self, words: Sequence[int], bits: int, lane: Index, bounds: Bounds) -> Int:
        if bits >= 32:
            return Int(self.module, tuple(words), bounds.min, bounds.max)
        return self.field(words[0], bits, lane, bounds.signed)

    def _words(self, x: Value, row: Index, plane: Index) -> list[Index]:
        packing = self.packing(x)
        first = row * packing.strides[0] + plane * packing.strides[1] + self.offsets[x]
        return [first + i for i in range(packing.cell_words)]

    def cell(self, x: Value, row: Index, plane: Index) -> list[int]:
        return [self.memory.load("arena", index) for index in self._words(x, row, plane)]

    def from_cell(self, x: Value, words: Sequence[int], lane: Index) -> Int:
        return self.unpack(words, self.packing(x).bits, lane, x.bounds)

    def to_cell(self, x: Value, lanes: Sequence[Int]) -> list[int]:
        m, bits = self.module, element_bits(x.bounds)
        if bits >= 32:
            return [lanes[0].low, lanes[0].high] if bits == 64 else [lanes[0].low]
        word = m.constant(0)
        for lane, element in enumerate(lanes):
            field = m.compute(
                Op.ShiftLeftLogical, element.low_bits(bits).low, m.constant(lane * bits)
            )
            word = m.compute(Op.BitwiseOr, word, field)
        return [word]

    def result_cell(self, row: Index, plane: Index) -> list[int]:
        """Lanes past the last channel repeat it, so that they too stay in range."""
        y, packing = self.step.result, Packing.of(self.step.result)
        lanes = range(min(packing.lanes, y.channels))
        channels = ((plane * packing.lanes + lane).clamped(0, y.channels - 1) for lane in lanes)
        return self.to_cell(y, [self.at(y, row, channel) for channel in channels])

    def store(self, row: Index, plane: Index, words: Sequence[int]) -> None:
        self.store_in(self.step.result, row, plane, words)

    def store_in(self, x: Value, row: Index, plane: Index, words: Sequence[int]) -> None:
        for index, word in zip(self._words(x, row, plane), words):
            self.memory.store(index, word)

    def lookup(self, array: Array, index: Index) -> Int:
        """An element of a constant array."""
        bounds, index = Bounds.of(array.min(), array.max()), index.clamped(0, array.size - 1)
        if not index.terms or bounds.min == bounds.max:
            return Int.of(self.module, int(array.flat[0 if index.terms else index.offset]))
        count = words_for(bounds.min, bounds.max)
        first = index * count + self.pool.add(array.astype(f"<i{4 * count}"))
        words = tuple(self.memory.load("weights", first + i) for i in range(count))
        return Int(self.module, words, bounds.min, bounds.max)

    # Computation

    def coordinates(self, x: Value, at: Position) -> list[Index]:
        return [*at[0].unravel(x.shape[:-1]), at[1]][: len(x.shape)]

    def at_coordinates(self, x: Value, parts: Sequence[Index]) -> Int:
        row = ravel(self.module, parts[:-1], x.shape[:-1])
        return self.at(x, row, parts[-1] if parts else self.zero)

    def provide(self, x: Value, row: Index, channel: Index, element: Int) -> None:
        self.module.known[x, row, channel] = element

    def at(self, x: Value, row: Index, channel: Index) -> Int:
        channel = channel if x.channels > 1 else self.zero
        found: Int | None = self.module.known.get((x, row, channel))
        if found is None:
            if x in self._producers:
                found = self._compute(self._producers[x], (row, channel))
            else:
                plane, lane = divmod(channel, Packing.of(x).lanes)
                found = self.from_cell(x, self.cell(x, row, plane), lane)
            self.provide(x, row, channel, found := found.within(x.bounds.min, x.bounds.max))
        return found

    def _constant(self, array: Array, y: Value, at: Position) -> Int:
        array = compact(array)
        if array.ndim <= 1:
            return self.lookup(array, at[1] if array.ndim else self.zero)
        shape = aligned(array, len(y.shape)).shape
        parts = [part * (n > 1) for part, n in zip(self.coordinates(y, at), shape)]
        return self.lookup(array, ravel(self.module, parts, shape))

    def _compute(self, node: Node, at: Position) -> Int:
        op, y = node.op, node.output
        if isinstance(op, Reshape | Transpose | Take | Concat | Reduce):
            return self._gather(node, at)
        operands = [self.at(x, *at) for x in node.inputs]
        match op:
            case Constant():
                return self._constant(op.data, y, at)
            case Rescale():
                return self._rescale(node, op, operands, at)
            case Binary():
                methods = {"multiply": Int.__mul__, "min": Int.min, "max": Int.max}
                return methods.get(op.kind, Int.__rshift__)(*operands)
            case Select():
                return select(operands[0].is_nonzero(), operands[1], operands[2])
            case BitLength():
                return operands[0].bit_length()
            case Lookup():
                return self._row(op.rows, y, operands[0], at[1])
            case Table():
                offset = operands[0].max(op.start).min(op.end) - op.start
                index = self._entry(offset >> op.shift, len(op.entries))
                if not op.shift:
                    return self.lookup(op.entries, index)
                entry, slope = self._entry_and_slope(op, index)
                rise = slope * offset.low_bits(op.shift)
                return entry + (rise + (1 << op.shift - 1) >> op.shift)
        raise NotImplementedError(op.name)

    def _entry_and_slope(self, op: Table, index: Index) -> tuple[Int, Int]:
        """From one word if they fit, since each invocation's own load is a slow one."""
        slopes = op.slopes
        least, span = int(slopes.min()), int(np.ptp(slopes))
        bits, ends = span.bit_length(), (int(op.entries.min()), int(op.entries.max()))
        if not fits_word(ends[0] << bits, ends[1] + 1 << bits):
            return self.lookup(op.entries, index), self.lookup(slopes, index)
        both = self.lookup((op.entries << bits) + slopes - least, index)
        return both >> bits, both.low_bits(bits).within(0, span) + least

    def _row(self, rows: Array, y: Value, index: Int, channel: Index) -> Int:
        """The rows are stored in cells, as an interleaved tensor is."""
        packing = replace(Packing.of(y), rows=len(rows), interleaved=True)
        if y not in self._starts:
            memory = np.zeros(4 * packing.words, np.uint8)
            packing.view(memory, 0).reshape(len(rows), -1)[:, : y.channels] = rows
            self._starts[y] = self.pool.add(memory)
        plane, lane = divmod(channel, packing.lanes)
        first = self._entry(index.max(0).min(len(rows) - 1), len(rows)) * packing.strides[0]
        first += plane * packing.strides[1] + self._starts[y]
        words = [self.memory.load("weights", first + i) for i in range(packing.cell_words)]
        return self.unpack(words, packing.bits, lane, y.bounds)

    def _entry(self, index: Int, count: int) -> Index:
        """Clamped once more, since what a spare invocation computes is unproved."""
        m = self.module
        return Index.of(
            Int(m, (m.glsl(Glsl.UMin, index.low, m.constant(count - 1)),), 0, count - 1)
        )

    def _rescale(self, node: Node, op: Rescale, operands: Sequence[Int], at: Position) -> Int:
        total, shift, lo, hi = (
            self._constant(array, node.output, at) for array in (op.bias, op.shift, op.lo, op.hi)
        )
        for x, value, factor in zip(operands, node.inputs, op.multipliers):
            product = Bounds.around(value.bounds.lo * factor, value.bounds.hi * factor)
            term = x * self._constant(factor, node.output, at)
            total = total + term.within(product.min, product.max)
        proved = op.total(*node.inputs)
        total = total.within(proved.min, proved.max)
        if op.rounding == "even":
            odd = (total >> shift).low_bits(1) * shift.min(1)
            total = total + self._constant(((1 << op.shift) - 1) >> 1, node.output, at) + odd
        free = op.unclamped(*node.inputs)
        return (total >> shift).within(free.min, free.max).max(lo).min(hi)

    def _gather(self, node: Node, at: Position) -> Int:
        op, x, y = node.op, node.inputs[0], node.output
        if is_view(node):
            return self.at(x, *at)
        in_row = isinstance(op, Take | Concat | Reduce) and op.axis == len(y.shape) - 1
        at = at if in_row else (at[0].clamped(0, y.rows - 1), at[1])
        if isinstance(op, Reshape):
            return self.at(x, *divmod(at[0] * y.channels + at[1], x.channels))
        parts = self.coordinates(y, at)
        if isinstance(op, Transpose):
            return self.at_coordinates(x, [parts[op.axes.index(i)] for i in range(len(parts))])
        assert isinstance(op, Take | Concat | Reduce)
        axis = op.axis

        def element(source: Value, position: Index) -> Int:
            if in_row:  # with the row as it came, so that what is known of it is found again
                return self.at(source, at[0], position)
            return self.at_coordinates(source, [*parts[:axis], position, *parts[axis + 1 :]])

        if isinstance(op, Take):
            steps = np.unique(np.diff(op.indices))
            if len(steps) > 1:
                return element(x, Index.of(self.lookup(op.indices, parts[axis])))
            return element(x, parts[axis] * int(steps.sum()) + int(op.indices[0]))
        if isinstance(op, Reduce):
            total = Accumulator(self.module, op.kind, y.bounds.min, y.bounds.max)
            together = Packing.of(x).lanes if axis == len(parts) - 1 else 1
            together = together if x.shape[axis] % together == 0 else 1
            with repeat(self.module, x.shape[axis] // together) as i:
                for lane in range(together):
                    total.take(element(x, i * together + lane))
                total.commit()
            return total.result()
        result, start = None, 0
        for source in node.inputs:
            local, length = parts[axis] + -start, source.shape[axis]
            if local.hi >= 0 and local.lo < length:
                found = element(source, local.clamped(0, length - 1))
                result = select(local.value().less(0), result, found) if result else found
            start += length
        assert result
        return result
