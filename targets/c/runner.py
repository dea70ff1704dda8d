"""Runs a C export in this process, as a shared library."""

import platform
from collections.abc import Callable, Mapping, Sequence
from math import inf, prod
from typing import Any

import cffi
import numpy as np

from hwexport.bundle.folder import Export
from hwexport.bundle.results import BenchResult
from hwexport.errors import InputError, ToolError
from hwexport.ir.graph import Array, Shape
from hwexport.targets.base import Shortcut, ValueLimits
from hwexport.targets.batches import BatchRunner, time_runs
from hwexport.targets.c import trainer
from hwexport.targets.c.builds import shared_library
from hwexport.targets.c.cpus import CPUS, OPTIMISATION, Cpu, flags_here, runs_here
from hwexport.targets.c.figures import WEIGHTS_FILE, CFigures, source_files, step_table
from hwexport.targets.c.ports import value_dtype, value_type
from hwexport.targets.c.templating import filled

CExport = Export[CFigures]
_Form = tuple[str, Shape, np.dtype[Any]]
"""A port's name, and the shape and the type of its array."""

_ALIGNMENT = 64
_DECLARATIONS = """
size_t hwexport_arena_bytes(void);
int hwexport_init(void *arena, const void *weights, size_t bytes);
void hwexport_reset(void *arena);
void hwexport_run(void *arena);
void hwexport_profile(void *arena, double *times);
int hwexport_infer(void **pointers);
"""


def cpu_of(export: CExport) -> Cpu:
    name = export.manifest.design.cpu
    if name not in CPUS:
        raise InputError(f"{export.path} is for {name!r}, which this hwexport lacks. Upgrade it.")
    return CPUS[name]


def _aligned_bytes(size: int) -> Array:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _aligned_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return _aligned_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def port_views(export: CExport, arena: Array) -> list[Array]:
    """The codes of each input, and then of each output."""
    manifest = export.manifest
    views = []
    for entry, x in zip(manifest.inputs + manifest.outputs, export.model.port_values):
        offset = entry.packing.get("offset_bytes")
        size = x.size * x.bounds.dtype.itemsize
        if not (isinstance(offset, int) and 0 <= offset <= len(arena) - size):
            raise InputError(f"The manifest of {export.path} does not suit its code. Export again.")
        views.append(arena[offset : offset + size].view(x.bounds.dtype).reshape(x.shape))
    return views


def _library_path(export: CExport, cpu: Cpu) -> str:
    figures = export.manifest.design
    model = export.model
    code, *others = source_files(figures.name, figures.reloadable)
    files = {name: export.read(name) for name in export.manifest.files if name.startswith("src/")}
    engine = filled(
        "engine.c",
        source=code,
        name=figures.name,
        reloadable=figures.reloadable,
        inputs=[(value_type(port), x.size) for port, x in zip(model.inputs, model.graph.inputs)],
        outputs=list(model.outputs),
        samples=trainer.sample_spans(export),
    )
    files["engine.c"] = engine.encode()
    flags = "-std=c11", OPTIMISATION, "-fno-trapping-math", "-fvisibility=hidden", *flags_here(cpu)
    return str(shared_library(files, ["engine.c", *others], flags, export.path))


