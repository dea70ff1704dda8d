"""A small CNN that tells bars from rings, with samples drawn on the spot.

Its filters are random, and its last layer is fitted by least squares.
"""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

CLASSES = "level bar", "upright bar", "slanted bar", "ring"
SIZE = 16

_GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    shapes (float[batch, 1, 16, 16] image) => (float[batch, 4] scores) {
        edges = Conv <pads = [1, 1, 1, 1]> (image, filters1)
        active = Relu (edges)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        parts = Conv (pooled, filters2)
        present = Relu (parts)
        anywhere = GlobalAveragePool (present)
        features = Flatten (anywhere)
        logits = Gemm (features, weights, bias)
        scores = Softmax (logits)
    }
"""


def draw(count, seed):
    """Noisy images, and their classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(CLASSES), size=count)
    y, x = np.mgrid[:SIZE, :SIZE][:, None] - rng.uniform(5, SIZE - 6, (2, count, 1, 1))
    distances = np.stack([y, x, (x + y) / np.sqrt(2), np.hypot(x, y) - 4])
    images = np.exp(-np.square(distances[labels, np.arange(count)])) + rng.normal(0, 0.1, x.shape)
    return images[:, None].astype(np.float32), labels


def build():
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(_GRAPH)

    def set_weights(**arrays):
        tensors = (
            numpy_helper.from_array(a.astype(np.float32), name) for name, a in arrays.items()
        )
        model.graph.initializer.extend(tensors)

    set_weights(
        filters1=rng.normal(0, 0.4, (8, 1, 3, 3)), filters2=rng.normal(0, 0.2, (24, 8, 3, 3))
    )
    body = onnx.ModelProto.FromString(model.SerializeToString())
    del body.graph.node[-2:]
    images, labels = draw(400, seed=1)
    (features,) = ReferenceEvaluator(body).run(["features"], {"image": images})
    mean, targets = features.mean(0), 8 * np.eye(len(CLASSES))[labels]
    centered = features - mean
    weights = np.linalg.solve(
        centered.T @ centered + 0.05 * np.eye(len(mean)), centered.T @ targets
    )
    set_weights(weights=weights, bias=targets.mean(0) - mean @ weights)
    return model
