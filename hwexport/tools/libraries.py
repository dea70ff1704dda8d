"""Lets Vulkan find the tool folder's loader, software driver and validation layer."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, chdir, nullcontext, suppress
from pathlib import Path

from hwexport.tools.locate import INSTALL_HINT, receipt, tool_folder

_VULKAN_FOLDERS = {
    "VK_ADD_DRIVER_FILES": "share/vulkan/icd.d",
    "VK_ADD_LAYER_PATH": "share/vulkan/explicit_layer.d",
}
_CXX_RUNTIME = "libstdc++.so.6"
_MACOS_PREFIXES = "/opt/homebrew", "/usr/local", "/opt/local"  # Homebrew's two, and MacPorts


def _load(name: str) -> bool:
    with suppress(OSError):
        ctypes.CDLL(str(tool_folder() / "lib" / name))
        return True
    return False


def _is_loaded(name: str) -> bool:
    with suppress(OSError, AttributeError):  # Windows has no RTLD_NOLOAD
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return True
    return False


def load_cxx_runtime() -> None:
    """The validation layer needs a newer libstdc++ than NumPy would load, so this goes first.

    If it comes too late it does nothing: with two copies loaded, importing onnxruntime crashes.
    """
    if receipt().exists() and not _is_loaded(_CXX_RUNTIME):
        _load(_CXX_RUNTIME)


def load_vulkan_loader() -> None:
    if receipt().exists():
        _load("libvulkan.so.1")


def _macos_loader() -> Path | None:
    if platform.system() != "Darwin":
        return None
    prefixes = filter(None, [os.environ.get("VULKAN_SDK"), *_MACOS_PREFIXES, str(tool_folder())])
    paths = (Path(prefix, "lib", "libvulkan.dylib") for prefix in prefixes)
    return next(filter(Path.exists, paths), None)


def vulkan_loader_in_reach() -> AbstractContextManager[None]:
    """Within the block, the loader can be opened by its bare name, as the binding does.

    macOS looks for such a name in the working directory, but not in Homebrew's folder.
    """
    load_vulkan_loader()
    loader = _macos_loader()
    return chdir(loader.parent) if loader else nullcontext()


def loader_advice() -> str:
    """The next step towards a loader. It is never one that the user has taken already."""
    if loader := _macos_loader():
        return (
            f"{loader} exists, but this Python does not load it. Set DYLD_LIBRARY_PATH="
            f"{loader.parent}, and check that both are built for the same processor."
        )
    return driver_advice()


def driver_advice() -> str:
    if loader := _macos_loader():
        return (
            f"The loader {loader} needs MoltenVK. If `brew install molten-vk` has not helped, set "
            "VK_DRIVER_FILES to the path of its MoltenVK_icd.json."
        )
    if platform.system() == "Darwin":
        return "With Homebrew, run `brew install molten-vk vulkan-loader`."
    if platform.system() == "Windows":
        return "Install your GPU's driver, which includes Vulkan."
    if receipt().exists():
        return (
            f"The tools in {tool_folder()} include Vulkan with a software driver. Unset "
            "VK_DRIVER_FILES and VK_ICD_FILENAMES if they are set. Otherwise delete that folder, "
            "and run `hwexport tools install` again."
        )
    return f"{INSTALL_HINT} It brings Vulkan with a software driver."


def vulkan_variables() -> dict[str, str]:
    """They add to the system's drivers and layers, so the software driver never hides a GPU."""
    if not receipt().exists():
        return {}
    variables = {}
    for name, folder in _VULKAN_FOLDERS.items():
        known = filter(None, os.environ.get(name, "").split(os.pathsep))
        variables[name] = os.pathsep.join(dict.fromkeys([*known, str(tool_folder() / folder)]))
    return variables


def validation_layer_loads() -> bool:
    """False if the tool folder has the layer and this process can no longer load it."""
    return not receipt().exists() or _load("libVkLayer_khronos_validation.so")
