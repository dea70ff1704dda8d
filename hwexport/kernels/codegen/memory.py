"""Emits loads and stores for the arena and the weights, through bindings or by device address."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import (
    BasicType,
    BindingSlot,
    BufferName,
    Opcode,
    Pointer,
    Ref,
)

# A dispatch has three 64-bit arguments: the addresses of the two buffers, and the iteration of a
# repeated dispatch. These are their offsets in bytes.
ADDRESS_OFFSETS: dict[BufferName, int] = {"weights": 0, "arena": 8}
ITERATION_OFFSET = 16
ARGUMENT_BYTES = 24
_BINDING_ALIGNMENT = 64
"""In words. 256 bytes is the strictest alignment that a Vulkan device may demand of a binding."""


class Span(NamedTuple):
    """Words of a buffer, from `start` up to but not including `stop`."""

    buffer: BufferName
    start: int
    stop: int


def cover(spans: Iterable[Span], binding_words: int) -> list[Span]:
    """The fewest bindings, of at most `binding_words` each, that hold all the spans."""
    found: list[Span] = []
    for buffer, start, stop in sorted(spans):
        while start < stop:
            if not found or found[-1].buffer != buffer or start >= found[-1].start + binding_words:
                first = start - start % _BINDING_ALIGNMENT
                found.append(Span(buffer, first, first))
            start = min(stop, found[-1].start + binding_words)
            found[-1] = found[-1]._replace(stop=max(found[-1].stop, start))
    return found


class MemoryAccess(ABC):
    """Indices count 32-bit words, and all stores go to the arena.

    Between two barriers, no kernel loads a word that it stores. Equal loads can therefore be
    merged.
    """

    iteration_type = BasicType.WORD

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder = builder
        self.workgroup_size = builder.workgroup_size
        self.touched: set[Span] = set()
        """The words that the kernel can load or store."""
        self._per_invocation: dict[Int, Sequence[int]] = {}
        """For the results of `grid_position`: their value in each invocation of a workgroup."""
        self._invocation = self._invocation_index()

    def iteration(self, count: int) -> Index:
        """The iteration of a dispatch that is repeated `count` times."""
        builder = self.builder
        word = builder.compute(
            Opcode.ARGUMENT, type=self.iteration_type, attribute=ITERATION_OFFSET
        )
        if self.iteration_type is BasicType.LONG:
            word = builder.compute(Opcode.RESIZE, word)
        word = builder.compute(Opcode.MIN_UNSIGNED, word, builder.constant(count - 1))
        return Index.of(Int(builder, (word,), 0, count - 1))

    def _invocation_index(self) -> Ref:
        return self.builder.built_in(Opcode.LOCAL_INDEX)

    def grid_position(self, width: int) -> tuple[Index, Index]:
        """The invocation's row and column, if the workgroup is `width` wide, a power of two."""
        builder = self.builder
        invocations = range(self.workgroup_size)
        row = builder.compute(
            Opcode.SHIFT_RIGHT_UNSIGNED, self._invocation, builder.constant(width.bit_length() - 1)
        )
        column = builder.compute(Opcode.AND, self._invocation, builder.constant(width - 1))
        y = Int(builder, (row,), 0, self.workgroup_size // width - 1)
        x = Int(builder, (column,), 0, width - 1)
        self._per_invocation |= {
            y: [i // width for i in invocations],
            x: [i % width for i in invocations],
        }
        return Index.of(y), Index.of(x)

    @property
    def invocation(self) -> Index:
        """The invocation's index in its workgroup."""
        return self.grid_position(self.workgroup_size)[1]

    def _touch(self, buffer: BufferName, index: Index, words: int = 1) -> Span:
        assert index.lo >= 0, "the arena's margin is too small"
        self.touched.add(span := Span(buffer, index.lo, index.hi + words))
        return span

    @abstractmethod
    def load(self, buffer: BufferName, index: Index) -> Ref: ...

    @abstractmethod
    def store(self, index: Index, word: Ref) -> None: ...


class BoundMemory(MemoryAccess):
    """Access through bindings: slot i holds the span `bindings[i]`."""

    def __init__(self, builder: KernelBuilder, bindings: Sequence[Span], coherent: bool) -> None:
        super().__init__(builder)
        self._bindings = bindings
        self._coherent = coherent

    def _overlapping(self, span: Span) -> list[tuple[int, Span]]:
        return [
            (slot, bound)
            for slot, bound in enumerate(self._bindings)
            if bound.buffer == span.buffer and bound.start < span.stop and span.start < bound.stop
        ]

    def _element(self, slot: int, index: Index) -> Ref:
        builder = self.builder
        bound = self._bindings[slot]
        writable = bound.buffer == "arena"
        binding = BindingSlot(slot, writable, writable and self._coherent)
        array = builder.declare(
            Opcode.BINDING, Pointer("binding", BasicType.WORD), attribute=binding
        )
        inside = (index + -bound.start).clamped(0, bound.stop - bound.start - 1)
        pointer = builder.uses(Pointer("binding", BasicType.WORD))
        return builder.compute(Opcode.ELEMENT, array, inside.value().low, type=pointer)

    def load(self, buffer: BufferName, index: Index) -> Ref:
        """An index whose range spans several bindings loads from each, and selects."""
        builder = self.builder
        word = None
        for slot, bound in self._overlapping(self._touch(buffer, index)):
            found = builder.compute(Opcode.LOAD, self._element(slot, index))
            if word is None:
                word = found
            else:
                word = builder.compute(Opcode.SELECT, index.value().less(bound.start), word, found)
        if word is None:  # a placeholder, since the kernel is emitted again with other bindings
            return builder.emit(Opcode.ADD, self._invocation, self._invocation)
        return word

    def store(self, index: Index, word: Ref) -> None:
        for slot, bound in self._overlapping(self._touch("arena", index)):
            with self.builder.when((index + -bound.start).inside(bound.stop - bound.start)):
                self.builder.store(self._element(slot, index), word)


class AddressedMemory(MemoryAccess):
    """Access by device address, which is faster on a software driver such as lavapipe.

    That driver checks no bounds on addresses, and compiles a uniform load, whose address is the
    same in the whole workgroup, to a scalar load. Any other load becomes a slow gather.
    """

    iteration_type = BasicType.LONG

    def _invocation_index(self) -> Ref:
        """Prefer the subgroup lane, which is equal if the workgroup is one subgroup.

        The driver's compiler knows the lane as a constant vector, and the local index only at run
        time.
        """
        builder = self.builder
        size = builder.built_in(Opcode.SUBGROUP_SIZE)
        one_subgroup = builder.condition(Opcode.EQUAL, size, builder.constant(self.workgroup_size))
        lane = builder.built_in(Opcode.SUBGROUP_LANE)
        return builder.compute(Opcode.SELECT, one_subgroup, lane, super()._invocation_index())

    def _element(self, buffer: BufferName, index: Index, type: BasicType) -> Ref:
        """Elements that differ by a constant share their base address."""
        builder = self.builder
        long = builder.uses(BasicType.LONG)
        pointer = Pointer("address", type)
        key = "base", buffer, index.terms, type
        if key not in builder.cache:
            offset = builder.compute(Opcode.RESIZE, (index + -index.lo).value().low, type=long)
            distance = builder.compute(
                Opcode.MULTIPLY, offset, builder.constant(4, long), type=long
            )
            start = builder.compute(Opcode.ARGUMENT, type=long, attribute=ADDRESS_OFFSETS[buffer])
            address = builder.compute(Opcode.ADD, start, distance, type=long)
            builder.cache[key] = builder.compute(Opcode.VIEW, address, type=pointer)
        builder.uses(pointer)
        at = builder.constant(index.lo // _words_of(type))
        return builder.compute(Opcode.ELEMENT, builder.cache[key], at, type=pointer)

    def _load(self, buffer: BufferName, index: Index, type: BasicType = BasicType.WORD) -> Ref:
        return self.builder.compute(Opcode.LOAD, self._element(buffer, index, type), type=type)

    def load(self, buffer: BufferName, index: Index) -> Ref:
        builder = self.builder
        self._touch(buffer, index)
        known = self._per_invocation
        divergent = [(known[x], factor) for x, factor in index.terms if x in known]
        uniform = Index(builder, tuple(t for t in index.terms if t[0] not in known), index.offset)
        if not divergent or any(x.low in builder.lane_dependent for x, _ in uniform.terms):
            return self._load(buffer, index)
        # Instead of a gather, load every invocation's word uniformly, and let each select its own.
        # LLVM merges the loads into one vector load where the words are adjacent.
        key = "selected", buffer, index
        if key not in builder.cache:
            for invocation in range(self.workgroup_size):
                distance = sum(values[invocation] * factor for values, factor in divergent)
                word = self._load(buffer, uniform + distance)
                if invocation:
                    number = builder.constant(invocation)
                    is_mine = builder.condition(Opcode.EQUAL, self._invocation, number)
                    word = builder.compute(Opcode.SELECT, is_mine, word, builder.cache[key])
                builder.cache[key] = word
        return int(builder.cache[key])

    def load_float(self, index: Index, type: BasicType) -> Ref:
        """Load a weight that is stored as a float. A double lies at an even index."""
        self._touch("weights", index, _words_of(type))
        return self._load("weights", index, type)

    def store(self, index: Index, word: Ref) -> None:
        self._touch("arena", index)
        self.builder.store(self._element("arena", index, BasicType.WORD), word)


def _words_of(type: BasicType) -> int:
    return 2 if type is BasicType.DOUBLE else 1
