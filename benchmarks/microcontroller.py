"""Instructions, flash and RAM of the published models, on emulated Arm cores."""

import sys

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from hwexport.targets.c.arm.cores import A53, A76
from hwexport.targets.c.arm.runner import EmulatedRuntime
from hwexport.targets.table import open_export

TINY = "resnet8_float", "dscnn_float", "vww_mobilenet_float", "autoencoder_float"
MODELS = *TINY, "mnist8_float", "resnet8_int8_qdq"
MOST_RAM = 64 << 10
MOST_INSTRUCTIONS = 2.0
"""For each MAC of ResNet-8."""


def kib(size):
    return f"{size / 1024:.1f}"


def neon_counts(saved, samples):
    folder = saved.with_name("neon")
    design = hwexport.c(saved, folder, cpu="neon")
    export = open_export(folder)[1]
    codes = [x[0] for x in export.model.encode({name: x[:1] for name, x in samples.items()})]
    assert hwexport.verify(folder, samples, samples=2)["passed"]
    counts = (EmulatedRuntime(export, core).instructions(codes).total() for core in (A76, A53))
    return [f"{count / design['macs']:.2f}" for count in counts]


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
        whole = hwexport.c(saved, saved.with_name("portable"), cpu="portable")["arena_bytes"]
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
            kib(ram),
            found["stack_bytes"],
            kib(whole),
            *neon_counts(saved, samples),
        )

    print("One sample on a Cortex-M4, and the instructions a MAC with NEON\n")
    header = "Model", "M MACs", "M instructions", "A MAC", "Flash, KiB", "RAM, KiB"
    more = "Of it stack, bytes", "Arena of `portable`, KiB", "NEON, dot products", "NEON, without"
    table((*header, *more), map(row, MODELS))
    if missed:
        sys.exit(f"Over the limit of instructions or RAM: {', '.join(missed)}")
