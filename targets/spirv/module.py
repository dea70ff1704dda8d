"""Writes one SPIR-V 1.3 compute module: ids, sections, shared types and control flow."""

import struct
from collections import ChainMap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any


class Op(IntEnum):
    """The instructions that we emit, by their numbers in the SPIR-V specification."""

    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeVector = 23
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    Constant = 43
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeExtract = 81
    UConvert = 113
    ConvertUToPtr = 120
    IAdd = 128
    IMul = 132
    UDiv = 134
    UMulExtended = 151
    SMulExtended = 152
    LogicalOr = 166
    LogicalAnd = 167
    Select = 169
    IEqual = 170
    INotEqual = 171
    ULessThan = 176
    SLessThan = 177
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseAnd = 199
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253


class Glsl(IntEnum):
    SMin = 39
    SMax = 42
    FindUMsb = 75


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationId = 27


class _Storage(IntEnum):
    Input = 1
    Function = 7
    PushConstant = 9
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class _Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35


_MAGIC, _VERSION = 0x07230203, 0x00010300
_SHADER, _INT64, _DEVICE_ADDRESSES = 1, 11, 5347
_LOGICAL, _PHYSICAL_64, _GLSL450 = 0, 5348, 1
_COMPUTE, _LOCAL_SIZE, _ALIGNED = 5, 17, 2


