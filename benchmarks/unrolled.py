"""Our unrolled designs beside alkaid's, through one Yosys flow with no DSPs."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

import hwexport
from benchmarks import peers
from benchmarks.common import model_folder, table
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.reductions import Conv
from hwexport.targets.hdl.devices.families import XC7
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.hdl.toolchain import routing, synthesis
from hwexport.targets.table import open_export
from tests.support.targets import save_graph

LATENCIES = {"matrix8": 4, "matrix16": 4, "matrix32": 4, "jet_logits_qonnx": 9}
FRESH = {  # inputs, outputs, the bits of inputs and of weights, and the share of weights kept
    "12x6, 10 by 6 bits": (12, 6, 10, 6, 1),
    "24x10, 4 by 4 bits": (24, 10, 4, 4, 1),
    "20x12, 8 by 8 bits, 70% zeros": (20, 12, 8, 8, 0.3),
}
ROUTED = "matrix16"
PART = "lfe5u-85f-6"


def prepare(name, work):
    work.mkdir(exist_ok=True)
    if name in LATENCIES:
        hwexport.quantize(model_folder(name) / "model.onnx", work / "graph.hwx")
        return work / "graph.hwx"
    inputs, outputs, bits, weight_bits, kept = FRESH.get(name, (64, 64, 8, 8, 1))
    generator = np.random.default_rng(1)
    size = (outputs, 1, inputs)
    weights = generator.integers(-1 << weight_bits - 1, 1 << weight_bits - 1, size)
    x = Value((inputs,), Bounds.of(-1 << bits - 1, (1 << bits - 1) - 1).per_channel((inputs,)))
    b = Builder(integer=True)
    op = Conv(weights * (generator.random(size) < kept))
    return save_graph(b.finish([x], [b.add(op, x)]), work)


def ours(model, latency, *options):
    """The export, its adders and the seconds that the command took."""
    out = model.with_name("ours")
    start = time.perf_counter()
    flags = "--ii", "1", "--interface", "plain", "--latency", str(latency), "--json", *options
    command = sys.executable, "-m", "hwexport", "verilog", model, "-o", out, *flags
    design = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return out, design["adders"], time.perf_counter() - start


def theirs(model, latency):
    """The Verilog of the setting that alkaid itself finds cheapest, and its adders."""
    folders = {n: model.with_name(f"alkaid{n}") for n in (-1, 2)}
    for n, folder in folders.items():
        peers.run("alkaid_design", model, folder, latency, n)
    best = min(
        folders.values(), key=lambda f: json.loads((f / "metadata.json").read_text())["cost"]
    )
    shutil.copytree(best / "src" / "static", best / "src", dirs_exist_ok=True)
    adders = sum(path.read_text().count("shift_adder #") for path in best.glob("src/logic*.v"))
    return best / "src", adders


def cells(folder, top):
    mapped = synthesis.synthesise(folder, top, XC7, lambda phase: None)[top]
    assert not mapped.cost.dsp
    return mapped.cost.lut, mapped.cost.ff, mapped.cells.get("CARRY4", 0)


def check(name, out, latency):
    if name in LATENCIES:
        found = hwexport.run(out, model_folder(name) / "test.npz").values()
        for ys, expected in zip(found, np.load(model_folder(name) / "expected.npz").values()):
            np.testing.assert_array_equal(ys, expected)
    verdict = hwexport.verify(out, samples=200)
    assert (verdict["passed"], verdict["ii_cycles"], verdict["latency_cycles"]) == (
        True,
        1,
        latency,
    )


def row(name, work):
    model = prepare(name, work)
    latency = LATENCIES.get(name, 4)
    (out, adders, seconds) = ours(model, latency)
    (peer, peer_adders) = theirs(model, latency)
    check(name, out, latency)
    a = cells(out / "rtl", "graph")
    b = cells(peer, "peer")
    pairs = *zip(a, b), (adders, peer_adders)
    figures = (f"{x:,.0f} ({y:,.0f})" for x, y in pairs)
    return name, latency, *figures, f"{1 - a[0] / b[0]:.0%}", f"{seconds:.0f}"


def clocks(work):
    """alkaid's design gets our ports, so that one harness times both."""
    model = prepare(ROUTED, work)
    part = find_part(PART, {})
    out = ours(model, 4, "--part", PART)[0]
    peer = theirs(model, 4)[0]
    _, export = open_export(out)
    core = core_of(export)
    (i,) = core.inputs
    (o,) = core.outputs
    o = replace(o, element_bits=20)
    (peer / "core.v").write_text(
        f"module core(input aclk, aresetn, {i.prefix}_tvalid, output {o.prefix}_tvalid,\n"
        f"  input [{i.pins['tdata'] - 1}:0] {i.prefix}_tdata,\n"
        f"  output [{o.pins['tdata'] - 1}:0] {o.prefix}_tdata);\n"
        f"  assign {o.prefix}_tvalid = 1;\n"
        f"  peer p(aclk, {i.prefix}_tdata, {o.prefix}_tdata);\nendmodule\n"
    )
    top, text = routing.harness("core", [i], [o])
    (peer / f"{top}.v").write_text(text)
    synthesis.synthesise(peer, top, part.family, lambda phase: None, separate=["core"])
    routed = routing.route(peer, part, 100, {}, lambda phase: None)
    return (
        ROUTED,
        PART,
        f"{hwexport.synth(out, route=True)['fmax_mhz']:.1f}",
        f"{routed.fmax_mhz:.1f}",
    )


def main(work):
    print("hwexport (alkaid)\n")
    header = "Model", "Latency", "LUT", "FF", "CARRY4", "Adders", "Fewer LUTs", "Export, s"
    table(header, (row(name, work / f"m{n}") for n, name in enumerate((*LATENCIES, *FRESH))))
    table(("Model", "Part", "hwexport, MHz", "alkaid, MHz"), [clocks(work / "routed")])
    seconds = ours(prepare("64x64", work / "large"), 4)[2]
    print(f"A 64x64 matrix of 8-bit weights exports in {seconds:.0f} s.\n")
