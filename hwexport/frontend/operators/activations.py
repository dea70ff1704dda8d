"""Functions of one input. Each becomes a table, unless a clamp or a rounding does it exactly."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor
from hwexport.ir.graph import Array
from hwexport.ir.real import Rounding

erf = np.vectorize(math.erf, otypes=[np.float64])


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + erf(x / math.sqrt(2))))


# To add an operator, add a line. A parameter with a default is an ONNX attribute.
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
    "Erf": lambda x: erf(x),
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


def apply_function(call: Call, name: str, x: Tensor) -> Tensor:
    """One of `FUNCTIONS`, with the attributes that the call gives it."""
    _, *parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    settings = {p.name: call.attribute(p.name, p.default) for p in parameters}
    return x.map(name, partial(FUNCTIONS[name], **settings))


@lowers(*FUNCTIONS)
def function(call: Call) -> Tensor:
    return apply_function(call, call.type, call[0])


@lowers("Gelu", domains=("", "com.microsoft"))
def gelu(call: Call) -> Tensor:
    approximate = call.choice("approximate", "none", ("none", "tanh"))
    return call[0].map("Gelu", partial(_gelu, approximate=approximate))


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
    x, lo, hi = call[0], call.optional(1), call.optional(2)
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
