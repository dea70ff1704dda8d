"""Constant matrix-vector multiplication: tries several adder graphs, and keeps the cheapest."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.adders.circuit import Circuit
from hwexport.targets.hdl.adders.sharing import AdderGraph, CseMethod, adder_graph
from hwexport.targets.hdl.adders.sums import Sum, new_input
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.csd import csd_digit_counts
from hwexport.targets.hdl.rtl.datapath import Num
from hwexport.targets.hdl.rtl.products import Range

DEFAULT_DEPTH_PENALTY = 0.04
_BLOCK = 64
"""Sums are shared within blocks of this many inputs and outputs, which keeps the search linear."""
_EFFORT = 4000
"""Methods are tried until they have processed this many canonical signed digits in all."""


class ConstantMatrix:
    """Multiplies `weights` with inputs that lie within `ranges`.

    `depth_penalty` is the fraction of extra LUTs that one less level of adders is worth.
    """

    def __init__(
        self, weights: Array, ranges: Sequence[Range], fabric: Fabric, depth_penalty: float
    ) -> None:
        fixed = np.array([lo if lo == hi else 0 for lo, hi in ranges], object)
        self._offsets = (fixed @ weights.astype(object)).tolist()
        self.weights = weights.astype(np.int64) * np.array([lo < hi for lo, hi in ranges])[:, None]
        self._blocks = []
        for i, o in itertools.product(*(range(0, n, _BLOCK) for n in weights.shape)):
            block = tuple(map(tuple, self.weights[i : i + _BLOCK, o : o + _BLOCK].tolist()))
            found = _candidates(block, tuple(ranges[i : i + _BLOCK]), fabric)
            graph = min(found, key=lambda x: x.luts * (1 + depth_penalty) ** x.levels).graph
            self._blocks.append((slice(i, i + _BLOCK), slice(o, o + _BLOCK), graph))

    def times(self, circuit: Circuit, xs: Sequence[Num]) -> list[Sum]:
        parts = [[Sum.fixed(offset)] for offset in self._offsets]
        for rows, columns, graph in self._blocks:
            for own, part in zip(
                parts[columns], _sums(circuit, xs[rows], self.weights[rows, columns], graph)
            ):
                own.append(part)
        return list(map(Sum.total, parts))


def _methods(fuses_counters: bool) -> list[CseMethod]:
    """The settings to try, the most promising first."""
    usual = CseMethod(2, 0.57 if fuses_counters else 1.05)
    eager = replace(usual, bit_cost=1.15 * usual.bit_cost)
    return [
        usual,
        replace(usual, depth=3),
        replace(usual, differences=True),
        replace(usual, depth=1),
        replace(usual, bit_cost=0.9 * usual.bit_cost),
        eager,
        replace(eager, depth=3),
        replace(eager, differences=True),
        replace(usual, compact=True),
        replace(usual, depth=5),
    ]


class _Candidate(NamedTuple):
    graph: AdderGraph
    luts: float
    levels: int


@lru_cache(maxsize=256)
def _candidates(
    block: tuple[tuple[int, ...], ...], ranges: tuple[Range, ...], fabric: Fabric
) -> list[_Candidate]:
    spans = [hi - lo for lo, hi in ranges]
    weights = np.array(block)
    tries = max(_EFFORT // (int(csd_digit_counts(weights).sum()) + 1), 1)
    graphs: list[AdderGraph] = []
    for method in _methods(fabric.family.fuses_counters)[:tries]:
        if (graph := adder_graph(weights, spans, method)) not in graphs:
            graphs.append(graph)

    def tried(graph: AdderGraph) -> _Candidate:
        circuit = Circuit(fabric)
        xs = [new_input(circuit, *span) for span in ranges]
        for total in _sums(circuit, xs, weights, graph) if len(graphs) > 1 else ():
            total.number(circuit)
        return _Candidate(graph, sum(cell.luts for cell in circuit.cells), max(circuit.levels))

    return list(map(tried, graphs))


def _exact(total: Sum, xs: Sequence[Num], factors: Sequence[int]) -> Sum:
    """`total` with the exact range of `xs @ factors`, which the sum of its terms' ranges
    overstates."""
    products = [(x, k) for x, k in zip(xs, factors) if k and not x.is_constant]
    offset = sum(x.lo * k for x, k in zip(xs, factors) if x.is_constant)
    lo = offset + sum(k * (x.lo if k > 0 else x.hi) for x, k in products)
    hi = offset + sum(k * (x.hi if k > 0 else x.lo) for x, k in products)
    return replace(total, lo=lo, hi=hi, products=tuple(products), offset=offset)


def shared_sums(circuit: Circuit, xs: Sequence[Num], graph: AdderGraph) -> list[Sum]:
    """Build the graph's adders. Returns each node's value as a `Sum` of at most one row."""
    nodes = list(map(Sum.of, xs))
    forms = list(np.eye(len(xs), dtype=int).astype(object))
    for terms in graph.adders:
        a, b = (forms[t.node] * (t.sign << t.shift) for t in terms)
        forms.append(a + b)
        total = Sum.total(nodes[t.node].scaled(t.shift, t.sign) for t in terms)
        nodes.append(_exact(total, xs, forms[-1].tolist()).row(circuit))
    return nodes


def _sums(circuit: Circuit, xs: Sequence[Num], weights: Array, graph: AdderGraph) -> list[Sum]:
    nodes = shared_sums(circuit, xs, graph)
    totals = (
        Sum.total(nodes[t.node].scaled(t.shift, t.sign) for t in terms) for terms in graph.outputs
    )
    return [_exact(total, xs, factors) for total, factors in zip(totals, weights.T.tolist())]
