import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import hwexport
from hwexport.errors import InputError, Refusal
from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import run
from hwexport.passes import optimize
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.recurrent import LOOPS, STEPS, Body, halving_loop, layer
from tests.support.targets import check_spirv

EXPORTED = Path(__file__).with_name("recurrent")
BOTH_WAYS = {"direction": "bidirectional"}
CURVES = {"activation_alpha": [0.3, 1.5, 0.2], "activation_beta": [0.4, 0.7]}


def real_results(model, samples):
    real = optimize(import_model(model), samples)
    results = real.restore(run(real.graph, real.arrange(samples)))
    return {port.name: results[port.name].astype(port.dtype) for port in real.outputs}


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"direction": "reverse", "states": True},
        {"clip": 0.4, **BOTH_WAYS},
        {"lengths": [2, STEPS], "states": True, **BOTH_WAYS},
        {"lengths": True, "direction": "reverse"},
        {"steps": 1, "batch": 1, "states": True},
    ],
    ids=str,
)
def test_a_layer_means_what_it_does_in_onnxruntime(kind, settings):
    g, outputs = layer(kind, **settings)
    model = g.model(outputs)
    samples = g.draw(4)
    assert_close(oracle(model, samples), real_results(model, samples), 100)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {"peepholes": True, "clip": 0.7, **BOTH_WAYS}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "ScaledTanh", "LeakyRelu"], **CURVES}),
        ("GRU", {"linear_before_reset": 1, **BOTH_WAYS}),
        ("GRU", {"activations": ["Sigmoid", "Relu", "Softsign", "Softplus"], **BOTH_WAYS}),
        ("RNN", {"activations": ["Affine", "Elu"], **CURVES, **BOTH_WAYS}),
        ("RNN", {"activations": ["ThresholdedRelu"], "activation_alpha": [0.2]}),
    ],
    ids=str,
)
def test_an_attribute_means_what_it_does_in_onnxruntime(kind, settings):
    g, outputs = layer(kind, states=True, **settings)
    model = g.model(outputs)
    samples = g.draw(4)
    assert_close(oracle(model, samples), real_results(model, samples), 100)


def test_the_batch_can_come_first():
    """onnxruntime lacks that layout, so it is the same layer with its ports turned."""
    g, outputs = layer("LSTM", states=True, **BOTH_WAYS)
    samples = g.draw(2)
    turned = g.model(outputs)
    expected = oracle(turned, samples)
    turned.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    for first, second, _ in (port.type.tensor_type.shape.dim for port in turned.graph.input):
        first.dim_value, second.dim_value = second.dim_value, first.dim_value
    found = real_results(turned, {name: x.swapaxes(1, 2) for name, x in samples.items()})
    assert_close({name: np.moveaxis(y, -2, 1) for name, y in expected.items()}, found, 100)


def masked_gru():
    return layer("GRU", lengths=True, states=True, direction="reverse")


@pytest.mark.parametrize("make", [*LOOPS, masked_gru])
def test_a_loop_is_right(make, tmp_path):
    g, outputs = make()
    path = g.save(outputs, tmp_path)
    (calib, test) = g.calibration_and_test()
    expected = oracle(path, test)
    assert_close(expected, real_results(g.model(outputs), test), 100)
    assert_close(expected, hwexport.run(saved := quantized(path, calib=calib, bits=16), test), 55)
    check_spirv(saved, ["cpu"])


@pytest.mark.parametrize(
    "name", ["pytorch_stack", "pytorch_scripted", "keras_stack", "keras_masked"]
)
def test_a_model_as_its_exporter_writes_it(name, tmp_path):
    path = Path(shutil.copy(EXPORTED / f"{name}.onnx", tmp_path))
    samples = np.random.default_rng(0).uniform(-1, 1, (48, 1, 6, 3)).astype("f")
    samples[::2, :, 4:] = 0  # padding, for the mask
    saved = quantized(path, calib=samples[:32], bits=16, shape={"x": "1x6x3"})
    assert_close(oracle(path, {"x": samples[32:]}), hwexport.run(saved, samples[32:]), 55)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (halving_loop, {"count": "n"}, "number of steps depends on the input"),
        (halving_loop, {"stops": True}, "number of steps depends on the input"),
        (halving_loop, {"count": 10**6}, "more than 65,536 steps"),
        (halving_loop, {"nested": True}, "holds another loop"),
        (layer, {"kind": "RNN", "activations": ["Gelu"]}, "activation Gelu is none of"),
        (layer, {"kind": "GRU", "activations": ["Tanh"]}, "needs 2 activations"),
    ],
)
def test_what_cannot_be_a_scan_is_refused(make, settings, cause):
    g, outputs = make(**settings)
    with pytest.raises(Refusal, match=f"'{g.nodes[-1].name}'.*{cause}"):
        import_model(g.model(outputs))


def test_a_state_can_start_from_a_huge_constant(tmp_path):
    def running_maximum(start):
        g = Net()
        x = g.input(3, batch=STEPS)
        b = Body(g, best=(np.float32, 3), entry=(np.float32, 3))
        body = b.graph(best := b.op("Max", "best", "entry"), best)
        outputs = g.op("Scan", np.full(3, start), x, results=2, body=body, num_scan_inputs=1)
        path = g.save(outputs, tmp_path)
        (calib, test) = g.calibration_and_test()
        return oracle(path, test), hwexport.run(quantized(path, calib=calib), test)

    assert_close(*running_maximum(-10_000), 55)
    with pytest.raises(Refusal, match=r"'Scan_0'.*start from one like -10000"):
        running_maximum(-1e9)


def test_a_sequence_length_must_be_static(tmp_path):
    """Time comes first here, where an open axis is otherwise taken for a batch of one."""
    g, outputs = layer("RNN", steps="time", batch=1)
    with pytest.raises(InputError, match=r"node 'RNN_0' is not static.*--dim time=N") as caught:
        hwexport.inspect(path := g.save(outputs, tmp_path))
    assert caught.value.exit_code == 2
    assert hwexport.inspect(path, dim={"time": 3})["outputs"][0]["shape"][0] == 3


@pytest.mark.parametrize("name", ["pytorch_stack", "pytorch_scripted"])
def test_an_exported_open_length_is_refused_and_the_batch_is_not(name):
    with pytest.raises(InputError, match=r"axis 1 of input 'x'.*--dim time=N"):
        hwexport.inspect(EXPORTED / f"{name}.onnx")
