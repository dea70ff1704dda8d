"""Models in external memory: cycles and traffic from Verilator, and cells from Yosys."""

import math
import sys

import hwexport
from benchmarks import networks
from benchmarks.common import table
from tests.support.builder import Net, quantized

ZU3 = {"part": "xczu3eg", "clock": 287, "dram": 10}
# The network, its options, and the most cycles that a frame may take. Those with a limit are
# also synthesised.
ROWS = (
    ("mobilenetv2", ZU3, 1_000_000),
    ("resnet18", ZU3, 3_000_000),
    ("detector", {"part": "xc7a100t", "dram": 2}, None),
    ("encoder", {"part": "xc7z020", "dram": 4}, None),
)


def quantized_network(name, folder):
    g = Net(name)
    options = {"relu6": False} if name == "mobilenetv2" else {}
    return quantized(g.save(getattr(networks, name)(g, **options), folder), calib=g.draw(4))


def measure(name, options, limit, work):
    """A row of each table, and the targets that were missed."""
    (folder := work / name).mkdir()
    model = quantized_network(name, folder)
    design = hwexport.verilog(model, folder / "out", **options)
    verdict = hwexport.verify(folder / "out", samples=1)
    cells = hwexport.synth(folder / "out") if limit else {}
    dram = design["dram"]
    interval = verdict["ii_cycles"]
    moved = verdict["dram_read_bytes"], verdict["dram_written_bytes"]
    planned = dram["read_bytes"], dram["written_bytes"]
    targets = {
        "bit-exact": verdict["passed"],
        "interval": interval <= (limit or interval),
        "predicted interval": abs(design["ii_cycles"] - interval) <= 0.05 * interval,
        # Traffic is counted between two results, and a burst can be under way at either.
        "predicted traffic": math.dist(moved, planned) <= 0.001 * sum(planned),
        "fit": not limit or cells["passed"],
    }
    speed = (
        options["part"],
        options["dram"],
        "{outputs} x {inputs}".format(**design["stages"][0]["lanes"]),
        f"{interval:,} ({design['ii_cycles']:,})",
        f"{verdict['latency_cycles']:,}",
        *(f"{count / 1e6:.2f}" for count in moved),
        dram["limit"],
    )
    size = (f"{cells[key]:,} ({design['estimate'][key]:,})" for key in design["estimate"])
    missed = [f"{name}: {target}" for target, met in targets.items() if not met]
    return (name, *speed), (name, *size) if cells else None, missed


def main(work):
    speeds, sizes, missed = zip(*(measure(*row, work) for row in ROWS))
    print("Measured (predicted)\n")
    header = "Model", "Part", "`--dram`", "Engine", "Interval", "Latency", "Read, MB"
    table((*header, "Written, MB", "Limit"), speeds)
    table(("Model", "LUT", "FF", "DSP", "BRAM kbit"), filter(None, sizes))
    if any(missed):
        sys.exit("Missed: " + "; ".join(target for row in missed for target in row))
