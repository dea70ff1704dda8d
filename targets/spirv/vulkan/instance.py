"""The Vulkan binding and instance, with the validation layer if it is wanted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hwexport.errors import ToolError
from hwexport.io.environment import variables_set
from hwexport.tools import libraries

_VALIDATION = "VK_LAYER_KHRONOS_validation"
# Without it the layer ignores what kernels read and write, and so overlooks a missing barrier.
_SHADER_ACCESSES = "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC"


@cache
def binding() -> Any:
    try:
        with libraries.vulkan_loader_in_reach():
            import vulkan
    except OSError:
        raise ToolError(f"No Vulkan loader can be opened. {libraries.loader_advice()}") from None
    return vulkan


def can_validate() -> bool:
    with variables_set(libraries.vulkan_variables()):
        names = [layer.layerName for layer in binding().vkEnumerateInstanceLayerProperties()]
    return _VALIDATION in names and libraries.validation_layer_loads()


def _create_instance(validate: bool) -> Any:
    vk = binding()
    application = vk.VkApplicationInfo(
        pApplicationName="hwexport", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0)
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
        return vk.vkCreateInstance(info, None)
    except vk.VkError as error:
        raise ToolError(
            f"No Vulkan driver works ({type(error).__name__}). {libraries.driver_advice()}"
        ) from None


@cache
def instance(validate: bool) -> Any:
    """An instance is slow to create, so each is kept for as long as the process runs."""
    variables = libraries.vulkan_variables()
    if validate and _SHADER_ACCESSES not in os.environ:
        variables[_SHADER_ACCESSES] = "1"
    with variables_set(variables):
        return _create_instance(validate)


if hasattr(os, "register_at_fork"):  # a driver's threads are not copied, so its devices would hang
    os.register_at_fork(after_in_child=instance.cache_clear)


def _collect(severity: int, kind: int, data: Any, messages: Any) -> int:
    ffi = binding().ffi
    ffi.from_handle(messages).append(ffi.string(data.pMessage).decode(errors="replace"))
    return 0


@contextmanager
def validation_messages() -> Iterator[list[str]]:
    """Collects the warnings and errors that the validation layer gives during the block."""
    vk = binding()
    handle = instance(True)
    messages: list[str] = []
    user_data = vk.ffi.new_handle(messages)
    info = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        pfnUserCallback=_collect,
        pUserData=user_data,
    )
    create = vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")
    destroy = vk.vkGetInstanceProcAddr(handle, "vkDestroyDebugUtilsMessengerEXT")
    messenger = create(handle, info, None)
    try:
        yield messages
    finally:
        destroy(handle, messenger, None)
