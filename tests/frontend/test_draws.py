"""The random operators, their noise ports, and the masks of a policy."""

import json

import numpy as np
import pytest
from onnx import helper
from scipy import special, stats

import hwexport
from hwexport.frontend.operators import draws
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.targets import check_both

DRAWS = 4000


def assert_frequencies(drawn, probabilities):
    """Each class is within five standard deviations, and one of probability zero never occurs."""
    counts = np.bincount(drawn.ravel(), minlength=len(probabilities))
    expected = probabilities * drawn.size
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0))


def checked(path, **options):
    """The `.hwx` file, once onnxruntime has confirmed the draws."""
    found = hwexport.quantize(path, path.with_suffix(".hwx"), **options)
    assert found["accuracy"]["reference"] == "onnxruntime"
    return path.with_suffix(".hwx")


def masked_logits(g, form="product"):
    logits = g.op("Add", g.dense(g.input(4), 4, 5), 6)
    if form == "select":
        return g.op("Where", g.input(5, name="mask", dtype=bool, low=1, high=1), logits, -1e8)
    mask = g.input(5, name="mask", low=1, high=1)
    if form == "comparison":
        return g.op("Where", g.op("Equal", mask, 0), -1e8, logits)
    blocked = g.op("Mul", g.op("Sub", 1, mask), 1e8)
    return g.op("Sub", g.op("Mul", logits, mask), blocked)


def renormalized(g, logits):
    shares = g.op("Softmax", logits, axis=1)
    return g.op("Log", g.op("Mul", g.op("Mul", shares, g.op("Cast", "mask", to=1)), 3))


HEADS = {
    "logits": lambda g, x: x,
    "log of softmax": lambda g, x: g.op("Log", g.op("Softmax", x, axis=1)),
    "log-softmax": lambda g, x: g.op("LogSoftmax", x, axis=1),
    "log of exp": lambda g, x: g.op("Log", g.op("Exp", g.op("LogSoftmax", x, axis=1))),
    "log of weights": renormalized,
}
MASKS = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]])


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("form", "opset"), [("product", 9), ("select", 17)])
def test_a_policy_follows_its_distribution_and_its_mask(head, form, opset, tmp_path):
    g = Net(opset=opset)
    logits = masked_logits(g, form)
    path = g.save(g.op("Multinomial", HEADS[head](g, logits), dtype=7, out="y"), tmp_path)
    saved = checked(path, calib=g.draw(64), bits=16)
    cases = g.draw(len(MASKS))
    cases["mask"][:, 0] = MASKS
    probabilities = special.softmax(oracle(g.model(logits), cases)[logits][:, 0], 1)
    data = {name: array.repeat(DRAWS, 0) for name, array in cases.items()}
    for drawn, wanted in zip(np.split(hwexport.run(saved, data)["y"], len(MASKS)), probabilities):
        assert_frequencies(drawn, wanted)
    for end in 0, 1:
        noise = {f"{g.nodes[-1].name}_noise": np.full((len(MASKS), 1, 1), end)}
        drawn = hwexport.run(saved, cases | noise)["y"].ravel()
        assert drawn.tolist() == [np.flatnonzero(mask)[-end] for mask in MASKS]


@pytest.mark.parametrize("form", ["product", "select", "comparison"])
@pytest.mark.parametrize("bits", [8, 16])
def test_masks_work_without_a_sampler_if_calibration_masked_nothing(form, bits, tmp_path):
    g = Net()
    logits = masked_logits(g, form)
    shares = g.op("Softmax", logits)
    outputs = [shares, g.op("Log", shares), g.op("ArgMax", shares, axis=1)]
    path = g.save(outputs, tmp_path)
    test = g.draw(32)
    test["mask"][:, 0] = np.tile(MASKS, (8, 1))
    allowed = test["mask"] != 0
    found = hwexport.run(quantized(path, calib=g.draw(64), bits=bits), test)
    expected = oracle(path, test)
    for name in outputs[:2]:
        assert sqnr(expected[name][allowed], found[name][allowed]) > 4 * bits - 4
    assert not found[outputs[0]][~allowed].any()
    assert found[outputs[1]][~allowed].max() < -1e7
    assert np.take_along_axis(allowed, found[outputs[2]], 2).all()


def test_several_draws_from_rows_of_many_classes(tmp_path):
    g = Net()
    x = g.input(1100, batch=2, low=-3, high=3)
    path = g.save(g.op("Multinomial", x, sample_size=50, out="y"), tmp_path)
    saved = checked(path, calib=g.draw(16), bits=16)
    row = np.full((1, 2, 1100), -3.0)
    row[0, 0, [0, 31, 32, 1099]] = row[0, 1, 1023:1026] = 3
    drawn = hwexport.run(saved, row.repeat(100, 0))["y"]
    assert (drawn.shape, drawn.dtype) == ((100, 2, 50), np.int32)
    for index in 0, 1:
        counts = np.bincount(drawn[:, index].ravel(), minlength=1100)
        expected = 5000 * special.softmax(row[0, index])
        assert stats.chisquare(counts, expected).pvalue > 1e-4


