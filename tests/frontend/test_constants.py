"""`--const`, and the refusals that point to it."""

import json
import tomllib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hwexport
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.commands import report


def refusal(path, **options):
    with pytest.raises(hwexport.InputError) as caught:
        quantized(path, **options)
    return str(caught.value)


def by_rate(folder):
    """The branches differ in shape, so the model compiles only once `rate` is fixed."""

    def branch(op_type, *inputs, **attributes):
        node = helper.make_node(op_type, inputs, [op_type], f"inner_{op_type}", **attributes)
        result = helper.make_empty_tensor_value_info(op_type)
        return helper.make_graph([node], op_type, [], [result])

    g = Net()
    g.input(name="rate", batch=None, dtype=np.int64, low=16000, high=16000)
    x = g.input(4)
    fast = g.op("Equal", "rate", g.const(16000, np.int64))
    branches = {
        "then_branch": branch("MatMul", x, g.const(g.weights(4, 3))),
        "else_branch": branch("Concat", x, x, axis=1),
    }
    return g, g.save(g.op("If", fast, out="y", **branches), folder)


def shifted(folder, *shape, dtype=np.float32):
    g = Net()
    offset = g.op("Cast", g.input(*shape, name="k", batch=None, dtype=dtype), to=1)
    return g.save(g.op("Add", g.input(*shape, batch=None), offset, out="y"), folder)


def test_an_if_on_a_fixed_input_folds_away(tmp_path):
    g, path = by_rate(tmp_path)
    assert "same shape" in refusal(path)
    assert "--const rate=VALUE" in refusal(path)
    calib, test = g.calibration_and_test()
    np.savez(tmp_path / "calib.npz", **calib)
    saved = tmp_path / "model.hwx"
    flags = "--const", "rate=16000", "--calib", tmp_path / "calib.npz", "--bits", 16
    found = report("quantize", path, "-o", saved, *flags)
    assert [port["name"] for port in found["inputs"]] == ["x"]
    assert found["accuracy"]["reference"] == "onnxruntime"
    assert "inner_MatMul" in [layer["name"] for layer in found["layers"]]
    assert_close(oracle(path, test), hwexport.run(saved, test), 60)
    assert hwexport.inspect(path, const={"rate": 8000})["outputs"][0]["shape"] == [1, 8]


def test_unnamed_test_data_may_still_hold_the_input(tmp_path):
    g, path = by_rate(tmp_path)
    sample = g.draw(1)
    for index, array in enumerate(sample.values()):
        onnx.save_tensor(numpy_helper.from_array(array[0, ...]), tmp_path / f"input_{index}.pb")
    saved = quantized(path, const="rate=16000", bits=16)
    expected = oracle(path, sample)["y"][0]
    np.testing.assert_allclose(hwexport.run(saved, tmp_path)["y"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("const", "expected"),
    [
        ("k=3", [[3, 3], [3, 3]]),
        ("k=1,2,3,-4", [[1, 2], [3, -4]]),
        (["k=[[1, 2], [3, 4e0]]"], [[1, 2], [3, 4]]),
        ({"k": True}, [[1, 1], [1, 1]]),
        ({"k": np.eye(2)}, [[1, 0], [0, 1]]),
    ],
)
def test_forms_of_a_value(const, expected, tmp_path):
    saved = quantized(shifted(tmp_path, 2, 2, dtype=np.int8), const=const, input_format="int8")
    assert hwexport.run(saved, np.zeros((1, 2, 2)))["y"].tolist() == [expected]


def test_a_value_pins_the_dimensions_that_it_shares(tmp_path):
    path = shifted(tmp_path, "batch", "n")
    assert hwexport.inspect(path, const="k=1,2,3")["inputs"][0]["shape"] == [1, 3]
    assert hwexport.inspect(path, const="k=1", dim="n=5")["inputs"][0]["shape"] == [1, 5]
    assert "--dim n=N" in refusal(path, const="k=1")


def test_a_file_is_found_beside_its_config_and_leaves_no_path(tmp_path):
    (folder := tmp_path / "lr=0.1").mkdir()
    path = shifted(tmp_path, 1, 3)
    np.save(folder / "k.npy", [1.5, 2, 3])
    (folder / "c.toml").write_text('const = { k = "k.npy" }')
    calib = np.random.default_rng(0).uniform(-1, 1, (32, 3))
    for options in {"config": folder / "c.toml"}, {"const": f"k={folder / 'k.npy'}"}:
        out = tmp_path / "out"
        hwexport.spirv(path, out, profile="portable", calib=calib, min_sqnr=30, **options)
        manifest = json.loads((out / "manifest.json").read_text())
        assert manifest["options"]["const"] == {"k": "k.npy"}
        assert tomllib.loads((out / "widths.toml").read_text())["const"] == {"k": [1.5, 2, 3]}


@pytest.mark.parametrize(
    ("const", "cause"),
    [
        ("k", "INPUT=VALUE"),
        ("q=1", "the inputs are ['k', 'x']"),
        ("k=fast", "give a number"),
        ("k=[[1],[2,3]]", "give a number"),
        ("k=nan", "NaN"),
        ("k=1.5", "holds uint8"),
        ("k=-1", "holds uint8"),
        ("k=1,2,3", "has the shape [2, 2]"),
        ("k=missing.npy", "cannot be read"),
        (["k=1", "x=1"], "do not depend on any input"),
    ],
)
def test_a_bad_value_is_refused(const, cause, tmp_path):
    assert cause in refusal(shifted(tmp_path, 2, 2, dtype=np.uint8), const=const)


def _loop(g, x, n):
    info = helper.make_empty_tensor_value_info
    steps = [
        helper.make_node("Less", ["i", n], ["more"]),
        helper.make_node("Tanh", ["before"], ["after"]),
    ]
    ends = [list(map(info, names)) for names in (("i", "go", "before"), ("more", "after"))]
    return g.op("Loop", "", g.const(True, bool), x, body=helper.make_graph(steps, "body", *ends))


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, n: g.op("Tile", x, g.op("Mul", n, g.ints(1, 1))),
        lambda g, x, n: g.op("Pow", x, n),
        lambda g, x, n: g.op(
            "Gather", x, g.op("Range", g.const(0, "i8"), n, g.const(1, "i8")), axis=1
        ),
        _loop,
    ],
)
def test_a_refusal_names_the_flag_that_cures_it(build, tmp_path):
    g = Net()
    path = g.save(build(g, g.input(4), g.input(name="n", batch=None, dtype=np.int64)), tmp_path)
    assert "--const n=VALUE" in refusal(path)
    assert "--const x" not in refusal(path)
    assert hwexport.inspect(path, const="n=2")["unsupported"] == []


def test_no_flag_is_named_if_it_would_leave_no_input(tmp_path):
    g = Net()
    assert "--const" not in refusal(g.save(g.op("Unique", g.input(4)), tmp_path))
