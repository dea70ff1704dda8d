import os
import re
import subprocess
import sys

import numpy as np
import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Reduce
from hwexport.sim.ports import StreamPort
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.support.builder import Net
from tests.support.cases import CASES
from tests.support.commands import small_cnn
from tests.support.layers import layers
from tests.support.targets import check_both, save_graph, simulate


def test_two_cores_pass_lint_side_by_side(tmp_path):
    for top in "left", "right":
        hwexport.verilog(small_cnn(tmp_path), tmp_path / top, top=top)
    sources = sorted(tmp_path.glob("*/rtl/*.v"))
    modules = re.findall(r"^module (\w+)", "".join(path.read_text() for path in sources), re.M)
    assert all(re.match("(left|right)(_|$)", name) for name in modules)
    assert "left_conv_Conv_0" in modules
    for line in (
        ["verilator", "--lint-only", "--top-module", "left"],
        ["iverilog", "-g2005", "-t", "null"],
    ):
        done = locate.run([*line, *sources])
        assert done.returncode == 0
        assert "warning" not in done.stdout.lower()


@pytest.mark.parametrize("ii", [700, 20000])
def test_a_long_skip_keeps_the_interval(ii, tmp_path):
    g = Net()
    report = hwexport.verilog(
        g.save(CASES["long_skip"](g), tmp_path), tmp_path / "out", ii=ii, verify=True
    )
    assert report["verify"]["passed"]
    assert report["verify"]["ii_cycles"] == report["ii_cycles"] <= ii
    assert report["verify"]["latency_cycles"] == report["latency_cycles"]


def test_a_maximum_sees_candidates_below_its_own_range(tmp_path):
    builder = Builder(integer=True)
    x = Value((3, 4), Bounds.of(0, 7).per_channel((4,)))
    constants = np.array([0, -1000, -993, -70000]), np.array(0), np.array(-(10**6)), np.array(10**6)
    peak = builder.add(Reduce("max", 1), builder.add(Rescale((np.array(1),), *constants), x))
    assert peak.bounds.bits == 3
    check_both(save_graph(builder.finish([x], [peak]), tmp_path))


def test_a_code_outside_a_ports_range_saturates(tmp_path):
    g = Net()
    hwexport.verilog(
        g.save(g.op("Neg", g.input(4)), tmp_path), tmp_path / "out", input_format="int3"
    )
    _, export = open_export(tmp_path / "out")
    (codes,) = simulate(export.path, "icarus", [np.array([[-8, -4, 3, 7]])]).outputs
    assert export.model.outputs[0].decode(codes).tolist() == [[4, 4, -3, -3]]


def test_elements_lie_lowest_first_in_whole_bytes():
    port = StreamPort("s_axis_x", beats=2, lanes=3, element_bits=4, signed=True)
    data = port.pack(np.array([[1, -2, 3, -8, 7, 0]]))
    assert data.tolist() == [[0xE1, 0x03], [0x78, 0x00]]
    assert port.unpack(data).tolist() == [[1, -2, 3, -8, 7, 0]]


def test_a_limit_on_address_space_and_a_cache_that_cannot_be_written(tmp_path):
    g = Net()
    line = "prlimit", "--as=4000000000", sys.executable, "-m", "hwexport", "verilog"
    env = os.environ | {"XDG_CACHE_HOME": "/proc/none"}
    path = g.save(g.dense(g.input(2), 2, 2), tmp_path)
    subprocess.run([*line, path, "-o", tmp_path / "out"], env=env, check=True)
    assert "endmodule" in (tmp_path / "out/rtl/model.v").read_text()


@pytest.mark.parametrize("ii", [1, 150])
def test_registered_enables_keep_the_bits_and_the_predicted_cycles(ii, tmp_path):
    graph = layers((3, 3, 2), (3, 3, 1), (2, 1, 1), weights=(-8, 7))
    out = tmp_path / "out"
    report = hwexport.verilog(save_graph(graph, tmp_path), out, ii=ii, clock=200)
    assert re.search(r"max_fanout.*reg s1_moves", (out / "rtl/graph.v").read_text())
    verdict = hwexport.verify(out, on="icarus")
    assert verdict["passed"]
    assert [verdict[k] - report[k] for k in ("ii_cycles", "latency_cycles")] == [0, 0]
