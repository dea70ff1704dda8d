"""Emits the code for one element of a tensor: a load if it is stored, or else its computation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node, Value
from hwexport.kernels.codegen.index import Index, Position, ravel
from hwexport.kernels.codegen.integers import Int, words_for
from hwexport.kernels.codegen.ir import Id, Opcode
from hwexport.kernels.codegen.memory import MemoryAccess
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.storage import Arena, ConstantPool, Packing, element_bits


class Elements:
    """A spare invocation may ask for a row past the last. It gets any value, and does no harm."""

    def __init__(
        self, step: FusionGroup, memory: MemoryAccess, arena: Arena, pool: ConstantPool
    ) -> None:
        self.step = step
        self.memory = memory
        self.builder = memory.builder
        self.pool = pool
        self.packing = cache(arena.packing)
        self.offsets: Mapping[Value, Index | int] = arena.offsets
        self.zero = Index(self.builder)
        self._producers = {value: node for node in step.nodes for value in node.outputs}
        self._starts: dict[Value, int] = {}

    # Memory

    def field(self, word: Id, bits: int, lane: Index, signed: bool) -> Int:
        m = self.builder
        at = lane * bits
        if signed:
            top = m.compute(Opcode.SHIFT_LEFT, word, (at * -1 + (32 - bits)).value().low)
            word = m.compute(Opcode.SHIFT_RIGHT_SIGNED, top, m.constant(32 - bits))
            return Int(m, (word,), -(1 << bits - 1), (1 << bits - 1) - 1)
        shifted = m.compute(Opcode.SHIFT_RIGHT_UNSIGNED, word, at.value().low)
        return Int(m, (shifted,), 0, (1 << 32) - 1).low_bits(bits)

    def unpack(self, words: Sequence[Id], bits: int, lane: Index, bounds: Bounds) -> Int:
        if bits >= 32:
            return Int(self.builder, tuple(words), bounds.min, bounds.max)
        return self.field(words[0], bits, lane, bounds.signed)

    def _words(self, x: Value, row: Index, plane: Index) -> list[Index]:
        packing = self.packing(x)
        first = row * packing.strides[0] + plane * packing.strides[1] + self.offsets[x]
        return [first + i for i in range(packing.cell_words)]

    def cell(self, x: Value, row: Index, plane: Index) -> list[int]:
        return [self.memory.load("arena", index) for index in self._words(x, row, plane)]

    def from_cell(self, x: Value, words: Sequence[Id], lane: Index) -> Int:
        return self.unpack(words, self.packing(x).bits, lane, x.bounds)

    def to_cell(self, x: Value, lanes: Sequence[Int]) -> list[int]:
        m = self.builder
        bits = element_bits(x.bounds)
        if bits >= 32:
            return [lanes[0].low, lanes[0].high] if bits == 64 else [lanes[0].low]
        word = m.constant(0)
        for lane, element in enumerate(lanes):
            field = m.compute(
                Opcode.SHIFT_LEFT, element.low_bits(bits).low, m.constant(lane * bits)
            )
            word = m.compute(Opcode.OR, word, field)
        return [word]

    def result_cell(self, row: Index, plane: Index) -> list[int]:
        """Lanes past the last channel repeat it, so that they too stay in range."""
        y = self.step.result
        packing = Packing.of(self.step.result)
        lanes = range(min(packing.lanes, y.channels))
        channels = ((plane * packing.lanes + lane).clamped(0, y.channels - 1) for lane in lanes)
        return self.to_cell(y, [self.at(y, row, channel) for channel in channels])

    def store(self, row: Index, plane: Index, words: Sequence[Id]) -> None:
        self.store_in(self.step.result, row, plane, words)

    def store_in(self, x: Value, row: Index, plane: Index, words: Sequence[Id]) -> None:
        for index, word in zip(self._words(x, row, plane), words):
            self.memory.store(index, word)

    def lookup(self, array: Array, index: Index) -> Int:
        """An element of a constant array."""
        bounds = Bounds.of(array.min(), array.max())
        index = index.clamped(0, array.size - 1)
        if not index.terms or bounds.min == bounds.max:
            return Int.of(self.builder, int(array.flat[0 if index.terms else index.offset]))
        count = words_for(bounds.min, bounds.max)
        first = index * count + self.pool.add(array.astype(f"<i{4 * count}"))
        words = tuple(self.memory.load("weights", first + i) for i in range(count))
        return Int(self.builder, words, bounds.min, bounds.max)

    # Computation

    def coordinates(self, x: Value, at: Position) -> list[Index]:
        return [*at[0].unravel(x.shape[:-1]), at[1]][: len(x.shape)]

    def at_coordinates(self, x: Value, parts: Sequence[Index]) -> Int:
        row = ravel(self.builder, parts[:-1], x.shape[:-1])
        return self.at(x, row, parts[-1] if parts else self.zero)

    def provide(self, x: Value, row: Index, channel: Index, element: Int) -> None:
        self.builder.known[x, row, channel] = element

    def at(self, x: Value, row: Index, channel: Index) -> Int:
        channel = channel if x.channels > 1 else self.zero
        found: Int | None = self.builder.known.get((x, row, channel))
        if found is None:
            if x in self._producers:
                found = self._compute(self._producers[x], (row, channel))
            else:
                plane, lane = divmod(channel, Packing.of(x).lanes)
                found = self.from_cell(x, self.cell(x, row, plane), lane)
            self.provide(x, row, channel, found := found.within(x.bounds.min, x.bounds.max))
        return found

    def constant(self, array: Array, y: Value, at: Position) -> Int:
        array = compact(array)
        if array.ndim <= 1:
            return self.lookup(array, at[1] if array.ndim else self.zero)
        shape = aligned(array, len(y.shape)).shape
        parts = [part * (n > 1) for part, n in zip(self.coordinates(y, at), shape)]
        return self.lookup(array, ravel(self.builder, parts, shape))

    def _compute(self, node: Node, at: Position) -> Int:
        return ELEMENT_RULES[node.op](self, node, at)

    def operands(self, node: Node, at: Position) -> list[Int]:
        """Of a pointwise node."""
        return [self.at(x, *at) for x in node.inputs]

    def row_of(self, rows: Array, y: Value, index: Int, channel: Index) -> Int:
        """An element of a constant matrix. Its rows are stored as an interleaved tensor's are."""
        packing = replace(Packing.of(y), rows=len(rows), interleaved=True)
        if y not in self._starts:
            memory = np.zeros(4 * packing.words, np.uint8)
            packing.view(memory, 0).reshape(len(rows), -1)[:, : y.channels] = rows
            self._starts[y] = self.pool.add(memory)
        plane, lane = divmod(channel, packing.lanes)
        first = self.safe_index(index.max(0).min(len(rows) - 1), len(rows)) * packing.strides[0]
        first += plane * packing.strides[1] + self._starts[y]
        words = [self.memory.load("weights", first + i) for i in range(packing.cell_words)]
        return self.unpack(words, packing.bits, lane, y.bounds)

    def safe_index(self, index: Int, count: int) -> Index:
        """Clamped once more, since the proofs do not cover what a spare invocation computes."""
        m = self.builder
        word = m.compute(Opcode.MIN_UNSIGNED, index.low, m.constant(count - 1))
        return Index.of(Int(m, (word,), 0, count - 1))
