"""Runs a C export in this process, as a shared library."""

import platform
from collections.abc import Sequence
from typing import Any

import cffi
import numpy as np

from hwexport.bundle.folder import Export
from hwexport.bundle.results import BenchResult
from hwexport.errors import InputError, ToolError
from hwexport.ir.graph import Array
from hwexport.targets.batches import BatchRunner, time_runs
from hwexport.targets.c.builds import shared_library
from hwexport.targets.c.cpus import CPUS, OPTIMISATION, Cpu, runs_here
from hwexport.targets.c.figures import WEIGHTS_FILE, CFigures, source_files, step_table
from hwexport.targets.c.ports import value_type
from hwexport.targets.c.templating import filled

CExport = Export[CFigures]

_ALIGNMENT = 64
_DECLARATIONS = """
size_t hwexport_arena_bytes(void);
int hwexport_init(void *arena, const void *weights, size_t bytes);
void hwexport_reset(void *arena);
void hwexport_run(void *arena);
void hwexport_profile(void *arena, double *times);
int hwexport_infer(void *arena, const double *limits{pointers});
"""


def cpu_of(export: CExport) -> Cpu:
    name = export.manifest.design.cpu
    if name not in CPUS:
        raise InputError(f"{export.path} is for {name!r}, which this hwexport lacks. Upgrade it.")
    return CPUS[name]


def _aligned_bytes(size: int) -> Array:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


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
    )
    files["engine.c"] = engine.encode()
    flags = "-std=c11", OPTIMISATION, "-fno-trapping-math", *cpu.flags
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
        self.ffi.cdef(_DECLARATIONS.format(pointers=", void *" * len(model.port_values)))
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
            raise InputError(f"{export.path / WEIGHTS_FILE} is not for this export. Export again.")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for view, codes in zip(self._inputs, inputs):
            view[...] = codes.reshape(view.shape)
        self.library.hwexport_run(self.arena)
        return [view.copy() for view in self._outputs]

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


def bench(export: CExport) -> BenchResult:
    figures = export.manifest.design
    with NativeRunner(export) as runner:
        device = f"one {platform.machine()} core"
        return time_runs(
            runner, runner.runtime.step_times, step_table(figures), device, figures.cpu
        )
