"""The Vulkan binding and instance, with the validation layer if it is wanted."""

import os
from functools import cache
from typing import Any

from hwexport.errors import ToolError
from hwexport.tools.libraries import expose_vulkan, validation_layer_loads
from hwexport.tools.locate import INSTALL_HINT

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
        pApplicationName="hwexport", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0)
    )
    available = {e.extensionName for e in vk.vkEnumerateInstanceExtensionProperties(None)}
    extensions = list(available & {"VK_KHR_portability_enumeration"})  # MoltenVK hides without it
    settings: dict[str, Any] = {"flags": len(extensions)}
    if validate:
        # Without this the layer ignores what kernels read and write, and so a missing barrier.
        os.environ.setdefault("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1")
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
