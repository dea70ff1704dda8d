"""`hwexport webgpu`, and the commands on its export."""

import json
import shutil
import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import hwexport
from hwexport.cli.commands import app
from hwexport.targets.webgpu import adapters, compiler
from hwexport.targets.webgpu.runtime import WgpuRuntime
from tests.support.commands import small_cnn
from tests.support.stateful import signal_model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("webgpu")
    hwexport.quantize(small_cnn(folder), folder / "model.hwx", calib=folder / "calib.npz")
    hwexport.webgpu(folder / "model.hwx", folder / "site", batch=3)
    return folder


@pytest.fixture
def site(made, tmp_path):
    return shutil.copytree(made / "site", tmp_path / "site")


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def cli(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_the_command_takes_a_config_and_gives_the_same_bytes(made, here):
    (here / "all.toml").write_text("batch = 3\nii = 100\n")
    report = json.loads(cli("webgpu", made / "model.hwx", "--config", "all.toml", "--json"))
    assert (report["target"], report["profile"], report["batch"]) == ("webgpu", "mobile", 3)
    assert contents(here / "model_webgpu") == contents(made / "site")


def test_run_verify_and_bench(made, site, monkeypatch):
    monkeypatch.setattr("hwexport.targets.batches._BENCH_SECONDS", 0)
    samples = np.load(made / "test.npz")["x"][:7]
    np.testing.assert_equal(hwexport.run(site, samples), hwexport.run(made / "model.hwx", samples))
    assert "Bit-exact" in cli("verify", site, "--on", "webgpu")
    assert "tune" not in cli("bench", site).replace(str(site), "")
    timed = hwexport.bench(site)
    assert timed["batch"] == 3
    assert all(kernel["ms"] > 0 for kernel in timed["kernels"])
    assert all(x in (site / "report.html").read_text() for x in ("Bit-exact", "samples a second"))
    with pytest.raises(hwexport.InputError, match="visitors' GPUs"):
        hwexport.tune(site)


def test_verify_runs_the_files_as_they_are(site):
    kernel = min(site.glob("kernels/0*.wgsl"))
    kernel.write_text(kernel.read_text().replace("u32(dot4I8Packed(", "u32(999 + dot4I8Packed("))
    assert hwexport.verify(site, samples=3)["mismatches"]
    kernel.write_text("fn main( {")
    with pytest.raises(hwexport.TargetError, match=f"{kernel.name} is not a valid kernel"):
        hwexport.verify(site)
    (site / "kernels/weights.bin").write_bytes(bytes(16))
    with pytest.raises(hwexport.TargetError, match=r"weights\.bin has 16 bytes"):
        hwexport.verify(site)


def test_only_the_spacing_of_the_plan_may_change(site):
    plan = json.loads((path := site / "kernels/plan.json").read_text())
    path.write_text(json.dumps(plan))
    shutil.rmtree(site / "demo")
    assert hwexport.verify(site, samples=1)["passed"]
    path.write_text(json.dumps(plan | {"arena_bytes": 16}))
    with pytest.raises(hwexport.InputError, match="does not belong"):
        hwexport.verify(site)


def test_a_missing_or_unfit_adapter(made, site, monkeypatch):
    with pytest.raises(hwexport.ToolError, match="No WebGPU adapter matches 'abacus'"):
        hwexport.verify(site, device="abacus")
    old = replace(adapters.choose_adapter(None), kind="CPU", mesa=22)
    monkeypatch.setattr(adapters, "adapters", lambda: [old])
    monkeypatch.setattr(compiler, "MAX_ITERATIONS", -1)
    hwexport.webgpu(made / "model.hwx", site)
    with pytest.raises(hwexport.ToolError, match="longer loops"):
        hwexport.verify(site)
    monkeypatch.setattr(adapters, "adapters", list)
    assert hwexport.webgpu(made / "model.hwx", site)["kernels"], "exporting needs no adapter"
    with pytest.raises(hwexport.ToolError, match="There is no WebGPU adapter"):
        hwexport.verify(site)


def test_a_state_refuses_a_batch(tmp_path):
    g, y = signal_model("tcn", 1)
    with pytest.raises(hwexport.InputError, match="each needs the state"):
        hwexport.webgpu(g.model(y), tmp_path, continuous="x:2", calib=g.draw(8), batch=2)


def test_sessions_share_a_device_and_outlast_an_interrupt(made, site, monkeypatch):
    samples = np.load(made / "test.npz")["x"][:6]
    expected = hwexport.run(made / "model.hwx", samples[3:])
    with hwexport.load(site) as session:
        session.run(samples)
        threads = threading.active_count()
        hwexport.run(site, samples)
        assert threading.active_count() == threads, "each device leaves a thread behind"
        buffer = adapters.wgpu().backends.wgpu_native.GPUBuffer
        for place in (WgpuRuntime, "_encode"), (buffer, "read_mapped"), (buffer, "unmap"):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(*place, mock.Mock(side_effect=KeyboardInterrupt))
                session.run(samples[:3])
            np.testing.assert_equal(session.run(samples[3:]), expected)


def test_a_forked_process_is_refused(site, monkeypatch):
    adapters.choose_adapter(None)
    monkeypatch.setattr(adapters, "os", mock.Mock(getpid=lambda: -1))
    with pytest.raises(hwexport.ToolError, match="was forked"):
        hwexport.load(site)
