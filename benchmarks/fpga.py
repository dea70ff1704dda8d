"""Cycles measured in Verilator, and cells from Yosys."""

import hwexport
from benchmarks.common import model_folder, table
from tests.support.yosys import xilinx_cells

ROWS = ("mnist8_float", 10000), ("dscnn_float", 25000), ("resnet8_float", 100000)


def measure(name, ii, work):
    folder = model_folder(name)
    design = hwexport.verilog(folder / "model.onnx", work / name, calib=folder / "calib.npz", ii=ii)
    verdict = hwexport.verify(work / name, folder / "test.npz", samples=8)
    assert verdict["passed"], verdict
    cells, estimate = xilinx_cells(work / name / "rtl", design["top"]), design["estimate"]
    cycles = ii, verdict["ii_cycles"], verdict["latency_cycles"], design["multipliers"]
    return name, *(f"{n:,}" for n in cycles), *(f"{cells[k]:,} ({estimate[k]:,})" for k in estimate)


def main(work):
    print("Yosys `synth_xilinx` (our estimate)\n")
    header = (
        "Model",
        "`--ii`",
        "Interval",
        "Latency",
        "Multipliers",
        "LUT",
        "FF",
        "DSP",
        "BRAM kbit",
    )
    table(header, (measure(name, ii, work) for name, ii in ROWS))
