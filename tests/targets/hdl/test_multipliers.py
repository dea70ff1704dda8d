"""Every way to build a product gives the reference's bits, at the ends of its operands' ranges."""

import itertools

import numpy as np
import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.targets.hdl.dataflow.stages.rescale import thresholds
from hwexport.targets.hdl.devices.families import FAMILIES, Fabric
from hwexport.targets.hdl.rtl.cascades import Cascades
from hwexport.targets.hdl.rtl.products import SharedDsp
from tests.support.layers import VAST, layers
from tests.support.targets import check_verilog, save_graph
from tests.support.yosys import simulate_netlist


@pytest.mark.parametrize(
    ("family", "codes", "weights", "dsps"),
    [
        ("xc7", (0, 255), (-128, 127), 6),
        ("xcup", (-128, 127), (-128, 127), 6),
        ("xc7", (0, 15), (-8, 7), 4),
        ("xc7", (-8, 7), (0, 15), 4),
        ("ice40", (0, 15), (-8, 7), 6),
        ("ecp5", (0, 255), (-128, 127), 12),
        ("ice40", (0, 2**22), (-(2**15), 2**15 - 1), 24),
        ("xc7", (0, 1), (-1, 1), 0),
        ("ecp5", (-2, 1), (-2, 1), 0),
    ],
)
def test_twelve_multipliers_take_so_many_dsps(family, codes, weights, dsps, tmp_path):
    graph = layers((5,), (11, 1, 1), codes=codes, weights=weights, rescaled=False)
    lanes = {
        "layer0": {"output_lanes": 6, "input_lanes": 2, "multipliers": "dsp" if dsps else None}
    }
    design = check_verilog(save_graph(graph, tmp_path), 8, part=family, parts=VAST, layers=lanes)
    assert (design["multipliers"], design["estimate"]["dsp"]) == (12, dsps)


def _wide_layer(family, codes, weights, lanes, place, tmp_path, clock=100):
    """A dense layer of four steps, with `lanes` output lanes and input lanes."""
    outputs, inputs = lanes
    graph = layers((2 * inputs,), (2 * outputs, 1, 1), codes=codes, weights=weights, rescaled=False)
    own = {"layer0": {"output_lanes": outputs, "input_lanes": inputs, "multipliers": place}}
    path = save_graph(graph, tmp_path)
    return check_verilog(path, 4, part=family, parts=VAST, clock=clock, layers=own)


@pytest.mark.parametrize(
    ("family", "codes", "weights", "count", "mhz", "lengths"),
    [
        ("xcup", (0, 255), (-128, 127), 2, 100, [4, 4, 4, 4, 4]),
        ("xcup", (0, 255), (-127, 127), 2, 100, [7, 7, 6]),
        ("xcup", (0, 255), (-127, 127), 2, 500, [4, 4, 4, 4, 4]),
        ("xcup", (0, 15), (-8, 7), 3, 100, [7, 7, 6]),
        ("xcup", (0, 2**17 - 1), (-(2**26), 2**26 - 1), 1, 100, [7, 7, 6]),
        ("xc7", (0, 255), (-128, 127), 2, 100, []),
        ("xc7", (0, 2**18 - 1), (-128, 127), 1, 100, []),
        ("ecp5", (0, 255), (-128, 127), 1, 100, []),
    ],
)
def test_spare_bits_and_the_clock_limit_a_cascade(family, codes, weights, count, mhz, lengths):
    cascades = Cascades(SharedDsp(codes, weights), count, 20, Fabric(FAMILIES[family], mhz))
    assert list(map(len, cascades.runs)) == lengths


@pytest.mark.parametrize(
    ("family", "codes", "weights", "lanes", "place", "clock"),
    [
        ("xcup", (0, 255), (-128, 127), (3, 9), "dsp", 500),
        ("xcup", (-8, 7), (-8, 7), (4, 10), "dsp", 250),
        ("xcup", (-128, 127), (0, 31), (2, 7), "fabric", 500),
        ("xc7", (0, 15), (-8, 7), (2, 27), "fabric", 100),
    ],
)
def test_long_sums_hold_their_extremes(family, codes, weights, lanes, place, clock, tmp_path):
    _wide_layer(family, codes, weights, lanes, place, tmp_path, clock)


def test_the_netlist_of_cascaded_primitives_gives_the_same_bits(tmp_path):
    design = _wide_layer("xc7", (0, 15), (-8, 7), (3, 7), "dsp", tmp_path, clock=200)
    cells, bench = simulate_netlist(tmp_path / "verilog", "graph", "xilinx")
    assert cells["DSP48E1"] == design["estimate"]["dsp"] == 7
    assert "PASS" in bench.stdout, bench.stdout


@pytest.mark.parametrize(("place", "luts"), [("dsp", 14), ("fabric", 60)])
def test_a_multiplier_and_its_adder_take_few_luts_in_yosys(place, luts, tmp_path):
    """The limits include the stage's control."""
    design = _wide_layer("xcup", (0, 255), (-128, 127), (2, 16), place, tmp_path, clock=250)
    found = hwexport.synth(tmp_path / "verilog")
    assert found["lut"] <= luts * design["multipliers"]
    assert found["lut"] == pytest.approx(design["estimate"]["lut"], rel=0.2)
    assert found["dsp"] == design["estimate"]["dsp"]


def test_a_layer_too_large_for_the_dsps_shares_them_with_luts(tmp_path):
    graph = layers((64,), (16, 1, 1), codes=(-128, 127))
    part = {"own": VAST["xc7"] | {"dsp": 3}}
    design = check_verilog(save_graph(graph, tmp_path), 64, part="own", parts=part)
    assert design["multipliers"] == 16
    assert 0 < design["estimate"]["dsp"] <= 3


def test_packed_weights_are_their_bits_in_a_row():
    packing = SharedDsp((0, 7), (-4, 3))
    count = packing.capacity(FAMILIES["xc7"])
    pitch = packing.pitch
    weights = np.array(list(itertools.product(range(-4, 4), repeat=count)))
    fields = SharedDsp.stored(weights)
    places = pitch * np.arange(count)
    fields[:, :-1] &= (1 << pitch) - 1
    assert count == 4
    np.testing.assert_array_equal((fields << places).sum(1), (weights << places).sum(1))


@pytest.mark.parametrize("rounding", ["floor", "even"])
def test_thresholds_give_a_rescale_for_every_operand(rounding, tmp_path):
    x = Value((5,), Bounds.of(-40, 50).per_channel((5,)))
    constants = [700, -9000, 2**21, 5, 0], [12, 12, 20, 0, 12], -1, 3
    op = Rescale((np.array([300, -517, 0, 3, 1024]),), *map(np.array, constants), rounding)
    every = np.arange(-40, 51)[:, None]
    limits, falls = thresholds(op, x, range(4))
    np.testing.assert_array_equal(
        sum((every >= t) != falls for t in limits) - 1, op.evaluate(every)
    )
    builder = Builder(integer=True)
    design = check_verilog(save_graph(builder.finish([x], [builder.add(op, x)]), tmp_path), 5)
    assert design["estimate"]["dsp"] == 0
