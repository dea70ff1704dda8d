"""Turns each node into stages, as the planner has chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import divisors
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.reductions import Combine, Conv, MatMul, Pool, Reduce
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.folds import Fold, Folding, LoopNest, dense_walk, window_walk
from hwexport.targets.hdl.dataflow.loops import Feed, Previous, ScanLoop
from hwexport.targets.hdl.dataflow.network import LoopStages, Network, Wiring
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.feedback import Backlog, Feedback
from hwexport.targets.hdl.dataflow.stages.matrices import MatrixFold, MatrixProduct
from hwexport.targets.hdl.dataflow.stages.movement import Interleave, Reorder, Shuffle
from hwexport.targets.hdl.dataflow.stages.pointwise import PointwiseStage
from hwexport.targets.hdl.dataflow.stages.reduction import ReductionStage
from hwexport.targets.hdl.dataflow.stages.window import Convolution, Pooling
from hwexport.targets.hdl.devices.families import Fabric


@dataclass(frozen=True)
class NodeChoice:
    """How one node is built."""

    pace: int
    """The most cycles that it may take for a sample."""
    folding: Folding | None = None
    dsp: float = 1
    """The share of its multipliers that are in DSPs."""


def folded_constants(graph: Graph) -> dict[Value, Array]:
    """The values that no input has a say in."""
    constants: dict[Value, Array] = {}
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            constants[node.output] = node.op.data
        elif all(x in constants for x in node.inputs) and not isinstance(node.op, Previous):
            arrays = (np.broadcast_to(constants[x], (1, *x.shape)) for x in node.inputs)
            constants[node.output] = compact(node.op.evaluate(*arrays)[0])
    return constants


def _output_lanes(count: int, steps: int, wanted: int) -> int:
    """The beat in which `count` results leave within `steps` cycles, as the reader likes it."""
    enough = [n for n in divisors(count) if count // n <= steps]
    return min(enough, key=lambda n: (n != wanted, max(n, wanted) % min(n, wanted) > 0, n))


STAGE_RULES = Rules[Callable[["StageLowering", Node, NodeChoice], StreamType]]("Stage lowering")
"""A rule adds a node's stages and returns its output stream. Scans have been opened before."""


