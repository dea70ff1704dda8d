"""Seeded random integer graphs around a scan, whose body is a random graph too."""

import itertools

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Take, reshape
from hwexport.ir.ops.pointwise import Constant, Rescale
from hwexport.ir.ops.scan import Scan
from tests.support.random_graphs import random_graph


def _fitted(b, y, like):
    """`y`, moved and scaled so that it can take the place of `like`."""
    if y.shape != like.shape:
        flat = b.add(Take(0, np.arange(like.size) % y.size), reshape(b, y, (y.size,)))
        y = reshape(b, flat, like.shape)
    to = like.bounds
    shift = max(y.bounds.bits - to.bits - 1, 0)
    bias = (to.min + to.max << shift) // 2 - (y.bounds.min + y.bounds.max) // 2
    return b.add(Rescale((np.array(1),), *map(np.array, (bias, shift, to.min, to.max))), y)


def _body(seed, r, nodes):
    """The first inputs of a random graph become states. One more may just take another's value."""
    graphs = (random_graph(n, nodes) for n in itertools.count(seed, 1000))
    g = next(g for g in graphs if all(x.shape for x in (*g.inputs, *g.outputs)))
    b = Builder(integer=True)
    b.producers |= g.producers
    states, sequences = np.split(np.array(g.inputs), [r.integers(len(g.inputs)) + 1])
    following = [_fitted(b, g.outputs[n % len(g.outputs)], x) for n, x in enumerate(states)]
    states = list(states)
    emitted = [g.outputs[-1], following[0]]
    if r.random() < 0.3:
        states.append(Value(states[0].shape, states[0].bounds))
        following.append(states[0])
        emitted.append(states[-1])
    return b.finish([*states, *sequences], following + emitted), len(states)


def random_scan(seed, nodes=5):
    r = np.random.default_rng(seed)
    b = Builder(integer=True)
    (body, count) = _body(seed, r, nodes)
    steps = int(r.choice([1, 2, 3, 4, 7]))
    operands = []
    inputs = []
    for index, x in enumerate(body.inputs):
        shape = (steps,) * (index >= count) + x.shape
        lo = x.bounds.min
        hi = x.bounds.max
        if (inputs or index < len(body.inputs) - 1) and r.random() < 0.4:
            operands.append(b.add(Constant(r.integers(lo, hi + 1, shape), shape)))
        else:
            inputs.append(Value(shape, Bounds.of(lo, hi).per_channel(shape)))
            backwards = Take(0, np.arange(shape[0])[::-1])
            operands.append(b.add(backwards, inputs[-1]) if r.random() < 0.2 else inputs[-1])
    results = b.add_all(Scan(body, steps, count), *operands)
    return b.finish(inputs, [y for y in results if y is results[0] or r.random() < 0.7])
