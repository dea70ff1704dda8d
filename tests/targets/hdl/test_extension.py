"""A new pointwise primitive is one rule, and a new FPGA family is one entry."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from hwexport import InputError
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Pointwise
from hwexport.targets.hdl.chip_planning import plan_any
from hwexport.targets.hdl.dataflow.stages.elements import POINTWISE_RULES
from hwexport.targets.hdl.devices.families import ECP5, FAMILIES, ICE40
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.rtl.arithmetic import low_bits
from hwexport.targets.hdl.toolchain.routing import router
from hwexport.targets.hdl.toolchain.synthesis import yosys_commands


@dataclass(frozen=True, eq=False)
class LowNibble(Pointwise):
    def infer(self, *shapes):
        return shapes[0]

    def evaluate(self, *arrays):
        return np.asarray(arrays[0] & 15)

    def prove(self, *operands):
        return Bounds.of(0, 15)


@pytest.mark.parametrize("ii", [1, 4])
def test_one_rule_serves_unrolled_and_folded_designs(ii, monkeypatch):
    builder = Builder(integer=True)
    x = Value((4,), Bounds.of(-128, 127).per_channel((4,)))
    graph = builder.finish([x], [builder.add(LowNibble(), x)])
    with pytest.raises(NotImplementedError, match="no rule for LowNibble"):
        plan_any(graph, Request(ii=ii))

    lanes = []

    def rule(context, node, operands):
        lanes.append(len(operands[0]))
        return [low_bits(context.dp, lane, 4) for lane in operands[0]]

    monkeypatch.setitem(POINTWISE_RULES.rows, LowNibble, rule)
    assert plan_any(graph, Request(ii=ii)).cost.ff >= 16 // ii
    assert min(lanes) == 4 // ii  # faster designs are tried too


def test_one_entry_describes_a_family(monkeypatch):
    family = replace(
        ECP5,
        name="toy",
        grades={"a": 1.0, "b": 2.0},
        ordering_codes=(r"(?:/(?P<grade>\w))?",),
        yosys="synth_toy",
        nextpnr=None,
    )
    monkeypatch.setitem(FAMILIES, "toy", family)
    part = find_part("toy1/b", {"toy1": {"family": "toy", "lut": 900, "dsp": 1, "bram": 2}})
    assert part.fabric(100).delays.lut == ECP5.delays.lut / 2
    assert yosys_commands(part.family, "core") == ["synth_toy -top core"]
    with pytest.raises(InputError, match="nextpnr cannot route toy1/b"):
        router(part)


def test_tools_get_each_familys_own_names():
    assert yosys_commands(ICE40, "core")[-1] == "synth_ice40 -dsp -top core"
    assert yosys_commands(ICE40, "core", has_dsps=False)[-1] == "synth_ice40 -top core"
    names = [find_part(name).vivado_name for name in ("xc7z010", "xczu3eg", "xck26", "lfe5u-12f")]
    assert names == ["xc7z010clg400-1", "xczu3eg-sbva484-1-e", "xck26-sfvc784-2LV-c", None]


def test_listing_parts_does_not_load_amaranth():
    code = "import sys, hwexport.targets.hdl.devices.parts; sys.exit('amaranth' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
