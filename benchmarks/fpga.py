"""Designs for named parts: cycles from Verilator, cells from Yosys, and Fmax from nextpnr."""

import re
import sys
import time

import hwexport
from benchmarks.common import model_folder, table
from hwexport.tools import locate

# The model, its options, and the most that it may use.
ROWS = (
    ("resnet8_float", {"part": "xc7z020", "ii": 33000}, {}),
    ("vww_mobilenet_float", {"part": "xc7z020", "ii": 50000}, {}),
    ("autoencoder_float", {"part": "xc7z020", "ii": 2000}, {}),
    ("dscnn_float", {"part": "lfe5u-85f-8", "ii": 25000, "clock": 100}, {}),
    ("mnist8_float", {"part": "ice40up5k", "ii": 150000, "clock": 24}, {}),
    ("mnist8_float", {"part": "gw1nr-9-c6", "ii": 60000, "clock": 54}, {}),
    (
        "unsw_nb15_mlp_qonnx",
        {"part": "xc7z020", "ii": 64, "latency": 200, "input_format": "bipolar"},
        {"lut": 6000, "bram_kbit": 22 * 36, "dsp": 0},
    ),
)
TOLERANCES = {"lut": 0.2, "dsp": 0.1, "bram_kbit": 0.1}


def lints_clean(folder, top):
    sources = sorted(folder.glob("rtl/*.v"))
    lines = ["verilator", "--lint-only", "--top-module", top], ["iverilog", "-t", "null"]
    runs = (locate.run([*line, *sources]) for line in lines)
    return not any(done.returncode or "warning" in done.stdout.lower() for done in runs)


def export(name, out, options):
    folder = model_folder(name)
    calib = folder / "calib.npz" if name.endswith("float") else None
    return hwexport.verilog(folder / "model.onnx", out, calib=calib, **options)


def numbered_share(folder, top):
    """The share of the registers whose name needed a number to be unique."""
    names = re.findall(r"\breg (?:\[\d+:0\] )?(\w+)", (folder / f"rtl/{top}.v").read_text())
    return sum(bool(re.search(r"_\d+$", name)) for name in names) / len(names)


def measure(name, options, limits, work):
    """A row of each table, and the targets that were missed."""
    folder = model_folder(name)
    out = work / name
    start = time.perf_counter()
    design = export(name, out, options)
    seconds = time.perf_counter() - start
    estimate = design["estimate"]
    verdict = hwexport.verify(out, folder / "test.npz", samples=8)
    cells = hwexport.synth(out, route="clock" in options)
    interval = verdict["ii_cycles"]
    latency = verdict["latency_cycles"]
    multipliers = design["multipliers"]  # adder graphs have none
    busy = design["macs"] / (multipliers * interval) if multipliers else 0
    targets = {
        "bit-exact": verdict["passed"],
        "interval": design["ii_cycles"] == interval <= options["ii"],
        "predicted latency": abs(design["latency_cycles"] - latency) <= 0.02 * latency,
        "latency": latency <= options.get("latency", latency),
        "busy multipliers": busy >= 0.8 or not name.endswith("float"),
        "export time": seconds < 60,
        "lint": lints_clean(out, design["top"]),
        "named registers": numbered_share(out, design["top"]) <= 0.1,
        "fit and clock": cells["passed"],
        **{
            f"{k} estimate": abs(estimate[k] - cells[k]) <= t * cells[k]
            for k, t in TOLERANCES.items()
        },
        **{key: cells[key] <= limit for key, limit in limits.items()},
    }
    cycles = (f"{verdict[key]:,} ({design[key]:,})" for key in ("ii_cycles", "latency_cycles"))
    share = f"{busy:.3f}" if multipliers else ""
    speed = f"{options['ii']:,}", *cycles, multipliers, share, f"{seconds:.0f}"
    size = *(f"{cells[key]:,} ({estimate[key]:,})" for key in estimate), cells.get("fmax_mhz", "")
    missed = [f"{name}: {target}" for target, met in targets.items() if not met]
    return (name, options["part"], *speed), (name, *size), missed


def main(work):
    speeds, sizes, missed = zip(*(measure(*row, work) for row in ROWS))
    print("Measured (predicted)\n")
    table(
        ("Model", "Part", "`--ii`", "Interval", "Latency", "Multipliers", "Busy", "Export, s"),
        speeds,
    )
    table(("Model", "LUT", "FF", "DSP", "BRAM kbit", "Routed MHz"), sizes)
    if any(missed):
        sys.exit("Missed: " + "; ".join(target for row in missed for target in row))
