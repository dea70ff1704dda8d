"""Gives a network's ports the width of `--port-bits`, with width adapters at both of its ends.

The adapters are stages like any other, so the schedule, the latency and the estimate include them.
"""

from dataclasses import replace

from amaranth import hdl

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Wire, at_least, fit, shape_of, split


def element_shape(bounds: Bounds) -> hdl.Shape:
    """A code's field in `tdata`, whose width is a power of two."""
    return hdl.Shape(1 << (bounds.bits - 1).bit_length(), bounds.signed)


def sample_bits(graph: Graph, states: int = 0) -> list[int]:
    """For each input port and then each output port, the bits of one sample in `tdata`."""
    sides = (side[: len(side) - states] for side in (graph.inputs, graph.outputs))
    return [x.size * element_shape(x.bounds).width for side in sides for x in side]


def port_beats(graph: Graph, request: Request) -> int:
    """The fewest beats that a sample can take on its largest port."""
    bits = max(sample_bits(graph, len(request.states)))
    return ceil_div(bits, request.port_bits or bits)


def saturated(field: Wire, bounds: Bounds) -> Wire:
    """An input's field, clamped to `bounds`, since all inner widths rely on the range."""
    least = -(1 << len(field) - 1) if bounds.signed else 0
    most = least + (1 << len(field)) - 1
    code = field
    if most > bounds.max:
        code = hdl.Mux(at_least(field, bounds.max + 1), bounds.max, code)
    if least < bounds.min:
        code = hdl.Mux(at_least(field, bounds.min), code, bounds.min)
    return fit(code, shape_of(bounds))


class Assemble(Stage):
    """Reads a beat's lanes as the pieces of one code, the lowest first. The latency is a cycle."""

    def describe(self, dp: Datapath) -> int:
        bounds = self.output.bounds
        code = None
        dp.resources.add(gate=bounds.bits)
        if dp.logic:
            code = saturated(fit(dp.logic.i[0].payload, element_shape(bounds)), bounds)
        return self.finish(dp, self.joined(dp), [dp.number(bounds.min, bounds.max, code, "code")])


class Disassemble(Stage):
    """Spreads one code over a beat's lanes, the lowest piece first. The latency is a cycle."""

    def describe(self, dp: Datapath) -> int:
        ((code,),) = self.operands(dp)
        word = fit(code.wire, hdl.unsigned(self.output.width)) if dp.logic else None
        bounds = self.output.bounds
        pieces = split(word, shape_of(bounds)) if dp.logic else [None] * self.output.lanes
        return self.finish(
            dp,
            self.joined(dp),
            [dp.number(0, bounds.max, x, f"piece{n}") for n, x in enumerate(pieces)],
        )


def _port_stream(inner: StreamType, port_bits: int) -> StreamType:
    """A sample as one row: of codes, or of their pieces if a code is wider than the port."""
    size = inner.rows * inner.channels
    bits = element_shape(inner.bounds).width
    if bits > port_bits:
        return StreamType(1, size * bits // port_bits, 1, Bounds.of(0, (1 << port_bits) - 1))
    return StreamType(1, size, min(port_bits // bits, size), inner.bounds)


def _inward(builder: NetworkBuilder, inner: StreamType, port_bits: int) -> StreamType:
    port = stream = _port_stream(inner, port_bits)
    size = inner.rows * inner.channels
    if (pieces := port.channels // size) > 1:
        codes = StreamType(1, size, 1, inner.bounds)
        stream = builder.add(Assemble, [builder.adapt(port, pieces)], codes)
    builder.network.views[inner] = builder.adapt(stream, inner.lanes)
    return port


def _outward(builder: NetworkBuilder, inner: StreamType, port_bits: int) -> StreamType:
    port = _port_stream(inner, port_bits)
    size = inner.rows * inner.channels
    stream = builder.view(inner, size)
    if (pieces := port.channels // size) > 1:
        stream = builder.add(Disassemble, [builder.adapt(stream, 1)], replace(port, lanes=pieces))
    return builder.adapt(stream, port.lanes)


def fit_port_widths(network: Network, request: Request, interval: int) -> None:
    """Add the adapters to a network that has not been scheduled yet."""
    if not (bits := request.port_bits):
        return
    front = NetworkBuilder(request.fabric, interval)
    back = NetworkBuilder(request.fabric, interval)
    network.inputs = [_inward(front, inner, bits) for inner in network.inputs]
    network.outputs = [_outward(back, inner, bits) for inner in network.outputs]
    for stage in front.network.stages:
        stage.label = "input"
    network.stages = [*front.network.stages, *network.stages, *back.network.stages]
    network.views |= front.network.views | back.network.views
