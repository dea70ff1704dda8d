"""Inputs on which to compare a target with the reference."""

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.model import Model


def stimuli(model: Model, count: int) -> list[Array]:
    """Extremes, and random codes of several amplitudes: full-range noise saturates most layers."""
    generator = np.random.default_rng(0)
    inputs = []
    for port, x in zip(model.inputs, model.graph.inputs):
        lo = x.bounds.min
        hi = x.bounds.max
        centre = min(max(round(port.zero_point), lo), hi)
        codes = np.empty((count, *x.shape), np.int64)
        for index in range(count):
            reach = (
                max((hi - lo) >> int(generator.integers(1, max(x.bounds.bits, 2))), 1)
                if index
                else hi - lo
            )
            codes[index] = generator.integers(
                max(centre - reach, lo), min(centre + reach, hi) + 1, x.shape
            )
        extremes = generator.choice([lo, hi], x.shape), np.array(hi), np.array(lo)
        for index, extreme in zip(range(2, count, 2), extremes):
            codes[index] = extreme
        inputs.append(codes)
    return inputs
