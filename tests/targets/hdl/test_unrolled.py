import subprocess
import sys

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import Binary, Rescale, Table
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.unrolled.size import operations
from hwexport.tools import locate
from tests.support.commands import command, report
from tests.support.random_graphs import random_graph
from tests.support.targets import save_graph, simulate

SMALL = [seed for seed in range(60) if 20 < operations(random_graph(seed)) < 250][:12]


def simulated(path, codes=None, **options):
    """Exports it, and checks its bits in Icarus under stalls."""
    design = hwexport.verilog(path, out := path.parent / "out", **options)
    model = read_hwx(path)
    codes = codes or stimuli(model, 12)
    outcome = simulate(out, "icarus", codes, seed=1)
    for found, expected in zip(outcome.outputs, run(model.graph, codes), strict=True):
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)
    return design


def source(*shape, lo=-128, hi=127):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


def dense(b, x, weights, shift=0, lo=-(2**30), hi=2**30, **rest):
    y = b.add(Conv(np.array(weights).T[:, None]), x)
    return b.add(
        Rescale((np.array(1),), np.arange(y.channels), *map(np.array, (shift, lo, hi)), **rest), y
    )


def two_ports(folder):
    """Two inputs and two outputs."""
    b = Builder(integer=True)
    x = source(4)
    z = source(3, lo=0, hi=50)
    generator = np.random.default_rng(0)
    hidden = dense(b, x, generator.integers(-31, 32, (4, 3)), 5, 0, 63, rounding="even")
    y = dense(b, b.add(Binary("max"), hidden, z), generator.integers(-7, 8, (3, 2)))
    return save_graph(b.finish([x, z], [hidden, y]), folder)


@pytest.mark.parametrize("seed", SMALL)
def test_random_graph_is_bit_exact(seed, tmp_path):
    options = [{}, {"interface": "plain", "latency": 3}, {"part": "lfe5u-85f-8", "latency": 1}]
    assert "adders" in simulated(
        save_graph(random_graph(seed), tmp_path), ii=1, **options[seed % 3]
    )


@pytest.mark.parametrize(
    ("interface", "engine", "latency"),
    [("plain", "verilator", 4), ("plain", "icarus", 1), ("axis", "icarus", 9)],
)
def test_the_latency_is_exact_at_a_sample_a_cycle(interface, engine, latency, here):
    command(
        "verilog",
        two_ports(here),
        "--ii",
        1,
        "--interface",
        interface,
        "--latency",
        latency,
        "-o",
        "out",
    )
    verdict = hwexport.verify("out", on=engine, samples=40)
    assert (verdict["passed"], verdict["ii_cycles"], verdict["latency_cycles"]) == (
        True,
        1,
        latency,
    )
    header = (here / "out/rtl/graph.v").read_text().split("module graph(")[1].split(";")[0]
    assert ("tready" in header) == (interface == "axis")


def test_the_benches_of_a_plain_export_pass(here):
    hwexport.verilog(two_ports(here), "out", ii=1, interface="plain")
    built = locate.run(
        ["iverilog", "-o", "../bench", "../tb/graph_tb.v", "graph.v"], here / "out/rtl"
    )
    assert (built.returncode, built.stdout) == (0, "")
    assert "PASS" in locate.run(["vvp", "../bench"], here / "out/rtl").stdout
    assert (
        subprocess.run([sys.executable, "out/tb/test_graph.py"], capture_output=True).returncode
        == 0
    )
    assert locate.run(["verilator", "--lint-only", "out/rtl/graph.v"]).returncode == 0


def test_every_tie_rounds_to_even(tmp_path):
    b = Builder(integer=True)
    x = source(1)
    ys = [dense(b, x, [[1, -3, 2]], shift, -9, 20, rounding="even") for shift in (1, 3)]
    simulated(save_graph(b.finish([x], ys), tmp_path), [np.arange(-128, 128)[:, None]], ii=1)


def test_a_tie_can_round_below_the_least_quotient(tmp_path):
    """From -1.5, the quotient with half a step added is -1, and the result is -2."""
    b = Builder(integer=True)
    x = source(1, lo=-96, hi=20)
    y = dense(b, x, [[1]], 6, rounding="even")
    simulated(save_graph(b.finish([x], [y]), tmp_path), [np.arange(-96, 21)[:, None]], ii=1)


def test_a_neuron_that_nothing_reads_costs_nothing(tmp_path):
    def size(first):
        b = Builder(integer=True)
        x = source(2)
        y = dense(b, dense(b, x, first, 4, 0, 255), [[3], [-5], [0]])
        return hwexport.verilog(save_graph(b.finish([x], [y]), tmp_path), tmp_path / "out", ii=1)

    assert (
        size([[11, 23, 85], [-7, 45, 107]])["estimate"]
        == size([[11, 23, 0], [-7, 45, 0]])["estimate"]
    )


def test_neurons_of_few_bits_are_tables(tmp_path):
    b = Builder(integer=True)
    x = source(3, lo=-2, hi=1)
    y = dense(b, x, [[11, -90], [37, 5], [-61, 77]], 5, 0, 3)
    assert simulated(save_graph(b.finish([x], [y]), tmp_path), ii=1)["adders"] == 0


def test_a_table_that_every_element_needs_is_written_once(tmp_path):
    b = Builder(integer=True)
    x = source(3, lo=0, hi=511)
    y = b.add(Table(np.random.default_rng(0).integers(-90, 90, 512)), x)
    design = simulated(save_graph(b.finish([x], [y]), tmp_path), ii=1, part="lfe5u-85f")
    assert hwexport.synth(tmp_path / "out")["bram_kbit"] == design["estimate"]["bram_kbit"] == 0
    (text,) = (path.read_text() for path in (tmp_path / "out" / "rtl").glob("*.v"))
    assert (text.count("[511] = "), text.count(".address(")) == (1, 3)


def test_a_faster_clock_takes_more_stages_or_gets_a_warning(here):
    path = two_ports(here)
    slow, fast = (
        hwexport.verilog(path, "out", ii=1, interface="plain", clock=n) for n in (50, 220)
    )
    assert slow["latency_cycles"] < fast["latency_cycles"]
    assert slow["expected_mhz"] >= 50 and fast["expected_mhz"] >= 220
    done = command("verilog", path, "--ii", 1, "--latency", 2, "--clock", 250, "-o", "out")
    assert f"about {report('inspect', 'out')['expected_mhz']:.0f} MHz, not 250" in done.stderr


def test_a_model_too_large_to_unroll_names_an_interval(tmp_path):
    b = Builder(integer=True)
    x = source(40, 30)
    path = save_graph(b.finish([x], [dense(b, x, np.full((30, 30), 3))]), tmp_path)
    with pytest.raises(hwexport.TargetError, match=r"36,000 multipliers.*works is --ii 2\."):
        hwexport.verilog(path, tmp_path / "out", ii=1)
    with pytest.raises(hwexport.InputError, match="exact number of register stages"):
        hwexport.verilog(path, tmp_path / "out", ii=1, latency=10**9)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_at_a_pixel_a_cycle_is_an_adder_graph(groups, tmp_path):
    b = Builder(integer=True)
    x = source(5, 6, 2)
    same = WindowAxis(3, 1, 1, 1, 1)
    weights = np.random.default_rng(0).integers(-128, 128, (4, 9, 2 // groups))
    path = save_graph(b.finish([x], [b.add(Conv(weights, (same, same), groups, 3), x)]), tmp_path)
    design = simulated(path, stimuli(read_hwx(path), 4), ii=30)
    assert (design["ii_cycles"], design["estimate"]["dsp"]) == (30, 0)
