"""Convolutions and pools. ONNX has the channels first, and the IR has them last."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.patches import TRAINED, patch_product
from hwexport.frontend.products import transposed_convolution, weighted_sum
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Shape
from hwexport.ir.ops.reductions import Pool
from hwexport.ir.ops.window import Window, WindowAxis

_AUTO_PADS = "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"


def _declared_window(call: Call, x: Tensor, kernel: Sequence[int]) -> Window:
    """The window as the attributes give it, before `auto_pad` and `ceil_mode` apply."""
    rank = x.rank - 2
    if not 1 <= rank <= 3:
        raise Unsupported(f"its window has {rank} axes, and 1 to 3 are supported")
    if list(call.attribute("kernel_shape", kernel)) != list(kernel):
        raise Unsupported("its kernel_shape is not that of its weights")
    strides, dilations = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    columns = kernel, strides, dilations, pads[:rank], pads[rank:]
    if any(len(column) != rank for column in columns):
        raise Unsupported(f"its attributes do not describe a window of {rank} axes")
    return tuple(WindowAxis(*row) for row in zip(*columns))


def _split_padding(window_axis: WindowAxis, total: int, extra_after: bool) -> WindowAxis:
    before = total // 2 if extra_after else total - total // 2
    return replace(window_axis, before=before, after=total - before)


def _window(call: Call, x: Tensor, kernel: Sequence[int]) -> Window:
    window = _declared_window(call, x, kernel)
    mode = call.choice("auto_pad", "NOTSET", _AUTO_PADS)
    if mode == "VALID":
        return tuple(replace(window_axis, before=0, after=0) for window_axis in window)
    if not mode.startswith("SAME"):
        return window
    totals = ((n - 1) // s.stride * s.stride + s.span - n for s, n in zip(window, x.shape[2:]))
    return tuple(_split_padding(s, max(t, 0), mode == "SAME_UPPER") for s, t in zip(window, totals))


def _constant_weights(w: Tensor) -> Array:
    if not w.is_constant:
        raise Unsupported("its weights are computed at run time, and must be constant", [w])
    return w.array


def convolve(call: Call, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    groups = call.attribute("group", 1)
    if call.attribute(TRAINED, 0):
        taps = [axis.taps(n) for axis, n in zip(_window(call, x, w.shape[2:]), x.shape[2:])]
        kernels = w.move_axis(1, -1).merged(1, w.rank - 1)
        y = patch_product(x.move_axis(1, -1), kernels, taps, groups)
    else:
        weights = np.moveaxis(_constant_weights(w), 1, -1).reshape(w.shape[0], -1, w.shape[1])
        y = weighted_sum(x.move_axis(1, -1), w, weights, _window(call, x, w.shape[2:]), groups)
    return (y if bias is None else y + bias).move_axis(-1, 1)


@lowers("Conv")
def conv(call: Call) -> Tensor:
    """Up to 3-D, with constant weights."""
    return convolve(call, call[0], call[1], call.optional(2))


def _cropping(call: Call, x: Tensor, window: Window) -> list[range]:
    """The part of a transposed convolution's full result that is its output, on each axis."""
    mode = call.choice("auto_pad", "NOTSET", _AUTO_PADS)
    extras = call.attribute("output_padding", [0] * len(window))
    wanted = call.attribute("output_shape", [])[-len(window) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [n * window_axis.stride for n, window_axis in zip(x.shape[2:], window)]
    ranges = []
    for axis, (window_axis, length) in enumerate(zip(window, x.shape[2:])):
        full = (length - 1) * window_axis.stride + window_axis.span + extras[axis]
        if wanted:
            cut = _split_padding(window_axis, max(full - wanted[axis], 0), mode == "SAME_UPPER")
            ranges.append(range(cut.before, cut.before + wanted[axis]))
        else:
            ranges.append(
                range(full)
                if mode == "VALID"
                else range(window_axis.before, full - window_axis.after)
            )
    return ranges


def _transposed_taps(axis: WindowAxis, crop: range) -> Array:
    """The input index of each [position, tap], or -1 where a tap falls between two inputs."""
    offsets = np.array(crop)[:, None] - np.arange(axis.kernel) * axis.dilation
    return np.where(offsets % axis.stride, -1, offsets // axis.stride)


@lowers("ConvTranspose")
def conv_transpose(call: Call) -> Tensor:
    """Up to 3-D, with constant weights."""
    x = call[0]
    w = call[1]
    groups = call.attribute("group", 1)
    declared = _declared_window(call, x, w.shape[2:])
    crops = _cropping(call, x, declared)
    if call.attribute(TRAINED, 0):
        taps = list(map(_transposed_taps, declared, crops))
        grouped = w.reshape((groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:])))
        y = patch_product(x.move_axis(1, -1), grouped.move_axis(1, 3).merged(0, 2), taps, groups)
        bias = call.optional(2)
        return (y if bias is None else y + bias).move_axis(-1, 1)
    weights = _constant_weights(w)
    y = transposed_convolution(
        x.move_axis(1, -1), w, weights, declared, crops, groups, call.optional(2)
    )
    return y.move_axis(-1, 1)


