"""Times one export of the GPU benchmark beside the peers, within a number of seconds."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from benchmarks import peers, vulkan
from hwexport.tools.locate import cache_folder
from tests.support.builder import sqnr

OURS = "hwexport auto"
SETTINGS = {
    "ncnn": ("fp16", "int8", "fp32", "fp16 gemm"),
    "wonnx": ("fp32",),
    "onnxruntime": ("NHWC", "NCHW"),
}
_START_SHARE = 0.75
_ROUNDS = 3
_LEAST_SQNR = 10
"""It catches a broken result, and lets any number format pass."""


def rivals(device, is_default):
    """Only ncnn can be told which device to use. Its fp16 compiles for minutes on lavapipe."""
    installed = [name for name in SETTINGS if (peers.PACKAGES / name).exists()]
    return [
        f"{name} {setting}"
        for name in installed
        for setting in SETTINGS[name]
        if (is_default or name == "ncnn") and not (device.kind == "cpu" and "fp16" in setting)
    ]


def _start(name, folder, expected, device):
    """Each has a folder of its own, since all write `result.npy`."""
    own = folder.with_name(f"{folder.name} {name}")
    own.mkdir()
    for path in folder.iterdir():
        (own / path.name).symlink_to(path)
    one = vulkan.Contestant(name, own, device, os.getenv("XDG_CACHE_HOME", cache_folder().parent))
    if not one.failure:
        found = np.load(own / "result.npy").ravel()
        if found.size != expected.size or not sqnr(expected, found) >= _LEAST_SQNR:
            one.failure = "wrong output"
    return one


def race(names, folder, expected, device, seconds):
    """Returns each contestant's median milliseconds, and the reasons of those that have none.

    They start together, and then take turns alone on the device.
    """
    deadline = time.monotonic() + seconds
    vulkan.PATIENCE = round(_START_SHARE * seconds, 1)
    with ThreadPoolExecutor(len(names)) as pool:
        field = list(pool.map(lambda name: _start(name, folder, expected.ravel(), device), names))

    def stop():
        for one in field:
            one.process.kill()

    (timer := threading.Timer(deadline - time.monotonic(), stop)).start()
    try:
        for one in [one for one in field if not one.failure] * _ROUNDS:
            with suppress(BrokenPipeError):
                one.take_turn()
    finally:
        timer.cancel()
        stop()
        for one in field:
            one.process.communicate()
    times = {one.name: one.ms for one in field if one.times}
    return times, {x.name: x.failure or "its time ran out" for x in field if not x.times}
