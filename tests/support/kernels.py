"""Checks kernels without an export folder, and defines layers with awkward shapes.

`python -m tests.support.kernels` checks every schedule that `tune` could choose for those layers,
and every way to fuse some runs of layers.
"""

import itertools
import math
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import WindowAxis
from hwexport.kernels.choices import problem_of, ranked
from hwexport.kernels.fusion import partition
from hwexport.kernels.layer_fusion import fusible_runs, ranked_fusions
from hwexport.kernels.profiles import PROFILES
from hwexport.kernels.program import FusedGraph
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.tuning import shortlist
from hwexport.targets.spirv.vulkan import devices
from hwexport.targets.spirv.vulkan.instance import binding, validation_messages
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.tools import locate

VARIANTS = (*PROFILES, "mobile+dot", "gpu+matrix", "gpu+mixed", "cpu+avx2")
SAME = WindowAxis(3, 1, 1, 1, 1)

LAYERS = {  # the input's shape and range, outputs (None for a pool), window, groups, weight bits
    "primes": ((7, 11, 13), (0, 255), 17, (SAME, SAME), 1, 8),
    "one channel": (
        (2, 13, 5, 1),
        (-128, 127),
        1,
        (WindowAxis(5, 3, 1, 2, 1), WindowAxis(2, 1, 2)),
        1,
        8,
    ),
    "odd strides": (
        (17, 19, 3),
        (-128, 127),
        10,
        (WindowAxis(3, 3, 1, 1, 0), WindowAxis(4, 5, 1, 3, 3)),
        1,
        4,
    ),
    "depthwise": ((9, 7, 7), (0, 255), 7, (SAME, WindowAxis(3, 2, 1, 0, 1)), 7, 8),
    "groups": ((5, 11, 8), (-100, 100), 12, (SAME,), 2, 8),
    "much padding": (
        (3, 2, 5, 4),
        (0, 255),
        6,
        (WindowAxis(2, 1, 4, 4, 4), WindowAxis(1, 1, 1, 3, 3)),
        1,
        8,
    ),
    "dense": ((3, 67), (0, 255), 37, (), 1, 8),
    "wide": ((5, 5, 6), (-32768, 32767), 5, (SAME, SAME), 1, 16),
    "blocks": ((2, 5, 7, 64), (0, 255), 40, (SAME, SAME), 1, 8),
    "deep": ((3, 256), (-128, 127), 22, (), 1, 8),
    "two channels": ((9, 12, 2), (0, 255), 16, (WindowAxis(3, 2, 1, 1, 1),) * 2, 1, 8),
    "two bytes": ((6, 4, 35), (-32768, 32767), 9, (SAME,), 1, 8),
    "wide sums": ((5, 2048), (0, 65535), 3, (), 1, 8),
    "many groups": ((7, 6, 24), (-128, 127), 24, (SAME, SAME), 12, 8),
    "pool": ((11, 13, 5), (-128, 127), None, (WindowAxis(3, 2, 1, 1, 1), WindowAxis(2, 3)), 1, 0),
}


POINT = WindowAxis(1)
HALVING = WindowAxis(3, 2, 1, 1, 1)
RUNS = {  # adjacent layers that can be fused: the input's shape, and each layer as above
    "inverted residual": (
        (2, 9, 7, 12),
        [(32, (), 1, 8), (32, (SAME, SAME), 32, 8), (12, (POINT, POINT), 1, 8)],
    ),
    "stem and pool": (
        (21, 18, 3),
        [(32, (WindowAxis(5, 2, 1, 2, 2), HALVING), 1, 8), (None, (HALVING, HALVING), 1, 0)],
    ),
    "signal": (
        (3, 41, 5),
        [(7, (WindowAxis(2, 1, 4, 4, 0),), 1, 4), (10, (WindowAxis(4, 3, 1, 6, 5),), 1, 8)],
    ),
    "perceptron": ((13, 9), [(21, (), 1, 8), (6, (), 1, 12), (5, (), 1, 8)]),
}


def profile_named(name):
    """`PROFILE+TRAIT` is fitted to the software driver, as if that had or accelerated the trait."""
    base, _, trait = name.partition("+")
    if not trait:
        return PROFILES[base]
    traits = devices.choose_device(None).traits
    assert traits.matrix and traits.subgroup, "the device lacks cooperative matrices or shuffles"
    changes = {
        "dot": {"dot": True},
        "matrix": {"dot": False},
        "mixed": {"dot": True, "mixed_dot": True, "matrix": None},
        "avx2": {"register_bytes": 512},
    }
    return PROFILES[base].fitted(replace(traits, **changes[trait]))


def add_layer(b, x, limits, outputs, window, groups, bits):
    """It is rescaled so that few results saturate."""
    op = Pool("max", window, limits[0])
    if outputs:
        size = outputs, math.prod(s.kernel for s in window), x.channels // groups
        weights = np.random.default_rng(0).integers(-1 << bits - 1, 1 << bits - 1, size)
        op = Conv(weights, window, groups, 3)
    y = b.add(op, x)
    shift = np.array(max(y.bounds.bits - Bounds.of(*limits).bits - 2, 0))
    return b.add(Rescale((np.array(1),), np.arange(y.channels), shift, *map(np.array, limits)), y)


def _port(shape, limits):
    return Value(shape, Bounds.of(*limits).per_channel(shape))


