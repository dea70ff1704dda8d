"""Greedy non-maximum suppression, an operator of the float graph."""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Op, Shape
from hwexport.ir.ops.floating import FloatOp
from hwexport.ir.traits import Trait


@dataclass(frozen=True, eq=False)
class Suppress(FloatOp):
    """Takes boxes in order of score, and skips each that overlaps a taken one too much.

    The operands are boxes [..., N, 4] as two opposite corners, scores [..., class, N], and flags
    of that shape, which are zero where a box may not be taken. The result [..., class, count]
    holds the indices of the taken boxes, and then -1. Of equal scores, the first is taken first.
    """

    traits = frozenset({Trait.REDUCTION})

    count: int
    overlap: float
    """The greatest intersection over union that two taken boxes may have."""

    def batched(self, count: int) -> Op:
        return self

    def infer(self, *shapes: Shape) -> Shape:
        boxes, scores, flags = shapes
        if len(scores) < 2 or flags != scores or boxes != (*scores[:-2], scores[-1], 4):
            raise IRError(f"boxes {list(boxes)} do not suit scores {list(scores)}")
        return (*scores[:-1], self.count)

    def evaluate(self, *arrays: Array) -> Array:
        boxes, scores, flags = arrays
        corners = np.ascontiguousarray(np.moveaxis(boxes, -1, 0))[..., None, :]
        starts = np.minimum(corners[:2], corners[2:])
        stops = np.maximum(corners[:2], corners[2:])
        areas = (stops - starts).prod(0)
        left = np.where(flags != 0, np.nan_to_num(scores), -np.inf)
        taken = np.full((*left.shape[:-1], self.count), -1.0)
        for step in range(self.count):
            best = left.argmax(-1, keepdims=True)
            found = np.take_along_axis(left, best, -1) > -np.inf
            if not found.any():
                break
            taken[..., step : step + 1] = np.where(found, best, -1)
            start, stop = (np.take_along_axis(x, best[None], -1) for x in (starts, stops))
            shared = (np.minimum(stops, stop) - np.maximum(starts, start)).clip(min=0).prod(0)
            union = areas + (stop - start).prod(0) - shared
            # In single precision, as the threshold is: a ratio of 7/10 does not exceed 0.7.
            ratios = (shared / np.where(shared > 0, union, 1)).astype(np.float32)
            left[ratios > np.float32(self.overlap)] = -np.inf
            np.put_along_axis(left, best, -np.inf, -1)
        return taken
