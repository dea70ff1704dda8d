import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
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
from tests.support.builder import Net
from tests.support.commands import small_cnn
from tests.support.host import Format, Host, build, build_application, run_validated
from tests.support.kernels import layer_graph
from tests.support.random_graphs import random_graph
from tests.support.targets import save_graph, with_channel_scales

STORED = Path(__file__).parents[2]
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
    samples.astype(np.float32).tofile(work / "x.f32")
    done = run_validated(example, export, work / "x.f32", work / "y.f32")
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
    stored = STORED / "version1"
    data = np.load(stored / "dense.npz")
    found = run_example(example, stored / "spirv", data["x"], tmp_path)
    np.testing.assert_array_equal(found, data["y"].ravel())


@pytest.mark.parametrize("header", ["released", "present"])
def test_a_program_for_the_released_header_still_works(export, host, header, tmp_path):
    """With the released header, it is a compiled program that gets a newer library."""
    released = STORED / "version3" / "host"
    source = shutil.copy(released / "example.c", tmp_path)
    include = released if header == "released" else export / "host"
    program = build(tmp_path / "old", "-I", include, source, export.parent / "host.so")
    data = np.load(STORED / "version1" / "dense.npz")
    found = run_example(program, STORED / "version1" / "spirv", data["x"], tmp_path)
    np.testing.assert_array_equal(found, data["y"].ravel())


def test_frames_in_flight_carry_the_state_of_a_stored_export(host):
    folder = STORED / "version3" / "spirv"
    (port,) = read_hwx(folder / "model.hwx").inputs
    samples = np.random.default_rng(0).normal(size=(4, *port.shape)).astype(np.float32)
    (expected,) = hwexport.run(folder, samples, on="reference").values()
    with host.opened(folder, staged=True) as model:
        assert host.prepare(model, 3, [Format.of("float32")], [Format.of("float32")]) == 0
        for frame in range(3):
            host.array(model, "input", frame).view(np.float32)[:] = samples[frame].ravel()
            assert host.submit(model, frame) == 0
        host.run(model, [samples[3]], [last := np.empty(expected[3].size, np.float32)])
        assert [host.wait(model, frame) for frame in (2, 0, 1)] == [0] * 3
        found = [host.array(model, "output", frame).view(np.float32) for frame in range(3)]
        np.testing.assert_array_equal([*found, last], expected.reshape(4, -1))


def test_the_readme_builds_as_it_stands_and_the_camera_classifies(tmp_path):
    g = Net("camera")
    features = g.op("Flatten", g.relu(g.conv(g.input(3, 6, 9, low=-2.0, high=2.0), 3, 4)))
    onnx.save(g.model(g.dense(features, 4 * 4 * 7, 5, out="y")), tmp_path / "m.onnx")
    out = tmp_path / "an export"
    hwexport.spirv(tmp_path / "m.onnx", out, calib={"x": g.draw(8)["x"][:, 0]})
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (out / "README.md").read_text().split("from C")[1])
    bare = {name: x for name, x in os.environ.items() if not name.startswith(("VK_", "VULKAN"))}
    script = "".join(blocks[:3]).replace("-O2", "-O0").replace("Release", "Debug")  # to be quick
    done = subprocess.run(["sh", "-ec", script], cwd=out, env=bare, capture_output=True, text=True)
    assert done.stdout.count("input x: 162 values") == 2, done.stderr

    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 9, 3), np.uint8)
    pixels.tofile(tmp_path / "frames")
    mean, deviation = np.float32([[124, 116, 104], [58, 57, 56]])
    scores = hwexport.run(out, ((pixels - mean) / deviation).transpose(0, 3, 1, 2), on="reference")
    with (tmp_path / "frames").open("rb") as frames:
        done = run_validated(
            out / "build/camera", out, *map(str, [*mean, *deviation]), stdin=frames
        )
    lines = [
        f"frame {i}: class {y.argmax()}, score {y.max():.9g}" for i, y in enumerate(scores["y"])
    ]
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", lines)


def test_an_application_brings_its_device_and_buffers_and_embeds_the_export(export, tmp_path):
    out = tmp_path / "out"
    hwexport.spirv(export / "model.hwx", out, profile="gpu")
    program = build_application(out, tmp_path)
    samples = np.load(export.parent / "test.npz")["x"][:5]
    expected = hwexport.run(out, samples, on="reference")["y"]
    shutil.rmtree(out)
    samples.tofile(tmp_path / "x.f32")
    done = run_validated(program, tmp_path / "x.f32", tmp_path / "y.f32")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y.f32", np.float32), expected.ravel())


def test_a_project_with_only_cxx_embeds_the_export(export, tmp_path):
    (tmp_path / "main.cpp").write_text(
        '#include "hwexport.h"\nextern "C" hwexport_reader read_model;\n'
        'int main() { size_t size; return !read_model(0, "kernels/plan.json", &size); }\n'
    )
    program = build_application(export, tmp_path, tmp_path / "main.cpp")
    assert subprocess.run([program]).returncode == 0


def test_the_header_serves_cxx(export):
    headers = '"hwexport.h"', "<vulkan/vulkan.h>", '"hwexport.h"'
    source = "".join(f"#include {name}\n" for name in headers) + "hwexport_buffer buffer;"
    includes = "-I", export / "host", "-isystem", tool_folder() / "include"
    command = "c++", "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", *includes, "-xc++", "-"
    assert subprocess.run(command, input=source, text=True).returncode == 0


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
        (edit("manifest.json", lambda m: m.update(version=5)), FORMAT),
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
