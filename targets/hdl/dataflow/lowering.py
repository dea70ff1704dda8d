"""Lowers an integer graph to a network of stages, with the foldings that the planner chose."""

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
from hwexport.ir.parameters import Parameter
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator
from hwexport.targets.hdl.dataflow.folds import (
    Fold,
    Folding,
    LoopNest,
    dense_addresses,
    window_addresses,
)
from hwexport.targets.hdl.dataflow.loops import Feed, Previous, ScanLoop
from hwexport.targets.hdl.dataflow.network import LoopStages, Network, NetworkBuilder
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

    ii: int
    """The initiation interval: the most cycles that the node may take per sample."""
    folding: Folding | None = None
    dsp: float = 1
    """The fraction of its multipliers that are in DSPs."""


class FoldedConstants(dict[Value, Array]):
    """The data of each value that does not depend on an input."""

    def __init__(self) -> None:
        super().__init__()
        self.loaded: set[Value] = set()
        """Those that depend on a parameter."""


def folded_constants(graph: Graph) -> FoldedConstants:
    constants = FoldedConstants()
    for node in graph.nodes:
        is_loaded = node.op.parameters or constants.loaded.intersection(node.inputs)
        if isinstance(node.op, Constant):
            constants[node.output] = node.op.data
        elif all(x in constants for x in node.inputs) and not isinstance(node.op, Previous):
            arrays = (np.broadcast_to(constants[x], (1, *x.shape)) for x in node.inputs)
            data = node.op.evaluate(*arrays)[0]
            constants[node.output] = data if is_loaded else compact(data)
        if is_loaded and node.output in constants:
            constants.loaded.add(node.output)
    return constants


