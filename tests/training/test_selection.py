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
