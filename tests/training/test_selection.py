"""Which tensors `--train` takes, what that costs, and the ONNX file that comes back."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import hwexport
from hwexport.ir import hwx
from hwexport.ir.bounds import IRError
from hwexport.training.onnx_file import trained_onnx
from tests.support.builder import Net, oracle, sqnr
from tests.support.training import cross_entropy, predicted, saved, trainable, trained


def small(g):
    """The batch norm's gain and variance are one initializer, and so are its bias and mean."""
    ones = g.const(np.ones(4), name="ones")
    zeros = g.const(np.zeros(4), name="zeros")
    y = g.conv(g.op("Sub", g.input(2, 5, 5), np.full((2, 1, 1), 0.1)), 2, 4)
    y = g.relu(g.op("BatchNormalization", y, g.op("Identity", ones), zeros, zeros, ones))
    w = g.op(
        "Constant", value=numpy_helper.from_array(g.weights(3, 36).astype(np.float32)), out="w"
    )
    y = g.op("MatMul", g.op("Flatten", y), g.op("Transpose", w))
    return g.op("Add", y, g.const(g.bias(3), name="b"), out="y")


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    g = Net()
    path = g.save(small(g), tmp_path_factory.mktemp("small"))
    return path, g.draw(16), g.rng.randint(0, 3, (16, 1))


@pytest.fixture(scope="module")
def whole(net):
    return trainable(*net[:2], loss="cross-entropy")


def names(model):
    return {x.port.name for x in model.training.weights}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [("MatMul_*", {"w", "b"}), ("b", {"b"}), (["Conv*", "Add_*"], {"c3", "c4", "b"})],
)
def test_a_pattern_takes_a_layer_with_its_bias(net, patterns, expected):
    assert names(trainable(*net[:2], patterns)) == expected


def test_the_trained_file_computes_what_the_export_does(net, whole, tmp_path):
    path, samples, labels = net
    assert sqnr(oracle(path, samples)["y"], oracle(trained_onnx(whole), samples)["y"]) > 100
    after, _, _ = trained(whole, samples, labels, 4, 2)
    proto = trained_onnx(after)
    found = predicted(after, samples)
    assert (
        sqnr(oracle(proto, samples)["y"], found) > 35 > 10 > sqnr(predicted(whole, samples), found)
    )
    arrays = {x.name: numpy_helper.to_array(x) for x in proto.graph.initializer}
    assert (arrays["ones"] == 1).all() and not arrays["zeros"].any()
    assert (arrays["ones_1"] != 1).all() and arrays["zeros_1"].all()
    assert hwx.identity(after) == hwx.identity(whole)

    hwexport.c(path, tmp_path / "old", calib=samples, reloadable=True, cpu="portable")
    hwexport.weights(tmp_path / "old", saved(proto, tmp_path), tmp_path / "new", calib=samples)
    assert sqnr(found, hwexport.run(tmp_path / "new", samples, on="reference")["y"]) > 25


def test_the_last_layer_is_cheap(net, tmp_path):
    path, samples, _ = net
    options = {"calib": samples, "loss": "cross-entropy"}
    last, every = (hwexport.inspect(path, train=x, **options) for x in ("MatMul*", "*"))
    assert last["training"]["weights"] == 36 * 3 + 3
    assert last["training"]["step_macs"] - last["macs"] < 36 * 3 + 20
    assert every["training"]["step_macs"] > 2 * every["macs"]
    assert last["training"]["variable_bytes"] < 15 * last["training"]["weights"]
    assert last["training"]["step_activation_bytes"] < every["training"]["step_activation_bytes"]


