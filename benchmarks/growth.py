"""How the time and memory of an export grow with the nodes and the weights of its model."""

import math
import os
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks.common import table
from benchmarks.networks import chain, resnet8
from tests.support.builder import Net

MODELS = {
    "ResNet-8": resnet8,
    "4 times the blocks": partial(resnet8, depth=4),
    "17 times the blocks": partial(resnet8, depth=17),
    "3.25 times the channels": partial(resnet8, width=3.25),
    "Short chain": partial(chain, nodes=500),
    "Long chain": partial(chain, nodes=5000),
}


def _cost(*arguments):
    """A command's CPU seconds and its peak MB."""
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}
    child = subprocess.Popen([sys.executable, "-m", "hwexport", *arguments], **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{arguments[0]} failed"
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def _row(name, work):
    g = Net("growth")
    saved = work / "model.hwx"
    path = g.save(MODELS[name](g), work)
    np.savez(work / "calib.npz", **g.draw(32))
    return (
        name,
        f"{len(g.nodes):,}",
        f"{sum(math.prod(c.dims) for c in g.constants):,}",
        _cost("quantize", path, "--calib", work / "calib.npz", "-o", saved),
        _cost("spirv", saved, "--profile", "portable", "-o", work / "spirv"),
        _cost("verilog", saved, "-o", work / "verilog"),
    )


def main(work):
    header = "Model", "Nodes", "Weights", "`quantize`", "`spirv`", "`verilog`"
    table(header, (_row(name, work) for name in MODELS))
