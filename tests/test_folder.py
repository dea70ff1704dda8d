import json
import shutil

import pytest

import hwexport
from hwexport import InputError, folder
from tests.support.commands import small_cnn


def contents(path):
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}


@pytest.fixture
def export(here):
    hwexport.spirv(small_cnn(here), "out")
    return here / "out"


def test_a_new_export_replaces_the_old_and_keeps_the_users_files(export):
    (export / "notes.txt").write_text("mine")
    hwexport.verilog(export / "model.hwx", export)
    (export / "rtl" / "wrapper.v").write_text("mine too")
    hwexport.verilog("model.onnx", export, top="other")
    names = set(contents(export))
    assert names == {
        *folder.read_manifest(export).files,
        "manifest.json",
        "notes.txt",
        "rtl/wrapper.v",
    }
    assert not (export / "kernels").exists()
    assert (export / "rtl" / "wrapper.v").read_text() == "mine too"


def test_edited_widths_are_used_and_never_lost(here):
    settings = {"model": small_cnn(here), "output": "out", "calib": "calib.npz"}
    hwexport.spirv(**settings, min_sqnr=25)
    config = here / hwexport.spirv(**settings, min_sqnr=30)["config"]
    config.write_text(edited := config.read_text() + '[layers."*"]\nweight_bits = 11\n')
    with pytest.raises(InputError, match="your own file"):
        hwexport.spirv(**settings, min_sqnr=30)
    assert hwexport.spirv(**settings, config=config)["layers"][-1]["weight_bits"] == 11
    assert config.read_text() == edited


def test_a_users_file_is_never_overwritten(export):
    (export / "rtl").mkdir()
    (export / "rtl" / "model.v").write_text("mine")
    before = contents(export)
    with pytest.raises(InputError, match="your own file"):
        hwexport.verilog("model.onnx", export)
    assert contents(export) == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_any_other_folder_is_refused(name, here):
    (here / "out").mkdir()
    (here / "out" / name).write_text("{}")
    with pytest.raises(InputError, match="not an export"):
        hwexport.spirv(small_cnn(here), "out")
    assert contents(here / "out") == {name: b"{}"}


def test_a_failure_half_way_puts_the_old_export_back(export, monkeypatch):
    before, calls, move = contents(export), [], shutil.move

    def failing(source, destination):
        calls.append(source)
        if len(calls) == len(before) + 2:
            raise OSError(28, "No space left on device")
        move(source, destination)

    monkeypatch.setattr(shutil, "move", failing)
    with pytest.raises(InputError, match="No space left"):
        hwexport.spirv("model.onnx", export, bits=4)
    assert contents(export) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 3}, "Upgrade"), ({"files": {"../model.onnx": ""}}, "damaged")],
)
def test_a_manifest_that_cannot_be_trusted(change, cause, export):
    manifest = export / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        hwexport.verify(export)
    with pytest.raises(InputError, match="not an export"):
        hwexport.spirv("model.onnx", export)
