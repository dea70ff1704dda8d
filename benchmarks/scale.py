"""The time and memory that it takes to quantize a ResNet-18 at 224x224 from 128 samples."""

import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.common import table
from tests.support.builder import Net


def resnet18(g):
    def conv(x, inputs, outputs, kernel, stride):
        return g.conv(
            x, inputs, outputs, (kernel, kernel), strides=[stride] * 2, pads=[kernel // 2] * 4
        )

    x, width = g.pool("MaxPool", g.relu(conv(g.input(3, 224, 224), 3, 64, 7, 2)), 3, 2, [1] * 4), 64
    for channels in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = channels // width
        y = conv(g.relu(conv(x, width, channels, 3, stride)), channels, channels, 3, 1)
        skip = x if stride == 1 else conv(x, width, channels, 1, stride)
        x, width = g.relu(g.op("Add", y, skip)), channels
    return g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), 512, 1000)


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
    seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    table(
        ("Model", "Seconds", "Peak GB"),
        [("ResNet-18, seeded weights", f"{seconds:.0f}", f"{gigabytes:.2f}")],
    )