def test_a_file_keeps_the_training(whole, tmp_path):
    (path := tmp_path / "model.hwx").write_bytes(data := hwx.dumps(whole))
    assert hwx.dumps(hwx.load(path)) == data


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d["variables"][1].update(hi=5),
        lambda d: d["variables"].pop(),
        lambda d: d["step"]["writes"].reverse(),
        lambda d: d["step"]["reads"].pop(),
        lambda d: d["weights"][0].update(variable="count"),
        lambda d: d.update(loss="hinge"),
        lambda d: d["prediction"].update(output="z"),
        lambda d: d.update(rate=-1),
    ],
)
def test_a_damaged_training_is_refused(whole, damage, tmp_path):
    with zipfile.ZipFile(io.BytesIO(hwx.dumps(whole))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"])
    damage(document["training"])
    with zipfile.ZipFile(path := tmp_path / "model.hwx", "w") as archive:
        for name, data in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    with pytest.raises(IRError):
        hwx.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "Relu*"}, "matches no convolution.*last such layer is 'MatMul_8'"),
        ({"loss": None}, "--train needs --loss"),
        ({"train": []}, "--loss needs --train"),
        ({"reloadable": True}, "cannot go with --reloadable"),
        ({"outputs": ["y", "t1"]}, "one float output"),
        ({"outputs": ["t0"]}, "nothing to train"),
    ],
)
def test_what_cannot_be_trained_is_refused(net, options, message):
    with pytest.raises(hwexport.InputError, match=message):
        trainable(*net[:2], **options)


def test_weights_that_no_gradient_reaches_stay_with_a_warning(tmp_path):
    g = Net()
    y = g.dense(g.op("Floor", g.dense(g.input(4, high=9), 4, 4)), 4, 2)
    onnx.save(g.model(y), path := tmp_path / "model.onnx")
    model = trainable(path, g.draw(16))
    assert names(model) == {"c2", "c3"}
    assert any("no gradient reaches ['c0', 'c1']" in text for text in model.warnings)


def test_the_loss_reads_the_logits_behind_a_quantized_softmax(tmp_path):
    g = Net()
    logits = g.dense(g.input(4), 4, 3)
    y = g.op("QuantizeLinear", g.op("Softmax", logits), 1 / 256, g.const(-128, np.int8))
    samples = g.draw(16)
    labels = g.rng.randint(0, 3, (16, 1))
    model = trainable(g.save(y, tmp_path), samples, loss="cross-entropy")
    expected = cross_entropy(oracle(g.model(logits), samples)[logits], labels)
    assert trained(model, samples, labels)[1] == pytest.approx(expected, rel=0.01)


def test_it_needs_no_calibration_samples(net):
    path, samples, labels = net
    _, losses, _ = trained(trainable(path, None, loss="cross-entropy"), samples, labels, 4, 3)
    assert losses[-1] < 0.7 * losses[0]


def test_a_model_trains_through_its_own_quantizers(tmp_path):
    def quantized(x, step):
        zero = g.const(0, np.int8)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, step, zero), step, zero)

    g = Net()
    y = g.op("MatMul", quantized(g.input(6), 0.01), quantized(g.const(g.weights(6, 8)), 0.02))
    y = g.op("MatMul", quantized(g.relu(y), 0.03), quantized(g.const(g.weights(8, 1)), 0.05))
    samples = g.draw(32)
    labels = np.abs(samples["x"][..., :1])
    after, losses, _ = trained(trainable(g.save(y, tmp_path), samples), samples, labels, 4, 4)
    assert losses[-1] < losses[0] / 2
    assert sqnr(oracle(trained_onnx(after), samples)[y], predicted(after, samples)) > 20


def frozen_kinds(g):
    x = g.op("Gather", g.weights(9, 4), g.input(3, dtype=np.int64, low=0, high=9), out="embedded")
    x = g.op("PRelu", g.op("MatMul", x, g.weights(4, 4), out="first"), g.bias(4), out="leaky")
    x = g.op("RNN", x, g.weights(1, 4, 4), g.weights(1, 4, 4), hidden_size=4, out="cell")
    return g.op("MatMul", x, g.op("Mul", g.weights(4, 2), 2.0), out="scaled")


