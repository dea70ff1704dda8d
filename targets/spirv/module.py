"""Writes one SPIR-V 1.3 compute module: ids, sections, shared types and control flow."""

import struct
from collections import ChainMap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hwexport.targets.spirv.opcodes import (
    EXTENSIONS,
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    Op,
    Scope,
    Semantics,
    Storage,
)

_MAGIC, _VERSION = 0x07230203, 0x00010300
_LOGICAL, _PHYSICAL_64, _GLSL450, _VULKAN = 0, 5348, 1, 3
_COMPUTE, _LOCAL_SIZE = 5, 17
_FIRST_ID = 128  # above every literal operand, so that none is taken for a varying value


def _text(string: str) -> tuple[int, ...]:
    data = string.encode() + b"\0" * (4 - len(string) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


def _encode(op: Op, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | op, *operands]


class Module:
    """Values are 32-bit words unless they name a type. A pure instruction is emitted once."""

    def __init__(self) -> None:
        self._bound = _FIRST_ID
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._body: list[int] = []
        self._shared: dict[Hashable, int] = {}
        self._interface: list[int] = []
        self._trips = 1
        self.capabilities = {Capability.Shader}
        self.known: ChainMap[Hashable, Any] = ChainMap()
        """What has been computed in the blocks that enclose the current one."""
        self.varying: set[int] = set()
        """The values that follow from an invocation's place in its workgroup."""
        self.iterations = 0
        """Of all the loops that one invocation runs."""
        self._glsl = self._id()
        self.word = self.integer(32)
        self.bool = self.type(Op.TypeBool)

    @property
    def size(self) -> int:
        """Of the code, in words."""
        return len(self._body)

    def _id(self) -> int:
        self._bound += 1
        return self._bound - 1

    # Declarations

    def type(self, op: Op, *operands: int, tag: Hashable = None) -> int:
        key = op, operands, tag
        if key not in self._shared:
            self._shared[key] = self._id()
            self._globals += _encode(op, self._shared[key], *operands)
        return self._shared[key]

    def integer(self, bits: int, signed: bool = False) -> int:
        if bits != 32:
            self.capabilities.add(Capability.Int64 if bits == 64 else Capability.Int8)
        return self.type(Op.TypeInt, bits, int(signed))

    def float(self, bits: int) -> int:
        if bits == 64:
            self.capabilities.add(Capability.Float64)
        return self.type(Op.TypeFloat, bits)

    def pointer(self, storage: Storage, kind: int) -> int:
        return self.type(Op.TypePointer, storage, kind)

    def declare(self, op: Op, kind: int, *operands: int, tag: Hashable = None) -> int:
        """A constant, or a global variable, which `tag` tells from others of its type."""
        key = op, kind, operands, tag
        if key not in self._shared:
            self._shared[key] = self._id()
            self._globals += _encode(op, kind, self._shared[key], *operands)
        return self._shared[key]

    def global_variable(self, storage: Storage, kind: int, tag: Hashable = None) -> int:
        return self.declare(Op.Variable, self.pointer(storage, kind), storage, tag=tag)

    def decorate(self, target: int, *operands: int, op: Op = Op.Decorate) -> None:
        if (key := (op, target, operands)) not in self._shared:
            self._shared[key] = target
            self._decorations += _encode(op, target, *operands)

    def block(self, member: int, stride: int, length: int | None = None) -> int:
        """The type of a buffer that holds one array."""
        if length is None:
            array = self.type(Op.TypeRuntimeArray, member)
        else:
            array = self.type(Op.TypeArray, member, self.constant(length), tag="block")
        block = self.type(Op.TypeStruct, array)
        self.decorate(array, Decoration.ArrayStride, stride)
        self.decorate(block, Decoration.Block)
        self.decorate(block, 0, Decoration.Offset, 0, op=Op.MemberDecorate)
        return block

    def constant(self, number: int, bits: int = 32, kind: int | None = None) -> int:
        """With `kind`, the number is the bit pattern of a value of that type."""
        key = number % (1 << bits), bits, kind
        if key not in self._shared:
            words = (number >> at & 0xFFFFFFFF for at in range(0, bits, 32))
            self._shared[key] = self.declare(Op.Constant, kind or self.integer(bits), *words)
        return self._shared[key]

    # Instructions

    def emit(self, op: Op, *operands: int) -> None:
        self._body += _encode(op, *operands)

    def fresh(self, op: Op, kind: int, *operands: int) -> int:
        result = self._id()
        self.emit(op, kind, result, *operands)
        if not self.varying.isdisjoint(operands):
            self.varying.add(result)
        return result

    def pure(self, op: Op, kind: int, *operands: int) -> int:
        key = op, kind, operands
        for scope in self.known.maps:
            if key in scope:
                return int(scope[key])
        self.known[key] = result = self.fresh(op, kind, *operands)
        return result

    def compute(self, op: Op, *operands: int) -> int:
        return self.pure(op, self.word, *operands)

    def test(self, op: Op, *operands: int) -> int:
        return self.pure(op, self.bool, *operands)

    def both(self, a: int | None, b: int | None) -> int | None:
        """The conjunction of two tests, of which None always holds."""
        return self.test(Op.LogicalAnd, a, b) if a and b else a or b

    def glsl(self, function: Glsl, *operands: int, kind: int | None = None) -> int:
        return self.pure(Op.ExtInst, kind or self.word, self._glsl, function, *operands)

    def extended(self, op: Op, a: int, b: int) -> tuple[int, int]:
        """The low and the high word of a product."""
        pair = self.pure(op, self.type(Op.TypeStruct, self.word, self.word), a, b)
        low, high = (self.compute(Op.CompositeExtract, pair, i) for i in (0, 1))
        return low, high

    def dot(self, signed: int, other: int, other_is_signed: bool) -> int:
        """The sum of the products of two words' bytes."""
        self.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
        return self.fresh(Op.SDot if other_is_signed else Op.SUDot, self.word, signed, other, 0)

    def built_in(self, which: BuiltIn, axis: int | None = None) -> int:
        kind = self.word if axis is None else self.type(Op.TypeVector, self.word, 3)
        variable = self.global_variable(Storage.Input, kind, which)
        if variable not in self._interface:
            self.decorate(variable, Decoration.BuiltIn, which)
            self._interface.append(variable)
        if which.name.startswith("Subgroup"):
            self.capabilities.add(Capability.GroupNonUniform)
        if which not in (BuiltIn.WorkgroupId, BuiltIn.SubgroupSize):
            self.varying.add(variable)
        value = self.pure(Op.Load, kind, variable)
        return value if axis is None else self.compute(Op.CompositeExtract, value, axis)

    def variable(self, initial: int, kind: int | None = None) -> int:
        result, pointer = self._id(), self.pointer(Storage.Function, kind or self.word)
        self._locals += _encode(Op.Variable, pointer, result, Storage.Function)
        self.set(result, initial)
        return result

    def get(self, variable: int, kind: int | None = None) -> int:
        return self.fresh(Op.Load, kind or self.word, variable)

    def set(self, variable: int, value: int) -> None:
        self.emit(Op.Store, variable, value)

    def barrier(self, memory: Semantics) -> None:
        """The workgroup meets here, and each invocation sees what the others wrote to `memory`."""
        semantics = Semantics.AcquireRelease | memory
        if Capability.VulkanMemoryModel in self.capabilities:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        scope = self.constant(Scope.Workgroup)
        self.emit(Op.ControlBarrier, scope, scope, self.constant(semantics))

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed or loaded inside is not reused afterwards."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def when(self, condition: int | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        then, merge = self._id(), self._id()
        self.emit(Op.SelectionMerge, merge, 0)
        self.emit(Op.BranchConditional, condition, then, merge)
        self.emit(Op.Label, then)
        with self.scope():
            yield
        self.emit(Op.Branch, merge)
        self.emit(Op.Label, merge)

    @contextmanager
    def loop(self, count: int, unroll: bool) -> Iterator[int]:
        """Run the block `count` times, which is at least once. Yields the counter.

        Without `unroll` the driver is asked to keep the loop, which saves compile time.
        """
        counter = self.variable(self.constant(0))
        header, body, latch, merge = (self._id() for _ in range(4))
        self.emit(Op.Branch, header)
        self.emit(Op.Label, header)
        self.emit(Op.LoopMerge, merge, latch, 0 if unroll else 2)
        self.emit(Op.Branch, body)
        self.emit(Op.Label, body)
        self._trips *= count
        self.iterations += self._trips
        with self.scope():
            yield (current := self.get(counter))
            self.emit(Op.Branch, latch)
            self.emit(Op.Label, latch)
            self.set(counter, following := self.compute(Op.IAdd, current, self.constant(1)))
            again = self.test(Op.ULessThan, following, self.constant(count))
            self.emit(Op.BranchConditional, again, header, merge)
        self._trips //= count
        self.emit(Op.Label, merge)

    def assemble(self, workgroup: int) -> bytes:
        void, needs = self.type(Op.TypeVoid), sorted(self.capabilities)
        signature, main, entry = self.type(Op.TypeFunction, void), self._id(), self._id()
        words = [_MAGIC, _VERSION, 0, self._bound, 0]
        for capability in needs:
            words += _encode(Op.Capability, capability)
        for capability in filter(EXTENSIONS.__contains__, needs):
            words += _encode(Op.Extension, *_text(EXTENSIONS[capability]))
        words += _encode(Op.ExtInstImport, self._glsl, *_text("GLSL.std.450"))
        words += _encode(
            Op.MemoryModel,
            _PHYSICAL_64 if Capability.PhysicalStorageBufferAddresses in needs else _LOGICAL,
            _VULKAN if Capability.VulkanMemoryModel in needs else _GLSL450,
        )
        words += _encode(Op.EntryPoint, _COMPUTE, main, *_text("main"), *self._interface)
        words += _encode(Op.ExecutionMode, main, _LOCAL_SIZE, workgroup, 1, 1)
        words += self._decorations + self._globals
        words += _encode(Op.Function, void, main, 0, signature) + _encode(Op.Label, entry)
        words += self._locals + self._body + _encode(Op.Return) + _encode(Op.FunctionEnd)
        return struct.pack(f"<{len(words)}I", *words)
