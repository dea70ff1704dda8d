"""Asks a device for the optional features that kernels can use, and switches them on."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from hwexport.kernels.profiles import MatrixShape
from hwexport.targets.spirv.opcodes import FEATURES, Capability

_CORE = "shaderInt64", "shaderFloat64"
_SINT8 = 3
_SINT32 = 5
_SUBGROUP = 3


@dataclass(frozen=True)
class _Group:
    structure: str
    names: tuple[str, ...]
    since: tuple[int, int] | None
    """The version of Vulkan that has it built in."""
    extension: str = ""


_GROUPS = (
    _Group("BufferDeviceAddressFeatures", ("bufferDeviceAddress",), (1, 2)),
    _Group("ShaderFloat16Int8Features", ("shaderInt8",), (1, 2)),
    _Group("VulkanMemoryModelFeatures", ("vulkanMemoryModel",), (1, 2)),
    _Group("SubgroupSizeControlFeatures", ("subgroupSizeControl", "computeFullSubgroups"), (1, 3)),
    _Group(
        "ShaderIntegerDotProductFeatures",
        ("shaderIntegerDotProduct",),
        (1, 3),
        "VK_KHR_shader_integer_dot_product",
    ),
    _Group(
        "CooperativeMatrixFeaturesKHR", ("cooperativeMatrix",), None, "VK_KHR_cooperative_matrix"
    ),
)


def supported(vk: Any, device: Any, version: int, extensions: Collection[str]) -> set[str]:
    core = vk.vkGetPhysicalDeviceFeatures(device)
    found = {name for name in _CORE if getattr(core, name)}
    for group in _GROUPS:
        built_in = group.since and version >= vk.VK_MAKE_VERSION(*group.since, 0)
        if built_in or group.extension in extensions:
            answer = getattr(vk, f"VkPhysicalDevice{group.structure}")()
            vk.vkGetPhysicalDeviceFeatures2(device, vk.VkPhysicalDeviceFeatures2(pNext=answer))
            found.update(name for name in group.names if getattr(answer, name))
    return found


def request(vk: Any, names: Collection[str], extensions: Collection[str]) -> dict[str, Any]:
    """The fields of a VkDeviceCreateInfo that enable these features."""
    wanted = {"VK_KHR_portability_subset"}
    chain = None
    for group in _GROUPS:
        if fields := {name: True for name in group.names if name in names}:
            chain = getattr(vk, f"VkPhysicalDevice{group.structure}")(pNext=chain, **fields)
            wanted.add(group.extension)
    return {
        "pNext": chain,
        "ppEnabledExtensionNames": sorted(wanted.intersection(extensions)),
        "pEnabledFeatures": vk.VkPhysicalDeviceFeatures(**{n: n in names for n in _CORE}),
    }


def _properties(vk: Any, device: Any, structure: str) -> Any:
    answer = getattr(vk, f"VkPhysicalDevice{structure}Properties")()
    vk.vkGetPhysicalDeviceProperties2(device, vk.VkPhysicalDeviceProperties2(pNext=answer))
    return answer


def has_fast_dot(vk: Any, device: Any) -> bool:
    answer = _properties(vk, device, "ShaderIntegerDotProduct")
    return bool(answer.integerDotProduct4x8BitPackedSignedAccelerated)


def matrices(vk: Any, instance: Any, device: Any, found: Collection[str]) -> list[MatrixShape]:
    """The cooperative products of signed bytes that the device has, at its usual subgroup size."""
    needed = Capability.CooperativeMatrix, Capability.VulkanMemoryModel, Capability.Int8
    if not all(name in found for capability in needed for name in FEATURES[capability]):
        return []
    control = _properties(vk, device, "SubgroupSizeControl")
    if not control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return []
    subgroup = _properties(vk, device, "Subgroup").subgroupSize
    # The binding's wrapper leaves the structures' types unset.
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    query(device, count := vk.ffi.new("uint32_t *"), vk.ffi.NULL)
    blank = vk.VkCooperativeMatrixPropertiesKHR()
    query(
        device,
        count,
        listed := vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0]),
    )
    return [
        MatrixShape(p.MSize, p.NSize, p.KSize, subgroup)
        for p in listed
        if (p.AType, p.BType, p.CType, p.ResultType) == (_SINT8, _SINT8, _SINT32, _SINT32)
        and p.scope == _SUBGROUP
        and not p.saturatingAccumulation
    ]
