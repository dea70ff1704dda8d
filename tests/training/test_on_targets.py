"""Training on each engine, from Python and from C, and checkpoints between them."""

import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.targets.spirv.vulkan import memory
from tests.support import host
from tests.support.native import SANITIZED, WARNINGS

DRIVER = Path(host.__file__).with_name("training.c")
BATCH = 3


def after_steps(path, task, steps, checkpoint, on=None, rate=None):
    """The losses, the checkpoint's bytes, and the outputs for the first sample."""
    with hwexport.load(path, on=on) as session:
        batches = np.arange(steps * BATCH).reshape(steps, BATCH)
        losses = [session.step(task.x[batch], task.y[batch], rate=rate) for batch in batches]
        session.save(checkpoint)
        return losses, checkpoint.read_bytes(), session.run(task.x[:1])["y"].ravel().tolist()


def test_a_hundred_steps_give_the_same_bits_everywhere(classifier, tmp_path):
    hwexport.spirv(classifier.folder / "model.hwx", tmp_path / "portable", profile="portable")
    paths = (
        *(classifier.folder / name for name in ("model.hwx", "c", "spirv")),
        tmp_path / "portable",
    )
    rate = read_hwx(paths[0]).training.rate
    runs = (after_steps(path, classifier, 100, tmp_path / "ckpt", rate=rate) for path in paths)
    expected, *others = runs
    assert others == [expected] * 3
    assert np.mean(expected[0][-20:]) < np.mean(expected[0][:20]) / 2


@pytest.mark.parametrize(("count", "share"), [(1, 1 / 16), (16, 1), (40, 1)])
def test_a_small_batch_takes_its_share_of_the_default_rate(count, share, classifier, tmp_path):
    def checkpoint(rate):
        with hwexport.load(classifier.folder / "c") as session:
            session.step(classifier.x[:count], classifier.y[:count], rate=rate)
            session.save(tmp_path / "ckpt")
        return (tmp_path / "ckpt").read_bytes()

    rate = share * read_hwx(classifier.folder / "model.hwx").training.rate
    assert checkpoint(None) == checkpoint(rate) != checkpoint(2 * rate)


@pytest.mark.parametrize("cpu", ["cortex-m4", "portable"])
def test_a_microcontroller_trains_in_strips(cpu, classifier, tmp_path):
    hwexport.c(classifier.folder / "model.hwx", tmp_path / "c", cpu=cpu)
    found, expected = (
        after_steps(tmp_path / "c", classifier, 5, tmp_path / "ckpt", on)
        for on in ("c", "reference")
    )
    assert found == expected


@pytest.mark.parametrize("target", ["c", "spirv"])
@pytest.mark.parametrize(
    ("name", "other"), [("classifier", "regressor"), ("regressor", "classifier")]
)
def test_a_c_program_trains_and_survives_power_cuts(name, other, target, request, here):
    task, foreign = map(request.getfixturevalue, (name, other))
    steps = 6
    losses, checkpoint, outputs = after_steps(task.folder / "model.hwx", task, steps, here / "ckpt")
    after_steps(foreign.folder / "model.hwx", foreign, 0, here / "foreign")
    is_float = task.y.dtype.kind == "f"
    task.x.tofile("x")
    task.y.astype(np.float32 if is_float else np.int32).tofile("y")
    macros = {
        "STEPS": steps,
        "BATCH": BATCH,
        "IN_COUNT": task.x[0].size,
        "LABELS": task.y[0].size,
        "OUT_COUNT": len(outputs),
        "LABEL": "float" if is_float else "int32_t",
        "BAD_LABEL": "NAN" if is_float else 3,
    }
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    export = task.folder / target
    line = "./driver", "x", "y", "out", "foreign"
    if target == "c":
        sources = DRIVER, *export.glob("src/*.c")
        flags = "-std=c99", *WARNINGS, *SANITIZED, *defines, f"-I{export}/src"
        subprocess.run(["cc", *flags, *sources, "-o", "driver"], check=True)
        done = subprocess.run(line, capture_output=True, text=True)
    else:
        sources = DRIVER, export / "host" / "hwexport.c"
        host.build("driver", "-O0", "-DVULKAN", *defines, f"-I{export}/host", *sources)
        done = host.run_validated(*line, export, str(int(is_float)))  # one of them is staged
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    found = np.array(done.stdout.split(), np.float32)
    np.testing.assert_array_equal(found, np.array([*losses, *outputs], np.float32))
    assert Path("out").read_bytes() == checkpoint
    assert not Path("out.new").exists()


