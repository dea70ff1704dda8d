"""The product of two run-time matrices, with each schedule on Vulkan and each folding in RTL."""

import random

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Reshape, Take, Transpose
from hwexport.ir.ops.reductions import MatMul
from hwexport.kernels.fusion import partition
from hwexport.targets.spirv.plan import Tuning
from tests.support.builder import Net, quantized
from tests.support.kernels import check_kernels, profile_named, schedules_of
from tests.support.targets import check_verilog, save_graph


def heads_graph(tokens, heads, width, ranges, transposed, copies=1):
    """Each head's queries times its keys, or else times a square part of its values."""
    b = Builder(integer=True)
    shapes = (tokens, heads * width), (tokens if transposed else width, 2 * heads * width)
    inputs = [Value(s, Bounds.of(*r).per_channel(s)) for s, r in zip(shapes, ranges)]
    parts = inputs[0], b.add(Take(1, np.arange(heads * width) + heads * width), inputs[1])
    split = (b.add(Reshape((x.shape[0], heads, width)), x) for x in parts)
    operands = [b.add(Transpose((1, 0, 2)), x) for x in split]
    return b.finish(inputs, [b.add(MatMul(transposed), *operands) for _ in range(copies)])


@pytest.mark.parametrize(
    ("layer", "products"),
    [
        ((11, 3, 8, [(0, 255), (-128, 127)], True), {"integer", "dot", "float", "double"}),
        ((7, 2, 5, [(0, 65535), (-32768, 32767)], False), {"integer", "double"}),
        ((1, 5, 3, [(-(2**31), 2**31 - 1), (-(2**23), 2**23)], True), {"integer"}),
    ],
)
def test_each_way_to_spread_and_multiply_gives_the_same_bits(layer, products):
    r = random.Random(0)
    seen = set()
    for profile in map(profile_named, ("cpu", "gpu", "portable")):
        (every,) = schedules_of(heads_graph(*layer), profile).values()
        ways = {(s.spread, s.width > 1, s.product): s for s in r.sample(every, len(every))}
        tuning = Tuning(schedules=dict(enumerate(ways.values())), dispatch_cost=-1)
        check_kernels(heads_graph(*layer, copies=len(ways)), profile, tuning=tuning)
        seen.update(s.product for s in ways.values())
    assert seen == products


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("ii", "multipliers"), [(128, 1), (64, 2), (16, 8)])
def test_each_folding_gives_the_same_bits(transposed, ii, multipliers, tmp_path):
    graph = heads_graph(4, 2, 4, [(0, 255), (-128, 127)], transposed)
    design = check_verilog(save_graph(graph, tmp_path), ii)
    assert (design["macs"], design["multipliers"], design["ii_cycles"]) == (128, multipliers, ii)


def attention(folder):
    g = Net()
    x = g.op("LayerNormalization", g.input(5, 8), np.ones(8))
    heads = (g.op("Reshape", g.op("MatMul", x, g.weights(8, 8)), g.ints(1, 5, 2, 4)) for _ in "qkv")
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (g.op("Transpose", part, perm=order) for part, order in zip(heads, orders))
    masked = g.op("Where", g.input(5, name="keep", low=0, dtype=bool), g.op("MatMul", q, k), -1e9)
    return quantized(g.save(g.op("MatMul", g.op("Softmax", masked), v), folder), calib=g.draw(32))


def test_attention_keeps_its_predicted_pace(tmp_path):
    design = hwexport.verilog(attention(tmp_path), tmp_path / "out", ii=100)
    report = hwexport.verify(tmp_path / "out", samples=12)
    assert report["passed"], report
    assert report["ii_cycles"] == design["ii_cycles"] == 100
    assert report["latency_cycles"] == design["latency_cycles"]


def test_attention_takes_a_kernel_for_each_layer_and_none_for_its_heads(tmp_path):
    steps = partition(read_hwx(attention(tmp_path)).graph)
    kinds = ["dense" if s.window else "product" if s.matmul else "rows" for s in steps]
    assert kinds == ["rows", "dense", "dense", "dense", "product", "rows", "product"]
