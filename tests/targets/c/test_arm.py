"""The NEON and Cortex-M4 paths, in the emulator, and the plan that keeps their memory small."""

import subprocess
import sys
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.ops.reductions import Pool
from hwexport.ir.ops.window import WindowAxis
from hwexport.targets.c import cpus
from hwexport.targets.c.arm import toolchain
from hwexport.targets.c.arm.cores import A53, A76, M4
from hwexport.targets.c.arm.emulator import Emulator
from hwexport.targets.c.arm.runner import EmulatedRuntime
from hwexport.targets.c.export import export_c
from hwexport.targets.c.strips.planning import Strip
from hwexport.targets.table import open_export
from hwexport.tools import extras
from tests.support.arm import Network, check_arm, random_network, same
from tests.support.builder import Net
from tests.support.native import WARNINGS, check_c
from tests.support.random_graphs import random_graph
from tests.support.retraining import residual, trained
from tests.support.stateful import lstm
from tests.support.targets import plain_model, save_graph

M4_ONLY = ["cortex-m4"]


def bottleneck(height=32):
    """An inverted residual block, whose inner tensors are six times as large as its ends."""
    n = Network(0, (1, height, 10, 4), (-128, 127))
    x = n.scaled(n.conv(n.input, 24, same(1)))
    x = n.scaled(n.conv(x, 24, same(3), groups=24, pad_value=7))
    x = n.scaled(n.conv(x, 4, same(1)), n.input)
    return n.finish(n.add(Pool("max", (WindowAxis(2, 2),) * 2), x))


def plain_layers(height=32):
    n = Network(0, (1, height, 11, 8))
    x = n.scaled(n.conv(n.input, 8, same(3)))
    return n.finish(n.scaled(n.conv(x, 8, same(3))))


def arena(graph, cpu):
    return export_c(plain_model(graph), cpu, "net").figures.arena_bytes


@pytest.mark.parametrize("seed", range(4))
def test_random_network_in_strips(seed, tmp_path):
    path = save_graph(random_network(seed), tmp_path)
    check_arm(path, M4_ONLY, samples=6)
    check_c(read_hwx(path), "cortex-m4")  # as plain C
    check_c(read_hwx(path), "portable")


@pytest.mark.parametrize("graph", [bottleneck(4), random_graph(3)], ids=["bytes", "any width"])
def test_neon_with_and_without_dot_products(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "_has", lambda feature: False)  # also on an Arm machine
    verdict = check_arm(save_graph(graph, tmp_path), ["neon"])
    assert verdict["device"] == "an emulated Cortex-A76 and Cortex-A53"


def test_neon_is_plain_c_elsewhere():
    check_c(plain_model(bottleneck(4)), "neon")


@pytest.mark.parametrize(
    ("cpu", "core", "flags"),
    [
        ("cortex-m4", M4, ["-O0", "-fno-omit-frame-pointer", "-fno-sanitize=all"]),
        ("cortex-m4", replace(M4, features="cortex_m7"), ["-Os", "-xc++", "-std=c++17"]),
        ("neon", A76, ["-O1"]),
        ("neon", replace(A53, triple="arm-freestanding-eabihf", features="cortex_a7"), ["-O1"]),
    ],
    ids=["debug", "C++", "aarch64", "32-bit NEON"],
)
def test_other_builds_have_no_warning(cpu, core, flags, tmp_path):
    hwexport.c(save_graph(bottleneck(4), tmp_path), tmp_path / "out", cpu=cpu)
    line = [sys.executable, "-m", "ziglang", "cc", "-target", core.triple, f"-mcpu={core.features}"]
    line += [*WARNINGS, *flags, f"-I{toolchain.BARE}", "-c", "out/src/hwx_graph.c", "-o", "graph.o"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


@pytest.mark.parametrize("cpu", [cpus.CORTEX_M4, cpus.PORTABLE], ids=lambda cpu: cpu.name)
def test_inner_tensors_shrink_to_rings_and_results_overwrite_operands(cpu):
    """A taller image then costs little more than the new lines of the input."""
    assert arena(bottleneck(64), cpu) - arena(bottleneck(32), cpu) <= 32 * 10 * 4
    assert arena(bottleneck(32), cpu) < 32 * 10 * 24 / 2
    assert arena(plain_layers(64), cpu) < 1.25 * 64 * 11 * 8


def test_layers_stay_apart_where_a_strip_saves_nothing():
    n = Network(0, (1, 16, 16, 32))
    x = n.scaled(n.conv(n.input, 4, same(3, stride=2)))
    x = n.scaled(n.conv(x, 8, same(3)))
    graph = n.finish(n.scaled(n.conv(x, 4, same(3))))
    assert len(export_c(plain_model(graph), cpus.CORTEX_M4, "net").figures.steps) == 3


@pytest.mark.parametrize("fault", [None, "ring", "lead"])
def test_verify_sees_a_plan_that_is_too_tight(fault, tmp_path, monkeypatch):
    plan = Strip.__init__

    def shorter(strip, layers):
        plan(strip, layers)
        strip.rings = {x: max(lines - 1, 1) for x, lines in strip.rings.items()}

    if fault == "ring":
        monkeypatch.setattr(Strip, "__init__", shorter)
    if fault == "lead":
        none = cached_property(lambda strip: dict.fromkeys(strip.operands, 0))
        none.__set_name__(Strip, "leads")
        monkeypatch.setattr(Strip, "leads", none)
    graph = plain_layers() if fault == "lead" else bottleneck()
    hwexport.c(save_graph(graph, tmp_path), tmp_path / "out", cpu="cortex-m4")
    assert hwexport.verify(tmp_path / "out", samples=8)["passed"] == (fault is None)


def test_state_lasts_between_calls_until_reset(tmp_path):
    g = Net()
    outputs, states = lstm(g)
    pairs = [f"{x}={y}" for x, y in states.items()]
    hwexport.quantize(g.save(outputs, tmp_path), path := tmp_path / "model.hwx", state=pairs)
    check_arm(path, M4_ONLY)
    (port,) = read_hwx(path).inputs
    x = np.random.default_rng(0).normal(size=(4, *port.shape))
    expected = hwexport.run(path, x)
    with hwexport.load(tmp_path / "cortex-m4") as session:
        parts = session.run(x[:1]), session.run(x[1:])
        session.reset()
        again = session.run(x)
    for name, y in expected.items():
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), y)
        np.testing.assert_array_equal(again[name], y)


