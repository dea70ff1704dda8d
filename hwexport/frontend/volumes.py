"""Rewrites a 3-D convolution as one 2-D convolution, since the IR's windows have two axes at most.

The depth slices that one result needs are interleaved row by row, so a kernel of d x h x w becomes
one of (h * d) x w. The MACs, the channels and the single rounding of the sums all stay as they are.
"""

from dataclasses import replace

import numpy as np

from hwexport.frontend.tensor import Tensor, concat
from hwexport.ir.graph import Array, checked_shape
from hwexport.ir.ops.movement import resized
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis, is_padded, windowed_shape


def zero_padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    checked_shape(resized(x.shape, axis, before + x.shape[axis] + after))
    first, last = (np.broadcast_to(0.0, resized(x.shape, axis, n)) for n in (before, after))
    return concat([x.like(first), x, x.like(last)], axis)


def _padded_taps(window_axis: WindowAxis, length: int) -> Array:
    """The index of each tap, as [position, tap], once the padding is part of the tensor."""
    return window_axis.taps(length) + window_axis.before


def _along_depth(x: Tensor, op: Conv) -> Tensor:
    """A kernel of d x 1 x 1 needs no copy: it slides over the slices, with each slice as a row."""
    for axis, window_axis in enumerate(op.window[1:], 2):
        x = x.take(axis, range(0, x.shape[axis], window_axis.stride))
    y = x.merged(2, 4).apply(replace(op, window=(op.window[0], WindowAxis())))
    return y.reshape((*y.shape[:2], *x.shape[2:4], y.shape[-1]))


def convolve_volume(x: Tensor, op: Conv) -> Tensor:
    """Apply `op`, which has a window of three axes, to [batch, depth, height, width, channel]."""
    deep, down, across = op.window
    batch, depth, height, width, channels = x.shape
    windowed_shape((deep, down), (depth, height, channels))  # it refuses a window that is wrong
    if down.kernel == across.kernel == 1 < deep.kernel and not is_padded((down, across)):
        return _along_depth(x, op)
    count = deep.kernel
    is_unfolded = count > 1 and down.kernel > 1 and down.dilation > 1
    row_count = down.positions(height) * down.kernel if is_unfolded else height
    shape = checked_shape((batch, deep.positions(depth), row_count * count, width, channels))
    x = zero_padded(x, 1, deep.before, deep.after)
    if is_unfolded:  # no dilation skips whole runs of rows, so each result gets rows of its own
        x = zero_padded(x, 2, down.before, down.after)
        rows = _padded_taps(down, height).ravel()
        down = WindowAxis(down.kernel, down.kernel)
    else:
        rows = np.arange(height)
    sources = _padded_taps(deep, depth)[:, None] * x.shape[2] + rows[:, None]
    interleaved = x.merged(1, 3).take(1, sources.ravel()).reshape(shape)
    dilation = down.dilation if count == 1 else 1
    down = WindowAxis(
        down.kernel * count, down.stride * count, dilation, down.before * count, down.after * count
    )
    outputs, _, inputs = op.weights.shape
    weights = op.weights.reshape(outputs, count, -1, across.kernel, inputs).swapaxes(1, 2)
    flat = replace(op, weights=weights.reshape(outputs, -1, inputs), window=(down, across))
    return interleaved.apply(flat)
