"""Both hosts on a simulated GPU, with a watchdog, real drivers' memory types, and faults."""

import ctypes
import itertools
import json
import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.codecs import PortDecoder, PortEncoder
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.kernels import dispatches
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv import compiler, conversions
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.vulkan import doubles, pacing
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.table import open_export
from hwexport.tools import libraries, locate
from tests.support.gpu import CPU, DISCRETE, INTEGRATED, SOURCES, SimulatedGpu
from tests.support.host import Format
from tests.support.kernels import check_kernels, layer_graph
from tests.support.random_scans import random_scan
from tests.support.targets import save_graph

STORED = Path(__file__).parents[2]
LIMIT = pacing.LIMIT_SECONDS
DEVICE_LOST = 8
BUSY = 11
TIMEOUT = 12


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return SimulatedGpu(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def gpu(simulated, monkeypatch):
    return simulated.attach(monkeypatch)


@pytest.fixture(params=["python", "c"])
def opened(request, simulated, gpu):
    return getattr(simulated, f"in_{request.param}")


def exported(graph, folder, **options):
    hwexport.spirv(save_graph(graph, folder), folder / "out", **options)
    return folder / "out"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One dispatch of many workgroups, in a grid of several rows, and a port of several blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatches, "MAX_WORKGROUPS", 13)
        folder = tmp_path_factory.mktemp("large")
        out = exported(layer_graph("pool"), folder, profile="portable", batch=900)
    (dispatch,) = plan_of(out)["dispatches"]
    assert dispatch["groups"][1] > 2
    return out


def plan_of(folder):
    return json.loads((folder / "kernels/plan.json").read_text())


def workgroups(folder):
    return sum(math.prod(x["groups"]) for x in plan_of(folder)["dispatches"])


def check_runs(host, folder, gpu, count=3):
    """Each run has other inputs, so that a missing slice shows. Returns their submissions."""
    model = read_hwx(folder / "model.hwx")
    batch = plan_of(folder).get("batch", 1)
    samples = stimuli(model, count * batch)
    submissions = []
    for start in range(0, count * batch, batch):
        inputs = [x[start : start + batch] for x in samples]
        before = gpu.submissions
        found = host(inputs)
        submissions.append(gpu.submissions - before)
        np.testing.assert_equal(found, list(model.restore(run(model.graph, inputs)).values()))
    return submissions


@pytest.mark.parametrize("kind", [INTEGRATED, DISCRETE])
def test_one_huge_dispatch_and_its_copies_are_split(opened, gpu, large, kind):
    gpu.kind = kind
    gpu.workgroup_seconds = 0.012
    gpu.byte_seconds = 3e-7  # 20 ms a block
    with opened(large) as host:
        _, second, third = check_runs(host, large, gpu)
    assert gpu.longest < 1.3 * LIMIT
    assert second == third <= workgroups(large) / 3 + (12 if kind == DISCRETE else 0)


def test_frames_are_paced_without_waiting_and_time_out(simulated, gpu, large):
    gpu.kind = DISCRETE
    gpu.workgroup_seconds = 0.012
    host = simulated.host
    (codes,) = stimuli(read_hwx(large / "model.hwx"), 2 * 900)
    (expected,) = hwexport.run(large, codes, on="reference", raw=True).values()
    whole = [Format.of("int32")]
    with host.opened(large) as model:
        assert host.prepare(model, 2, whole, whole) == 0
        for frame, part in enumerate(np.split(codes, 2)):
            host.array(model, "input", frame).view(np.int32)[:] = part.ravel()
            assert host.submit(model, frame) == 0
        assert host.wait(model, 0, ctypes.c_uint64(1000)) == TIMEOUT
        assert host.submit(model, 0) == BUSY
        for frame, part in enumerate(np.split(expected, 2)):
            assert host.wait(model, frame) == host.wait(model, frame, ctypes.c_uint64(0)) == 0
            found = host.array(model, "output", frame).view(np.int32)
            np.testing.assert_array_equal(found, part.ravel())
        assert gpu.longest < 1.3 * LIMIT
        gpu.watchdog_seconds = 0
        assert host.submit(model, 0) == 0
        assert host.wait(model, 0) == host.submit(model, 1) == DEVICE_LOST


def test_on_a_gpu_kernels_convert_the_floats_of_a_plain_run(simulated, gpu, large, monkeypatch):
    gpu.kind = DISCRETE
    _, export = open_export(large)
    (codes,) = stimuli(export.model, 900)
    values = np.float32(codes + 0.5)
    whole = hwexport.run(large, codes, on="reference")["y0"]
    expected = export.model.decode(run(export.model.graph, export.model.encode({"x0": values})))[
        "y0"
    ]
    with simulated.host.opened(large) as model:
        loaded = gpu.allocation_count
        simulated.host.run(model, [values], [found := np.empty(expected.shape, np.float32)])
        assert gpu.allocation_count > loaded  # the arrays and the tables
    np.testing.assert_array_equal(found, expected)
    monkeypatch.delattr(PortEncoder, "encode")
    monkeypatch.delattr(PortDecoder, "decode")
    with hwexport.load(large) as session:
        np.testing.assert_array_equal(session.run(codes.astype(np.int32))["y0"], whole)


