"""What the planner chooses and refuses. Nothing here is elaborated or simulated."""

import re

import pytest

from hwexport import InputError, TargetError
from hwexport.config.gathering import gather
from hwexport.ir.cost import macs
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.planner import plan
from hwexport.targets.hdl.options import VerilogOptions
from tests.support.layers import layers

CNN = layers((16, 16, 3), (12, 3, 1), (0, 3, 2), (20, 1, 1), (24, 3, 1))
MLP = layers((200,), (48, 1, 1), (48, 1, 1), (10, 1, 1))
IN_DSPS = {"*": {"multipliers": "dsp"}}
"""It rules out adder graphs, which for these layers take seconds to solve."""


def planned(graph, **options):
    return plan(graph, gather(VerilogOptions, options).request())


def refusal(graph, **options):
    with pytest.raises(TargetError) as error:
        planned(graph, **options)
    return str(error.value)


def advice(message):
    flag, value = re.search(r"nearest that works is --(\w+) ([\w-]+(?:\.\d+)?)", message).groups()
    return {flag: {"part": str, "fps": float}.get(flag, int)(value)}


def stage_of(design, layer):
    return next(s for s in design.network.stages if s.label == layer and s.kind == "conv")


@pytest.mark.parametrize("ii", [768, 2400, 7000])
def test_multipliers_stay_busy(ii):
    design = planned(CNN, ii=ii, layers=IN_DSPS)
    assert design.interval <= ii
    assert sum(map(macs, CNN.nodes)) / (design.multipliers * design.interval) > 0.85


def test_fps_is_an_interval_at_the_clock():
    assert planned(CNN, fps=10_000, clock=50).multipliers == planned(CNN, ii=5000).multipliers


