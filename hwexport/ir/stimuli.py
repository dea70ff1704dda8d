"""Test inputs on which to compare a target with the interpreter."""

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.noise import drawn_codes


def stimuli(model: Model, count: int) -> list[Array]:
    """`count` samples of codes for each input port.

    Samples 2, 4 and 6 hold the ends of the range. The others are random, with amplitudes that vary
    because full-range noise would saturate most layers. A noise port gets its own distribution.
    """
    generator = np.random.default_rng(0)
    noise = drawn_codes(model.inputs, count)
    inputs = []
    for port, x in zip(model.inputs, model.graph.inputs):
        lo = x.bounds.min
        hi = x.bounds.max
        centre = min(max(round(port.zero_point), lo), hi)
        codes = np.empty((count, *x.shape), np.int64)
        for index in range(count):
            amplitude = hi - lo
            if index:
                shift = int(generator.integers(1, max(x.bounds.bits, 2)))
                amplitude = max(amplitude >> shift, 1)
            least = max(centre - amplitude, lo)
            greatest = min(centre + amplitude, hi)
            codes[index] = generator.integers(least, greatest + 1, x.shape)
        if port.noise:
            codes = np.clip(port.arrange(noise[port.name], x), lo, hi)
        extremes = generator.choice([lo, hi], x.shape), np.array(hi), np.array(lo)
        for index, extreme in zip(range(2, count, 2), extremes):
            codes[index] = extreme
        inputs.append(codes)
    return inputs
