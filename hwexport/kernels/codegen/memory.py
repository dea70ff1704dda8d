"""Emits loads and stores for the arena and the weights, through bindings or by device address."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import (
    QUAD,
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
ALIGNMENT = 16
"""In words: that of a tensor in the arena, and of the margin before the first."""
BINDING_ALIGNMENT = 64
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
                first = start - start % BINDING_ALIGNMENT
                found.append(Span(buffer, first, first))
            start = min(stop, found[-1].start + binding_words)
            found[-1] = found[-1]._replace(stop=max(found[-1].stop, start))
    return found


class MemoryAccess(ABC):
    """Indices count 32-bit words from an `origin`, where a tensor starts. Stores go to the arena.

    Between two barriers, no kernel loads a word that it stores. Equal loads can therefore be
    merged.
    """

    iteration_type = BasicType.WORD

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder = builder
        self.workgroup_size = builder.workgroup_size
        self.touched: set[Span] = set()
        """The words that the kernel can load or store."""
        self.shared_words = 0
        """The size of the kernel's shared memory. Set it before the first access."""
        self._per_invocation: dict[Int, Sequence[int]] = {}
        """For the results of `grid_position`: their value in each invocation of a workgroup."""
        self._invocation = self._invocation_index()

    def number_by_subgroup(self, size: int) -> None:
        """Number the invocations subgroup by subgroup, which their local indices need not do."""
        builder = self.builder
        subgroup = builder.built_in(Opcode.SUBGROUP_ID)
        first = builder.bitwise(Opcode.MULTIPLY, subgroup, size)
        lane = builder.built_in(Opcode.SUBGROUP_LANE)
        self._invocation = builder.compute(Opcode.ADD, first, lane)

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
    def load(self, buffer: BufferName, index: Index, origin: int = 0) -> Ref: ...

    @abstractmethod
    def store(self, index: Index, word: Ref, origin: int = 0) -> None: ...

    def store_adjacent(self, index: Index, words: Sequence[Ref], origin: int = 0) -> None:
        for i, word in enumerate(words):
            self.store(index + i, word, origin)

    def zero_after(self, words: Sequence[Ref]) -> Ref | None:
        """A zero that seems to depend on the words, if that makes a driver compute them first."""
        return None

    def shared_element(self, index: Index) -> Ref:
        assert index.lo >= 0 and index.hi < self.shared_words, "outside the shared memory"
        builder = self.builder
        pointer = Pointer("shared", BasicType.WORD)
        array = builder.declare(Opcode.SHARED, pointer, self.shared_words)
        at = index.value().low
        return builder.compute(Opcode.ELEMENT, array, at, type=builder.uses(pointer))

    def load_shared(self, index: Index) -> Ref:
        builder = self.builder
        key = "shared", index, builder.barriers
        if key not in builder.cache:
            builder.cache[key] = builder.load(self.shared_element(index))
        return int(builder.cache[key])

    def store_shared(self, index: Index, word: Ref) -> None:
        self.builder.store(self.shared_element(index), word)