def layer_graph(name, copies=1, inner=False):
    """Each copy of the layer is an output.

    An `inner` layer has pools of one pixel around it, so that its tensors are not ports, and can
    have other layouts.
    """
    shape, limits, *layer = LAYERS[name]
    b = Builder(integer=True)
    x = _port(shape, limits)

    def copied(value):
        return b.add(Pool("max", (POINT,), 0), value) if inner else value

    source = copied(x)
    return b.finish([x], [copied(add_layer(b, source, limits, *layer)) for _ in range(copies)])


def run_graph(name, limits=(-128, 127)):
    """If the result has the input's shape, the two are added."""
    shape, layers = RUNS[name]
    b = Builder(integer=True)
    x = y = _port(shape, limits)
    for layer in layers:
        y = add_layer(b, y, limits, *layer)
    if y.shape == x.shape:
        one = np.array(1)
        y = b.add(Rescale((one, one), 0 * one, one, *map(np.array, limits)), x, y)
    return b.finish([x], [y])


def fusions_of(graph, profile):
    """Every way to fuse layers, as the index of the run's first group and its tile."""
    fused = FusedGraph.of(graph)
    runs = fusible_runs(fused.groups, [*fused.inputs, *fused.outputs], profile)
    return [(first, x) for first, problems in runs for x in ranked_fusions(problems, profile)]


def drawn_fusions(graph, profile, r):
    """Runs that do not overlap, each with any tile, drawn by the random generator `r`."""
    every = fusions_of(graph, profile)
    found = {}
    free = set(range(len(graph.nodes)))
    for first, fusion in r.sample(every, len(every)):
        if (run := set(range(first, first + fusion.layers))) <= free:
            found[first] = fusion
            free -= run
    return found


def schedules_of(graph, profile):
    """The candidate schedules of each fusion group that has any, by the group's index."""
    problems = enumerate(map(problem_of, partition(graph)))
    return {i: list(ranked(problem, profile)) for i, problem in problems if problem}


@contextmanager
def barriers_checked():
    """Check that a barrier follows each dispatch.

    The validation layer misses hazards between kernels that read and write the same binding.
    """
    vk = binding()
    commands = mock.Mock()
    for name in (names := ("vkCmdDispatch", "vkCmdPipelineBarrier")):
        getattr(commands, name).side_effect = getattr(vk, name)
    with mock.patch.multiple(vk, **{name: getattr(commands, name) for name in names}):
        yield
    order = [name for name, *_ in commands.mock_calls]
    following = {b for a, b in zip(order, [*order[1:], None]) if a == names[0]}
    assert following <= {names[1]}, "a dispatch has no barrier after it"


def check_kernels(graph, profile, batch=1, tuning=None, staged=False, inputs=None):
    """Check the results, spirv-val and the validation layer's messages. Returns the plan."""
    plan, files = compile_kernels(graph, profile, batch, tuning)
    for code in (code for name, code in files.items() if name.endswith(".spv")):
        command = locate.find("spirv-val")[0], "--target-env", plan.environment, "-"
        done = subprocess.run(command, input=code, capture_output=True)
        assert not done.returncode, done.stderr.decode()
    generator = np.random.default_rng(1)
    inputs = inputs or [
        generator.integers(x.bounds.lo, x.bounds.hi, (2 * batch, *x.shape), endpoint=True)
        for x in graph.inputs
    ]
    expected = run(graph, inputs)
    device = devices.choose_device(None, validate=True)
    with (
        validation_messages() as complaints,
        barriers_checked(),
        closing(Runtime(files.__getitem__, plan, device, staged, cached=False)) as runtime,
    ):
        for part in (slice(i, i + batch) for i in range(0, len(inputs[0]), batch)):
            outputs = runtime.run([x[part] for x in inputs])
            for index, (found, truth) in enumerate(zip(outputs, expected, strict=True)):
                np.testing.assert_array_equal(found.ravel(), truth[part].ravel(), f"output {index}")
    assert not complaints, complaints[0]
    return plan


def scheduled_layers(name, schedules, inner=False):
    """A graph with a copy of the layer for each schedule, and the tuning that gives it that."""
    graph = layer_graph(name, len(schedules), inner)
    indices = range(1, 2 * len(schedules), 2) if inner else range(len(schedules))
    return graph, Tuning(schedules=dict(zip(indices, schedules)), dispatch_cost=-1, fusions={})


def check_schedules(name, profile, schedules, inner=False):
    graph, tuning = scheduled_layers(name, schedules, inner)
    check_kernels(graph, profile, tuning=tuning)


def main():
    for layer, variant in itertools.product(LAYERS, VARIANTS):
        profile = profile_named(variant)
        (group,) = partition(layer_graph(layer))
        every = shortlist(problem_of(group), profile, sys.maxsize)
        for start in range(0, len(every), 32):
            for inner in {False, profile.wide_loads}:
                check_schedules(layer, profile, every[start : start + 32], inner)
        print(f"{layer}, {variant}: {len(every)} schedules", flush=True)
    for name, variant in itertools.product(RUNS, ("gpu", "gpu+matrix", "gpu+mixed")):
        graph = run_graph(name)
        every = fusions_of(graph, profile := profile_named(variant))
        for first, fusion in every:
            check_kernels(graph, profile, tuning=Tuning(fusions={first: fusion}))
        print(f"{name}, {variant}: {len(every)} fusions", flush=True)


if __name__ == "__main__":
    main()
