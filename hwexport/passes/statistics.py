"""Finds softmaxes and normalisations that a model spells out, and makes each one operator.

Every exporter has spellings of its own, so a subgraph is known by what it computes. Two analytic
functions that agree at random points agree everywhere, so a subgraph qualifies only if it is
analytic. Probes of every size then show an epsilon, which acts only where the values are tiny.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Shape, Value, rewrite
from hwexport.ir.interpreter import run
from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, Function, Normalize, Softmax
from hwexport.ir.ops.movement import Reshape, Take, reshape
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.reductions import Reduce

_MAX_NODES = 24
_TOLERANCE = 1e-6
"""Constants such as 1/3 are stored in single precision."""
_ANALYTIC = "Exp", "Log", "Pow", "Reciprocal", "Sqrt"
_SIZES = 10.0 ** np.arange(-11, 10)
_SOFTMAX_PROBES = (0.1, 0), (30, 0), (1, -300), (1, 300)
"""The spread and the mean of each. The third shows any epsilon beside the sum."""


class _ReductionRegion(NamedTuple):
    """A subgraph with one input, all of whose reductions see it in `shape` and run along `axis`."""

    graph: Graph
    shape: Shape
    axis: int

    def __call__(self, x: Array) -> Array:
        return run(self.graph, [x.reshape(1, *self.graph.inputs[0].shape)])[0].reshape(x.shape)

    def probe(self, spread: float, mean: float) -> Array:
        return np.asarray(np.random.default_rng(0).normal(mean, spread, (1, *self.shape)))

    def equals(self, ops: Sequence[Op], probes: Iterable[tuple[float, float]]) -> bool:
        for spread, mean in probes:
            x = self.probe(spread, mean)
            found = self(x)
            for op in ops:
                x = op.evaluate(x)
            if not np.abs(found - x).max() <= _TOLERANCE * np.abs(x).max():
                return False
        return True


def _is_analytic(node: Node, inner: Graph) -> bool:
    """A guard that keeps a variance or a norm from falling under zero counts too.

    It cannot act on values as large as those of the probes.
    """
    op = node.op
    if isinstance(op, Clip):
        on_statistic = node.output.size < inner.inputs[0].size
        return on_statistic and bool(np.all(op.hi == np.inf) and np.all(abs(op.lo) < _SIZES[0]))
    if isinstance(op, Arithmetic):
        return op.kind not in ("min", "max")
    return not isinstance(op, Function) or op.title in _ANALYTIC


def _regions(graph: Graph, last: Node, places: dict[Value, int]) -> Iterator[_ReductionRegion]:
    """Those that end in `last`, each with a reduction or a function more than the one before."""
    frontier = {last.output}
    nodes = list[Node]()
    grown = False
    while frontier and len(nodes) < _MAX_NODES:
        frontier.remove(latest := max(frontier, key=places.__getitem__))
        node = graph.producers.get(latest)
        kinds = Affine, Arithmetic, Clip, Function, Reduce, Reshape, Take
        if node is None or not isinstance(node.op, kinds):
            return
        nodes.append(node)
        for x in node.inputs:
            maker = graph.producers.get(x)
            if not (maker and isinstance(maker.op, Constant)):
                frontier.add(x)
            elif maker not in nodes:
                nodes.append(maker)
        grown |= isinstance(node.op, Reduce | Function)
        views = {(n.inputs[0].shape, n.op.axis) for n in nodes if isinstance(n.op, Reduce)}
        if grown and len(frontier) == len(views) == 1:
            (source,) = frontier
            ((shape, axis),) = views
            if source.size == last.output.size == np.prod(shape):
                ordered = tuple(sorted(nodes, key=lambda n: places[n.output]))
                yield _ReductionRegion(Graph((source,), ordered, (last.output,)), shape, axis)
                grown = False


def _smoothed(array: Array) -> Array:
    """Without the axes along which only rounding errors tell its elements apart."""
    for axis in range(array.ndim):
        if np.ptp(array, axis).max() <= _TOLERANCE * np.abs(array).max():
            array = np.median(array, axis, keepdims=True)
    return compact(array)


def _as_normalization(region: _ReductionRegion, center: bool) -> list[Op]:
    """Loud inputs show the gain and the offset. The epsilon shows where it halves the result."""
    unit = Normalize(region.axis, 0, center).evaluate(region.probe(1, 0.5))
    up = region(unit * _SIZES[-1])
    down = region(unit * -_SIZES[-1])
    swing = (up - down) / 2
    offset = (up + down) / 2
    shares = np.array([np.sum((region(unit * size) - offset) * swing) for size in _SIZES])
    shares /= np.square(swing).sum()
    best = np.abs(shares - 0.5).argmin()
    epsilon = max(float(_SIZES[best] ** 2 * (shares[best] ** -2 - 1)), 1e-30)
    return [
        Normalize(region.axis, epsilon, center),
        Affine(_smoothed(swing / unit), _smoothed(offset)),
    ]


def _meaning(region: _ReductionRegion) -> list[Op] | None:
    nodes = region.graph.nodes
    if not any(isinstance(node.op, Function) for node in nodes):
        return None
    if not all(_is_analytic(node, region.graph) for node in nodes):
        return None
    for log in False, True:
        if region.equals([softmax := Softmax(region.axis, log)], _SOFTMAX_PROBES):
            return [softmax]
    if any(isinstance(node.op, Reduce) and node.op.kind == "max" for node in nodes):
        return None  # a softmax is the same whatever is subtracted, and a normalisation is not
    probes = [(size, mean * size) for size in _SIZES for mean in (0.5, -3)]
    for center in True, False:
        if region.equals(ops := _as_normalization(region, center), probes):
            return ops
    return None


def recognize_statistics(graph: Graph) -> Graph:
    places = {x: index for index, x in enumerate(graph.values)}
    new: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Arithmetic):
            return None
        for region in reversed(list(_regions(graph, node, places))):
            if ops := _meaning(region):
                builder.origin += tuple(name for n in region.graph.nodes for name in n.origin)
                x = reshape(builder, new[region.graph.inputs[0]], region.shape)
                for op in ops:
                    x = builder.add(op, x)
                return reshape(builder, x, node.output.shape)
        return None

    with np.errstate(all="ignore"):
        return rewrite(graph, rule, new)