@pytest.mark.parametrize("name", ["xc7s15", "lfe5u-12f", "ice40up5k", "ice40hx8k"])
def test_a_part_alone_gives_the_fastest_design_that_fits(name):
    design = planned(CNN, part=name, clock=24)
    part = find_part(name)
    assert design.cost.lut < part.lut
    assert design.cost.dsp <= part.dsp
    assert design.cost.bram <= part.bram
    assert "cannot be met" in refusal(CNN, part=name, clock=24, ii=design.interval * 3 // 4)


@pytest.mark.parametrize(
    ("graph", "asked", "told"),
    [
        (CNN, {"ii": 100, "layers": IN_DSPS}, ["'layer0' has 256 position"]),
        (CNN, {"ii": 300, "part": "ice40up5k"}, ["8 DSPs", "'layer3' 922"]),
        (CNN, {"fps": 5e4, "part": "lfe5u-12f"}, ["--fps 50000", "LUTs ('layer3'", "12,096"]),
        (CNN, {"latency": 50, "layers": IN_DSPS}, ["--latency 50", "'layer0'"]),
        (MLP, {"latency": 60, "part": "xc7s15"}, ["--latency 60", "LUTs", "'layer0'"]),
        (MLP, {"part": "ice40hx1k"}, ["at any speed", "block RAMs ('layer0'", "has 16"]),
        (MLP, {"ii": 500, "layers": {"layer1": {"ii": 3000}}}, ["'layer1' takes 2,304 cycles"]),
    ],
)
def test_a_refusal_names_the_cause_and_a_request_that_works(graph, asked, told):
    message = refusal(graph, **asked)
    assert [part for part in told if part not in message] == [], message
    assert planned(graph, **asked | advice(message)).multipliers


def test_latency_buys_lanes_only_as_needed():
    easy = planned(MLP, ii=600)
    tight = planned(MLP, ii=600, latency=900)
    assert tight.latency <= 900 < easy.latency
    assert easy.multipliers < tight.multipliers < planned(MLP, ii=300).multipliers


def test_a_faster_clock_makes_deeper_pipelines():
    same = {"ii": 600, "part": "xc7z020", "layers": {"*": {"output_lanes": 2, "input_lanes": 16}}}
    slow, fast = (planned(MLP, clock=mhz, **same) for mhz in (40, 200))
    assert slow.latency + 10 < fast.latency
    assert slow.cost.ff < fast.cost.ff
    assert max(stage.estimate.slowest for stage in fast.network.stages) < 5
    skids = [sum(s.registers_ready for s in design.network.stages) for design in (slow, fast)]
    assert skids[0] < skids[1]
    assert planned(MLP, clock=1e-5, **same).latency <= slow.latency
    assert "--clock 900" in refusal(MLP, part="xc7z020", clock=900)


def test_memories_move_to_luts_when_block_ram_is_short():
    own = {"scarce": {"like": "xc7z020", "bram": 2}}
    roomy, scarce = (planned(MLP, ii=4000, part=n, parts=own).cost for n in ("xc7z020", "scarce"))
    assert scarce.bram <= 2 < roomy.bram
    assert scarce.lut > roomy.lut


def test_weights_are_stored_at_their_width():
    design = planned(layers((64,), (64, 1, 1), weights=(-4, 3)), ii=4096)
    assert [(m.depth, m.width) for m in stage_of(design, "layer0").memories][:1] == [(4096, 3)]


def test_a_config_overrides_each_choice():
    own = {"output_lanes": 5, "input_lanes": 7, "multipliers": "fabric", "weight_memory": "block"}
    tables = {"layer*": {"buffer_memory": "block"}, "layer3": own, "layer0": {"ii": 1000}}
    design = planned(CNN, ii=20000, layers=tables)
    last = stage_of(design, "layer3")
    assert (last.fold.outputs, last.fold.taps * last.fold.inputs, last.cost.dsp) == (5, 7, 0)
    assert [layout.block for layout in last.layouts.values()] == [True, True]
    assert stage_of(design, "layer0").cycles <= 1000 < stage_of(design, "layer2").cycles


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        ({"part": "xc7z02"}, "closest names are xc7z020"),
        ({"part": "lfe5u-85f-9"}, "speed grade"),
        ({"part": "a", "parts": {"a": {"family": "xc7"}}}, "either like, or family"),
        ({"part": "a", "parts": {"a": {"like": "xc7z020", "luts": 1}}}, "Try lut"),
        ({"ii": 9, "fps": 9}, "Give one"),
        ({"clock": 0}, "--clock cannot be"),
        ({"layers": {"layr0": {"ii": 5}}}, "'layer0'"),
        ({"layers": {"layer1": {"input_lanes": 2}}}, "cannot have input_lanes = 2"),
    ],
)
def test_a_bad_request_is_explained(asked, told):
    with pytest.raises(InputError, match=told):
        planned(CNN, **asked)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("XC7Z020CLG484-2", "xc7z020clg484-2"),
        ("XC7Z020-1CLG400C", "xc7z020clg400-1"),
        ("XC7A35T-L1CSG324I", "xc7a35ticsg324-1L"),
        ("xc7a35ticsg324-1L", "xc7a35ticsg324-1L"),
        ("XC7K325T-2FFG900I", "xc7k325tffg900-2"),
        ("xczu9eg-ffvb1156-2-e", "xczu9eg-ffvb1156-2-e"),
        ("XCZU3EG-1SBVA484I", "xczu3eg-sbva484-1-i"),
        ("XCVU9P-L2FLGA2104E", "xcvu9p-flga2104-2L-e"),
        ("XCK26-SFVC784-2LV-I", "xck26-sfvc784-2LV-i"),
    ],
)
def test_an_ordering_code_gives_vivados_name(code, name):
    assert find_part(code).vivado_name == name


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("LFE5U-85F-8BG756C", "--85k --package CABGA756 --speed 8"),
        ("LFE5U-25F-6MG285I", "--25k --package CSFBGA285 --speed 6"),
        ("lfe5u-45f", "--45k --package CABGA381 --speed 6"),
        ("ice40-up5k-sg48", "--up5k --package sg48"),
        ("iCE40UP5K-UWG30ITR50", "--up5k --package uwg30"),
        ("GW1NR-LV9QN88PC6/I5", "--device GW1NR-LV9QN88PC6/I5 --vopt family=GW1N-9C"),
        ("GW1N-LV9LQ100C7/I6", "--device GW1N-LV9LQ100C7/I6 --vopt family=GW1N-9C"),
        ("gw1nr-9c", "--device GW1NR-LV9QN88PC5/I4 --vopt family=GW1N-9C"),
        ("gw1nr-9-c6", "--device GW1NR-LV9QN88PC6/I5 --vopt family=GW1N-9C"),
    ],
)
def test_an_ordering_code_gives_nextpnr_its_package_and_grade(code, options):
    part = find_part(code)
    assert " ".join(part.family.nextpnr.part_options(part)) == options


def test_options_that_fit_are_found_where_no_single_swap_helps():
    """Saving a DSP takes more LUTs than are left, until another piece moves to block RAM."""
    part = find_part("own", {"own": {"family": "xc7", "lut": 125, "dsp": 99, "bram": 1}})
    arithmetic = [(Cost(dsp=100), 0), (Cost(lut=100, dsp=99), 0)]
    memory = [(Cost(lut=100), 0), (Cost(bram=1), 0)]
    assert Budget(part.family, part).pick([arithmetic, memory], Cost()) == [1, 1]
