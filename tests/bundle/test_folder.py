import errno
import itertools
import json
import os
import resource
import sys
import time
from functools import partial

import pytest

import hwexport
from hwexport import InputError
from hwexport.bundle import folder
from hwexport.bundle.manifest import digest, read_manifest
from hwexport.io import swap
from tests.support.commands import small_cnn
from tests.support.processes import in_child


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
        *read_manifest(export).files,
        "manifest.json",
        "report.html",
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


def test_edits_to_exported_files_are_never_lost(export):
    ours = contents(export)
    for turn in "12":
        (export / "README.md").write_text(f"my notes {turn}")
        (export / "host/example.c").write_text(f"my program {turn}")
        assert len(hwexport.spirv("model.onnx", export)["notes"]) == 2
    assert contents(export) == ours | {
        "README.md": b"my notes 2",
        "README.new.md": ours["README.md"],
        "host/example.c.edited": b"my program 1",
        "host/example.c.edited1": b"my program 2",
    }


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


OLD = {"a.bin": b"old", "kernels/b.spv": b"old", "gone/c": b"old"}
NEW = {"a.bin": b"new", "kernels/b.spv": b"new", "rtl/d.v": b"new"}


def with_manifest(files):
    fields = {"format": "hwexport", "version": 2, "target": "spirv", "options": {}}
    fields["design"] = {"profile": "cpu", "kernels": 1, "weights_bytes": 4, "arena_bytes": 4}
    fields |= {
        "inputs": [],
        "outputs": [],
        "files": {k: digest(v) for k, v in files.items()},
    }
    return files | {"manifest.json": json.dumps(fields).encode()}


def fail_at(step, failure):
    """Every change to the file system is a step. An audit hook is for good, so use a child."""
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir")
        if (writes or changes) and next(steps) == step:
            failure()

    sys.addaudithook(hook)


def interrupt():
    raise KeyboardInterrupt


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("failure", [interrupt, fill_disk, lambda: os.kill(os.getpid(), 9)])
@pytest.mark.parametrize("earlier", [{}, with_manifest(OLD) | {"rtl/mine.v": b"mine"}])
def test_a_failure_at_any_step_leaves_one_whole_export(earlier, failure, tmp_path):
    later = with_manifest(NEW) | {k: v for k, v in earlier.items() if v == b"mine"}
    outcomes = []
    while outcomes[-12:] != [(0, "later")] * 12:  # some failures of tidying up are ignored
        swap.write_files(out := tmp_path / str(len(outcomes)) / "out", earlier)

        def work(out=out):
            fail_at(len(outcomes), failure)
            folder.write_folder(out, with_manifest(NEW))

        status = in_child(work)()
        if (out / "manifest.json").exists() or earlier:
            read_manifest(out)
        found = {k: v for k, v in contents(out).items() if not k.startswith(swap.ASIDE)}
        assert found in (earlier, later)
        outcomes.append((status, "later" if found == later else "earlier"))
        folder.write_folder(out, with_manifest(NEW))
        assert contents(out) == later
    assert (0, "earlier") not in outcomes
    assert sum(state == "earlier" for _, state in outcomes) > len(NEW)


def test_a_full_disk_is_named_and_leaves_the_old_files(export):
    hwexport.quantize("model.onnx", export / "mine.hwx")
    before = contents(export)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write stops half way
    try:
        with pytest.raises(InputError, match="cannot be written: File too large"):
            hwexport.spirv("model.onnx", export, bits=4, profile="portable")
        with pytest.raises(InputError, match="cannot be written: File too large"):
            hwexport.quantize("model.onnx", export / "mine.hwx", bits=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(export) == before


def test_runs_at_once_leave_the_export_of_one(tmp_path):
    rivals = [with_manifest({f"k/{n % 2}{i}": bytes([n]) for i in range(20)}) for n in range(4)]

    def work(files, out):
        for _ in range(5):
            folder.earlier_files(out)
            folder.write_folder(out, files)

    for out in (tmp_path / str(n) for n in range(5)):
        waits = [in_child(partial(work, files, out)) for files in rivals]
        assert [wait() for wait in waits] == [0] * len(rivals)
        assert contents(out) in rivals


def test_an_interrupted_install_counts_for_nothing_and_is_done_again(tmp_path, monkeypatch):
    from hwexport.tools import install, locate

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    swap.write_files(locate.cache_folder(), earlier := {"tools-1/installed": b"earlier"})

    def fetching(name, then):
        async def fetch(source, downloads):
            swap.write_files(downloads, {"package": b""})
            swap.write_files(locate.tool_folder(), {f"bin/{name}": b""})
            then()

        monkeypatch.setattr(install, "_fetch", fetch)

    fetching("half", lambda: os.kill(os.getpid(), 9))
    assert in_child(install.install)() == -9
    fetching("half", fill_disk)
    with pytest.raises(hwexport.ToolError, match="No space left"):
        install.install()
    assert str(tmp_path / "hwexport") not in locate.environment()["PATH"]
    fetching("whole", lambda: time.sleep(0.1))
    assert [wait() for wait in [in_child(install.install) for _ in range(2)]] == [0, 0]
    fetching("needless", interrupt)
    install.install()
    tools = locate.tool_folder().name
    left = set(contents(locate.cache_folder())) - {"install.lock"}
    assert left == {*earlier, f"{tools}/installed", f"{tools}/bin/whole"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 5}, "Upgrade"), ({"files": {"../model.onnx": ""}}, "damaged")],
)
def test_a_manifest_that_cannot_be_trusted(change, cause, export):
    manifest = export / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        hwexport.verify(export)
    with pytest.raises(InputError, match="not an export"):
        hwexport.spirv("model.onnx", export)
