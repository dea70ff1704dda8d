"""Lowers an integer graph to a network of stages, with the foldings that the planner chose."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import divisors
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.reductions import Combine, Conv, MatMul, Pool, Reduce
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.dataflow.beats import BeatShape, beat_shape, count_per_beat
from hwexport.targets.hdl.dataflow.folds import (
    Fold,
    Folding,
    LoopNest,
    dense_addresses,
    window_addresses,
)
from hwexport.targets.hdl.dataflow.loops import Feed, Previous, ScanLoop
from hwexport.targets.hdl.dataflow.moves import lower_concat, lower_reordering
from hwexport.targets.hdl.dataflow.network import LoopStages, Network
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.feedback import Backlog, Feedback
from hwexport.targets.hdl.dataflow.stages.matrices import MatrixFold, MatrixProduct, MatrixRows
from hwexport.targets.hdl.dataflow.stages.movement import Reorder
from hwexport.targets.hdl.dataflow.stages.pointwise import PointwiseStage
from hwexport.targets.hdl.dataflow.stages.reduction import ReductionStage
from hwexport.targets.hdl.dataflow.stages.tiled import AdderGraphStage, TiledPooling
from hwexport.targets.hdl.dataflow.stages.window import Convolution, Pooling
from hwexport.targets.hdl.dataflow.streams import FoldedConstants, ValueStreams, shaped_like
from hwexport.targets.hdl.dataflow.tiles import Tiling
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.unrolled.layer import UnrolledLayer


class TileChoice(NamedTuple):
    """A window that computes a tile of pixels at once. A convolution has an adder graph for it."""

    tiling: Tiling
    layer: UnrolledLayer | None = None


@dataclass(frozen=True)
class NodeChoice:
    """How one node is built."""

    ii: int
    """The initiation interval: the most cycles that the node may take per sample."""
    folding: Folding | None = None
    dsp: float = 1
    """The fraction of its multipliers that are in DSPs."""
    tile: TileChoice | None = None
    """In place of a folding."""

    @property
    def fused(self) -> Node | None:
        """The rescale after the node, if it is built as a part of it."""
        return self.tile.layer.rescale if self.tile and self.tile.layer else None


def _output_lanes(count: int, steps: int, wanted: int) -> int:
    """A beat width that sends `count` results within `steps` cycles.

    It prefers `wanted`, the reader's width, and then a multiple or divisor of that.
    """
    enough = [n for n in divisors(count) if count // n <= steps]
    return min(enough, key=lambda n: (n != wanted, max(n, wanted) % min(n, wanted) > 0, n))


STAGE_RULES = Rules[Callable[["StageLowering", Node, NodeChoice], StreamType]]("Stage lowering")
"""A rule adds a node's stages and returns its output stream. `open_scans` removes scans first."""


