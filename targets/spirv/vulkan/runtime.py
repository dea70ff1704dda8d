"""Runs an export's kernels. Their commands are recorded once, and submitted for each inference."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwexport.errors import TargetError, ToolError
from hwexport.ir.codecs import ModelCodec
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.kernels.codegen.memory import ARGUMENT_BYTES
from hwexport.kernels.dispatches import MAX_BINDINGS
from hwexport.kernels.host_copies import read_codes, write_codes
from hwexport.kernels.plans import FOLDER, WEIGHTS_FILE, PortRegion, running_order
from hwexport.targets.spirv.conversions import ArrayForm, PortConversion, conversions
from hwexport.targets.spirv.plan import ArenaCopy, Dispatch, Plan
from hwexport.targets.spirv.vulkan import doubles, memory
from hwexport.targets.spirv.vulkan.context import DeviceBuffer, DeviceContext, Submission
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.instance import binding
from hwexport.targets.spirv.vulkan.pacing import Pacer, Slice, Step, boxes
from hwexport.targets.spirv.vulkan.pipelines import create_pipelines

_COPY_BLOCK = 1 << 16
PreparedRun = Callable[[Sequence[Array]], list[Array]]
"""From the codes of the inputs to those of the outputs, as [row, channel]."""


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
    offered = {None, *device.subgroup_sizes}
    if sizes := {dispatch.subgroup_size for dispatch in plan.all_dispatches} - offered:
        lacking.append(f"subgroups of {sizes.pop()} invocations")
    longest = max((b.bytes for d in plan.all_dispatches for b in plan.bindings(d)), default=0)
    if longest > device.largest_binding:
        lacking.append(f"storage buffers of {longest >> 20} MiB")
    if lacking:
        raise ToolError(
            f"This {plan.profile} export needs {', '.join(lacking)}, which {device.name} lacks. "
            f"Export again with --profile {device.profile} --device {device.index}, or with "
            "--profile portable."
        )


class _KernelJob(NamedTuple):
    pipeline: Any
    sets: Any
    grid: tuple[int, int, int]

    @property
    def size(self) -> int:
        return math.prod(self.grid)


class _CopyJob(NamedTuple):
    """The bytes of `span` go to the same offset in the target, plus `shift`."""

    source: DeviceBuffer
    target: DeviceBuffer
    span: range
    shift: int = 0

    @property
    def size(self) -> int:
        return ceil_div(len(self.span), _COPY_BLOCK)


_Job = _KernelJob | _CopyJob


def _span(region: PortRegion) -> range:
    return range(4 * region.offset_words, 4 * (region.offset_words + region.packing.words))


class _ArrayRun(NamedTuple):
    """A run from arrays to arrays. A port that a kernel converts has its array in mapped memory."""

    pacer: Pacer
    codec: ModelCodec
    inputs: list[Array | None]
    outputs: list[Array | None]


class Runtime:
    """`read` gives a file of the export by its path.

    `staged` copies ports through a host buffer. By default, the device's memory decides.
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
        self._before_cleanup = ExitStack()
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []
        self._states: list[Array] = []
        count = len(plan.states or ())
        self._input_regions = plan.inputs[: len(plan.inputs) - count]
        self._output_regions = plan.outputs[: len(plan.outputs) - count]
        self._state_regions = list(
            zip(plan.inputs[len(self._input_regions) :], plan.outputs[len(self._output_regions) :])
        )
        self._pacer: Pacer | None = None
        self._reset: Pacer | None = None
        self._array_runs: dict[tuple[ArrayForm, ...], _ArrayRun] = {}
        self._addresses = [0, 0]
        self._ports: Array | None = None
        self._cached = cached
        try:
            self._context = DeviceContext(device, plan.needs, self._cleanup)
            self._before_cleanup.callback(self._context.wait)
            with self._context.reporting("loading the export"):
                self._create_layout()
                if "shaderFloat64" in plan.needs:
                    self._check_doubles()
                if staged is None:
                    staged = device.kind == "discrete" or not memory.is_unified(device.memory_types)
                self._fill_buffers(read(WEIGHTS_FILE), staged)
                self._prepare_inference(read)
            self.reset()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        # The views must go before their memory does.
        self._inputs = []
        self._outputs = []
        self._states = []
        self._array_runs = {}
        self._ports = None
        self._pacer = None
        self._before_cleanup.close()
        self._cleanup.close()

    def _create_layout(self) -> None:
        vk = self.vk
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        slots = [vk.VkDescriptorSetLayoutBinding(i, kind, 1, stage) for i in range(MAX_BINDINGS)]
        self._set_layouts = [self._context.create("DescriptorSetLayout", pBindings=slots)]
        pushed = [vk.VkPushConstantRange(stage, 0, ARGUMENT_BYTES)]
        self._layout = self._context.create(
            "PipelineLayout", pSetLayouts=self._set_layouts, pPushConstantRanges=pushed
        )

    def _descriptor_sets(self, slots: Sequence[tuple[DeviceBuffer, int, int]]) -> Any:
        """Each slot has a buffer, an offset and a size."""
        vk = self.vk
        context = self._context
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        sizes = [vk.VkDescriptorPoolSize(kind, MAX_BINDINGS)]
        pool = context.create("DescriptorPool", maxSets=1, pPoolSizes=sizes)
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=self._set_layouts)
        sets = vk.vkAllocateDescriptorSets(context.handle, request)
        for slot, (buffer, offset, size) in enumerate(slots):
            write = vk.VkWriteDescriptorSet(
                dstSet=sets[0],
                dstBinding=slot,
                descriptorCount=1,
                descriptorType=kind,
                pBufferInfo=[vk.VkDescriptorBufferInfo(buffer.handle, offset, size)],
            )
            vk.vkUpdateDescriptorSets(context.handle, 1, [write], 0, None)
        return sets

    def _check_doubles(self) -> None:
        verdicts = self._context.buffer(doubles.RESULT_BYTES, "shared")
        assert verdicts.mapped is not None
        verdicts.mapped[:] = 0
        kernels: list[tuple[bytes, int | None]] = [(doubles.kernel(), None)]
        (pipeline,) = create_pipelines(self._context, self._layout, kernels, cached=False)
        sets = self._descriptor_sets([(verdicts, 0, doubles.RESULT_BYTES)])
        self._pace([_KernelJob(pipeline, sets, (1, 1, 1))], [Step(0, None)]).run()
        if not verdicts.mapped.view(np.uint32).all():
            raise ToolError(
                f"This {self.plan.profile} export keeps exact sums in doubles, and "
                f"{self.device.name} rounds them. Export again with another profile, such as "
                "--profile portable."
            )

    def _fill_buffers(self, weights: bytes, staged: bool) -> None:
        context = self._context
        plan = self.plan
        if len(weights) != plan.weights_bytes:
            raise TargetError(
                f"{WEIGHTS_FILE} has {len(weights)} bytes and not {plan.weights_bytes}. "
                "Export again."
            )
        self._arena = context.buffer(plan.arena_bytes, "device" if staged else "shared")
        self._weights = context.buffer(plan.weights_bytes, "device" if staged else "upload")
        size = max([plan.weights_bytes, *(_span(x).stop for x in plan.inputs + plan.outputs)])
        size = max(size, plan.arena_bytes) if plan.training else size
        self._staging = context.buffer(size, "shared") if staged else None
        upload, ports = ((self._staging or b).mapped for b in (self._weights, self._arena))
        assert upload is not None and ports is not None
        upload[: len(weights)] = np.frombuffer(weights, np.uint8)
        if self._staging:
            copy = _CopyJob(self._staging, self._weights, range(len(weights)))
            self._pace([copy], [Step(0, None)]).run()
        ports[:] = 0
        self._ports = ports
        self._inputs = [r.packing.view(ports, r.offset_words) for r in self._input_regions]
        self._outputs = [r.packing.view(ports, r.offset_words) for r in self._output_regions]
        self._states = [r.packing.view(ports, r.offset_words) for r, _ in self._state_regions]
        if plan.device_addresses:
            self._addresses = [context.address(self._weights), context.address(self._arena)]

    def _kernel_jobs(
        self, read: Callable[[str], bytes], dispatches: Sequence[Dispatch]
    ) -> list[_Job]:
        plan = self.plan
        kernels = [(read(f"{FOLDER}/{d.file}"), d.subgroup_size) for d in dispatches]
        pipelines = create_pipelines(self._context, self._layout, kernels, self._cached)
        buffers = {"arena": self._arena, "weights": self._weights}
        sets = {
            bindings: self._descriptor_sets(
                [(buffers[b.buffer], b.offset, b.bytes) for b in bindings]
            )
            for bindings in dict.fromkeys(filter(None, map(plan.bindings, dispatches)))
        }
        return [
            _KernelJob(pipeline, sets.get(plan.bindings(dispatch)), dispatch.groups)
            for pipeline, dispatch in zip(pipelines, dispatches)
        ]

    def prepare(
        self,
        read: Callable[[str], bytes],
        dispatches: Sequence[Dispatch],
        inputs: Sequence[PortRegion],
        outputs: Sequence[PortRegion],
        copies: Sequence[ArenaCopy] = (),
    ) -> PreparedRun:
        """Another run on the same buffers, such as a phase of training."""
        with self._context.reporting("loading the export"):
            kernels = self._kernel_jobs(read, dispatches) if dispatches else []
        before = [job for x in inputs for job in self._staged(x, is_input=True)]
        after = [job for y in outputs for job in self._staged(y, is_input=False)]
        for x in copies:
            span = range(4 * x.source, 4 * (x.source + x.words))
            after.append(_CopyJob(self._arena, self._arena, span, 4 * (x.target - x.source)))
        jobs = kernels + before + after
        order = [Step(job, None) for job in range(len(kernels), len(jobs))]
        repeats = [x.repeat for x in dispatches]
        order[len(before) : len(before)] = (Step(*step) for step in running_order(repeats))
        pacer = self._pace(jobs, order) if jobs else None

        def run(codes: Sequence[Array]) -> list[Array]:
            if self._ports is None:
                raise ValueError("the runtime is closed")
            self._context.wait()
            for x, array in zip(inputs, codes):
                write_codes(x.packing.view(self._ports, x.offset_words), array)
            if pacer:
                pacer.run()
            return [
                read_codes(y.packing.view(self._ports, y.offset_words), y.packing.channels)
                for y in outputs
            ]

        return run

    def _prepare_inference(self, read: Callable[[str], bytes]) -> None:
        self._kernels = self._kernel_jobs(read, self.plan.dispatches)
        before = [job for x in self._input_regions for job in self._staged(x, is_input=True)]
        after = [job for y in self._output_regions for job in self._staged(y, is_input=False)]
        self._jobs, order = self._whole_run(before, after)
        self._pacer = self._pace(self._jobs, order)

    def _staged(self, region: PortRegion, is_input: bool) -> list[_Job]:
        """The copy that a port's codes need, if any."""
        if not self._staging:
            return []
        source, target = (self._staging, self._arena)[:: 1 if is_input else -1]
        return [_CopyJob(source, target, _span(region))]

    def _whole_run(self, before: list[_Job], after: list[_Job]) -> tuple[list[_Job], list[Step]]:
        """The jobs, which start with the plan's dispatches, and their order."""
        jobs = self._kernels + before + after
        for state, following in self._state_regions:
            shift = _span(state).start - _span(following).start
            jobs.append(_CopyJob(self._arena, self._arena, _span(following), shift))
        order = [Step(job, None) for job in range(len(self._kernels), len(jobs))]
        order[len(before) : len(before)] = (Step(*step) for step in self.plan.order())
        return jobs, order

    def _converted(
        self, conversion: PortConversion | None, region: PortRegion, is_input: bool
    ) -> tuple[list[_Job], Array | None]:
        """A port's jobs, and its array if a kernel converts it."""
        if conversion is None:
            return self._staged(region, is_input), None
        context = self._context
        size = conversion.array_bytes
        array = mapped = context.buffer(size, "shared")
        table = upload = context.buffer(conversion.table.nbytes, "shared")
        assert mapped.mapped is not None and upload.mapped is not None
        upload.mapped[:] = conversion.table.view(np.uint8)
        jobs: list[_Job] = []
        if self._staging:
            table = context.buffer(conversion.table.nbytes, "device")
            copy = _CopyJob(upload, table, range(conversion.table.nbytes))
            self._pace([copy], [Step(0, None)]).run()
        if self._staging and is_input:  # scattered reads over a bus are slow
            array = context.buffer(size, "device")
            jobs.append(_CopyJob(mapped, array, range(size)))
        (pipeline,) = create_pipelines(context, self._layout, [(conversion.code, None)], False)
        codes = self._arena, conversion.codes.start, len(conversion.codes)
        sets = self._descriptor_sets([(array, 0, size), codes, (table, 0, conversion.table.nbytes)])
        jobs.append(_KernelJob(pipeline, sets, conversion.grid))
        return jobs, conversion.view(mapped.mapped)

    def _array_run(self, model: Model, forms: Sequence[ArrayForm]) -> _ArrayRun:
        found = conversions(model, self.plan, forms, self.device.largest_binding)
        regions = self._input_regions + self._output_regions
        count = len(forms)
        with self._context.reporting("preparing the ports"):
            ports = [self._converted(*x, i < count) for i, x in enumerate(zip(found, regions))]
        before = [job for jobs, _ in ports[:count] for job in jobs]
        after = [job for jobs, _ in ports[count:] for job in jobs]
        pacer = self._pace(*self._whole_run(before, after)) if any(found) else self._open_pacer()
        arrays = [array for _, array in ports]
        return _ArrayRun(pacer, ModelCodec(model), arrays[:count], arrays[count:])

    def _pace(self, jobs: Sequence[_Job], order: Sequence[Step]) -> Pacer:
        def record(slices: Sequence[Slice]) -> Submission:
            return self._context.record(partial(self._inference, jobs, slices, None))

        return Pacer([job.size for job in jobs], order, record, self.device.has_watchdog)

    def _inference(
        self, jobs: Sequence[_Job], slices: Sequence[Slice], queries: Any, commands: Any
    ) -> None:
        """Record one submission. `queries` gets a timestamp at the start, and after each slice."""
        vk = self.vk
        context = self._context
        bound = None
        compute = vk.VK_PIPELINE_BIND_POINT_COMPUTE
        end = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        self._push(commands, 0)
        if queries:
            vk.vkCmdResetQueryPool(commands, queries, 0, len(slices) + 1)
            vk.vkCmdWriteTimestamp(commands, end, queries, 0)
        for index, (step, part) in enumerate(slices, 1):
            job = jobs[step.job]
            if isinstance(job, _CopyJob):
                span = job.span[part.start * _COPY_BLOCK : part.stop * _COPY_BLOCK]
                region = vk.VkBufferCopy(span.start, span.start + job.shift, len(span))
                vk.vkCmdCopyBuffer(commands, job.source.handle, job.target.handle, 1, [region])
            else:
                if step.iteration is not None:
                    self._push(commands, step.iteration)
                if job.sets is not None and job.sets is not bound:
                    bound = job.sets
                    vk.vkCmdBindDescriptorSets(
                        commands, compute, self._layout, 0, 1, bound, 0, None
                    )
                vk.vkCmdBindPipeline(commands, compute, job.pipeline)
                if len(part) == job.size:
                    vk.vkCmdDispatch(commands, *job.grid)
                else:
                    for base, counts in boxes(job.grid, part):
                        vk.vkCmdDispatchBase(commands, *base, *counts)
            context.barrier(commands)
            if queries:
                vk.vkCmdWriteTimestamp(commands, end, queries, index)

    def _push(self, commands: Any, iteration: int) -> None:
        vk = self.vk
        data = vk.ffi.new("uint64_t[]", [*self._addresses, iteration])
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        vk.vkCmdPushConstants(commands, self._layout, stage, 0, ARGUMENT_BYTES, data)

    def _open_pacer(self) -> Pacer:
        if self._pacer is None:
            raise ValueError("the runtime is closed")
        return self._pacer

    def reset(self) -> None:
        """Give each state its initial code."""
        self._open_pacer()
        self._context.wait()
        for cells, initial in zip(self._states, self.plan.states or ()):
            cells[:] = initial
        if self._staging and self._states:
            jobs = [_CopyJob(self._staging, self._arena, _span(x)) for x, _ in self._state_regions]
            self._reset = self._reset or self._pace(jobs, [Step(n, None) for n in range(len(jobs))])
            self._reset.run()

    def submit(self) -> None:
        """Run the kernels on the inputs that are in place."""
        self._open_pacer().run()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The codes of one batch, in and out. Outputs come as [row, channel]."""
        for cells, codes in zip(self._inputs, inputs):
            write_codes(cells, codes)
        self.submit()
        return [
            read_codes(cells, region.packing.channels)
            for cells, region in zip(self._outputs, self.plan.outputs)
        ]

    def infer(self, model: Model, samples: Mapping[str, Array]) -> dict[str, Array]:
        """One batch of the export's `model`, from real values to real values in the ONNX shapes.

        Kernels convert the ports that they can, with the bits of `Port.encode` and `Port.decode`.
        """
        self._open_pacer()
        given = [samples[port.name].reshape(-1, *port.shape) for port in model.inputs]
        forms = tuple(map(ArrayForm.of, given))
        run = self._array_runs.get(forms)
        if run is None:
            run = self._array_runs[forms] = self._array_run(model, forms)
        for encoder, data, array, cells in zip(run.codec.encoders, given, run.inputs, self._inputs):
            if array is None:
                write_codes(cells, encoder.encode(data).codes)
            else:
                array[...] = data
        run.pacer.run()
        results = {}
        outputs = zip(run.codec.decoders, run.outputs, self._outputs, self._output_regions)
        for decoder, array, cells, region in outputs:
            if array is None:
                result = decoder.decode(read_codes(cells, region.packing.channels))
            else:
                result = array.copy()
            results[decoder.port.name] = result
        return results

    def timer(self) -> Callable[[], Array] | None:
        """A function that runs again and gives each kernel's milliseconds, if the device can."""
        if not (self.device.timestamp_bits and self.device.tick_ns):
            return None
        batches = self._open_pacer().batches()
        timers = list(map(self._submission_timer, batches))
        jobs = np.array([step.job for slices in batches for step, _ in slices], np.int64)

        def measure() -> Array:
            ms = np.concatenate([timer() for timer in timers])
            return np.bincount(jobs, ms)[: len(self.plan.dispatches)]

        return measure

    def _submission_timer(self, slices: Sequence[Slice]) -> Callable[[], Array]:
        vk = self.vk
        context = self._context
        ticks = np.zeros(len(slices) + 1, np.uint64)
        mask = np.uint64((1 << self.device.timestamp_bits) - 1)
        with context.reporting("timing"):
            kind = vk.VK_QUERY_TYPE_TIMESTAMP
            queries = context.create("QueryPool", queryType=kind, queryCount=len(ticks))
        submission = context.record(partial(self._inference, self._jobs, slices, queries))
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT

        def measure() -> Array:
            submission.run()
            data = vk.ffi.from_buffer(ticks)
            with context.reporting("timing"):
                vk.vkGetQueryPoolResults(
                    context.handle, queries, 0, len(ticks), ticks.nbytes, data, 8, flags
                )
            return (np.diff(ticks) & mask) * (self.device.tick_ns / 1e6)

        return measure
