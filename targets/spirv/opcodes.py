"""The enumerants of the SPIR-V specification that the renderer uses."""

from enum import IntEnum


class SpvOp(IntEnum):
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
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    Constant = 43
    ConstantComposite = 44
    SpecConstant = 50
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    ConvertSToF = 111
    UConvert = 113
    ConvertUToPtr = 120
    Bitcast = 124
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
    BitwiseXor = 198
    BitwiseAnd = 199
    ControlBarrier = 224
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformShuffleXor = 346
    SDot = 4450
    SUDot = 4452
    TypeCooperativeMatrix = 4456
    CooperativeMatrixLoad = 4457
    CooperativeMatrixStore = 4458
    CooperativeMatrixMulAdd = 4459


class Glsl(IntEnum):
    UMin = 38
    SMin = 39
    SMax = 42
    Fma = 50
    FindUMsb = 75


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationIndex = 29
    SubgroupSize = 36
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class Storage(IntEnum):
    Input = 1
    Workgroup = 4
    Function = 7
    PushConstant = 9
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class Decoration(IntEnum):
    SpecId = 1
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Aliased = 20
    Coherent = 23
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35


class Scope(IntEnum):
    Workgroup = 2
    Subgroup = 3


class Semantics(IntEnum):
    AcquireRelease = 0x8
    UniformMemory = 0x40
    WorkgroupMemory = 0x100
    MakeAvailable = 0x2000
    MakeVisible = 0x4000


class Access(IntEnum):
    Aligned = 0x2
    NonPrivatePointer = 0x20


class Capability(IntEnum):
    Shader = 1
    Float64 = 10
    Int64 = 11
    Int8 = 39
    GroupNonUniform = 61
    GroupNonUniformShuffle = 65
    VulkanMemoryModel = 5345
    PhysicalStorageBufferAddresses = 5347
    DotProductInput4x8BitPacked = 6018
    DotProduct = 6019
    CooperativeMatrix = 6022


EXTENSIONS = {
    Capability.VulkanMemoryModel: "SPV_KHR_vulkan_memory_model",
    Capability.PhysicalStorageBufferAddresses: "SPV_KHR_physical_storage_buffer",
    Capability.DotProduct: "SPV_KHR_integer_dot_product",
    Capability.CooperativeMatrix: "SPV_KHR_cooperative_matrix",
}

FEATURES = {
    Capability.Float64: ("shaderFloat64",),
    Capability.Int64: ("shaderInt64",),
    Capability.Int8: ("shaderInt8",),
    Capability.GroupNonUniformShuffle: ("subgroupSizeControl", "computeFullSubgroups"),
    Capability.VulkanMemoryModel: ("vulkanMemoryModel",),
    Capability.PhysicalStorageBufferAddresses: ("bufferDeviceAddress",),
    Capability.DotProduct: ("shaderIntegerDotProduct",),
    Capability.CooperativeMatrix: (
        "cooperativeMatrix",
        "subgroupSizeControl",
        "computeFullSubgroups",
    ),
}
"""The Vulkan device features that a kernel with each capability needs."""
