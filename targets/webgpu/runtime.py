"""Runs an export's kernels through wgpu. `web/model.js` does the same in a browser."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.kernels.host_copies import read_codes, write_codes
from hwexport.kernels.plans import (
    FOLDER,
    WEIGHTS_FILE,
    Binding,
    PortRegion,
    running_order,
)
from hwexport.targets.webgpu.adapters import TIMESTAMPS, Adapter, device_of, tick_ns, wgpu
from hwexport.targets.webgpu.plan import ITERATION_STRIDE, WgslPlan

_MAX_QUERIES = 4096
_READBACK = "MAP_READ|COPY_DST"
_READ = "READ_NOSYNC"
"""With plain `READ`, wgpu first makes an empty submission, to flush writes that we never leave."""
_ACCESS = {"arena": "storage", "weights": "read-only-storage"}

_Step = tuple[int, int | None]
"""The index of a dispatch, and its iteration if it is repeated."""


class _BoundKernel(NamedTuple):
    handle: Any
    bindings: Any


def _bytes(region: PortRegion) -> int:
    return 4 * region.packing.words


def submissions(plan: WgslPlan) -> list[list[_Step]]:
    found: list[list[_Step]] = [[]]
    total = 0
    for index, iteration in running_order([dispatch.repeat for dispatch in plan.dispatches]):
        work = plan.dispatches[index].work
        if total and total + work > plan.submission_work:
            found.append([])
            total = 0
        found[-1].append((index, iteration))
        total += work
    return found


class WgpuRuntime:
    """`read` gives a file of the export by its path."""

    def __init__(self, read: Callable[[str], bytes], plan: WgslPlan, adapter: Adapter) -> None:
        if plan.long_loops and adapter.is_old_software:
            raise ToolError(
                f"This export has longer loops than {adapter.name} is known to finish. Use a newer "
                "driver: `hwexport tools install` brings one."
            )
        weights = read(WEIGHTS_FILE)
        if len(weights) != plan.weights_bytes:
            raise TargetError(
                f"{WEIGHTS_FILE} has {len(weights)} bytes and not {plan.weights_bytes}. "
                "Export again."
            )
        self.plan = plan
        self.adapter = adapter
        self._submissions = submissions(plan)
        self._buffers: list[Any] = []
        self._ready: list[Any] = []
        self._is_running = False
        self._device: Any = None
        try:
            with self._reporting("loading the export"):
                self._device = device_of(adapter)
                self._create_buffers(weights)
                self._create_pipelines(read)
            self.reset()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _reporting(self, activity: str) -> Iterator[None]:
        try:
            yield
        except (wgpu().GPUError, RuntimeError) as error:
            device_of.cache_clear()  # it may be lost
            raise ToolError(f"{self.adapter.name} failed while {activity}:\n{error}") from None

    def _open_device(self) -> Any:
        if self._device is None:
            raise ValueError("the runtime is closed")
        return self._device

    def close(self) -> None:
        self._ready = []
        while self._buffers:
            self._buffers.pop().destroy()
        self._pipelines: list[_BoundKernel] = []
        self._iterations = None
        self._device = None

    def _buffer(self, size: int, usage: str) -> Any:
        self._buffers.append(self._device.create_buffer(size=size, usage=usage))
        return self._buffers[-1]

    def _create_buffers(self, weights: bytes) -> None:
        plan = self.plan
        self._arena = self._buffer(plan.arena_bytes, "STORAGE|COPY_SRC|COPY_DST")
        self._weights = self._buffer(plan.weights_bytes, "STORAGE|COPY_DST")
        self._device.queue.write_buffer(self._weights, 0, weights)
        self._inputs = [np.zeros(_bytes(region), np.uint8) for region in plan.inputs]
        # Outputs may share a tensor, so each place is read once.
        regions = {region.offset_words: _bytes(region) for region in plan.outputs}
        starts = itertools.accumulate(regions.values(), initial=0)
        self._results = dict(zip(regions, zip(starts, regions.values())))
        self._readback = self._buffer(sum(regions.values()), _READBACK)
        # WebGPU cannot copy within a buffer, so each state waits in one of its own.
        self._states = [self._buffer(_bytes(x.input), "COPY_SRC|COPY_DST") for x in plan.states]

    def _create_pipelines(self, read: Callable[[str], bytes]) -> None:
        device = self._device
        dispatches = self.plan.dispatches
        iteration_layout = self._create_iterations()
        repeated = {i for part in self._submissions for i, at in part if at is not None}
        groups = {x: self._bind_group(x) for x in {dispatch.bindings for dispatch in dispatches}}
        handles = {}
        self._pipelines = []
        for index, dispatch in enumerate(dispatches):
            layout, group = groups[dispatch.bindings]
            key = dispatch.file, dispatch.bindings, index in repeated
            if key not in handles:
                layouts = [layout, iteration_layout] if index in repeated else [layout]
                name = f"{FOLDER}/{dispatch.file}"
                try:
                    module = device.create_shader_module(code=read(name).decode(errors="replace"))
                    handles[key] = device.create_compute_pipeline(
                        layout=device.create_pipeline_layout(bind_group_layouts=layouts),
                        compute={"module": module, "entry_point": "main"},
                    )
                except (wgpu().GPUValidationError, ValueError) as error:
                    raise TargetError(f"{name} is not a valid kernel:\n{error}") from None
            self._pipelines.append(_BoundKernel(handles[key], group))

    def _bind_group(self, bindings: Sequence[Binding]) -> tuple[Any, Any]:
        """Its layout, and the group."""
        buffers = {"arena": self._arena, "weights": self._weights}
        slots = [
            {"binding": number, "visibility": "COMPUTE", "buffer": {"type": _ACCESS[x.buffer]}}
            for number, x in enumerate(bindings)
        ]
        ranges = [
            {"buffer": buffers[x.buffer], "offset": x.offset, "size": x.bytes} for x in bindings
        ]
        entries = [{"binding": number, "resource": x} for number, x in enumerate(ranges)]
        layout = self._device.create_bind_group_layout(entries=slots)
        return layout, self._device.create_bind_group(layout=layout, entries=entries)

    def _create_iterations(self) -> Any:
        """Returns the layout of the group that tells a repeated dispatch its iteration."""
        device = self._device
        count = max((x.repeat.times for x in self.plan.dispatches if x.repeat), default=1)
        numbers = np.arange(count, dtype="<u4").repeat(ITERATION_STRIDE // 4)
        buffer = self._buffer(numbers.nbytes, "UNIFORM|COPY_DST")
        device.queue.write_buffer(buffer, 0, numbers)
        kind = {"type": "uniform", "has_dynamic_offset": True}
        slot = {"binding": 0, "visibility": "COMPUTE", "buffer": kind}
        layout = device.create_bind_group_layout(entries=[slot])
        entry = {"binding": 0, "resource": {"buffer": buffer, "offset": 0, "size": 16}}
        self._iterations = device.create_bind_group(layout=layout, entries=[entry])
        return layout

    def reset(self) -> None:
        """Give each state its initial code."""
        queue = self._open_device().queue
        for state, buffer in zip(self.plan.states, self._states):
            data = np.zeros(buffer.size, np.uint8)
            state.input.packing.view(data, 0)[:] = state.initial
            queue.write_buffer(buffer, 0, data)

    def _record(self, encoder: Any, steps: Iterable[_Step], timestamps: Any = None) -> None:
        commands = encoder.begin_compute_pass(timestamp_writes=timestamps)
        bound = None
        for index, iteration in steps:
            pipeline = self._pipelines[index]
            commands.set_pipeline(pipeline.handle)
            if pipeline.bindings is not bound:
                bound = pipeline.bindings
                commands.set_bind_group(0, bound)
            if iteration is not None:
                commands.set_bind_group(1, self._iterations, [iteration * ITERATION_STRIDE])
            commands.dispatch_workgroups(*self.plan.dispatches[index].groups)
        commands.end()

    def _encode(self) -> list[Any]:
        """An encoder for each submission of a run. WebGPU lets it be used only once.

        It is not finished yet, since wgpu leaks a command buffer that is never submitted.
        """
        device = self._device
        earlier = []
        states = list(zip(self.plan.states, self._states))
        encoder = device.create_command_encoder()
        for state, buffer in states:
            start = 4 * state.input.offset_words
            encoder.copy_buffer_to_buffer(buffer, 0, self._arena, start, buffer.size)
        for steps in self._submissions[:-1]:
            self._record(encoder, steps)
            earlier.append(encoder)
            encoder = device.create_command_encoder()
        self._record(encoder, self._submissions[-1])
        for state, buffer in states:
            start = 4 * state.output.offset_words
            encoder.copy_buffer_to_buffer(self._arena, start, buffer, 0, buffer.size)
        for offset_words, (start, size) in self._results.items():
            encoder.copy_buffer_to_buffer(
                self._arena, 4 * offset_words, self._readback, start, size
            )
        return [*earlier, encoder]

    def _recover(self) -> None:
        """After an interrupt the results may be mapped, and wgpu aborts if they are copied to."""
        self._ready = []
        old = self._readback
        self._readback = self._buffer(old.size, _READBACK)
        old.destroy()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The codes of one batch, in and out. Outputs come as [row, channel]."""
        queue = self._open_device().queue
        with self._reporting("running"):
            if self._is_running:
                self._recover()
            self._is_running = True
            for region, data, codes in zip(self.plan.inputs, self._inputs, inputs):
                write_codes(region.packing.view(data, 0), codes)
                queue.write_buffer(self._arena, 4 * region.offset_words, data)
            ready = self._ready or self._encode()
            self._ready = []
            for encoder in ready:
                queue.submit([encoder.finish()])
            mapping = self._readback.map_async(_READ)
            self._ready = self._encode()  # the next run's, while the device works
            mapping.sync_wait()
            results = np.frombuffer(self._readback.read_mapped(), np.uint8)
            self._readback.unmap()
            self._is_running = False
        outputs = []
        for region in self.plan.outputs:
            start, _ = self._results[region.offset_words]
            cells = region.packing.view(results, start // 4)
            outputs.append(read_codes(cells, region.packing.channels))
        return outputs

    def timer(self) -> Callable[[], Array] | None:
        """A function that runs again and gives each kernel's milliseconds, if the device can."""
        device = self._open_device()
        if TIMESTAMPS not in device.features:
            return None
        most = _MAX_QUERIES // 2
        parts = [x[i : i + most] for x in self._submissions for i in range(0, len(x), most)]
        count = 2 * max(map(len, parts))
        queries = device.create_query_set(type="timestamp", count=count)
        resolved = self._buffer(8 * count, "QUERY_RESOLVE|COPY_SRC")

        def time(steps: Sequence[_Step]) -> Array:
            encoder = device.create_command_encoder()
            for number, step in enumerate(steps):
                timestamps = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * number,
                    "end_of_pass_write_index": 2 * number + 1,
                }
                self._record(encoder, [step], timestamps)
            encoder.resolve_query_set(queries, 0, 2 * len(steps), resolved, 0)
            device.queue.submit([encoder.finish()])
            ticks = np.frombuffer(device.queue.read_buffer(resolved, 0, 16 * len(steps)), "<i8")
            indices = [index for index, _ in steps]
            return np.bincount(indices, ticks[1::2] - ticks[::2], len(self.plan.dispatches))

        def measure() -> Array:
            with self._reporting("timing"):
                ticks = np.sum([time(steps) for steps in parts], 0).clip(0)
            return np.asarray(ticks * tick_ns(device) / 1e6)

        return measure
