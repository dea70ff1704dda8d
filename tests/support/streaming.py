"""A two-layer LSTM from PyTorch, run a frame at a time beside onnxruntime."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime

from hwexport.bundle.folder import read_hwx
from hwexport.ir.interpreter import run
from tests.support.builder import quantized, sqnr

MODEL = Path(__file__).parents[1] / "frontend" / "recurrent" / "pytorch_streaming.onnx"
REST = {name: np.zeros((2, 1, 8), np.float32) for name in "hc"}
SPAN = 200


def frames(count, seed):
    generator = np.random.default_rng(seed)
    waves = np.sin(np.arange(count)[:, None] * [0.02, 0.11, 0.4] + generator.uniform(0, 6, 3))
    return (waves + generator.normal(0, 0.2, waves.shape)).astype("f").reshape(count, 1, 1, 3)


def stream(step, xs):
    """Each output over all frames."""
    states = REST
    results = []
    for x in xs:
        results.append(step({"x": x, **states}))
        states = dict(zip("hc", results[-1][1:]))
    return [np.stack(column) for column in zip(*results)]


def calibrated(folder):
    """Calibration gets only zeros for the states, which grow to many times a frame's worth."""
    calib = {"x": frames(400, 1), **{k: np.stack([x] * 400) for k, x in REST.items()}}
    return read_hwx(quantized(Path(shutil.copy(MODEL, folder)), calib=calib, bits=16))


def drift(model):
    """Each output's SQNR in each span of 1,000 frames, and the peak of the cell state."""

    def step(feeds):
        codes = run(model.graph, model.encode({name: x[None] for name, x in feeds.items()}))
        return [y[0] for y in model.decode(codes).values()]

    session = onnxruntime.InferenceSession(MODEL)
    xs = frames(1000, 2)
    expected = stream(lambda feeds: session.run(None, feeds), xs)
    parts = len(xs) // SPAN
    pairs = zip(expected, stream(step, xs), strict=True)
    levels = [list(map(sqnr, np.split(a, parts), np.split(b, parts))) for a, b in pairs]
    return np.array(levels), np.abs(expected[2]).max()