@pytest.mark.parametrize(
    ("build", "distribution"),
    [
        (lambda g, x: g.op("RandomNormal", shape=[1, 3], mean=2.0, scale=0.5), stats.norm(2, 0.5)),
        (lambda g, x: g.op("RandomNormalLike", x, seed=1.0), stats.norm()),
        (lambda g, x: g.op("RandomUniform", shape=[1, 3]), stats.uniform()),
        (lambda g, x: g.op("RandomUniformLike", x, low=-3.0, high=1.0), stats.uniform(-3, 4)),
    ],
)
def test_random_numbers_have_their_distribution(build, distribution, tmp_path):
    g = Net()
    x = g.input(3)
    path = g.save(g.op("Add", x, build(g, x), out="y"), tmp_path)
    y = hwexport.run(checked(path, calib=g.draw(64)), np.zeros((DRAWS, 3)))["y"]
    assert stats.kstest(y.ravel(), distribution.cdf).pvalue > 1e-4


def test_bernoulli_gives_one_with_its_probability(tmp_path):
    g = Net()
    path = g.save(g.op("Bernoulli", g.input(4, low=0), dtype=9, out="y"), tmp_path)
    shares = np.array([0, 0.1, 0.7, 1])
    y = hwexport.run(checked(path, calib=g.draw(64)), np.tile(shares, (DRAWS, 1)))["y"]
    assert y.dtype == bool
    for column, share in zip(y.T, shares):
        assert_frequencies(column, np.array([1 - share, share]))


def test_each_call_of_a_function_and_each_branch_has_its_own_noise(tmp_path):
    def draw(name):
        node = helper.make_node("RandomNormalLike", ["x"], ["z"])
        return helper.make_graph([node], name, [], [helper.make_empty_tensor_value_info("z")])

    g = Net()
    x = g.input(2)
    body = [helper.make_node("RandomNormalLike", ["a"], ["b"])]
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(helper.make_function("own", "Draw", ["a"], ["b"], body, opsets))
    flag = g.input(name="flag", batch=None, dtype=bool, low=0, high=1)
    parts = [g.op("Draw", x, domain="own") for _ in range(2)]
    parts.append(g.op("If", flag, then_branch=draw("a"), else_branch=draw("b")))
    saved = checked(g.save(g.op("Sum", x, *parts, out="y"), tmp_path), calib=g.draw(64))
    ports = hwexport.inspect(saved)["inputs"]
    assert [port.get("noise") for port in ports] == [None, None, *["normal"] * 4]
    y = hwexport.run(saved, {"x": np.zeros((DRAWS, 2)), "flag": np.arange(DRAWS) % 2})["y"]
    assert y.var() == pytest.approx(3, rel=0.1)


def test_repeats_count_as_samples_only_if_noise_reaches_the_weights(tmp_path):
    g = Net()
    x = g.input(3)
    z = g.op("RandomNormalLike", x)
    outputs = g.dense(g.op("Add", x, z), 3, 3), g.op("Add", g.dense(x, 3, 3), z)
    reports = (hwexport.inspect(g.save(y, tmp_path), calib=np.ones((64, 3))) for y in outputs)
    assert [found["accuracy"]["calibration_samples"] for found in reports] == [56, 1]


def test_a_wrong_draw_fails_the_check_against_onnxruntime(tmp_path, monkeypatch):
    g = Net(opset=9)
    path = g.save(g.op("Multinomial", g.input(5)), tmp_path)
    weights = draws._class_weights
    monkeypatch.setattr(draws, "_class_weights", lambda logits: weights(logits * 2))
    with pytest.raises(hwexport.TargetError, match="Multinomial"):
        quantized(path)


def test_an_export_explains_its_noise_and_takes_a_seed(tmp_path):
    g = Net()
    action = g.op("Multinomial", masked_logits(g), out="y")
    path = g.save([action, g.op("Add", "x", g.op("RandomNormalLike", "x"))], tmp_path)
    check_both(checked(path, calib=g.draw(64), input_format="x=Q2.6"))
    folder = tmp_path / "cpu"
    ports = json.loads((folder / "manifest.json").read_text())["inputs"]
    assert [port.get("noise") for port in ports] == [None, None, "uniform", "normal"]
    assert f"`{ports[2]['name']}` is uniform" in (folder / "README.md").read_text()
    data = g.draw(64)
    assert hwexport.verify(folder, data)["passed"]
    first, again, other = (hwexport.run(folder, data, seed=seed)["y"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    codes = {"x": np.rint(data["x"] * 64), "mask": data["mask"]}
    raw = hwexport.run(folder, codes, raw=True, seed=1)["y"]
    assert np.array_equal(raw, first)
    with pytest.raises(hwexport.InputError, match="uniform noise from 0 to 1"):
        hwexport.run(folder, data | {ports[2]["name"]: np.full((64, 1), 2.0)})


def test_a_draw_inside_a_loop_is_refused(tmp_path):
    info = helper.make_empty_tensor_value_info
    steps = [
        helper.make_node("RandomNormal", [], ["z"], shape=[1, 2]),
        helper.make_node("Add", ["before", "z"], ["after"]),
    ]
    ends = [list(map(info, names)) for names in (("i", "go", "before"), ("go", "after"))]
    g = Net()
    body = helper.make_graph(steps, "body", *ends)
    path = g.save(g.op("Loop", g.const(3, np.int64), "", g.input(2), body=body), tmp_path)
    (problem,) = hwexport.inspect(path)["unsupported"]
    assert "export one step" in problem["cause"]
