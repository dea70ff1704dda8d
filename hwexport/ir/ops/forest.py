"""`Forest`, the float operator for an ensemble of decision trees."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Op, Shape
from hwexport.ir.ops.floating import FloatOp
from hwexport.ir.ops.reductions import Combine
from hwexport.ir.traits import Trait

_BLOCK_ELEMENTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Splits:
    """The conditions that branches test: first the comparisons, and then the sets.

    Comparison i is `x[features[i]] > thresholds[i]`.
    """

    features: Array
    thresholds: Array
    strict: Array
    """Whether the file's own threshold is the first value above, as for `<`, and not below."""
    on_nan: Array
    """The result for NaN, which only the float graph can hold."""
    sets: Array
    """Comparisons as [2, member, set]. A set holds if a member passes the first and fails the
    second."""

    def evaluate(self, x: Array) -> Array:
        above = x[:, self.features] > self.thresholds
        if np.isnan(x).any():
            above |= np.isnan(x)[:, self.features] & self.on_nan
        inside = above[:, self.sets[0]] & ~above[:, self.sets[1]]
        return np.concatenate([above, inside.any(1)], 1)

    def of_operand(self, shapes: list[Shape], index: int) -> tuple[Array, Array]:
        """The comparisons that read one operand, and the channel that each reads."""
        channels = self.features - sum(shape[-1] for shape in shapes[:index])
        own = np.flatnonzero((channels >= 0) & (channels < shapes[index][-1]))
        return own, channels[own]


@dataclass(frozen=True, eq=False)
class TreeLevel:
    """The nodes of all trees at one depth. The branches are numbered first, and then the leaves."""

    conditions: Array
    children: Array
    """Nodes of the next level as [2, branch]: where the condition fails, and where it holds."""
    leaves: Array
    trees: Array
    """The tree of each leaf."""


@dataclass(frozen=True, eq=False)
class Trees:
    """Trees with one number in each leaf. Every target has equally many."""

    roots: Array
    """Nodes of the first level, as [tree, target]. Trees are numbered in row-major order."""
    levels: tuple[TreeLevel, ...]

    @cached_property
    def extremes(self) -> tuple[Array, Array]:
        """The least and the greatest leaf of each tree, in the shape of `roots`."""
        lo = np.full(self.roots.size, np.inf)
        hi = np.full(self.roots.size, -np.inf)
        for level in self.levels:
            np.minimum.at(lo, level.trees, level.leaves)
            np.maximum.at(hi, level.trees, level.leaves)
        return lo.reshape(self.roots.shape), hi.reshape(self.roots.shape)

    def evaluate(self, conditions: Array) -> Array:
        """The leaves that rows of conditions reach, as [row, tree, target]."""
        nodes = np.tile(self.roots.ravel(), len(conditions))
        found = np.empty(len(nodes))
        places = np.arange(len(nodes))
        for level in self.levels:
            done = nodes >= len(level.conditions)
            found[places[done]] = level.leaves[nodes[done] - len(level.conditions)]
            places = places[~done]
            nodes = nodes[~done]
            holds = conditions[places // self.roots.size, level.conditions[nodes]]
            nodes = level.children[holds.astype(np.intp), nodes]
        return found.reshape(-1, *self.roots.shape)


@dataclass(frozen=True, eq=False)
class Forest(FloatOp):
    """For each target, the sum or the maximum of the leaves that a row of features reaches.

    The features are the channels of all operands, one after another.
    """

    traits = frozenset({Trait.REDUCTION})

    splits: Splits
    trees: Trees
    kind: Combine = "sum"

    def batched(self, count: int) -> Op:
        return self

    def infer(self, *shapes: Shape) -> Shape:
        if not all(shapes) or len({shape[:-1] for shape in shapes}) != 1:
            raise IRError("the operands of trees may differ only in their last axis")
        count = sum(shape[-1] for shape in shapes)
        if self.splits.features.max(initial=0) >= count:
            raise IRError(f"a tree reads feature {self.splits.features.max()} of only {count}")
        return (*shapes[0][:-1], self.trees.roots.shape[1])

    def _combined(self, leaves: Array) -> Array:
        return np.asarray(leaves.sum(-2) if self.kind == "sum" else leaves.max(-2))

    @property
    def extremes(self) -> tuple[Array, Array]:
        """For each target, the ends of an interval that it cannot leave."""
        lo, hi = self.trees.extremes
        return self._combined(lo), self._combined(hi)

    def _blocks(self, rows: Array) -> Iterator[Array]:
        size = self.splits.features.size + self.splits.sets.size + self.trees.roots.size
        step = max(_BLOCK_ELEMENTS // size, 1)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def evaluate(self, *arrays: Array) -> Array:
        x = np.concatenate(arrays, -1)
        blocks = self._blocks(x.reshape(-1, x.shape[-1]))
        parts = [self._combined(self.trees.evaluate(self.splits.evaluate(b))) for b in blocks]
        return np.concatenate(parts).reshape(*x.shape[:-1], -1)
