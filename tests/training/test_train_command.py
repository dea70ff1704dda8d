"""`hwexport train`, and what it and a session's step refuse."""

import re
import shutil

import numpy as np
import pytest

import hwexport
from hwexport.io.sheets import read_labels
from tests.support.builder import Net, oracle, sqnr
from tests.support.commands import command, report


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_the_command_trains_and_leaves_its_source_alone(classifier, here):
    source = classifier.folder / "c"
    before = contents(source)
    np.savez("data.npz", x=classifier.x, labels=classifier.y)
    line = "train", source, "--input", "data.npz", "--labels", "data.npz", "--epochs", 3, "-o"
    printed = command(*line, "new").stdout
    found = report(*line, "again")
    assert contents(source) == before
    assert contents(here / "new") == contents(here / "again")
    assert (found["samples"], found["held_out_samples"], found["steps"]) == (360, 40, 69)
    first, *_, last = found["epochs"]
    assert first["held_out_accuracy"] < 0.6 and last["held_out_accuracy"] > 0.85
    assert re.search(rf"(?m)^Epoch 3 .* {last['held_out_accuracy']:.1%}$", printed)

    assert hwexport.verify("new")["passed"]
    page = (here / "new" / "report.html").read_text()
    assert "Bit-exact" in page and page.count("<circle") == 4
    assert len(re.search(r'class="curve" points="([^"]*)', page)[1].split()) == 69
    scores = hwexport.run("new", classifier.x)["y"]
    assert np.mean(scores.argmax(1) == classifier.y) > 0.85
    assert (
        sqnr(oracle(here / "new" / "trained.onnx", {"x": classifier.x[:, None]})["y"], scores) > 25
    )


def test_a_run_goes_on_from_an_export_or_from_its_checkpoint(regressor, here):
    x, y = regressor.x, regressor.y
    source = regressor.folder / "spirv"
    held = {"held_out_input": x[64:80], "held_out_labels": y[64:80]}
    found = hwexport.train(source, x[:64], y[:64], "first", epochs=8, batch=4, **held)
    first, *_, last = found["epochs"]
    assert last["held_out_loss"] < first["held_out_loss"] / 20 and last["held_out_accuracy"] is None
    assert last["held_out_loss"] == pytest.approx(
        np.square(hwexport.run("first", x[64:80])["y"] - y[64:80]).mean(), rel=0.05, abs=1e-4
    )
    checkpoint = here / "first" / "trained.ckpt"
    hwexport.train(source, None, None, "converted", checkpoint=checkpoint, on="reference")
    for name in "trained.onnx", "model.hwx", "kernels/variables.bin":
        assert (here / "converted" / name).read_bytes() == (here / "first" / name).read_bytes()


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_a_run_that_diverges_names_a_rate_that_works(name, request, tmp_path):
    task = request.getfixturevalue(name)
    arguments = task.folder / "c", task.x, task.y, tmp_path / "new"
    default = hwexport.train(*arguments, epochs=0)["rate"]
    shutil.rmtree(tmp_path / "new")
    with pytest.raises(hwexport.TargetError, match="diverged") as failure:
        hwexport.train(*arguments, rate=1000 * default)
    assert not (tmp_path / "new").exists()
    rate = float(re.search(r"--rate (\S+)\.$", str(failure.value))[1])
    assert not hwexport.train(*arguments, rate=rate, epochs=2)["warnings"]


def test_a_small_batch_gets_a_smaller_rate(regressor, tmp_path):
    arguments = regressor.folder / "c", regressor.x, regressor.y, tmp_path / "new"
    rates = [hwexport.train(*arguments, epochs=0, batch=n)["rate"] for n in (2, 16, 64)]
    assert rates == [rates[1] / 8, rates[1], rates[1]]


