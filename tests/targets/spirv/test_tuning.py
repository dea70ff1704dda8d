"""Tuning a scan's cell, a limit on the time, and results that are kept in a file."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.batching import batched
from hwexport.kernels.fusion import partition
from hwexport.kernels.profiles import PROFILES
from hwexport.kernels.schedules import ScanChoice
from hwexport.targets.spirv import tuning
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.vulkan import devices
from tests.support.builder import Net, quantized
from tests.support.commands import command, report
from tests.support.kernels import check_kernels
from tests.support.recurrent import layer


@pytest.fixture
def races(monkeypatch):
    """The clock is replaced by one for which the last contestant wins. Lists the layers' races."""
    sizes = []

    def race(field, whole):
        sizes.extend([] if whole else [len(field)])
        return [1 / (i + 1) for i in range(len(field))]

    monkeypatch.setattr(tuning, "_race", race)
    return sizes


def mlp(folder, name, *widths):
    """The weights are seeded by the name."""
    g = Net(name)
    x = g.input(3, widths[0])
    for n_in, n_out in itertools.pairwise(widths):
        x = g.relu(g.op("MatMul", x, g.weights(n_in, n_out)))
    (folder / name).mkdir()
    return quantized(g.save(x, folder / name), calib=g.draw(32))


def kernels_of(folder):
    return {path.name: path.read_bytes() for path in (folder / "kernels").iterdir()}


def tuning_of(folder):
    return json.loads((folder / "kernels/plan.json").read_text())["tuning"]


@pytest.fixture
def kept(here, races):
    """Tunes the export `out` of `first`, and keeps the results."""
    hwexport.spirv(mlp(here, "first", 8, 24, 40), "out", profile="mobile")
    found = hwexport.tune("out", tries=2, keep="board.json")
    assert (found["changed"], found["complete"], found["kept"]) == (True, True, "board.json")
    assert len(races) == 2
    races.clear()
    return here / "board.json"


def test_a_later_export_needs_no_device_to_repeat_the_tuned_one(kept, here, monkeypatch):
    model = here / "out/model.hwx"
    assert "tuned_on" not in hwexport.spirv(model, "plain", profile="mobile")
    monkeypatch.setattr(devices, "devices", lambda validate=False: [])
    found = hwexport.spirv(model, "again", tuning=kept)
    assert (found["profile"], found["untuned_layers"]) == ("mobile", 0)
    assert kernels_of(here / "again") == kernels_of(here / "out") != kernels_of(here / "plain")
    manifest = json.loads((here / "again/manifest.json").read_text())
    assert manifest["options"] == {"tuning": "board.json"}


def test_another_model_shares_the_results_of_its_equal_layers(kept, here, races):
    model = mlp(here, "second", 8, 24, 16)
    (here / "second/c.toml").write_text('tuning = "../board.json"')
    shown = command("spirv", model, "--config", "second/c.toml", "-o", "other", "--verify").stdout
    assert "but for 1 layer" in shown
    first, _ = tuning_of(here / "out")["schedules"].values()
    assert list(tuning_of(here / "other")["schedules"].values()) == [first]
    assert len(hwexport.tune("other", tries=2, keep=kept)["layers"]) == 2
    assert len(races) == 1
    assert len(json.loads(kept.read_text())["layers"]) == 3
    hwexport.tune("other", tries=3, keep=kept)
    assert races[1:] == [3, 3]


def test_a_schedule_that_the_compiler_does_not_offer_is_passed_over(kept, here):
    content = json.loads(kept.read_text())
    first, second = (trial["ranking"] for trial in content["layers"].values())
    first[0]["pixels"] = 10**6
    second[:] = [{"merged": False, "chunk": 1, "in_kernel": True}]
    kept.write_text(json.dumps(content))
    found = hwexport.spirv(here / "out/model.hwx", "again", tuning=kept, verify=True)
    assert (found["verify"]["passed"], found["untuned_layers"]) == (True, 1)
    assert list(tuning_of(here / "again")["schedules"].values()) == [first[1]]


def test_a_file_that_does_not_suit_is_refused_and_stays(kept, here):
    model = here / "out/model.hwx"
    with pytest.raises(hwexport.InputError, match="for the mobile profile, and not for gpu"):
        hwexport.spirv(model, "again", tuning=kept, profile="gpu")
    with pytest.raises(hwexport.InputError, match=r"absent\.json cannot be read"):
        hwexport.spirv(model, "again", tuning="absent.json")
    for text, words in (
        (kept.read_text().replace('"device": "', '"device": "Other '), "on Other "),
        ("my notes", "not a file from"),
    ):
        kept.write_text(text)
        with pytest.raises(hwexport.InputError, match=words):
            hwexport.tune("out", keep=kept)
        assert kept.read_text() == text
    assert "more than 0" in report("tune", "out", "--seconds", 0, code=2)["error"]


def test_a_search_that_runs_out_of_time_goes_on_later(here, races, monkeypatch):
    """The time is up after one layer, which must be the larger one."""
    hwexport.spirv(mlp(here, "first", 8, 24, 40), "out", profile="portable")
    monkeypatch.setattr(tuning.Search, "is_late", property(lambda _: bool(races)))
    first = hwexport.tune("out", tries=2, seconds=1, keep="kept.json")
    assert (first["complete"], hwexport.inspect("out")["untuned_layers"]) == (False, 1)
    races.clear()
    second = hwexport.tune("out", tries=2, seconds=1, keep="kept.json")
    assert second["complete"]
    assert second["layers"][1:] == first["layers"]


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_cell_is_tuned_and_its_result_kept(here, races, profile):
    g, outputs = layer("GRU", batch=1, steps=3)
    model = quantized(g.save(outputs, here))
    hwexport.spirv(model, "out", profile=profile, batch=2)
    found = hwexport.tune("out", tries=2, keep="kept.json")
    (scan,) = tuning_of(here / "out")["scans"].values()
    assert any(scan["schedules"])
    assert sum("loop" in x["schedule"] and x["tried"] > 2 for x in found["layers"]) == 1
    assert hwexport.verify("out", samples=4)["passed"]
    assert hwexport.spirv(model, "again", batch=2, tuning="kept.json")["untuned_layers"] == 0
    assert kernels_of(here / "again") == kernels_of(here / "out")


def test_no_workgroup_takes_all_steps_of_a_long_sequence(tmp_path):
    """The number of steps is a prime, so the last span is shorter than the others."""
    g, outputs = layer("RNN", batch=1, steps=101)
    graph = read_hwx(quantized(g.save(outputs, tmp_path))).graph
    (index,) = np.flatnonzero([x.scan is not None for x in partition(batched(graph, 2))])
    in_kernel = Tuning(scans={index: ScanChoice(merged=False, chunk=1, in_kernel=True)})
    plan = check_kernels(graph, replace(PROFILES["portable"], dispatch_cost=20), 2, in_kernel)
    (repeat,) = (x.repeat for x in plan.dispatches if x.repeat)
    assert repeat.dispatches == 1
    assert 1 < repeat.times < 101
