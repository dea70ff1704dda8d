"""Removes dead channels: those whose incoming or outgoing weights are practically zero.

A channel that is only inactive on the samples is kept. The samples give the magnitudes of whole
tensors, and the effect of a channel is bounded from the weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hwexport.ir.arrays import compact, is_per_channel
from hwexport.ir.channels import keeps_channels
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Value, rewrite
from hwexport.ir.interpreter import run
from hwexport.ir.ops.floating import Affine, Clip, Elementwise
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.ops.window import is_padded

_NEGLIGIBLE = 2.0**-24
_MAX_SAMPLES = 8
_MULTIPLE = 4
"""The remaining channels are a multiple of this, since odd counts tile badly on the targets."""


def _is_mixing(node: Node) -> bool:
    """Whether `node` is an ungrouped float convolution, which mixes all its input channels."""
    return type(node.op) is Conv and node.op.groups == 1


def _gain(node: Node) -> Array | float | None:
    """How much `node` can amplify a change in each channel, or None if it mixes channels."""
    op = node.op
    (x, *_) = node.inputs
    if isinstance(op, Affine | Clip) and is_per_channel(*op.arrays.values()):
        return np.abs(compact(op.scale)) if isinstance(op, Affine) else 1
    if type(op) is Conv and op.groups == x.channels == node.output.channels > 1:
        return np.asarray(np.abs(op.weights).sum((1, 2)))
    return x.rows if isinstance(op, Pool | Reduce | Reshape) and keeps_channels(node) else None


def _chains(graph: Graph) -> list[list[Node]]:
    """The paths from one mixing layer to the next, in which each value has a single user."""
    chains = []
    for first in filter(_is_mixing, graph.nodes):
        chain = [first]
        while (node := graph.sole_consumer(chain[-1].output)) and _gain(node) is not None:
            chain.append(node)
        if node and _is_mixing(node):
            chains.append([*chain, node])
    return chains


def _l1_norms(node: Node, axes: tuple[int, int]) -> Array:
    assert isinstance(node.op, Conv)
    return np.asarray(np.abs(node.op.weights).sum(axes))


def _looks_dead(chain: Sequence[Node]) -> bool:
    """A cheap filter: whether some channel has negligible weights at either end of the chain."""
    sides = _l1_norms(chain[0], (1, 2)), _l1_norms(chain[-1], (0, 1))
    return any(side.min() <= _NEGLIGIBLE * side.max() for side in sides)


def _sliced(op: Op, keep: Array) -> Op:
    """An operator of a chain, reduced to the output channels `keep`."""
    if isinstance(op, Conv):
        return replace(op, weights=op.weights[keep], groups=1 if op.groups == 1 else len(keep))
    if isinstance(op, Elementwise):
        arrays: dict[str, Any] = {
            k: a[..., keep] if a.size > 1 else a for k, a in op.arrays.items()
        }
        return replace(op, **arrays)
    return Reshape((*op.shape[:-1], len(keep))) if isinstance(op, Reshape) else op


def remove_dead_channels(graph: Graph, samples: Sequence[Array]) -> Graph:
    chains = list(filter(_looks_dead, _chains(graph)))
    watched = {
        x for chain in chains for x in (*chain[0].inputs, *chain[-1].inputs, chain[-1].output)
    }
    extremes: dict[Value, list[Array]] = {x: [] for x in watched}

    def observe(x: Value, array: Array) -> None:
        if x in watched:
            rows = array.reshape(-1, x.channels)
            extremes[x] += rows.min(0), rows.max(0)

    if chains:
        run(graph, [array[:_MAX_SAMPLES] for array in samples], observe)
    kept_outputs: dict[Node, Array] = {}
    kept_inputs: dict[Node, tuple[Array, Array]] = {}  # with the mean values of the removed ones
    for first, *middle, last in reversed(chains):
        assert isinstance(last.op, Conv)
        swing = _l1_norms(first, (1, 2)) * 2 * np.abs(extremes[first.inputs[0]]).max()
        for node in middle:
            swing = swing * _gain(node)
        seen = np.array(extremes[last.inputs[0]])
        rows = kept_outputs.get(last, slice(None))
        swing += np.abs(seen).max(0) if is_padded(last.op.window) else np.ptp(seen, axis=0)
        effect = np.abs(last.op.weights[rows]).sum(1) * swing
        scale = np.abs(extremes[last.output]).max(0)[rows]
        importance = np.nan_to_num(effect / np.maximum(scale, 1e-300)[:, None], nan=1).max(0)
        count = ceil_div(int(np.sum(importance > _NEGLIGIBLE) or 1), _MULTIPLE) * _MULTIPLE
        if count < len(importance):
            keep = np.sort(np.argsort(-importance, kind="stable")[:count])
            kept_outputs.update(dict.fromkeys((first, *middle), keep))
            means = np.where(np.isin(np.arange(len(swing)), keep), 0, seen.mean(0))
            kept_inputs[last] = keep, means

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value:
        op = _sliced(node.op, kept_outputs[node]) if node in kept_outputs else node.op
        if node not in kept_inputs:
            return builder.add(op, *operands)
        assert isinstance(op, Conv)
        keep, constants = kept_inputs[node]
        sums = builder.add(replace(op, weights=op.weights[:, :, keep]), *operands)
        return builder.add(Affine(np.ones(()), op.weights.sum(1) @ constants), sums)

    return rewrite(graph, rule) if kept_outputs else graph
