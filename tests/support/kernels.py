"""Checks kernels without an export folder, and defines layers with awkward shapes.

`python -m tests.support.kernels` checks every schedule that `tune` could choose for those layers.
"""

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
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.tuning import shortlist
from hwexport.targets.spirv.vulkan import devices
from hwexport.targets.spirv.vulkan.instance import binding, validation_messages
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.tools import locate

VARIANTS = (*PROFILES, "mobile+dot", "gpu+matrix")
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
    "pool": ((11, 13, 5), (-128, 127), None, (WindowAxis(3, 2, 1, 1, 1), WindowAxis(2, 3)), 1, 0),
}


def profile_named(name):
    """`PROFILE+TRAIT` adds a trait that the software driver supports but does not accelerate."""
    base, _, trait = name.partition("+")
    traits = devices.choose_device(None).traits
    assert traits.matrix, "the device has no cooperative matrices"
    return PROFILES[base].fitted(replace(traits, dot=trait == "dot")) if trait else PROFILES[base]


def layer_graph(name, copies=1):
    """Each copy of the layer is an output. It is rescaled so that few results saturate."""
    shape, (lo, hi), outputs, window, groups, bits = LAYERS[name]
    b = Builder(integer=True)
    x = Value(shape, Bounds.of(lo, hi).per_channel(shape))
    op = Pool("max", window, lo)
    generator = np.random.default_rng(0)
    if outputs:
        size = outputs, math.prod(s.kernel for s in window), shape[-1] // groups
        op = Conv(generator.integers(-1 << bits - 1, 1 << bits - 1, size), window, groups, 3)
    results = []
    for _ in range(copies):
        y = b.add(op, x)
        shift = np.array(max(y.bounds.bits - Bounds.of(lo, hi).bits - 2, 0))
        limits = np.array(lo), np.array(hi)
        results.append(b.add(Rescale((np.array(1),), np.arange(y.channels), shift, *limits), y))
    return b.finish([x], results)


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


def check_schedules(name, profile, schedules):
    tuning = Tuning(schedules=dict(enumerate(schedules)), dispatch_cost=-1)
    check_kernels(layer_graph(name, len(schedules)), profile, tuning=tuning)


if __name__ == "__main__":
    for layer in LAYERS:
        for variant in VARIANTS:
            profile = profile_named(variant)
            (group,) = partition(layer_graph(layer))
            every = shortlist(problem_of(group), profile, sys.maxsize)
            for start in range(0, len(every), 32):
                check_schedules(layer, profile, every[start : start + 32])
            print(f"{layer}, {variant}: {len(every)} schedules", flush=True)
