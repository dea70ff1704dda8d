"""A logical device with one queue. It owns the Vulkan objects that are made through it."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwexport.errors import ToolError
from hwexport.ir.graph import Array
from hwexport.targets.spirv.vulkan import features, memory
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.instance import binding

_FOREVER = (1 << 64) - 1
# Vulkan 1.2 flags that the binding lacks.
_ADDRESS_USAGE = 0x20000
_ADDRESS_MEMORY = 0x2

_MAX_IDLE = 16

_idle: list[tuple[Hashable, Any]] = []
"""Logical devices kept for reuse. Creating one is slow, and lavapipe leaks memory each time."""


class Submission(NamedTuple):
    """A recorded command buffer."""

    run: Callable[[], None]
    """Submits it, and waits for it."""
    free: Callable[[], None]


@dataclass(frozen=True)
class DeviceBuffer:
    handle: Any
    mapped: Array | None


class DeviceContext:
    def __init__(self, device: Device, needs: Collection[str], cleanup: ExitStack) -> None:
        self.device = device
        self.vk = binding()
        self._cleanup = cleanup
        self._addressed = "bufferDeviceAddress" in needs
        self._needs = needs
        self._key = device.handle, frozenset(needs)
        self._failure: str | None = None
        with self.reporting("opening it"):
            self.handle = self._reuse() or self._open()
            cleanup.callback(self._release)
            self._queue = self.vk.vkGetDeviceQueue(self.handle, device.queue_family, 0)
            self._pool = self.create("CommandPool", queueFamilyIndex=device.queue_family)
            self._fences = self.vk.ffi.new("VkFence[]", [self.create("Fence")])

    def _reuse(self) -> Any:
        """An idle device can have been lost, as when the machine slept."""
        for entry in [entry for entry in _idle if entry[0] == self._key]:
            with suppress(ValueError):  # another thread took it
                _idle.remove(entry)
                if not self.vk.lib.vkDeviceWaitIdle(entry[1]):
                    return entry[1]
                self.vk.vkDestroyDevice(entry[1], None)
        return None

    def _open(self) -> Any:
        vk = self.vk
        family = self.device.queue_family
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        fields = features.request(vk, self._needs, self.device.extensions)
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], **fields)
        return vk.vkCreateDevice(self.device.handle, info, None)

    def _release(self) -> None:
        if self._failure:
            self.vk.vkDestroyDevice(self.handle, None)
            return
        _idle.append((self._key, self.handle))
        if len(_idle) > _MAX_IDLE:
            self.vk.vkDestroyDevice(_idle.pop(0)[1], None)

    def wait(self) -> None:
        """Let a submission end that Ctrl-C or an error left running, or with its fence set."""
        self.vk.lib.vkDeviceWaitIdle(self.handle)
        self.vk.lib.vkResetFences(self.handle, 1, self._fences)

    @contextmanager
    def reporting(self, activity: str) -> Iterator[None]:
        """Turn the binding's exceptions into a `ToolError`."""
        try:
            yield
        except self.vk.VkError as error:
            self._fail(type(error), activity)

    def _fail(self, kind: type, activity: str) -> NoReturn:
        vk = self.vk
        name = self.device.name
        if kind is vk.VkErrorDeviceLost:
            self._failure = (
                f"{name} was lost while {activity}. It was removed, or its driver reset it after "
                "a fault or a timeout in this or another program. Try again. If it is lost again, "
                "the system log has the cause, and --profile portable or a smaller --shape may "
                "help."
            )
        elif kind in (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
            self._failure = (
                f"{name} ran out of memory while {activity}. Close other programs that use it, or "
                "export with a smaller --batch or --shape."
            )
        else:
            self._failure = f"{name} failed while {activity}: {kind.__name__}."
        raise ToolError(self._failure) from None

    def own(self, kind: str, handle: Any) -> Any:
        self._cleanup.callback(getattr(self.vk, f"vkDestroy{kind}"), self.handle, handle, None)
        return handle

    def create(self, kind: str, **fields: Any) -> Any:
        info = getattr(self.vk, f"Vk{kind}CreateInfo")(**fields)
        return self.own(kind, getattr(self.vk, f"vkCreate{kind}")(self.handle, info, None))

    def buffer(self, size: int, use: memory.Use) -> DeviceBuffer:
        vk = self.vk
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT | _ADDRESS_USAGE * self._addressed
        handle = self.create("Buffer", size=size, usage=usage)
        block = self._allocate(vk.vkGetBufferMemoryRequirements(self.handle, handle), use)
        self._cleanup.callback(vk.vkFreeMemory, self.handle, block, None)
        vk.vkBindBufferMemory(self.handle, handle, block, 0)
        if use == "device":
            return DeviceBuffer(handle, None)
        mapped = vk.vkMapMemory(self.handle, block, 0, size, 0)
        return DeviceBuffer(handle, np.frombuffer(mapped, np.uint8))

    def _allocate(self, needs: Any, use: memory.Use) -> Any:
        """The best type of memory that has room. An integrated GPU's own heap can be small."""
        vk = self.vk
        extra = vk.VkMemoryAllocateFlagsInfo(flags=_ADDRESS_MEMORY * self._addressed)
        for index in memory.ranked_types(self.device.memory_types, use):
            if needs.memoryTypeBits >> index & 1:
                info = vk.VkMemoryAllocateInfo(
                    pNext=extra, allocationSize=needs.size, memoryTypeIndex=index
                )
                with suppress(vk.VkErrorOutOfDeviceMemory):
                    return vk.vkAllocateMemory(self.handle, info, None)
        raise vk.VkErrorOutOfDeviceMemory

    def address(self, buffer: DeviceBuffer) -> int:
        info = self.vk.VkBufferDeviceAddressInfo(buffer=buffer.handle)
        return int(self.vk.lib.vkGetBufferDeviceAddress(self.handle, self.vk.ffi.addressof(info)))

    def record(self, commands: Callable[[Any], None]) -> Submission:
        vk = self.vk
        raw = self.vk.lib
        fences = self._fences
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        with self.reporting("recording commands"):
            buffer = vk.vkAllocateCommandBuffers(self.handle, request)[0]
            vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
            commands(buffer)
            vk.vkEndCommandBuffer(buffer)
        info = vk.VkSubmitInfo(pCommandBuffers=[buffer])

        def run() -> None:  # the binding's wrappers take as long as a small model does
            if self._failure:
                raise ToolError(self._failure)
            status = (
                raw.vkQueueSubmit(self._queue, 1, vk.ffi.addressof(info), fences[0])
                or raw.vkWaitForFences(self.handle, 1, fences, 1, _FOREVER)
                or raw.vkResetFences(self.handle, 1, fences)
            )
            if status:
                self._fail(vk.exception_codes.get(status, vk.VkError), "running")

        return Submission(
            run, lambda: vk.vkFreeCommandBuffers(self.handle, self._pool, 1, [buffer])
        )

    def barrier(self, commands: Any) -> None:
        """Make earlier writes visible to all later commands, and to the host."""
        vk = self.vk
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        reads = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
        reads |= vk.VK_ACCESS_HOST_READ_BIT
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=reads | writes)
        after = stages | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(commands, stages, after, 0, 1, [barrier], 0, None, 0, None)
