import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Graph, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.profiles import PROFILES
from hwexport.tools.locate import tool_folder
from tests.support.commands import small_cnn
from tests.support.host import Host, build
from tests.support.kernels import layer_graph
from tests.support.random_graphs import random_graph
from tests.support.targets import save_graph, with_channel_scales

FILE = 2
FORMAT = 3
NO_DEVICE = 4
FEATURE = 5


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cnn")
    hwexport.spirv(small_cnn(folder), folder / "out", calib=folder / "calib.npz", batch=3)
    return folder / "out"


@pytest.fixture(scope="module")
def host(export):
    return Host(export, export.parent)


@pytest.fixture(scope="module")
def example(export):
    return build(export.parent / "example", *(export / "host").glob("*.c"))


def run_example(example, export, samples, work):
    """Under the validation layer, which prints what it objects to, leaks included."""
    samples.astype(np.float32).tofile(work / "x.f32")
    settings = {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_VALIDATE_SYNC": "1",
        "VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
        "LD_LIBRARY_PATH": str(tool_folder() / "lib"),
    }
    command = example, export, work / "x.f32", work / "y.f32"
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    return np.fromfile(work / "y.f32", np.float32)


def test_the_example_gives_the_bits_of_the_reference(export, example, tmp_path):
    samples = 1.5 * np.load(export.parent / "test.npz")["x"]  # some saturate, in 10.67 batches
    expected = hwexport.run(export, samples, on="reference")["y"]
    np.testing.assert_array_equal(run_example(example, export, samples, tmp_path), expected.ravel())
    listing = subprocess.run([example, export], capture_output=True, text=True, check=True).stdout
    assert "input x: 216 values" in listing


def test_ports_with_a_scale_for_each_channel(export, example, tmp_path):
    saved = with_channel_scales(export / "model.hwx", tmp_path / "m.hwx")
    out = tmp_path / "out"
    hwexport.spirv(saved, out, batch=2)
    versions = [json.loads((x / "manifest.json").read_text())["version"] for x in (export, out)]
    assert versions == [2, 3]
    samples = np.load(export.parent / "test.npz")["x"]
    expected = hwexport.run(out, samples, on="reference")["y"]
    np.testing.assert_array_equal(hwexport.run(out, samples)["y"], expected)
    np.testing.assert_array_equal(run_example(example, out, samples, tmp_path), expected.ravel())


def test_it_runs_an_export_of_format_version_1(example, tmp_path):
    stored = Path(__file__).parents[2] / "version1"
    data = np.load(stored / "dense.npz")
    found = run_example(example, stored / "spirv", data["x"], tmp_path)
    np.testing.assert_array_equal(found, data["y"].ravel())


@pytest.mark.parametrize("options", [{"profile": "gpu"}, {"profile": "gpu", "device": "0"}])
def test_it_enables_the_features_of_a_gpu_export(example, options, tmp_path):
    path = save_graph(layer_graph("primes"), tmp_path)
    features = hwexport.spirv(path, tmp_path / "out", batch=4, **options)["features"]
    assert ("cooperativeMatrix" if "device" in options else "shaderIntegerDotProduct") in features
    (samples,) = stimuli(read_hwx(path), 4)
    found = run_example(example, tmp_path / "out", samples, tmp_path)
    np.testing.assert_array_equal(found, hwexport.run(path, samples)["y0"].ravel())


@pytest.mark.parametrize("seed", range(8))
def test_codes_of_every_width_pass_through(host, seed, tmp_path, monkeypatch):
    graph = random_graph(seed)
    name = list(PROFILES)[seed % 4]
    if seed == 1:  # a split plan with interleaved ports
        graph = layer_graph("primes")
        narrow = replace(PROFILES[name].traits, binding_bytes=1 << 13)
        monkeypatch.setitem(PROFILES, name, replace(PROFILES[name], traits=narrow))
    path = save_graph(graph, tmp_path)
    batch = 20 if seed == 1 else 2
    hwexport.spirv(path, tmp_path / "out", profile=name, batch=batch)
    inputs = stimuli(read_hwx(path), batch)
    expected = hwexport.run(path, {f"x{i}": x for i, x in enumerate(inputs)}, raw=True)
    status, model = host.create(tmp_path / "out", staged=seed % 2)
    assert status == 0
    host.run(model, inputs, found := [np.empty_like(y) for y in expected.values()])
    host.c.hwexport_destroy(model)
    np.testing.assert_equal(found, list(expected.values()))


