"""Emits the code for one element of a tensor: a load if it is stored, or else its computation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node, Value
from hwexport.kernels.codegen.index import Index, Position, ravel
from hwexport.kernels.codegen.integers import Int, words_for
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.codegen.memory import MemoryAccess
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.codegen.teams import Team
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.storage import Arena, ConstantPool, Layout, LoadedArray, Packing, element_bits


class ElementEmitter:
    """Emits the elements of one fusion group's tensors. `storage.Layout` defines their layout.

    An out-of-range invocation, which lies past the edge of the result, may ask for a row past the
    last. It gets an arbitrary value.
    """

    def __init__(
        self, group: FusionGroup, memory: MemoryAccess, arena: Arena, pool: ConstantPool
    ) -> None:
        self.group = group
        self.memory = memory
        self.builder = memory.builder
        self.pool = pool
        self.arena = arena
        self.zero = Index(self.builder)
        self.team: Team | None = None
        """If set, these invocations ask for the same elements, and share the loop of a `Reduce`."""
        self._layouts: dict[Value, Layout] = {}
        self._producers = {value: node for node in group.nodes for value in node.outputs}
        self._matrix_offsets: dict[Value, int] = {}

    # Memory

    def field(self, word: Ref, bits: int, lane: Index, signed: bool) -> Int:
        """Extract the bit field number `lane` from a word."""
        builder = self.builder
        at = lane * bits
        if signed:
            top = builder.compute(Opcode.SHIFT_LEFT, word, (at * -1 + (32 - bits)).value().low)
            word = builder.compute(Opcode.SHIFT_RIGHT_SIGNED, top, builder.constant(32 - bits))
            return Int(builder, (word,), -(1 << bits - 1), (1 << bits - 1) - 1)
        shifted = builder.compute(Opcode.SHIFT_RIGHT_UNSIGNED, word, at.value().low)
        return Int(builder, (shifted,), 0, (1 << 32) - 1).low_bits(bits)

    def unpack(self, words: Sequence[Ref], bits: int, lane: Index, bounds: Bounds) -> Int:
        if bits >= 32:
            return Int(self.builder, tuple(words), bounds.min, bounds.max)
        return self.field(words[0], bits, lane, bounds.signed)

    def layout(self, x: Value) -> Layout:
        if x not in self._layouts:
            self._layouts[x] = self.arena.layout(x)
        return self._layouts[x]

    def _locate(self, x: Value, row: Index, plane: Index) -> tuple[Index, int]:
        """The first word of a cell in the arena, as an index and an origin."""
        return self.layout(x).word(row, plane), self.arena.offsets[x]

    def _stored_cell(self, x: Value, row: Index, plane: Index) -> list[Ref]:
        first, origin = self._locate(x, row, plane)
        count = self.layout(x).cell_words
        return [self.memory.load("arena", first + i, origin) for i in range(count)]

    def cell(self, x: Value, row: Index, plane: Index, flip: int = 0) -> list[Ref]:
        """Load the words of one cell of a stored tensor, XORed with `flip`."""
        flip ^= self.layout(x).flip
        words = self._stored_cell(x, row, plane)
        return [self.builder.bitwise(Opcode.XOR, word, flip) for word in words]

    def from_cell(self, x: Value, words: Sequence[Ref], lane: Index) -> Int:
        return self.unpack(words, self.layout(x).bits, lane, x.bounds)

    def stored(self, x: Value, row: Index, channel: Index) -> Int:
        plane, lane = divmod(channel, Packing.of(x).lanes)
        return self.from_cell(x, self.cell(x, row, plane), lane)

    def to_cell(self, x: Value, lanes: Sequence[Int]) -> list[Ref]:
        builder = self.builder
        bits = element_bits(x.bounds)
        if bits >= 32:
            return [lanes[0].low, lanes[0].high] if bits == 64 else [lanes[0].low]
        word = builder.constant(0)
        for lane, element in enumerate(lanes):
            field = builder.compute(
                Opcode.SHIFT_LEFT, element.low_bits(bits).low, builder.constant(lane * bits)
            )
            word = builder.compute(Opcode.OR, word, field)
        return [word]

    def result_cell(self, row: Index, plane: Index) -> list[Ref]:
        """Compute one cell of the group's result.

        Lanes past the last channel repeat that channel or are zero, so they hold no arbitrary data.
        """
        y = self.group.result
        packing = Packing.of(self.group.result)
        lanes = range(min(packing.lanes, y.channels))
        channels = ((plane * packing.lanes + lane).clamped(0, y.channels - 1) for lane in lanes)
        return self.to_cell(y, [self.at(y, row, channel) for channel in channels])

    def store(self, row: Index, plane: Index, words: Sequence[Ref]) -> None:
        """Store cells of the group's result that are adjacent in memory, from this plane on."""
        self.store_in(self.group.result, row, plane, words)

    def store_in(self, x: Value, row: Index, plane: Index, words: Sequence[Ref]) -> None:
        flipped = [self.builder.bitwise(Opcode.XOR, word, self.layout(x).flip) for word in words]
        self._store_words(x, row, plane, flipped)

    def _store_words(self, x: Value, row: Index, plane: Index, words: Sequence[Ref]) -> None:
        first, origin = self._locate(x, row, plane)
        self.memory.store_adjacent(first, words, origin)

    def lookup(self, array: Array, index: Index, loaded: LoadedArray | None = None) -> Int:
        """An element of a constant array, by its flat index, which is clamped."""
        bounds = loaded.bounds if loaded else Bounds.of(array.min(), array.max())
        index = index.clamped(0, array.size - 1)
        if not (index.terms or loaded) or bounds.min == bounds.max:
            return Int.of(self.builder, int(array.flat[0 if index.terms else index.offset]))
        count = words_for(bounds.min, bounds.max)
        origin = self.pool.add(array.astype(f"<i{4 * count}"), key=loaded and loaded.key)
        words = tuple(self.memory.load("weights", index * count + i, origin) for i in range(count))
        return Int(self.builder, words, bounds.min, bounds.max)

    # Computation

    def coordinates(self, x: Value, at: Position) -> list[Index]:
        return [*at[0].unravel(x.shape[:-1]), at[1]][: len(x.shape)]

    def at_coordinates(self, x: Value, parts: Sequence[Index]) -> Int:
        row = ravel(self.builder, parts[:-1], x.shape[:-1])
        return self.at(x, row, parts[-1] if parts else self.zero)

    def provide(self, x: Value, row: Index, channel: Index, element: Int) -> None:
        """Record an element that the caller has computed, so that `at` returns it."""
        self.builder.cache[x, row, channel] = element

    def at(self, x: Value, row: Index, channel: Index) -> Int:
        """An element of any tensor of the group. A tensor of one channel is broadcast."""
        channel = channel if x.channels > 1 else self.zero
        found: Int | None = self.builder.cache.get((x, row, channel))
        if found is None:
            if x in self._producers:
                node = self._producers[x]
                found = ELEMENT_RULES[node.op](self, node, (row, channel))
            else:
                found = self.stored(x, row, channel)
            found = found.within(x.bounds.min, x.bounds.max)
            self.provide(x, row, channel, found)
        return found

    def constant(
        self, array: Array, y: Value, at: Position, loaded: LoadedArray | None = None
    ) -> Int:
        """An element of a constant array that is broadcast to the shape of `y`."""
        array = array if loaded else compact(array)
        if array.ndim <= 1:
            return self.lookup(array, at[1] if array.size > 1 else self.zero, loaded)
        shape = aligned(array, len(y.shape)).shape
        parts = [part if n > 1 else self.zero for part, n in zip(self.coordinates(y, at), shape)]
        return self.lookup(array, ravel(self.builder, parts, shape), loaded)

    def operands(self, node: Node, at: Position) -> list[Int]:
        """The operands of a pointwise node at one position."""
        return [self.at(x, *at) for x in node.inputs]

    def lookup_row(
        self, rows: Array, y: Value, index: Int, channel: Index, loaded: LoadedArray | None
    ) -> Int:
        """`rows[index, channel]`. The matrix is stored like an interleaved tensor of `y`'s type."""
        packing = replace(Packing.of(y), rows=len(rows), interleaved=True)
        if y not in self._matrix_offsets:
            memory = np.zeros(4 * packing.words, np.uint8)
            packing.view(memory, 0).reshape(len(rows), -1)[:, : y.channels] = rows
            self._matrix_offsets[y] = self.pool.add(memory, key=loaded and loaded.key)
        plane, lane = divmod(channel, packing.lanes)
        first = self.safe_index(index.max(0).min(len(rows) - 1), len(rows)) * packing.strides[0]
        first += plane * packing.strides[1]
        origin = self._matrix_offsets[y]
        words = [self.memory.load("weights", first + i, origin) for i in range(packing.cell_words)]
        return self.unpack(words, packing.bits, lane, y.bounds)

    def safe_index(self, index: Int, count: int) -> Index:
        """An index that is always clamped, since ranges do not hold in out-of-range invocations."""
        builder = self.builder
        word = builder.compute(Opcode.MIN_UNSIGNED, index.low, builder.constant(count - 1))
        return Index.of(Int(builder, (word,), 0, count - 1))
