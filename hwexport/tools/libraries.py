"""Makes the tool folder's Vulkan loader, driver and layer visible to this process."""

import ctypes
import os
from contextlib import suppress
from functools import cache

from hwexport.tools.locate import receipt, tool_folder


def _load(name: str) -> bool:
    with suppress(OSError):
        ctypes.CDLL(str(tool_folder() / "lib" / name))
        return True
    return False


def _extend(variable: str, folder: str) -> None:
    known = [part for part in os.environ.get(variable, "").split(os.pathsep) if part]
    os.environ[variable] = os.pathsep.join(dict.fromkeys([*known, str(tool_folder() / folder)]))


def load_cxx_runtime() -> None:
    """The validation layer needs a newer libstdc++ than NumPy would load, so this goes first."""
    if receipt().exists():
        _load("libstdc++.so.6")


@cache
def expose_vulkan() -> None:
    """Add to the system's drivers, so that the software driver never hides a GPU."""
    if receipt().exists():
        _load("libvulkan.so.1")
        _extend("VK_ADD_DRIVER_FILES", "share/vulkan/icd.d")
        _extend("VK_ADD_LAYER_PATH", "share/vulkan/explicit_layer.d")


def validation_layer_loads() -> bool:
    """False if the tool folder has the layer and this process can no longer load it."""
    return not receipt().exists() or _load("libVkLayer_khronos_validation.so")
