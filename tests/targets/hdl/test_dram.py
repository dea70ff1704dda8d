"""Designs with `--dram`: their bits, their predictions, and the planner's choices and refusals."""

import random
import re

import numpy as np
import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.pointwise import Rescale, Table
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.ops.window import WindowAxis
from hwexport.targets.hdl.dataflow import streams
from tests.support.builder import Net, quantized
from tests.support.dram import cramped, some_limits
from tests.support.random_graphs import random_graph
from tests.support.targets import check_verilog, save_graph

SMALL = {"part": "own", "parts": {"own": {"like": "xc7a35t", "lut": 9000, "dsp": 24, "bram": 30}}}


def awkward_layers(seed, codes, weights):
    """Each kind of sweep with random windows, and rescales with wide addends and ties."""
    r = random.Random(seed)
    rng = np.random.default_rng(seed)
    b = Builder(integer=True)

    def window():
        kernels = (r.randint(1, 3) for _ in "yx")
        return tuple(WindowAxis(k, *r.choices([1, 1, 2], k=2), k, r.randint(0, k)) for k in kernels)

    def conv(x, outputs, groups=1, axes=None):
        axes = window() if axes is None else axes
        shape = outputs, int(np.prod([axis.kernel for axis in axes])), x.channels // groups
        return b.add(Conv(rng.integers(*weights, shape), axes, groups, r.randint(*codes)), x)

    def rescale(*operands):
        size = operands[0].channels
        factors = tuple(rng.integers(-9, 10, size) for _ in operands)
        shift = max(x.bounds.bits for x in operands) - (codes[1] - codes[0]).bit_length()
        numbers = rng.integers(-99, 99, size), rng.integers(0, 2, size) + shift, *codes
        return b.add(
            Rescale(factors, *map(np.array, numbers), r.choice(["floor", "even"])), *operands
        )

    x = Value((2, 4, 4, 3), Bounds.of([codes[0]] * 3, [codes[1]] * 3))
    y = rescale(conv(x, 6))
    y = rescale(conv(y, 6, 6))
    y = rescale(conv(y, 6, 2, ()), conv(y, 6, 1, ()))
    y = b.add(Pool("max", window(), codes[0]), b.add(Take(1, np.array([1, 1, 0])), y))
    outputs = b.add(Pool("sum", window(), 0), y), b.add(Reduce("sum", 1), rescale(y, y))
    return b.finish([x], outputs)


@pytest.mark.parametrize(
    ("seed", "codes", "weights", "room", "size"),
    [
        (0, (-128, 127), (-128, 128), 1, (4, 4)),
        (1, (0, 255), (-8, 8), None, (8, 4)),
        (2, (-2000, 2000), (-900, 900), 2, (4, 2)),
    ],
)
def test_every_sweep_is_bit_exact(seed, codes, weights, room, size, tmp_path):
    path = save_graph(awkward_layers(seed, codes, weights), tmp_path)
    with cramped(room, 16, size):
        design = hwexport.verilog(path, tmp_path / "out", dram=3, **SMALL)
    assert design["dram"]
    assert hwexport.verify(tmp_path / "out", samples=4)["passed"]


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_random_graph_has_no_unknown_bits(seed, tmp_path):
    with cramped(**some_limits(random.Random(seed))):
        assert check_verilog(save_graph(random_graph(seed), tmp_path), dram=4)["dram"]


def test_small_wide_layers_run_as_one_function(tmp_path):
    """On chip they would share a multiplier, which only that top level builds."""
    rng = np.random.default_rng(0)
    b = Builder(integer=True)
    x = y = Value((1, 96), Bounds.of([0] * 96, [255] * 96))
    for outputs, limit, shift in (48, 128, 9), (4, 2000, 13), (4, 2000, 11), (3, 2000, 11):
        y = b.add(Conv(rng.integers(-limit, limit, (outputs, 1, y.channels))), y)
        y = b.add(Rescale((np.array(1),), *map(np.array, (0, shift, -2048, 2047))), y)
    with cramped(size=(4, 4)):
        design = check_verilog(save_graph(b.finish([x], [y]), tmp_path), dram=4, **SMALL)
    (function,) = (x for x in design["stages"] if x["name"].startswith("function"))
    assert function["multipliers"] >= 3


