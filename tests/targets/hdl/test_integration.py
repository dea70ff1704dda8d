"""The files that a hardware engineer gets, used as their README says."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hwexport
from hwexport.ir.interpreter import run
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.support.builder import Net
from tests.support.targets import with_channel_scales
from tests.support.yosys import run_bench

_HOST = """
#include <stdio.h>
#include "host/core_streams.h"
int main(void) {
  float x[core_s_axis_x_ELEMENTS], y[core_m_axis_y_ELEMENTS];
  uint8_t sent[core_s_axis_x_BYTES], received[core_m_axis_y_BYTES];
  if (!fread(x, sizeof x, 1, stdin) || !fread(received, sizeof received, 1, stdin)) return 1;
  core_pack(&core_s_axis_x, x, sent);
  core_unpack(&core_m_axis_y, received, y);
  return !fwrite(sent, sizeof sent, 1, stdout) || !fwrite(y, sizeof y, 1, stdout);
}
"""
# Stands in for a vendor's tool: it takes any command, and prints it.
_STAND_IN = "proc unknown args {puts $args}; set argc 0; source [lindex $argv 0]"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Its ports change the layout, have several lanes, and one has codes of under a byte."""
    g = Net()
    folder = tmp_path_factory.mktemp("integration")
    x = g.input(3, 4, 5)
    z = g.input(2, 2, 3, name="z")
    path = g.save(g.op("Sub", g.conv(x, 3, 2), z, out="y"), folder)
    formats = {"x": "int4*0.125", "z": "int8*0.01"}
    hwexport.verilog(path, folder / "out", ii=30, top="core", input_format=formats, clock=80)
    return folder / "out"


def sources(export):
    return sorted(export.glob("rtl/*.v"))


def spoiled(export, folder):
    copy = shutil.copytree(export, folder / "spoiled")
    *beats, last = (vectors := copy / "tb" / "core_m_axis_y.mem").read_text().split()
    vectors.write_text("\n".join([*beats, f"{int(last, 16) ^ 1:0{len(last)}x}"]))
    return copy


def test_the_verilog_bench_passes_and_can_fail(export, tmp_path):
    done = run_bench(export, "core", sources(export), "-g2005")
    assert (done.returncode, done.stdout.split(":")[0]) == (0, "PASS")
    done = run_bench(spoiled(export, tmp_path), "core", sources(export))
    assert done.returncode
    assert "sample 7, beat 11: expected" in done.stdout


def test_the_cocotb_bench_runs_by_itself_and_can_fail(export, tmp_path):
    for folder, status in (export, 0), (spoiled(export, tmp_path), 1):
        done = locate.run([sys.executable, folder / "tb" / "test_core.py"], cwd=tmp_path)
        assert done.returncode == status, done.stdout
        assert done.stdout.split()[-1] == ["PASS", "FAIL"][status]


@pytest.mark.parametrize("per_channel", [False, True])
def test_host_helpers_agree_with_the_reference(per_channel, export, tmp_path):
    if per_channel:
        saved = with_channel_scales(export / "model.hwx", tmp_path / "scaled.hwx")
        hwexport.verilog(saved, export := tmp_path / "out", ii=30, top="core")
    helper = runpy.run_path(export / "host" / "core_streams.py")
    _, opened = open_export(export)
    generator = np.random.default_rng(0)
    core = core_of(opened)
    shapes = {port.name: port.shape for port in opened.model.inputs}
    data = {name: generator.uniform(-1.2, 1.2, s).astype("f") for name, s in shapes.items()}
    sent = [helper["pack"](name, array) for name, array in data.items()]
    assert sent == [p.pack(x).tobytes() for p, x in zip(core.inputs, opened.model.encode(data))]
    results = run(opened.model.graph, opened.model.encode(data))
    received = core.outputs[0].pack(results[0]).tobytes()
    expected = opened.model.decode(results)
    np.testing.assert_array_equal(helper["unpack"]("y", received).astype("f"), expected["y"])

    (tmp_path / "host.c").write_text(_HOST)
    compiler = shutil.which("cc") or next(locate.tool_folder().glob("bin/*-cc"))
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{export}"
    done = locate.run([compiler, *flags, "host.c", "-o", "host", "-lm"], cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    done = subprocess.run(
        tmp_path / "host", input=data["x"].tobytes() + received, capture_output=True
    )
    assert done.stdout == sent[0] + expected["y"].tobytes()


@pytest.mark.parametrize(("tool", "constraints"), [("vivado", "xdc"), ("quartus", "sdc")])
def test_vendor_scripts_are_tcl_that_names_the_sources_and_the_clock(
    tool, constraints, export, tmp_path
):
    copy = shutil.copytree(export, tmp_path / "a folder")
    (tmp_path / "tool.tcl").write_text(_STAND_IN)
    done = locate.run(["tclsh", tmp_path / "tool.tcl", f"syn/{tool}.tcl"], cwd=copy)
    assert done.returncode == 0, done.stdout
    assert all(f"rtl/{path.name}" in done.stdout for path in sources(copy))
    assert f"core.{constraints}" in done.stdout
    assert "-period 12.500" in (copy / "syn" / f"core.{constraints}").read_text()
    assert {p.name for p in (copy / "syn" / tool).iterdir()} == {
        p.name for p in copy.glob("rtl/*.hex")
    }


def test_the_readme_gives_ports_and_timing(export):
    text = (export / "README.md").read_text()
    design = hwexport.inspect(export)
    assert "| `s_axis_x` | in | 16 | 3 | signed, 4 bit(s) | 20 |" in text
    assert f"| {design['ii_cycles']} |" in text
    assert f"| {design['latency_cycles']} |" in text
