"""Trains a small CNN to tell bars from rings, in NumPy, on images that are drawn on the spot.

`python examples/shapes.py FOLDER` writes model.onnx, calib.npz and test.npz there.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from common import parse
from numpy.lib.stride_tricks import sliding_window_view

CLASSES = "level bar", "upright bar", "slanted bar", "ring"
SIZE = 16
STEPS = 300
BATCH = 32

_GRAPH = """
    shapes (float[batch, 1, 16, 16] image) => (float[batch, 4] scores) {
        [conv1] edges = Conv (image, filters1)
        [relu1] active = Relu (edges)
        [pool1] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        [conv2] parts = Conv (pooled, filters2)
        [relu2] present = Relu (parts)
        [pool2] anywhere = GlobalAveragePool (present)
        [flatten] features = Flatten (anywhere)
        [dense] logits = Gemm (features, weights, bias)
        [softmax] scores = Softmax (logits)
    }
"""


def draw(count, seed):
    """Noisy images, and their classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(CLASSES), size=count)
    y, x = np.mgrid[:SIZE, :SIZE][:, None] - rng.uniform(5, SIZE - 6, (2, count, 1, 1))
    distances = np.stack([y, x, (x + y) / np.sqrt(2), np.hypot(x, y) - 4])
    images = np.exp(-np.square(distances[labels, np.arange(count)])) + rng.normal(0, 0.2, x.shape)
    return images[:, None].astype(np.float32), labels


def _patches(x, border=0):
    return sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(border, border)] * 2), (3, 3), (2, 3))


def _sum(*operands):
    return np.einsum(*operands, optimize=True)


def _gradients(images, labels, filters1, filters2, weights, bias):
    """Of the mean cross-entropy: forward through the layers of the graph above, and back."""
    active = np.maximum(_sum("niyxab,oiab->noyx", _patches(images), filters1), 0)
    windows = active.reshape(len(images), -1, 7, 2, 7, 2)
    pooled = windows.max((3, 5))
    present = np.maximum(_sum("niyxab,oiab->noyx", _patches(pooled), filters2), 0)
    features = present.mean((2, 3))
    powers = np.exp(features @ weights + bias)

    logits = (powers / powers.sum(1, keepdims=True) - np.eye(len(CLASSES))[labels]) / len(images)
    parts = (logits @ weights.T)[..., None, None] * (present > 0) / present[0, 0].size
    back = _sum("noyxab,oiab->niyx", _patches(parts, 2), filters2[..., ::-1, ::-1])
    winners = (windows == pooled[:, :, :, None, :, None]) & (windows > 0)
    edges = (back[:, :, :, None, :, None] * winners).reshape(active.shape)
    return (
        _sum("noyx,niyxab->oiab", edges, _patches(images)),
        _sum("noyx,niyxab->oiab", parts, _patches(pooled)),
        features.T @ logits,
        logits.sum(0),
    )


def train():
    """With Adam, on fresh images for each step."""
    rng = np.random.default_rng(0)
    shapes = {"filters1": (8, 1, 3, 3), "filters2": (16, 8, 3, 3), "weights": (16, 4), "bias": (4,)}
    parameters = {name: rng.normal(0, 0.15, shape) for name, shape in shapes.items()}
    moments = [np.zeros((2, *shape)) for shape in shapes.values()]
    for step in range(1, STEPS + 1):
        gradients = _gradients(*draw(BATCH, seed=[1, step]), **parameters)
        for value, gradient, (mean, power) in zip(parameters.values(), gradients, moments):
            mean += 0.1 * (gradient - mean)
            power += 0.01 * (gradient**2 - power)
            value -= 0.005 * mean / (1 - 0.9**step) / np.sqrt(power / (1 - 0.99**step) + 1e-16)
    return parse(_GRAPH, **parameters)


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(train(), folder / "model.onnx")
    np.savez(folder / "calib.npz", image=draw(256, seed=2)[0])
    images, labels = draw(200, seed=3)
    np.savez(folder / "test.npz", image=images, labels=labels)


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