def test_a_new_export_keeps_the_trained_files(regressor, here):
    for number in "", "1":
        hwexport.train(regressor.folder / "c", regressor.x, regressor.y, "new", epochs=1)
        files = {x: (here / "new" / x).read_bytes() for x in ("trained.onnx", "trained.ckpt")}
        printed = command("c", regressor.folder / "model.hwx", "-o", "new").stdout
        for name, data in files.items():
            assert (here / "new" / f"earlier{number}.{name}").read_bytes() == data
            assert f"earlier{number}.{name}" in printed


def test_a_trained_file_that_differs_from_the_export_is_reported(here):
    """The input's format holds samples that are far too large for the hidden units."""
    g = Net()
    path = g.save(g.dense(g.relu(g.dense(g.input(2), 2, 4)), 4, 3), here)
    x = g.draw(32)["x"]
    options = {"train": "*", "loss": "cross-entropy", "input_format": {"x": "Q11.5"}}
    hwexport.c(path, "old", calib=x, cpu="portable", **options)
    found = hwexport.train("old", 999 * x, x[:, 0].argmax(1), "new", epochs=1, rate=0)
    assert any("trained.onnx differs" in text for text in found["warnings"])


def test_an_outlier_is_no_divergence(regressor, tmp_path):
    """The last two windows each have one, and so the loss of a model that ignores its input."""
    x = np.tile(regressor.x, (2, 1, 1, 1))[:768]
    y = np.zeros(x.shape)
    random = np.random.default_rng(0)
    order = [random.permutation(len(x)) for _ in range(2)][-1]
    y[order[[-300, -1]]] = 3
    found = hwexport.train(regressor.folder / "c", x, y, tmp_path / "new", epochs=2, held_out=0)
    assert max(found["curve"][-4:]) > 10 * min(found["curve"])


def test_a_session_warns_of_divergence_and_of_saturation(regressor, caplog):
    with hwexport.load(regressor.folder / "c") as session:
        session.step(regressor.x[:16], regressor.y[:16])
        assert not session.saturated and not caplog.text
        for _ in range(40):
            session.step(regressor.x[:16], regressor.y[:16], rate=9)
        assert session.saturated
    assert caplog.text.count("diverged") == caplog.text.count("saturated") == 1


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([0, 1, 3, 1], "from 0 to 2, and sample 2 has 3"),
        ([1, 2, 3, 1], "count from 0"),
        ([0, -1, 1, 1], "sample 1 has -1"),
        ([0, 0.5, 1, 1], "sample 1 has 0.5"),
        ([0, 1, 1, np.nan], "sample 3 has nan"),
        ([0, 1, 2], "3 samples, and the input has 4"),
        ([0] * 12, "12 samples, and the input has 4"),
        ([], "0 samples"),
        (np.eye(4, 3), "a score for each class"),
        (np.zeros((4, 2)), r"needs shape \(samples\)"),
        (list("abca"), "needs numbers"),
        ({"a": [0] * 4, "b": [0] * 4}, "named 'labels'"),
        ("absent.npy", "cannot be read"),
    ],
)
def test_bad_classes_are_refused(labels, words, classifier, here):
    with pytest.raises(hwexport.InputError, match=words):
        hwexport.train(classifier.folder / "c", classifier.x[:4], labels, "new")
    assert not (here / "new").exists()


