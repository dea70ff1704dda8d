"""MobileNetV2 on the ULX3S: a bitstream, and its cycles on LiteDRAM with a model of the SDRAM."""

import numpy as np

import hwexport
from benchmarks.common import table
from benchmarks.dram import quantized_network
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.boards.runners import simulated_design
from hwexport.targets.hdl.runner import TIMED_WITH_MEMORY, Simulation
from hwexport.targets.table import open_export

BOARD = "ulx3s-85f"
LEAST_FPS = 10


def measured_interval(folder):
    """The serial link is left out. On it, a frame takes nine times as long as in the core."""
    _, export = open_export(folder)
    codes = stimuli(export.model, TIMED_WITH_MEMORY)
    bench = simulated_design(export, with_link=False)
    outcome = Simulation(export, "verilator", bench).simulate(codes)
    for found, expected in zip(outcome.outputs, run(export.model.graph, codes), strict=True):
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)
    return int(outcome.finished[-1] - outcome.finished[-2])


def row(work):
    design = hwexport.verilog(quantized_network("mobilenetv2", work), work / "out", board=BOARD)
    built = hwexport.bitstream(work / "out")
    assert built["passed"], built
    interval = measured_interval(work / "out")
    fps = design["clock_mhz"] * 1e6 / interval
    assert fps >= LEAST_FPS, fps
    cycles = f"{interval:,} ({design['ii_cycles']:,})"
    amounts = (f"{amount:,}" for amount in built["used"].values())
    clocks = f"{built['clock_mhz']:g}", built["fmax_mhz"]
    return "MobileNetV2", BOARD, *clocks, *amounts, cycles, f"{fps:.1f}"


def main(work):
    header = "Model", "Board", "Clock, MHz", "Routed MHz", "LUT", "FF", "DSP", "BRAM kbit"
    table([*header, "Cycles a frame", "Frames/s"], [row(work)])
