"""Estimates how much an error in each channel of each tensor affects the outputs.

Errors are assumed to be independent, so one backward pass over the graph propagates their
variances. The figures are relative: they only compare the channels of one tensor.
"""

from collections.abc import Callable, Mapping

import numpy as np

from hwexport.ir.arrays import aligned
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, ExactConv, FourierConv, Normalize
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.statistics import Calibration

_SMALL_CHANNEL = 1 / 8
"""An output channel whose RMS is under this share of the largest gets a higher weight."""


def _per_channel(array: Array, x: Value) -> Array:
    full = aligned(array, max(len(x.shape), 1))
    return np.asarray(full.mean(tuple(range(full.ndim - 1))))


SENSITIVITY_RULES = Rules[Callable[[Calibration, Node, Value, Array], Array]]("The sensitivities")
"""The sensitivity of each channel of an operand, given that of the node's result."""


@SENSITIVITY_RULES.rule(Trait.POINTWISE, Trait.REDUCTION)
def _same_channel(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    return result if len(result) == x.channels else np.full(x.channels, result.mean())


@SENSITIVITY_RULES.rule(Trait.MOVEMENT, Pool, Reduce)
def _movement(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    if keeps_channels(node):
        return _same_channel(calibration, node, x, result)
    return np.full(x.channels, result.mean())


@SENSITIVITY_RULES.rule(Conv, ExactConv, FourierConv)
def _convolution(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Conv)
    energy = np.square(node.op.weights).sum(1) * result[:, None]
    return np.asarray(energy.reshape(node.op.groups, -1, energy.shape[1]).sum(1).ravel())


@SENSITIVITY_RULES.rule(Forest)
def _trees(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    """A feature's error counts relative to its spread, whatever its unit is."""
    variances = calibration[x].rows.var(0)
    return np.asarray(result.mean() / np.where(variances > 0, variances, np.inf))


@SENSITIVITY_RULES.rule(Affine)
def _affine(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Affine)
    return result * _per_channel(np.square(node.op.scale), x)


@SENSITIVITY_RULES.rule(Clip)
def _clip(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Clip)
    rows = calibration[x].rows
    unclipped = (rows > node.op.lo.min()) & (rows < node.op.hi.max())
    return np.asarray(result * (unclipped.sum(0) + 1) / (len(rows) + 1))


@SENSITIVITY_RULES.rule(Take)
def _take(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Take)
    if node.op.axis == len(x.shape) - 1:
        return np.bincount(node.op.indices, result, x.channels)
    return _movement(calibration, node, x, result)


@SENSITIVITY_RULES.rule(Concat)
def _concat(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Concat)
    if node.op.axis != len(x.shape) - 1:
        return result
    start = sum(part.channels for part in node.inputs[: node.inputs.index(x)])
    return result[start : start + x.channels]


@SENSITIVITY_RULES.rule(Normalize)
def _normalization(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Normalize)
    if node.op.axis == len(x.shape) - 1:
        return result
    return np.asarray(result / (calibration[x].rows.var(0) + node.op.epsilon + 1e-60))


@SENSITIVITY_RULES.rule(Arithmetic)
def _arithmetic(calibration: Calibration, node: Node, x: Value, result: Array) -> Array:
    assert isinstance(node.op, Arithmetic)
    if node.op.kind == "multiply":
        a, b = node.inputs
        result = result * np.square(calibration[b if a is x else a].rows).mean(0)
    return _same_channel(calibration, node, x, result)


def _output_weights(sizes: Array, y: Value) -> Array:
    """The weight of each output channel's error: 1, or more for a very small channel."""
    smallest = sizes.reshape(-1, y.channels).min(0)
    largest = smallest.max(where=np.isfinite(smallest), initial=0)
    return np.asarray(np.maximum(np.square(_SMALL_CHANNEL * largest / smallest), 1))


def channel_sensitivities(
    calibration: Calibration, sizes: Mapping[Value, Array]
) -> dict[Value, Array]:
    """A weight of at most 1 for each channel. `sizes` has the RMS of each output element."""
    graph = calibration.graph
    found = {x: np.zeros(x.channels) for x in graph.values}
    for y in graph.outputs:
        found[y] += _output_weights(sizes[y], y) if y in sizes else 1
    for node in reversed(graph.nodes):
        for x in node.inputs:
            if node.op.has(Trait.LOOP):  # every channel can reach every result
                found[x] += sum(found[y].mean() for y in node.outputs)
            else:
                found[x] += SENSITIVITY_RULES[node.op](calibration, node, x, found[node.output])
    return {x: s / s.max() if 0 < s.max() < np.inf else np.ones(len(s)) for x, s in found.items()}
