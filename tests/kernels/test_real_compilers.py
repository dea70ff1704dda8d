"""A sample of kernels, through Mesa's compilers for AMD, NVIDIA, Adreno and Apple GPUs."""

import numpy as np
import pytest

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.reductions import Reduce
from hwexport.kernels.profiles import PROFILES, DeviceTraits
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.vulkan.devices import choose_device, choose_profile
from hwexport.targets.spirv.vulkan.runtime import check_device
from tests.support import kernels, machine_code, mesa
from tests.support.kernels import HALVING, SAME
from tests.support.random_scans import random_scan

LAYERS = [  # a stem, an inverted residual, and a dense 3x3 layer on a small image
    (32, (HALVING, HALVING), 1, 8),
    (96, (), 1, 8),
    (96, (HALVING, HALVING), 96, 8),
    (64, (), 1, 8),
    (256, (SAME, SAME), 1, 8),
]


def network():
    b = Builder(integer=True)
    x = y = Value((112, 112, 3), Bounds.of(0, 255).per_channel((1, 1, 3)))
    for layer in LAYERS:
        y = kernels.add_layer(b, y, (0, 255), *layer)
    return b.finish([x], [b.add(Reduce("sum", 0), y)])


def sample():
    """This runs on the chip."""
    device = choose_device(None)
    fitted = choose_profile("auto", None)
    exports = {
        "fitted": compile_kernels(network(), fitted),
        "scan": compile_kernels(random_scan(7), fitted),
        "portable": compile_kernels(kernels.layer_graph("primes"), PROFILES["portable"]),
    }
    counts = {name: machine_code.compiled(*export, device) for name, export in exports.items()}
    return fitted, exports["fitted"][0].needs, counts


@pytest.mark.parametrize("chip", mesa.CHIPS)
def test_the_kernels_compile_to_the_chips_own_instructions(chip):
    profile, needs, counts = mesa.on_chip(chip, sample)
    assert not any(x.failed or x.spills for export in counts.values() for x in export)
    assert profile.traits.dot == (chip != "apple:m1")
    assert profile.traits.mixed_dot == (chip == "adreno:740")
    assert ("cooperativeMatrix" in needs) == (chip in ("amd:navi31", "nv:172"))
    found = machine_code.summary(counts["fitted"])
    assert found["narrow"] == 0
    if profile.traits.dot:
        assert found["without_dot"] == 0
        heaviest = counts["fitted"][np.argmax([x.macs for x in counts["fitted"]])]
        assert heaviest.wide_loads
        assert found["dot_share"] > 0.45 or profile.traits.matrix


def for_subgroups_of(size):
    """This runs on the chip."""
    device = choose_device(None)
    graph = kernels.layer_graph("deep")
    profile = PROFILES["gpu"].fitted(DeviceTraits(dot=True, subgroup=size))
    (every,) = kernels.schedules_of(graph, profile).values()
    tuning = Tuning(schedules={0: next(s for s in every if s.team > 1 and s.width == 1)})
    plan, files = compile_kernels(graph, profile, tuning=tuning)
    check_device(plan, device)
    (counts,) = machine_code.compiled(plan, files, device)
    return device.traits.subgroup, plan.dispatches[0].subgroup_size, counts.failed


def test_a_chip_takes_an_export_for_another_of_its_subgroup_sizes():
    assert mesa.on_chip("amd:vangogh", for_subgroups_of, 32) == (64, 32, False)
