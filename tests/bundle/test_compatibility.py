"""What users stored with each format version keeps working. These files are never written again."""

import json
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.bundle.results import stored_in
from hwexport.ir import hwx

STORED = Path(__file__).parents[1] / "version1"


@pytest.mark.parametrize(
    ("name", "data", "engine"),
    [
        ("model.hwx", "model.npz", None),
        ("spirv", "dense.npz", None),
        ("verilog", "dense.npz", "icarus"),
    ],
)
def test_it_still_gives_its_results(name, data, engine):
    results = hwexport.run(STORED / name, STORED / data, on=engine)
    stored = np.load(STORED / data)
    assert "y" in results
    for output, found in results.items():
        np.testing.assert_array_equal(found, stored[output], strict=True)
    assert hwexport.inspect(STORED / name)["accuracy"]["held_out_samples"] == 4
    if (STORED / name).is_dir():
        assert hwexport.verify(STORED / name, on=engine)["passed"]


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_batched_export_of_version_2_still_gives_its_results(profile):
    folder = STORED.with_name("version2") / profile
    stored = np.load(STORED / "dense.npz")
    np.testing.assert_array_equal(hwexport.run(folder, STORED / "dense.npz")["y"], stored["y"])
    assert hwexport.verify(folder, samples=4)["passed"]


def test_verilog_of_version_2_still_gives_its_results():
    folder = STORED.with_name("version2") / "verilog"
    stored = np.load(STORED / "dense.npz")
    found = hwexport.run(folder, STORED / "dense.npz", on="icarus")["y"]
    np.testing.assert_array_equal(found, stored["y"])
    assert hwexport.verify(folder, on="icarus")["passed"]


def test_a_graph_of_version_2_still_gives_its_results():
    folder = STORED.with_name("version2")
    results = hwexport.run(folder / "model.hwx", folder / "model.npz")
    stored = np.load(folder / "model.npz")
    for name in "y", "h":
        np.testing.assert_array_equal(results[name], stored[name], strict=True)


@pytest.mark.parametrize(("name", "data"), [("spirv", "dense.npz"), ("state.hwx", "state.npz")])
def test_version_3_still_gives_its_results(name, data):
    """One has a scale for each channel, and the other has a state."""
    folder = STORED.with_name("version3")
    found = hwexport.run(folder / name, folder / data)["y"]
    np.testing.assert_array_equal(found, np.load(folder / data)["y"], strict=True)


def test_the_results_in_a_page_of_version_2_are_kept():
    sizes = {"lut": 9, "ff": 8, "dsp": 1, "bram_kbit": 0, "capacity": {}}
    path = [{"layer": "Gemm_0", "ns": 2.5}]
    stored = {
        "verify": {
            "passed": True,
            "engine": "icarus",
            "samples": 4,
            "mismatches": 0,
            "altered": [],
        },
        "bench": {"device": "llvmpipe", "batch": 1, "latency_ms": 0.5, "kernels": []},
        "synth": {"part": None, "fits": None, "short": [], "critical_path": path, **sizes},
    }
    page = f'<script id="results" type="application/json">{json.dumps(stored)}</script>'
    found = stored_in(page.encode())
    assert (found.verify.samples, found.bench.latency_ms, found.synth.lut) == (4, 0.5, 9)


def test_the_stored_graphs_use_every_primitive():
    graphs = (hwx.load(path).graph for path in STORED.parent.glob("version*/model.hwx"))
    assert {node.op.name for graph in graphs for node in graph.nodes} == set(hwx.PRIMITIVES)


def test_its_config_still_means_the_same():
    report = hwexport.inspect(STORED / "dense.onnx", config=STORED / "config.toml")
    assert [(x["format"], x["weight_bits"]) for x in report["layers"]] == [("UQ2.5", 4)]
    assert report["inputs"][0]["scale"] == 2**-6


def test_a_checkpoint_of_version_4_goes_on_with_the_same_bits():
    folder = STORED.with_name("version4")
    stored = np.load(folder / "model.npz")
    with hwexport.load(folder / "model.hwx") as session:
        session.restore(folder / "trained.ckpt")
        rate = read_hwx(folder / "model.hwx").training.rate
        assert session.step(stored["x"], stored["labels"], rate=rate) == stored["loss"]
        np.testing.assert_array_equal(session.run(stored["x"])["y"], stored["y"])
