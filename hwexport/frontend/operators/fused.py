"""Convolutions and dense layers into which onnxruntime's optimiser has fused an activation."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.operators.activations import FUNCTIONS, named_function
from hwexport.frontend.operators.matrices import gemm
from hwexport.frontend.operators.windows import conv
from hwexport.frontend.tensor import Tensor, Unsupported

_COMPOSED: dict[str, Any] = {
    "": lambda x: x,
    "Clip": lambda x, lo=-np.inf, hi=np.inf: x.clip(lo, hi),
    "ParametricSoftplus": lambda x, alpha=1.0, beta=1.0: (
        named_function(x * beta, "Softplus") * alpha
    ),
    "Relu": lambda x: x.clip(lo=0),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: named_function(x * beta, "Tanh") * alpha,
    "ThresholdedRelu": lambda x, alpha=1.0: (x - alpha).positive() * x,
}


def _activation(call: Call) -> tuple[Callable[..., Tensor], dict[str, float]]:
    """The node's activation, and its parameters in order, with their defaults."""
    name = call.choice("activation", "", {*_COMPOSED, *FUNCTIONS})
    _, *parameters = inspect.signature(_COMPOSED.get(name) or FUNCTIONS[name]).parameters.values()
    function = _COMPOSED.get(name) or partial(named_function, name=name)
    return function, {p.name: p.default for p in parameters}


@lowers("FusedConv", domains=MICROSOFT)
def fused_conv(call: Call) -> Tensor:
    """As Conv. `Z` is added before the activation."""
    y = conv(call)
    if residual := call.optional(3):
        y += residual
    function, defaults = _activation(call)
    given = call.attribute("activation_params", [])
    if len(given) != len(defaults):
        raise Unsupported(f"its activation takes {len(defaults)} parameters, and has {len(given)}")
    return function(y, **dict(zip(defaults, given)))


@lowers("FusedGemm", domains=MICROSOFT)
def fused_gemm(call: Call) -> Tensor:
    function, defaults = _activation(call)
    settings = {name: call.attribute(f"activation_{name}", x) for name, x in defaults.items()}
    return function(gemm(call), **settings)
