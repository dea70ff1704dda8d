"""A convolution whose weights are a run-time tensor, as trained ones are: im2col and a product."""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.frontend.tensor import Tensor, concat
from hwexport.ir.graph import Array
from hwexport.ir.ops.movement import resized
from hwexport.ir.ops.reductions import MatMul

TRAINED = "hwexport_trained"
"""The attribute with which `--train` marks a convolution whose weights it has made an input."""
_FEW_CHANNELS = 16


def _pixels(taps: Sequence[Array], lengths: Sequence[int]) -> Array:
    """The pixel under each [position, tap]. Padding reads the one after the last."""
    index = np.zeros((1, 1), np.int64)
    inside = np.ones((1, 1), bool)
    for table, length in zip(taps, lengths):
        shape = len(index) * len(table), -1
        own = table[None, :, None, :]
        index = (index[:, None, :, None] * length + own).reshape(shape)
        inside = (inside[:, None, :, None] & (own >= 0) & (own < length)).reshape(shape)
    return np.where(inside, index, math.prod(lengths))


def _padded(x: Tensor, taps: Sequence[Array]) -> tuple[Tensor, list[Array]]:
    """`x` with its padding around it, so that each row of a patch is one run of memory."""
    moved = []
    for axis, table in enumerate(taps, 1):
        lengths = max(-table.min(), 0), max(table.max() + 1 - x.shape[axis], 0)
        before, after = (x.like(np.zeros(resized(x.shape, axis, n))) for n in lengths)
        x = concat([before, x, after], axis)
        moved.append(table + lengths[0])
    return x, moved


def patch_product(x: Tensor, weights: Tensor, taps: Sequence[Array], groups: int) -> Tensor:
    """`x` is [batch, ..., channel], and `weights` is [output, tap, input of the group].

    For each spatial axis, `taps` has the index that each [position, tap] reads.
    """
    if groups == 1 and x.shape[-1] < _FEW_CHANNELS:
        x, taps = _padded(x, taps)
    batch, *lengths, channels = x.shape
    outputs, count, inputs = weights.shape
    pixels = _pixels(taps, lengths)
    flat = x.reshape((batch, math.prod(lengths), channels))
    if pixels.max() == flat.shape[1]:
        flat = concat([flat, x.like(np.zeros((batch, 1, channels)))], 1)
    rows = batch * len(pixels)
    patches = flat.take(1, pixels.ravel())
    if groups == 1:
        matrix = weights.reshape((outputs, count * inputs))
        y = patches.reshape((rows, count * inputs)).apply(MatMul(transposed=True), matrix)
    elif groups == channels == outputs:
        kernel = weights.reshape((outputs, count)).transpose((1, 0))
        y = (patches.reshape((rows, count, channels)) * kernel).reduce("sum", [1])
    else:
        grouped = patches.reshape((rows, count, groups, inputs)).move_axis(2, 0).merged(2, 4)
        matrices = weights.reshape((groups, outputs // groups, count * inputs))
        y = grouped.apply(MatMul(transposed=True), matrices).move_axis(0, 1)
    return y.reshape((batch, *map(len, taps), outputs))
