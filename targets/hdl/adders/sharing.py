"""Turns a constant matrix into a shift-and-add graph, by common subexpression elimination.

The pair of terms whose sharing saves the most LUTs becomes an adder, until no pair saves any. A
term is a digit of any minimal signed-digit form of a weight, so 3 offers 2 and 1 as well as 4 and
-1. The terms that remain of each output go to one compressor tree.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.rtl.csd import csd_digit_count, csd_digit_counts, csd_digits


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
    """In the terms that remain, write 3 as 2 + 1, and not as 4 - 1."""
    differences: bool = False
    """First rewrite rows of the matrix as another row plus a difference with fewer digits."""


Pattern = tuple[int, int, int, int]
"""A subexpression: two nodes, the second's shift relative to the first, and its relative sign."""


Use = tuple[int, int]
"""An output, and the multiple of a subexpression that it can take."""


@lru_cache(maxsize=1 << 14)
def _terms(factor: int) -> tuple[tuple[int, int], ...]:
    """The shift and sign of each digit of any minimal form of `factor`."""
    fewer = csd_digit_count(factor) - 1
    return tuple(
        (shift, sign)
        for shift in range(abs(factor).bit_length() + 1)
        for sign in (1, -1)
        if csd_digit_count(factor - (sign << shift)) == fewer
    )


class _SubexpressionSearch:
    def __init__(self, spans: Sequence[int], outputs: int, method: CseMethod) -> None:
        self.method = method
        self._spans = np.array(spans, float)
        self.adders: list[tuple[ShiftedNode, ShiftedNode]] = []
        self.forms = list(np.eye(len(spans)))
        self.widths = [span.bit_length() for span in spans]
        self.depths = [0] * len(spans)
        self.factors: dict[int, dict[int, int]] = defaultdict(dict)
        """For each node, its nonzero factors by output."""
        self._offered: list[dict[ShiftedNode, None]] = [{} for _ in range(outputs)]
        """For each output, the terms that an adder may read."""
        self._counts: dict[Pattern, int] = defaultdict(int)
        """The pairs of offered terms that match each pattern. Some exclude each other."""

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

    def _pair_up(self, output: int, term: ShiftedNode, change: int) -> list[Pattern]:
        """Add `change` to the count of each pattern that `term` forms with an offered term."""
        node, shift, sign = term
        counts = self._counts
        patterns = [
            (n, node, shift - at, sign * s)
            if n < node or (n == node and at < shift)
            else (node, n, at - shift, sign * s)
            for n, at, s in self._offered[output]
        ]
        for pattern in patterns:
            counts[pattern] += change
        return patterns

    def add_to_factor(self, node: int, output: int, amount: int) -> list[Pattern]:
        """Returns the patterns whose counts rose."""
        old = self.factors[node].pop(output, 0)
        if new := old + amount:
            self.factors[node][output] = new
        if self.depths[node] >= self.method.depth:
            return []
        offered = self._offered[output]
        for term in (ShiftedNode(node, *x) for x in _terms(old) if x not in _terms(new)):
            del offered[term]
            self._pair_up(output, term, -1)
        patterns = []
        for term in (ShiftedNode(node, *x) for x in _terms(new) if x not in _terms(old)):
            patterns += self._pair_up(output, term, 1)
            offered[term] = None
        return patterns

    def _saving(self, pattern: Pattern, uses: int) -> float:
        i, j, gap, _ = pattern
        overlap = min(self.widths[i], self.widths[j] + gap) - max(gap, 0)
        if overlap < 2 or uses < 2:
            return 0
        balance = 0.01 * (self.depths[i] + self.depths[j])
        return uses * self.method.bit_cost * (overlap - 1) - overlap - balance

    def _uses(self, pattern: Pattern) -> list[Use]:
        """Matches of the pattern that do not exclude each other."""
        i, j, gap, sign = pattern
        uses = []
        for output, a in self.factors[i].items():
            b = self.factors[j].get(output, 0)
            for shift, own in _terms(a) if b else ():
                rest = a - (own << shift)
                other = rest if i == j else b
                if (shift + gap, own * sign) in _terms(other) and (shift, own) in _terms(a):
                    uses.append((output, own << min(shift, shift + gap)))
                    b = other - (own * sign << shift + gap)
                    a = b if i == j else rest
        return uses

    def share(self) -> None:
        """A lazy greedy search: a saving only falls, so it is worked out when it comes up."""
        counts = self._counts
        queue = [(-self._saving(p, count), p) for p, count in counts.items() if count > 1]
        heapq.heapify(queue)
        while queue and queue[0][0] < 0:
            promised, pattern = heapq.heappop(queue)
            if (saving := self._saving(pattern, counts[pattern])) >= -promised:
                uses = self._uses(pattern)
                if (saving := self._saving(pattern, len(uses))) >= -promised:
                    for new in self._substitute(pattern, uses):
                        if counts[new] > 1:
                            heapq.heappush(queue, (-self._saving(new, counts[new]), new))
                    continue
            if saving > 0:
                heapq.heappush(queue, (-saving, pattern))

    def _substitute(self, pattern: Pattern, uses: Sequence[Use]) -> dict[Pattern, None]:
        node, flip = self.adder(pattern)
        fresh = []
        for output, multiple in uses:
            for term in self.adders[-1]:
                self.add_to_factor(term.node, output, -multiple * flip * term.sign << term.shift)
        for output, multiple in uses:
            fresh += self.add_to_factor(node, output, multiple * flip)
        return dict.fromkeys(fresh)


def adder_graph(matrix: Array, spans: Sequence[int], method: CseMethod) -> AdderGraph:
    """The graph for `x @ matrix`. `spans` has each input's maximum minus its minimum."""
    search = _SubexpressionSearch(spans, matrix.shape[1], method)
    matrix = matrix.astype(np.int64)
    nodes = search.take_differences(matrix) if method.differences else range(len(matrix))
    for node, weights in zip(nodes, matrix.tolist()):
        for output, weight in enumerate(weights):
            search.add_to_factor(node, output, weight)
    search.share()
    outputs: list[list[ShiftedNode]] = [[] for _ in matrix.T]
    for node, factors in search.factors.items():
        for output, factor in factors.items():
            outputs[output] += (ShiftedNode(node, *x) for x in csd_digits(factor, method.compact))
    return AdderGraph(len(matrix), search.adders, outputs)
