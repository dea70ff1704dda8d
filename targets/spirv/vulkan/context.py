"""A logical device with one queue. It owns the Vulkan objects that are made through it."""

from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.errors import ToolError
from hwexport.ir.graph import Array
from hwexport.targets.spirv.vulkan import features
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.instance import binding

_FOREVER = (1 << 64) - 1
# Vulkan 1.2 flags that the binding lacks.
_ADDRESS_USAGE = 0x20000
_ADDRESS_MEMORY = 0x2

_idle: dict[Hashable, Any] = {}
"""Logical devices kept for reuse. Creating one is slow, and lavapipe leaks memory each time."""


@dataclass(frozen=True)
class DeviceBuffer:
    handle: Any
    mapped: Array | None


class DeviceContext:
    def __init__(self, device: Device, needs: Collection[str], cleanup: ExitStack) -> None:
        self.device = device
        self.vk = (vk := binding())
        self._cleanup = cleanup
        self._addressed = "bufferDeviceAddress" in needs
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(device.handle)
        family = next(i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self._key = device.handle, frozenset(needs)
        self.handle = _idle.pop(self._key, None) or self._open(family, needs)
        cleanup.callback(self._release)
        self._queue = vk.vkGetDeviceQueue(self.handle, family, 0)
        self._pool = self.create("CommandPool", queueFamilyIndex=family)
        self._fences = vk.ffi.new("VkFence[]", [self.create("Fence")])

    def _open(self, family: int, needs: Collection[str]) -> Any:
        vk = self.vk
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        fields = features.request(vk, needs, self.device.extensions)
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], **fields)
        return vk.vkCreateDevice(self.device.handle, info, None)

    def _release(self) -> None:
        lost = self.vk.lib.vkDeviceWaitIdle(self.handle)
        if lost or _idle.setdefault(self._key, self.handle) != self.handle:
            self.vk.vkDestroyDevice(self.handle, None)

    def own(self, kind: str, handle: Any) -> Any:
        self._cleanup.callback(getattr(self.vk, f"vkDestroy{kind}"), self.handle, handle, None)
        return handle

    def create(self, kind: str, **fields: Any) -> Any:
        info = getattr(self.vk, f"Vk{kind}CreateInfo")(**fields)
        return self.own(kind, getattr(self.vk, f"vkCreate{kind}")(self.handle, info, None))

    def buffer(self, size: int, on_host: bool) -> DeviceBuffer:
        vk = self.vk
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT | _ADDRESS_USAGE * self._addressed
        handle = self.create("Buffer", size=size, usage=usage)
        needs = vk.vkGetBufferMemoryRequirements(self.handle, handle)
        host = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        required = host if on_host else vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        memory = vk.vkGetPhysicalDeviceMemoryProperties(self.device.handle)
        flags = {i: memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)}
        usable = [
            i for i in flags if needs.memoryTypeBits >> i & 1 and flags[i] & required == required
        ]
        cached = [i for i in usable if on_host and flags[i] & vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT]
        extra = vk.VkMemoryAllocateFlagsInfo(flags=_ADDRESS_MEMORY * self._addressed)
        info = vk.VkMemoryAllocateInfo(
            pNext=extra, allocationSize=needs.size, memoryTypeIndex=(cached or usable)[0]
        )
        block = vk.vkAllocateMemory(self.handle, info, None)
        self._cleanup.callback(vk.vkFreeMemory, self.handle, block, None)
        vk.vkBindBufferMemory(self.handle, handle, block, 0)
        if not on_host:
            return DeviceBuffer(handle, None)
        mapped = vk.vkMapMemory(self.handle, block, 0, size, 0)
        return DeviceBuffer(handle, np.frombuffer(mapped, np.uint8))

    def address(self, buffer: DeviceBuffer) -> int:
        info = self.vk.VkBufferDeviceAddressInfo(buffer=buffer.handle)
        return int(self.vk.lib.vkGetBufferDeviceAddress(self.handle, self.vk.ffi.addressof(info)))

    def record(self, commands: Callable[[Any], None]) -> Callable[[], None]:
        """A function that runs the commands and waits for them."""
        vk = self.vk
        raw = self.vk.lib
        fences = self._fences
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        buffer = vk.vkAllocateCommandBuffers(self.handle, request)[0]
        vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
        commands(buffer)
        vk.vkEndCommandBuffer(buffer)
        info = vk.VkSubmitInfo(pCommandBuffers=[buffer])

        def submit() -> None:  # the binding's wrappers take as long as a small model does
            status = (
                raw.vkQueueSubmit(self._queue, 1, vk.ffi.addressof(info), fences[0])
                or raw.vkWaitForFences(self.handle, 1, fences, 1, _FOREVER)
                or raw.vkResetFences(self.handle, 1, fences)
            )
            if status:
                raise ToolError(f"{self.device.name} failed while running (VkResult {status}).")

        return submit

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

    def copy(
        self, commands: Any, source: DeviceBuffer, target: DeviceBuffer, spans: dict[int, int]
    ) -> None:
        """`spans` gives sizes by their offsets, which are the same in both buffers."""
        regions = [self.vk.VkBufferCopy(start, start, size) for start, size in spans.items()]
        self.vk.vkCmdCopyBuffer(commands, source.handle, target.handle, len(regions), regions)
        self.barrier(commands)
