"""Turns a constant matrix into a shift-and-add graph, by common subexpression elimination.

Weights are written in canonical signed digits. The pair of terms whose sharing saves the most LUTs
becomes an adder, until no pair saves any. The terms that remain of each output go to one compressor
tree.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.rtl.csd import csd_digit_counts, csd_digits


class ShiftedNode(NamedTuple):
    """`sign * (value of node << shift)`. The inputs are the first nodes."""

    node: int
    shift: int
    sign: int


@dataclass(frozen=True)
class AdderGraph:
    inputs: int
    adders: list[tuple[ShiftedNode, ShiftedNode]]
    outputs: list[list[ShiftedNode]]


@dataclass(frozen=True)
class CseMethod:
    depth: int
    """The most shared adders on a path."""
    bit_cost: float
    """The LUTs per bit in a compressor tree. A bit in which an adder's operands overlap costs 1."""
    compact: bool = False
    """Write 3 as 2 + 1, and not as 4 - 1."""
    differences: bool = False
    """First rewrite rows of the matrix as another row plus a difference with fewer digits."""


Pattern = tuple[int, int, int, int]
"""A subexpression: two nodes, the second's shift relative to the first, and its relative sign."""


class _SubexpressionSearch:
    def __init__(self, spans: Sequence[int], method: CseMethod) -> None:
        self.method = method
        self._spans = np.array(spans, float)
        self.adders: list[tuple[ShiftedNode, ShiftedNode]] = []
        self.forms = list(np.eye(len(spans)))
        self.widths = [span.bit_length() for span in spans]
        self.depths = [0] * len(spans)
        self.columns: list[dict[tuple[int, int], int]] = []
        """For each output, the signs of its terms by node and shift."""
        self.counts: dict[Pattern, int] = Counter()

    def adder(self, pattern: Pattern) -> tuple[int, int]:
        """Add the node for `pattern`. Returns its index, and its sign relative to the pattern.

        In a difference, the operand with the higher top bit is the positive one, which saves
        inverters.
        """
        i, j, gap, sign = pattern
        flip = -1 if sign < 0 and self.widths[j] + gap > self.widths[i] else 1
        terms = ShiftedNode(i, max(-gap, 0), flip), ShiftedNode(j, max(gap, 0), sign * flip)
        self.adders.append(terms)
        a, b = (self.forms[t.node] * (t.sign * 2.0**t.shift) for t in terms)
        form = a + b
        self.forms.append(form)
        self.widths.append(int(np.sum(np.abs(form) * self._spans)).bit_length())
        self.depths.append(1 + max(self.depths[i], self.depths[j]))
        return len(self.forms) - 1, flip

    def take_differences(self, matrix: Array) -> list[int]:
        """Apply a*r + b*s = (a + b)*r + b*(s - r) to `matrix` in place. Returns each row's node."""
        nodes = list(range(len(matrix)))
        own = csd_digit_counts(matrix).sum(1)
        offers = []
        for sign in 1, -1:
            left = csd_digit_counts(matrix[None] - sign * matrix[:, None]).sum(2)
            for i, j in zip(*np.nonzero(own - left > 1 + own[:, None] / 8)):
                offers.append((int(left[i, j] - own[j]), int(i), int(j), sign))
        used: set[int] = set()
        for _, i, j, sign in sorted(offers):
            if i != j and used.isdisjoint((i, j)):
                used.update((i, j))
                nodes[i], flip = self.adder((i, j, 0, sign))
                matrix[j] -= sign * matrix[i]
                matrix[i] *= flip
        return nodes

    def _pair_up(
        self, column: dict[tuple[int, int], int], term: ShiftedNode, change: int
    ) -> list[Pattern]:
        """Add `change` to the count of each pattern that `term` forms with a term of `column`."""
        node, shift, sign = term
        depths = self.depths
        limit = self.method.depth
        counts = self.counts
        if depths[node] >= limit:
            return []
        patterns = [
            (n, node, shift - at, sign * s)
            if (n, at) < (node, shift)
            else (node, n, at - shift, sign * s)
            for (n, at), s in column.items()
            if depths[n] < limit
        ]
        for pattern in patterns:
            counts[pattern] += change
        return patterns

    def insert(self, column: dict[tuple[int, int], int], term: ShiftedNode) -> list[Pattern]:
        patterns = self._pair_up(column, term, 1)
        column[term.node, term.shift] = term.sign
        return patterns

    def _saving(self, pattern: Pattern) -> float:
        i, j, gap, _ = pattern
        overlap = min(self.widths[i], self.widths[j] + gap) - max(gap, 0)
        if overlap < 2:
            return 0
        balance = 0.01 * (self.depths[i] + self.depths[j])
        return self.counts[pattern] * self.method.bit_cost * (overlap - 1) - overlap - balance

    def share(self) -> None:
        queue = [(-self._saving(p), p) for p, count in self.counts.items() if count > 1]
        heapq.heapify(queue)
        while queue and queue[0][0] < 0:
            promised, pattern = heapq.heappop(queue)
            if (saving := self._saving(pattern)) < -promised:  # counts only fall once queued
                heapq.heappush(queue, (-saving, pattern))
                continue
            for new in self._substitute(pattern):
                if self.counts[new] > 1:
                    heapq.heappush(queue, (-self._saving(new), new))

    def _substitute(self, pattern: Pattern) -> dict[Pattern, None]:
        i, j, gap, sign = pattern
        node, flip = self.adder(pattern)
        fresh = []
        for column in self.columns:
            for at in sorted(at for n, at in column if n == i):
                if (i, at) in column and column.get((j, at + gap)) == (own := column[i, at]) * sign:
                    for key in (i, at), (j, at + gap):
                        self._pair_up(column, ShiftedNode(*key, column.pop(key)), -1)
                    fresh += self.insert(column, ShiftedNode(node, min(at, at + gap), own * flip))
        return dict.fromkeys(fresh)


def adder_graph(matrix: Array, spans: Sequence[int], method: CseMethod) -> AdderGraph:
    """The graph for `x @ matrix`. `spans` has each input's maximum minus its minimum."""
    search = _SubexpressionSearch(spans, method)
    matrix = matrix.astype(np.int64)
    nodes = search.take_differences(matrix) if method.differences else range(len(matrix))
    for weights in matrix.T.tolist():
        column: dict[tuple[int, int], int] = {}
        search.columns.append(column)
        for node, weight in zip(nodes, weights):
            for shift, sign in csd_digits(weight, method.compact):
                search.insert(column, ShiftedNode(node, shift, sign))
    search.share()
    outputs = [
        [ShiftedNode(*key, sign) for key, sign in column.items()] for column in search.columns
    ]
    return AdderGraph(len(matrix), search.adders, outputs)