def test_on_a_gpu_a_session_converts_with_kernels_as_bench_does(gpu, tmp_path, monkeypatch):
    path = save_graph(layer_graph("primes"), tmp_path)
    hwexport.spirv(path, tmp_path / "out", profile="portable")
    model = read_hwx(path)
    samples = {x.name: x.restore(x.decode(y[:1])) for x, y in zip(model.inputs, stimuli(model, 4))}
    expected = hwexport.run(path, samples)
    monkeypatch.delattr(PortEncoder, "encode")
    monkeypatch.delattr(PortDecoder, "decode")
    with hwexport.load(tmp_path / "out") as session:
        np.testing.assert_equal(session.run(samples), expected)


def test_on_a_gpu_verify_tries_the_port_kernels(gpu, tmp_path, monkeypatch):
    out = exported(layer_graph("pool"), tmp_path, profile="portable", batch=2)
    assert hwexport.verify(out, samples=3)["passed"]
    monkeypatch.setattr(conversions, "_merged_axes", lambda *_: [])
    with pytest.raises(hwexport.TargetError, match="kernels that convert the ports"):
        hwexport.verify(out, samples=3)


def test_the_simulated_watchdog_bites_work_that_is_not_split(opened, gpu, large):
    gpu.kind = CPU
    gpu.workgroup_seconds = 1 / workgroups(large)
    with opened(large) as host, pytest.raises(hwexport.ToolError, match="was lost"):
        check_runs(host, large, gpu)


def test_quick_work_ends_up_in_one_submission(opened, gpu, large):
    gpu.kind = DISCRETE
    gpu.submit_seconds = 0.012
    with opened(large) as host:
        first, _, third = check_runs(host, large, gpu)
    assert first > 3
    assert third == 1


def test_slow_workgroups_still_run_in_parallel(opened, gpu, large):
    gpu.workgroup_seconds = 0.08
    gpu.parallel = 16
    with opened(large) as host:
        _, second = check_runs(host, large, gpu, 2)
    assert second <= workgroups(large) / 16 + 1
    assert gpu.longest < gpu.watchdog_seconds


def test_repeated_dispatches_keep_their_iteration_across_submissions(
    opened, gpu, tmp_path, monkeypatch
):
    original = compiler.compile_kernels
    free_dispatches = Tuning(dispatch_cost=-1e9)
    monkeypatch.setattr(compiler, "compile_kernels", lambda *x: original(*x, free_dispatches))
    out = exported(random_scan(1), tmp_path, profile="portable", batch=2)
    (repeat,) = (x["repeat"] for x in plan_of(out)["dispatches"] if "repeat" in x)
    assert repeat["times"] > 2
    gpu.workgroup_seconds = 0.2
    gpu.parallel = 1000
    with opened(out) as host:
        assert min(check_runs(host, out, gpu)) >= repeat["times"] * repeat["dispatches"]


@pytest.mark.parametrize("name", ["version1/spirv", "version2/cpu", "version2/gpu"])
def test_stored_exports_are_paced_too(opened, gpu, name):
    gpu.kind = DISCRETE
    gpu.submit_seconds = 0.2
    with opened(STORED / name) as host:
        assert min(check_runs(host, STORED / name, gpu)) >= 3  # in, the kernel, and out


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_the_validation_layer_accepts_slices(profile, monkeypatch):
    monkeypatch.setattr(Device, "has_watchdog", True)
    monkeypatch.setattr(pacing, "LIMIT_SECONDS", 1e-9)
    plan = check_kernels(layer_graph("pool"), PROFILES[profile], 200, staged=True)
    assert max(x.groups[0] for x in plan.dispatches) > 1


def test_the_boxes_of_any_range_cover_it_once():
    grid = 3, 4, 2
    numbers = np.arange(24).reshape(grid[::-1])
    for start, stop in itertools.combinations(range(25), 2):
        boxes = pacing.boxes(grid, range(start, stop))
        parts = [numbers[z : z + d, y : y + h, x : x + w] for (x, y, z), (w, h, d) in boxes]
        assert np.concatenate(parts, axis=None).tolist() == list(range(start, stop))


RADV = 1, 1, 6, 7, 7, 14, 14, 193, 198, 199, 206


