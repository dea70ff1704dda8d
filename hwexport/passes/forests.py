"""Makes trees read each feature at its source, with any scaling folded into their thresholds.

Pipelines select, scale and join columns before the trees. In fixed point each of these steps could
round a feature across a threshold.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.arrays import compact, is_per_channel
from hwexport.ir.bisection import preimage
from hwexport.ir.graph import Array, Builder, Graph, Node, Value, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Affine
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Take


@dataclass(frozen=True)
class _Reads:
    """Some comparisons of a forest, and the channel of `source` that each of them reads."""

    source: Value
    comparisons: Array
    channels: Array
    steps: tuple[tuple[Array, Array], ...] = ()
    """The scales and offsets between the source and the trees, the last first."""

    def split(self, parts: Collection[Value]) -> Iterator["_Reads"]:
        """The same reads, if the source is the concatenation of `parts`."""
        channels = self.channels
        for x in parts:
            if (own := (channels >= 0) & (channels < x.channels)).any():
                steps = tuple((scale[own], offset[own]) for scale, offset in self.steps)
                yield _Reads(x, self.comparisons[own], channels[own], steps)
            channels = channels - x.channels


def _earlier(node: Node, reads: _Reads) -> list[_Reads]:
    """The same reads of the node's operands, or nothing if they cannot pass this node."""
    op = node.op
    if isinstance(op, Concat | Take) and op.axis == len(node.output.shape) - 1:
        channels = op.indices[reads.channels] if isinstance(op, Take) else reads.channels
        return list(replace(reads, channels=channels).split(node.inputs))
    if isinstance(op, Affine) and is_per_channel(op.scale, op.offset):
        rows = (np.broadcast_to(compact(a), node.output.channels) for a in (op.scale, op.offset))
        scale, offset = (row[reads.channels] for row in rows)
        if np.all(scale > 0):
            return [replace(reads, source=node.inputs[0], steps=(*reads.steps, (scale, offset)))]
    return []


def _at_sources(graph: Graph, pending: list[_Reads]) -> Iterator[_Reads]:
    while pending:
        reads = pending.pop(0)
        node = graph.producers.get(reads.source)
        earlier = _earlier(node, reads) if node else []
        pending += earlier
        if not earlier:
            yield reads


def _before(thresholds: Array, scale: Array, offset: Array, dtype: str) -> Array:
    """The thresholds for the operand of a scaling, which is rounded to `dtype` as in a runtime."""
    return preimage(lambda x: x.astype(dtype) * scale + offset, thresholds)


def fold_into_thresholds(model: Model) -> Model:
    """An input that only feeds features that no tree reads is dropped."""
    graph = model.graph
    if not any(isinstance(node.op, Forest) for node in graph.nodes):
        return model
    singles = {x for port, x in zip(model.inputs, graph.inputs) if port.dtype == "float32"}
    new: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(op := node.op, Forest):
            return None
        features = op.splits.features.copy()
        thresholds = op.splits.thresholds.copy()
        every = _Reads(node.output, np.arange(len(features)), op.splits.features)
        starts: dict[Value, int] = {}
        for reads in _at_sources(graph, list(every.split(node.inputs))):
            own = reads.comparisons
            start = starts.setdefault(reads.source, sum(x.channels for x in starts))
            features[own] = start + reads.channels
            dtype = "float32" if reads.source in singles else "float64"
            for scale, offset in reads.steps:
                thresholds[own] = _before(thresholds[own], scale, offset, dtype)
        splits = replace(op.splits, features=features, thresholds=thresholds)
        return builder.add(replace(op, splits=splits), *(new[x] for x in starts))

    folded = rewrite(graph, rule, new)
    used = [(port, x) for port, x in zip(model.inputs, folded.inputs) if folded.uses(x)]
    ports, inputs = zip(*used)
    return replace(model, graph=replace(folded, inputs=inputs), inputs=ports)
