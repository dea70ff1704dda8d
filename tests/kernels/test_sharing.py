"""The `cpu` profile: kernels that layers of one shape share, and the fit to the processor."""

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.profiles import PROFILES, DeviceTraits
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.vulkan import features
from tests.support.host import Host
from tests.support.kernel_interpreter import check_interpreted
from tests.support.kernels import SAME, check_kernels, layer_graph, schedules_of
from tests.support.targets import save_graph

CPU = PROFILES["cpu"]


def repeated_blocks(count, size=6):
    """Each layer has weights, a multiplier, a shift, a clamp and a pad value of its own."""
    generator = np.random.default_rng(0)
    b = Builder(integer=True)
    x = y = Value((size, size, 8), Bounds.of(0, 250).per_channel((1, 1, 8)))
    for i in range(count):
        for shape, window, groups in ((8, 9, 1), (SAME, SAME), 8), ((8, 1, 8), (), 1):
            sums = b.add(Conv(generator.integers(-99, 128, shape), window, groups, 1 + i), y)
            scales = map(np.array, (8 + i % 2, 0, 255 - i))
            y = b.add(Rescale((np.array(3 + 2 * i),), np.arange(8) * 9, *scales), sums)
    return b.finish([x], [y])


def test_layers_of_one_shape_share_a_kernel():
    tuning = Tuning(dispatch_cost=-1)
    plan = check_kernels(repeated_blocks(3), CPU, tuning=tuning)
    assert (len(plan.dispatches), len({x.file for x in plan.dispatches})) == (6, 2)
    assert len({x.bindings for x in plan.dispatches}) == 6
    check_interpreted(repeated_blocks(2, size=3), CPU, tuning)


def test_blocks_that_repeat_in_a_chain_become_a_loop():
    def size(count):
        plan, files = compile_kernels(repeated_blocks(count), CPU)
        (dispatch,) = plan.dispatches
        return len(files[f"kernels/{dispatch.file}"])

    assert size(5) < 1.2 * size(1)
    check_kernels(repeated_blocks(5), CPU)
    check_interpreted(repeated_blocks(2, size=3), CPU)


def test_the_c_host_runs_shared_kernels(tmp_path):
    model = read_hwx(path := save_graph(repeated_blocks(2, size=160), tmp_path))
    folder = tmp_path / "out"
    assert hwexport.spirv(path, folder, profile="cpu")["kernels"] == 4
    assert len(list(folder.glob("kernels/*.spv"))) == 2
    inputs = [x[-1:] for x in stimuli(model, 4)]
    (expected,) = run(model.graph, inputs)
    host = Host(folder, tmp_path)
    status, handle = host.create(folder)
    assert status == 0
    found = np.zeros(expected.shape, np.int64)
    host.run(handle, [np.ascontiguousarray(x, np.int64) for x in inputs], [found])
    host.c.hwexport_destroy(handle)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("register_bytes", "least", "most"), [(512, 4, 8), (2048, 12, 24)])
def test_a_tile_of_doubles_suits_the_registers(register_bytes, least, most):
    profile = CPU.fitted(DeviceTraits(dot=True, register_bytes=register_bytes))
    assert not profile.traits.dot
    b = Builder(integer=True)
    x = Value((56, 56, 64), Bounds.of(0, 255).per_channel((1, 1, 64)))
    y = b.add(Conv(np.random.default_rng(0).integers(-60, 60, (96, 9, 64)), (SAME, SAME)), x)
    (best, *_) = schedules_of(b.finish([x], [y]), profile)[0]
    assert best.product == "double2"
    assert least <= best.pixels * best.channels // best.fields <= most
    check_kernels(layer_graph("two channels"), profile)


@pytest.mark.parametrize(
    ("found", "cap", "expected"),
    [(["X86_V3", "X86_V4"], "", 2048), (["AVX512_SKX"], "avx", 512), (["AVX2"], "", 512)],
)
def test_the_registers_follow_the_processor_and_mesas_cap(found, cap, expected, monkeypatch):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": found}})
    monkeypatch.setenv("GALLIUM_OVERRIDE_CPU_CAPS", cap)
    assert features.register_bytes() == expected