def test_other_weights_load_into_the_same_code(tmp_path):
    first, calib, _ = trained(residual, tmp_path / "first")
    second, new_calib, _ = trained(residual, tmp_path / "second", gain=9.0)
    hwexport.c(first, tmp_path / "a", cpu="cortex-m4", calib=calib, reloadable=True)
    hwexport.weights(tmp_path / "a", second, tmp_path / "b", calib=new_calib)
    assert hwexport.verify(tmp_path / "b", samples=8)["passed"]

    export = open_export(tmp_path / "b")[1]
    runtime = EmulatedRuntime(export, M4)
    data = export.read("weights.bin")
    odd = runtime.emulator.allocate(len(data) + 2) + 2
    runtime.emulator.write(odd, data)
    assert runtime.call("init", odd, len(data)), "a real core would fault on these weights"


def test_an_arm_export_never_runs_natively(tmp_path, monkeypatch):
    out = tmp_path / "out"
    design = hwexport.c(save_graph(bottleneck(4), tmp_path), out, cpu="cortex-m4")
    assert "Flash: about" in (out / "report.html").read_text()
    with pytest.raises(hwexport.ToolError, match="counts its instructions"):
        hwexport.bench(out)
    verdict = hwexport.verify(out, samples=2)
    assert 0.5 < (design["weights_bytes"] + design["code_bytes"]) / verdict["flash_bytes"] < 2
    assert f"{verdict['stack_bytes']:,} bytes of stack" in (out / "report.html").read_text()
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(hwexport.ToolError, match=r"hwexport\[arm\]"):
        hwexport.verify(out)


_PROBES = b"""
__attribute__((naked)) void count(int n) {
    __asm__("sub sp, #96; str r0, [sp]; add sp, #96\\n"
            "1: cmp r0, #3; it eq; addeq.w r1, r1, #1; subs r0, #1; bne 1b; bx lr");
}
void store(char *p, int at) { p[at] = 1; }
"""


def test_the_emulator_measures_exactly_and_guards_its_buffers():
    program = toolchain.cross_compile({"probes.c": _PROBES}, M4, ["count", "store"], ["-O2"])
    emulator = Emulator(program, M4)
    emulator.call("count", 2)
    with emulator.counting() as counts:
        emulator.call("count", 10)
    assert counts == {"count": 3 + 5 * 10 + 1}
    assert emulator.stack_bytes == 96
    buffer = emulator.allocate(64)
    emulator.call("store", buffer, 63)
    with pytest.raises(hwexport.TargetError, match="faults"):
        emulator.call("store", buffer, 64)
    with pytest.raises(hwexport.TargetError, match="outside its buffers"):
        emulator.call("store", buffer, 2**32 - 1)
