"""A library call leaves the calling process as it found it."""

import os
import subprocess
import sys

from tests.support.builder import Net

SCRIPT = """
import gc, logging, os, sys
import hwexport
from hwexport.tools.libraries import load_cxx_runtime

load_cxx_runtime()


def forbidden():
    raise AssertionError("the garbage collector was stopped")


def settings():
    root = logging.getLogger()
    return dict(os.environ), os.getcwd(), gc.get_threshold(), [*sys.path], [*root.handlers]


gc.disable = forbidden
before = settings()
assert "validation layer" in hwexport.spirv("model.onnx", verify=True)["verify"]["checks"]
hwexport.verilog("model_spirv/model.hwx", "core")
assert settings() == before
"""


def test_the_process_keeps_its_settings(here):
    g = Net()
    g.save(g.relu(g.dense(g.input(2), 2, 2)), here)
    clean = {name: x for name, x in os.environ.items() if not name.startswith(("VK_", "ORT_"))}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_late_load_of_the_cxx_runtime_does_no_harm():
    script = (
        "import numpy; from hwexport.tools.libraries import load_cxx_runtime; "
        "load_cxx_runtime(); import onnxruntime"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
