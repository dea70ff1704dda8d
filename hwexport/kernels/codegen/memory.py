"""How a kernel reaches the arena and the weights: through bindings, or by device address."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import (
    Basic,
    BindingSlot,
    BufferName,
    Id,
    Opcode,
    Pointer,
)

ITERATION_OFFSET = 16
ARGUMENT_BYTES = 24
"""A dispatch's arguments are the addresses of the weights and the arena, and its iteration."""
_BINDING_ALIGNMENT = 64
"""In words: the largest minStorageBufferOffsetAlignment that Vulkan allows."""


class Span(NamedTuple):
    """Words of a buffer, from `start` up to but not including `stop`."""

    buffer: BufferName
    start: int
    stop: int


def cover(spans: Iterable[Span], longest: int) -> list[Span]:
    """The fewest bindings, of at most `longest` words each, that hold all the spans."""
    found: list[Span] = []
    for buffer, start, stop in sorted(spans):
        while start < stop:
            if not found or found[-1].buffer != buffer or start >= found[-1].start + longest:
                first = start - start % _BINDING_ALIGNMENT
                found.append(Span(buffer, first, first))
            start = min(stop, found[-1].start + longest)
            found[-1] = found[-1]._replace(stop=max(found[-1].stop, start))
    return found


class MemoryAccess(ABC):
    """Indices count 32-bit words. Between two barriers, no kernel loads a word that it stores."""

    iteration_type = Basic.WORD

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder = builder
        self.workgroup = builder.workgroup
        self.touched: set[Span] = set()
        self._patterns: dict[Int, Sequence[int]] = {}
        """For numbers that depend only on the lane: their value in each lane of a workgroup."""
        self._lane = self._find_lane()

    def iteration(self, count: int) -> Index:
        """The iteration of a dispatch that is repeated `count` times."""
        m = self.builder
        word = m.compute(Opcode.ARGUMENT, type=self.iteration_type, attribute=ITERATION_OFFSET)
        if self.iteration_type is Basic.LONG:
            word = m.compute(Opcode.RESIZE, word)
        word = m.compute(Opcode.MIN_UNSIGNED, word, m.constant(count - 1))
        return Index.of(Int(m, (word,), 0, count - 1))

    def _find_lane(self) -> Id:
        return self.builder.built_in(Opcode.LOCAL_INDEX)

    def lanes(self, width: int) -> tuple[Index, Index]:
        """An invocation's row and column, in a workgroup whose width is this power of two."""
        m = self.builder
        each = range(self.workgroup)
        row = m.compute(Opcode.SHIFT_RIGHT_UNSIGNED, self._lane, m.constant(width.bit_length() - 1))
        column = m.compute(Opcode.AND, self._lane, m.constant(width - 1))
        y = Int(m, (row,), 0, self.workgroup // width - 1)
        x = Int(m, (column,), 0, width - 1)
        self._patterns |= {y: [i // width for i in each], x: [i % width for i in each]}
        return Index.of(y), Index.of(x)

    @property
    def lane(self) -> Index:
        return self.lanes(self.workgroup)[1]

    def _touch(self, buffer: BufferName, index: Index, words: int = 1) -> Span:
        assert index.lo >= 0, "the arena's margin is too small"
        self.touched.add(span := Span(buffer, index.lo, index.hi + words))
        return span

    @abstractmethod
    def load(self, buffer: BufferName, index: Index) -> Id: ...

    @abstractmethod
    def store(self, index: Index, word: Id) -> None: ...


class BoundMemory(MemoryAccess):
    """Binding i holds `bindings[i]`. With no bindings, it only finds out what is touched."""

    def __init__(self, builder: KernelBuilder, bindings: Sequence[Span], coherent: bool) -> None:
        super().__init__(builder)
        self._bindings = bindings
        self._coherent = coherent

    def _holders(self, span: Span) -> list[tuple[int, Span]]:
        return [
            (slot, held)
            for slot, held in enumerate(self._bindings)
            if held.buffer == span.buffer and held.start < span.stop and span.start < held.stop
        ]

    def _element(self, slot: int, index: Index) -> Id:
        m = self.builder
        held = self._bindings[slot]
        writable = held.buffer == "arena"
        binding = BindingSlot(slot, writable, writable and self._coherent)
        array = m.declare(Opcode.BINDING, attribute=binding)
        inside = (index + -held.start).clamped(0, held.stop - held.start - 1)
        pointer = m.uses(Pointer("binding", Basic.WORD))
        return m.compute(Opcode.ELEMENT, array, inside.value().low, type=pointer)

    def load(self, buffer: BufferName, index: Index) -> Id:
        m = self.builder
        word = None
        for slot, held in self._holders(self._touch(buffer, index)):
            found = m.compute(Opcode.LOAD, self._element(slot, index))
            before = word and index.value().less(held.start)
            word = m.compute(Opcode.SELECT, before, word, found) if word and before else found
        return word or m.emit(Opcode.ADD, self._lane, self._lane)  # any value will do

    def store(self, index: Index, word: Id) -> None:
        for slot, held in self._holders(self._touch("arena", index)):
            with self.builder.when((index + -held.start).inside(held.stop - held.start)):
                self.builder.store(self._element(slot, index), word)


class AddressedMemory(MemoryAccess):
    """The arguments hold the addresses of the weights and of the arena.

    A CPU driver checks no bounds on these, and turns a load that a workgroup shares into a scalar
    one. Any other load is a slow gather.
    """

    iteration_type = Basic.LONG

    def _find_lane(self) -> Id:
        """In a workgroup of one subgroup the two lanes are equal, but only one is a constant."""
        m = self.builder
        whole = m.test(Opcode.EQUAL, m.built_in(Opcode.SUBGROUP_SIZE), m.constant(self.workgroup))
        in_subgroup = m.built_in(Opcode.SUBGROUP_LANE)
        return m.compute(Opcode.SELECT, whole, in_subgroup, super()._find_lane())

    def _element(self, buffer: BufferName, index: Index, type: Basic) -> Id:
        """Elements that differ by a constant share their base address."""
        m = self.builder
        long = m.uses(Basic.LONG)
        pointer = Pointer("address", type)
        key = "base", buffer, index.terms, type
        if key not in m.known:
            moving = m.compute(Opcode.RESIZE, (index + -index.lo).value().low, type=long)
            distance = m.compute(Opcode.MULTIPLY, moving, m.constant(4, long), type=long)
            start = m.compute(Opcode.ARGUMENT, type=long, attribute=8 * (buffer == "arena"))
            address = m.compute(Opcode.ADD, start, distance, type=long)
            m.known[key] = m.compute(Opcode.VIEW, address, type=pointer)
        m.uses(pointer)
        at = m.constant(index.lo // _words_of(type))
        return m.compute(Opcode.ELEMENT, m.known[key], at, type=pointer)

    def _load(self, buffer: BufferName, index: Index, type: Basic = Basic.WORD) -> Id:
        return self.builder.compute(Opcode.LOAD, self._element(buffer, index, type), type=type)

    def load(self, buffer: BufferName, index: Index) -> Id:
        m = self.builder
        self._touch(buffer, index)
        own = [(self._patterns[x], k) for x, k in index.terms if x in self._patterns]
        shared = Index(m, tuple(t for t in index.terms if t[0] not in self._patterns), index.offset)
        if not own or any(x.low in m.varying for x, _ in shared.terms):
            return self._load(buffer, index)
        # Each lane picks its word from shared loads. LLVM merges neighbours into a vector load.
        if (key := ("picked", buffer, index)) not in m.known:
            for lane in range(self.workgroup):
                word = self._load(buffer, shared + sum(p[lane] * k for p, k in own))
                if lane:
                    mine = m.test(Opcode.EQUAL, self._lane, m.constant(lane))
                    word = m.compute(Opcode.SELECT, mine, word, m.known[key])
                m.known[key] = word
        return int(m.known[key])

    def load_float(self, index: Index, type: Basic) -> Id:
        """A weight. One of 64 bits lies at an even index."""
        self._touch("weights", index, _words_of(type))
        return self._load("weights", index, type)

    def store(self, index: Index, word: Id) -> None:
        self._touch("arena", index)
        self.builder.store(self._element("arena", index, Basic.WORD), word)


def _words_of(type: Basic) -> int:
    return 2 if type is Basic.DOUBLE else 1
