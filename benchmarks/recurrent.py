"""The example's GRU on both targets, and the error of an LSTM whose states a host feeds back."""

import runpy
import sys
from pathlib import Path

import onnx

import hwexport
from benchmarks.common import table
from tests.support import streaming

EXAMPLES = Path(__file__).parents[1] / "examples"


def quantized_gru(steps, work):
    """The `.hwx` file, and its number of weights."""
    sys.path.append(str(EXAMPLES))
    gru = runpy.run_path(EXAMPLES / "gru.py")
    path = work / f"gru{steps}.hwx"
    onnx.save(gru["build"](steps), work / "gru.onnx")
    calib = gru["draw"](64, 1, steps)
    return path, hwexport.quantize(work / "gru.onnx", path, calib=calib, bits=16)["weights"]


def on_vulkan(model, batch, work):
    design = hwexport.spirv(model, work / "kernels", profile="cpu", batch=batch, verify=True)
    assert design["verify"]["passed"]
    return batch, design["kernels"], f"{hwexport.bench(work / 'kernels')['latency_ms']:.2f}"


def on_fpga(steps, model, weights, work):
    design = hwexport.verilog(model, work / "core", verify=True)
    assert design["verify"]["passed"]
    cells = hwexport.synth(work / "core")
    cycles = (f"{design['verify'][k]:,} ({design[k]:,})" for k in ("ii_cycles", "latency_cycles"))
    sizes = (f"{cells[key]:,}" for key in design["estimate"])
    return steps, f"{weights:,}", design["multipliers"], *cycles, *sizes


def main(work):
    models = {steps: quantized_gru(steps, work) for steps in (64, 256)}
    table(("`--batch`", "Dispatches", "ms"), (on_vulkan(models[64][0], n, work) for n in (1, 16)))
    header = "Steps", "Weights", "Multipliers", "Interval", "Latency"
    rows = (on_fpga(steps, *model, work) for steps, model in models.items())
    table((*header, "LUT", "FF", "DSP", "BRAM kbit"), rows)

    levels, peak = streaming.drift(streaming.calibrated(work))
    spans = (f"{start + 1}-{start + streaming.SPAN:,}" for start in range(0, 1000, streaming.SPAN))
    names = "Output", "Hidden state", "Cell state"
    table(("Frames", *spans), ((n, *(f"{x:.0f}" for x in own)) for n, own in zip(names, levels)))
    print(f"The cell state reaches {peak:.0f}.\n")
