"""Arm exports built by gcc and run in QEMU. `verify` uses clang, and has no 32-bit NEON."""

from benchmarks.common import table
from benchmarks.sanitized import SAMPLES, quantized
from hwexport.ir.stimuli import stimuli
from tests.support.arm import random_network
from tests.support.native import check_c
from tests.support.random_graphs import random_graph
from tests.support.targets import plain_model

_GCC_64 = "aarch64-linux-gnu-gcc -static"
_GCC_32 = "arm-linux-gnueabihf-gcc -static"
# The export's processor, the compiler and the emulator. The Cortex-A7 has the M4's instructions.
BUILDS = {
    "NEON": ("neon", f"{_GCC_64} -O3", "qemu-aarch64 -cpu cortex-a53"),
    "NEON, dot products": (
        "neon",
        f"{_GCC_64} -O3 -march=armv8.2-a+dotprod",
        "qemu-aarch64 -cpu cortex-a76",
    ),
    "NEON, 32 bits": ("neon", f"{_GCC_32} -O3 -mfpu=neon", "qemu-arm -cpu cortex-a7"),
    "DSP instructions": ("cortex-m4", f"{_GCC_32} -O2 -mthumb", "qemu-arm -cpu cortex-a7"),
}
SEEDS = 15


def models(work):
    for seed in range(SEEDS):
        yield f"Random graph {seed}", plain_model(random_graph(seed))
        yield f"Random network {seed}", plain_model(random_network(seed))
    yield from quantized(work)


def row(name, model):
    """A wrong bit or a warning raises an error."""
    inputs = stimuli(model, SAMPLES)
    for cpu, compiler, emulator in BUILDS.values():
        check_c(model, cpu, inputs, compiler=compiler.split(), emulator=emulator.split())
    return name, *["exact"] * len(BUILDS)


def main(work):
    table(("Model", *BUILDS), (row(*named) for named in models(work)))