def test_labels_as_people_save_them_give_the_same_step(classifier, here):
    y = classifier.y[:4]
    np.save("column.npy", y[:, None].astype(">f4"))
    np.savez("only.npz", y.astype(np.uint8))
    (here / "sheet.csv").write_text("\ufeffclass\r\n" + "".join(f"{n}\r\n" for n in y), "utf-8")
    np.savetxt("one_hot.csv", np.eye(3)[y], delimiter=",")
    np.savetxt("row.txt", y[None])
    (here / "pandas.csv").write_text(",0\n" + "".join(f"{9 - i},{n}\n" for i, n in enumerate(y)))
    (here / "table.csv").write_text("file;Label;note\n" + "".join(f"a.png;{n};ok\n" for n in y))
    (here / "titled.csv").write_text("Monday,\nfile,label\n" + "".join(f"a.png,{n}\n" for n in y))
    (here / "names.csv").write_text("cat\ndog\ncat\nowl\n")
    with hwexport.load(classifier.folder / "c") as session:
        with pytest.raises(hwexport.InputError, match="'owl' is no class number"):
            session.step(classifier.x[:4], "names.csv")
        forms = y, y.tolist(), "column.npy", "only.npz", here / "sheet.csv", {"y": y}
        forms += np.eye(3, dtype=bool)[y], "one_hot.csv", "row.txt", "pandas.csv", "table.csv"
        forms += ("titled.csv",)
        assert len({session.step(classifier.x[:4], labels, rate=0) for labels in forms}) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,y\n1,0,5\n2,1,25\n", "line 2 has more cells than the header"),
        ("id,y\n1,about 2\n2,1\n", "line 2, column 2: 'about 2' is not a number"),
        ("file,y\na.png,#N/A\nb.png,1\n", "line 2, column 2: '#N/A' is not a number"),
        ("file,y\na.png,cat\nb.png,dog\n", "line 2, column 2: 'cat' is not a number"),
        ("id,y\n1,2\n2,\n", "line 3, column 2: '' is not a number"),
    ],
)
def test_a_bad_cell_among_named_labels_is_located(tmp_path, text, cause):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(hwexport.InputError, match=cause):
        read_labels(path, ["y"], 1, 0)


def test_a_row_of_units_below_named_labels_is_skipped(tmp_path):
    (path := tmp_path / "labels.csv").write_text("time;y\ns;m/s2\n0;1,5\n1;-2\n")
    assert read_labels(path, ["y"], 1, 0) == [[1.5], [-2]]


def test_targets_beyond_the_output_are_refused(regressor):
    with hwexport.load(regressor.folder / "model.hwx") as session:
        with pytest.raises(hwexport.InputError, match=r"values from .* sample 0 has"):
            session.step(regressor.x[:2], regressor.y[:2] + 1e6)
        with pytest.raises(hwexport.InputError, match=r"\(samples, 2, 2, 3\)"):
            session.step(regressor.x[:2], [0, 1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"epochs": -1}, "--epochs"),
        ({"batch": 0}, "--batch"),
        ({"batch": 1.5}, "--batch"),
        ({"rate": -0.1}, "--rate"),
        ({"rate": 1e9}, "--rate"),
        ({"rate": 1e-12}, "--rate"),
        ({"rate": "fast"}, "--rate"),
        ({"held_out": 1}, "--held-out"),
        ({"held_out_labels": [0]}, "--held-out-input"),
        ({"labels": None}, "--labels"),
        ({"on": "vulkan"}, "--on"),
    ],
)
def test_bad_options_are_refused(options, words, classifier, tmp_path):
    given = {"input": classifier.x, "labels": classifier.y, "output": tmp_path / "new"} | options
    with pytest.raises(hwexport.InputError, match=words):
        hwexport.train(classifier.folder / "c", **given)


def test_the_source_is_no_place_for_the_result(classifier, tmp_path):
    source = classifier.folder / "c"
    (tmp_path / "link").symlink_to(source)
    for output in source, source / "inner", tmp_path / "link":
        with pytest.raises(hwexport.InputError, match="never changes"):
            hwexport.train(source, classifier.x, classifier.y, output)


def test_only_a_trainable_export_is_trained(regressor, tmp_path):
    hwexport.c(regressor.onnx, tmp_path / "plain", calib=regressor.calib)
    with pytest.raises(hwexport.InputError, match="--train"):
        hwexport.train(tmp_path / "plain", regressor.x, regressor.y, tmp_path / "new")
    with pytest.raises(hwexport.InputError, match="hwexport c"):
        hwexport.train(regressor.folder / "model.hwx", regressor.x, regressor.y, tmp_path / "new")
