"""Unary functions. Each becomes a table, unless a clamp or a rounding computes it exactly."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.tensor import Tensor
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import Rounding


def erf(x: Array) -> Array:
    from scipy import special  # imported late, because it loads slowly

    return np.asarray(special.erf(x))


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _sigmoid_derivative(x: Array) -> Array:
    return np.asarray(sigmoid(x) * sigmoid(-x))


def _gelu_gate(x: Array, approximate: str) -> tuple[Array, Array]:
    """The factor by which a GELU multiplies its input, and that factor's derivative."""
    if approximate == "tanh":
        gain = 2 * math.sqrt(2 / math.pi)
        inner = gain * (x + 0.044715 * x**3)
        return sigmoid(inner), _sigmoid_derivative(inner) * gain * (1 + 3 * 0.044715 * x**2)
    return (1 + erf(x / math.sqrt(2))) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _mish_derivative(x: Array) -> Array:
    gate = np.tanh(np.logaddexp(0, x))
    return np.asarray(gate + x * (1 - gate**2) * sigmoid(x))


# An operator needs a row here and in `_DERIVATIVES`. A parameter with a default is an attribute.
FUNCTIONS: dict[str, Any] = {
    "Acos": lambda x: np.arccos(x),
    "Acosh": lambda x: np.arccosh(x),
    "Asin": lambda x: np.arcsin(x),
    "Asinh": lambda x: np.arcsinh(x),
    "Atan": lambda x: np.arctan(x),
    "Atanh": lambda x: np.arctanh(x),
    "Celu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    "Cos": lambda x: np.cos(x),
    "Cosh": lambda x: np.cosh(x),
    "Elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "Erf": erf,
    "Exp": lambda x: np.exp(x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Log": lambda x: np.log(x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Reciprocal": lambda x: 1 / x,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: (
        gamma * np.where(x > 0, x, alpha * np.expm1(x))
    ),
    "Sigmoid": sigmoid,
    "Sin": lambda x: np.sin(x),
    "Sinh": lambda x: np.sinh(x),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": lambda x: np.sqrt(x),
    "Tan": lambda x: np.tan(x),
    "Tanh": lambda x: np.tanh(x),
}
_DERIVATIVES: dict[str, Any] = {
    "Acos": lambda x: -((1 - x * x) ** (-0.5)),
    "Acosh": lambda x: (x * x - 1) ** (-0.5),
    "Asin": lambda x: (1 - x * x) ** (-0.5),
    "Asinh": lambda x: (x * x + 1) ** (-0.5),
    "Atan": lambda x: 1 / (1 + x * x),
    "Atanh": lambda x: 1 / (1 - x * x),
    "Celu": lambda x, alpha: np.where(x > 0, 1, np.exp(x / alpha)),
    "Cos": lambda x: -np.sin(x),
    "Cosh": np.sinh,
    "Elu": lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
    "Erf": lambda x: np.exp(-x * x) * 2 / math.sqrt(math.pi),
    "Exp": np.exp,
    "HardSigmoid": lambda x, alpha, beta: alpha * (np.abs(alpha * x + beta - 0.5) < 0.5),
    "HardSwish": lambda x: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "LeakyRelu": lambda x, alpha: np.where(x > 0, 1, alpha),
    "Log": lambda x: 1 / x,
    "Mish": _mish_derivative,
    "Reciprocal": lambda x: -1 / (x * x),
    "Selu": lambda x, alpha, gamma: gamma * np.where(x > 0, 1, alpha * np.exp(x)),
    "Sigmoid": _sigmoid_derivative,
    "Sin": np.cos,
    "Sinh": np.cosh,
    "Softplus": sigmoid,
    "Softsign": lambda x: (1 + np.abs(x)) ** (-2),
    "Sqrt": lambda x: 0.5 / np.sqrt(x),
    "Tan": lambda x: np.cos(x) ** (-2),
    "Tanh": lambda x: np.cosh(x) ** (-2),
}


def named_function(x: Tensor, name: str, **settings: float) -> Tensor:
    """Apply one of `FUNCTIONS`, with `settings` for its attributes."""
    return x.map(name, *(partial(table[name], **settings) for table in (FUNCTIONS, _DERIVATIVES)))


def apply_function(call: Call, name: str, x: Tensor) -> Tensor:
    """Apply one of `FUNCTIONS`, with the attributes of `call`."""
    _, *parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    settings = {p.name: float(call.attribute(p.name, p.default)) for p in parameters}
    return named_function(x, name, **settings)


@lowers(*FUNCTIONS)
def function(call: Call) -> Tensor:
    return apply_function(call, call.type, call[0])


def gelu_of(x: Tensor, approximate: str) -> Tensor:
    def slope(v: Array) -> Array:
        gate, gate_derivative = _gelu_gate(v, approximate)
        return np.asarray(gate + v * gate_derivative)

    return x.map("Gelu", lambda v: v * _gelu_gate(v, approximate)[0], slope)


@lowers("Gelu", domains=("", *MICROSOFT))
def gelu(call: Call) -> Tensor:
    return gelu_of(call[0], call.choice("approximate", "none", ("none", "tanh")))


@lowers("Relu")
def relu(call: Call) -> Tensor:
    return call[0].clip(lo=0)


@lowers("PRelu")
def prelu(call: Call) -> Tensor:
    return call[0].clip(lo=0) + call[0].clip(hi=0) * call[1]


@lowers("Clip")
def clip(call: Call) -> Tensor:
    if call.version < 11:
        return call[0].clip(call.attribute("min", -np.inf), call.attribute("max", np.inf))
    x = call[0]
    lo = call.optional(1)
    hi = call.optional(2)
    x = x if lo is None else x.maximum(lo.reshape(()))
    return x if hi is None else x.minimum(hi.reshape(()))


@lowers("Floor", "Ceil", "Round")
def rounding(call: Call) -> Tensor:
    modes: dict[str, Rounding] = {"Floor": "floor", "Ceil": "ceil", "Round": "even"}
    return call[0].round(modes[call.type])


def sign_of(x: Tensor) -> Tensor:
    return x.positive() - (-x).positive()


@lowers("Sign")
def sign(call: Call) -> Tensor:
    return sign_of(call[0])
