"""How much an error in each channel of each tensor matters to the outputs.

Errors are taken as independent, so one backward sweep over the graph gives all the figures.
They are only ever compared within one tensor.
"""

from collections.abc import Mapping

import numpy as np

from hwexport.ir.arrays import aligned
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, Normalize
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration import Calibration

_FAINT = 1 / 8


def _per_channel(array: Array, x: Value) -> Array:
    full = aligned(array, max(len(x.shape), 1))
    return np.asarray(full.mean(tuple(range(full.ndim - 1))))


def _through(node: Node, x: Value, after: Array, calibration: Calibration) -> Array:
    op = node.op
    if isinstance(op, Conv):
        energy = np.square(op.weights).sum(1) * after[:, None]
        return np.asarray(energy.reshape(op.groups, -1, energy.shape[1]).sum(1).ravel())
    if isinstance(op, Affine):
        return after * _per_channel(np.square(op.scale), x)
    if isinstance(op, Clip):
        rows = calibration[x].rows
        passing = (rows > op.lo.min()) & (rows < op.hi.max())
        return np.asarray(after * (passing.sum(0) + 1) / (len(rows) + 1))
    last = len(x.shape) - 1
    if isinstance(op, Take) and op.axis == last:
        return np.bincount(op.indices, after, x.channels)
    if isinstance(op, Concat) and op.axis == last:
        start = sum(part.channels for part in node.inputs[: node.inputs.index(x)])
        return after[start : start + x.channels]
    if isinstance(op, Concat):
        return after
    if isinstance(op, Normalize) and op.axis < last:
        return np.asarray(after / (calibration[x].rows.var(0) + op.epsilon + 1e-60))
    if isinstance(op, Arithmetic) and op.kind == "multiply":
        other = node.inputs[node.inputs[0] is x]
        after = after * np.square(calibration[other].rows).mean(0)
    mixes = (op.has(Trait.MOVEMENT) or isinstance(op, Pool | Reduce)) and not keeps_channels(node)
    return np.full(x.channels, after.mean()) if mixes or len(after) != x.channels else after


def _output_weights(sizes: Array, y: Value) -> Array:
    """Errors count alike, but more in a channel that is far fainter than the others."""
    faintest = sizes.reshape(-1, y.channels).min(0)
    loudest = faintest.max(where=np.isfinite(faintest), initial=0)
    return np.asarray(np.maximum(np.square(_FAINT * loudest / faintest), 1))


def sensitivities(calibration: Calibration, sizes: Mapping[Value, Array]) -> dict[Value, Array]:
    """`sizes` has the RMS against which each element of an output is judged."""
    graph = calibration.graph
    found = {x: np.zeros(x.channels) for x in graph.values}
    for y in graph.outputs:
        found[y] += _output_weights(sizes[y], y) if y in sizes else 1
    for node in reversed(graph.nodes):
        for x in node.inputs:
            if node.op.has(Trait.LOOP):  # every channel can reach every result
                found[x] += sum(found[y].mean() for y in node.outputs)
            else:
                found[x] += _through(node, x, found[node.output], calibration)
    return {x: s / s.max() if 0 < s.max() < np.inf else np.ones(len(s)) for x, s in found.items()}
