"""The Vulkan instance, and the choice of a device."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from hwexport.errors import InputError, ToolError
from hwexport.tools.libraries import expose_vulkan, validation_layer_loads
from hwexport.tools.locate import INSTALL_HINT

_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 4: "cpu", 0: "other"}  # the best first
_VALIDATION = "VK_LAYER_KHRONOS_validation"

complaints: list[str] = []
"""What the validation layer has said. The binding has one callback for the whole process."""


@cache
def binding() -> Any:
    expose_vulkan()
    try:
        import vulkan
    except OSError:
        raise ToolError(f"No Vulkan loader is installed. {INSTALL_HINT}") from None
    return vulkan


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    kind: str
    addresses: bool
    """It has 64-bit integers and buffer device addresses."""
    largest_buffer: int
    tick_ns: float
    handle: Any = field(repr=False)


def can_validate() -> bool:
    layers = binding().vkEnumerateInstanceLayerProperties()
    return any(layer.layerName == _VALIDATION for layer in layers) and validation_layer_loads()


def _complain(severity: int, kind: int, data: Any, user: Any) -> int:
    complaints.append(binding().ffi.string(data.pMessage).decode(errors="replace"))
    return 0


@cache
def instance(validate: bool) -> Any:
    """It lasts as long as the process."""
    vk = binding()
    application = vk.VkApplicationInfo(
        pApplicationName="hwexport", apiVersion=vk.VK_MAKE_VERSION(1, 2, 0)
    )
    available = {e.extensionName for e in vk.vkEnumerateInstanceExtensionProperties(None)}
    extensions = list(available & {"VK_KHR_portability_enumeration"})  # MoltenVK hides without it
    settings: dict[str, Any] = {"flags": len(extensions)}
    if validate:
        extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
        checks = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        features = vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=checks)
        settings.update(ppEnabledLayerNames=[_VALIDATION], pNext=features)
    info = vk.VkInstanceCreateInfo(
        pApplicationInfo=application, ppEnabledExtensionNames=extensions, **settings
    )
    try:
        handle = vk.vkCreateInstance(info, None)
    except vk.VkError as error:
        raise ToolError(
            f"No Vulkan driver works ({type(error).__name__}). {INSTALL_HINT}"
        ) from None
    if validate:
        messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=_complain,
        )
        vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")(handle, messenger, None)
    return handle


def _describe(index: int, handle: Any) -> Device | None:
    vk = binding()
    properties = vk.vkGetPhysicalDeviceProperties(handle)
    if properties.apiVersion < vk.VK_MAKE_VERSION(1, 1, 0):
        return None
    addresses = False
    if properties.apiVersion >= vk.VK_MAKE_VERSION(1, 2, 0):
        newer = vk.VkPhysicalDeviceVulkan12Features()
        features = vk.VkPhysicalDeviceFeatures2(pNext=newer)
        vk.vkGetPhysicalDeviceFeatures2(handle, features)
        addresses = bool(newer.bufferDeviceAddress and features.features.shaderInt64)
    limits, kind = properties.limits, _KINDS.get(properties.deviceType, "other")
    tick = limits.timestampPeriod if limits.timestampComputeAndGraphics else 0
    return Device(
        index, properties.deviceName, kind, addresses, limits.maxStorageBufferRange, tick, handle
    )


def devices(validate: bool = False) -> list[Device]:
    vk = binding()
    try:
        handles = vk.vkEnumeratePhysicalDevices(instance(validate))
    except vk.VkError:
        return []
    return [d for index, handle in enumerate(handles) if (d := _describe(index, handle))]


def choose_device(wanted: str | None, validate: bool = False) -> Device:
    """The device with this index or part of a name, or else the best by its kind."""
    found = devices(validate)
    if not found:
        raise ToolError(f"There is no Vulkan 1.1 device. {INSTALL_HINT} It brings a software one.")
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
    return min(found, key=lambda device: list(_KINDS.values()).index(device.kind))
