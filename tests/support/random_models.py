"""Seeded random ONNX models, which mix operators in ways that nobody wrote a case for."""

import random

import numpy as np

from tests.support.builder import Net


class _Generator:
    """Each method takes a tensor of shape [1, channels, height, width], and gives another."""

    def __init__(self, seed):
        self.r, self.g = random.Random(seed), Net(f"random{seed}", opset=18)
        shape = self.r.choice([1, 2, 3, 4]), self.r.choice([1, 4, 5]), self.r.choice([3, 4, 6])
        low, high = self.r.choice([(-1, 1), (0, 1), (-3, 0.5), (2, 3)])
        self.tensors = [(self.g.input(*shape, low=low, high=high), shape)]

    def constant(self, shape, low, high):
        return self.g.rng.uniform(low, high, [self.r.choice([1, 1, n]) for n in shape])

    def conv(self, x, shape):
        c, h, w = shape
        group, k, stride = self.r.choice([1, c]), self.r.choice([1, 3]), self.r.choice([1, 1, 2])
        out = self.r.choice([c, group * 2])
        y = self.g.conv(x, c, out, (k, k), group=group, pads=[k // 2] * 4, strides=[stride] * 2)
        return y, (out, -(-h // stride), -(-w // stride))

    def dense(self, x, shape):
        if self.r.random() < 0.5:
            return self.g.op("MatMul", x, self.g.weights(4, shape[2]).T), (*shape[:2], 4)
        y = self.g.dense(self.g.op("Flatten", x), int(np.prod(shape)), 6)
        return self.g.op("Reshape", y, self.g.ints(1, 2, 1, 3)), (2, 1, 3)

    def activation(self, x, shape):
        return self.g.op(
            self.r.choice(["Relu", "LeakyRelu", "Tanh", "Sigmoid", "Abs", "Neg", "HardSwish"]), x
        ), shape

    def with_constant(self, x, shape):
        operands = self.r.sample([x, self.constant(shape, -1, 1)], 2)
        return self.g.op(self.r.choice(["Add", "Sub", "Mul", "Max"]), *operands), shape

    def with_tensor(self, x, shape):
        fitting = [t for t, s in self.tensors if all(a in (1, b) for a, b in zip(s, shape))]
        operands = self.r.sample([x, self.r.choice(fitting)], 2)
        return self.g.op(self.r.choice(["Add", "Add", "Mul", "Min"]), *operands), shape

    def pool(self, x, shape):
        kind = self.r.choice(["MaxPool", "AveragePool"])
        return self.g.pool(kind, x, 2, 1, [1, 0, 0, 1]), shape

    def gate(self, x, shape):
        summary = self.g.op(
            self.r.choice(["ReduceMean", "ReduceMax"]), x, self.g.ints(*self.r.sample([1, 2, 3], 2))
        )
        return self.g.op(self.r.choice(["Add", "Mul"]), x, summary), shape

    def softmax(self, x, shape):
        return self.g.op(
            self.r.choice(["Softmax", "LogSoftmax"]), x, axis=self.r.randint(1, 3)
        ), shape

    def transpose(self, x, shape):
        axes = self.r.sample(range(3), 3)
        return self.g.op("Transpose", x, perm=[0, *(a + 1 for a in axes)]), tuple(
            shape[a] for a in axes
        )

    def reshape(self, x, shape):
        c, h, w = shape
        new = self.r.choice([(c * h, 1, w), (c, w, h), (1, c, h * w), (h, c, w)])
        return self.g.op("Reshape", x, self.g.ints(1, *new)), new

    def concat(self, x, shape):
        axis, other = self.r.randrange(3), self.r.choice([t for t, s in self.tensors if s == shape])
        return self.g.op("Concat", x, other, axis=axis + 1), tuple(
            n * (1 + (a == axis)) for a, n in enumerate(shape)
        )

    def pad(self, x, shape):
        mode, amounts = (
            self.r.choice(["constant", "edge"]),
            [self.r.randint(0, 1) for _ in range(3)],
        )
        y = self.g.op("Pad", x, self.g.ints(0, *amounts, 0, 0, 0, 0), mode=mode)
        return y, tuple(n + a for n, a in zip(shape, amounts))


_STEPS = (
    "conv activation with_tensor " * 3
    + "dense with_constant pool gate softmax transpose reshape concat pad"
)


def random_model(seed, steps=8):
    """A `Net` and its outputs."""
    made = _Generator(seed)
    for _ in range(steps):
        made.tensors.append(getattr(made, made.r.choice(_STEPS.split()))(*made.tensors[-1]))
    return made.g, list(dict.fromkeys([made.tensors[-1][0], made.r.choice(made.tensors[1:])[0]]))
