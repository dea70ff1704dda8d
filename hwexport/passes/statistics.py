"""Recognizes a softmax or normalisation written out in small operators, and makes it one operator.

Each exporter has its own decomposition, so subgraphs are matched by evaluating them on random
probes. Two analytic functions that agree at random points agree everywhere, so only analytic
subgraphs qualify. The probes span 20 orders of magnitude, because an epsilon only shows on tiny
values.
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
from hwexport.ir.traits import Trait

_MAX_NODES = 24
_TOLERANCE = 1e-6
"""Constants such as 1/3 are stored in single precision."""
_ANALYTIC = "Exp", "Log", "Pow", "Reciprocal", "Sqrt"
_MAGNITUDES = 10.0 ** np.arange(-11, 10)
_SOFTMAX_PROBES = (0.1, 0), (30, 0), (1, -300), (1, 300)
"""The standard deviation and mean of each probe. The third reveals an epsilon added to the sum."""


class _ReductionRegion(NamedTuple):
    """A subgraph with one input, all of whose reductions see it in `shape` and run along `axis`."""

    graph: Graph
    shape: Shape
    axis: int

    def __call__(self, x: Array) -> Array:
        return run(self.graph, [x.reshape(1, *self.graph.inputs[0].shape)])[0].reshape(x.shape)

    def probe(self, deviation: float, mean: float) -> Array:
        return np.asarray(np.random.default_rng(0).normal(mean, deviation, (1, *self.shape)))

    def equals(self, ops: Sequence[Op], probes: Iterable[tuple[float, float]]) -> bool:
        for deviation, mean in probes:
            x = self.probe(deviation, mean)
            found = self(x)
            for op in ops:
                x = op.evaluate(x)
            if not np.abs(found - x).max() <= _TOLERANCE * np.abs(x).max():
                return False
        return True


def _is_analytic(node: Node, inner: Graph) -> bool:
    """Whether a node of the subgraph `inner` is analytic.

    A clamp that keeps a variance or a norm positive counts too, if its limit is below every probe.
    """
    op = node.op
    if isinstance(op, Clip):
        on_statistic = node.output.size < inner.inputs[0].size
        return on_statistic and bool(
            np.all(op.hi == np.inf) and np.all(abs(op.lo) < _MAGNITUDES[0])
        )
    if isinstance(op, Arithmetic):
        return op.kind not in ("min", "max")
    if isinstance(op, Function):
        return op.title in _ANALYTIC
    return op.has(Trait.MOVEMENT) or isinstance(op, Affine | Constant | Reduce)


def _regions(graph: Graph, last: Node, positions: dict[Value, int]) -> Iterator[_ReductionRegion]:
    """The candidate subgraphs that end in `last`, from the smallest to the largest.

    `positions` numbers the graph's values in topological order.
    """
    frontier = {last.output}
    nodes = list[Node]()
    grown = False
    while frontier and len(nodes) < _MAX_NODES:
        latest = max(frontier, key=positions.__getitem__)
        frontier.remove(latest)
        node = graph.producers.get(latest)
        kinds = Affine, Arithmetic, Clip, Function, Reduce, Reshape, Take
        if node is None or not isinstance(node.op, kinds):
            return
        nodes.append(node)
        for x in node.inputs:
            producer = graph.producers.get(x)
            if not (producer and isinstance(producer.op, Constant)):
                frontier.add(x)
            elif producer not in nodes:
                nodes.append(producer)
        grown |= isinstance(node.op, Reduce | Function)
        views = {(n.inputs[0].shape, n.op.axis) for n in nodes if isinstance(n.op, Reduce)}
        if grown and len(frontier) == len(views) == 1:
            (source,) = frontier
            ((shape, axis),) = views
            if source.size == last.output.size == np.prod(shape):
                ordered = tuple(sorted(nodes, key=lambda n: positions[n.output]))
                yield _ReductionRegion(Graph((source,), ordered, (last.output,)), shape, axis)
                grown = False


def _smoothed(array: Array) -> Array:
    """Collapse each axis along which the elements differ only by rounding errors."""
    for axis in range(array.ndim):
        if np.ptp(array, axis).max() <= _TOLERANCE * np.abs(array).max():
            array = np.median(array, axis, keepdims=True)
    return compact(array)


def _as_normalization(region: _ReductionRegion, center: bool) -> list[Op]:
    """Fit a normalisation and an affine map to the region.

    Huge inputs reveal the gain and the offset. The epsilon follows from the input magnitude at
    which the result is about halved.
    """
    unit = Normalize(region.axis, 0, center).evaluate(region.probe(1, 0.5))
    up = region(unit * _MAGNITUDES[-1])
    down = region(unit * -_MAGNITUDES[-1])
    swing = (up - down) / 2
    offset = (up + down) / 2
    fractions = np.array([np.sum((region(unit * size) - offset) * swing) for size in _MAGNITUDES])
    fractions /= np.square(swing).sum()
    best = np.abs(fractions - 0.5).argmin()
    epsilon = max(float(_MAGNITUDES[best] ** 2 * (fractions[best] ** -2 - 1)), 1e-30)
    return [
        Normalize(region.axis, epsilon, center),
        Affine(_smoothed(swing / unit), _smoothed(offset)),
    ]


def _equivalent_ops(region: _ReductionRegion) -> list[Op] | None:
    """The operators that compute the same function as the region, if there are any."""
    nodes = region.graph.nodes
    if not any(isinstance(node.op, Function) for node in nodes):
        return None
    if not all(_is_analytic(node, region.graph) for node in nodes):
        return None
    for log in False, True:
        softmax = Softmax(region.axis, log)
        if region.equals([softmax], _SOFTMAX_PROBES):
            return [softmax]
    if any(isinstance(node.op, Reduce) and node.op.kind == "max" for node in nodes):
        return None  # a maximum is not analytic, and cancels only in a softmax
    probes = [(size, mean * size) for size in _MAGNITUDES for mean in (0.5, -3)]
    for center in True, False:
        ops = _as_normalization(region, center)
        if region.equals(ops, probes):
            return ops
    return None


def recognize_statistics(graph: Graph) -> Graph:
    positions = {x: index for index, x in enumerate(graph.values)}
    new: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Arithmetic):
            return None
        for region in reversed(list(_regions(graph, node, positions))):
            if ops := _equivalent_ops(region):
                builder.origin += tuple(name for n in region.graph.nodes for name in n.origin)
                x = reshape(builder, new[region.graph.inputs[0]], region.shape)
                for op in ops:
                    x = builder.add(op, x)
                return reshape(builder, x, node.output.shape)
        return None

    with np.errstate(all="ignore"):
        return rewrite(graph, rule, new)
