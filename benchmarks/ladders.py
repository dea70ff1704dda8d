"""Ladders of intervals for four small networks, each step simulated and synthesised."""

from itertools import pairwise

import hwexport
from benchmarks import networks
from benchmarks.common import table
from tests.support.builder import Net

TARGET = {"part": "xcvu9p", "clock": 300}
LADDERS = {  # the seed of its weights, its bits, its calibration samples and its intervals
    "trigger_mlp": ("mlp", 6, 128, (1, 2, 4, 8, 16)),
    "deep_sets": ("deepsets", 6, 128, (1, 2, 4, 8, 16)),
    "trigger_cnn": ("cnn", 6, 128, (1, 2, 8, 16, 64)),
    "radio": ("rf", 8, 32, (128, 256, 1024)),
}
RISE = 1.02
MIDDLE = 0.6
ERROR = 0.2


def cost(resources):
    return resources["lut"] + 60 * resources["dsp"]


def prepare(name, work):
    seed, bits, samples, _ = LADDERS[name]
    g = Net(seed)
    work.mkdir(exist_ok=True)
    source = g.save(getattr(networks, name)(g), work)
    hwexport.quantize(source, work / f"{name}.hwx", calib=g.draw(samples), bits=bits)
    return work / f"{name}.hwx"


def faults_of(costs):
    """What is wrong with the costs of one ladder."""
    faults = [f"{b:,} follows {a:,}" for a, b in pairwise(costs) if b > RISE * a]
    middle = costs[len(costs) // 2]
    return faults + [f"the middle step costs {middle:,}"] * (middle > MIDDLE * costs[0])


def rows(name, work, faults):
    model = prepare(name, work)
    steps = hwexport.ladder(model, work / "ladder.svg", ii=LADDERS[name][-1], **TARGET)["steps"]
    measured = []
    for step in steps:
        ii = step["ii"]
        design = hwexport.verilog(model, work / "core", ii=ii, **TARGET)
        verdict = hwexport.verify(work / "core")
        cells = hwexport.synth(work / "core")
        assert verdict["passed"] and verdict["ii_cycles"] <= ii, verdict
        assert design["estimate"] == step["estimate"]
        planned = cost(step["estimate"])
        measured.append(cost(cells))
        if abs(planned - measured[-1]) > ERROR * measured[-1]:
            faults.append(f"{name} at --ii {ii}: the estimate is off")
        counts = verdict["ii_cycles"], verdict["latency_cycles"], cells["dsp"]
        costs = f"{measured[-1]:,} ({planned:,})", f"{measured[-1] / measured[0]:.2f}"
        yield name, ii, *counts, *costs, ", ".join(step["styles"])
    for costs in measured, [cost(step["estimate"]) for step in steps]:
        faults += (f"{name}: {fault}" for fault in faults_of(costs))


def main(work):
    faults = []
    header = "Network", "`--ii`", "Interval", "Latency", "DSP", "Cost", "Of the first", "Built with"
    table(header, (row for name in LADDERS for row in rows(name, work / name, faults)))
    assert not faults, faults