def test_a_function_of_an_awkward_length_keeps_its_pixels(tmp_path, monkeypatch):
    """The stages' own ports have all their codes in one row, as with a prime beyond 128."""
    monkeypatch.setattr(streams, "_WIDE_PORT", 8)
    b = Builder(integer=True)
    x = Value((3, 11), Bounds.of([0] * 11, [15] * 11))
    y = b.add(Rescale((np.array(3),), *map(np.array, (0, 2, 0, 15))), x)
    y = b.add(Table(np.arange(16) ^ 5, 0, 0), b.add(Take(0, np.array([2, 1, 0])), y))
    with cramped(size=(8, 4)):
        assert check_verilog(save_graph(b.finish([x], [y]), tmp_path), dram=8)["dram"]


def test_spills_and_cycles_are_as_predicted(tmp_path):
    g = Net("pyramid")
    x = g.relu(g.conv(g.input(3, 24, 24), 3, 12, pads=[1] * 4))
    y = g.op("Tanh", g.conv(x, 12, 12, pads=[1] * 4, strides=[2, 2], group=12))
    y = g.op("Resize", g.conv(y, 12, 4, (1, 1)), "", [1, 1, 2, 2], mode="nearest")
    path = quantized(
        g.save(g.conv(g.op("Concat", x, y, axis=1), 16, 5, (1, 1)), tmp_path), calib=g.draw(16)
    )
    with cramped(2, 32, (8, 4)):
        design = hwexport.verilog(path, tmp_path / "out", dram=1.5, port_bits=16)
    report = hwexport.verify(tmp_path / "out")
    assert report["passed"]
    assert report["dram_written_bytes"] == design["dram"]["written_bytes"] > 0
    assert report["dram_read_bytes"] == design["dram"]["read_bytes"]
    assert report["ii_cycles"] == pytest.approx(design["ii_cycles"], rel=0.05)


def test_samples_overlap_where_the_last_layers_wait_for_memory(tmp_path):
    g = Net("mobile")
    x = g.relu(g.conv(g.input(3, 20, 20), 3, 8, (1, 5), pads=[0, 4, 0, 0]))  # a word of padding
    for stride in 1, 1, 2:
        x = g.relu(g.conv(x, 8, 8, pads=[1] * 4, strides=[stride] * 2, group=8))
    y = g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), 8, 160)
    path = quantized(g.save(y, tmp_path), calib=g.draw(16))
    with cramped(rows=32, size=(8, 8)):
        alone = hwexport.verilog(path, tmp_path / "alone", dram=1, latency=10**6)
        design = hwexport.verilog(path, tmp_path / "out", dram=1)
    assert design["dram"]["overlaps"] > alone["dram"]["overlaps"]
    assert design["stages"][0]["lanes"]["lines"] == 2
    report = hwexport.verify(tmp_path / "out", samples=6)
    assert report["passed"]
    assert report["ii_cycles"] == pytest.approx(design["ii_cycles"], rel=0.05)
    assert report["latency_cycles"] == pytest.approx(design["latency_cycles"], rel=0.05)
    assert report["dram_read_bytes"] == design["dram"]["read_bytes"]


@pytest.fixture
def heavy(tmp_path):
    """A dense layer of 256 kB, which is read once for 4 rows."""
    b = Builder(integer=True)
    x = Value((4, 512), Bounds.of([0] * 512, [255] * 512))
    weights = np.random.default_rng(0).integers(-128, 128, (512, 1, 512))
    return save_graph(b.finish([x], [b.add(Conv(weights), x)]), tmp_path)


