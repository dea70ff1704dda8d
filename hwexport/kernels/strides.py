"""Reads a matrix where it lies, through the slices and transposes that split it into heads."""

import math
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Graph, Value
from hwexport.ir.traits import Trait


@dataclass(frozen=True)
class Strides:
    """An element lies at `start + sum(coordinate * step)` in `source`, counted row by row."""

    source: Value
    start: int
    steps: tuple[int, ...]

    @staticmethod
    def plain(x: Value) -> "Strides":
        return Strides(x, 0, tuple(math.prod(x.shape[n + 1 :]) for n in range(len(x.shape))))


def strides_of(graph: Graph, x: Value) -> Strides | None:
    """From the tensor that `x` was moved out of, unless the moves are too irregular."""
    source = x
    moves = []
    while (node := graph.producers.get(source)) and node.op.has(Trait.MOVEMENT):
        if len(node.inputs) > 1:
            break
        source = node.inputs[0]
        moves.append(node.op)
    places = np.arange(source.size, dtype=np.int32).reshape(1, *source.shape)
    for move in reversed(moves):
        places = move.evaluate(places)
    steps = [np.unique(np.diff(places[0], axis=axis)) for axis in range(len(x.shape))]
    if any(len(step) > 1 or step.sum() < 0 for step in steps):
        return None
    return Strides(source, int(places.flat[0]), tuple(int(step.sum()) for step in steps))