class NativeRuntime:
    """The export's files as they are on disk, with one arena."""

    def __init__(self, export: CExport) -> None:
        cpu = cpu_of(export)
        if not runs_here(cpu):
            raise ToolError(
                f"{export.path} is for {cpu.title}, which this machine lacks. Export again with "
                "--cpu native, or use `hwexport run --on reference`."
            )
        model = export.model
        self.ffi = cffi.FFI()
        self.ffi.cdef(_DECLARATIONS + trainer.DECLARATIONS)
        try:
            self.library: Any = self.ffi.dlopen(_library_path(export, cpu))
        except OSError as error:
            raise ToolError(f"The compiled export cannot be loaded: {error}. Check CC.") from None
        self._memory = _aligned_bytes(self.library.hwexport_arena_bytes())
        self.arena = self.ffi.from_buffer(self._memory)
        views = port_views(export, self._memory)
        self._inputs = views[: len(model.inputs)]
        self._outputs = views[len(model.inputs) :]
        self._steps = len(export.manifest.design.steps)
        data = export.read(WEIGHTS_FILE) if export.manifest.design.reloadable else b""
        self._weights = _aligned_bytes(len(data))
        self._weights[:] = np.frombuffer(data, np.uint8)
        if self.library.hwexport_init(self.arena, self.ffi.from_buffer(self._weights), len(data)):
            raise InputError(
                f"{export.path / WEIGHTS_FILE} is damaged, or not for this export. Export again."
            )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for view, codes in zip(self._inputs, inputs):
            view[...] = codes.reshape(view.shape)
        self.library.hwexport_run(self.arena)
        return [view.copy() for view in self._outputs]

    def caller(
        self, inputs: Sequence[_Form], outputs: Sequence[_Form], ends: list[float], is_bare: bool
    ) -> Shortcut:
        """A call takes microseconds. Copying a small array is faster than getting its address."""
        sources, results = (
            [(name, shape, dtype, _aligned_array(shape, dtype)) for name, shape, dtype in side]
            for side in (inputs, outputs)
        )
        pointers = [self.arena, self.ffi.new("double[]", ends)]
        pointers += (self.ffi.from_buffer(x[-1]) for x in sources + results)
        table = self.ffi.new("void *[]", pointers)
        infer = self.library.hwexport_infer
        pointers += self.library, self._weights
        array_type = np.ndarray

        def call(given: Any, _kept_alive: object = pointers) -> dict[str, Array] | None:
            if not is_bare and type(given) is not dict:
                return None
            for name, shape, dtype, array in sources:
                x = given if is_bare else given.get(name)
                if type(x) is not array_type or x.shape != shape or x.dtype is not dtype:
                    return None
                array[...] = x
            if infer(table):
                return None
            found = {}
            for name, _, _, array in results:
                found[name] = array.copy()
            return found

        return call

    def step_times(self) -> Array:
        """In milliseconds. Codes of any range are safe, though the results then mean nothing."""
        times = np.zeros(self._steps + 1)
        self.library.hwexport_profile(self.arena, self.ffi.from_buffer("double[]", times))
        return np.diff(times)

    def reset(self) -> None:
        self.library.hwexport_reset(self.arena)

    def close(self) -> None:
        """The library is unloaded with its last reference."""


class NativeRunner(BatchRunner):
    runtime: NativeRuntime

    def __init__(self, export: CExport) -> None:
        super().__init__(export.model, NativeRuntime(export), 1)
        if export.model.training:
            self.trainer = trainer.NativeTrainer(export, self.runtime)
        ports = (*self.model.inputs, *self.model.outputs)
        self._has_own_types = all(value_dtype(port) == port.dtype for port in ports)
        self._timed: Shortcut | None = None

    def shortcut(
        self, given: object, results: Mapping[str, Array], limits: Callable[[], ValueLimits | None]
    ) -> Shortcut | None:
        """For one sample of the ports' own types, which the C checks and converts itself."""
        ports = self.model.inputs
        is_bare = type(given) is np.ndarray
        arrays = {ports[0].name: given} if is_bare else given
        if not (self._has_own_types and isinstance(arrays, dict)):
            return None
        inputs = []
        for port in ports:
            x = arrays.get(port.name)
            if type(x) is not np.ndarray or x.dtype != port.dtype or x.size != prod(port.shape):
                return None
            inputs.append((port.name, x.shape, x.dtype))
        if (quiet := limits()) is None:
            return None
        largest = [np.finfo(np.float32 if p.dtype == "float32" else float).max for p in ports]
        ends = np.hstack([np.clip(pair, -x, x, dtype=float) for pair, x in zip(quiet, largest)])
        outputs = [(p.name, results[p.name].shape, np.dtype(p.dtype)) for p in self.model.outputs]
        return self.runtime.caller(inputs, outputs, ends.tolist(), is_bare)

    def infer(self, samples: Mapping[str, Array]) -> dict[str, Array]:
        if self._timed and (results := self._timed(samples)) is not None:
            return results
        results = super().infer(samples)
        self._timed = self.shortcut(samples, results, lambda: [(-inf, inf)] * len(samples))
        return results


def bench(export: CExport) -> BenchResult:
    figures = export.manifest.design
    with NativeRunner(export) as runner:
        device = f"one {platform.machine()} core"
        return time_runs(
            runner, runner.runtime.step_times, step_table(figures), device, figures.cpu
        )
