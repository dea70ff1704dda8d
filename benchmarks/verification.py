"""Times `hwexport verify` on a large design, with and without its build."""

import os
import subprocess
import sys
import time

import hwexport
from benchmarks.common import model_folder, table
from hwexport.tools import locate

MODEL = "vww_mobilenet_float"


def _cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def timed(folder, cache):
    """The seconds on the clock, and those of all cores together."""
    start = time.perf_counter()
    before = _cpu_seconds()
    line = [sys.executable, "-P", "-m", "hwexport", "verify", folder]
    env = os.environ | {"XDG_CACHE_HOME": str(cache)}
    subprocess.run(line, env=env, check=True, stdout=subprocess.DEVNULL)
    return f"{time.perf_counter() - start:.1f}", f"{_cpu_seconds() - before:.1f}"


def main(work):
    source = model_folder(MODEL)
    out = work / MODEL
    hwexport.verilog(
        source / "model.onnx", out, calib=source / "calib.npz", part="xc7z020", ii=50000
    )
    cache = work / "cache"
    (cache / "hwexport").mkdir(parents=True)
    (cache / "hwexport" / locate.tool_folder().name).symlink_to(locate.tool_folder())
    rows = [("The first on a machine", *timed(out, cache))]
    for built in (cache / "hwexport" / "simulations").iterdir():
        if built.suffix != ".o":  # Verilator's library stays, since all designs share it
            built.unlink()
    rows += ((run, *timed(out, cache)) for run in ("A new design", "The same design again"))
    table(("Verification", "Seconds", "CPU seconds"), rows)
