"""Builds an export's C host, and calls it."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hwexport.targets.spirv.integration import host_files
from hwexport.tools.libraries import load_vulkan_loader, vulkan_variables
from hwexport.tools.locate import tool_folder
from tests.support.native import STRICT

APPLICATION = Path(__file__).with_name("application.c")


def _find_drivers():
    """For the host, here or in a child process."""
    load_vulkan_loader()
    os.environ.update(vulkan_variables())


def build(output, *arguments):
    """With the system's compiler, against the tool folder's Vulkan loader and headers."""
    _find_drivers()
    include = tool_folder() / "include"
    lib = tool_folder() / "lib"
    link = f"-L{lib}", f"-Wl,-rpath,{lib}", "-lvulkan", "-lm"
    command = os.environ.get("CC", "cc"), *STRICT, "-O1", "-isystem", include, *arguments, *link
    done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return output


def build_application(export, folder, source=APPLICATION):
    """A CMake project that embeds the export, and has only the language of `source`."""
    _find_drivers()
    language = "C" if source.suffix == ".c" else "CXX"
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(application {language})\n"
        f'add_subdirectory("{export}/host" hwexport)\n'
        f'add_executable(application "{source}")\n'
        "target_link_libraries(application PRIVATE hwexport::host)\n"
        f'hwexport_embed(application "{export}" read_model)\n'
    )
    configure = "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={tool_folder()}"
    for step in configure, ("--build", folder / "build"):
        done = subprocess.run(["cmake", *step], capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
    return folder / "build" / "application"


def write_host(folder):
    """The host's files, as an export has them."""
    for name, content in host_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def run_validated(*command, **more):
    """Under the validation layer, which prints what it objects to, leaks included."""
    settings = {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_VALIDATE_SYNC": "1",
        "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
        "LD_LIBRARY_PATH": str(tool_folder() / "lib"),
    }
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | settings, **more
    )


TYPES = (
    None,
    *["float16", "float32", "float64", "int8", "int16", "int32", "int64"],
    *["uint8", "uint16", "uint32", "uint64", "bool"],
)
FOREVER = ctypes.c_uint64(-1)


class Format(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("strides", ctypes.POINTER(ctypes.c_ssize_t)),
        ("offset", ctypes.c_size_t),
        *((name, ctypes.POINTER(ctypes.c_float)) for name in ("mean", "deviation")),
        ("channel_axis", ctypes.c_size_t),
        ("buffers", ctypes.c_void_p),
    )

    @staticmethod
    def of(dtype=None, **fields):
        kinds = dict(Format._fields_)
        for name, value in fields.items():
            if isinstance(value, tuple | list):
                fields[name] = (kinds[name]._type_ * len(value))(*value)
        return Format(TYPES.index(dtype), **fields)


class MappedArray(ctypes.Structure):
    _fields_ = ("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("on_device", ctypes.c_int)

    def view(self, dtype):
        return np.frombuffer((ctypes.c_char * self.bytes).from_address(self.data), dtype)


class Options(ctypes.Structure):
    _fields_ = ("device", ctypes.c_char_p), ("cache", ctypes.c_char_p), ("staged", ctypes.c_int)


class Host:
    def __init__(self, export, folder, *arguments):
        source = export / "host" / "hwexport.c"
        self.c = ctypes.CDLL(str(build(folder / "host.so", "-shared", "-fPIC", source, *arguments)))

    def create(self, folder, **options):
        """The status and the model."""
        model = ctypes.c_void_p()
        status = self.c.hwexport_create(
            bytes(folder), ctypes.byref(Options(**options)), ctypes.byref(model)
        )
        return status, model

    def run(self, model, inputs, outputs):
        assert self.status_of_run(model, inputs, outputs) == 0

    def status_of_run(self, model, inputs, outputs):
        """Integer arrays are codes. The results are written to `outputs`."""
        function = self.c.hwexport_run_codes if inputs[0].dtype == np.int64 else self.c.hwexport_run
        sides = ((ctypes.c_void_p * len(s))(*(x.ctypes.data for x in s)) for s in (inputs, outputs))
        return function(model, *sides)

    @contextmanager
    def opened(self, folder, **options):
        status, model = self.create(folder, **options)
        assert status == 0
        try:
            yield model
        finally:
            self.c.hwexport_destroy(model)

    def prepare(self, model, frames, inputs=(), outputs=()):
        """The status."""
        sides = ((Format * len(side))(*side) if side else None for side in (inputs, outputs))
        return self.c.hwexport_prepare(model, ctypes.c_size_t(frames), *sides)

    def array(self, model, side, frame, index=0):
        function = getattr(self.c, f"hwexport_{side}_array")
        function.restype = MappedArray
        return function(model, ctypes.c_size_t(frame), ctypes.c_size_t(index))

    def submit(self, model, frame):
        return self.c.hwexport_submit(model, ctypes.c_size_t(frame))

    def wait(self, model, frame, nanoseconds=FOREVER):
        return self.c.hwexport_wait(model, ctypes.c_size_t(frame), nanoseconds)