def test_a_checkpoint_moves_between_targets(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "is_unified", lambda types: False)  # as on a discrete GPU
    x, y = classifier.x, classifier.y
    with (
        hwexport.load(classifier.folder / "c") as first,
        hwexport.load(classifier.folder / "spirv") as second,
    ):
        before = first.run(x[:4])["y"]
        first.step(x[:50], y[:50])
        first.reset()
        first.save(tmp_path / "ckpt")
        second.restore(tmp_path / "ckpt")
        assert first.step(x[50], y[50], rate=0.02) == second.step(x[50], y[50], rate=0.02)
        np.testing.assert_array_equal(first.run(x[:4])["y"], second.run(x[:4])["y"])
        assert not np.array_equal(first.run(x[:4])["y"], before)


def resealed(data, at, word):
    """With a word changed, and both checksums right."""
    data = data[:at] + word.to_bytes(4, "little") + data[at + 4 :]
    data = data[:48] + zlib.crc32(data[:48]).to_bytes(4, "little") + data[52:-4]
    return data + zlib.crc32(data).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"", "not a checkpoint"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "damaged"),
        (lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:], "damaged"),
        (lambda data: resealed(data, 20, 0), "another model"),
        (lambda data: resealed(data, 4, 2), "version 2"),
        (lambda data: resealed(data, 52, 0x80008080), "damaged"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, words, classifier, tmp_path):
    path = tmp_path / "ckpt"
    with hwexport.load(classifier.folder / "model.hwx") as session:
        session.save(path)
        path.write_bytes(spoil(path.read_bytes()))
        session.step(classifier.x[:2], classifier.y[:2])
        session.save(tmp_path / "before")
        with pytest.raises(hwexport.InputError, match=words):
            session.restore(path)
        session.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_verify_finds_a_fault_in_training(regressor, tmp_path):
    assert hwexport.verify(regressor.folder / "spirv", samples=2)["training_steps"] == 2
    source = shutil.copytree(regressor.folder / "c", tmp_path / "c") / "src" / "hwx_model.c"
    source.write_text(source.read_text().replace("    hw_update((uint8_t *)arena);\n", ""))
    found = hwexport.verify(tmp_path / "c", samples=2)
    assert (found["passed"], found["mismatches"]) == (False, 0)
    assert "variable" in found["training_difference"]


@pytest.mark.parametrize(
    ("function", "options"), [("verilog", {}), ("webgpu", {}), ("spirv", {"batch": 2})]
)
def test_what_cannot_train_is_refused(function, options, regressor, tmp_path):
    export = getattr(hwexport, function)
    with pytest.raises(hwexport.InputError, match=r"--train.*trained\.onnx"):
        export(regressor.folder / "model.hwx", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_trainable_export_is_not_tuned(regressor):
    with pytest.raises(hwexport.InputError, match="--train"):
        hwexport.tune(regressor.folder / "spirv")


def test_the_example_adapts_and_goes_on_from_its_checkpoint(classifier, here):
    export = classifier.folder / "c"
    sources = Path(__file__).parents[2] / "examples" / "adapt.c", *export.glob("src/*.c")
    subprocess.run(["cc", "-std=c99", *WARNINGS, f"-I{export}/src", *sources], check=True)
    classifier.x.tofile("x")
    classifier.y.astype(np.int32).tofile("y")
    first, second = (
        subprocess.check_output(["./a.out", "x", "y", "ckpt", epochs], text=True).split("\n")
        for epochs in "30"
    )
    assert first[0].startswith("As exported: ") and second[0].startswith("From the checkpoint: ")
    assert int(first[0].split()[2]) < 45 and int(second[0].split()[3]) > 68  # of 80