def _output_lanes(count: int, steps: int, wanted: int) -> int:
    """A beat width that sends `count` results within `steps` cycles.

    It prefers `wanted`, the reader's width, and then a multiple or divisor of that.
    """
    enough = [n for n in divisors(count) if count // n <= steps]
    return min(enough, key=lambda n: (n != wanted, max(n, wanted) % min(n, wanted) > 0, n))


STAGE_RULES = Rules[Callable[["StageLowering", Node, NodeChoice], StreamType]]("Stage lowering")
"""A rule adds a node's stages and returns its output stream. `open_scans` removes scans first."""


class StageLowering(NetworkBuilder):
    """Builds a network node by node. `approximate` stages serve only to price a choice."""

    def __init__(
        self,
        fabric: Fabric,
        constants: FoldedConstants,
        layers: Mapping[Node, LoopNest],
        approximate: bool = False,
    ) -> None:
        super().__init__(fabric, 1)
        self.constants = constants
        self.layers = layers
        self.approximate = approximate
        self.streams: dict[Value, StreamType] = {}
        self._returning: dict[Value, StreamType] = {}

    def _constant(self, data: Array, x: Value, lanes: int, loaded: bool) -> StreamType:
        """Each reader gets its own stream of a constant, which never waits for an input."""
        declared = (Parameter("constant", "data", x.bounds.min, x.bounds.max),) if loaded else ()
        node = Node(Constant(data, x.shape, parameters=declared), (), (x,), ())
        return self.add(PointwiseStage, [], StreamType.of(x, lanes), node)

    def stream(self, x: Value, lanes: int) -> StreamType:
        if x in self.constants:
            return self._constant(self.constants[x], x, lanes, x in self.constants.loaded)
        return self.adapt(self.streams[x], lanes)

    def minimal_stream(self, x: Value) -> StreamType:
        """The stream of `x` with the fewest lanes that meet the interval."""
        return self.stream(x, self.lanes(x.size, x.channels))

    def lower(self, node: Node, choice: NodeChoice) -> None:
        self.node = node
        self.ii = choice.ii
        self.streams[node.output] = STAGE_RULES[node.op](self, node, choice)

    @STAGE_RULES.rule(Reshape)
    def _reshape(self, node: Node, choice: NodeChoice) -> StreamType:
        return self.regroup(self.streams[node.inputs[0]], node.output.channels)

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
        held, addresses = Backlog.parts(back, self.trip_count)
        self.add(Backlog, [back], held, addresses=addresses)
        stream = self.add(Feedback, [first, held], StreamType.of(y, lanes), self.trip_count)
        backlog, feedback = stages[-2:]
        assert isinstance(backlog, Backlog) and isinstance(feedback, Feedback)
        self.network.loops[-1].returns[feedback] = backlog
        return stream

    def _loop(self, loop: ScanLoop, choices: Mapping[Node, NodeChoice]) -> None:
        for node in (node for node in loop.nodes if isinstance(node.op, Previous)):
            self.node = node
            self.ii = choices[node].ii
            (first,) = node.inputs
            if first not in self.constants:  # its adapters run once per sample, outside the loop
                self.stream(first, self.lanes(node.output.size, first.channels))
        self.trip_count = loop.steps
        start = len(self.network.stages)
        loop_stages = LoopStages(loop.steps)
        self.network.loops.append(loop_stages)
        for node in loop.nodes:
            self.lower(node, choices[node])
        self.trip_count = 1
        loop_stages.stages = self.network.stages[start:]

    def _gather(self, layer: LoopNest, stream: StreamType, lanes: int) -> StreamType:
        """im2col: a stream with one row for each patch of a convolution."""
        g = layer.geometry
        pad_value = int(layer.op.pad_value)
        addresses = window_addresses(
            g, layer.extents._replace(outputs=1), Fold(1, 1, 1, lanes), pad_value
        )
        ends = [stream.bounds.min, stream.bounds.max]
        if addresses and addresses.borders:
            ends.append(pad_value)
        patches = StreamType(g.pixels, layer.flat.inputs, lanes, Bounds.of(min(ends), max(ends)))
        return self.add(Reorder, [self.adapt(stream, lanes)], patches, addresses=addresses)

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
        stream = self.regroup(self.streams[layer.node.inputs[0]], g.channels)
        extents = layer.loops(folding)
        trips = extents.trips(lanes)
        if folding.gathered:
            stream = self._gather(layer, stream, folding.gathered)
            addresses = dense_addresses(g.pixels, trips)
        else:
            addresses = window_addresses(g, extents, lanes, int(op.pad_value))
        count = lanes.groups * lanes.outputs
        steps = trips.taps * trips.inputs
        inputs = [self.adapt(stream, lanes.groups * lanes.inputs)]
        output = StreamType.of(y, _output_lanes(count, steps, self.lanes(y.size, y.channels)))
        if isinstance(op, Pool):
            return self.add(Pooling, inputs, output, extents, lanes, op.kind, addresses=addresses)
        in_dsps = int(choice.dsp * lanes.taps * lanes.inputs)
        fields = extents, lanes, op.weights, layer.weight_range, in_dsps
        flags = {"approximate": self.approximate, "loaded": bool(op.parameters)}
        return self.add(Convolution, inputs, output, *fields, addresses=addresses, **flags)

    @STAGE_RULES.rule(MatMul)
    def _matmul(self, node: Node, choice: NodeChoice) -> StreamType:
        a, b = node.inputs
        y = node.output
        fold = MatrixFold.of(node, self.ii)
        across, down = fold.loops[2:]
        lanes = fold.size
        second = self.minimal_stream(b) if lanes > b.channels else self.stream(b, lanes)
        operands = [
            (self.stream(a, fold.terms), dense_addresses(a.rows, Fold(1, across, 1, down))),
            (
                self.adapt(self.regroup(second, max(lanes, b.channels)), lanes),
                fold.second_addresses,
            ),
        ]
        repeated = []
        for x, addresses in operands:
            if addresses:
                replayed = StreamType(a.rows * across * down, x.lanes, x.lanes, x.bounds)
                x = self.add(Reorder, [x], replayed, addresses=addresses)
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
        stream = self.minimal_stream(node.inputs[0])
        y = node.output
        if y.channels < stream.channels:
            return self.add(
                ReductionStage, [stream], StreamType.of(y, 1), kind, stream.row_beats, 1
            )
        return self.add(
            ReductionStage,
            [stream],
            StreamType.of(y, stream.lanes),
            kind,
            length,
            inner // stream.lanes,
        )

    @STAGE_RULES.rule(Transpose, Take)
    def _reorder(self, node: Node, choice: NodeChoice) -> StreamType:
        """`first` is the first axis that moves. With `in_rows`, whole rows move unchanged."""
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
        if not in_rows and size > self.ii:
            return self._shuffle(node, first)
        lanes = self.lanes(size, x.channels) if in_rows else 1
        stream = self.stream(x, lanes)
        dims = (*x.shape[:-1], x.channels // lanes)
        offsets = [np.arange(n) * math.prod(dims[axis + 1 :]) for axis, n in enumerate(dims)]
        floors = [table * (axis < first) for axis, table in enumerate(offsets)]
        if isinstance(op, Take):
            floors = list(offsets) if np.all(np.diff(op.indices) > 0) else floors
            offsets[first] = offsets[first][op.indices]
            floors[first] = np.minimum.accumulate(offsets[first][::-1])[::-1]
        elif op.axes:
            offsets, floors = ([tables[axis] for axis in op.axes] for tables in (offsets, floors))
        output = replace(StreamType.of(y, lanes), bounds=stream.bounds)
        return self._fitted(
            self.add(Reorder, [stream], output, addresses=AddressGenerator.of(offsets, floors)), y
        )

    def _fitted(self, stream: StreamType, y: Value) -> StreamType:
        """Narrow a stream to the range of `y`, which can shrink when channels are dropped."""
        if (stream.bounds.min, stream.bounds.max) == (y.bounds.min, y.bounds.max):
            return stream
        return self.add(Shuffle, [stream], StreamType.of(y, stream.lanes), np.arange(stream.lanes))

    def _shuffle(self, node: Node, first: int) -> StreamType:
        """Put all axes from `first` on into one beat, so that moving elements is only wiring."""
        blocks = []
        places = []
        start = 0
        for x in node.inputs:
            size = math.prod(x.shape[first:])
            if x in self.constants:
                data = np.broadcast_to(self.constants[x], x.shape).reshape(-1, size)
                block_value = Value(data.shape, x.bounds.overall)
                blocks.append(self._constant(data, block_value, size, x in self.constants.loaded))
            else:
                blocks.append(self.adapt(self.regroup(self.streams[x], size), size))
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
        if y.size // lanes > self.ii:
            return self._shuffle(node, axis)
        runs = [math.prod(x.shape[axis:]) // lanes for x in node.inputs]
        parts = [self.stream(x, lanes) for x in node.inputs]
        return self.add(Interleave, parts, StreamType.of(y, lanes), runs)

    def ports(
        self, values: tuple[Value, ...], intervals: Mapping[Value, int], inward: bool
    ) -> list[StreamType]:
        """The streams of a graph's inputs, if `inward`, or else of its outputs."""
        self.node = None
        streams = []
        for x in values:
            self.ii = intervals[x]
            if inward:
                self.streams[x] = StreamType.of(x, self.lanes(x.size, x.channels))
            streams.append(self.minimal_stream(x))
        return streams

    def lower_graph(
        self,
        graph: Graph,
        intervals: Mapping[Value, int],
        choices: Mapping[Node, NodeChoice],
        loops: Sequence[ScanLoop],
    ) -> Network:
        self.network.inputs = self.ports(graph.inputs, intervals, inward=True)
        heads = {loop.nodes[0]: loop for loop in loops}
        for node, choice in choices.items():
            if node in heads:
                self._loop(heads[node], choices)
            elif node.output not in self.streams:
                self.lower(node, choice)
        self.network.outputs = self.ports(graph.outputs, intervals, inward=False)
        return self.network
