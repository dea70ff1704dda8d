"""The time and memory that it takes to quantize a ResNet-18 at 224x224 from 128 samples."""

import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.common import table
from benchmarks.networks import resnet18
from tests.support.builder import Net


def main(work):
    g = Net("resnet18")
    path = g.save(resnet18(g), work)
    np.savez(work / "calib.npz", **g.draw(128))
    command = (
        "-m",
        "hwexport",
        "quantize",
        path,
        "--calib",
        work / "calib.npz",
        "-o",
        work / "m.hwx",
    )
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, "the quantization failed"
    seconds = time.perf_counter() - start
    gigabytes = usage.ru_maxrss * 1024 / 1e9
    table(
        ("Model", "Seconds", "Peak GB"),
        [("ResNet-18, seeded weights", f"{seconds:.0f}", f"{gigabytes:.2f}")],
    )
