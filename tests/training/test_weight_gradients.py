"""The gradients of a training step, against finite differences of onnxruntime's loss."""

import numpy as np
import pytest

from hwexport.ir import hwx
from tests.support.builder import Net, oracle, sqnr
from tests.support.training import (
    cross_entropy,
    gradient_errors,
    integer_gradients,
    predicted,
    squared_error,
    trainable,
)


def norm(g, op_type, x, size, *more, **attributes):
    return g.op(op_type, x, 1 + g.bias(size), g.bias(size), *more, **attributes)


def spelled_norm(g, x):
    d = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    deviation = g.op("Sqrt", g.op("Add", g.op("ReduceMean", g.op("Pow", d, 2.0), axes=[-1]), 0.01))
    return g.op("Add", g.op("Mul", g.op("Div", d, deviation), np.ones(6)), np.zeros(6))


def tied(g, x):
    w = g.const(g.weights(6, 6))
    return g.op("MatMul", g.op("Tanh", g.op("MatMul", x, w)), g.op("Transpose", w))


def attention(g, x):
    q, k, v = (g.op("MatMul", x, g.weights(6, 6)) for _ in range(3))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    masked = g.op("Add", scores, np.where(np.tri(5), 0, -np.inf))
    return g.op("MatMul", g.op("Softmax", masked), v)


def recurrent(g, x):
    steps = g.op("Reshape", g.op("MatMul", x, g.weights(6, 6)), g.ints(4, 1, 30))
    return g.op("GRU", steps, g.weights(1, 9, 30), g.weights(1, 9, 3), hidden_size=3)


def lengths(g, x, size):
    """Many of the vectors are zero, where a length has no slope."""
    return g.op("ReduceL2", g.relu(g.op("MatMul", x, g.weights(6, size))), axes=[3])


def wide(g, x):
    y = g.op("Tanh", g.conv(x, 4, 16, (1, 1)))
    return g.conv(g.conv(y, 16, 16, pads=[1, 0, 1, 2], group=16), 16, 3, pads=[1] * 4)


def residual(g, x):
    y = g.relu(g.conv(x, 4, 4, pads=[1] * 4))
    return g.pool("AveragePool", g.op("Add", g.conv(y, 4, 4, pads=[1] * 4), y), 2, 2)


GRAPHS = {  # each takes [1, 4, 5, 6], and has this many trained tensors
    "dense": (lambda g, x: g.dense(g.op("Tanh", g.dense(g.op("Flatten", x), 120, 20)), 20, 3), 4),
    "bias node": (lambda g, x: g.op("Add", g.op("MatMul", x, g.weights(6, 3)), g.bias(3)), 2),
    "scalar bias": (lambda g, x: g.op("Gemm", g.op("Flatten", x), g.weights(120, 1) / 9, 0.5), 2),
    "weights first": (lambda g, x: g.op("MatMul", g.weights(3, 5), x), 1),
    "batched weights": (lambda g, x: g.op("MatMul", x, g.weights(4, 6, 3)), 1),
    "scaled gemm": (
        lambda g, x: g.op(
            "Gemm", g.op("Flatten", x, axis=3), g.weights(6, 3), g.bias(3), alpha=-2.0, beta=0.3
        ),
        2,
    ),
    "residual": (residual, 4),
    "grouped": (
        lambda g, x: g.conv(
            g.conv(x, 4, 4, (1, 1)), 4, 6, (2, 3), strides=[2, 3], pads=[3, 0, 0, 1], group=2
        ),
        4,
    ),
    "depth multiplier": (lambda g, x: g.conv(x, 4, 8, (2, 2), dilations=[3, 2], group=4), 2),
    "depthwise": (wide, 6),
    "1-D": (lambda g, x: g.conv(g.op("Reshape", x, g.ints(2, 4, 15)), 4, 2, (4,), strides=[2]), 2),
    "3-D": (lambda g, x: g.conv(g.op("Reshape", x, g.ints(1, 2, 2, 5, 6)), 2, 3, (2, 2, 3)), 2),
    "transposed": (
        lambda g, x: g.op(
            "ConvTranspose",
            g.conv(x, 4, 4, (1, 1)),
            g.weights(4, 3, 3, 2),
            g.bias(6),
            strides=[2, 3],
            pads=[1, 0, 0, 1],
            group=2,
        ),
        4,
    ),
    "max pool": (lambda g, x: g.pool("MaxPool", g.conv(x, 4, 3, pads=[1] * 4), 2, 2), 2),
    "cropped pool": (
        lambda g, x: g.pool("MaxPool", g.relu(g.conv(g.conv(x, 4, 2, (1, 1)), 2, 3, (1, 2))), 3, 3),
        4,
    ),
    "overlapping pool": (lambda g, x: g.pool("MaxPool", g.conv(x, 4, 3, (1, 1)), 3, 2, [1] * 4), 2),
    "batch norm": (
        lambda g, x: norm(g, "BatchNormalization", g.conv(x, 4, 3), 3, g.bias(3), [0.5, 2, 9]),
        4,
    ),
    "instance norm": (lambda g, x: norm(g, "InstanceNormalization", x, 4), 2),
    "layer norm": (
        lambda g, x: norm(g, "LayerNormalization", g.op("MatMul", x, g.weights(6, 6)), 6),
        3,
    ),
    "spelled norm": (spelled_norm, 2),
    "lengths of one": (lambda g, x: lengths(g, x, 1), 1),
    "lengths of two": (lambda g, x: lengths(g, x, 2), 1),
    "pooled lengths": (
        lambda g, x: g.op("LpPool", g.relu(g.conv(x, 4, 3, (1, 1))), kernel_shape=[1, 2]),
        2,
    ),
    "tied": (tied, 1),
    "attention": (attention, 3),
    "recurrent": (recurrent, 1),
    "dequantized": (
        lambda g, x: g.op(
            "MatMul", x, g.op("DequantizeLinear", g.const(g.weights(6, 3) * 99, np.int8), 0.01)
        ),
        1,
    ),
}


