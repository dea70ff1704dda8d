"""Reductions."""

from collections.abc import Callable, Sequence

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.activations import named_function
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import checked_shape
from hwexport.ir.ops.floating import ArgMax


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = x.reduce("max", axes)
    return named_function(named_function(x - peak, "Exp").reduce("sum", axes), "Log") + peak


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        while (length := x.shape[axis]) > 1:
            half = np.arange(length // 2)
            pairs = x.take(axis, half) * x.take(axis, half + len(half))
            x = concat([pairs, x.take(axis, [length - 1])], axis) if length % 2 else pairs
    return x


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.reduce("sum", axes),
    "ReduceMean": lambda x, axes: x.mean(axes).truncate() if x.is_integer else x.mean(axes),
    "ReduceMax": lambda x, axes: x.reduce("max", axes),
    "ReduceMin": lambda x, axes: -(-x).reduce("max", axes),
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes: abs(x).reduce("sum", axes),
    "ReduceSumSquare": lambda x, axes: (x * x).reduce("sum", axes),
    "ReduceL2": lambda x, axes: named_function((x * x).reduce("sum", axes), "Sqrt"),
    "ReduceLogSum": lambda x, axes: named_function(x.reduce("sum", axes), "Log"),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduced(operator: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The result of an ONNX reduction, with its axes kept."""
    return _REDUCTIONS[operator](x, axes)


def reduced_axes(call: Call) -> list[int]:
    x = call[0]
    named = call.setting("axes", 1, 13 if call.type == "ReduceSum" else 18, [])
    otherwise = [] if call.attribute("noop_with_empty_axes", 0) else list(range(x.rank))
    return [x.axis(axis) for axis in np.ravel(named)] or otherwise


def _kept(call: Call, y: Tensor, axes: Sequence[int]) -> Tensor:
    if call.attribute("keepdims", 1):
        return y
    return y.reshape(n for axis, n in enumerate(y.shape) if axis not in axes)


@lowers(*_REDUCTIONS)
def reduction(call: Call) -> Tensor:
    x = call[0]
    if x.is_integer and call.type in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        raise Unsupported("its input is an integer; cast that to float first")
    axes = reduced_axes(call)
    return _kept(call, reduced(call.type, x, axes), axes)


@lowers("CumSum")
def cumulative_sum(call: Call) -> Tensor:
    """A product with a triangle of ones, so its cost grows with the square of the length."""
    x = call[0]
    axis = call.constant(1, "axis").item()
    length, _ = checked_shape([x.shape[x.axis(axis)]] * 2)
    ones = np.tri(length, length, -call.attribute("exclusive", 0), np.int8)
    triangle = call.tensor(ones if call.attribute("reverse", 0) else ones.T)
    return product(x.move_axis(axis, -1), triangle).move_axis(-1, axis)


@lowers("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Tensor:
    x = call[0] if call.type == "ArgMax" else -call[0]
    axis = x.axis(call.attribute("axis", 0))
    if call.attribute("select_last_index", 0):
        last = x.shape[axis] - 1
        index = last - x.take(axis, range(last, -1, -1)).apply(ArgMax(axis))
    else:
        index = x.apply(ArgMax(axis))
    return _kept(call, index, [axis]).typed(np.int64)
