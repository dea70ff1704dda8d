"""Matrix products and convolutions on `Tensor`s, for the ONNX lowerings and for gradients."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.frontend.volumes import convolve_volume
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, broadcast
from hwexport.ir.ops.floating import ExactConv
from hwexport.ir.ops.reductions import Conv, MatMul
from hwexport.ir.ops.window import Window, WindowAxis


def weighted_sum(
    x: Tensor, source: Tensor, weights: Array, window: Window = (), groups: int = 1
) -> Tensor:
    """A convolution with `weights`, which are a rearrangement of the constant `source`.

    If the model has quantized `source`, the weights are kept exact.
    """
    if not np.all(np.isfinite(floats(weights))):
        raise Unsupported("its weights hold NaN or infinity")
    kind = ExactConv if source.quantized or source.is_integer else Conv
    op = kind(np.ascontiguousarray(floats(weights)), window, groups)
    return convolve_volume(x, op) if len(window) == 3 else x.apply(op)


def product(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `a @ b`."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise Unsupported(f"shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    if b.rank == 1:
        column = product(a, b.reshape((*b.shape, 1)))
        return column.reshape(column.shape[:-1])
    if a.rank == 1:
        row = product(a.ranked(2), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    if b.is_constant:
        return _by_constant(a, b)
    if a.is_constant:
        return product(b.move_axis(-1, -2), a.move_axis(-1, -2)).move_axis(-1, -2)
    if a.shape[-1] == 1:
        return a * b
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    a = a.expand((*batch, *a.shape[-2:]))
    if math.prod(b.shape[:-2]) == 1 < math.prod(batch):  # one matrix serves all rows
        y = a.merged(0, a.rank - 1).apply(MatMul(), b.reshape(b.shape[-2:]))
        return y.reshape((*a.shape[:-1], b.shape[-1]))
    return a.apply(MatMul(), b.expand((*batch, *b.shape[-2:])))


def _by_constant(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a constant `b`: a dense layer, with one group for each matrix of `b`."""
    rank = max(a.rank, b.rank)
    a = a.ranked(rank)
    b = b.ranked(rank)
    weights = b.array.swapaxes(-1, -2).reshape(-1, 1, a.shape[-1])
    batch_axes = [axis for axis in range(rank - 2) if b.shape[axis] > 1]
    if not batch_axes:
        return weighted_sum(a, b, weights)
    order = [*(axis for axis in range(rank - 1) if axis not in batch_axes), *batch_axes, rank - 1]
    moved = a.expand((*b.shape[:-2], 1, 1)).transpose(order)
    rows = moved.merged(rank - 1 - len(batch_axes), rank)
    y = weighted_sum(rows, b, weights, groups=math.prod(b.shape[:-2]))
    return y.reshape((*moved.shape[:-1], b.shape[-1])).transpose(np.argsort(order))


def transposed_convolution(
    x: Tensor,
    source: Tensor,
    w: Array,
    forward_window: Window,
    crops: Sequence[range],
    groups: int,
    bias: Tensor | None = None,
) -> Tensor:
    """A transposed convolution of `x`, which is [batch, ..., channel].

    `w` holds the weights of the constant `source` in ONNX's order. `crops` gives the range of the
    full result to keep on each axis. This is the polyphase form: each phase of the stride is an
    ordinary convolution, so no inserted zeros are multiplied.
    """
    rank = len(forward_window)
    strides = [window_axis.stride for window_axis in forward_window]
    taps = [ceil_div(window_axis.span, window_axis.stride) for window_axis in forward_window]
    dilated = np.zeros((*w.shape[:2], *(t * s for t, s in zip(taps, strides))))
    dilated[slice(None), slice(None), *(slice(0, s.span, s.dilation) for s in forward_window)] = w
    inputs = w.shape[0] // groups
    outputs = w.shape[1]
    split = dilated.reshape(groups, inputs, outputs, *itertools.chain(*zip(taps, strides)))
    tap_axes = range(3, 3 + 2 * rank, 2)
    phase_axes = range(4, 4 + 2 * rank, 2)
    weights = np.flip(split, tuple(tap_axes)).transpose(0, *phase_axes, 2, *tap_axes, 1)
    skips = [min(crop[0] // s, t - 1) for crop, s, t in zip(crops, strides, taps)]
    window = tuple(
        WindowAxis(t, before=t - 1 - skip, after=max(crop[-1] // s - n + 1, 0))
        for t, s, n, crop, skip in zip(taps, strides, x.shape[1:], crops, skips)
    )
    y = weighted_sum(x, source, weights.reshape(-1, math.prod(taps), inputs), window, groups)
    if bias is not None:
        channel = np.arange(groups * outputs).reshape(groups, 1, outputs)
        y = y + bias.take(0, np.repeat(channel, np.prod(strides), 1).ravel())
    if max(strides, default=1) > 1:
        batch, *lengths, _ = y.shape
        interleaved = [axis for i in range(rank) for axis in (1 + i, rank + 2 + i)]
        y = y.reshape((batch, *lengths, groups, *strides, outputs))
        y = y.transpose((0, *interleaved, rank + 1, 2 * rank + 2))
        y = y.reshape((batch, *(n * s for n, s in zip(lengths, strides)), groups * outputs))
    for axis, (crop, skip, stride) in enumerate(zip(crops, skips, strides), 1):
        y = y.take(axis, np.array(crop) - skip * stride)
    return y
