import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.reductions import Reduce
from hwexport.kernels.profiles import DeviceTraits, MatrixShape
from hwexport.targets.spirv import tuning
from hwexport.targets.spirv.vulkan import devices, pipelines
from tests.support.commands import command, report, small_cnn
from tests.support.kernels import layer_graph
from tests.support.targets import save_graph


@pytest.fixture
def pretend(monkeypatch):
    """Replaces the device list with altered copies of the real device."""
    real = devices.choose_device(None)
    return lambda *changes: monkeypatch.setattr(
        devices, "devices", lambda validate=False: [replace(real, **c) for c in changes]
    )


@pytest.mark.parametrize(
    ("kind", "vendor", "profile", "matrix"),
    [
        ("discrete", 0x10DE, "gpu", True),
        ("integrated", 0x8086, "gpu", True),
        ("integrated", 0x13B5, "mobile", False),
        ("virtual", 0x1AF4, "portable", False),
    ],
)
def test_auto_follows_the_best_device(pretend, kind, vendor, profile, matrix):
    traits = DeviceTraits(True, MatrixShape(16, 16, 32, 32))
    pretend({}, {"kind": kind, "vendor": vendor, "traits": traits})
    chosen = devices.choose_profile("auto", None)
    assert (chosen.name, chosen.traits.matrix is not None) == (profile, matrix)
    assert devices.choose_profile("gpu", None).traits == DeviceTraits(dot=True)  # the same anywhere


def test_an_old_software_driver_gets_portable_kernels_and_no_long_loops(pretend, tmp_path):
    b = Builder(integer=True)
    x = Value((70001, 1), Bounds.of(0, 9).per_channel((1, 1)))
    path = save_graph(b.finish([x], [b.add(Reduce("sum", 0), x)]), tmp_path)
    pretend({"version": 1 << 22 | 3 << 12})
    assert hwexport.spirv(path, tmp_path / "out")["profile"] == "portable"
    with pytest.raises(hwexport.ToolError, match="longer loops"):
        hwexport.bench(tmp_path / "out")


def test_the_newer_of_two_drivers_is_chosen(pretend):
    pretend({"name": "old", "version": 1}, {"name": "new"})
    assert devices.choose_device(None).name == "new"


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ({"profile": "cpu"}, {"features": frozenset()}, "shaderFloat64"),
        ({"profile": "gpu"}, {"features": frozenset()}, "shaderIntegerDotProduct"),
        ({"profile": "gpu", "device": "0"}, {"matrices": ()}, "cooperative matrices"),
    ],
)
def test_a_device_that_lacks_a_feature_names_a_profile(pretend, options, change, words, tmp_path):
    hwexport.spirv(
        save_graph(layer_graph("primes"), tmp_path), tmp_path / "out", batch=4, **options
    )
    pretend(change)
    with pytest.raises(hwexport.ToolError, match=f"{words}.*--profile portable") as caught:
        hwexport.bench(tmp_path / "out")
    assert caught.value.exit_code == 3


def test_the_pipeline_cache_is_kept_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(pipelines, "cache_folder", lambda: tmp_path)
    hwexport.spirv(save_graph(layer_graph("pool"), tmp_path), tmp_path / "out", verify=True)
    (cache,) = (tmp_path / "pipelines").iterdir()
    content = cache.read_bytes()
    assert content[:32] == hashlib.sha256(content[32:]).digest()
    cache.write_bytes(content[:-1])
    assert hwexport.verify(tmp_path / "out", samples=1)["passed"]
    assert cache.read_bytes() == content


def test_a_batch_takes_any_number_of_samples(here):
    command("spirv", small_cnn(here), "--calib", "calib.npz", "--batch", 5, "-o", "out")
    found, expected = (hwexport.run("out", "test.npz", on=on)["y"] for on in (None, "reference"))
    np.testing.assert_array_equal(found, expected, strict=True)
    assert hwexport.verify("out", samples=7)["passed"]
    assert hwexport.bench("out")["batch"] == 5


def test_tune_keeps_the_fastest_and_leaves_the_users_files(here, monkeypatch):
    """The clock is replaced by one for which the last contestant wins."""
    hwexport.spirv(small_cnn(here), "out", calib="calib.npz", batch=2)
    mine = {"notes.txt": "mine", "host/example.c": "/* edited */"}
    for name, text in mine.items():
        (here / "out" / name).write_text(text)
    assert len(report("tune", "out", "--tries", 2)["layers"]) == 4
    monkeypatch.setattr(
        tuning, "_race", lambda field, whole: [1 / (i + 1) for i in range(len(field))]
    )
    found = hwexport.tune("out", tries=2)
    assert found["changed"] and found["after_ms"] < found["before_ms"]
    stored = json.loads((here / "out/kernels/plan.json").read_text())["tuning"]["schedules"]
    assert [str(tuning.Schedule(**s)) for s in stored.values()] == [
        x["schedule"] for x in found["layers"]
    ]
    assert all(x["ms"] < x["default_ms"] for x in found["layers"])
    assert {name: (here / "out" / name).read_text() for name in mine} == mine
    assert hwexport.verify("out", samples=4)["passed"]
    assert hwexport.inspect("out")["tuned_on"] == found["device"]


def test_tune_leaves_out_a_schedule_that_the_device_gets_wrong(here, monkeypatch):
    hwexport.spirv(save_graph(layer_graph("dense"), here), "out")
    compile_fused = tuning.compile_fused
    calls = []

    def faulty(*arguments):
        plan, files = compile_fused(*arguments)
        calls.append(arguments[-1].schedules[0])
        if len(calls) == 2:
            files["kernels/weights.bin"] = bytes(plan.weights_bytes)
        return plan, files

    monkeypatch.setattr(tuning, "compile_fused", faulty)
    (layer,) = hwexport.tune("out", tries=2)["layers"]
    assert (layer["wrong"], layer["schedule"]) == ([str(calls[1])], str(calls[0]))
