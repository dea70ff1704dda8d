"""The scan primitive on both targets."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.errors import TargetError
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.explore.planner import plan
from hwexport.targets.hdl.request import Request
from hwexport.targets.spirv import compiler
from hwexport.targets.spirv.plan import Tuning
from tests.support.builder import quantized
from tests.support.host import Host
from tests.support.kernels import VARIANTS, check_kernels, profile_named
from tests.support.random_scans import random_scan
from tests.support.recurrent import layer
from tests.support.targets import check_verilog, save_graph

EXAMPLE = Path(__file__).parents[2] / "examples" / "gru.py"
FREE_DISPATCHES = Tuning(dispatch_cost=-1e9)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_scan_on_vulkan(seed):
    repeated = seed % 4 == 3
    batch = (1, 3, 16, 1, 2)[seed % 5]
    profile = profile_named(VARIANTS[seed % len(VARIANTS)])
    made = check_kernels(random_scan(seed), profile, batch, FREE_DISPATCHES if repeated else None)
    assert any(dispatch.repeat for dispatch in made.dispatches) == repeated


def test_the_c_host_repeats_dispatches(tmp_path, monkeypatch):
    original = compiler.compile_kernels
    monkeypatch.setattr(compiler, "compile_kernels", lambda *x: original(*x, FREE_DISPATCHES))
    model = read_hwx(path := save_graph(random_scan(7), tmp_path))
    hwexport.spirv(path, folder := tmp_path / "out", profile="cpu", batch=2)
    assert '"repeat"' in (folder / "kernels" / "plan.json").read_text()
    inputs = stimuli(model, 2)
    host = Host(folder, tmp_path)
    expected = run(model.graph, inputs)
    (status, handle) = host.create(folder)
    assert status == 0
    found = [np.zeros(y.shape, np.int64) for y in expected]
    host.run(handle, [np.ascontiguousarray(x, np.int64) for x in inputs], found)
    host.c.hwexport_destroy(handle)
    for ours, truth in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, truth)


@pytest.mark.parametrize(("seed", "ii"), [(20, 480), (28, 24)])
def test_a_random_scan_keeps_its_predicted_cycles(seed, ii, tmp_path):
    design = hwexport.verilog(save_graph(random_scan(seed), tmp_path), tmp_path / "out", ii=ii)
    report = hwexport.verify(tmp_path / "out", samples=2, on="icarus")
    assert report["passed"], report
    assert report["ii_cycles"] == design["ii_cycles"] <= ii
    assert report["latency_cycles"] == design["latency_cycles"]


@pytest.fixture
def small_rnn(tmp_path):
    g, outputs = layer("RNN", batch=1, steps=3, activations=["Relu"])
    return quantized(g.save(outputs, tmp_path), bits=4)


def test_a_short_scan_is_unrolled(small_rnn):
    design = check_verilog(small_rnn, ii=1)
    assert (design["ii_cycles"], design["multipliers"]) == (1, 0)


def test_a_loop_that_is_too_slow_names_an_interval_that_works(small_rnn):
    with pytest.raises(TargetError, match=r"'RNN_0' takes 3 steps of \d+ cycles") as caught:
        folded = {"*": {"multipliers": "dsp"}}  # or the loop would be unrolled
        hwexport.verilog(small_rnn, small_rnn.with_name("out"), ii=6, layers=folded)
    nearest = int(re.findall(r"--ii (\d+)", str(caught.value))[-1])
    assert plan(read_hwx(small_rnn).graph, Request(ii=nearest)).interval <= nearest


def test_the_gru_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gru.py", str(tmp_path)])
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.match(r"y: (\S+) dB", printed)[1]) >= 40
    assert printed.count(" 0 mismatches") == 2
    assert len(list((tmp_path / "spirv").glob("kernels/*.spv"))) <= 4

    onnx.save(example["build"](steps=256), longer := tmp_path / "longer.onnx")
    sizes = []
    for path in (
        tmp_path / "model.hwx",
        quantized(longer, calib=example["draw"](4, 1, 256), bits=16),
    ):
        design = plan(read_hwx(path).graph, Request())
        memories = (m for stage in design.network.stages for m in stage.memories)
        words = sum(memory.depth for memory in memories if memory.role == "weights")
        sizes.append((hwexport.inspect(path)["weights"], design.multipliers, words))
    assert sizes[0] == sizes[1]
    assert sizes[0][0] == 3 * 32 * (8 + 32)
