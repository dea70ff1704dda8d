"""Designs between one pixel a cycle and one sample a cycle, and the planner across that range."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.config.gathering import gather
from hwexport.ir.graph import Builder
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.pointwise import Binary, Constant, Rescale
from hwexport.ir.ops.reductions import Conv, Reduce
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.chip_planning import plan_any
from hwexport.targets.hdl.dataflow import beats, moves
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.obstacles import obstacle
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.tools import locate
from tests.hunt.cost import check_cost
from tests.support.builder import Net
from tests.support.commands import command, report
from tests.support.layers import layers
from tests.support.long_axes import FOLDED, long_graph, source
from tests.support.planting import plant
from tests.support.targets import check_verilog, save_graph, simulate

NARROW = {"codes": (0, 15), "weights": (-8, 7)}
CNN = layers((4, 6, 1), (2, 3, 1), (2, 1, 1), **NARROW)
STRIDED = layers((4, 6, 1), (2, 3, 1), (2, 1, 2), **NARROW)
"""Unrolled, it leaves out the three quarters of its first layer that the second skips."""
MLP = layers((10,), (10, 1, 1), (3, 1, 1), codes=(0, 63), weights=(-32, 31))


def planned(graph, **options):
    return plan_any(graph, gather(VerilogOptions, options).request())


def area(design):
    return Budget(VerilogOptions().request().fabric.family, None).area(design.cost)


def verified(graph, folder, **options):
    """Exports it, and checks its bits, its interval and its latency."""
    design = hwexport.verilog(save_graph(graph, folder), folder / "out", **options)
    verdict = hwexport.verify(folder / "out", on="icarus", samples=4)
    assert verdict["passed"], verdict
    assert verdict["ii_cycles"] == design["ii_cycles"] <= options["ii"]
    assert verdict["latency_cycles"] == design["latency_cycles"]
    return design


def lanes_of(design):
    return [stage["lanes"] for stage in design["stages"] if stage.get("lanes")]


@pytest.mark.parametrize("seed", [1, 2, 3, 5, 17, 19, 33, 46])
def test_wide_beats_are_bit_exact_under_stalls(seed, tmp_path):
    graph, ii = long_graph(seed)
    asked = {"ii": ii, "layers": FOLDED, "clock": (50, 200)[seed % 2]}
    design = check_verilog(save_graph(graph, tmp_path), **asked)
    assert design["ii_cycles"] <= ii
    check_cost(graph, design, asked)


@pytest.mark.parametrize(
    ("codes", "window", "rounding", "ii", "lanes"),
    [
        ((-32, 31), (), "floor", 10, {"pixels": 1, "bits": 3}),
        ((0, 100), (WindowAxis(3, 1, 1, 1, 1),), "even", 20, {"pixels": 1, "bits": 2}),
        ((-3, 9), (WindowAxis(2, 2, 1, 1, 0),), "floor", 15, {"pixels": 1, "bits": 1}),
    ],
)
def test_a_digit_serial_layer_keeps_its_bits_and_its_cycles(
    codes, window, rounding, ii, lanes, tmp_path
):
    b = Builder(integer=True)
    numbers = np.random.default_rng(0)
    x = source(5, 12, lo=codes[0], hi=codes[1])
    weights = numbers.integers(-31, 32, (4, window[0].kernel if window else 1, 12))
    y = b.add(Conv(weights, window, pad_value=-2 * (codes[0] < 0)), x, origin=("layer",))
    constants = numbers.integers(-500, 500, 4), np.array([3, 4, 5, 4]), np.array(-900), np.array(99)
    y = b.add(Rescale((np.array([1, 2, 3, -1]),), *constants, rounding), y, origin=("layer",))
    fabric = {"*": {"multipliers": "fabric"}}
    clock = 200 if window else 50
    design = verified(b.finish([x], [y]), tmp_path, ii=ii, clock=clock, layers=fabric)
    assert lanes_of(design) == [lanes]
    assert (design["multipliers"], design["unrolled_macs"]) == (0, y.rows * weights.size)


def test_a_tile_has_several_pixels(tmp_path):
    design = verified(CNN, tmp_path, ii=8)
    assert lanes_of(design)[0] == {"pixels": 3, "bits": 4}


def test_an_endless_signal_can_have_several_steps_a_beat(tmp_path):
    g = Net()
    x = g.relu(g.conv(g.input(1, 12), 1, 2, (3,), dilations=[4], pads=[8, 0]))
    path = g.save(g.conv(x, 2, 1, (2,), pads=[1, 0]), tmp_path)
    options = {"calib": g.draw(8), "bits": 4, "continuous": "x:2", "layers": FOLDED}
    design = hwexport.verilog(path, tmp_path / "out", ii=4, **options)
    assert [x["pixels"] for x in lanes_of(design)] == [3, 3]
    verdict = hwexport.verify(tmp_path / "out", on="icarus", samples=5)
    assert (verdict["passed"], verdict["ii_cycles"]) == (True, 4)


@pytest.mark.parametrize("graph", [CNN, STRIDED, MLP], ids=["cnn", "strided", "mlp"])
def test_a_looser_request_never_costs_more(graph):
    intervals = [*range(1, 14), 17, 24, 31, 48, 100, 500]
    designs = [planned(graph, ii=ii) for ii in intervals]
    assert all(design.interval <= ii for design, ii in zip(designs, intervals))
    areas = list(map(area, designs))
    assert areas == sorted(areas, reverse=True)
    assert graph is STRIDED or areas[intervals.index(8)] < 0.7 * areas[0]


def test_a_looser_request_never_fails():
    """The part holds the unrolled design only just, and has no room for FIFOs or adapters."""
    graph = layers((3,), (2, 1, 1), **NARROW)
    luts = round(planned(graph, ii=1).cost.lut / 0.8) + 1
    own = {"tight": {"family": "xc7", "lut": luts, "ff": 999, "dsp": 0, "bram": 0}}
    assert all(planned(graph, ii=ii, part="tight", parts=own).interval <= ii for ii in range(1, 8))


def test_a_clock_too_fast_for_block_rams_fails_no_looser_request():
    graph = layers((3,), (2, 1, 1), **NARROW)
    assert [planned(graph, ii=ii, part="ice40up5k", clock=400).interval for ii in (1, 2)] == [1, 1]


def test_a_short_latency_is_met_by_unrolling():
    unrolled = planned(MLP, ii=1)
    design = planned(MLP, ii=40, latency=unrolled.latency)
    assert isinstance(design, Unrolled)
    assert (design.latency, design.cost) == (unrolled.latency, unrolled.cost)
    assert area(planned(MLP, ii=40, latency=100)) < area(design)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"parts": {"p": {"like": "ice40hx1k"}}, "part": "p"}, "LUTs"),
        ({"layers": {"layer0": {"multipliers": "dsp"}}}, "24 position.*the config folds it"),
    ],
)
def test_the_nearest_interval_is_the_least_that_works(asked, cause):
    with pytest.raises(hwexport.TargetError, match=cause) as error:
        planned(CNN, ii=2, **asked)
    nearest = int(re.search(r"works is --ii (\d+)", str(error.value))[1])
    assert planned(CNN, ii=nearest, **asked).interval <= nearest
    with pytest.raises(hwexport.TargetError, match=f"works is --ii {nearest}"):
        planned(CNN, ii=nearest - 1, **asked)


def long_axis(kind, length=2000):
    b = Builder(integer=True)
    b.origin = ("filter",)
    x = source(1, length, lo=-(2**15), hi=2**15 - 1)
    late, early = (b.add(Take(1, np.arange(length - 1) + n), x) for n in (1, 0))
    if kind == "shift":
        late = x
        early = b.add(Concat(1), b.add(Constant(np.array(0), (1, 1))), early)
    elif kind == "flip":
        early = b.add(Take(1, np.arange(length - 1, 0, -1)), x)
    factors = np.array(133437), np.array(-129434)
    y = b.add(Rescale(factors, *map(np.array, (0, 18, -(2**15), 2**15 - 1))), late, early)
    if kind == "energy":
        y = b.add(Reduce("sum", 1), b.add(Binary("multiply"), y, y))
    return b.finish([x], [y])


@pytest.mark.parametrize("kind", ["slice", "shift", "flip", "energy"])
@pytest.mark.parametrize(("ii", "lanes"), [(None, 20), (251, 8), (700, 4), (2000, 1)])
def test_a_long_axis_takes_only_the_lanes_that_it_needs(kind, ii, lanes):
    design = planned(long_axis(kind), ii=ii)
    assert design.cost.dsp <= 3 * lanes
    assert max(stage.output.lanes for stage in design.network.stages) <= 5 * lanes
    assert design.cost.lut < 500 + 400 * lanes


def test_a_port_of_prime_length_has_a_partial_beat(tmp_path):
    design = verified(long_axis("slice", 150), tmp_path, ii=40)
    assert design["estimate"]["dsp"] <= 10
    assert re.search(r"m_axis_y0_tkeep", (tmp_path / "out/rtl/graph.v").read_text())


def test_the_hunts_bound_catches_a_lane_for_each_element(monkeypatch):
    graph = long_axis("slice", 150)

    def estimate():
        return {"estimate": vars(planned(graph, ii=40, layers=FOLDED).cost)}

    check_cost(graph, estimate(), {"ii": 40})
    plant(monkeypatch, beats.count_per_beat, "else ragged", "else even")
    monkeypatch.setattr(moves, "_LONG_LINE", 1000)
    with pytest.raises(AssertionError, match="absurd"):
        check_cost(graph, estimate(), {"ii": 40})


def test_plain_ports_serve_a_folded_design(tmp_path):
    b = Builder(integer=True)
    x, z = source(6, 2), source(6, 1)
    weights = np.random.default_rng(0).integers(-9, 9, (2, 3, 2))
    y = b.add(Conv(weights, (WindowAxis(3, 1, 1, 1, 1),)), x, origin=("layer",))
    outputs = b.add(Binary("max"), y, z), b.add(Constant(np.arange(2), (2,))), z
    design = verified(b.finish([x, z], outputs), tmp_path, ii=18, interface="plain", layers=FOLDED)
    out = tmp_path / "out"
    finished = simulate(out, "icarus", stimuli(read_hwx(tmp_path / "graph.hwx"), 6)).finished
    assert set(np.diff(finished)) == {design["ii_cycles"]} != {1}
    assert "tready" not in (out / "rtl/graph.v").read_text().split("module graph(")[1].split(";")[0]
    assert f"at least {design['ii_cycles']} cycle(s) apart" in (out / "README.md").read_text()
    sources = "../tb/graph_tb.v", *(path.name for path in out.glob("rtl/*.v"))
    assert locate.run(["iverilog", "-o", "../bench", *sources], out / "rtl").returncode == 0
    assert "PASS" in locate.run(["vvp", "../bench"], out / "rtl").stdout
    bench = subprocess.run([sys.executable, out / "tb/test_graph.py"], capture_output=True)
    assert bench.returncode == 0


def test_a_ladder_shows_what_each_export_would_cost(here):
    path = save_graph(CNN, here).rename("a<b>&.hwx")
    found = report("ladder", path, "--part", "ice40hx1k", "--ii", "24,1,96", "-o", "plot.svg")
    refused, *steps = found["steps"]
    assert "--ii 1 cannot be met" in refused["refusal"]
    assert [step["ii"] for step in steps] == [24, 96]
    exported = hwexport.verilog(path, "out", part="ice40hx1k", ii=96)
    assert steps[1]["estimate"] == exported["estimate"]
    plot = ElementTree.parse("plot.svg")
    assert plot.findtext("{*}title") == "a<b>&: cost against speed"
    fast, slow = ((float(x.get("cx")), float(x.get("cy"))) for x in plot.findall("{*}circle"))
    assert fast[0] > slow[0] and fast[1] < slow[1]


def test_a_ladder_chooses_its_own_steps(here):
    text = command("ladder", save_graph(MLP, here), "--part", "xc7z020").stdout
    assert re.findall(r"(?m)^ *(\d+) .*#$", text)[:4] == ["1", "2", "4", "8"]
    assert (here / "graph_ladder.svg").exists()
    for wrong in {"ii": [0]}, {"ii": "1,2"}, {"output": "plot.png"}:
        with pytest.raises(hwexport.InputError):
            hwexport.ladder("graph.hwx", **wrong)


def test_a_long_stride_needs_no_cycle_for_each_pixel_and_only_a_config_is_blamed(tmp_path):
    """An output pixel has 50 cycles, which multipliers would need 64 of to read its inputs."""
    graph = layers((1, 128, 1), (2, 1, 64))
    assert obstacle(IntervalSearch(graph, Request()), 100) is None
    path = save_graph(graph, tmp_path)
    assert check_verilog(path, 100, layers={"layer0": {"ii": 100}})["ii_cycles"] <= 100
    with pytest.raises(hwexport.TargetError, match="with the config's choices, 'layer0' takes 128"):
        hwexport.verilog(path, tmp_path / "out", ii=100, layers={"layer0": {"ii": 128}})
