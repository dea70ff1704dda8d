"""Runs an export's kernels. The command buffer is recorded once, so an inference is one submit."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.kernels.codegen.memory import ARGUMENT_BYTES
from hwexport.kernels.dispatches import MAX_BINDINGS
from hwexport.targets.spirv.plan import FOLDER, WEIGHTS_FILE, Binding, Plan, PortRegion
from hwexport.targets.spirv.vulkan.context import DeviceBuffer, DeviceContext
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.instance import binding
from hwexport.targets.spirv.vulkan.pipelines import create_pipelines


def check_device(plan: Plan, device: Device) -> None:
    if plan.long_loops and device.is_old_software:
        raise ToolError(
            f"This export has longer loops than {device.name} is known to finish. Use a newer "
            "driver: `hwexport tools install` brings one."
        )
    lacking = sorted(plan.needs - device.features)
    matrix = plan.traits.matrix
    if "cooperativeMatrix" in plan.needs & device.features and matrix not in device.matrices:
        lacking.append("the cooperative matrices of the device that it was made for")
    longest = max((b.bytes for d in plan.dispatches for b in plan.bindings(d)), default=0)
    if longest > device.largest_binding:
        lacking.append(f"storage buffers of {longest >> 20} MiB")
    if lacking:
        raise ToolError(
            f"This {plan.profile} export needs {', '.join(lacking)}, which {device.name} lacks. "
            f"Export again with --profile {device.profile} --device {device.index}, or with "
            "--profile portable."
        )


def _spans(regions: Sequence[PortRegion]) -> dict[int, int]:
    return {4 * region.offset_words: 4 * region.packing.words for region in regions}


class Runtime:
    """`read` gives a file of the export by its path.

    `staged` copies ports through a host buffer, as a discrete GPU needs it.
    """

    def __init__(
        self,
        read: Callable[[str], bytes],
        plan: Plan,
        device: Device,
        staged: bool | None = None,
        cached: bool = True,
    ) -> None:
        check_device(plan, device)
        self.plan = plan
        self.device = device
        self.vk = binding()
        self._cleanup = ExitStack()
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []
        self._submit: Callable[[], None] | None = None
        try:
            self._context = DeviceContext(device, plan.needs, self._cleanup)
            self._fill_buffers(
                read(WEIGHTS_FILE), device.kind == "discrete" if staged is None else staged
            )
            self._bind_buffers()
            kernels = [(read(f"{FOLDER}/{d.file}"), d.subgroup_size) for d in plan.dispatches]
            self._pipelines = create_pipelines(self._context, self._layout, kernels, cached)
            self._submit = self._context.record(self._inference)
        except self.vk.VkError as error:
            self.close()
            raise ToolError(
                f"{device.name} cannot load the export: {type(error).__name__}."
            ) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        # The views must go before their memory does.
        self._inputs = []
        self._outputs = []
        self._submit = None
        self._cleanup.close()

    def _fill_buffers(self, weights: bytes, staged: bool) -> None:
        context = self._context
        plan = self.plan
        if len(weights) != plan.weights_bytes:
            raise TargetError(
                f"{WEIGHTS_FILE} has {len(weights)} bytes and not {plan.weights_bytes}. "
                "Export again."
            )
        self._arena = context.buffer(plan.arena_bytes, on_host=not staged)
        self._weights = context.buffer(plan.weights_bytes, on_host=not staged)
        size = max(plan.arena_bytes, plan.weights_bytes)
        self._staging = context.buffer(size, on_host=True) if staged else None
        upload, ports = ((self._staging or b).mapped for b in (self._weights, self._arena))
        assert upload is not None and ports is not None
        upload[: len(weights)] = np.frombuffer(weights, np.uint8)
        if staging := self._staging:
            context.record(lambda c: context.copy(c, staging, self._weights, {0: len(weights)}))()
        ports[:] = 0
        self._inputs = [r.packing.view(ports, r.offset_words) for r in plan.inputs]
        self._outputs = [r.packing.view(ports, r.offset_words) for r in plan.outputs]

    def _bind_buffers(self) -> None:
        vk = self.vk
        context = self._context
        stage = self.vk.VK_SHADER_STAGE_COMPUTE_BIT
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        slots = [vk.VkDescriptorSetLayoutBinding(i, kind, 1, stage) for i in range(MAX_BINDINGS)]
        layouts = [context.create("DescriptorSetLayout", pBindings=slots)]
        pushed = [vk.VkPushConstantRange(stage, 0, ARGUMENT_BYTES)]
        self._layout = context.create(
            "PipelineLayout", pSetLayouts=layouts, pPushConstantRanges=pushed
        )
        self._sets: dict[tuple[Binding, ...], Any] = {}
        for bindings in dict.fromkeys(filter(None, map(self.plan.bindings, self.plan.dispatches))):
            sizes = [vk.VkDescriptorPoolSize(kind, MAX_BINDINGS)]
            pool = context.create("DescriptorPool", maxSets=1, pPoolSizes=sizes)
            request = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
            self._sets[bindings] = sets = vk.vkAllocateDescriptorSets(context.handle, request)
            for slot, b in enumerate(bindings):
                buffer: DeviceBuffer = self._arena if b.buffer == "arena" else self._weights
                write = vk.VkWriteDescriptorSet(
                    dstSet=sets[0],
                    dstBinding=slot,
                    descriptorCount=1,
                    descriptorType=kind,
                    pBufferInfo=[vk.VkDescriptorBufferInfo(buffer.handle, b.offset, b.bytes)],
                )
                vk.vkUpdateDescriptorSets(context.handle, 1, [write], 0, None)

    def _inference(self, commands: Any, queries: Any = None) -> None:
        vk = self.vk
        context = self._context
        plan = self.plan
        bound = None
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        end = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        if self._staging:
            context.copy(commands, self._staging, self._arena, _spans(plan.inputs))
        buffers = (self._weights, self._arena) if plan.device_addresses else ()
        addresses = list(map(context.address, buffers)) or [0, 0]
        order = list(plan.order())

        def push(iteration: int) -> None:
            data = vk.ffi.new("uint64_t[]", [*addresses, iteration])
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            vk.vkCmdPushConstants(commands, self._layout, stage, 0, ARGUMENT_BYTES, data)

        push(0)
        if queries:
            vk.vkCmdResetQueryPool(commands, queries, 0, len(order) + 1)
            vk.vkCmdWriteTimestamp(commands, end, queries, 0)
        for index, (number, iteration) in enumerate(order, 1):
            pipeline = self._pipelines[number]
            dispatch = plan.dispatches[number]
            if iteration is not None:
                push(iteration)
            if (sets := self._sets.get(plan.bindings(dispatch))) is not None and sets is not bound:
                vk.vkCmdBindDescriptorSets(
                    commands, compute, self._layout, 0, 1, bound := sets, 0, None
                )
            vk.vkCmdBindPipeline(commands, compute, pipeline)
            vk.vkCmdDispatch(commands, *dispatch.groups)
            context.barrier(commands)
            if queries:
                vk.vkCmdWriteTimestamp(commands, end, queries, index)
        if self._staging:
            context.copy(commands, self._arena, self._staging, _spans(plan.outputs))

    def submit(self) -> None:
        """Run the kernels on the inputs that are in place."""
        if self._submit is None:
            raise ValueError("the runtime is closed")
        self._submit()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The codes of one batch, in and out. Outputs come as [row, channel]."""
        for cells, codes in zip(self._inputs, inputs):
            rows, _, lanes = cells.shape
            codes = codes.reshape(rows, -1)
            full, rest = divmod(codes.shape[1], lanes)
            if full:
                cells[:, :full] = codes[:, : full * lanes].reshape(rows, full, lanes)
            for lane in range(rest):
                cells[:, full, lane] = codes[:, full * lanes + lane]
        self.submit()
        return [
            cells.astype(np.int64, order="C").reshape(len(cells), -1)[:, : region.packing.channels]
            for cells, region in zip(self._outputs, self.plan.outputs)
        ]

    def timer(self) -> Callable[[], Array] | None:
        """A function that runs again and gives each kernel's milliseconds, if the device can."""
        order = [index for index, _ in self.plan.order()]
        vk = self.vk
        context = self._context
        count = len(order) + 1
        if not self.device.tick_ns:
            return None
        queries = context.create(
            "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count
        )
        submit = context.record(lambda commands: self._inference(commands, queries))
        ticks = np.zeros(count, np.int64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT

        def measure() -> Array:
            submit()
            data = vk.ffi.from_buffer(ticks)
            vk.vkGetQueryPoolResults(
                context.handle, queries, 0, count, ticks.nbytes, data, 8, flags
            )
            return np.bincount(order, np.diff(ticks) * self.device.tick_ns / 1e6)

        return measure