@pytest.mark.parametrize(
    "port",
    [
        {"scale": 0.1, "zero_point": 3},
        {"scale": 0.37, "zero_point": -2.5},
        {"scale": 0.25, "zero_point": 1, "rounding": "sticky"},
        {"scale": 0.1, "dtype": "float64"},
    ],
)
def test_real_values_round_as_in_python(host, port, tmp_path):
    """The values lie at the ties between codes, and one float to either side."""
    x = Value((2, 100, 3), Bounds.of(-100, 100).per_channel((2, 100, 3)))
    near = Port(
        **{"name": 'a "b"\n', "dtype": "float32", "shape": (3, 2, 100), "axes": (1, 2, 0)} | port
    )
    far = Port("y", "int8", (100, 3, 2), (2, 0, 1), 2.0)
    (tmp_path / "m.hwx").write_bytes(hwx.dumps(Model(Graph((x,), (), (x,)), (near,), (far,))))
    hwexport.spirv(tmp_path / "m.hwx", tmp_path / "out")
    ties = np.float32(np.arange(-100, 100) * 1.5 * near.scale)
    values = np.stack([np.nextafter(ties, -999), ties, np.nextafter(ties, 999)]).reshape(
        1, 3, 2, 100
    )
    _, model = host.create(tmp_path / "out")
    host.run(model, [values], [found := np.empty((1, 100, 3, 2), np.float32)])
    host.c.hwexport_destroy(model)
    np.testing.assert_array_equal(found, hwexport.run(tmp_path / "m.hwx", values)["y"])


def edit(name, change):
    def damage(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return damage


def halve(pattern):
    return lambda folder: os.truncate(
        path := next(folder.glob(pattern)), path.stat().st_size // 8 * 4
    )


PLAN = "kernels/plan.json"


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (shutil.rmtree, FILE),
        (halve(PLAN), FORMAT),
        (halve("kernels/*.bin"), FORMAT),
        (halve("kernels/*.spv"), FORMAT),
        (edit("manifest.json", lambda m: m.update(version=4)), FORMAT),
        (edit("manifest.json", lambda m: m["inputs"][0].update(layout=[0, 0, 1, 2])), FORMAT),
        (edit(PLAN, lambda p: p["outputs"][0].update(offset_words=10**6)), FORMAT),
        (edit(PLAN, lambda p: p["dispatches"][0].update(file="../model.hwx")), FORMAT),
        (edit(PLAN, lambda p: p["dispatches"][0].pop("groups")), FORMAT),
        (edit(PLAN, lambda p: p.update(features=["cooperativeMatrix"])), FEATURE),
    ],
)
def test_a_failure_has_its_code_and_leaves_no_model(host, export, damage, expected, tmp_path):
    damage(folder := shutil.copytree(export, tmp_path / "out"))
    status, model = host.create(folder)
    assert (status, model.value) == (expected, None)


def test_options_choose_the_device_and_keep_a_cache(host, export, tmp_path):
    assert host.create(export, device=b"nonesuch")[0] == NO_DEVICE
    cache = tmp_path / "cache"
    cache.write_bytes(b"not a pipeline cache")
    for device in b"0", b"LLVMpipe":
        status, model = host.create(export, device=device, cache=bytes(cache))
        host.c.hwexport_destroy(model)
        assert status == 0
        assert cache.read_bytes()[8:12] == (32).to_bytes(4, "little")  # Vulkan's header