@pytest.mark.parametrize(
    ("kind", "types", "full", "expected"),
    [
        pytest.param(INTEGRATED, RADV, 0, [1, 1, 14], id="Van Gogh"),
        pytest.param(INTEGRATED, RADV, 0b11011, [6, 6, 14], id="Van Gogh with a full heap"),
        pytest.param(INTEGRATED, (7, 15, 11, 17), 0, [15, 7], id="Adreno"),
        pytest.param(INTEGRATED, (15, 7), 0, [15, 15], id="M1"),
        pytest.param(INTEGRATED, (7, 11, 17), 0, [7, 7], id="no cached coherent type"),
        pytest.param(DISCRETE, (1, 7, 14), 0, [1, 1, 14], id="Ampere"),
        pytest.param(DISCRETE, (0, 1, 6, 14, 7), 0, [1, 1, 14], id="system memory first"),
    ],
)
def test_memory_is_the_devices_own(opened, gpu, kind, types, full, expected):
    """The flags are those of the arena, the weights, and any staging buffer."""
    gpu.kind = kind
    gpu.full_types = full
    gpu.use_types(types)
    with opened(folder := STORED / "version2/gpu") as host:
        check_runs(host, folder, gpu, 1)
    assert gpu.allocations[: gpu.allocation_count] == expected


def test_full_memory_is_named(opened, gpu):
    gpu.full_types = 1
    with pytest.raises(hwexport.ToolError, match="out of memory"), opened(STORED / "version2/gpu"):
        pass


@pytest.mark.parametrize("submission", [1, 3, 7])  # while loading, measuring and running
def test_a_lost_device_is_named_and_can_be_opened_again(opened, gpu, submission):
    folder = STORED / "version2/gpu"
    gpu.kind = DISCRETE
    gpu.lose_at = submission
    with pytest.raises(hwexport.ToolError, match="was lost"), opened(folder) as host:
        with pytest.raises(hwexport.ToolError, match="was lost"):
            check_runs(host, folder, gpu, 6)
        check_runs(host, folder, gpu, 1)
    assert gpu.submissions == submission
    with opened(folder) as host:
        check_runs(host, folder, gpu)


def assembled(change=lambda text: text):
    lines = re.findall(r", +/\* (.*) \*/", (SOURCES / "doubles.inc").read_text())
    command = "spirv-as", "--target-env", "vulkan1.1", "-", "-o", "-"
    source = change("\n".join(lines)).encode()
    done = subprocess.run(command, input=source, capture_output=True, env=locate.environment())
    assert not done.returncode, done.stderr
    return done.stdout


def test_the_comments_of_the_doubles_kernel_are_its_source():
    assert assembled()[12:] == doubles.kernel()[12:]  # the header names the assembler


@pytest.mark.parametrize("lost_bits", [0, 1, 31])
def test_a_cpu_export_is_refused_only_if_doubles_round(opened, gpu, lost_bits, tmp_path):
    truncation = (
        f"%all = OpBitcast %long %sum\n%rest = OpShiftRightLogical %long %all %c{lost_bits}\n"
        f"%found = OpShiftLeftLogical %long %rest %c{lost_bits}"
    )
    out = exported(layer_graph("primes"), tmp_path, profile="cpu")
    assert "shaderFloat64" in plan_of(out)["features"]
    if not lost_bits:
        with opened(out) as host:
            check_runs(host, out, gpu)
        return
    gpu.code = code = assembled(
        lambda text: text.replace("%found = OpBitcast %long %sum", truncation)
    )
    gpu.code_bytes = len(code)
    with pytest.raises(hwexport.ToolError, match=r"rounds.*--profile portable"), opened(out):
        pass


@pytest.mark.parametrize(("bits", "ms"), [(0, None), (36, 0.1), (48, 0.1), (64, 0.1)])
def test_timestamps_that_wrap_or_are_missing(gpu, bits, ms, tmp_path):
    gpu.timestamp_bits = bits
    gpu.first_tick = -30
    out = exported(layer_graph("pool"), tmp_path, profile="portable")
    (kernel,) = hwexport.bench(out)["kernels"]
    assert kernel["ms"] == (ms and pytest.approx(ms))


def test_the_advice_on_macos_moves_on_with_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(libraries, "_MACOS_PREFIXES", [str(tmp_path)])
    assert "brew install molten-vk vulkan-loader" in libraries.loader_advice()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libvulkan.dylib").touch()
    before = Path.cwd()
    with libraries.vulkan_loader_in_reach():
        assert Path("libvulkan.dylib").exists()
    assert Path.cwd() == before
    assert f"DYLD_LIBRARY_PATH={tmp_path / 'lib'}" in libraries.loader_advice()
    assert "MoltenVK_icd.json" in libraries.driver_advice()
