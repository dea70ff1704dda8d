"""Routes designs on an xc7z020 for 200 MHz, and compares their Fmax with the delay model's."""

import sys

import hwexport
from benchmarks.common import table
from benchmarks.fpga import export
from hwexport.tools import locate

ROWS = (
    ("mnist8_float", {"ii": 40000}),
    ("resnet8_float", {"ii": 400000}),
    ("unsw_nb15_mlp_qonnx", {"ii": 64, "input_format": "bipolar"}),
)


def measure(name, options, work):
    """A row of the table, and the targets that were missed."""
    out = work / name
    expected = export(name, out, options | {"part": "xc7z020", "clock": 200})["expected_mhz"]
    routed = hwexport.synth(out, route=True)["fmax_mhz"]
    targets = {"180 MHz": routed >= 180, "expected clock": abs(expected - routed) <= 0.15 * routed}
    missed = [f"{name}: {target}" for target, met in targets.items() if not met]
    return (name, f"{options['ii']:,}", f"{expected:.0f}", f"{routed:.0f}"), missed


def main(work):
    try:
        locate.find("nextpnr-himbaechel-xilinx")
    except hwexport.ToolError as error:
        sys.exit(str(error))
    rows, missed = zip(*(measure(*row, work) for row in ROWS))
    table(("Model", "`--ii`", "Expected MHz", "Routed MHz"), rows)
    if any(missed):
        sys.exit("Missed: " + "; ".join(target for row in missed for target in row))