class StageLowering(ValueStreams):
    """Builds a network node by node. `approximate` stages serve only to price a choice."""

    def __init__(
        self,
        fabric: Fabric,
        constants: FoldedConstants,
        layers: Mapping[Node, LoopNest],
        approximate: bool = False,
    ) -> None:
        super().__init__(fabric, constants)
        self.layers = layers
        self.approximate = approximate
        self._returning: dict[Value, StreamType] = {}

    def lower(self, node: Node, choice: NodeChoice) -> None:
        self.node = node
        self.ii = choice.ii
        self.streams[(choice.fused or node).output] = STAGE_RULES[node.op](self, node, choice)

    @STAGE_RULES.rule(Reshape)
    def _reshape(self, node: Node, choice: NodeChoice) -> StreamType:
        (x,) = node.inputs
        if self.is_regular(x) and self.is_regular(node.output):
            return self.regroup(self.streams[x], node.output.channels)
        return self.streams[x]  # its readers choose their own beats

    def _pointwise_shape(self, node: Node) -> BeatShape:
        """Where there is a choice, it is the shape in which an operand comes anyway."""
        y = node.output
        natural = self.natural_shape(y)
        given = (self.streams.get(x) for x in node.inputs if x.size == y.size)
        for x in filter(None, given) if not self.is_regular(y) else ():
            has_rows = x.channels % y.channels == x.lanes % y.channels == 0
            is_apt = x.beats <= self.ii and x.lanes < 2 * natural.lanes
            if is_apt and (has_rows or x.channels == y.channels):
                return BeatShape(x.channels, x.lanes)
        return natural

    @STAGE_RULES.rule(Trait.POINTWISE)
    def _pointwise(self, node: Node, choice: NodeChoice) -> StreamType:
        y = node.output
        shape = self._pointwise_shape(node)
        # An operand of one channel has one element for each row of the result.
        per_row = BeatShape(*(max(n // y.channels, 1) for n in shape))
        operands = [self.shaped(x, shape if x.size == y.size else per_row) for x in node.inputs]
        return self.add(PointwiseStage, operands, shaped_like(y, shape), node, choice.dsp > 0)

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

    def _tiled(self, node: Node, tiling: Tiling, layer: UnrolledLayer | None) -> StreamType:
        op = node.op
        assert isinstance(op, Conv | Pool)
        pad_value = int(op.pad_value)
        stream = self.shaped(node.inputs[0], tiling.input_shape)
        inputs = [self.filled(stream, pad_value) if tiling.reads_past_line else stream]
        shape = tiling.output_shape(node.output.channels)
        addresses = tiling.addresses(layer.digits if layer else 1, pad_value)
        if isinstance(op, Pool):
            fields = shaped_like(node.output, shape), tiling, pad_value, op.kind
            return self.add(TiledPooling, inputs, *fields, addresses=addresses)
        assert layer
        sums = shaped_like(layer.finish.inputs[0] if layer.finish else layer.result, shape)
        named = {"addresses": addresses, "approximate": self.approximate}
        self.add(AdderGraphStage, inputs, sums, tiling, pad_value, layer, **named)
        if not layer.finish:
            return sums
        return self.add(PointwiseStage, [sums], shaped_like(layer.result, shape), layer.finish)

    def _window(self, layer: LoopNest, choice: NodeChoice) -> StreamType:
        if choice.tile:
            return self._tiled(layer.node, *choice.tile)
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

    def _matrix_rows(self, node: Node, choice: NodeChoice) -> StreamType:
        a, b = node.inputs
        y = node.output
        height = y.shape[-2]
        matrices = y.rows // height
        if matrices > self.ii:
            count = count_per_beat(matrices, self.ii, y.size // matrices)
            shapes = [BeatShape(x.size, x.size // matrices * count) for x in (a, b, y)]
        else:
            count = count_per_beat(height, self.ii // matrices, y.size // height)
            rows = count, b.shape[-2], count
            shapes = [
                BeatShape(x.size // matrices, n * x.channels) for x, n in zip((a, b, y), rows)
            ]
        operands = list(map(self.shaped, node.inputs, shapes))
        return self.add(MatrixRows, operands, shaped_like(y, shapes[2]), node, choice.dsp > 0)

    @STAGE_RULES.rule(MatMul)
    def _matmul(self, node: Node, choice: NodeChoice) -> StreamType:
        a, b = node.inputs
        y = node.output
        if self.is_wide(a, b, y):
            return self._matrix_rows(node, choice)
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

    def _wide_reduction(self, node: Node, kind: Combine, length: int, inner: int) -> StreamType:
        """A beat holds part of one term, several terms, or all terms of several results."""
        (x,) = node.inputs
        y = node.output
        outer = y.size // inner
        shape = beat_shape((outer, length, inner), self.ii)
        stream = self.shaped(x, shape)
        if outer * length <= self.ii:
            return self.add(
                ReductionStage, [stream], shaped_like(y, shape), kind, length, stream.row_beats
            )
        if outer <= self.ii:
            stream = self.filled(stream, 0 if kind == "sum" else stream.bounds.min)
            output = shaped_like(y, BeatShape(inner, inner))
            return self.add(ReductionStage, [stream], output, kind, stream.row_beats, 1, inner)
        output = shaped_like(y, BeatShape(y.size, shape.lanes // length))
        return self.add(ReductionStage, [stream], output, kind, 1, 1, inner)

    def _reduction(self, node: Node, kind: Combine, length: int, inner: int) -> StreamType:
        if not self.is_regular(node.inputs[0]):
            return self._wide_reduction(node, kind, length, inner)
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
        return lower_reordering(self, node)

    @STAGE_RULES.rule(Concat)
    def _concat(self, node: Node, choice: NodeChoice) -> StreamType:
        return lower_concat(self, node)

    def ports(
        self, values: tuple[Value, ...], intervals: Mapping[Value, int], inward: bool
    ) -> list[StreamType]:
        """The streams of a graph's inputs, if `inward`, or else of its outputs."""
        self.node = None
        streams = []
        for x in values:
            self.ii = intervals[x]
            shape = self.port_shape(x)
            if inward:
                self.streams[x] = shaped_like(x, shape)
            streams.append(self.shaped(x, shape))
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
