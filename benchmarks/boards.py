"""Builds published models for boards, and simulates one iCE40 bitstream at its pins."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.sim.serial_port import SimulatedSerial, simulated_board
from hwexport.targets.hdl.boards.catalog import BOARDS
from hwexport.targets.hdl.boards.pins import oscillator_mhz, pinout
from hwexport.targets.hdl.boards.serial_driver import SerialDriver
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.support.commands import small_cnn

DESIGNS = (
    ("mnist8_float", "icebreaker"),
    ("mnist8_float", "tangnano9k"),
    ("dscnn_float", "ulx3s-85f"),
)
SAMPLES = 8
_PLL = """
module SB_PLL40_PAD #({parameters}) (
    input PACKAGEPIN, EXTFEEDBACK, BYPASS, RESETB, LATCHINPUTVALUE, SDI, SCLK,
    input [7:0] DYNAMICDELAY,
    output PLLOUTCORE, PLLOUTGLOBAL, LOCK, SDO);
  assign {{PLLOUTCORE, PLLOUTGLOBAL}} = {{2{{PACKAGEPIN}}}};
  assign LOCK = RESETB & !BYPASS;
endmodule
"""


def built(name, board, work):
    source = model_folder(name)
    out = work / f"{name}_{board}"
    design = hwexport.verilog(source / "model.onnx", out, board=board, calib=source / "calib.npz")
    result = hwexport.bitstream(out)
    assert result["passed"], result
    assert hwexport.verify(out, on="board-sim")["passed"]
    rates = (f"{x['fps']:,.0f}" for x in (design, design["link"]))
    amounts = (f"{amount:,}" for amount in result["used"].values())
    return name, board, f"{result['clock_mhz']:g}", result["fmax_mhz"], *amounts, *rates


def _checked(*command, cwd):
    done = locate.run(command, cwd=cwd)
    assert done.returncode == 0, done.stdout
    return done.stdout


def unpacked(bitstream, work):
    """The bitstream as Verilog with the top module `chip`, and the clock that its PLL makes."""
    board = BOARDS["icebreaker"]
    pins = (f"set_io {name} {pin.site}\n" for name, pin in pinout(board).items())
    (work / "pins.pcf").write_text("".join(pins))
    _checked("iceunpack", bitstream, "chip.asc", cwd=work)
    chip = _checked("icebox_vlog", "-s", "-d", "sg48", "-p", "pins.pcf", "chip.asc", cwd=work)
    # icebox_vlog declares the ports twice, and leaves the PLL's pad open.
    chip = re.sub(r"(?m)^wire .*", lambda x: re.sub(r"\b[rt]x\b", r"was_\g<0>", x[0]), chip)
    chip = re.sub(r"\.PACKAGEPIN\(\w+\)", ".PACKAGEPIN(osc)", chip)
    settings = dict(
        re.findall(r"\.(\w+)\((.*)\)", re.search(r"(?s)SB_PLL40_PAD #.*?\n\)", chip)[0])
    )
    divider, feedback, shift = (int(settings[f"DIV{x}"].split("b")[1], 2) for x in "RFQ")
    hz = oscillator_mhz(board) * 1e6 * (feedback + 1) / ((divider + 1) << shift)
    pll = _PLL.format(parameters=", ".join(f"parameter {name} = 0" for name in settings))
    share = Path(locate.find("yosys")[0]).resolve().parents[1] / "share" / "yosys"
    cells = (share / "ice40" / "cells_sim.v").read_text()
    ram = re.search(r"(?ms)^module SB_RAM40_4K .*?^endmodule", cells)[0]
    return chip + pll + re.sub(r"`ICE40_DEFAULT_ASSIGNMENT\w*(\(.*?\))?", "", ram), hz


def check_bitstream(folder, file, work):
    """The host's driver talks to nothing but what the bitstream's file holds."""
    _, export = open_export(folder)
    core = core_of(export)
    link = export.manifest.design.link
    text, hz = unpacked(folder / file, work)
    (work / "chip.v").write_text(text)
    chip = simulated_board(core, folder / "board")
    chip = replace(chip, folder=work, top="chip", paths=(work / "chip.v",), models={})
    codes = stimuli(export.model, SAMPLES)
    expected = run(export.model.graph, codes)
    sent = [port.pack(own).tobytes() for port, own in zip(core.inputs, codes)]
    sizes = [SAMPLES * port.beats * port.beat_bytes for port in core.outputs]
    with SimulatedSerial(chip, hz, link.baud) as port:
        driver = SerialDriver(port, link, core.timeout / hz, port.seconds, 0)
        received = driver.exchange(sent, sizes, lambda _: None)
    for stream, data, truth in zip(core.outputs, received, expected):
        found = stream.unpack(np.frombuffer(data, np.uint8))
        np.testing.assert_array_equal(found.reshape(truth.shape), truth)
    print(
        f"The unpacked bitstream runs at {hz / 1e6:g} MHz, and {SAMPLES} samples are bit-exact.\n"
    )


def main(work):
    if not shutil.which("icebox_vlog"):
        sys.exit("This needs IceStorm's icebox_vlog. Debian has it in fpga-icestorm.")
    header = "Model", "Board", "Clock, MHz", "Routed MHz", "LUT", "FF", "DSP", "BRAM kbit"
    table([*header, "Core, samples/s", "Link, samples/s"], (built(*x, work) for x in DESIGNS))
    out = work / "small"
    in_luts = {"*": {"multipliers": "fabric"}}  # icebox_vlog cannot read DSPs
    model = small_cnn(work)
    hwexport.verilog(model, out, board="icebreaker", calib=work / "calib.npz", layers=in_luts)
    check_bitstream(out, hwexport.bitstream(out)["file"], work)