class StageLowering(Wiring):
    """Builds a network node by node. With `approximate`, the stages serve only to price a choice."""

    def __init__(
        self,
        fabric: Fabric,
        constants: Mapping[Value, Array],
        layers: Mapping[Node, LoopNest],
        rough: bool = False,
    ) -> None:
        super().__init__(fabric, 1)
        self.constants = constants
        self.layers = layers
        self.rough = rough
        self.links: dict[Value, StreamType] = {}
        self._returning: dict[Value, StreamType] = {}

    def _constant(self, data: Array, x: Value, lanes: int) -> StreamType:
        """Each reader gets a stream of its own, which is always ready."""
        return self.add(
            PointwiseStage, [], StreamType.of(x, lanes), Node(Constant(data, x.shape), (), (x,), ())
        )

    def stream(self, x: Value, lanes: int) -> StreamType:
        if x in self.constants:
            return self._constant(self.constants[x], x, lanes)
        return self.adapt(self.links[x], lanes)

    def plain(self, x: Value) -> StreamType:
        """With just the lanes that the pace asks for."""
        return self.stream(x, self.lanes(x.size, x.channels))

    def lower(self, node: Node, choice: NodeChoice) -> None:
        self.node = node
        self.pace = choice.pace
        self.links[node.output] = STAGE_RULES[node.op](self, node, choice)

    @STAGE_RULES.rule(Reshape)
    def _reshape(self, node: Node, choice: NodeChoice) -> StreamType:
        return self.regroup(self.links[node.inputs[0]], node.output.channels)

    @STAGE_RULES.rule(Trait.POINTWISE)
    def _pointwise(self, node: Node, choice: NodeChoice) -> StreamType:
        y = node.output
        lanes = self.lanes(y.size, y.channels)
        operands = [self.stream(x, min(lanes, x.channels)) for x in node.inputs]
        return self.add(PointwiseStage, operands, StreamType.of(y, lanes), node, choice.dsp > 0)

    @STAGE_RULES.rule(Feed)
    def _feed(self, node: Node, choice: NodeChoice) -> StreamType:
        back = self._returning[node.inputs[0]]
        self.network.views[back] = self.stream(node.inputs[1], back.lanes)
        return back

    @STAGE_RULES.rule(Previous)
    def _previous(self, node: Node, choice: NodeChoice) -> StreamType:
        """The feedback stream has no source until `_feed` connects it."""
        assert isinstance(node.op, Previous)
        y = node.output
        stages = self.network.stages
        lanes = self.lanes(y.size, y.channels)
        first = self.stream(node.inputs[0], lanes)
        self._returning[y] = back = StreamType.of(node.op.following, lanes)
        held, walk = Backlog.parts(back, self.turns)
        self.add(Backlog, [back], held, walk=walk)
        link = self.add(Feedback, [first, held], StreamType.of(y, lanes), self.turns)
        backlog, feedback = stages[-2:]
        assert isinstance(backlog, Backlog) and isinstance(feedback, Feedback)
        self.network.cells[-1].returns[feedback] = backlog
        return link

    def _loop(self, loop: ScanLoop, choices: Mapping[Node, NodeChoice]) -> None:
        for node in (node for node in loop.nodes if isinstance(node.op, Previous)):
            self.node = node
            self.pace = choices[node].pace
            (first,) = node.inputs
            if first not in self.constants:  # its adapters work once a sample, so they stay outside
                self.stream(first, self.lanes(node.output.size, first.channels))
        self.turns = loop.steps
        start = len(self.network.stages)
        cell = LoopStages(loop.steps)
        self.network.cells.append(cell)
        for node in loop.nodes:
            self.lower(node, choices[node])
        self.turns = 1
        cell.stages = self.network.stages[start:]

    def _gather(self, layer: LoopNest, link: StreamType, lanes: int) -> StreamType:
        """Each patch of a convolution as a row."""
        g = layer.geometry
        pad_value = int(layer.op.pad_value)
        walk = window_walk(g, layer.whole._replace(outputs=1), Fold(1, 1, 1, lanes), pad_value)
        ends = [link.bounds.min, link.bounds.max]
        if walk and walk.borders:
            ends.append(pad_value)
        patches = StreamType(g.pixels, layer.flat.inputs, lanes, Bounds.of(min(ends), max(ends)))
        return self.add(Reorder, [self.adapt(link, lanes)], patches, walk=walk)

    @STAGE_RULES.rule(Conv)
    def _conv(self, node: Node, choice: NodeChoice) -> StreamType:
        return self._window(self.layers[node], choice)

    @STAGE_RULES.rule(Pool)
    def _pool(self, node: Node, choice: NodeChoice) -> StreamType:
        assert isinstance(node.op, Pool)
        if node in self.layers:
            return self._window(self.layers[node], choice)
        y = node.output  # a global pool needs no line buffer
        return self._reduction(node, node.op.kind, node.inputs[0].rows // y.rows, y.channels)

    def _window(self, layer: LoopNest, choice: NodeChoice) -> StreamType:
        folding = choice.folding
        assert folding
        op = layer.op
        g = layer.geometry
        y = layer.node.output
        lanes = folding.lanes
        link = self.regroup(self.links[layer.node.inputs[0]], g.channels)
        whole = layer.loops(folding)
        turns = whole.turns(lanes)
        if folding.gathered:
            link = self._gather(layer, link, folding.gathered)
            walk = dense_walk(g.pixels, turns)
        else:
            walk = window_walk(g, whole, lanes, int(op.pad_value))
        count = lanes.groups * lanes.outputs
        steps = turns.taps * turns.inputs
        inputs = [self.adapt(link, lanes.groups * lanes.inputs)]
        output = StreamType.of(y, _output_lanes(count, steps, self.lanes(y.size, y.channels)))
        if isinstance(op, Pool):
            return self.add(Pooling, inputs, output, whole, lanes, op.kind, walk=walk)
        hard = int(choice.dsp * lanes.taps * lanes.inputs)
        fields = whole, lanes, op.weights, layer.weight_range, hard
        return self.add(Convolution, inputs, output, *fields, walk=walk, rough=self.rough)

    @STAGE_RULES.rule(MatMul)
    def _matmul(self, node: Node, choice: NodeChoice) -> StreamType:
        (a, b) = node.inputs
        y = node.output
        fold = MatrixFold.of(node, self.pace)
        across, down = fold.loops[2:]
        lanes = fold.size
        second = self.plain(b) if lanes > b.channels else self.stream(b, lanes)
        operands = [
            (self.stream(a, fold.terms), dense_walk(a.rows, Fold(1, across, 1, down))),
            (self.adapt(self.regroup(second, max(lanes, b.channels)), lanes), fold.second_walk),
        ]
        repeated = []
        for x, walk in operands:
            if walk:
                replayed = StreamType(a.rows * across * down, x.lanes, x.lanes, x.bounds)
                x = self.add(Reorder, [x], replayed, walk=walk)
            repeated.append(x)
        output = StreamType.of(y, _output_lanes(fold.outputs, down, self.lanes(y.size, y.channels)))
        return self.add(MatrixProduct, repeated, output, fold, choice.dsp > 0)

    @STAGE_RULES.rule(Reduce)
    def _reduce(self, node: Node, choice: NodeChoice) -> StreamType:
        op = node.op
        assert isinstance(op, Reduce)
        shape = node.inputs[0].shape
        return self._reduction(node, op.kind, shape[op.axis], math.prod(shape[op.axis + 1 :]))

    def _reduction(self, node: Node, kind: Combine, length: int, inner: int) -> StreamType:
        link = self.plain(node.inputs[0])
        y = node.output
        if y.channels < link.channels:
            return self.add(ReductionStage, [link], StreamType.of(y, 1), kind, link.planes, 1)
        return self.add(
            ReductionStage, [link], StreamType.of(y, link.lanes), kind, length, inner // link.lanes
        )

    @STAGE_RULES.rule(Transpose, Take)
    def _reorder(self, node: Node, choice: NodeChoice) -> StreamType:
        op = node.op
        assert isinstance(op, Transpose | Take)
        (x,) = node.inputs
        y = node.output
        rank = len(node.output.shape)
        size = max(x.size, y.size)
        if isinstance(op, Take):
            first = op.axis
            in_rows = op.axis < rank - 1
        else:
            first = next((axis for axis in range(rank) if op.axes[axis] != axis), rank)
            in_rows = first == rank or op.axes[-1] == rank - 1
        if not in_rows and size > self.pace:
            return self._shuffle(node, first)
        lanes = self.lanes(size, x.channels) if in_rows else 1
        link = self.stream(x, lanes)
        dims = (*x.shape[:-1], x.channels // lanes)
        offsets = [np.arange(n) * math.prod(dims[axis + 1 :]) for axis, n in enumerate(dims)]
        floors = [table * (axis < first) for axis, table in enumerate(offsets)]
        if isinstance(op, Take):
            floors = list(offsets) if np.all(np.diff(op.indices) > 0) else floors
            offsets[first] = offsets[first][op.indices]
            floors[first] = np.minimum.accumulate(offsets[first][::-1])[::-1]
        elif op.axes:
            offsets, floors = ([tables[axis] for axis in op.axes] for tables in (offsets, floors))
        output = replace(StreamType.of(y, lanes), bounds=link.bounds)
        return self._fitted(
            self.add(Reorder, [link], output, walk=AddressGenerator.of(offsets, floors)), y
        )

    def _fitted(self, link: StreamType, y: Value) -> StreamType:
        """Picking channels can narrow the range, and later stages count on the narrower one."""
        if (link.bounds.min, link.bounds.max) == (y.bounds.min, y.bounds.max):
            return link
        return self.add(Shuffle, [link], StreamType.of(y, link.lanes), np.arange(link.lanes))

    def _shuffle(self, node: Node, first: int) -> StreamType:
        """Hold all axes from `first` on in one beat, where moving them is only wiring."""
        blocks = []
        places = []
        start = 0
        for x in node.inputs:
            size = math.prod(x.shape[first:])
            if x in self.constants:
                data = np.broadcast_to(self.constants[x], x.shape).reshape(-1, size)
                blocks.append(self._constant(data, Value(data.shape, x.bounds.overall), size))
            else:
                blocks.append(self.adapt(self.regroup(self.links[x], size), size))
            places.append(start + np.arange(size).reshape(1, *(1,) * first, *x.shape[first:]))
            start += size
        picks = node.op.evaluate(*places).ravel()
        y = node.output
        block = StreamType(blocks[0].rows, len(picks), len(picks), y.bounds.overall)
        return self.regroup(self.add(Shuffle, blocks, block, picks), y.channels)

    @STAGE_RULES.rule(Concat)
    def _concat(self, node: Node, choice: NodeChoice) -> StreamType:
        assert isinstance(node.op, Concat)
        axis = node.op.axis
        y = node.output
        lanes = self.lanes(y.size, math.gcd(*(x.channels for x in node.inputs)))
        if y.size // lanes > self.pace:
            return self._shuffle(node, axis)
        runs = [math.prod(x.shape[axis:]) // lanes for x in node.inputs]
        parts = [self.stream(x, lanes) for x in node.inputs]
        return self.add(Interleave, parts, StreamType.of(y, lanes), runs)

    def ports(
        self, values: tuple[Value, ...], paces: Mapping[Value, int], inward: bool
    ) -> list[StreamType]:
        self.node = None
        links = []
        for x in values:
            self.pace = paces[x]
            if inward:
                self.links[x] = StreamType.of(x, self.lanes(x.size, x.channels))
            links.append(self.plain(x))
        return links

    def lower_graph(
        self,
        graph: Graph,
        paces: Mapping[Value, int],
        choices: Mapping[Node, NodeChoice],
        loops: Sequence[ScanLoop],
    ) -> Network:
        self.network.inputs = self.ports(graph.inputs, paces, inward=True)
        heads = {loop.nodes[0]: loop for loop in loops}
        for node, choice in choices.items():
            if node in heads:
                self._loop(heads[node], choices)
            elif node.output not in self.links:
                self.lower(node, choice)
        self.network.outputs = self.ports(graph.outputs, paces, inward=False)
        return self.network
