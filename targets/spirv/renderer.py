"""Renders the kernel IR as SPIR-V. Nearly every opcode is one SPIR-V instruction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hwexport.kernels.codegen.ir import (
    Basic,
    BindingSlot,
    Fragment,
    Id,
    If,
    Instruction,
    Kernel,
    Loop,
    Opcode,
    Pointer,
    Statement,
    Type,
)
from hwexport.targets.spirv.module import Module
from hwexport.targets.spirv.opcodes import (
    Access,
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    Scope,
    Semantics,
    SpvOp,
    Storage,
)

_DIRECT = {
    Opcode.ADD: SpvOp.IAdd,
    Opcode.MULTIPLY: SpvOp.IMul,
    Opcode.DIVIDE_UNSIGNED: SpvOp.UDiv,
    Opcode.WIDE_MULTIPLY_SIGNED: SpvOp.SMulExtended,
    Opcode.WIDE_MULTIPLY_UNSIGNED: SpvOp.UMulExtended,
    Opcode.SHIFT_LEFT: SpvOp.ShiftLeftLogical,
    Opcode.SHIFT_RIGHT_SIGNED: SpvOp.ShiftRightArithmetic,
    Opcode.SHIFT_RIGHT_UNSIGNED: SpvOp.ShiftRightLogical,
    Opcode.AND: SpvOp.BitwiseAnd,
    Opcode.OR: SpvOp.BitwiseOr,
    Opcode.XOR: SpvOp.BitwiseXor,
    Opcode.EQUAL: SpvOp.IEqual,
    Opcode.NOT_EQUAL: SpvOp.INotEqual,
    Opcode.LESS_SIGNED: SpvOp.SLessThan,
    Opcode.LESS_UNSIGNED: SpvOp.ULessThan,
    Opcode.BOTH: SpvOp.LogicalAnd,
    Opcode.EITHER: SpvOp.LogicalOr,
    Opcode.SELECT: SpvOp.Select,
    Opcode.RESIZE: SpvOp.UConvert,
    Opcode.TO_FLOAT: SpvOp.ConvertSToF,
    Opcode.BITCAST: SpvOp.Bitcast,
}
_GLSL = {
    Opcode.MIN_SIGNED: Glsl.SMin,
    Opcode.MAX_SIGNED: Glsl.SMax,
    Opcode.MIN_UNSIGNED: Glsl.UMin,
    Opcode.HIGHEST_BIT: Glsl.FindUMsb,
    Opcode.FMA: Glsl.Fma,
}
_BUILT_INS = {
    Opcode.WORKGROUP_ID: BuiltIn.WorkgroupId,
    Opcode.LOCAL_INDEX: BuiltIn.LocalInvocationIndex,
    Opcode.SUBGROUP_SIZE: BuiltIn.SubgroupSize,
    Opcode.SUBGROUP_ID: BuiltIn.SubgroupId,
    Opcode.SUBGROUP_LANE: BuiltIn.SubgroupLocalInvocationId,
}
_STORAGE = {
    "binding": Storage.StorageBuffer,
    "address": Storage.PhysicalStorageBuffer,
    "shared": Storage.Workgroup,
}
_FRAGMENT_USES = {"left": 0, "right": 1, "sum": 2}
_ALL_SIGNED = 0xF
_PACKED_BYTES = 0


@dataclass(frozen=True)
class Shader:
    code: bytes
    size: int
    """Of its function, in words."""
    capabilities: frozenset[Capability]


def render(kernel: Kernel) -> Shader:
    renderer = _Renderer(kernel)
    renderer.write(kernel.body)
    module = renderer.module
    return Shader(module.assemble(kernel.workgroup), module.size, frozenset(module.capabilities))


def _bytes(type: Type) -> int:
    return 8 if type in (Basic.LONG, Basic.DOUBLE) else 4


class _Renderer:
    def __init__(self, kernel: Kernel) -> None:
        self.module = Module()
        self._argument_bytes = kernel.argument_bytes
        self._ids: dict[Id, int] = {}
        self._types: dict[Type, int] = {Basic.WORD: self.module.word, Basic.BOOL: self.module.bool}
        self._pointers: dict[int, Pointer] = {}

    def write(self, body: Sequence[Statement]) -> None:
        ids = self._ids
        for statement in body:
            if isinstance(statement, Instruction):
                operands = map(ids.__getitem__, statement.operands)
                ids[statement.result] = RULES[statement.opcode](self, statement, *operands)
            elif isinstance(statement, If):
                self._if(statement)
            else:
                self._loop(statement)

    def _if(self, statement: If) -> None:
        m = self.module
        then = m.new_id()
        merge = m.new_id()
        m.emit(SpvOp.SelectionMerge, merge, 0)
        m.emit(SpvOp.BranchConditional, self._ids[statement.condition], then, merge)
        m.emit(SpvOp.Label, then)
        self.write(statement.body)
        m.begin(merge)

    def _loop(self, loop: Loop) -> None:
        m = self.module
        header, body, latch, merge = (m.new_id() for _ in range(4))
        m.begin(header)
        m.emit(SpvOp.LoopMerge, merge, latch, 0 if loop.unroll else 2)
        m.begin(body)
        self.write(loop.body)
        m.begin(latch)
        self.write(loop.step)
        m.emit(SpvOp.BranchConditional, self._ids[loop.again], header, merge)
        m.emit(SpvOp.Label, merge)

    def _type(self, type: Type) -> int:
        if type not in self._types:
            self._types[type] = self._new_type(type)
        return self._types[type]

    def _new_type(self, type: Type) -> int:
        m = self.module
        if isinstance(type, Pointer):
            return m.pointer(_STORAGE[type.space], self._type(type.element))
        if isinstance(type, Fragment):
            m.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}
            element = m.integer(type.bits, signed=True)
            numbers = Scope.Subgroup, type.rows, type.columns, _FRAGMENT_USES[type.role]
            return m.type(SpvOp.TypeCooperativeMatrix, element, *map(m.constant, numbers))
        if type is Basic.WORDS2:
            return m.type(SpvOp.TypeStruct, m.word, m.word)
        if type is Basic.WORDS3:
            return m.type(SpvOp.TypeVector, m.word, 3)
        return m.integer(64) if type is Basic.LONG else m.float(8 * _bytes(type))

    def _access(self, pointer: int) -> tuple[int, ...]:
        """The memory operands that a load or a store through this pointer needs."""
        type = self._pointers.get(pointer)
        if type and type.space == "address":
            return Access.Aligned, _bytes(type.element)
        if type and type.space == "shared" and self._has_memory_model:
            return (Access.NonPrivatePointer,)
        return ()

    @property
    def _has_memory_model(self) -> bool:
        return Capability.VulkanMemoryModel in self.module.capabilities

    # Each of these takes an instruction and the ids of its operands, and gives its result's id.

    def direct(self, x: Instruction, *operands: int) -> int:
        return self.module.result(_DIRECT[x.opcode], self._type(x.type), *operands)

    def glsl(self, x: Instruction, *operands: int) -> int:
        m = self.module
        return m.result(SpvOp.ExtInst, self._type(x.type), m.glsl, _GLSL[x.opcode], *operands)

    def declare(self, x: Instruction) -> int:
        return self._type(x.type)

    def constant(self, x: Instruction) -> int:
        m = self.module
        assert isinstance(x.attribute, int)
        if isinstance(x.type, Fragment):
            element = m.constant(x.attribute, kind=m.integer(x.type.bits, signed=True))
            return m.declare(SpvOp.ConstantComposite, self._type(x.type), element)
        return m.constant(x.attribute, 8 * _bytes(x.type), self._type(x.type))

    def built_in(self, x: Instruction) -> int:
        kind = self._type(x.type)
        variable = self.module.built_in(_BUILT_INS[x.opcode], kind)
        return self.module.result(SpvOp.Load, kind, variable)

    def argument(self, x: Instruction) -> int:
        """The arguments are push constants, seen as an array of the argument's type."""
        m = self.module
        kind = self._type(x.type)
        size = _bytes(x.type)
        assert isinstance(x.attribute, int)
        array = m.block(kind, size, self._argument_bytes // size)
        block = m.global_variable(Storage.PushConstant, array)
        pointer = m.pointer(Storage.PushConstant, kind)
        path = m.constant(0), m.constant(x.attribute // size)
        return m.result(SpvOp.Load, kind, m.result(SpvOp.AccessChain, pointer, block, *path))

    def extract(self, x: Instruction, words: int) -> int:
        assert isinstance(x.attribute, int)
        return self.module.result(SpvOp.CompositeExtract, self.module.word, words, x.attribute)

    def dot(self, x: Instruction, a: int, b: int) -> int:
        m = self.module
        m.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
        op = SpvOp.SDot if x.opcode is Opcode.DOT_SIGNED else SpvOp.SUDot
        return m.result(op, m.word, a, b, _PACKED_BYTES)

    def binding(self, x: Instruction) -> int:
        m = self.module
        slot = x.attribute
        assert isinstance(slot, BindingSlot)
        variable = m.global_variable(Storage.StorageBuffer, m.block(m.word, 4), slot.number)
        m.decorate(variable, Decoration.DescriptorSet, 0)
        m.decorate(variable, Decoration.Binding, slot.number)
        if not slot.writable:
            m.decorate(variable, Decoration.NonWritable)
        if slot.coherent:
            m.decorate(variable, Decoration.Coherent)
        return variable

    def view(self, x: Instruction, address: int) -> int:
        m = self.module
        assert isinstance(x.type, Pointer)
        m.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        block = m.block(self._type(x.type.element), _bytes(x.type.element))
        return m.result(
            SpvOp.ConvertUToPtr, m.pointer(Storage.PhysicalStorageBuffer, block), address
        )

    def shared(self, x: Instruction) -> int:
        m = self.module
        assert isinstance(x.attribute, int)
        array = m.type(SpvOp.TypeArray, m.word, m.constant(x.attribute))
        return m.global_variable(Storage.Workgroup, array)

    def element(self, x: Instruction, array: int, index: int) -> int:
        """A buffer's array is the only member of a block."""
        m = self.module
        assert isinstance(x.type, Pointer)
        kind = self._type(x.type)
        path = (index,) if x.type.space == "shared" else (m.constant(0), index)
        pointer = m.result(SpvOp.AccessChain, kind, array, *path)
        self._pointers[pointer] = x.type
        return pointer

    def variable(self, x: Instruction, initial: int) -> int:
        return self.module.local_variable(self._type(x.type), initial)

    def load(self, x: Instruction, pointer: int) -> int:
        return self.module.result(SpvOp.Load, self._type(x.type), pointer, *self._access(pointer))

    def store(self, x: Instruction, pointer: int, value: int) -> int:
        self.module.emit(SpvOp.Store, pointer, value, *self._access(pointer))
        return 0

    def barrier(self, x: Instruction) -> int:
        m = self.module
        memory = Semantics.WorkgroupMemory if x.attribute == "shared" else Semantics.UniformMemory
        semantics = Semantics.AcquireRelease | memory
        if self._has_memory_model:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        scope = m.constant(Scope.Workgroup)
        m.emit(SpvOp.ControlBarrier, scope, scope, m.constant(semantics))
        return 0

    def fragment_load(self, x: Instruction, *operands: int) -> int:
        access = self._access(operands[0])
        return self.module.result(
            SpvOp.CooperativeMatrixLoad, self._type(x.type), *operands, *access
        )

    def fragment_store(self, x: Instruction, *operands: int) -> int:
        self.module.emit(SpvOp.CooperativeMatrixStore, *operands, *self._access(operands[0]))
        return 0

    def fragment_multiply_add(self, x: Instruction, *operands: int) -> int:
        kind = self._type(x.type)
        return self.module.result(SpvOp.CooperativeMatrixMulAdd, kind, *operands, _ALL_SIGNED)


RULES: dict[Opcode, Callable[..., Any]] = {
    **dict.fromkeys(_DIRECT, _Renderer.direct),
    **dict.fromkeys(_GLSL, _Renderer.glsl),
    **dict.fromkeys(_BUILT_INS, _Renderer.built_in),
    Opcode.DECLARE: _Renderer.declare,
    Opcode.CONSTANT: _Renderer.constant,
    Opcode.ARGUMENT: _Renderer.argument,
    Opcode.EXTRACT: _Renderer.extract,
    Opcode.DOT_SIGNED: _Renderer.dot,
    Opcode.DOT_MIXED: _Renderer.dot,
    Opcode.BINDING: _Renderer.binding,
    Opcode.VIEW: _Renderer.view,
    Opcode.SHARED: _Renderer.shared,
    Opcode.ELEMENT: _Renderer.element,
    Opcode.VARIABLE: _Renderer.variable,
    Opcode.LOAD: _Renderer.load,
    Opcode.STORE: _Renderer.store,
    Opcode.BARRIER: _Renderer.barrier,
    Opcode.FRAGMENT_LOAD: _Renderer.fragment_load,
    Opcode.FRAGMENT_STORE: _Renderer.fragment_store,
    Opcode.FRAGMENT_MULTIPLY_ADD: _Renderer.fragment_multiply_add,
}
