"""A model that takes a frame at a time, whose states a host feeds back."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime

import hwexport
from hwexport.folder import read_hwx
from hwexport.ir.interpreter import run
from tests.support.builder import quantized, sqnr
from tests.support.recurrent import layer

MODEL = Path(__file__).parents[1] / "frontend" / "recurrent" / "pytorch_streaming.onnx"
REST = {name: np.zeros((2, 1, 8), np.float32) for name in "hc"}


def frames(count, seed):
    generator = np.random.default_rng(seed)
    waves = np.sin(np.arange(count)[:, None] * [0.02, 0.11, 0.4] + generator.uniform(0, 6, 3))
    return (waves + generator.normal(0, 0.2, waves.shape)).astype("f").reshape(count, 1, 1, 3)


def stream(step, xs):
    """Each output over all frames."""
    states, results = REST, []
    for x in xs:
        results.append(step({"x": x, **states}))
        states = dict(zip("hc", results[-1][1:]))
    return [np.stack(column) for column in zip(*results)]


def test_a_streaming_lstm_does_not_drift(tmp_path):
    """Calibration gets only zeros for the states, which grow to many times a frame's worth."""
    calib = {"x": frames(400, 1), **{k: np.stack([x] * 400) for k, x in REST.items()}}
    model = read_hwx(quantized(Path(shutil.copy(MODEL, tmp_path)), calib=calib, bits=16))
    for before, after in zip(model.inputs[1:], model.outputs[1:], strict=True):
        assert (before.scale, before.zero_point) == (after.scale, after.zero_point)

    def step(feeds):
        codes = run(model.graph, model.encode({name: x[None] for name, x in feeds.items()}))
        return [y[0] for y in model.decode(codes).values()]

    session, xs = onnxruntime.InferenceSession(MODEL), frames(1000, 2)
    expected = stream(lambda feeds: session.run(None, feeds), xs)
    assert np.abs(expected[2]).max() > 10
    for truth, found in zip(expected, stream(step, xs), strict=True):
        assert min(map(sqnr, np.split(truth, 5), np.split(found, 5))) > 60  # the last as the first


def test_a_state_takes_the_format_that_its_port_is_given(tmp_path):
    g, outputs = layer("GRU", states=True)
    report = hwexport.inspect(g.save(outputs, tmp_path), input_format={"h": "Q2.10"})
    assert report["inputs"][1]["scale"] == report["outputs"][1]["scale"] == 2**-10
