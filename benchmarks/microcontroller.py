"""Instructions, flash and RAM of the published models, on emulated Arm cores."""

import sys
from dataclasses import replace

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.c.arm.cores import A53, A76, M4
from hwexport.targets.c.arm.runner import observe
from hwexport.targets.table import open_export

TINY = "resnet8_float", "dscnn_float", "vww_mobilenet_float", "autoencoder_float"
MODELS = *TINY, "mnist8_float", "resnet8_int8_qdq"
M3 = replace(M4, name="Cortex-M3", features="cortex_m3")
MOST_RAM = 64 << 10
MOST_INSTRUCTIONS = 2.0
"""For each MAC of ResNet-8."""


def kib(size):
    return f"{size / 1024:.1f}"


def counts_on(cores, cpu, saved, samples):
    """The instructions a MAC."""
    design = hwexport.c(saved, folder := saved.with_name(cpu), cpu=cpu)
    export = open_export(folder)[1]
    codes = export.model.encode({name: x[:2] for name, x in samples.items()})
    expected = ReferenceRunner(export.model).run(codes)
    for core in cores:
        seen = observe(export, [core], codes)
        for found, y in zip(seen.runs[core.name], expected, strict=True):
            np.testing.assert_array_equal(found.ravel(), y.ravel())
        yield f"{seen.measurements.instructions / design['macs']:.2f}"


def main(work):
    missed = []

    def row(name):
        source = model_folder(name)
        saved = work / name / "model.hwx"
        saved.parent.mkdir()
        hwexport.quantize(source / "model.onnx", saved, calib=source / "calib.npz")
        samples = dict(np.load(source / "test.npz"))
        design = hwexport.c(saved, saved.with_name("m4"), cpu="cortex-m4")
        found = hwexport.verify(saved.with_name("m4"), samples, samples=4)
        assert found["passed"], found
        each = found["instructions"] / design["macs"]
        ram = design["arena_bytes"] + found["stack_bytes"]
        if (name in TINY and ram > MOST_RAM) or (name == TINY[0] and each > MOST_INSTRUCTIONS):
            missed.append(name)
        return (
            name,
            f"{design['macs'] / 1e6:.2f}",
            f"{found['instructions'] / 1e6:.2f}",
            f"{each:.2f}",
            kib(found["flash_bytes"]),
            kib(design["weights_bytes"] + design["code_bytes"]),
            kib(ram),
            found["stack_bytes"],
            *counts_on((M3,), "portable", saved, samples),
            *counts_on((A76, A53), "neon", saved, samples),
        )

    print("One sample on a Cortex-M4, and the instructions a MAC on other cores\n")
    header = "Model", "M MACs", "M instructions", "A MAC", "Flash, KiB", "Estimate", "RAM, KiB"
    more = "Of it stack, bytes", "`portable`, M3", "NEON, dot products", "NEON, without"
    table((*header, *more), map(row, MODELS))
    if missed:
        sys.exit(f"Over the limit of instructions or RAM: {', '.join(missed)}")
