"""Seeded random integer graphs, with awkward shapes and every width."""

import math
import random

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, expand
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.window import WindowAxis

_LARGEST = 400


class _Generator:
    def __init__(self, seed):
        self.r = random.Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.b = Builder(integer=True)
        self.inputs = [self.source(self.shape())]
        self.values = list(self.inputs)

    def shape(self):
        rank = self.r.choice([0, 1, 2, 3, 3, 3, 4, 4])
        dims = [self.r.choice([1, 2, 3, 5]) for _ in range(rank - 1)]
        return (*dims, self.r.choice([1, 2, 3, 4, 6, 7, 8, 12])) if rank else ()

    def source(self, shape):
        bits = self.r.choice([1, 2, 5, 8, 8, 8, 9, 16, 23, 32])
        lo = self.r.choice([0, -(1 << bits - 1)])
        return Value(shape, Bounds.of(lo, lo + (1 << bits) - 1).per_channel(shape))

    def numbers(self, shape, bits):
        return self.arrays.integers(-(1 << bits) * self.r.randrange(2), (1 << bits) + 1, shape)

    def spread(self, x):
        """The shape of a constant for `x`."""
        return self.r.choice([(), x.shape[-1:], tuple(self.r.choice([1, n]) for n in x.shape)])

    def partner(self, x):
        """Another operand for `x`: an earlier value, a row's reduction, a constant or an input."""
        kind = self.r.randrange(6)
        if kind == 0 and x.shape:
            axis = self.r.randrange(len(x.shape))
            total = self.b.add(Reduce("max", axis), x)
            return total if axis == len(x.shape) - 1 else expand(self.b, total, x.shape)
        if kind == 1:
            return self.b.add(Constant(self.numbers(self.spread(x), 6), x.shape))
        if kind == 2 and len(self.inputs) < 3:
            self.inputs.append(self.source(x.shape))
            return self.inputs[-1]
        return self.r.choice([v for v in (*self.values, x) if v.shape == x.shape])

    def window(self, x):
        def axis():
            pads = self.r.choice([(0, 0), (1, 1), (0, 1), (2, 0), (3, 3)])
            return WindowAxis(
                self.r.randint(1, 4), self.r.randint(1, 3), self.r.choice([1, 1, 2]), *pads
            )

        return tuple(axis() for _ in range(self.r.randint(0, min(len(x.shape) - 1, 2))))

    def pad_value(self, x):
        return self.r.choice([0, x.bounds.min, self.r.randint(x.bounds.min, x.bounds.max), -3])

    def conv(self, x):
        window = self.window(x)
        groups = self.r.choice([1, *(g for g in range(1, x.channels + 1) if x.channels % g == 0)])
        outputs = groups * self.r.choice([1, 1, 2, 3, 4, 5, 8])
        shape = outputs, math.prod(s.kernel for s in window), x.channels // groups
        return self.b.add(
            Conv(
                self.numbers(shape, self.r.choice([0, 3, 7, 15])), window, groups, self.pad_value(x)
            ),
            x,
        )

    def pool(self, x):
        return self.b.add(Pool(self.r.choice(["sum", "max"]), self.window(x), self.pad_value(x)), x)

    def reduce(self, x):
        return self.b.add(Reduce(self.r.choice(["sum", "max"]), self.r.randrange(len(x.shape))), x)

    def rescale(self, x):
        operands = [x, *(self.partner(x) for _ in range(self.r.choice([0, 0, 1, 2])))]
        bits = self.r.choice([0, 3, 12, 24])
        out = self.r.choice([2, 7, 8, 15, 16, 31, 40])
        factors = [self.numbers(self.spread(x), bits) for _ in operands]
        if self.r.random() < 0.2:
            factors[0] = 1 << self.arrays.integers(0, bits + 1, self.spread(x))
        size = max(v.bounds.bits for v in operands) + bits
        shift = np.maximum(size - out + self.arrays.integers(-3, 3, self.spread(x)), 0)
        lo = -(1 << out - 1) * self.r.randrange(2) + np.abs(self.numbers(self.spread(x), 0))
        constants = self.numbers(self.spread(x), size - 1), shift, lo, lo.min() + (1 << out) - 1
        op = Rescale(
            tuple(map(np.asarray, factors)),
            *map(np.asarray, constants),
            self.r.choice(["floor", "even"]),
        )
        return self.b.add(op, *operands)

    def offset(self, x):
        """Channels with ranges far apart."""
        bias = self.numbers(x.shape[-1:], x.bounds.bits + 4)
        limit = np.array(1 << 62)
        return self.b.add(
            Rescale((np.array(1),), np.asarray(bias), np.array(0), np.array(-limit), limit), x
        )

    def binary(self, x):
        kind = self.r.choice(["multiply", "min", "max", "shift"])
        other = self.partner(x)
        return self.b.add(
            Binary(kind), x, self.b.add(BitLength(), other) if kind == "shift" else other
        )

    def select(self, x):
        return self.b.add(Select(), self.partner(x), x, self.partner(x))

    def table(self, x):
        entries = self.numbers(self.r.choice([1, 2, 16, 37]), self.r.choice([3, 8, 20, 33]))
        shift = self.r.choice([0, min(max(x.bounds.bits - 5, 1), 20)])
        return self.b.add(Table(entries, self.r.choice([x.bounds.min, -3, 0]), shift), x)

    def lookup(self, x):
        shape = self.r.choice([1, 2, 5, 37]), self.r.choice([1, 3, 4, 6, 8])
        index = self.b.add(Reduce("max", len(x.shape) - 1), x)
        index = self.b.add(BitLength(), index) if self.r.random() < 0.7 else index
        return self.b.add(Lookup(self.numbers(shape, self.r.choice([3, 7, 15, 33]))), index)

    def matmul(self, x):
        """The second factor has the first one's shape, or is a slice or a transpose of such."""
        last = len(x.shape) - 1
        other = self.partner(x)
        transposed = self.r.random() < 0.5
        if self.r.random() < 0.5:
            other = self.b.add(Take(last - 1, self.picks(x.shape[last - 1])), other)
        if not transposed:
            other = self.b.add(Transpose((*range(last - 1), last, last - 1)), other)
        return self.b.add(MatMul(transposed), x, other)

    def reshape(self, x):
        dims = []
        rest = x.size
        for _ in range(self.r.randint(0, 3)):
            dims.append(self.r.choice([d for d in range(1, rest + 1) if rest % d == 0]))
            rest //= dims[-1]
        return self.b.add(Reshape((*dims, rest)), x)

    def transpose(self, x):
        return self.b.add(Transpose(tuple(self.r.sample(range(len(x.shape)), len(x.shape)))), x)

    def picks(self, length):
        each = np.arange(length)
        picks = each[::-1], each[::2], each[1:], np.repeat(each, 2), self.arrays.choice(each, 4)
        return self.r.choice(picks)

    def take(self, x):
        axis = self.r.randrange(len(x.shape))
        return self.b.add(Take(axis, self.picks(x.shape[axis])), x)

    def concat(self, x):
        axis = self.r.randrange(len(x.shape))
        parts = [x, self.b.add(Take(axis, np.array([0])), self.partner(x)), self.partner(x)]
        return self.b.add(Concat(axis), *self.r.sample(parts, self.r.randint(2, 3)))


_STEPS = (
    "conv rescale " * 3
    + "offset pool reduce binary select table lookup matmul matmul reshape transpose take concat"
)


def random_graph(seed, steps=8):
    g = _Generator(seed)
    while len(g.values) <= steps:
        x = g.values[-1] if g.r.random() < 0.85 else g.r.choice(g.values)
        try:
            y = getattr(g, g.r.choice(_STEPS.split()))(x)
        except (IRError, IndexError, ValueError):  # this draw does not suit the shape or the width
            continue
        if y.size <= _LARGEST and y.bounds.min < y.bounds.max:
            g.values.append(y)
    outputs = dict.fromkeys([g.values[-1], *g.r.sample(g.values, 2)])
    whole = g.b.finish(g.inputs, outputs)
    return g.b.finish([x for x in g.inputs if whole.uses(x)], outputs)
