"""Unrolls a whole model into one circuit, and pipelines it for the clock or the latency."""

from dataclasses import dataclass
from functools import cached_property

from hwexport.ir.graph import Graph
from hwexport.ir.ops.scan import MAX_STEPS
from hwexport.ir.unrolling import without_scans
from hwexport.progress import working
from hwexport.targets.hdl.adders.circuit import Bits, Circuit
from hwexport.targets.hdl.adders.matrices import DEFAULT_DEPTH_PENALTY
from hwexport.targets.hdl.adders.pipeline import Pipeline, Pipeliner, costs_by_layer
from hwexport.targets.hdl.adders.sums import bits_of
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.rtl.datapath import enable_levels
from hwexport.targets.hdl.unrolled.lowering import Unroller
from hwexport.targets.hdl.unrolled.states import with_recurrences

_HIGH_DEPTH_PENALTY = 0.5
"""For a second attempt, if the first misses the clock at the requested latency."""
_IMBALANCE = 1.45
"""With no --clock, a stage may be this much slower than the optimum, to save registers."""


@dataclass(frozen=True)
class Unrolled:
    inputs: list[StreamType]
    outputs: list[StreamType]
    circuit: Circuit
    results: Bits
    """The bits of all outputs, concatenated."""
    pipeline: Pipeline
    latency: int
    handshake: bool

    @property
    def interval(self) -> int:
        return 1

    @cached_property
    def registers_ready(self) -> bool:
        """Whether it ends in a skid buffer, so that its enables can be registers."""
        fabric = self.circuit.fabric
        loads = Cost.total(self._logic.values()).ff
        levels = enable_levels(fabric, self.latency, len(self.inputs), loads)
        return self.handshake and levels > max(fabric.ready_levels, 1)

    @cached_property
    def _logic(self) -> dict[str, Cost]:
        return costs_by_layer(self.circuit, self.pipeline)

    @cached_property
    def layers(self) -> dict[str, Cost]:
        """The cost of each layer. The ports' registers are under the empty name."""
        costs = self._logic
        taken = sum(len(cell.nets) for cell in self.circuit.cells if cell.kind == "input")
        ports = len({bit for bit in self.results if bit > 1})
        skid = Cost(lut=ports, ff=ports + self.latency) * self.registers_ready
        if self.latency > 1:  # the inputs are registered too
            ports += taken
        return {**costs, "": costs.get("", Cost()) + Cost(ff=ports + self.latency) + skid}

    @property
    def cost(self) -> Cost:
        return Cost.total(self.layers.values())

    @property
    def adders(self) -> int:
        return sum(self.circuit.cells[index].kind == "add" for index in self.pipeline.stage_of)


def unroll(graph: Graph, request: Request) -> Unrolled:
    graph = with_recurrences(without_scans(graph, MAX_STEPS), request.states)
    design = _unroll(graph, request, DEFAULT_DEPTH_PENALTY)
    if request.latency and request.clock and design.pipeline.slowest > request.fabric.logic_ns:
        shallow = _unroll(graph, request, _HIGH_DEPTH_PENALTY)
        return min(design, shallow, key=lambda x: x.pipeline.slowest)
    return design


def _unroll(graph: Graph, request: Request, depth_penalty: float) -> Unrolled:
    unroller = Unroller(
        graph, request.fabric, depth_penalty, dsp=not request.part or request.part.dsp > 0
    )
    with working("Unrolling", len(graph.nodes)) as advance:
        for node in graph.nodes:
            unroller.lower(node)
            advance(1)
    results = tuple(
        bit
        for y in graph.outputs
        for x in unroller.numbers(y).flat
        for bit in bits_of(x, y.bounds.bits)
    )
    timing = Pipeliner(unroller.circuit, results)
    limit = request.fabric.logic_ns
    latency = request.latency or timing.stages_for(limit) + 1
    stages = max(latency - 1, 1)
    if request.latency:
        least = timing.limit_for(stages)
        limit = max(least, limit if request.clock else min(limit, _IMBALANCE * least))
    inputs, outputs = (
        [StreamType(1, x.size, x.size, x.bounds.overall) for x in side]
        for side in (graph.inputs, graph.outputs)
    )
    pipeline = timing.cut(stages, limit)
    return Unrolled(
        inputs, outputs, unroller.circuit, results, pipeline, latency, not request.plain
    )
