"""Normalisation and softmax."""

import math

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.activations import named_function
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.ops.floating import Normalize, Softmax
from hwexport.ir.ops.movement import Reshape


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter.reshape(parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


@lowers("BatchNormalization")
def batch_norm(call: Call) -> Tensor:
    """Not in training mode."""
    call.ignore("momentum", "spatial")  # the parameters' shapes tell what `spatial` does
    if call.attribute("training_mode", 0) or any(call.outputs[1:]):
        raise Unsupported("it is in training mode; export the model for inference")
    x = call[0]
    gain, bias, mean = (_per_channel(call[i], x) for i in (1, 2, 3))
    variance = floats(call.constant(4, "var")) + call.attribute("epsilon", 1e-5)
    return (x - mean) * (gain / _per_channel(x.like(np.sqrt(variance)), x)) + bias


def _normalized(call: Call, x: Tensor, start: int, center: bool = True) -> Tensor:
    """Normalise over all axes from `start` on."""
    op = Normalize(start, call.attribute("epsilon", 1e-5), center)
    return x.merged(start, x.rank).apply(op).reshape(x.shape)


@lowers("InstanceNormalization")
def instance_norm(call: Call) -> Tensor:
    x = call[0]
    return _normalized(call, x, 2) * _per_channel(call[1], x) + _per_channel(call[2], x)


@lowers("GroupNormalization")
def group_norm(call: Call) -> Tensor:
    call.ignore("stash_type")
    x = call[0]
    groups = call.attribute("num_groups")
    grouped = x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    # The scale and the bias are per group before opset 21, and per channel from then on.
    entries = np.arange(x.shape[1]) * call[1].shape[0] // x.shape[1]
    gain, bias = (_per_channel(call[i].take(0, entries), x) for i in (1, 2))
    return _normalized(call, grouped, 2).reshape(x.shape) * gain + bias


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(call: Call) -> list[Tensor]:
    call.ignore("stash_type")  # the precision of a float implementation
    x = call[0]
    bias = call.optional(2)
    start = x.axis(call.attribute("axis", -1))
    y = _normalized(call, x, start, center=call.type == "LayerNormalization") * call[1]
    axes = range(start, x.rank)
    epsilon = call.attribute("epsilon", 1e-5)
    mean = x.mean(axes)
    centered = x - mean
    inverse = named_function(
        named_function((centered * centered).mean(axes) + epsilon, "Sqrt"), "Reciprocal"
    )
    if call.type != "LayerNormalization":
        return [y]
    return [y if bias is None else y + bias, mean.typed(np.float32), inverse.typed(np.float32)]


def divide_by_norm(x: Tensor, axis: int, kind: str) -> Tensor:
    """Divide by the `L1`, `L2` or `MAX` norm along `axis`. A vector of zeros stays as it is."""
    if kind == "L2":
        return x.apply(Normalize(axis, 1e-30, center=False)) / math.sqrt(x.shape[axis])
    return x / abs(x).reduce("sum" if kind == "L1" else "max", [axis]).clip(lo=1e-30)


@lowers("LpNormalization")
def lp_norm(call: Call) -> Tensor:
    axis = call[0].axis(call.attribute("axis", -1))
    return divide_by_norm(call[0], axis, f"L{call.choice('p', 2, (1, 2))}")


def softmax_of(x: Tensor, axis: int, opset: int, log: bool = False) -> Tensor:
    """Before opset 13, a softmax runs over all axes from `axis` on."""
    axis = x.axis(axis)
    flat = x if opset >= 13 else x.merged(axis, x.rank)
    return flat.apply(Softmax(axis, log)).reshape(x.shape)


@lowers("Softmax", "LogSoftmax", folds=True)
def softmax(call: Call) -> Tensor:
    axis = call.attribute("axis", -1 if call.version >= 13 else 1)
    return softmax_of(call[0], axis, call.version, log=call.type == "LogSoftmax")


@lowers("IsNaN")
def is_nan(call: Call) -> Tensor:
    """Only of a softmax, where PyTorch looks for fully masked rows."""
    source = call.builder.producers.get(call[0].value)
    if source and isinstance(source.op, Reshape):  # before opset 13, a softmax works on a matrix
        source = call.builder.producers.get(source.inputs[0])
    if not (source and isinstance(source.op, Softmax)):
        raise Unsupported("integers have no NaN, so only a test of a softmax's result is supported")
    return call[0].map("IsNaN", np.isnan).typed(bool)
