"""Writes the binary form of one SPIR-V 1.3 compute module: ids, sections, types and constants."""

import struct
from collections.abc import Hashable

from hwexport.targets.spirv.opcodes import (
    EXTENSIONS,
    BuiltIn,
    Capability,
    Decoration,
    SpvOp,
    Storage,
)

_MAGIC = 0x07230203
_VERSION = 0x00010300
_LOGICAL = 0
_PHYSICAL_64 = 5348
_GLSL450 = 1
_VULKAN = 3
_COMPUTE = 5
_LOCAL_SIZE = 17
_FIRST_ID = 128


def _string_words(string: str) -> tuple[int, ...]:
    data = string.encode() + b"\0" * (4 - len(string) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


def _encode(op: SpvOp, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | op, *operands]


class Module:
    """Each type, constant and global variable is declared once, however often it is asked for."""

    def __init__(self) -> None:
        self._bound = _FIRST_ID
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._body: list[int] = []
        self._declared: dict[Hashable, int] = {}
        self._interface: list[int] = []
        self.capabilities = {Capability.Shader}
        self.glsl = self.new_id()
        self.word = self.integer(32)
        self.bool = self.type(SpvOp.TypeBool)

    @property
    def size(self) -> int:
        """The length of the function's body, in words."""
        return len(self._body)

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    # Declarations

    def type(self, op: SpvOp, *operands: int, tag: Hashable = None) -> int:
        key = op, operands, tag
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _encode(op, self._declared[key], *operands)
        return self._declared[key]

    def integer(self, bits: int, signed: bool = False) -> int:
        if bits != 32:
            self.capabilities.add(Capability.Int64 if bits == 64 else Capability.Int8)
        return self.type(SpvOp.TypeInt, bits, int(signed))

    def float(self, bits: int) -> int:
        if bits == 64:
            self.capabilities.add(Capability.Float64)
        return self.type(SpvOp.TypeFloat, bits)

    def pointer(self, storage: Storage, type_id: int) -> int:
        return self.type(SpvOp.TypePointer, storage, type_id)

    def declare(self, op: SpvOp, type_id: int, *operands: int, tag: Hashable = None) -> int:
        """Declare a constant or a global variable. `tag` tells variables of one type apart."""
        key = op, type_id, operands, tag
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self._globals += _encode(op, type_id, self._declared[key], *operands)
        return self._declared[key]

    def global_variable(self, storage: Storage, type_id: int, tag: Hashable = None) -> int:
        return self.declare(SpvOp.Variable, self.pointer(storage, type_id), storage, tag=tag)

    def decorate(self, target: int, *operands: int, op: SpvOp = SpvOp.Decorate) -> None:
        if (key := (op, target, operands)) not in self._declared:
            self._declared[key] = target
            self._decorations += _encode(op, target, *operands)

    def block(self, member: int, stride: int, length: int | None = None) -> int:
        """The type of a buffer that holds one array."""
        if length is None:
            array = self.type(SpvOp.TypeRuntimeArray, member)
        else:
            array = self.type(SpvOp.TypeArray, member, self.constant(length), tag="block")
        block = self.type(SpvOp.TypeStruct, array)
        self.decorate(array, Decoration.ArrayStride, stride)
        self.decorate(block, Decoration.Block)
        self.decorate(block, 0, Decoration.Offset, 0, op=SpvOp.MemberDecorate)
        return block

    def constant(self, number: int, bits: int = 32, type_id: int | None = None) -> int:
        """A word or, with `type_id`, the value of that type whose bit pattern is `number`."""
        type_id = type_id or self.word
        key = number, type_id
        if key not in self._declared:
            words = (number >> at & 0xFFFFFFFF for at in range(0, bits, 32))
            self._declared[key] = self.declare(SpvOp.Constant, type_id, *words)
        return self._declared[key]

    # Instructions

    def emit(self, op: SpvOp, *operands: int) -> None:
        self._body += _encode(op, *operands)

    def result(self, op: SpvOp, type_id: int, *operands: int) -> int:
        """Emit an instruction that has a result, and return the result's id."""
        result = self._bound
        self._bound += 1
        self._body += ((len(operands) + 3) << 16 | op, type_id, result, *operands)
        return result

    def begin(self, label: int) -> None:
        """End the current block with a branch to a new one."""
        self.emit(SpvOp.Branch, label)
        self.emit(SpvOp.Label, label)

    def built_in(self, which: BuiltIn, type_id: int) -> int:
        variable = self.global_variable(Storage.Input, type_id, which)
        if variable not in self._interface:
            self.decorate(variable, Decoration.BuiltIn, which)
            self._interface.append(variable)
        if which.name.startswith("Subgroup"):
            self.capabilities.add(Capability.GroupNonUniform)
        return variable

    def local_variable(self, type_id: int, initial: int) -> int:
        result = self.new_id()
        pointer = self.pointer(Storage.Function, type_id)
        self._locals += _encode(SpvOp.Variable, pointer, result, Storage.Function)
        self.emit(SpvOp.Store, result, initial)
        return result

    def assemble(self, workgroup_size: int) -> bytes:
        void = self.type(SpvOp.TypeVoid)
        capabilities = sorted(self.capabilities)
        signature = self.type(SpvOp.TypeFunction, void)
        main = self.new_id()
        entry = self.new_id()
        words = [_MAGIC, _VERSION, 0, self._bound, 0]
        for capability in capabilities:
            words += _encode(SpvOp.Capability, capability)
        for capability in filter(EXTENSIONS.__contains__, capabilities):
            words += _encode(SpvOp.Extension, *_string_words(EXTENSIONS[capability]))
        words += _encode(SpvOp.ExtInstImport, self.glsl, *_string_words("GLSL.std.450"))
        words += _encode(
            SpvOp.MemoryModel,
            _PHYSICAL_64 if Capability.PhysicalStorageBufferAddresses in capabilities else _LOGICAL,
            _VULKAN if Capability.VulkanMemoryModel in capabilities else _GLSL450,
        )
        words += _encode(SpvOp.EntryPoint, _COMPUTE, main, *_string_words("main"), *self._interface)
        words += _encode(SpvOp.ExecutionMode, main, _LOCAL_SIZE, workgroup_size, 1, 1)
        words += self._decorations + self._globals
        words += _encode(SpvOp.Function, void, main, 0, signature) + _encode(SpvOp.Label, entry)
        words += self._locals + self._body + _encode(SpvOp.Return) + _encode(SpvOp.FunctionEnd)
        return struct.pack(f"<{len(words)}I", *words)
