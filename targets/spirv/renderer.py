"""Renders the kernel IR as a SPIR-V module. Nearly every opcode is one SPIR-V instruction."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hwexport.kernels.codegen.ir import (
    BasicType,
    BindingSlot,
    Fragment,
    If,
    Instruction,
    Kernel,
    Loop,
    Opcode,
    Pointer,
    Ref,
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
    Opcode.COMBINE: SpvOp.CompositeConstruct,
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
    Opcode.LOGICAL_AND: SpvOp.LogicalAnd,
    Opcode.LOGICAL_OR: SpvOp.LogicalOr,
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
_NO_CONTROL = 0
_DONT_UNROLL = 2
_MAX_FUNCTION_WORDS = 120_000
"""Drivers are slow to compile a longer function."""


@dataclass(frozen=True)
class Shader:
    code: bytes
    slow_to_compile: bool
    capabilities: frozenset[Capability]


def render(kernel: Kernel, specialized: bool = False) -> Shader:
    """If it is `specialized`, word i of the arguments is the specialization constant i."""
    renderer = _Renderer(kernel, specialized)
    renderer.write(kernel.body)
    module = renderer.module
    code = module.assemble(kernel.workgroup_size)
    return Shader(code, module.size > _MAX_FUNCTION_WORDS, frozenset(module.capabilities))


def _bytes(type: Type) -> int:
    if type is BasicType.WORD_QUAD:
        return 16
    return 8 if type in (BasicType.LONG, BasicType.DOUBLE) else 4


class _Renderer:
    def __init__(self, kernel: Kernel, specialized: bool) -> None:
        self.module = Module()
        self._specialized = specialized
        self._argument_bytes = kernel.argument_bytes
        self._ids: dict[Ref, int] = {}
        self._types: dict[Type, int] = {
            BasicType.WORD: self.module.word,
            BasicType.BOOL: self.module.bool,
        }
        self._pointers: dict[int, Pointer] = {}
        self._views: dict[int, list[int]] = defaultdict(list)
        """The variables for each binding, which may see it as words and as quads."""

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
        module = self.module
        then = module.new_id()
        merge = module.new_id()
        module.emit(SpvOp.SelectionMerge, merge, _NO_CONTROL)
        module.emit(SpvOp.BranchConditional, self._ids[statement.condition], then, merge)
        module.emit(SpvOp.Label, then)
        self.write(statement.body)
        module.begin(merge)

    def _loop(self, loop: Loop) -> None:
        module = self.module
        header, body, latch, merge = (module.new_id() for _ in range(4))
        module.begin(header)
        module.emit(SpvOp.LoopMerge, merge, latch, _NO_CONTROL if loop.unroll else _DONT_UNROLL)
        module.begin(body)
        self.write(loop.body)
        module.begin(latch)
        self.write(loop.latch)
        module.emit(SpvOp.BranchConditional, self._ids[loop.condition], header, merge)
        module.emit(SpvOp.Label, merge)

    def _type(self, type: Type) -> int:
        if type not in self._types:
            self._types[type] = self._new_type(type)
        return self._types[type]

    def _new_type(self, type: Type) -> int:
        module = self.module
        if isinstance(type, Pointer):
            return module.pointer(_STORAGE[type.space], self._type(type.element))
        if isinstance(type, Fragment):
            module.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}
            element = module.integer(type.bits, signed=True)
            numbers = Scope.Subgroup, type.rows, type.columns, _FRAGMENT_USES[type.role]
            return module.type(SpvOp.TypeCooperativeMatrix, element, *map(module.constant, numbers))
        if type is BasicType.WORD_PAIR:
            return module.type(SpvOp.TypeStruct, module.word, module.word)
        if type in (BasicType.WORD_TRIPLE, BasicType.WORD_QUAD):
            length = 3 if type is BasicType.WORD_TRIPLE else 4
            return module.type(SpvOp.TypeVector, module.word, length)
        if type is BasicType.LONG:
            return module.integer(64)
        assert type in (BasicType.FLOAT, BasicType.DOUBLE), type
        return module.float(8 * _bytes(type))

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

    # The rules. Each takes an instruction and the SPIR-V ids of its operands, and returns the id of
    # the result, or 0 if there is none.

    def direct(self, instruction: Instruction, *operands: int) -> int:
        return self.module.result(
            _DIRECT[instruction.opcode], self._type(instruction.type), *operands
        )

    def glsl(self, instruction: Instruction, *operands: int) -> int:
        module = self.module
        return module.result(
            SpvOp.ExtInst,
            self._type(instruction.type),
            module.glsl,
            _GLSL[instruction.opcode],
            *operands,
        )

    def declare(self, instruction: Instruction) -> int:
        return self._type(instruction.type)

    def constant(self, instruction: Instruction) -> int:
        module = self.module
        assert isinstance(instruction.attribute, int)
        if isinstance(instruction.type, Fragment):
            element = module.constant(
                instruction.attribute, type_id=module.integer(instruction.type.bits, signed=True)
            )
            return module.declare(SpvOp.ConstantComposite, self._type(instruction.type), element)
        return module.constant(
            instruction.attribute, 8 * _bytes(instruction.type), self._type(instruction.type)
        )

    def built_in(self, instruction: Instruction) -> int:
        type_id = self._type(instruction.type)
        variable = self.module.built_in(_BUILT_INS[instruction.opcode], type_id)
        return self.module.result(SpvOp.Load, type_id, variable)

    def argument(self, instruction: Instruction) -> int:
        """The arguments are push constants, seen as an array of the argument's type."""
        module = self.module
        type_id = self._type(instruction.type)
        size = _bytes(instruction.type)
        assert isinstance(instruction.attribute, int)
        if self._specialized:
            constant = module.declare(SpvOp.SpecConstant, type_id, 1, tag=instruction.attribute)
            module.decorate(constant, Decoration.SpecId, instruction.attribute // size)
            return constant
        array = module.block(type_id, size, self._argument_bytes // size)
        block = module.global_variable(Storage.PushConstant, array)
        pointer = module.pointer(Storage.PushConstant, type_id)
        path = module.constant(0), module.constant(instruction.attribute // size)
        return module.result(
            SpvOp.Load, type_id, module.result(SpvOp.AccessChain, pointer, block, *path)
        )

    def extract(self, instruction: Instruction, words: int) -> int:
        assert isinstance(instruction.attribute, int)
        return self.module.result(
            SpvOp.CompositeExtract, self.module.word, words, instruction.attribute
        )

    def dot(self, instruction: Instruction, a: int, b: int) -> int:
        module = self.module
        module.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
        op = SpvOp.SDot if instruction.opcode is Opcode.DOT_SIGNED else SpvOp.SUDot
        return module.result(op, module.word, a, b, _PACKED_BYTES)

    def binding(self, instruction: Instruction) -> int:
        module = self.module
        slot = instruction.attribute
        assert isinstance(slot, BindingSlot) and isinstance(instruction.type, Pointer)
        element = instruction.type.element
        block = module.block(self._type(element), _bytes(element))
        variable = module.global_variable(Storage.StorageBuffer, block, slot)
        views = self._views[slot.number]
        views.append(variable)
        for view in views if slot.coherent and len(views) > 1 else ():
            module.decorate(view, Decoration.Aliased)
        module.decorate(variable, Decoration.DescriptorSet, 0)
        module.decorate(variable, Decoration.Binding, slot.number)
        if not slot.writable:
            module.decorate(variable, Decoration.NonWritable)
        if slot.coherent:
            module.decorate(variable, Decoration.Coherent)
        return variable

    def view(self, instruction: Instruction, address: int) -> int:
        module = self.module
        assert isinstance(instruction.type, Pointer)
        module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        block = module.block(self._type(instruction.type.element), _bytes(instruction.type.element))
        return module.result(
            SpvOp.ConvertUToPtr, module.pointer(Storage.PhysicalStorageBuffer, block), address
        )

    def shared(self, instruction: Instruction) -> int:
        module = self.module
        assert isinstance(instruction.attribute, int)
        array = module.type(SpvOp.TypeArray, module.word, module.constant(instruction.attribute))
        return module.global_variable(Storage.Workgroup, array)

    def element(self, instruction: Instruction, array: int, index: int) -> int:
        """A buffer's array is the only member of a struct, so its access chain starts with 0."""
        module = self.module
        assert isinstance(instruction.type, Pointer)
        type_id = self._type(instruction.type)
        path = (index,) if instruction.type.space == "shared" else (module.constant(0), index)
        pointer = module.result(SpvOp.AccessChain, type_id, array, *path)
        self._pointers[pointer] = instruction.type
        return pointer

    def variable(self, instruction: Instruction, initial: int) -> int:
        return self.module.local_variable(self._type(instruction.type), initial)

    def load(self, instruction: Instruction, pointer: int) -> int:
        return self.module.result(
            SpvOp.Load, self._type(instruction.type), pointer, *self._access(pointer)
        )

    def store(self, instruction: Instruction, pointer: int, value: int) -> int:
        self.module.emit(SpvOp.Store, pointer, value, *self._access(pointer))
        return 0

    def barrier(self, instruction: Instruction) -> int:
        module = self.module
        memory = (
            Semantics.WorkgroupMemory
            if instruction.attribute == "shared"
            else Semantics.UniformMemory
        )
        semantics = Semantics.AcquireRelease | memory
        if self._has_memory_model:
            semantics |= Semantics.MakeAvailable | Semantics.MakeVisible
        scope = module.constant(Scope.Workgroup)
        module.emit(SpvOp.ControlBarrier, scope, scope, module.constant(semantics))
        return 0

    def shuffle_xor(self, instruction: Instruction, word: int, mask: int) -> int:
        module = self.module
        module.capabilities.add(Capability.GroupNonUniformShuffle)
        scope = module.constant(Scope.Subgroup)
        return module.result(SpvOp.GroupNonUniformShuffleXor, module.word, scope, word, mask)

    def fragment_load(self, instruction: Instruction, *operands: int) -> int:
        access = self._access(operands[0])
        return self.module.result(
            SpvOp.CooperativeMatrixLoad, self._type(instruction.type), *operands, *access
        )

    def fragment_store(self, instruction: Instruction, *operands: int) -> int:
        self.module.emit(SpvOp.CooperativeMatrixStore, *operands, *self._access(operands[0]))
        return 0

    def fragment_multiply_add(self, instruction: Instruction, *operands: int) -> int:
        type_id = self._type(instruction.type)
        return self.module.result(SpvOp.CooperativeMatrixMulAdd, type_id, *operands, _ALL_SIGNED)


RULES: dict[Opcode, Callable[..., int]] = {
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
    Opcode.SHUFFLE_XOR: _Renderer.shuffle_xor,
    Opcode.FRAGMENT_LOAD: _Renderer.fragment_load,
    Opcode.FRAGMENT_STORE: _Renderer.fragment_store,
    Opcode.FRAGMENT_MULTIPLY_ADD: _Renderer.fragment_multiply_add,
}
