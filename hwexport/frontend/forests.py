"""Builds a `Forest` from ONNX's lists of tree nodes and of their votes.

A tree that votes for several targets becomes one tree for each. These share their comparisons, and
lose every subtree in which their target's vote does not vary.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from hwexport.frontend.tensor import Unsupported
from hwexport.ir.bisection import preimage
from hwexport.ir.graph import Array
from hwexport.ir.ops.forest import Forest, Splits, TreeLevel, Trees
from hwexport.ir.ops.reductions import Combine

MAX_DEPTH = 256
MAX_SIZE = 1 << 24

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
"""The modes of a node, in the order of ONNX's TreeEnsemble."""
_NEGATED = LEQ, LT, NEQ
"""These become their opposites, with the children swapped."""


@dataclass(frozen=True)
class NodeList:
    """The nodes of all trees. `children` and `roots` are positions in this list."""

    modes: Array
    features: Array
    thresholds: Array
    children: Array
    """As [2, node]: where the node's test fails, and where it holds."""
    roots: Array
    holds_for_nan: Array
    members: Mapping[int, Array]
    """The set of each `MEMBER` node."""


@dataclass(frozen=True)
class Votes:
    nodes: Array
    targets: Array
    weights: Array


def _check_size(count: int) -> None:
    if count > MAX_SIZE:
        raise Unsupported(
            "its trees are past the limit of 2^24 nodes, where a node counts once for each target "
            "of its tree; train fewer or smaller trees"
        )


def _merged_sets(nodes: NodeList, children: Array) -> dict[int, Array]:
    """The set of each equality test. `children` is changed to skip the tests that were merged.

    LightGBM writes a categorical split as a chain of such tests with one common child.
    """
    tests = np.isin(nodes.modes, (EQ, NEQ, MEMBER))
    sets = {
        i: nodes.members.get(i, nodes.thresholds[i : i + 1]) for i in np.flatnonzero(tests).tolist()
    }
    no, yes = children.copy()
    chained = tests & tests[no] & (nodes.features == nodes.features[no]) & (yes == yes[no])
    chained &= np.bincount(no[chained], minlength=len(no))[no] == 1  # so that no chain has a cycle
    for head in np.setdiff1d(np.flatnonzero(chained), no[chained]).tolist():
        chain = [head]
        while chained[chain[-1]]:
            chain.append(int(no[chain[-1]]))
        sets[head] = np.concatenate([sets[i] for i in chain])
        children[0, head] = no[chain[-1]]
    return sets


def _by_depth(nodes: NodeList, children: Array) -> list[Array]:
    """The branches that are reached at each depth."""
    found: list[Array] = []
    count = 0
    reached = nodes.roots
    while (branches := np.unique(reached[nodes.modes[reached] != LEAF])).size:
        if len(found) == MAX_DEPTH:
            raise Unsupported(
                f"a tree has a cycle, or is past the limit of {MAX_DEPTH} levels; train it with a "
                "smaller depth"
            )
        _check_size(count := count + len(branches))
        found.append(branches)
        reached = children[:, branches].ravel()
    return found


