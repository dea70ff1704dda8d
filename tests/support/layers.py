"""Integer layers with the widths and the weights that a test asks for."""

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis

VAST = {
    family: {"family": family, "lut": 10**7, "dsp": 10**4, "bram": 10**4}
    for family in ("xc7", "xcup", "ecp5", "ice40")
}
"""A part of each family in which anything fits."""


def layers(shape, *convolutions, codes=(0, 255), weights=(-128, 127), rescaled=True):
    """Each convolution is (outputs, kernel, stride), with 0 outputs for a depthwise one. They are
    named `layer0` and so on. Half of the weights are at an end of their range."""
    builder = Builder(integer=True)
    generator = np.random.default_rng(0)
    y = x = Value(shape, Bounds.of(*codes).per_channel(shape))
    for number, (outputs, kernel, stride) in enumerate(convolutions):
        builder.origin = (f"layer{number}",)
        groups = 1 if outputs else y.channels
        window = (WindowAxis(kernel, stride, 1, kernel // 2, kernel // 2),) * 2 * (len(shape) > 2)
        size = outputs or groups, kernel**2, y.channels // groups
        drawn = generator.integers(2 * weights[0], 2 * weights[1] + 1, size).clip(*weights)
        y = builder.add(Conv(drawn, window, groups), y)
        if rescaled:
            shift = max(y.bounds.bits - x.bounds.bits - 2, 0) + generator.integers(0, 2, y.channels)
            bias = generator.integers(0, 1 << y.bounds.bits - 3, y.channels)
            y = builder.add(Rescale((np.array(1),), bias, shift, *map(np.array, codes)), y)
    return builder.finish([x], [y])
