"""Fits the planner's LUT prices to Yosys, on generated layers.

For each family, a sweep of seeded layers is synthesised stage by stage. The table compares the
planner's totals with Yosys's, and below it are the prices that would fit best, for `families.py`.
"""

import random
from collections import Counter

import numpy as np

from benchmarks.common import table
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Binary, BitLength, Rescale, Table
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.ops.window import WindowAxis
from hwexport.targets.hdl.dataflow.top import Top, stage_names, stream_ports
from hwexport.targets.hdl.devices.cost import RESOURCES, Cost
from hwexport.targets.hdl.devices.families import FAMILIES
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.explore.planner import plan
from hwexport.targets.hdl.request import Override, Request
from hwexport.targets.hdl.toolchain.synthesis import synthesise
from hwexport.targets.hdl.toolchain.verilog import write_verilog

CLOCKS = {"xc7": 100, "xcup": 300, "ecp5": 80, "ice40": 24, "gowin": 40}
LAYERS = 16
INTERVAL = 10000


def add_layer(builder, r, arrays):
    """A convolution of any kind with its rescale, and one more operator. Gives both ends."""
    bits, weight_bits = r.choice([(8, 8), (8, 8), (8, 8), (8, 4), (4, 4), (2, 2), (1, 2), (12, 10)])
    kind = r.choice(["dense", "conv", "conv", "depthwise"])
    work = r.uniform(1, 96 / bits)
    kernel = 1 if kind == "dense" else r.choice([1, 3, 3, 5])
    stride = r.choice([1, 1, 2])
    window = (WindowAxis(kernel, stride, 1, kernel // 2, kernel // 2),) * 2 * (kind != "dense")
    inputs, outputs = (r.choice([3, 8, 12, 16, 24, 32, 50]) for _ in "io")
    groups, outputs = (inputs, inputs) if kind == "depthwise" else (1, outputs)
    shape = outputs, kernel**2, inputs // groups
    side = min(max(round((work * INTERVAL / np.prod(shape)) ** 0.5), 2), 24) * stride
    x = Value((side, side, inputs), Bounds.of(0, 2**bits - 1).per_channel((inputs,)))
    limit = 2 ** (weight_bits - 1)
    weights = np.rint(arrays.normal(0, limit / 3, shape)).clip(-limit, limit - 1).astype(np.int64)
    sums = builder.add(Conv(weights, window, groups), x)
    factors = arrays.integers(500, 4000, outputs) if r.random() < 0.3 else np.array(1)
    size = sums.bounds.bits + int(factors.max()).bit_length() - 1
    out = max(bits, 2)
    shifts = np.maximum(size - out - arrays.integers(2, 6, outputs), 0)
    bias = arrays.integers(-(2**size) // 16 - 1, 2**size // 16 + 2, outputs)
    top = 2**out - 1
    y = builder.add(Rescale((factors,), bias, shifts, np.array(0), np.array(top)), sums)
    last = r.choice(["pool", "reduce", "table", "scale", "none"])
    if last == "pool":
        y = builder.add(Pool(r.choice(["max", "sum"]), (WindowAxis(2, 2),) * 2), y)
    elif last == "reduce":
        y = builder.add(Reduce(r.choice(["max", "sum"]), r.choice([1, 2])), y)
    elif last == "table":
        shift = max(out - r.choice([6, 8]), 0)
        y = builder.add(Table(np.sort(arrays.integers(0, 4096, (top >> shift) + 2)), 0, shift), y)
    elif last == "scale":
        y = builder.add(
            Binary("shift"), y, builder.add(BitLength(), builder.add(Reduce("max", 2), y))
        )
    return x, y


def sweep(family, seed, work):
    """For each stage: its kind, its bits of logic, the planner's cost and Yosys's."""
    r = random.Random(seed)
    arrays = np.random.default_rng(seed)
    builder = Builder(integer=True)
    ends = []
    overrides = []
    for name in (f"layer{n}" for n in range(LAYERS)):
        builder.origin = (name,)
        ends.append(add_layer(builder, r, arrays))
        overrides.append(Override(name, multipliers="fabric" if r.random() < 0.2 else None))
    part = find_part("vast", {"vast": {"family": family, "lut": 10**7, "dsp": 999, "bram": 999}})
    request = Request(INTERVAL, None, part, CLOCKS[family], None, overrides)
    network = plan(builder.finish(*zip(*ends)), request).network
    names = [str(n) for n in range(LAYERS)]
    ports = stream_ports("s", names, network.inputs), stream_ports("m", names, network.outputs)
    (folder := work / f"{family}{seed}").mkdir()
    for name, data in write_verilog(lambda: Top(network, "sweep", *ports), "sweep", part).items():
        (folder / name.removeprefix("rtl/")).write_bytes(data)
    modules = [f"sweep_{name}" for name in stage_names(network)]
    mapped = synthesise(folder, "sweep", part.family, lambda phase: None, separate=modules)
    for stage, module in zip(network.stages, modules):
        layouts = (Counter(dict(layout.amounts)) for layout in stage.layouts.values())
        yield stage.kind, sum(layouts, stage.resources.amounts), stage.cost, mapped[module].cost


def fitted(family, stages):
    """Least squares, with small stages weighing more than their size. A price that few stages
    bear on stays as it is."""
    kinds = list(FAMILIES[family].luts)
    amounts = np.array([[logic[kind] for kind in kinds] for _, logic, _, _ in stages])
    luts = np.array([found.lut - logic["lut"] for _, logic, _, found in stages])
    weights = np.array([found.lut + 20 for *_, found in stages]) ** -0.5
    rows = np.vstack([amounts * weights[:, None], 2 * np.eye(len(kinds))])
    prices = np.linalg.lstsq(
        rows, np.append(luts * weights, 2 * np.array([*FAMILIES[family].luts.values()]))
    )[0]
    return dict(zip(kinds, np.maximum(prices, 0).round(2).tolist()))


def row(family, stages):
    planned, found = (Cost.total(stage[n] for stage in stages) for n in (2, 3))
    pairs = ((getattr(found, name), getattr(planned, name)) for name in RESOURCES)
    error = sum(abs(stage[2].lut - stage[3].lut) for stage in stages) / found.lut
    return family, len(stages), *(f"{a:,.0f} ({b:,.0f})" for a, b in pairs), f"{error:.0%}"


def main(work):
    sweeps = {name: list(sweep(name, seed, work)) for seed, name in enumerate(FAMILIES)}
    header = "Family", "Stages", "LUT", "FF", "DSP", "Block RAMs", "LUT error of a stage"
    table(header, (row(*item) for item in sweeps.items()))
    for family, stages in sweeps.items():
        print(family, fitted(family, stages))