class ForestBuilder:
    """The structure of the trees, for features that are compared as numbers of type `dtype`."""

    def __init__(self, nodes: NodeList, dtype: DTypeLike) -> None:
        self.tree_count = len(nodes.roots)
        self._roots = nodes.roots
        self._count = len(nodes.modes)
        swapped = np.isin(nodes.modes, _NEGATED)
        self._children = np.where(swapped, nodes.children[::-1], nodes.children)
        sets = _merged_sets(nodes, self._children)
        self._depths = _by_depth(nodes, self._children)
        self._conditions = np.zeros(self._count, np.int64)
        self._splits = self._number_conditions(nodes, sets, dtype)

    def _number_conditions(
        self, nodes: NodeList, sets: Mapping[int, Array], dtype: DTypeLike
    ) -> Splits:
        """Express every test by comparisons `x > threshold`, of which equal ones are shared."""
        branches = np.unique(np.concatenate([np.zeros(0, np.int64), *self._depths]))
        plain = branches[nodes.modes[branches] < EQ]
        others = branches[nodes.modes[branches] >= EQ]
        width = max([1, *(len(sets[i]) for i in others)])
        _check_size(width * len(others))
        rows = [np.resize(sets[i] if len(sets[i]) else np.inf, width) for i in others]
        members = np.reshape(rows, (-1, width)).T.ravel()
        holds = (nodes.holds_for_nan | (nodes.modes == NEQ)) != np.isin(nodes.modes, _NEGATED)
        is_strict = np.isin(nodes.modes[plain], (LT, GTE))
        values = np.concatenate([nodes.thresholds[plain], members, members])
        strict = np.concatenate([is_strict, np.repeat([True, False], len(members))])
        features = nodes.features[np.concatenate([plain, np.tile(others, 2 * width)])]
        if np.isnan(values).any():
            raise Unsupported("one of its thresholds is NaN; see whether the training diverged")
        if features.min(initial=0) < 0:
            raise Unsupported("a tree reads a feature with a negative number")
        values = np.where(strict, np.nextafter(values, -np.inf), values)
        on_nan = np.concatenate(
            [holds[plain], np.tile(holds[others], width), np.zeros(len(members), bool)]
        )
        keys = np.stack([features, values, on_nan], 1)
        _, first, numbers = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        numbers = numbers.ravel()
        self._conditions[plain] = numbers[: len(plain)]
        self._conditions[others] = len(first) + np.arange(len(others))
        thresholds = preimage(lambda x: x.astype(dtype), values[first])
        pairs = numbers[len(plain) :].reshape(2, width, len(others))
        return Splits(features[first], thresholds, strict[first], on_nan[first], pairs)

    def _extremes(self, lo: Array, hi: Array) -> tuple[Array, Array]:
        """Fill in each branch's row with the least of `lo` and the greatest of `hi` below it."""
        for branches in reversed(self._depths):
            lo[branches] = lo[self._children[:, branches]].min(0)
            hi[branches] = hi[self._children[:, branches]].max(0)
        return lo, hi

    def _sole_targets(self, votes: Votes, targets: int) -> Array | None:
        """The target of each tree, unless some tree votes for several."""
        lo = np.full(self._count, targets)
        hi = np.zeros(self._count, np.int64)
        np.minimum.at(lo, votes.nodes, votes.targets)
        np.maximum.at(hi, votes.nodes, votes.targets)
        lo, hi = (ends[self._roots] for ends in self._extremes(lo, hi))
        return hi if np.all(lo >= hi) else None

    def _trees(self, roots: Array, table: Array) -> Trees:
        """`roots` are nodes as [tree, target], and `table` has the leaves as [node, target]."""
        lo, hi = self._extremes(table, table.copy())
        stride = len(table)
        keys = np.arange(roots.size).reshape(roots.shape) * stride + roots
        links = []
        parts = []
        count = 0
        while keys.size:
            distinct, places = np.unique(keys, return_inverse=True)
            _check_size(count := count + len(distinct))
            trees, nodes = np.divmod(distinct, stride)
            cells = nodes, trees % table.shape[1]
            is_leaf = lo[cells] == hi[cells]
            numbers = np.argsort(np.argsort(is_leaf, kind="stable"))
            links.append(numbers[places].reshape(keys.shape))
            branches = nodes[~is_leaf]
            parts.append((self._conditions[branches], lo[cells][is_leaf], trees[is_leaf]))
            keys = trees[~is_leaf] * stride + self._children[:, branches]
        levels = (
            TreeLevel(conditions, children, leaves, trees)
            for (conditions, leaves, trees), children in zip(parts, [*links[1:], keys])
        )
        return Trees(links[0], tuple(levels))

    def forest(self, votes: Votes, targets: int, kind: Combine = "sum") -> Forest:
        """A leaf with no vote for a target adds nothing, or for `max` has that target's least."""
        _check_size(targets)
        owners = self._sole_targets(votes, targets) if kind == "sum" else None
        width = targets if owners is None else 1
        _check_size(self._count * width)
        table = np.zeros((self._count + 1, width))  # the last row is a tree that never votes
        if kind == "max":
            table[:] = votes.weights.max(initial=0)
            np.minimum.at(table[0], votes.targets, votes.weights)
            table[:] = table[0]
        combine = np.add if kind == "sum" else np.maximum
        combine.at(table, (votes.nodes, votes.targets % width), votes.weights)
        if owners is None:
            _check_size(self.tree_count * targets)
            roots = np.repeat(self._roots[:, None], targets, 1)
        else:
            counts = np.bincount(owners, minlength=targets)
            _check_size(int(counts.max()) * targets)
            roots = np.full((counts.max(), targets), self._count)
            filled = np.arange(counts.max()) < counts[:, None]
            roots.T[filled] = self._roots[np.argsort(owners, kind="stable")]
        return Forest(self._splits, self._trees(roots, table), kind)
