"""A simulated GPU, `gpu.c`, and the two hosts behind one interface."""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import hwexport
from hwexport.targets.spirv.runner import VulkanRunner
from hwexport.targets.spirv.vulkan import pacing
from hwexport.targets.spirv.vulkan.instance import binding
from hwexport.targets.table import open_export
from tests.support.host import Host, build, write_host

INTEGRATED = 1
DISCRETE = 2
CPU = 4
SOURCES = Path(__file__).parents[2] / "targets" / "spirv" / "host"


class Settings(ctypes.Structure):
    _fields_ = (
        *((f"{x}_seconds", ctypes.c_double) for x in ("workgroup", "byte", "submit", "watchdog")),
        *((x, ctypes.c_double) for x in ("now", "longest")),
        *(
            (x, ctypes.c_int64)
            for x in ("kind", "parallel", "submissions", "lose_at", "full_types")
        ),
        ("type_count", ctypes.c_int64),
        ("types", ctypes.c_int64 * 32),
        ("allocation_count", ctypes.c_int64),
        ("allocations", ctypes.c_int64 * 8),
        *((x, ctypes.c_int64) for x in ("timestamp_bits", "first_tick", "code_bytes")),
        ("code", ctypes.c_char_p),
    )

    def use_types(self, types):
        self.type_count = len(types)
        self.types[: len(types)] = types


class SimulatedGpu:
    def __init__(self, folder):
        source = Path(__file__).with_suffix(".c")
        keep_loader = "-Wl,--no-as-needed"  # so that its other functions are found through this
        self.path = build(folder / "gpu.so", "-shared", "-fPIC", keep_loader, source)
        self.settings = Settings.in_dll(ctypes.CDLL(str(self.path)), "settings")
        self.host = Host(write_host(folder), folder, "-Dclock_gettime=simulated_clock", self.path)

    def attach(self, monkeypatch):
        """Reset it to a sound integrated GPU, and put Python's binding on it."""
        settings = self.settings
        ctypes.memset(ctypes.byref(settings), 0, ctypes.sizeof(settings))
        settings.kind = INTEGRATED
        settings.parallel = 1
        settings.submit_seconds = 1e-4
        settings.watchdog_seconds = 0.5
        settings.timestamp_bits = 64
        settings.use_types([15])
        vk = binding()
        library = vk.ffi.dlopen(str(self.path))
        for module in vk, sys.modules["vulkan._vulkan"]:
            monkeypatch.setattr(module, "lib", library)
        monkeypatch.setattr(pacing, "perf_counter", lambda: settings.now)
        return settings

    @contextmanager
    def in_c(self, folder):
        """Like `in_python`. A status becomes a `ToolError` with the host's text for it."""
        c = self.host.c
        c.hwexport_status_text.restype = ctypes.c_char_p

        def require(status):
            if status:
                raise hwexport.ToolError(c.hwexport_status_text(status).decode())

        def run(inputs):
            outputs = [np.zeros((len(inputs[0]), *port.shape), np.int64) for port in model.outputs]
            require(self.host.status_of_run(handle, inputs, outputs))
            return outputs

        model = open_export(folder)[1].model
        status, handle = self.host.create(folder)
        require(status)
        try:
            yield run
        finally:
            c.hwexport_destroy(handle)

    @contextmanager
    def in_python(self, folder):
        """Yields a function from the codes of one batch to its results.

        The ports' layouts must be those of the ONNX shapes.
        """
        export = open_export(folder)[1]
        with VulkanRunner(export, None) as runner:
            yield lambda inputs: list(export.model.restore(runner.run(inputs)).values())
