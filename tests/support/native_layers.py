"""Layers and matrix products that are large enough to fill vectors, with awkward remainders."""

import math
import random

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, MatMul, Pool
from hwexport.ir.ops.window import WindowAxis

_RANGES = (0, 255), (0, 255), (-128, 127), (-128, 127), (-3, 200), (0, 65535), (-32768, 32767)
_CHANNELS = 1, 3, 8, 12, 16, 24, 33, 64, 70, 131
KINDS = "dense", "depthwise", "grouped", "pool", "matmul"


def _tensor(shape, limits):
    return Value(shape, Bounds.of(*limits).per_channel(shape))


def _axis(r):
    kernel = r.choice([1, 2, 3, 3, 3, 5])
    pads = r.choice([(0, 0), (kernel // 2, kernel // 2), (0, 1), (3, 2)])
    return WindowAxis(kernel, r.choice([1, 1, 2]), r.choice([1, 1, 1, 2]), *pads)


def _sums(b, r, generator, kind):
    """The inputs, and the result."""
    channels = r.choice(_CHANNELS)
    if kind == "matmul":
        batch, rows, terms = r.choice([1, 2]), r.choice([1, 2, 7, 20]), r.choice([1, 19, 64, 600])
        transposed = r.random() < 0.5
        shapes = (rows, terms), (channels, terms) if transposed else (terms, channels)
        inputs = [_tensor((batch, *shape), r.choice(_RANGES)) for shape in shapes]
        return inputs, b.add(MatMul(transposed), *inputs)
    window = tuple(_axis(r) for _ in range(r.choice([1, 2, 2, 2])))
    limits = r.choice(_RANGES)
    groups = {"dense": 1, "grouped": r.choice([2, 3, 8])}.get(kind, channels)
    each = {"dense": channels, "grouped": r.choice([1, 3, 16])}.get(kind, 1)
    x = _tensor(
        (r.choice([1, 1, 2]), r.choice([3, 8, 21]), r.choice([4, 7, 12, 30]), groups * each), limits
    )
    pad_value = r.choice([0, limits[0], 3])
    if kind == "pool":
        return [x], b.add(Pool(r.choice(["sum", "max"]), window, pad_value), x)
    outputs = groups * (1 if kind == "depthwise" else r.choice([2, 4, *_CHANNELS]))
    most = r.choice([128, 128, 128, 32768])
    weights = generator.integers(-most, most, (outputs, math.prod(a.kernel for a in window), each))
    weights[0] = -most  # with the extreme stimuli, the largest sum that can occur
    return [x], b.add(Conv(weights, window, groups, pad_value), x)


def random_layer(seed):
    """A few results saturate. Every third layer adds a second tensor."""
    r = random.Random(seed)
    generator = np.random.default_rng(seed)
    b = Builder(integer=True)
    try:
        inputs, y = _sums(b, r, generator, KINDS[seed % len(KINDS)])
    except IRError:  # the window is larger than the input
        return random_layer(seed + 1000 * len(KINDS) * 3)
    limits = r.choice([*_RANGES, (-(1 << 50), 1 << 50)])
    shift = max(y.bounds.bits - Bounds.of(*limits).bits - 3, 0)
    others = [_tensor(y.shape, (0, 255))] * (seed % 3 == 0)
    factors = np.array(1), *(generator.integers(1, 4, y.channels) << shift for _ in others)
    shifts = shift + generator.integers(0, 2, y.channels) * (shift > 0)
    op = Rescale(factors, generator.integers(-99, 99, y.channels), shifts, *map(np.array, limits))
    return b.finish([*inputs, *others], [b.add(op, y, *others)])
