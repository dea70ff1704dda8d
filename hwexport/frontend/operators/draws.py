"""The random operators. Each reads a noise port, so that the graph stays a function."""

from typing import Any

import numpy as np
import onnx

from hwexport.frontend.call import Call, lowers, numpy_type
from hwexport.frontend.products import product
from hwexport.frontend.sampling import MAX_CLASS_BITS, NOISE_ATTRIBUTE, WEIGHT_BITS
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Node, Shape, Value, checked_shape
from hwexport.ir.model import Distribution
from hwexport.ir.noise import NOISE_BITS, noise_port
from hwexport.ir.ops.floating import Function, Softmax, StraightThrough
from hwexport.ir.ops.movement import Reshape

_FEW_CLASSES = 64
_FINE_NOISE_BITS = 23
"""The noise for more classes than `_FEW_CLASSES`. It is the most that a float32 holds exactly."""
_BLOCK = 32
"""A prefix sum works on blocks of this length, so that its cost is linear."""


def _noise(call: Call, shape: Shape, kind: Distribution, bits: int = NOISE_BITS) -> Tensor:
    assert call.context
    call.ignore("seed")  # ONNX names no generator, so a seed defines no result
    name = call.attribute(NOISE_ATTRIBUTE, None)
    if name is None:
        raise Unsupported("it is random, and its function cannot be inlined; export it without one")
    x = Value(checked_shape(shape))
    call.context.noise[x] = noise_port(name, x.shape, kind, bits)
    return Tensor(call.builder, x, np.dtype(np.float32))


def _result_type(call: Call) -> np.dtype[Any]:
    element = call.attribute("dtype", None)
    if element is not None:
        return numpy_type(element)
    return call[0].dtype if call.operands else np.dtype(np.float32)


@lowers("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", folds=True)
def random_numbers(call: Call) -> Tensor:
    """Reads a [noise port](control.md#random-operators). Not inside a loop."""
    shape = call[0].shape if call.type.endswith("Like") else tuple(call.attribute("shape"))
    dtype = _result_type(call)
    if "float" not in dtype.name:
        raise Unsupported(f"it draws floats, and its result has the type {dtype.name}")
    if "Normal" in call.type:
        noise = _noise(call, shape, "normal")
        return noise.affine(call.attribute("scale", 1), call.attribute("mean", 0)).typed(dtype)
    low = call.attribute("low", 0)
    return _noise(call, shape, "uniform").affine(call.attribute("high", 1) - low, low).typed(dtype)


@lowers("Bernoulli", folds=True)
def bernoulli(call: Call) -> Tensor:
    """Reads a [noise port](control.md#random-operators). Not inside a loop."""
    p = call[0]
    return (p - _noise(call, p.shape, "uniform")).positive().typed(_result_type(call))


def _source_of_rows(x: Tensor, value: Value) -> Node | None:
    """The node that computes `value`, seen through a reshape that keeps the last axis."""
    node = x.builder.producers.get(value)
    if node and isinstance(node.op, Reshape) and node.inputs[0].channels == value.channels:
        return x.builder.producers.get(node.inputs[0])
    return node


def _class_weights(logits: Tensor) -> Tensor:
    """Each class's probability as a whole number of steps of 2^-WEIGHT_BITS.

    Exporters take the logarithm of probabilities. It is undone here, because no table could hold
    the logarithm of zero, and a class of probability zero must never be drawn.
    """
    step = 2.0**-WEIGHT_BITS

    def in_steps(shares: Tensor) -> Tensor:
        return shares.round(
            "floor", step, lo=0, hi=1 << WEIGHT_BITS, through=StraightThrough(slope=0)
        )

    log = None if logits.is_constant else _source_of_rows(logits, logits.value)
    if not (log and isinstance(log.op, Function) and log.op.title == "Log"):
        return in_steps(logits.apply(Softmax(1)))
    p = Tensor(logits.builder, log.inputs[0], logits.dtype).reshape(logits.shape)
    source = _source_of_rows(p, p.value)
    if source and isinstance(source.op, Softmax) and source.op.axis == len(source.output.shape) - 1:
        return in_steps(p)
    total = p.reduce("sum", [1])
    # A quotient has a rounding error even where `p` is zero.
    return in_steps(p / total) * (p - total * step).positive()


def _prefix_sums(x: Tensor) -> Tensor:
    """The cumulative sums along the rows of a matrix."""
    rows, length = x.shape
    if length <= _BLOCK:
        return product(x, Tensor(x.builder, np.tri(length, dtype=np.int8).T, np.dtype(np.int8)))
    count = ceil_div(length, _BLOCK)
    padded = concat([x, x.like(np.zeros((rows, count * _BLOCK - length)))], 1)
    inner = _prefix_sums(padded.reshape((rows * count, _BLOCK))).reshape((rows, count, _BLOCK))
    totals = inner.take(2, [_BLOCK - 1]).reshape((rows, count))
    before = (_prefix_sums(totals) - totals).reshape((rows, count, 1))
    return (inner + before).merged(1, 3).take(1, range(length))


@lowers("Multinomial", folds=True)
def multinomial(call: Call) -> Tensor:
    """Reads a [noise port](control.md#random-operators). Up to 65,536 classes; not in a loop."""
    logits = call[0]
    element = call.choice("dtype", 6, (onnx.TensorProto.INT32, onnx.TensorProto.INT64))
    if logits.rank != 2:
        raise Unsupported(f"its input has the shape {list(logits.shape)}, and must be a matrix")
    rows, classes = logits.shape
    if classes > 1 << MAX_CLASS_BITS:
        raise Unsupported(
            f"it has {classes:,} classes, past the limit of {1 << MAX_CLASS_BITS:,}; "
            "draw from its input on the host"
        )
    count = call.attribute("sample_size", 1)
    bits = NOISE_BITS if classes <= _FEW_CLASSES else _FINE_NOISE_BITS
    noise = _noise(call, (rows, count), "uniform", bits)
    # Inverse transform sampling. All numbers are whole, so the quantizer rounds none of them.
    unit = 2 << bits
    sums = _prefix_sums(_class_weights(logits)).clip(0, 2 << WEIGHT_BITS)
    level = ((noise * unit) * sums.take(1, [classes - 1])).reshape((rows, count, 1))
    above = (sums.reshape((rows, 1, classes)) * unit - level).positive()
    drawn = (classes - above.reduce("sum", [2])).clip(0, classes - 1)
    return drawn.reshape((rows, count)).typed(numpy_type(element))
