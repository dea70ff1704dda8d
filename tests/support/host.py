"""Builds an export's C host, and calls it."""

import ctypes
import os
import subprocess

import numpy as np

from hwexport.tools.libraries import load_vulkan_loader, vulkan_variables
from hwexport.tools.locate import tool_folder

STRICT = "-std=c99", "-O1", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"


def build(output, *arguments):
    """With the system's compiler, against the tool folder's Vulkan loader and headers."""
    load_vulkan_loader()
    os.environ.update(vulkan_variables())  # for the host, here or in a child process
    include = tool_folder() / "include"
    lib = tool_folder() / "lib"
    link = f"-L{lib}", f"-Wl,-rpath,{lib}", "-lvulkan", "-lm"
    command = os.environ.get("CC", "cc"), *STRICT, "-isystem", include, *arguments, *link
    done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return output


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
