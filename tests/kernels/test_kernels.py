import random
from typing import get_args

import numpy as np
import pytest

from hwexport.bundle.folder import read_hwx
from hwexport.ir.batching import batched
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Table
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.fusion import partition
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import PROFILES
from hwexport.kernels.schedules import Schedule, ThreadMapping
from hwexport.targets.spirv.plan import Tuning
from tests.support import kernels
from tests.support.builder import Net, quantized
from tests.support.kernels import check_kernels, layer_graph, profile_named, schedules_of
from tests.support.random_graphs import random_graph
from tests.support.targets import check_spirv, save_graph


@pytest.mark.parametrize("seed", range(24))
def test_random_graph_is_bit_exact(seed, tmp_path):
    check_spirv(save_graph(random_graph(seed), tmp_path), ["cpu", list(PROFILES)[1 + seed % 3]])


@pytest.mark.parametrize("seed", range(100, 124))
def test_any_schedule_batch_and_chaining_gives_the_same_bits(seed):
    r = random.Random(seed)
    graph = random_graph(seed)
    profile = profile_named(kernels.VARIANTS[seed % len(kernels.VARIANTS)])
    batch = r.choice([1, 2, 5])
    chosen = {i: r.choice(s) for i, s in schedules_of(batched(graph, batch), profile).items()}
    fusions = kernels.drawn_fusions(batched(graph, batch), profile, r)
    tuning = Tuning(schedules=chosen, dispatch_cost=r.choice([-1, 1e9]), fusions=fusions)
    check_kernels(graph, profile, batch, tuning, staged=True)


@pytest.mark.parametrize("layer", kernels.LAYERS)
def test_each_thread_mapping_and_product_handles_an_awkward_layer(layer):
    r = random.Random(layer)
    seen = set()
    for variant in "cpu", r.choice(["mobile+dot", "gpu+mixed"]), "gpu+matrix":
        (every,) = schedules_of(layer_graph(layer), profile := profile_named(variant)).values()
        ways = {(variant == "cpu", s.mapping, s.product): s for s in r.sample(every, len(every))}
        new = [s for way, s in ways.items() if way not in seen]
        if new := new + [s for s in every if s.team > 1][:1]:
            kernels.check_schedules(layer, profile, new, inner=profile.wide_loads)
        seen.update(ways)
    if layer == "primes":
        assert {way[1] for way in seen} == set(get_args(ThreadMapping))
        assert {way[2] for way in seen} >= {"integer", "dot", "matrix", "float", "double2"}


@pytest.mark.parametrize("product", FLOATS)
@pytest.mark.parametrize(("excess", "splits"), [(0, 1), (1, 2)])
def test_a_float_sum_is_split_just_when_it_would_leave_its_field(product, excess, splits):
    """Neighbouring fields are driven to opposite ends, where a carry or a rounding would show."""
    top = 1 << 24 if product == "double" else 1
    total = ((1 << FLOATS[product].width - 1) - 1) // top + excess
    row = np.array([total // 8] * 7 + [total - 7 * (total // 8)])
    b = Builder(integer=True)
    x = Value((9, 8), Bounds.of(0, top).per_channel((9, 8)))
    y = b.add(Conv(np.stack([row, -row, row, row, -row, -row])[:, None]), x)
    graph = b.finish([x], [y])
    cpu = PROFILES["cpu"]
    assert dict(ProblemShape.of(graph.nodes[0], y).splits)[product] == splits
    schedule = next(s for s in schedules_of(graph, cpu)[0] if s.product == product)
    inputs = np.random.default_rng(0).integers(0, top + 1, (2, 9, 8))
    inputs[0] = top
    check_kernels(graph, cpu, tuning=Tuning(schedules={0: schedule}), inputs=[inputs])


def test_an_out_of_range_invocation_cannot_read_far_outside_a_table():
    """Past the rows of `x` lies `loud`, whose values would be indices of gigabytes."""
    b = Builder(integer=True)
    ranges = ((48, 1 << 17), (48, 2**31 - 1))
    x, loud = (Value((n, 1), Bounds.of(0, hi).per_channel((n, 1))) for n, hi in ranges)
    y = b.add(Table(np.arange(2**17 + 1) * 3), b.add(Conv(np.ones((1, 1, 1), int)), x))
    graph = b.finish([x, loud], [y, loud])
    schedule = Schedule("flat", "integer", 5, 1)
    plan = check_kernels(graph, PROFILES["cpu"], tuning=Tuning(schedules={0: schedule}))
    assert plan.inputs[1].offset_words < plan.inputs[0].offset_words + 80


@pytest.mark.parametrize("profile", ["cpu", "portable"])
@pytest.mark.parametrize("mapping", ["flat", "channels"])
def test_an_output_can_be_larger_than_its_input(profile, mapping):
    """The input row under a pixel then decreases at the start of each line of the image."""
    schedules = [Schedule(mapping, "integer", pixels, 4) for pixels in (1, 3, 7)]
    kernels.check_schedules("much padding", PROFILES[profile], schedules)


def test_small_groups_share_a_dispatch_and_large_ones_do_not():
    small = check_kernels(layer_graph("dense", 3), PROFILES["cpu"])
    assert [d.groups for d in small.dispatches] == [(1, 1, 1)]
    assert len(check_kernels(layer_graph("dense", 3), PROFILES["cpu"], batch=1500).dispatches) == 3


def test_a_long_residual_stream_is_not_added_up_anew_for_each_block(tmp_path):
    g = Net()
    x = g.input(4)
    for _ in range(24):
        x = g.op("Add", x, g.op("Mul", g.relu(g.dense(x, 4, 4)), 0.1))
    graph = read_hwx(quantized(g.save(x, tmp_path))).graph
    assert sum(len(group.nodes) for group in partition(graph)) < 1.5 * len(graph.nodes)
    check_kernels(graph, profile_named("cpu"))