def check(model, samples, labels, loss, expected):
    assert sqnr(expected, predicted(model, samples)) > 30
    assert integer_gradients(model, samples, labels)[1] == pytest.approx(
        loss(expected, labels), rel=0.03
    )
    for name, (ours, true) in gradient_errors(model, samples, labels, loss).items():
        assert np.linalg.norm(ours - true) < 0.1 * np.linalg.norm(true) + 1e-4, name


@pytest.mark.parametrize("name", GRAPHS)
def test_each_kind_of_layer(name, tmp_path):
    g = Net(name)
    build, count = GRAPHS[name]
    path = g.save(build(g, g.input(4, 5, 6)), tmp_path)
    (stored := tmp_path / "model.hwx").write_bytes(hwx.dumps(trainable(path, g.draw(12))))
    model = hwx.load(stored)
    assert len(model.training.weights) == count
    samples = g.draw(3)
    (y,) = oracle(path, samples).values()
    check(model, samples, y + y.std() * g.rng.normal(0.5, 1, y.shape), squared_error, y)


def binary(p, labels):
    return -np.log(np.where(labels.reshape(p.shape), p, 1 - p)).mean()


HEADS = {  # what follows [1, 3, 3, 4], the labels' shape, the classes, and the loss of the output
    "logits": (lambda g, y: g.op("Flatten", y), (1,), 36, cross_entropy),
    "softmax": (
        lambda g, y: g.op("Softmax", g.op("Flatten", y)),
        (1,),
        36,
        lambda p, labels: cross_entropy(np.log(p), labels),
    ),
    "pixels": (lambda g, y: y, (1, 3, 4), 3, lambda y, labels: cross_entropy(y, labels, 2)),
    "log softmax of rows": (
        lambda g, y: g.op("LogSoftmax", y, axis=2),
        (1, 3, 4),
        3,
        lambda y, labels: cross_entropy(y, labels, 3),
    ),
    "sigmoid": (lambda g, y: g.op("Sigmoid", g.dense(g.op("Flatten", y), 36, 1)), (1,), 2, binary),
}


@pytest.mark.parametrize("name", HEADS)
def test_cross_entropy_finds_the_classes(name, tmp_path):
    g = Net(name)
    head, shape, classes, loss = HEADS[name]
    path = g.save(head(g, g.conv(g.input(4, 5, 6), 4, 3)), tmp_path)
    model = trainable(path, g.draw(12), loss="cross-entropy")
    assert (model.training.step.inputs[-1].shape, model.training.classes) == (shape, classes)
    samples = g.draw(3)
    (y,) = oracle(path, samples).values()
    check(model, samples, g.rng.randint(0, classes, (3, *shape)), loss, y)
    best = model.training.prediction.classes(y).reshape(3, *shape)
    assert loss(y, best) < min(loss(y, (best + n) % classes) for n in range(1, classes))


def test_small_errors_keep_their_gradients(tmp_path):
    """Without loss scaling, these would round to nothing on their way to the first layer."""
    g = Net()
    path = g.save(g.dense(g.dense(g.input(8), 8, 8), 8, 4), tmp_path)
    model = trainable(path, g.draw(16))
    samples = g.draw(4)
    y = predicted(model, samples)
    errors = g.rng.normal(size=y.shape)
    large, small = (integer_gradients(model, samples, y + errors / n)[0] for n in (1, 300))
    for name, gradient in large.items():
        assert sqnr(gradient, 300 * small[name]) > 30, name
