"""The parts of `./dev bench gpu` on which its limit of time and its figures rest."""

import math
import time
from dataclasses import replace

import numpy as np

from benchmarks import gpu, gpu_jobs, gpu_models, gpu_peak, peers
from benchmarks.gpu_jobs import Job, run_jobs
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.instance import validation_messages
from tests.support.builder import oracle


def test_a_job_is_stopped_at_the_deadline_and_others_say_why_they_did_not_run(
    tmp_path, monkeypatch
):
    """The clock stands still until the endless job has started."""
    broken = Job("nonesuch", ())
    dependent = Job("model", ("build", "mnist8_float", tmp_path), (broken,))
    endless = Job("peak", ("0",))
    last = Job("model", ("build", "mnist8_float", tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(gpu_jobs.time, "monotonic", lambda: 2 * hasattr(endless, "process"))
        run_jobs([broken, dependent, endless, last], 1, workers=1)
    assert "nonesuch" in broken.failure
    assert dependent.failure == f"nonesuch: {broken.failure}"
    assert (endless.failure, endless.process.returncode) == ("its time ran out", -9)
    assert last.failure == "no time was left"


def test_a_row_goes_from_a_seeded_model_to_its_cells(tmp_path, monkeypatch):
    """The peers are not installed for the tests, so only their ONNX model is checked."""
    monkeypatch.setattr(peers, "write_ncnn", lambda folder: None)
    options = gpu.parse(["--models", "mnist8_float", "--batches", "3"])
    _, (row,), _ = gpu.plan_jobs(options, tmp_path, "0")
    for step in gpu_models.build, gpu_models.quantize, gpu_models.convert:
        step(row.name, row.model)
    row.export.after = ()
    run_jobs([row.export], math.inf)
    assert (row.export.failure, row.export.found["exact"]) == (None, True)
    gpu.time_rows([row], choose_device(None), [], time.monotonic() + 3600, notes := [])
    assert not notes
    (found,) = oracle(
        row.folder / "peer.onnx", {"x": np.load(row.folder / "peer.npy")[None]}
    ).values()
    np.testing.assert_allclose(
        found[0], np.load(row.model / "expected.npy").repeat(3, 0), 1e-4, 1e-6
    )
    row.ms = {"hwexport auto": 2.0, "ncnn fp32": 9.0, "ncnn int8": 7.0, "wonnx fp32": 8.0}
    row.export.found |= {"macs": 10**6, "kernel_ms": 1.5}
    assert gpu.cells(row, 8e9) == (
        *("mnist8_float (seeded)", 3, "7.00 (int8)", "8.00 (fp32)", ""),
        *("2.00", "3.5x", "", "1.50", "25.0%"),
    )


def test_the_kernels_for_the_peak_are_valid(monkeypatch):
    monkeypatch.setattr(gpu_peak, "_ENOUGH_MS", 0)
    monkeypatch.setattr(gpu_peak, "_ITERATIONS", 2)
    monkeypatch.setattr(gpu_peak, "_UNROLLED", 1)
    device = replace(choose_device(None, validate=True), kind="integrated")
    with validation_messages() as complaints:
        rates = {name: gpu_peak.rate(device, x) for name, x in gpu_peak.kinds(device).items()}
    assert not complaints
    assert len(rates) == 6
