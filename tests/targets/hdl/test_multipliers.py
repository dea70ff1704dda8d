"""Every way to build a product gives the reference's bits, at the ends of its operands' ranges."""

import itertools

import numpy as np
import pytest

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.targets.hdl.dataflow.stages.rescale import thresholds
from hwexport.targets.hdl.devices.families import FAMILIES
from hwexport.targets.hdl.rtl.products import SharedDsp
from tests.support.layers import VAST, layers
from tests.support.targets import check_verilog, save_graph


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


def test_a_layer_too_large_for_the_dsps_shares_them_with_luts(tmp_path):
    graph = layers((16,), (4, 1, 1), codes=(-128, 127))
    part = {"own": VAST["xc7"] | {"dsp": 3}}
    design = check_verilog(save_graph(graph, tmp_path), 4, part="own", parts=part)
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
