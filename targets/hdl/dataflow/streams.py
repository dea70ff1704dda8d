"""Keeps the stream of each value while a graph is lowered, and serves it in any shape of beat."""

from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.parameters import Parameter
from hwexport.targets.hdl.dataflow.beats import BeatShape, beat_shape
from hwexport.targets.hdl.dataflow.loops import Previous
from hwexport.targets.hdl.dataflow.network import NetworkBuilder
from hwexport.targets.hdl.dataflow.port_widths import element_shape
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.movement import LineFill
from hwexport.targets.hdl.dataflow.stages.pointwise import PointwiseStage
from hwexport.targets.hdl.devices.families import Fabric

_WIDE_PORT = 128
"""Up to this many lanes, a port's beats divide its sample, however much wider that makes them."""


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


def shaped_like(x: Value, shape: BeatShape) -> StreamType:
    return StreamType(x.size // shape.channels, *shape, x.bounds.overall)


class ValueStreams(NetworkBuilder):
    def __init__(self, fabric: Fabric, constants: FoldedConstants) -> None:
        super().__init__(fabric, 1)
        self.constants = constants
        self.streams: dict[Value, StreamType] = {}
        """Each value's stream as its source gives it. Its rows need not be the value's."""

    def shaped(self, x: Value, shape: BeatShape) -> StreamType:
        """Each reader gets its own stream of a constant, which never waits for an input."""
        if x not in self.constants:
            return self.recut(self.streams[x], *shape)
        data = self.constants[x]
        is_loaded = x in self.constants.loaded
        declared = (Parameter("constant", "data", x.bounds.min, x.bounds.max),) if is_loaded else ()
        node = Node(Constant(data, x.shape, parameters=declared), (), (x,), ())
        return self.add(PointwiseStage, [], shaped_like(x, shape), node)

    def stream(self, x: Value, lanes: int) -> StreamType:
        """`x` row by row."""
        return self.shaped(x, BeatShape(x.channels, lanes))

    def minimal_stream(self, x: Value) -> StreamType:
        """`x` row by row, with the fewest lanes that divide a row and meet the interval."""
        return self.stream(x, self.lanes(x.size, x.channels))

    def is_wide(self, *values: Value) -> bool:
        """Whether one row a cycle is too slow for any of them."""
        return any(x.rows > self.ii for x in values)

    def natural_shape(self, x: Value) -> BeatShape:
        return beat_shape(x.shape, self.ii)

    def is_regular(self, x: Value) -> bool:
        """Whether `minimal_stream` is a good stream for `x`."""
        return self.natural_shape(x) == (x.channels, self.lanes(x.size, x.channels))

    def port_shape(self, x: Value) -> BeatShape:
        """A port's beats divide its sample, or else are a power of two wide, for `tkeep`."""
        channels, lanes = self.natural_shape(x)
        if channels % lanes == 0:
            return BeatShape(channels, lanes)
        channels = x.size if self.is_wide(x) else channels
        even = self.lanes(x.size, channels)
        dense = max(1 << (lanes - 1).bit_length(), 8 // element_shape(x.bounds).width)
        if even > max(_WIDE_PORT, 2 * dense):
            return BeatShape(x.size, dense)
        return BeatShape(channels, even)

    def filled(self, stream: StreamType, value: int) -> StreamType:
        """The stream with `value` in the unused lanes of a ragged line."""
        if stream.channels % stream.lanes == 0:
            return stream
        bounds = Bounds.around(stream.bounds.min, stream.bounds.max, value)
        return self.add(LineFill, [stream], replace(stream, bounds=bounds), value)
