"""Strided views: a matrix product reads its operands in place, through slices and transposes.

Attention splits a tensor into heads in this way, and the heads need not be copied.
"""

import math
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Graph, Value
from hwexport.ir.traits import Trait


@dataclass(frozen=True)
class StridedView:
    """An element lies at the row-major index `start + sum(coordinate * stride)` of `source`."""

    source: Value
    start: int
    strides: tuple[int, ...]

    @staticmethod
    def plain(x: Value) -> "StridedView":
        """The view of a whole tensor."""
        return StridedView(x, 0, tuple(math.prod(x.shape[n + 1 :]) for n in range(len(x.shape))))


def strided_view(graph: Graph, x: Value) -> StridedView | None:
    """`x` as a view of the tensor before the movement nodes that produce it.

    Returns None if an axis has no constant stride of zero or more.
    """
    source = x
    moves = []
    while (node := graph.producers.get(source)) and node.op.has(Trait.MOVEMENT):
        if len(node.inputs) > 1:
            break
        source = node.inputs[0]
        moves.append(node.op)
    positions = np.arange(source.size, dtype=np.int32).reshape(1, *source.shape)
    for move in reversed(moves):
        positions = move.evaluate(positions)
    strides = [np.unique(np.diff(positions[0], axis=axis)) for axis in range(len(x.shape))]
    if any(len(stride) > 1 or stride.sum() < 0 for stride in strides):
        return None
    return StridedView(
        source, int(positions.flat[0]), tuple(int(stride.sum()) for stride in strides)
    )