class BoundMemory(MemoryAccess):
    """Access through bindings: slot i holds the span `bindings[i]`.

    If it is `wide`, a word is loaded with its whole quad wherever its place in the quad is known.
    Four adjacent words then take one load.
    """

    def __init__(
        self, builder: KernelBuilder, bindings: Sequence[Span], coherent: bool, wide: bool = False
    ) -> None:
        super().__init__(builder)
        self._bindings = bindings
        self._coherent = coherent
        self._wide = wide

    def _overlapping(self, span: Span) -> list[tuple[int, Span]]:
        return [
            (slot, bound)
            for slot, bound in enumerate(self._bindings)
            if bound.buffer == span.buffer and bound.start < span.stop and span.start < bound.stop
        ]

    def _place_in_quad(self, index: Index) -> int | None:
        known = self._wide and all(factor % QUAD == 0 for _, factor in index.terms)
        return index.offset % QUAD if known else None

    def _element(self, slot: int, index: Index, type: BasicType, is_store: bool = False) -> Ref:
        """Wide loads see the arena as read-only if they can, which lets drivers cache them."""
        builder = self.builder
        bound = self._bindings[slot]
        writable = bound.buffer == "arena" and (is_store or self._coherent or not self._wide)
        binding = BindingSlot(slot, writable, writable and self._coherent)
        array = builder.declare(Opcode.BINDING, Pointer("binding", type), attribute=binding)
        at, _ = divmod(index + -bound.start, _words_of(type))
        inside = at.clamped(0, (bound.stop - bound.start) // _words_of(type) - 1)
        pointer = builder.uses(Pointer("binding", type))
        return builder.compute(Opcode.ELEMENT, array, inside.value().low, type=pointer)

    def load(self, buffer: BufferName, index: Index, origin: int = 0) -> Ref:
        """An index whose range spans several bindings loads from each, and selects."""
        builder = self.builder
        place = self._place_in_quad(index + origin)
        type = BasicType.WORD if place is None else BasicType.WORD_QUAD
        index += origin - (place or 0)
        word = None
        for slot, bound in self._overlapping(self._touch(buffer, index, _words_of(type))):
            found = builder.compute(Opcode.LOAD, self._element(slot, index, type), type=type)
            if place is not None:
                found = builder.extract(found, place)
            if word is None:
                word = found
            else:
                word = builder.compute(Opcode.SELECT, index.value().less(bound.start), word, found)
        if word is None:  # a placeholder, since the kernel is emitted again with other bindings
            return builder.emit(Opcode.ADD, self._invocation, self._invocation)
        return word

    def _store(self, index: Index, value: Ref, type: BasicType) -> None:
        for slot, bound in self._overlapping(self._touch("arena", index, _words_of(type))):
            with self.builder.when((index + -bound.start).inside(bound.stop - bound.start)):
                self.builder.store(self._element(slot, index, type, is_store=True), value)

    def store(self, index: Index, word: Ref, origin: int = 0) -> None:
        self._store(index + origin, word, BasicType.WORD)

    def store_adjacent(self, index: Index, words: Sequence[Ref], origin: int = 0) -> None:
        if len(words) == QUAD and self._place_in_quad(index + origin) == 0:
            quad = self.builder.emit(Opcode.COMBINE, *words, type=BasicType.WORD_QUAD)
            self._store(index + origin, quad, BasicType.WORD_QUAD)
        else:
            super().store_adjacent(index, words, origin)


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

    def _element(self, buffer: BufferName, index: Index, origin: int, type: BasicType) -> Ref:
        """Elements of a tensor that differ by a constant share their base address.

        The origin is one constant of its own, so that layers of one shape can share a kernel.
        """
        builder = self.builder
        long = builder.uses(BasicType.LONG)
        pointer = Pointer("address", type)
        before = min(
            index.lo - index.lo % ALIGNMENT, 0
        )  # a tap in the padding is before the origin
        index += -before
        origin += before
        key = "base", buffer, origin, index.terms, type
        if key not in builder.cache:
            varying = (index + -index.lo).value().low
            words = builder.emit(Opcode.ADD, varying, builder.constant(origin))
            for x, factor in index.terms:
                if x.lo == x.hi:  # the zero of `_unshared`, which `value` leaves out
                    hidden = builder.bitwise(Opcode.MULTIPLY, x.low, factor)
                    words = builder.compute(Opcode.ADD, words, hidden)
            offset = builder.compute(Opcode.RESIZE, words, type=long)
            distance = builder.compute(
                Opcode.MULTIPLY, offset, builder.constant(4, long), type=long
            )
            start = builder.compute(Opcode.ARGUMENT, type=long, attribute=ADDRESS_OFFSETS[buffer])
            address = builder.compute(Opcode.ADD, start, distance, type=long)
            builder.cache[key] = builder.compute(Opcode.VIEW, address, type=pointer)
        builder.uses(pointer)
        at = builder.constant(index.lo // _words_of(type))
        return builder.compute(Opcode.ELEMENT, builder.cache[key], at, type=pointer)

    def _load(
        self, buffer: BufferName, index: Index, origin: int, type: BasicType = BasicType.WORD
    ) -> Ref:
        element = self._element(buffer, index, origin, type)
        return self.builder.compute(Opcode.LOAD, element, type=type)

    def load(self, buffer: BufferName, index: Index, origin: int = 0) -> Ref:
        builder = self.builder
        self._touch(buffer, index + origin)
        known = self._per_invocation
        divergent = [(known[x], factor) for x, factor in index.terms if x in known]
        uniform = Index(builder, tuple(t for t in index.terms if t[0] not in known), index.offset)
        if not divergent or any(x.low in builder.lane_dependent for x, _ in uniform.terms):
            return self._load(buffer, index, origin)
        distances = tuple(
            sum(values[invocation] * factor for values, factor in divergent)
            for invocation in range(self.workgroup_size)
        )
        even = (origin, *distances, *(factor for _, factor in uniform.terms))
        if distances[1] - distances[0] != 2 or any(number % 2 for number in even):
            return self._selected(buffer, uniform, origin, distances, BasicType.WORD)
        # Every other word, as with a stride of 2: the pairs of words are adjacent.
        half = uniform.offset % 2
        self._touch(buffer, index + (origin - half), 2)
        pair = self._selected(buffer, uniform + -half, origin, distances, BasicType.LONG)
        if half:
            shift = builder.constant(32)
            pair = builder.compute(Opcode.SHIFT_RIGHT_UNSIGNED, pair, shift, type=BasicType.LONG)
        return builder.compute(Opcode.RESIZE, pair)

    def _selected(
        self,
        buffer: BufferName,
        index: Index,
        origin: int,
        distances: tuple[int, ...],
        type: BasicType,
    ) -> Ref:
        """Instead of a gather, load each invocation's element uniformly, and select one's own.

        LLVM merges the loads into one vector load where the elements are adjacent.
        """
        builder = self.builder
        key = "selected", buffer, index, origin, distances, type
        if key not in builder.cache:
            if distances[1] - distances[0] == _words_of(type):
                index = self._unshared(buffer, index, origin, distances)
            found, *others = (self._load(buffer, index + d, origin, type) for d in distances)
            for invocation, other in enumerate(others, 1):
                number = builder.constant(invocation)
                is_mine = builder.condition(Opcode.EQUAL, self._invocation, number)
                found = builder.compute(Opcode.SELECT, is_mine, other, found, type=type)
            builder.cache[key] = found
        return int(builder.cache[key])

    def _hidden_zero(self) -> Ref:
        """A zero that the driver's compiler cannot see through: no grid has a third axis."""
        workgroup = self.builder.built_in(Opcode.WORKGROUP_ID, BasicType.WORD_TRIPLE)
        return self.builder.extract(workgroup, 2)

    def zero_after(self, words: Sequence[Ref]) -> Ref | None:
        """A store lies behind a branch if it has a condition, and always without AVX-512.

        LLVM moves the products behind those branches, but not their loads, and so spills all that
        they load. It cannot if the first store seems to need every result.
        """
        everything = reduce(partial(self.builder.compute, Opcode.XOR), words)
        return self.builder.compute(Opcode.AND, everything, self._hidden_zero())

    def _unshared(
        self, buffer: BufferName, index: Index, origin: int, distances: Sequence[int]
    ) -> Index:
        """An equal index, whose words at these distances no earlier load is known to have.

        LLVM reuses a word that the window of another tap has loaded, and can then merge neither
        run of loads. Adding a hidden zero keeps the two apart.
        """
        builder = self.builder
        zero = Int(builder, (self._hidden_zero(),), 0, 0)
        for copy in itertools.count():
            keys = [("taken", buffer, origin, index + distance, copy) for distance in distances]
            if not any(key in builder.cache for key in keys):
                builder.cache.update(dict.fromkeys(keys))
                break
        return index + Index(builder, ((zero, copy),))

    def load_float(self, index: Index, origin: int, type: BasicType) -> Ref:
        """Load a weight that is stored as a float. A double lies at an even index."""
        self._touch("weights", index + origin, _words_of(type))
        return self._load("weights", index, origin, type)

    def store(self, index: Index, word: Ref, origin: int = 0) -> None:
        self._touch("arena", index + origin)
        self.builder.store(self._element("arena", index, origin, BasicType.WORD), word)


def _words_of(type: BasicType) -> int:
    return {BasicType.DOUBLE: 2, BasicType.LONG: 2, BasicType.WORD_QUAD: QUAD}.get(type, 1)