def _text(string: str) -> tuple[int, ...]:
    data = string.encode() + b"\0" * (4 - len(string) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


def _encode(op: Op, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | op, *operands]


class Module:
    """Every value is a 32-bit word or a boolean. A repeated pure instruction is emitted once."""

    def __init__(self) -> None:
        self._bound = 1
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._body: list[int] = []
        self._shared: dict[Hashable, int] = {}
        self._interface: list[int] = []
        self._uses_addresses = False
        self.known: ChainMap[Hashable, Any] = ChainMap()
        """What has been computed in the blocks that enclose the current one."""
        self._glsl = self._id()
        self.word = self._type(Op.TypeInt, 32, 0)
        self.bool = self._type(Op.TypeBool)

    def _id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def _type(self, op: Op, *operands: int, tag: Hashable = None) -> int:
        key = op, operands, tag
        if key not in self._shared:
            self._shared[key] = self._id()
            self._globals += _encode(op, self._shared[key], *operands)
        return self._shared[key]

    def _global(self, op: Op, kind: int, *operands: int) -> int:
        result = self._id()
        self._globals += _encode(op, kind, result, *operands)
        return result

    def _pointer(self, storage: _Storage, kind: int) -> int:
        return self._type(Op.TypePointer, storage, kind)

    def _decorate(self, target: int, decoration: _Decoration, *operands: int) -> None:
        self._decorations += _encode(Op.Decorate, target, decoration, *operands)

    def _block(self, member: int, storage: _Storage, tag: Hashable) -> int:
        block = self._type(Op.TypeStruct, member, tag=tag)
        self._decorate(block, _Decoration.Block)
        self._decorations += _encode(Op.MemberDecorate, block, 0, _Decoration.Offset, 0)
        return self._global(Op.Variable, self._pointer(storage, block), storage)

    def constant(self, number: int, bits: int = 32) -> int:
        key = Op.Constant, number % (1 << bits), bits
        if key not in self._shared:
            words = (number >> at & 0xFFFFFFFF for at in range(0, bits, 32))
            self._shared[key] = self._global(Op.Constant, self._type(Op.TypeInt, bits, 0), *words)
        return self._shared[key]

    def _emit(self, op: Op, *operands: int) -> None:
        self._body += _encode(op, *operands)

    def fresh(self, op: Op, kind: int, *operands: int) -> int:
        result = self._id()
        self._emit(op, kind, result, *operands)
        return result

    def pure(self, op: Op, kind: int, *operands: int) -> int:
        key = op, kind, operands
        found: int | None = self.known.get(key)
        if found is None:
            self.known[key] = found = self.fresh(op, kind, *operands)
        return found

    def compute(self, op: Op, *operands: int) -> int:
        return self.pure(op, self.word, *operands)

    def test(self, op: Op, *operands: int) -> int:
        return self.pure(op, self.bool, *operands)

    def glsl(self, function: Glsl, *operands: int) -> int:
        return self.compute(Op.ExtInst, self._glsl, function, *operands)

    def extended(self, op: Op, a: int, b: int) -> tuple[int, int]:
        """The low and the high word of a product."""
        pair = self.pure(op, self._type(Op.TypeStruct, self.word, self.word), a, b)
        return self.compute(Op.CompositeExtract, pair, 0), self.compute(
            Op.CompositeExtract, pair, 1
        )

    def built_in(self, which: BuiltIn, axis: int) -> int:
        vector = self._type(Op.TypeVector, self.word, 3)
        if (key := ("built-in", which)) not in self._shared:
            variable = self._global(
                Op.Variable, self._pointer(_Storage.Input, vector), _Storage.Input
            )
            self._decorate(variable, _Decoration.BuiltIn, which)
            self._interface.append(variable)
            self._shared[key] = variable
        return self.compute(
            Op.CompositeExtract, self.pure(Op.Load, vector, self._shared[key]), axis
        )

    # Memory

    def _element(self, binding: int, index: int, writable: bool) -> int:
        if (key := ("binding", binding)) not in self._shared:
            array = self._type(Op.TypeRuntimeArray, self.word, tag=key)
            self._decorate(array, _Decoration.ArrayStride, 4)
            self._shared[key] = variable = self._block(array, _Storage.StorageBuffer, key)
            self._decorate(variable, _Decoration.DescriptorSet, 0)
            self._decorate(variable, _Decoration.Binding, binding)
            if not writable:
                self._decorate(variable, _Decoration.NonWritable)
        pointer = self._pointer(_Storage.StorageBuffer, self.word)
        return self.pure(Op.AccessChain, pointer, self._shared[key], self.constant(0), index)

    def load(self, binding: int, index: int, writable: bool) -> int:
        """A word of a storage buffer. No kernel reads a word that it writes."""
        return self.compute(Op.Load, self._element(binding, index, writable))

    def store(self, binding: int, index: int, word: int) -> None:
        self._emit(Op.Store, self._element(binding, index, True), word)

    def load_by_address(self, index: int, offset: int) -> int:
        """Word `index + offset` of the buffer whose device address is the push constant."""
        self._uses_addresses, long = True, self._type(Op.TypeInt, 64, 0)
        if "address" not in self._shared:
            self._shared["address"] = self._block(long, _Storage.PushConstant, "address")
        pointer = self._pointer(_Storage.PushConstant, long)
        field = self.pure(Op.AccessChain, pointer, self._shared["address"], self.constant(0))
        distance = self.pure(
            Op.IMul, long, self.pure(Op.UConvert, long, index), self.constant(4, 64)
        )
        base = self.pure(Op.IAdd, long, self.pure(Op.Load, long, field), distance)
        address = self.pure(Op.IAdd, long, base, self.constant(4 * offset, 64))
        physical = self._pointer(_Storage.PhysicalStorageBuffer, self.word)
        return self.compute(Op.Load, self.pure(Op.ConvertUToPtr, physical, address), _ALIGNED, 4)

    def variable(self, initial: int) -> int:
        result, pointer = self._id(), self._pointer(_Storage.Function, self.word)
        self._locals += _encode(Op.Variable, pointer, result, _Storage.Function)
        self.set(result, initial)
        return result

    def get(self, variable: int) -> int:
        return self.fresh(Op.Load, self.word, variable)

    def set(self, variable: int, word: int) -> None:
        self._emit(Op.Store, variable, word)

    # Control flow

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def when(self, condition: int) -> Iterator[None]:
        then, merge = self._id(), self._id()
        self._emit(Op.SelectionMerge, merge, 0)
        self._emit(Op.BranchConditional, condition, then, merge)
        self._emit(Op.Label, then)
        with self._scope():
            yield
        self._emit(Op.Branch, merge)
        self._emit(Op.Label, merge)

    @contextmanager
    def loop(self, count: int) -> Iterator[int]:
        """Run the block `count` times, which is at least once. Yields the counter."""
        counter = self.variable(self.constant(0))
        header, body, latch, merge = (self._id() for _ in range(4))
        self._emit(Op.Branch, header)
        self._emit(Op.Label, header)
        self._emit(Op.LoopMerge, merge, latch, 0)
        self._emit(Op.Branch, body)
        self._emit(Op.Label, body)
        with self._scope():
            yield (current := self.get(counter))
            self._emit(Op.Branch, latch)
            self._emit(Op.Label, latch)
            self.set(counter, following := self.compute(Op.IAdd, current, self.constant(1)))
            again = self.test(Op.ULessThan, following, self.constant(count))
            self._emit(Op.BranchConditional, again, header, merge)
        self._emit(Op.Label, merge)

    def assemble(self, workgroup: int) -> bytes:
        void = self._type(Op.TypeVoid)
        signature, main, entry = self._type(Op.TypeFunction, void), self._id(), self._id()
        words = [_MAGIC, _VERSION, 0, self._bound, 0, *_encode(Op.Capability, _SHADER)]
        if self._uses_addresses:
            words += _encode(Op.Capability, _INT64) + _encode(Op.Capability, _DEVICE_ADDRESSES)
            words += _encode(Op.Extension, *_text("SPV_KHR_physical_storage_buffer"))
        words += _encode(Op.ExtInstImport, self._glsl, *_text("GLSL.std.450"))
        words += _encode(
            Op.MemoryModel, _PHYSICAL_64 if self._uses_addresses else _LOGICAL, _GLSL450
        )
        words += _encode(Op.EntryPoint, _COMPUTE, main, *_text("main"), *self._interface)
        words += _encode(Op.ExecutionMode, main, _LOCAL_SIZE, workgroup, 1, 1)
        words += self._decorations + self._globals
        words += _encode(Op.Function, void, main, 0, signature) + _encode(Op.Label, entry)
        words += self._locals + self._body + _encode(Op.Return) + _encode(Op.FunctionEnd)
        return struct.pack(f"<{len(words)}I", *words)
