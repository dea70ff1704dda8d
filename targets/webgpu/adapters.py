"""Finds wgpu's adapters, chooses one, and gives its device."""

import os
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from hwexport.errors import InputError, ToolError
from hwexport.io.environment import variables_set
from hwexport.targets.webgpu.plan import LIMITS
from hwexport.tools import libraries

_KINDS = "DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"  # the best first
_FIRST_GOOD_MESA = 25
TIMESTAMPS = "timestamp-query"


@dataclass(frozen=True)
class Adapter:
    index: int
    name: str
    kind: str
    mesa: int
    """The major version of Mesa, or 0 for another driver."""
    handle: Any = field(repr=False)

    @property
    def is_old_software(self) -> bool:
        """An old lavapipe cuts long loops short."""
        return self.kind == "CPU" and 0 < self.mesa < _FIRST_GOOD_MESA


@cache
def wgpu() -> Any:
    libraries.load_vulkan_loader()
    import wgpu

    return wgpu


@cache
def adapters() -> list[Adapter]:
    """OpenGL's are left out: they repeat the others, and need not reach the default limits."""
    with variables_set(libraries.vulkan_variables()):
        handles = wgpu().gpu.enumerate_adapters_sync()
    found: list[Adapter] = []
    for handle in handles:
        info = handle.info
        if not info["backend_type"].startswith("OpenGL"):
            mesa = re.search(r"Mesa (\d+)", info["description"])
            kind = info["adapter_type"] if info["adapter_type"] in _KINDS else "Unknown"
            found.append(
                Adapter(len(found), info["device"], kind, int(mesa[1]) if mesa else 0, handle)
            )
    return found


@cache
def _first_process() -> int:
    """The process that first asked for an adapter. A forked copy lacks the driver's threads."""
    return os.getpid()


def choose_adapter(wanted: str | None) -> Adapter:
    """The adapter with this index or part of a name, or else the best kind's newest driver."""
    if wanted == "":
        raise InputError("--device needs a name or an index; `hwexport tools` lists them.")
    if _first_process() != os.getpid():
        raise ToolError(
            "This process was forked after its parent opened WebGPU, which cannot go on in a copy. "
            "Start workers with multiprocessing.get_context('spawn')."
        )
    found = adapters()
    if not found:
        raise ToolError(f"There is no WebGPU adapter. {libraries.driver_advice()}")
    if wanted is not None:
        listing = "; ".join(f"{x.index}: {x.name}" for x in found)
        if wanted.isdecimal():
            found = [x for x in found if x.index == int(wanted)]
        else:
            found = [x for x in found if wanted.lower() in x.name.lower()]
        if not found:
            raise ToolError(f"No WebGPU adapter matches {wanted!r}. The adapters are {listing}.")
    return min(found, key=lambda x: (_KINDS.index(x.kind), -x.mesa))


@cache
def device_of(adapter: Adapter) -> Any:
    """It has only the default limits. wgpu never frees all of a device, so runtimes share one."""
    features = list(adapter.handle.features & {TIMESTAMPS})
    return adapter.handle.request_device_sync(required_features=features, required_limits=LIMITS)


def tick_ns(device: Any) -> float:
    """wgpu's timestamps count the GPU's own ticks, and only its C library tells their length."""
    native = wgpu().backends.wgpu_native.lib
    return float(native.wgpuQueueGetTimestampPeriod(device.queue._internal))
