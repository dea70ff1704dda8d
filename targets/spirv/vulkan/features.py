"""Asks a device for the optional features that kernels can use, and switches them on."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.kernels.profiles import DeviceTraits, MatrixShape
from hwexport.targets.spirv.opcodes import FEATURES, Capability

_CORE = "shaderInt64", "shaderFloat64"
_SINT8 = 3
_SINT32 = 5
_SUBGROUP = 3
_LARGEST_SUBGROUP = 64
_CPU_CAPS = "nosse", "sse", "sse2", "sse3", "ssse3", "sse4.1", "avx"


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


def traits(
    vk: Any, device: Any, found: Collection[str], shapes: Collection[MatrixShape]
) -> DeviceTraits:
    """The features that are fast on the device. `shapes` are its cooperative matrices."""
    properties = vk.vkGetPhysicalDeviceProperties(device)
    signed = mixed = False
    if "shaderIntegerDotProduct" in found:
        dot = _properties(vk, device, "ShaderIntegerDotProduct")
        signed = bool(dot.integerDotProduct4x8BitPackedSignedAccelerated)
        mixed = bool(dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
    is_software = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    return DeviceTraits(
        dot=signed or mixed,
        matrix=max(shapes, key=lambda m: (m.m * m.n * m.k, -m.subgroup), default=None),
        binding_bytes=min(1 << properties.limits.maxStorageBufferRange.bit_length() - 1, 1 << 31),
        mixed_dot=mixed and not signed,
        subgroup=_shuffling_subgroup(vk, device, found),
        register_bytes=register_bytes() if is_software else None,
    )


def register_bytes() -> int:
    """The size of the vector registers that lavapipe uses on this processor.

    AVX-512 has 32 of 64 bytes. AVX2 has 16 of 32 bytes, and NEON has 32 of 16. Each value of
    Mesa's GALLIUM_OVERRIDE_CPU_CAPS switches AVX-512 off.
    """
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    names = {*simd.get("baseline", ()), *simd.get("found", ())}
    is_capped = os.environ.get("GALLIUM_OVERRIDE_CPU_CAPS") in _CPU_CAPS
    return 2048 if names & {"AVX512_SKX", "X86_V4"} and not is_capped else 512


def _can_fix_subgroup_size(vk: Any, device: Any, found: Collection[str]) -> bool:
    if not all(name in found for name in FEATURES[Capability.GroupNonUniformShuffle]):
        return False
    control = _properties(vk, device, "SubgroupSizeControl")
    in_compute = control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
    return bool(in_compute) or has_one_subgroup_size(vk, device)


def has_one_subgroup_size(vk: Any, device: Any) -> bool:
    """A pipeline then need not require that size, and some drivers do not let it."""
    control = _properties(vk, device, "SubgroupSizeControl")
    return bool(control.minSubgroupSize == control.maxSubgroupSize)


def subgroup_sizes(vk: Any, device: Any, found: Collection[str]) -> tuple[int, ...]:
    """The sizes that a kernel can require and shuffle within, in rising order."""
    operations = _properties(vk, device, "Subgroup").supportedOperations
    shuffles = operations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    if not (shuffles and _can_fix_subgroup_size(vk, device, found)):
        return ()
    control = _properties(vk, device, "SubgroupSizeControl")
    bits = range(control.minSubgroupSize.bit_length() - 1, control.maxSubgroupSize.bit_length())
    return tuple(1 << bit for bit in bits)


def _shuffling_subgroup(vk: Any, device: Any, found: Collection[str]) -> int | None:
    """The usual subgroup size, or the least if that is larger than a small workgroup."""
    if not (sizes := subgroup_sizes(vk, device, found)):
        return None
    usual = int(_properties(vk, device, "Subgroup").subgroupSize)
    return usual if usual <= _LARGEST_SUBGROUP else sizes[0]


def matrices(vk: Any, instance: Any, device: Any, found: Collection[str]) -> list[MatrixShape]:
    """The cooperative products of signed bytes that the device has, at its usual subgroup size."""
    needed = Capability.CooperativeMatrix, Capability.VulkanMemoryModel, Capability.Int8
    if not all(name in found for capability in needed for name in FEATURES[capability]):
        return []
    if not subgroup_sizes(vk, device, found):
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
