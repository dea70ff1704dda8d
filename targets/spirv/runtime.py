"""Runs an export's kernels. The command buffer is recorded once, so an inference is one submit."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.targets.spirv.devices import Device, binding
from hwexport.targets.spirv.plan import FOLDER, WEIGHTS_FILE, Plan, Region
from hwexport.targets.spirv.storage import ARENA, CONSTANTS

_FOREVER = (1 << 64) - 1
_ADDRESS_USAGE, _ADDRESS_MEMORY = 0x20000, 0x2  # Vulkan 1.2 flags that the binding lacks


@dataclass(frozen=True)
class _Buffer:
    handle: Any
    mapped: Array | None


class Runtime:
    """`staged` copies ports through a host buffer, as a discrete GPU needs it."""

    def __init__(
        self, folder: Path, plan: Plan, device: Device, staged: bool | None = None
    ) -> None:
        if plan.device_addresses and not device.addresses:
            raise ToolError(
                f"Profile {plan.profile} needs shaderInt64 and bufferDeviceAddress, which "
                f"{device.name} lacks. Export again with --profile portable."
            )
        bound = max(plan.arena_bytes, 0 if plan.device_addresses else plan.weights_bytes)
        if bound > device.largest_buffer:
            raise ToolError(
                f"The export needs a larger buffer than the {device.largest_buffer >> 20} MiB that "
                f"{device.name} can bind. Use another --device, or a smaller input --shape."
            )
        self.plan, self.device, self.vk = plan, device, binding()
        self._cleanup = ExitStack()
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []
        self._submission: Any = None
        try:
            self._open(folder, device.kind == "discrete" if staged is None else staged)
        except self.vk.VkError as error:
            self.close()
            raise ToolError(
                f"{device.name} cannot load the export: {type(error).__name__}."
            ) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._inputs, self._outputs, self._submission = [], [], None  # the memory is about to go
        self._cleanup.close()

    def _create(self, kind: str, **fields: Any) -> Any:
        info = getattr(self.vk, f"Vk{kind}CreateInfo")(**fields)
        handle = getattr(self.vk, f"vkCreate{kind}")(self._device, info, None)
        self._cleanup.callback(getattr(self.vk, f"vkDestroy{kind}"), self._device, handle, None)
        return handle

    def _open(self, folder: Path, staged: bool) -> None:
        vk, plan = self.vk, self.plan
        self._open_device()
        weights = np.fromfile(folder / WEIGHTS_FILE, np.uint8)
        if len(weights) != plan.weights_bytes:
            raise TargetError(
                f"{folder / WEIGHTS_FILE} has {len(weights)} bytes and not {plan.weights_bytes}. "
                "Export again."
            )
        self._arena = self._buffer(plan.arena_bytes, on_host=not staged)
        self._weights = self._buffer(plan.weights_bytes, on_host=not staged)
        size = max(plan.arena_bytes, plan.weights_bytes)
        self._staging = self._buffer(size, on_host=True) if staged else None
        upload, ports = ((self._staging or b).mapped for b in (self._weights, self._arena))
        assert upload is not None and ports is not None
        upload[: len(weights)] = weights
        if staging := self._staging:
            whole = [vk.VkBufferCopy(0, 0, len(weights))]
            self._submit(self._record(lambda c: self._copy(c, staging, self._weights, whole)))
        ports[:] = 0
        self._inputs = [r.packing.view(ports, r.offset_words) for r in plan.inputs]
        self._outputs = [r.packing.view(ports, r.offset_words) for r in plan.outputs]
        self._bind_buffers()
        self._pipelines = [self._pipeline(folder / FOLDER / d.file) for d in plan.dispatches]
        self._submission = self._record(self._inference)

    def _open_device(self) -> None:
        vk, physical = self.vk, self.device.handle
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        family = next(i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        available = {
            e.extensionName for e in vk.vkEnumerateDeviceExtensionProperties(physical, None)
        }
        fields: dict[str, Any] = {
            "ppEnabledExtensionNames": list(available & {"VK_KHR_portability_subset"})
        }
        if self.plan.device_addresses:
            fields["pNext"] = vk.VkPhysicalDeviceVulkan12Features(bufferDeviceAddress=True)
            fields["pEnabledFeatures"] = vk.VkPhysicalDeviceFeatures(shaderInt64=True)
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], **fields)
        self._device = vk.vkCreateDevice(physical, info, None)
        self._cleanup.callback(vk.vkDestroyDevice, self._device, None)
        self._queue = vk.vkGetDeviceQueue(self._device, family, 0)
        self._pool = self._create("CommandPool", queueFamilyIndex=family)
        self._fences = vk.ffi.new("VkFence[]", [self._create("Fence")])

    def _buffer(self, size: int, on_host: bool) -> _Buffer:
        vk, addressed = self.vk, self.plan.device_addresses
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        usage |= _ADDRESS_USAGE * addressed
        handle = self._create("Buffer", size=size, usage=usage)
        needs = vk.vkGetBufferMemoryRequirements(self._device, handle)
        host = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        required = host if on_host else vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        memory = vk.vkGetPhysicalDeviceMemoryProperties(self.device.handle)
        flags = {i: memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)}
        usable = [
            i for i in flags if needs.memoryTypeBits >> i & 1 and flags[i] & required == required
        ]
        cached = [i for i in usable if on_host and flags[i] & vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT]
        extra = vk.VkMemoryAllocateFlagsInfo(flags=_ADDRESS_MEMORY * addressed)
        info = vk.VkMemoryAllocateInfo(
            pNext=extra, allocationSize=needs.size, memoryTypeIndex=(cached or usable)[0]
        )
        block = vk.vkAllocateMemory(self._device, info, None)
        self._cleanup.callback(vk.vkFreeMemory, self._device, block, None)
        vk.vkBindBufferMemory(self._device, handle, block, 0)
        if not on_host:
            return _Buffer(handle, None)
        return _Buffer(
            handle, np.frombuffer(vk.vkMapMemory(self._device, block, 0, size, 0), np.uint8)
        )

    def _bind_buffers(self) -> None:
        vk, stage = self.vk, self.vk.VK_SHADER_STAGE_COMPUTE_BIT
        kind, buffers = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, {ARENA: self._arena}
        if not self.plan.device_addresses:
            buffers[CONSTANTS] = self._weights
        slots = [vk.VkDescriptorSetLayoutBinding(slot, kind, 1, stage) for slot in buffers]
        layouts = [self._create("DescriptorSetLayout", pBindings=slots)]
        pushed = [vk.VkPushConstantRange(stage, 0, 8)]
        self._layout = self._create(
            "PipelineLayout", pSetLayouts=layouts, pPushConstantRanges=pushed
        )
        pool = self._create(
            "DescriptorPool", maxSets=1, pPoolSizes=[vk.VkDescriptorPoolSize(kind, 2)]
        )
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        self._sets = vk.vkAllocateDescriptorSets(self._device, request)
        for slot, buffer in buffers.items():
            whole = [vk.VkDescriptorBufferInfo(buffer.handle, 0, _FOREVER)]
            write = vk.VkWriteDescriptorSet(
                dstSet=self._sets[0],
                dstBinding=slot,
                descriptorCount=1,
                descriptorType=kind,
                pBufferInfo=whole,
            )
            vk.vkUpdateDescriptorSets(self._device, 1, [write], 0, None)

    def _pipeline(self, path: Path) -> Any:
        vk, code = self.vk, path.read_bytes()  # the binding does not keep `code` alive
        module = self._create("ShaderModule", codeSize=len(code), pCode=code)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main"
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
        pipeline = vk.vkCreateComputePipelines(self._device, vk.VK_NULL_HANDLE, 1, [info], None)[0]
        self._cleanup.callback(vk.vkDestroyPipeline, self._device, pipeline, None)
        return pipeline

    def _record(self, commands: Callable[[Any], None]) -> Any:
        vk = self.vk
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        buffer = vk.vkAllocateCommandBuffers(self._device, request)[0]
        vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
        commands(buffer)
        vk.vkEndCommandBuffer(buffer)
        return vk.VkSubmitInfo(pCommandBuffers=[buffer])

    def _barrier(self, commands: Any) -> None:
        """What was written is seen by all that follows, the host included."""
        vk = self.vk
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        reads = (
            vk.VK_ACCESS_SHADER_READ_BIT
            | vk.VK_ACCESS_TRANSFER_READ_BIT
            | vk.VK_ACCESS_HOST_READ_BIT
        )
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=reads | writes)
        after = stages | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(commands, stages, after, 0, 1, [barrier], 0, None, 0, None)

    def _copy(self, commands: Any, source: _Buffer, target: _Buffer, spans: Sequence[Any]) -> None:
        self.vk.vkCmdCopyBuffer(commands, source.handle, target.handle, len(spans), spans)
        self._barrier(commands)

    def _spans(self, regions: Sequence[Region]) -> list[Any]:
        sizes = {4 * region.offset_words: 4 * region.packing.words for region in regions}
        return [self.vk.VkBufferCopy(start, start, size) for start, size in sizes.items()]

    def _inference(self, commands: Any, queries: Any = None) -> None:
        vk, compute = self.vk, self.vk.VK_PIPELINE_BIND_POINT_COMPUTE
        if self._staging:
            self._copy(commands, self._staging, self._arena, self._spans(self.plan.inputs))
        vk.vkCmdBindDescriptorSets(commands, compute, self._layout, 0, 1, self._sets, 0, None)
        if self.plan.device_addresses:
            info = vk.VkBufferDeviceAddressInfo(buffer=self._weights.handle)
            address = vk.ffi.new(
                "uint64_t *", vk.lib.vkGetBufferDeviceAddress(self._device, vk.ffi.addressof(info))
            )
            vk.vkCmdPushConstants(
                commands, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 8, address
            )
        if queries:
            vk.vkCmdResetQueryPool(commands, queries, 0, len(self._pipelines) + 1)
            vk.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries, 0)
        for index, (pipeline, dispatch) in enumerate(zip(self._pipelines, self.plan.dispatches), 1):
            vk.vkCmdBindPipeline(commands, compute, pipeline)
            vk.vkCmdDispatch(commands, *dispatch.groups)
            self._barrier(commands)
            if queries:
                vk.vkCmdWriteTimestamp(
                    commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries, index
                )
        if self._staging:
            self._copy(commands, self._arena, self._staging, self._spans(self.plan.outputs))

    def _submit(self, submission: Any) -> None:
        raw, fences = self.vk.lib, self._fences  # the binding's wrappers cost as much as a kernel
        status = (
            raw.vkQueueSubmit(self._queue, 1, self.vk.ffi.addressof(submission), fences[0])
            or raw.vkWaitForFences(self._device, 1, fences, 1, _FOREVER)
            or raw.vkResetFences(self._device, 1, fences)
        )
        if status:
            raise ToolError(f"{self.device.name} failed while running (VkResult {status}).")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The codes of one sample, in and out. Outputs come as [row, channel]."""
        if self._submission is None:
            raise ValueError("the runtime is closed")
        for cells, codes in zip(self._inputs, inputs):
            rows, _, lanes = cells.shape
            codes = codes.reshape(rows, -1)
            full, rest = divmod(codes.shape[1], lanes)
            if full:
                cells[:, :full] = codes[:, : full * lanes].reshape(rows, full, lanes)
            for lane in range(rest):
                cells[:, full, lane] = codes[:, full * lanes + lane]
        self._submit(self._submission)
        return [
            cells.astype(np.int64, order="C").reshape(len(cells), -1)[:, : region.packing.channels]
            for cells, region in zip(self._outputs, self.plan.outputs)
        ]

    def kernel_times(self, repeats: int) -> list[float] | None:
        """Each kernel's median time in milliseconds, if the device has timestamps."""
        vk, count = self.vk, len(self._pipelines) + 1
        if not self.device.tick_ns:
            return None
        queries = self._create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        submission = self._record(lambda commands: self._inference(commands, queries))
        ticks, flags = (
            np.zeros((repeats, count), np.int64),
            vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT,
        )
        for row in ticks:
            self._submit(submission)
            vk.vkGetQueryPoolResults(
                self._device, queries, 0, count, row.nbytes, vk.ffi.from_buffer(row), 8, flags
            )
        return [float(t) for t in np.median(np.diff(ticks), 0) * self.device.tick_ns / 1e6]
