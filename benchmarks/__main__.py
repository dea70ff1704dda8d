import importlib
import sys
import tempfile
from pathlib import Path

from hwexport.tools.libraries import load_cxx_runtime

NAMES = (
    "vulkan",
    "counts",
    "native",
    "sanitized",
    "webgpu",
    "browser",
    "microcontroller",
    "training",
    "minilm",
    "memory",
    "host",
    "session",
    "wheels",
    "accuracy",
    "examples",
    "recurrent",
    "fpga",
    "dram",
    "boards",
    "sdram",
    "reloading",
    "verification",
    "unrolled",
    "ladders",
    "trees",
    "scale",
    "growth",
)
ON_REQUEST = ("calibration", "fastest", "xilinx", "cross", "notebook", "gpu")


def main(names):
    if names[:1] == ["gpu"]:
        load_cxx_runtime()
        sys.exit(importlib.import_module("benchmarks.gpu").main(names[1:]))
    if "gpu" in names:
        sys.exit("The gpu benchmark has options of its own, and runs alone: ./dev bench gpu")
    if unknown := set(names) - {*NAMES, *ON_REQUEST}:
        choices = ", ".join(NAMES + ON_REQUEST)
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {choices}.")
    load_cxx_runtime()
    for name in names or NAMES:
        print(f"## {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as work:
            importlib.import_module(f"benchmarks.{name}").main(Path(work))


main(sys.argv[1:])
