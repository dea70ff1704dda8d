"""Small integer graphs with many rows or a long axis, and intervals that need wide beats."""

import random

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, Constant, Lookup, Rescale
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.window import WindowAxis

FOLDED = {"*": {"buffer_memory": "lut"}}
"""A `layers` table that rules out a design that is unrolled as a whole."""


def source(*shape, lo=-8, hi=7):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


class Chain:
    """Adds random nodes to one tensor, and keeps it narrow."""

    def __init__(self, seed):
        self.r = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.builder = Builder(integer=True)

    def add(self, op, *inputs):
        return self.builder.add(op, *inputs, origin=(f"{op.name}{len(self.builder.producers)}",))

    def narrowed(self, x):
        r = self.r
        shape = r.choice([(), x.shape[-1:], x.shape[-1:], x.shape])
        factors = self.numbers.integers(-3, 12, shape)
        shifts = self.numbers.integers(0, 2, shape)
        shifts += max(x.bounds.bits - 2, 0)
        limits = map(np.array, r.choice([(0, 31), (-16, 15), (-999, 999)]))
        bias = self.numbers.integers(-99, 99, shape)
        return self.add(Rescale((factors,), bias, shifts, *limits, r.choice(["floor", "even"])), x)

    def window(self, x):
        def axis(length):
            own = WindowAxis(*(self.r.choice(x) for x in ([1, 2, 3], [1, 1, 2], [1, 1, 3])))
            pads = (self.r.randrange(own.span) for _ in range(2))
            own = WindowAxis(own.kernel, own.stride, own.dilation, *pads)
            return own if own.positions(length) > 0 else WindowAxis()

        return tuple(map(axis, x.shape[-3:-1][self.r.random() < 0.2 :]))

    def conv(self, x):
        if x.channels > 6:
            return self.gather(x)
        window = self.window(x)
        groups = self.r.choice([1, 1, x.channels])
        outputs = groups if groups > 1 else self.r.randint(1, 3)
        shape = outputs, int(np.prod([axis.kernel for axis in window])), x.channels // groups
        op = Conv(self.numbers.integers(-9, 10, shape), window, groups, self.r.randint(-9, 9))
        return self.narrowed(self.add(op, x))

    def pool(self, x):
        op = Pool(self.r.choice(["sum", "max"]), self.window(x), self.r.randint(-20, 3))
        return self.add(op, x) if op.window else x

    def long_axis(self, x):
        return int(np.argmax(x.shape)) if self.r.random() < 0.8 else self.r.randrange(len(x.shape))

    def reduce(self, x):
        op = Reduce(self.r.choice(["sum", "max"]), self.r.randrange(len(x.shape)))
        y = self.add(op, x)
        is_per_row = op.axis == len(x.shape) - 1 and self.r.random() < 0.7
        return self.add(Binary("min"), x, y) if is_per_row else y

    def gather(self, x):
        axis = self.long_axis(x)
        each = np.arange(x.shape[axis])
        start = self.r.randrange(len(each) // 3 + 1)
        picks = each[start:], each[start::2], each[::-1], np.roll(each, 3), each[start:][:3]
        picks += np.pad(each, 2, "reflect"), each[: len(each) // 2 + 1].repeat(2), each[::11]
        return self.add(Take(axis, self.r.choice(picks)), x)

    def concat(self, x):
        axis = self.long_axis(x)
        shape = (*x.shape[:axis], self.r.randint(1, 5), *x.shape[axis + 1 :])
        parts = [x, self.add(Constant(self.numbers.integers(-5, 5, shape), shape))]
        parts += [self.add(Take(axis, np.arange(x.shape[axis] // 2 + 1)), x)] * self.r.randrange(2)
        return self.add(Concat(axis), *self.r.sample(parts, len(parts)))

    def transpose(self, x):
        return self.add(Transpose(tuple(self.numbers.permutation(len(x.shape)).tolist())), x)

    def reshape(self, x):
        return self.add(Reshape(self.r.choice([(x.size, 1), (1, x.size), x.shape[::-1]])), x)

    def look_up(self, x):
        rows = self.numbers.integers(-9, 9, (5, 2))
        return self.add(Lookup(rows), x) if x.channels == 1 else self.narrowed(x)

    def multiply(self, x):
        if x.channels > 3 or x.size * x.shape[-2] > 300:
            return self.narrowed(x)
        return self.narrowed(self.add(MatMul(transposed=True), x, x))


def long_graph(seed):
    """A graph, and an interval for it."""
    chain = Chain(seed)
    r = chain.r
    shapes = (r.choice([37, 48, 53]), r.randint(1, 2)), (1, r.choice([67, 96, 151]))
    shapes += (r.randint(4, 7), r.randint(5, 9), r.randint(1, 2)), (2, 3, r.randint(3, 7), 2)
    lo, hi = r.choice([(-8, 7), (0, 21)])
    y = x = source(*r.choice(shapes), lo=lo, hi=hi)
    steps = [chain.conv] * 4 + [chain.gather, chain.concat, chain.pool, chain.reduce] * 2
    steps += [chain.transpose, chain.reshape, chain.look_up, chain.multiply]
    for step in r.sample(steps, 3):
        y = step(y)
    return chain.builder.finish([x], [y]), max(x.size // r.choice([1, 3, 4, 6, 9, 14, 30]), 2)
