"""What each Vulkan device can do, and the choice of a device and a profile."""

from dataclasses import dataclass, field
from typing import Any

from hwexport.errors import InputError, ToolError
from hwexport.kernels.profiles import PROFILES, DeviceTraits, MatrixShape, Profile
from hwexport.targets.spirv.vulkan import features
from hwexport.targets.spirv.vulkan.instance import binding, instance
from hwexport.tools.libraries import driver_advice

_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 4: "cpu", 0: "other"}  # the best first
_CPU_FEATURES = {"shaderInt64", "shaderFloat64", "bufferDeviceAddress"}
_DESKTOP_VENDORS = 0x1002, 0x106B, 0x10DE, 0x8086  # AMD, Apple, NVIDIA, Intel
_MESA = 0x10005


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    kind: str
    version: int
    vendor: int
    extensions: frozenset[str]
    features: frozenset[str]
    """Those of its features that a plan can ask for."""
    matrices: tuple[MatrixShape, ...]
    subgroup_sizes: tuple[int, ...]
    traits: DeviceTraits
    """The features that are fast on this device, and so worth using."""
    largest_binding: int
    cache_id: str
    tick_ns: float
    timestamp_bits: int
    """The width of the queue's timestamps, which wrap around. It is 0 if the queue has none."""
    queue_family: int
    memory_types: tuple[int, ...]
    """The property flags of each."""
    handle: Any = field(repr=False)

    @property
    def is_old_software(self) -> bool:
        """Lavapipe before Vulkan 1.4 compiles `cpu` kernels slowly, and cuts long loops short."""
        return self.kind == "cpu" and self.vendor == _MESA and self.version < 1 << 22 | 4 << 12

    @property
    def has_watchdog(self) -> bool:
        """Whether its driver resets it if a submission takes too long."""
        return self.kind != "cpu"

    @property
    def profile(self) -> str:
        """The name of the profile that suits this device best."""
        if self.kind == "cpu":
            return (
                "cpu" if self.features >= _CPU_FEATURES and not self.is_old_software else "portable"
            )
        if self.kind == "discrete" or self.vendor in _DESKTOP_VENDORS:
            return "gpu"
        return "mobile" if self.kind == "integrated" else "portable"


def _describe(index: int, handle: Any, validate: bool) -> Device | None:
    vk = binding()
    properties = vk.vkGetPhysicalDeviceProperties(handle)
    version = properties.apiVersion
    limits = properties.limits
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    computing = [i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    if version < vk.VK_MAKE_VERSION(1, 1, 0) or not computing:
        return None
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    extensions = {e.extensionName for e in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
    found = features.supported(vk, handle, version, extensions)
    matrices = features.matrices(vk, instance(validate), handle, found)
    traits = features.traits(vk, handle, found, matrices)
    return Device(
        index,
        properties.deviceName,
        _KINDS.get(properties.deviceType, "other"),
        version,
        properties.vendorID,
        frozenset(extensions),
        frozenset(found),
        tuple(matrices),
        features.subgroup_sizes(vk, handle, found),
        traits,
        limits.maxStorageBufferRange,
        bytes(properties.pipelineCacheUUID).hex(),
        limits.timestampPeriod,
        families[computing[0]].timestampValidBits,
        computing[0],
        tuple(memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)),
        handle,
    )


def devices(validate: bool = False) -> list[Device]:
    vk = binding()
    try:
        handles = vk.vkEnumeratePhysicalDevices(instance(validate))
    except vk.VkError:
        return []
    return [d for index, handle in enumerate(handles) if (d := _describe(index, handle, validate))]


def choose_device(wanted: str | None, validate: bool = False) -> Device:
    """The device with this index or part of a name, or else the best kind's newest driver."""
    found = devices(validate)
    if not found:
        raise ToolError(f"There is no Vulkan 1.1 device. {driver_advice()}")
    if wanted is not None:
        if not wanted:
            raise InputError("--device needs a name or an index; `hwexport tools` lists them.")
        listing = "; ".join(f"{d.index}: {d.name}" for d in found)
        by_index = wanted.isdecimal()
        found = [
            d
            for d in found
            if (d.index == int(wanted) if by_index else wanted.lower() in d.name.lower())
        ]
        if not found:
            raise ToolError(f"No Vulkan device matches {wanted!r}. The devices are {listing}.")
    return min(found, key=lambda d: (list(_KINDS.values()).index(d.kind), -d.version))


def choose_profile(name: str, wanted: str | None) -> Profile:
    """Only `auto`, or naming a device, makes an export depend on the machine that makes it."""
    if name != "auto" and (wanted is None or not PROFILES[name].adapts):
        return PROFILES[name]
    try:
        device = choose_device(wanted)
    except ToolError:
        if wanted is not None:
            raise
        return PROFILES["portable"]
    return PROFILES[device.profile if name == "auto" else name].fitted(device.traits)
