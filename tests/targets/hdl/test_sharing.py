"""Layers that share a multiplier give the same bits, at the planned interval and latency."""

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.dataflow.turns import Turn
from tests.support.layers import VAST, layers
from tests.support.targets import check_verilog, save_graph, simulate

# A layer that sets the interval, and then a depthwise one and two small ones.
TAPERING = (4, 4, 2), (4, 3, 1), (0, 3, 2), (3, 1, 1), (2, 1, 1)


def test_slots_and_cycles_are_inverses():
    turn = Turn(period=5, start=2, length=2)
    assert turn.cycles(np.arange(-2, 4)).tolist() == [-3, -2, 2, 3, 7, 8]
    assert turn.slots(np.arange(1, 9)).tolist() == [0, 0, 1, 2, 2, 2, 2, 3]


@pytest.mark.parametrize(
    ("family", "clock", "codes", "ii", "multipliers"),
    [("xc7", 100, (0, 255), 1152, 2), ("ice40", 24, (-128, 127), 800, 3)],
)
def test_small_layers_share_a_multiplier(family, clock, codes, ii, multipliers, tmp_path):
    path = save_graph(layers(*TAPERING, codes=codes), tmp_path)
    design = check_verilog(path, ii, part=family, parts=VAST, clock=clock)
    assert design["multipliers"] == design["estimate"]["dsp"] == multipliers
    outcome = simulate(tmp_path / "verilog", "icarus", stimuli(read_hwx(path), 4))
    assert outcome.finished[0] - outcome.started == design["latency_cycles"]
    assert outcome.finished[-1] - outcome.finished[-2] == design["ii_cycles"] <= ii


@pytest.mark.parametrize(
    "options", [{"latency": 10**6}, {"clock": 200}, {"layers": {"layer*": {"multipliers": "dsp"}}}]
)
def test_a_latency_a_fast_clock_or_a_config_keeps_multipliers_apart(options, tmp_path):
    path = save_graph(layers(*TAPERING), tmp_path)
    design = hwexport.verilog(path, tmp_path / "out", ii=1152, part="xc7", parts=VAST, **options)
    assert design["multipliers"] == 4
