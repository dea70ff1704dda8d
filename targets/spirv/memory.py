"""How a kernel reaches the arena and the weights: through bindings, or by device address."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from hwexport.targets.spirv.index import Index
from hwexport.targets.spirv.integers import Int
from hwexport.targets.spirv.module import Module
from hwexport.targets.spirv.opcodes import (
    Access,
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    Op,
    Storage,
)

Buffer = Literal["arena", "weights"]

TURN_OFFSET, PUSHED_BYTES = 16, 24
"""The push constants are two addresses, and the turn of a repeated dispatch."""
_BINDING_ALIGNMENT = 64
"""In words: the largest minStorageBufferOffsetAlignment that Vulkan allows."""


class Span(NamedTuple):
    """Words of a buffer, from `start` up to but not including `stop`."""

    buffer: Buffer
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


class Memory(ABC):
    """Indices count 32-bit words. No stage of a kernel loads a word that it stores."""

    def __init__(self, module: Module, workgroup: int) -> None:
        self.module, self.workgroup = module, workgroup
        self.touched: set[Span] = set()
        self._patterns: dict[Int, Sequence[int]] = {}
        """The value, in each invocation of a workgroup, of the numbers that depend on no more."""
        self._lane = self._find_lane()
        self.repeated = False
        """Its push constants go on, with the number of the turn."""

    def _pushed(self, index: int, bits: int) -> int:
        """The push constants, as an array of words of this width."""
        m, kind, size = self.module, self.module.integer(bits), bits // 8
        length = (PUSHED_BYTES if self.repeated else TURN_OFFSET) // size
        block = m.global_variable(Storage.PushConstant, m.block(kind, size, length))
        pointer = m.pointer(Storage.PushConstant, kind)
        field = m.pure(Op.AccessChain, pointer, block, m.constant(0), m.constant(index))
        return m.pure(Op.Load, kind, field)

    def _turn(self) -> int:
        return self._pushed(TURN_OFFSET // 4, 32)

    def turn(self, count: int) -> Index:
        """Of a dispatch that is repeated `count` times."""
        m = self.module
        return Index.of(
            Int(m, (m.glsl(Glsl.UMin, self._turn(), m.constant(count - 1)),), 0, count - 1)
        )

    def _find_lane(self) -> int:
        return self.module.built_in(BuiltIn.LocalInvocationIndex)

    def lanes(self, width: int) -> tuple[Index, Index]:
        """An invocation's row and column, in a workgroup whose width is this power of two."""
        m, each = self.module, range(self.workgroup)
        row = m.compute(Op.ShiftRightLogical, self._lane, m.constant(width.bit_length() - 1))
        column = m.compute(Op.BitwiseAnd, self._lane, m.constant(width - 1))
        y, x = Int(m, (row,), 0, self.workgroup // width - 1), Int(m, (column,), 0, width - 1)
        self._patterns |= {y: [i // width for i in each], x: [i % width for i in each]}
        return Index.of(y), Index.of(x)

    @property
    def lane(self) -> Index:
        return self.lanes(self.workgroup)[1]

    def _touch(self, buffer: Buffer, index: Index, words: int = 1) -> Span:
        assert index.lo >= 0, "the arena's margin is too small"
        self.touched.add(span := Span(buffer, index.lo, index.hi + words))
        return span

    @abstractmethod
    def load(self, buffer: Buffer, index: Index) -> int: ...

    @abstractmethod
    def store(self, index: Index, word: int) -> None: ...


class BoundMemory(Memory):
    """Binding i holds `bindings[i]`. With no bindings, it only finds out what is touched."""

    def __init__(
        self, module: Module, workgroup: int, bindings: Sequence[Span], coherent: bool
    ) -> None:
        super().__init__(module, workgroup)
        self._bindings, self._coherent = bindings, coherent

    def _holders(self, span: Span) -> list[tuple[int, Span]]:
        return [
            (slot, held)
            for slot, held in enumerate(self._bindings)
            if held.buffer == span.buffer and held.start < span.stop and span.start < held.stop
        ]

    def _element(self, slot: int, index: Index) -> int:
        m, held = self.module, self._bindings[slot]
        variable = m.global_variable(Storage.StorageBuffer, m.block(m.word, 4), slot)
        m.decorate(variable, Decoration.DescriptorSet, 0)
        m.decorate(variable, Decoration.Binding, slot)
        if held.buffer == "weights":
            m.decorate(variable, Decoration.NonWritable)
        elif self._coherent:
            m.decorate(variable, Decoration.Coherent)
        inside = (index + -held.start).clamped(0, held.stop - held.start - 1)
        pointer = m.pointer(Storage.StorageBuffer, m.word)
        return m.pure(Op.AccessChain, pointer, variable, m.constant(0), inside.value().low)

    def load(self, buffer: Buffer, index: Index) -> int:
        m, word = self.module, None
        for slot, held in self._holders(self._touch(buffer, index)):
            found = m.compute(Op.Load, self._element(slot, index))
            before = word and index.value().less(held.start)
            word = m.compute(Op.Select, before, word, found) if word and before else found
        return word or m.fresh(Op.IAdd, m.word, self._lane, self._lane)  # any value will do

    def store(self, index: Index, word: int) -> None:
        for slot, held in self._holders(self._touch("arena", index)):
            with self.module.when((index + -held.start).inside(held.stop - held.start)):
                self.module.emit(Op.Store, self._element(slot, index), word)


class AddressedMemory(Memory):
    """The push constants are the addresses of the weights and of the arena.

    A CPU driver checks no bounds on these, and turns a load that a workgroup shares into a scalar
    one. Any other load is a slow gather.
    """

    def _find_lane(self) -> int:
        """The two are equal in a workgroup of one subgroup, but only the first is a constant."""
        m = self.module
        whole = m.test(Op.IEqual, m.built_in(BuiltIn.SubgroupSize), m.constant(self.workgroup))
        in_subgroup = m.built_in(BuiltIn.SubgroupLocalInvocationId)
        return m.compute(Op.Select, whole, in_subgroup, super()._find_lane())

    def _turn(self) -> int:
        return self.module.compute(Op.UConvert, self._pushed(TURN_OFFSET // 8, 64))

    def _element(self, buffer: Buffer, index: Index, kind: int, words: int = 1) -> int:
        """Elements that differ by a constant share their base address."""
        m, long = self.module, self.module.integer(64)
        m.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        key = "base", buffer, index.terms, kind
        if key not in m.known:
            moving = m.pure(Op.UConvert, long, (index + -index.lo).value().low)
            distance = m.pure(Op.IMul, long, moving, m.constant(4, 64))
            address = m.pure(Op.IAdd, long, self._pushed(int(buffer == "arena"), 64), distance)
            array = m.pointer(Storage.PhysicalStorageBuffer, m.block(kind, 4 * words))
            m.known[key] = m.pure(Op.ConvertUToPtr, array, address)
        pointer, at = m.pointer(Storage.PhysicalStorageBuffer, kind), index.lo // words
        return m.pure(Op.AccessChain, pointer, m.known[key], m.constant(0), m.constant(at))

    def _load(self, buffer: Buffer, index: Index, kind: int, words: int = 1) -> int:
        element = self._element(buffer, index, kind, words)
        return self.module.pure(Op.Load, kind, element, Access.Aligned, 4 * words)

    def load(self, buffer: Buffer, index: Index) -> int:
        m = self.module
        self._touch(buffer, index)
        own = [(self._patterns[x], k) for x, k in index.terms if x in self._patterns]
        shared = Index(m, tuple(t for t in index.terms if t[0] not in self._patterns), index.offset)
        if not own or any(x.low in m.varying for x, _ in shared.terms):
            return self._load(buffer, index, m.word)
        # Each lane picks its word from shared loads. LLVM merges neighbours into a vector load.
        if (key := ("picked", buffer, index)) not in m.known:
            for lane in range(self.workgroup):
                word = self._load(buffer, shared + sum(p[lane] * k for p, k in own), m.word)
                if lane:
                    mine = m.test(Op.IEqual, self._lane, m.constant(lane))
                    word = m.compute(Op.Select, mine, word, m.known[key])
                m.known[key] = word
        return int(m.known[key])

    def load_float(self, index: Index, bits: int) -> int:
        """A weight. One of 64 bits lies at an even index."""
        self._touch("weights", index, bits // 32)
        return self._load("weights", index, self.module.float(bits), bits // 32)

    def store(self, index: Index, word: int) -> None:
        self._touch("arena", index)
        element = self._element("arena", index, self.module.word)
        self.module.emit(Op.Store, element, word, Access.Aligned, 4)
