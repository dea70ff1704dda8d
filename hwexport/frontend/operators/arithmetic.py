"""Arithmetic, comparisons, logic and casts, with broadcasting."""

import functools
import operator
from typing import Any

import ml_dtypes
import numpy as np

from hwexport.frontend.call import Call, lowers, numpy_type
from hwexport.frontend.operators.activations import sign_of
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.ops.floating import POLE_TEST

_MAX_INTEGER_POWER = 8
_MAX_POWERS = 16


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def wrapped(x: Tensor) -> Tensor:
    """ONNX's narrow integers wrap around, and a model may count on it."""
    if not x.is_integer or x.dtype.itemsize >= 4:
        return x
    lo, hi = integer_range(x.dtype)
    period = hi - lo + 1
    return (x - (x - lo).round("floor", period) * period).clip(lo, hi)


def floor_divide(x: Tensor, divisor: Any) -> Tensor:
    """Exact for 32-bit integers: the second step corrects the error of a finite multiplier."""
    size = np.abs(floats(divisor))
    x = x * np.sign(floats(divisor))
    guess = x.round("floor", size)
    return guess + (x - guess * size).clip(-size, 2 * size).round("floor", size)


@lowers("Add", "Sub", "Mul")
def binary(call: Call) -> Tensor:
    """Integers of 32 and 64 bits do not wrap: they saturate at an output."""
    combine = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}[call.type]
    return wrapped(combine(call[0], call[1]))


@lowers("Div")
def divide(call: Call) -> Tensor:
    """An integer divisor must be constant."""
    x = call[0]
    if call[1].is_constant and not np.all(call[1].array):
        raise Unsupported("it divides by a constant zero")
    if not x.is_integer:
        return x / call[1]
    divisor = floats(call.constant(1, "B"))
    size = np.abs(divisor)
    quotient = floor_divide(x.clip(lo=0), size) - floor_divide((-x).clip(lo=0), size)
    return wrapped(quotient * np.sign(divisor))


@lowers("Neg", "Abs")
def unary(call: Call) -> Tensor:
    return wrapped(-call[0] if call.type == "Neg" else abs(call[0]))


def _raised(x: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return x.affine(0, 1)
    if exponent.is_integer() and 1 <= exponent <= (_MAX_INTEGER_POWER if x.is_integer else 2):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if x.is_integer:
        raise Unsupported(f"an integer takes whole powers from 0 to {_MAX_INTEGER_POWER} only")
    return x.map("Pow", lambda v: v**exponent, lambda v: exponent * v ** (exponent - 1))


def _exponential(x: Tensor, base: float) -> Tensor:
    return x.map("Pow", lambda v: np.power(base, v), lambda v: np.log(base) * np.power(base, v))


@lowers("Pow")
def power(call: Call) -> Tensor:
    """The exponent, or else a float base, must be constant."""
    x = call[0]
    y = call[1]
    if not (y.is_constant or (x.is_constant and not x.is_integer)):
        raise Unsupported("its exponent is computed at run time, and must be constant", [y])
    fixed, free = (y, x) if y.is_constant else (x, y.typed(x.dtype))
    numbers = np.unique(floats(fixed.array)).tolist()
    results = []
    if len(numbers) > _MAX_POWERS:
        raise Unsupported(f"it would need a table for each of more than {_MAX_POWERS} constants")
    for number in numbers:
        results.append(_raised(free, number) if y.is_constant else _exponential(free, number))
    result = results[0].expand(fixed.shape)
    for number, other in zip(numbers[1:], results[1:]):
        result = x.like(fixed.array == number).select(other, result)
    return result


@lowers("Sum", "Mean", "Min", "Max")
def variadic(call: Call) -> Tensor:
    combine = {"Min": Tensor.minimum, "Max": Tensor.maximum}.get(call.type, Tensor.__add__)
    result = functools.reduce(combine, call.inputs)
    return result / len(call.inputs) if call.type == "Mean" else result


def non_zero_flags(x: Tensor) -> Tensor:
    return (x.positive() + (-x).positive()).clip(hi=1)


def _pole_test(x: Tensor, y: Tensor) -> Tensor | None:
    """`x == y` if `y` is plus infinity, as after the inverse root of a node's degree in a graph.

    A comparison with minus infinity tests for a mask, and is left to the mask pass.
    """
    if not (y.is_constant and y.array.size == 1 and y.array.item() == np.inf):
        return None
    return x.expand(y.shape).map(POLE_TEST, lambda v: floats(v == np.inf)).typed(bool)


@lowers("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
def compare(call: Call) -> Tensor:
    if call.type == "Equal" and (found := _pole_test(*call.inputs) or _pole_test(call[1], call[0])):
        return found
    a, b = (call[1], call[0]) if call.type in ("Less", "GreaterOrEqual") else (call[0], call[1])
    differs = non_zero_flags(a - b) if call.type == "Equal" else (a - b).positive()
    return (1 - differs if call.type.endswith("Equal") else differs).typed(bool)


@lowers("And", "Or", "Xor", "Not")
def logic(call: Call) -> Tensor:
    if call.type == "Not":
        return 1 - call[0]
    if call.type == "Xor":
        return abs(call[0] - call[1]).clip(0, 1)
    return call[0].minimum(call[1]) if call.type == "And" else call[0].maximum(call[1])


@lowers("Where")
def where(call: Call) -> Tensor:
    return call[0].select(call[1], call[2])


@lowers("Mod")
def modulo(call: Call) -> Tensor:
    """The divisor must be constant."""
    x = call[0]
    divisor = floats(call.constant(1, "B"))
    if call.attribute("fmod", 0):
        size = np.abs(divisor)
        return sign_of(x) * (abs(x) - floor_divide(abs(x), size) * size).clip(0, size)
    remainder = x - floor_divide(x, divisor) * divisor
    return remainder.clip(np.minimum(divisor, 0), np.maximum(divisor, 0))


@lowers("Cast", "CastLike", folds=True)
def cast(call: Call) -> Tensor:
    """Not to floats narrower than float16. Between floats, the value is kept as it is."""
    x = call[0]
    target = call[1].dtype if call.type == "CastLike" else numpy_type(call.attribute("to"))
    call.ignore("saturate", "round_mode")  # they only apply to 8-bit floats
    floating = "float" in target.name
    if target.kind == "O" or (floating and target.itemsize < 2):
        raise Unsupported(f"it casts to {'strings' if target.kind == 'O' else target.name}")
    if x.is_constant:
        return Tensor(x.builder, x.array.astype(target), target, x.quantized or x.is_integer)
    if floating or x.dtype == target:
        return x.typed(target)
    if target.kind == "b":
        return non_zero_flags(x).typed(bool)
    lo, hi = integer_range(target)
    if not x.is_integer:
        return x.truncate().clip(lo, hi).typed(target)
    least, greatest = integer_range(x.dtype)
    return x.typed(target) if lo <= least and greatest <= hi else wrapped(x.typed(target))