def test_weights_that_stay_are_named(tmp_path):
    g = Net()
    path = g.save(frozen_kinds(g), tmp_path)
    samples = g.draw(16)
    notes = [text for text in trainable(path, samples).warnings if "leaves the weights" in text]
    for text, cause in zip(
        notes, ["embedding", "PRelu", "recurrent", "computes them"], strict=True
    ):
        assert cause in text
    assert not any("leaves" in text for text in trainable(path, samples, "MatMul_1").warnings)
    with pytest.raises(hwexport.InputError, match=r"'RNN_3' as they are.*such as 'MatMul_1'"):
        trainable(path, samples, ["MatMul_1", "RNN*"])


def test_a_dense_layer_in_a_loop_is_named(tmp_path):
    step = [onnx.helper.make_node("MatMul", ["row", "w"], ["product"], "inner")]
    ends = ([onnx.helper.make_tensor_value_info(x, 1, [3, 4])] for x in ("row", "product"))
    g = Net()
    g.const(g.weights(4, 4), name="w")
    y = g.op("MatMul", g.input(3, 4), g.weights(4, 4))
    y = g.op("Scan", y, body=onnx.helper.make_graph(step, "body", *ends), num_scan_inputs=1)
    with pytest.raises(hwexport.InputError, match="inside loops"):
        trainable(g.save(y, tmp_path), g.draw(16), "inner")


def qoperators(g):
    def codes(*shape):
        steps = g.rng.uniform(0.003, 0.005, shape[-1] if len(shape) == 2 else shape[0])
        return g.const(g.rng.randint(-99, 99, shape), np.int8), steps, g.const(0 * steps, np.int8)

    def biases(count):
        return g.const(g.rng.randint(-999, 999, count), np.int32)

    to = 0.03, g.const(128, np.uint8)
    y = g.op("QuantizeLinear", g.input(2, 3, 3), *to)
    y = g.op("QLinearConv", y, *to, *codes(3, 2, 2, 2), *to, biases(3), pads=[1, 0, 0, 0])
    y = g.op("QLinearMatMul", g.op("Flatten", y), *to, *codes(18, 4), *to)
    return g.op(
        "QGemm", y, *to, *codes(4, 4), biases(4), transB=1, alpha=0.5, domain="com.microsoft"
    )


def test_qoperator_layers_are_trained(tmp_path):
    g = Net()
    path = g.save(y := qoperators(g), tmp_path)
    samples = g.draw(32)
    model = trainable(path, samples)
    assert len(names(model)) == 5
    graph = trained_onnx(model).graph
    assert {x.name for x in graph.initializer} <= {x for node in graph.node for x in node.input}
    assert sqnr(oracle(path, samples)[y], oracle(trained_onnx(model), samples)[y]) > 40
    after, losses, _ = trained(
        model, samples, samples["x"][:, :, 0, 0, [0, 1, 2, 0]] / 9 + 0.5, 4, 3
    )
    assert losses[-1] < 0.7 * losses[0]
    assert sqnr(oracle(trained_onnx(after), samples)[y], predicted(after, samples)) > 20


def test_few_calibration_samples_are_reported_and_hold_the_extremes(monkeypatch, tmp_path):
    monkeypatch.setattr("hwexport.training.rehearsal._MAX_SAMPLES", 12)
    g = Net()
    path = g.save(g.dense(g.input(4), 4, 2), tmp_path)
    samples = {"x": (g.draw(200)["x"] * g.rng.uniform(0, 1, (200, 1, 1)) ** 4).astype(np.float32)}
    samples["x"][[50, 60], 0, 0] = -3, 3
    model = trainable(path, samples)
    assert 12 < model.error_report.calibration_samples <= 14
    assert model.inputs[0].real(model.graph.inputs[0].bounds.max) >= 3


def test_an_input_may_be_boolean(tmp_path):
    g = Net()
    y = g.dense(g.op("Cast", g.input(4, low=0, high=1, dtype=bool), to=1), 4, 2)
    assert names(trainable(g.save(y, tmp_path), g.draw(16))) == {"c0", "c1"}
