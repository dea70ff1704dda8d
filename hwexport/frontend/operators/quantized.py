"""Operators of models that are quantized already: QDQ and QOperator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers, numpy_type
from hwexport.frontend.operators.activations import apply_function
from hwexport.frontend.operators.arithmetic import integer_range
from hwexport.frontend.operators.matrices import general_product
from hwexport.frontend.operators.normalization import softmax_of
from hwexport.frontend.operators.windows import average, convolve
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, concat, floats
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import StraightThrough


def _broadcastable(parameter: Any, x: Tensor, axis: int, block: int = 0) -> Array:
    """A scale or zero point, shaped to broadcast against `x`."""
    array = floats(parameter)
    if array.size == 1:
        return array.reshape(())
    axis = x.axis(axis)
    if block:
        return np.take(array, np.arange(x.shape[axis]) // block, axis)
    return array.reshape(-1, *(1,) * (x.rank - axis - 1)) if array.ndim == 1 else array


def _scale_and_zero(call: Call, x: Tensor, at: int, axis: int, block: int) -> tuple[Array, Array]:
    scale = call.constant(at, "scale")
    zero = call.constant(at + 1, "zero_point", 0)
    return _broadcastable(scale, x, axis, block), _broadcastable(zero, x, axis, block)


def dequantize(x: Tensor, scale: Array, zero: Array) -> Tensor:
    return ((x - zero) * scale).as_quantized()


def _aligned(parameter: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """As `_broadcastable`, for a scale or zero point that may be computed at run time."""
    if parameter.is_constant:
        return parameter.like(_broadcastable(parameter.array, x, axis, block))
    size = math.prod(parameter.shape)
    if size == 1:
        return parameter.reshape(())
    axis = x.axis(axis)
    if block:
        return parameter.take(axis, np.arange(x.shape[axis]) // block)
    trailing = (1,) * (x.rank - axis - 1)
    return parameter.reshape((size, *trailing)) if parameter.rank == 1 else parameter


def centered(x: Tensor, zero: Tensor | None, axis: int, block: int = 0) -> Tensor:
    """Codes less their zero point."""
    return x - (_aligned(zero, x, axis, block) if zero else 0)


def dequantized_by(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int = 0
) -> Tensor:
    y = centered(x, zero, axis, block) * _aligned(scale, x, axis, block)
    return y.as_quantized().typed(scale.dtype)


def _dequantized(call: Call, at: int, axis: int = 1, block: int = 0) -> Tensor:
    """Dequantize input `at`. Its scale and zero point are the next two inputs."""
    x = call[at]
    if not x.is_integer and not x.is_constant:
        raise Unsupported(f"it reads {x.dtype.name} at run time, and only integers are supported")
    return dequantized_by(x, call[at + 1], call.optional(at + 2), axis, block)


def _quantized(
    call: Call, x: Tensor, at: int, dtype: np.dtype[Any], axis: int = 1, block: int = 0
) -> Tensor:
    """Quantize with the scale at input `at` and the zero point after it, if any."""
    zero_point = call.optional(at + 1)
    dtype = dtype if zero_point is None else zero_point.dtype
    if "float" in dtype.name:
        raise Unsupported(f"it quantizes to {dtype.name}, and only integers are supported")
    scale, zero = _scale_and_zero(call, x, at, axis, block)
    return rounded(x, "even", scale, zero, *integer_range(dtype)).typed(dtype)


def rounded(
    x: Tensor,
    mode: Any,
    scale: Array,
    zero: Any,
    lo: float,
    hi: float,
    through: StraightThrough | None = None,
) -> Tensor:
    """A quantizer. By default its gradient passes wherever it does not clamp."""
    if x.is_constant and np.all(scale) and x.dtype == np.float32:
        # Divide in float32, as runtimes do, so that near ties round the same way.
        x = x.like(x.array.astype(np.float32) / scale.astype(np.float32))
        scale = floats(1)
    return x.round(mode, scale, zero, lo, hi, through or StraightThrough(lo, hi))


@lowers("QuantizeLinear", domains=("", *MICROSOFT), folds=True)
def quantize_linear(call: Call) -> Tensor:
    """To integers, with a constant format."""
    call.ignore("saturate", "precision")  # for 8-bit floats, and for a float division
    dtype = numpy_type(call.attribute("output_dtype", 0) or 2)
    axis = call.attribute("axis", 1)
    block = call.attribute("block_size", 0)
    return _quantized(call, call[0], 1, dtype, axis, block)


@lowers("DequantizeLinear", domains=("", *MICROSOFT), folds=True)
def dequantize_linear(call: Call) -> Tensor:
    y = _dequantized(call, 0, call.attribute("axis", 1), call.attribute("block_size", 0))
    code = call.attribute("output_dtype", 0)
    return y.typed(numpy_type(code)) if code else y


def _centered(call: Call, at: int, zero_at: int, axis: int) -> Tensor:
    return centered(call[at], call.optional(zero_at), axis)


@lowers("ConvInteger")
def conv_integer(call: Call) -> Tensor:
    call.constant(3, "w_zero_point", 0)
    return convolve(call, _centered(call, 0, 2, 1), _centered(call, 1, 3, 0), None).typed(np.int32)


@lowers("MatMulInteger")
def matmul_integer(call: Call) -> Tensor:
    return product(_centered(call, 0, 2, -2), _centered(call, 1, 3, -1)).typed(np.int32)


def _bias(call: Call, at: int) -> Tensor | None:
    """An int32 bias, whose scale is the product of the scales of inputs 0 and 3."""
    bias = call.optional(at)
    scale = floats(call.constant(1, "scale")) * floats(call.constant(4, "scale")).ravel()
    return None if bias is None else bias * scale


@lowers("QLinearConv")
def qlinear_conv(call: Call) -> Tensor:
    y = convolve(call, _dequantized(call, 0), _dequantized(call, 3, 0), _bias(call, 8))
    return _quantized(call, y, 6, call[0].dtype)


@lowers("QLinearMatMul")
def qlinear_matmul(call: Call) -> Tensor:
    y = product(_dequantized(call, 0, -2), _dequantized(call, 3, -1))
    return _quantized(call, y, 6, call[0].dtype, -2)


@lowers("QGemm", domains=MICROSOFT)
def qgemm(call: Call) -> Tensor:
    weights = _dequantized(call, 3, 0 if call.attribute("transB", 0) else 1)
    y = general_product(call, _dequantized(call, 0), weights)
    if (bias := _bias(call, 6)) is not None:
        y = y + bias * call.attribute("alpha", 1.0)
    return y if call.optional(7) is None else _quantized(call, y, 7, call[0].dtype)


@lowers("QLinearAdd", "QLinearMul", domains=MICROSOFT)
def qlinear_binary(call: Call) -> Tensor:
    a = _dequantized(call, 0)
    b = _dequantized(call, 3)
    return _quantized(call, a + b if call.type == "QLinearAdd" else a * b, 6, call[0].dtype)


def _channels_first(call: Call, x: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    if call.attribute("channels_last", 0):
        return pool(x.move_axis(-1, 1)).move_axis(1, -1)
    return pool(x)


_QLINEAR_UNARY: dict[str, Callable[[Call, Tensor], Tensor]] = {
    "QLinearSigmoid": lambda call, x: apply_function(call, "Sigmoid", x),
    "QLinearLeakyRelu": lambda call, x: apply_function(call, "LeakyRelu", x),
    "QLinearSoftmax": lambda call, x: softmax_of(
        x, call.attribute("axis", -1), call.attribute("opset")
    ),
    "QLinearAveragePool": lambda call, x: _channels_first(call, x, lambda v: average(call, v)),
    "QLinearGlobalAveragePool": lambda call, x: _channels_first(
        call, x, lambda v: v.mean(range(2, v.rank))
    ),
}


@lowers(*_QLINEAR_UNARY, domains=MICROSOFT)
def qlinear_unary(call: Call) -> Tensor:
    y = _QLINEAR_UNARY[call.type](call, _dequantized(call, 0))
    return _quantized(call, y, 3, call[0].dtype)


@lowers("QLinearConcat", domains=MICROSOFT)
def qlinear_concat(call: Call) -> Tensor:
    parts = (_dequantized(call, at) for at in range(2, len(call.operands), 3))
    return concat([_quantized(call, x, 0, call[2].dtype) for x in parts], call.attribute("axis"))


@lowers("QLinearWhere", domains=MICROSOFT)
def qlinear_where(call: Call) -> Tensor:
    a, b = (_quantized(call, _dequantized(call, at), 7, call[1].dtype) for at in (1, 4))
    return call[0].select(a, b)
