"""Turns each node into stages, with just enough lanes for an interval."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.pointwise import Constant
from hwexport.ir.sums import Combine, Conv, Pool, Reduce
from hwexport.ir.window import Geometry, is_padded
from hwexport.targets.hdl.stage import Link, Stage
from hwexport.targets.hdl.stages.adapters import Narrow, Widen
from hwexport.targets.hdl.stages.movement import Interleave, Reorder, Shuffle, Walk
from hwexport.targets.hdl.stages.pointwise import Pointwise
from hwexport.targets.hdl.stages.reduction import Reduction
from hwexport.targets.hdl.stages.window import Fold, Window

# What a read port and an accumulator cost, in multipliers.
_PORT_COST, _OUTPUT_COST = 0.6, 0.1


@dataclass
class Network:
    inputs: list[Link] = field(default_factory=list)
    outputs: list[Link] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    views: dict[Link, Link] = field(default_factory=dict)
    """Links that are another link's wires, with the beats counted in other rows."""

    def wires(self, link: Link) -> Link:
        while link in self.views:
            link = self.views[link]
        return link


def choose_fold(node: Node, interval: int) -> Fold:
    """The cheapest fold that keeps up."""
    whole, x = Fold.whole(node), node.inputs[0]

    def price(fold: Fold) -> tuple[float, int]:
        ports = _PORT_COST * fold.taps + _OUTPUT_COST * fold.groups * fold.outputs
        return fold.size + ports, whole.turns(fold).size

    folds = whole.foldings(interval // node.output.rows)
    return min(
        (f for f in folds if x.rows * -(-x.channels // (f.groups * f.inputs)) <= interval),
        key=price,
    )


def _is_global(node: Node) -> bool:
    """A pool over the whole image needs no line buffer."""
    if not isinstance(node.op, Pool) or is_padded(node.op.window):
        return False
    geometry = Geometry.of(node.op.window, node.inputs[0].shape)
    return geometry.taps == geometry.height * geometry.width


class _Builder:
    def __init__(self, graph: Graph, interval: int) -> None:
        self.interval, self.network, self.label = interval, Network(), ""
        self.links = {x: Link.of(x, self.lanes(x.size, x.channels)) for x in graph.inputs}
        self.constants: dict[Value, Array] = {}
        self._adapted: dict[tuple[Link, int], Link] = {}
        self.network.inputs = list(self.links.values())
        for node in graph.nodes:
            self.label = node.label
            if isinstance(node.op, Constant):
                self.constants[node.output] = node.op.data
            elif all(x in self.constants for x in node.inputs):
                arrays = (np.broadcast_to(self.constants[x], (1, *x.shape)) for x in node.inputs)
                self.constants[node.output] = compact(node.op.evaluate(*arrays)[0])
            else:
                self.links[node.output] = self.lower(node)
        self.label = "output"
        self.network.outputs = [
            self.stream(y, self.lanes(y.size, y.channels)) for y in graph.outputs
        ]

    def lanes(self, size: int, channels: int) -> int:
        """The fewest lanes that divide `channels` and pass `size` elements in time, else all."""
        least = -(-size // self.interval)
        return next((n for n in range(least, channels) if channels % n == 0), channels)

    def add(self, stage: Stage) -> Link:
        self.network.stages.append(stage)
        return stage.output

    def stream(self, x: Value, lanes: int) -> Link:
        if x in self.constants:  # each reader gets its own, which is always ready
            node = Node(Constant(self.constants[x], x.shape), (), x, ())
            if x.channels % lanes:
                return self.adapt(self.stream(x, x.channels), lanes)
            return self.add(Pointwise(self.label, [], Link.of(x, lanes), node))
        return self.adapt(self.links[x], lanes)

    def adapt(self, link: Link, lanes: int) -> Link:
        if link.lanes != lanes and (link, lanes) not in self._adapted:
            few, many = sorted((link.lanes, lanes))
            if many % few == 0 or many == link.channels:
                kind = Narrow if lanes == few else Widen
                result = self.add(kind(self.label, [link], link.with_lanes(lanes)))
            else:
                between = math.gcd(few, many)
                if link.with_lanes(between).beats > self.interval:
                    between = min(math.lcm(few, many), link.channels)
                result = self.adapt(self.adapt(link, between), lanes)
            self._adapted[link, lanes] = result
        return self._adapted.get((link, lanes), link)

    def view(self, link: Link, channels: int) -> Link:
        """The same beats in rows of another length. The lanes must divide both lengths."""
        seen = replace(link, rows=link.rows * link.channels // channels, channels=channels)
        self.network.views[seen] = link
        return seen

    def regroup(self, link: Link, channels: int) -> Link:
        """The same elements in rows of another length."""
        size = link.rows * link.channels
        if channels == link.channels:
            return link
        lanes = self.lanes(size, math.gcd(channels, link.channels))
        if size // lanes <= self.interval:
            return self.view(self.adapt(link, lanes), channels)
        whole = self.view(self.adapt(link, self.lanes(size, link.channels)), size)
        return self.view(self.adapt(whole, self.lanes(size, channels)), channels)

    def lower(self, node: Node) -> Link:
        op, y = node.op, node.output
        if isinstance(op, Reshape):
            return self.regroup(self.links[node.inputs[0]], y.channels)
        if isinstance(op, Transpose | Take):
            return self.reorder(node, op)
        if isinstance(op, Concat):
            return self.concat(node, op.axis)
        if isinstance(op, Reduce):
            shape = node.inputs[0].shape
            return self.reduce(node, op.kind, shape[op.axis], math.prod(shape[op.axis + 1 :]))
        if isinstance(op, Pool) and _is_global(node):
            return self.reduce(node, op.kind, node.inputs[0].rows // y.rows, y.channels)
        if isinstance(op, Conv | Pool):
            fold = choose_fold(node, self.interval)
            x = self.stream(node.inputs[0], fold.groups * fold.inputs)
            return self.add(
                Window(self.label, [x], Link.of(y, fold.groups * fold.outputs), node, fold)
            )
        lanes = self.lanes(y.size, y.channels)
        operands = [self.stream(x, min(lanes, x.channels)) for x in node.inputs]
        return self.add(Pointwise(self.label, operands, Link.of(y, lanes), node))

    def reduce(self, node: Node, kind: Combine, length: int, inner: int) -> Link:
        (x,), y = node.inputs, node.output
        link = self.stream(x, self.lanes(x.size, x.channels))
        if y.channels < x.channels:
            return self.add(Reduction(self.label, [link], Link.of(y, 1), kind, link.planes, 1))
        output = Link.of(y, link.lanes)
        return self.add(Reduction(self.label, [link], output, kind, length, inner // link.lanes))

    def reorder(self, node: Node, op: Transpose | Take) -> Link:
        (x,), y, rank = node.inputs, node.output, len(node.output.shape)
        size = max(x.size, y.size)
        if isinstance(op, Take):
            first, in_rows = op.axis, op.axis < rank - 1
        else:
            first = next((axis for axis in range(rank) if op.axes[axis] != axis), rank)
            in_rows = first == rank or op.axes[-1] == rank - 1
        if not in_rows and size > self.interval:
            return self.shuffle(node, first)
        lanes = self.lanes(size, x.channels) if in_rows else 1
        link, dims = self.stream(x, lanes), (*x.shape[:-1], x.channels // lanes)
        steps = [np.arange(n) * math.prod(dims[axis + 1 :]) for axis, n in enumerate(dims)]
        walks = [Walk(offsets, offsets * (axis < first)) for axis, offsets in enumerate(steps)]
        if isinstance(op, Take):
            picked = steps[first][op.indices]
            if np.all(np.diff(op.indices) > 0):
                walks = [Walk(offsets, offsets) for offsets in steps]
            walks[first] = Walk(picked, np.minimum.accumulate(picked[::-1])[::-1])
        else:
            walks = [walks[axis] for axis in op.axes] or walks
        output = replace(Link.of(y, lanes), bounds=link.bounds)
        return self.fitted(self.add(Reorder(self.label, [link], output, walks)), y)

    def fitted(self, link: Link, y: Value) -> Link:
        """Picking channels can narrow the range, and later stages count on the narrower one."""
        if (link.bounds.min, link.bounds.max) == (y.bounds.min, y.bounds.max):
            return link
        return self.add(Shuffle(self.label, [link], Link.of(y, link.lanes), np.arange(link.lanes)))

    def shuffle(self, node: Node, first: int) -> Link:
        """Hold all axes from `first` on in one beat, where moving them is only wiring."""
        blocks, places, start = [], [], 0
        for x in node.inputs:
            size = math.prod(x.shape[first:])
            link = self.links.get(x) or self.stream(x, x.channels)
            blocks.append(self.adapt(self.regroup(link, size), size))
            places.append(start + np.arange(size).reshape(1, *(1,) * first, *x.shape[first:]))
            start += size
        picks, y = node.op.evaluate(*places).ravel(), node.output
        block = Link(blocks[0].rows, len(picks), len(picks), y.bounds.overall)
        return self.regroup(self.add(Shuffle(self.label, blocks, block, picks)), y.channels)

    def concat(self, node: Node, axis: int) -> Link:
        y = node.output
        lanes = self.lanes(y.size, math.gcd(*(x.channels for x in node.inputs)))
        if y.size // lanes > self.interval:
            return self.shuffle(node, axis)
        runs = [math.prod(x.shape[axis:]) // lanes for x in node.inputs]
        parts = [self.stream(x, lanes) for x in node.inputs]
        return self.add(Interleave(self.label, parts, Link.of(y, lanes), runs))


def build_network(graph: Graph, interval: int) -> Network:
    """`interval` must be no less than any tensor's number of rows."""
    return _Builder(graph, interval).network