def test_a_model_that_does_not_fit_is_told_of_dram(heavy, tmp_path):
    with pytest.raises(hwexport.TargetError, match="--dram BYTES"):
        hwexport.verilog(heavy, tmp_path / "out", **SMALL)


@pytest.mark.parametrize(
    ("options", "proviso"),
    [
        ({"board": "icebreaker"}, "on a board that has DRAM"),
        ({"dram": 4, "ii": 1, **SMALL}, "without --ii 1"),
    ],
)
def test_the_refusal_says_what_else_dram_needs(options, proviso, heavy, tmp_path):
    with pytest.raises(hwexport.TargetError, match=f"--dram BYTES.*but only {proviso}"):
        hwexport.verilog(heavy, tmp_path / "out", **options)


def test_a_board_is_advised_no_more_bandwidth_than_it_has(heavy, tmp_path):
    with cramped(), pytest.raises(hwexport.TargetError, match="board's moves at most 2 bytes"):
        hwexport.verilog(heavy, tmp_path / "out", board="ulx3s-85f", dram=1, ii=100_000)


def test_too_little_bandwidth_is_refused_with_enough(heavy, tmp_path):
    with pytest.raises(hwexport.TargetError, match="memory is the limit") as refusal:
        hwexport.verilog(heavy, tmp_path / "out", dram=1, ii=100_000, **SMALL)
    enough = float(re.search(r"It takes --dram ([\d.]+\d|\d)", str(refusal.value))[1])
    assert 2.7 < enough < 3.6
    design = hwexport.verilog(heavy, tmp_path / "out", dram=enough, ii=100_000, **SMALL)
    assert design["ii_cycles"] <= 100_000
    assert design["dram"]["limit"] == "memory"


def test_too_few_multipliers_are_refused_with_the_nearest_speed(heavy, tmp_path):
    with pytest.raises(hwexport.TargetError, match="compute is the limit") as refusal:
        hwexport.verilog(heavy, tmp_path / "out", dram=64, ii=2000, **SMALL)
    nearest = int(re.search(r"works is --ii (\d+)", str(refusal.value))[1])
    assert hwexport.verilog(heavy, tmp_path / "out", dram=64, ii=nearest, **SMALL)["dram"]


def test_a_tensor_that_cannot_be_banded_is_refused_by_name(tmp_path):
    g = Net()
    y = g.op("Softmax", g.op("Flatten", g.conv(g.input(8, 128, 128), 8, 8, (1, 1))))
    path = quantized(g.save(y, tmp_path), calib=g.draw(2))
    with cramped(), pytest.raises(hwexport.TargetError, match=r"even with --dram.*'(Flat|Soft)"):
        hwexport.verilog(path, tmp_path / "out", dram=4, **SMALL)


def test_a_global_pool_need_not_hold_its_image(tmp_path):
    g = Net()
    x = g.relu(g.conv(g.input(8, 128, 128), 8, 8, (1, 1)))
    y = g.op("Mul", x, g.op("Sigmoid", g.op("GlobalAveragePool", x)))
    path = quantized(g.save(y, tmp_path), calib=g.draw(2))
    with cramped():
        design = hwexport.verilog(path, tmp_path / "out", dram=4, part="xc7a35t")
    assert design["dram"]["written_bytes"] >= 8 * 128 * 128


def test_a_model_that_fits_stays_on_chip(tmp_path):
    path = save_graph(awkward_layers(0, (0, 15), (-8, 8)), tmp_path)
    assert not hwexport.verilog(path, tmp_path / "out", dram=4, ii=9000, part="xc7z020").get("dram")


def test_a_state_is_refused(tmp_path):
    g = Net()
    path = g.save(g.conv(g.input(2, 8), 2, 4, (3,), pads=[2, 0]), tmp_path)
    with pytest.raises(hwexport.InputError, match="cannot go with --state or --continuous"):
        hwexport.verilog(path, tmp_path / "out", calib=g.draw(16), continuous="x:2", dram=4)