def _pool_windows(call: Call, x: Tensor) -> tuple[Window, Window]:
    """The window with the model's padding, and with what `ceil_mode` adds to that."""
    window = _window(call, x, call.attribute("kernel_shape"))
    if not call.attribute("ceil_mode", 0):
        return window, window
    extended = []
    for window_axis, length in zip(window, x.shape[2:]):
        slack = length + window_axis.before + window_axis.after - window_axis.span
        last = ceil_div(slack, window_axis.stride) * window_axis.stride
        if last >= length + window_axis.before:  # a window may not start in the padding
            last -= window_axis.stride
        extended.append(
            replace(
                window_axis, after=max(last + window_axis.span - window_axis.before - length, 0)
            )
        )
    return window, tuple(extended)


def _pooled(x: Tensor, op: Pool) -> Tensor:
    """The result has its channels last. A third axis is pooled after the other two."""
    y = x.move_axis(1, -1).apply(replace(op, window=op.window[-2:]))
    if len(op.window) == 3:
        pooled = y.merged(2, 4).apply(replace(op, window=(op.window[0], WindowAxis())))
        return pooled.reshape((*pooled.shape[:2], *y.shape[2:]))
    return y


@lowers("MaxPool")
def max_pool(call: Call) -> Tensor:
    """Up to 3-D, without the output `Indices`."""
    call.ignore("storage_order")  # it orders the indices
    _, window = _pool_windows(call, call[0])
    return _pooled(call[0], Pool("max", window, -np.inf)).move_axis(-1, 1)


def _divisors(padded: Window, window: Window, lengths: Shape, count_padding: bool) -> Array:
    counts = []
    for declared, window_axis, length in zip(padded, window, lengths):
        lo, hi = (-declared.before, length + declared.after) if count_padding else (0, length)
        counts.append(((window_axis.taps(length) >= lo) & (window_axis.taps(length) < hi)).sum(1))
    return np.asarray(np.maximum(functools.reduce(np.multiply.outer, counts), 1)[..., None])


def average(call: Call, x: Tensor) -> Tensor:
    padded, window = _pool_windows(call, x)
    total = _pooled(x, Pool("sum", window))
    count_padding = call.attribute("count_include_pad", 0)
    if count_padding and any(b.dilation > 1 and b.after > a.after for a, b in zip(padded, window)):
        raise Unsupported("runtimes disagree on its divisor where a dilated window overhangs")
    return (total / _divisors(padded, window, x.shape[2:], count_padding)).move_axis(-1, 1)


@lowers("AveragePool")
def average_pool(call: Call) -> Tensor:
    """Up to 3-D."""
    return average(call, call[0])


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Tensor:
    axes = range(2, call[0].rank)
    return call[0].reduce("max", axes) if "Max" in call.type else call[0].mean(axes)


def _norm(call: Call, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm of the node's input, over the elements that `total` adds up."""
    x = call[0]
    p = call.attribute("p", 2)
    if p < 1:
        raise Unsupported(f"its p is {p}, and must be 1 or more")
    if p == 1:
        return total(abs(x))

    def power_slope(v: Array) -> Array:
        return np.asarray(p * np.abs(v) ** (p - 1) * np.sign(v))

    def root_slope(v: Array) -> Array:
        """Zero for a window of zeros, where a norm has no gradient."""
        return np.asarray(np.where(v > 0, v, np.inf) ** (1 / p - 1) / p)

    powers = x * x if p == 2 else x.map("Pow", lambda v: np.abs(v) ** p, power_slope)
    return total(powers).map("Pow", lambda v: np.maximum(v, 0) ** (1 / p), root_slope)


@lowers("LpPool")
def lp_pool(call: Call) -> Tensor:
    """Up to 3-D."""
    _, window = _pool_windows(call, call[0])
    return _norm(call, lambda x: _pooled(x, Pool("sum", window))).move_axis(-1, 1)


@lowers("GlobalLpPool")
def global_lp_pool(call: Call) -> Tensor:
    return _norm(call, lambda x: x.reduce("sum", range(2, x.rank)))
