"""The fastest ResNet-8 that fits each of three Zynq parts, at 8 and at 4 bits."""

import sys

import hwexport
from benchmarks.common import model_folder, table

MODEL = "resnet8_float"
# The part, its clock, the bits, and the most cycles that the design may take.
ROWS = (
    ("xc7z020", 100, 8, 12288),
    ("xc7z020", 100, 4, 4096),
    ("xczu3eg", 214, 8, 8192),
    ("xczu3eg", 214, 4, 3072),
    ("xck26", 250, 8, 4000),
    ("xck26", 250, 4, 2000),
)


def measure(part, clock, bits, limit, work):
    """A row of the table, and the targets that were missed."""
    folder = model_folder(MODEL)
    out = work / f"{part}_{bits}"
    options = {"calib": folder / "calib.npz", "part": part, "clock": clock, "bits": bits}
    design = hwexport.verilog(folder / "model.onnx", out, **options)
    verdict = hwexport.verify(out, folder / "test.npz", samples=4)
    cells = hwexport.synth(out)
    estimate = design["estimate"]
    targets = {
        "bit-exact": verdict["passed"],
        "interval": design["ii_cycles"] == verdict["ii_cycles"] <= limit,
        "fit": cells["passed"],
        "lut estimate": abs(estimate["lut"] - cells["lut"]) <= 0.2 * cells["lut"],
    }
    size = (f"{cells[key]:,} ({estimate[key]:,})" for key in ("lut", "dsp", "bram_kbit"))
    row = part, clock, bits, f"{verdict['ii_cycles']:,}", *size
    return row, [f"{part} at {bits} bits: {target}" for target, met in targets.items() if not met]


def main(work):
    rows, missed = zip(*(measure(*row, work) for row in ROWS))
    print("Measured (predicted)\n")
    table(("Part", "MHz", "Bits", "Interval", "LUT", "DSP", "BRAM kbit"), rows)
    if any(missed):
        sys.exit("Missed: " + "; ".join(target for row in missed for target in row))
