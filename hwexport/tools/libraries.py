"""Lets Vulkan find the tool folder's loader, software driver and validation layer."""

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from hwexport.tools.locate import receipt, tool_folder

_VULKAN_FOLDERS = {
    "VK_ADD_DRIVER_FILES": "share/vulkan/icd.d",
    "VK_ADD_LAYER_PATH": "share/vulkan/explicit_layer.d",
}


def _load(name: str) -> bool:
    with suppress(OSError):
        ctypes.CDLL(str(tool_folder() / "lib" / name))
        return True
    return False


def load_cxx_runtime() -> None:
    """The validation layer needs a newer libstdc++ than NumPy would load, so this goes first."""
    if receipt().exists():
        _load("libstdc++.so.6")


def load_vulkan_loader() -> None:
    if receipt().exists():
        _load("libvulkan.so.1")


def vulkan_variables() -> dict[str, str]:
    """They add to the system's drivers and layers, so the software driver never hides a GPU."""
    if not receipt().exists():
        return {}
    variables = {}
    for name, folder in _VULKAN_FOLDERS.items():
        known = filter(None, os.environ.get(name, "").split(os.pathsep))
        variables[name] = os.pathsep.join(dict.fromkeys([*known, str(tool_folder() / folder)]))
    return variables


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """For a library that takes its settings only from the environment. They are then put back."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def validation_layer_loads() -> bool:
    """False if the tool folder has the layer and this process can no longer load it."""
    return not receipt().exists() or _load("libVkLayer_khronos_validation.so")
