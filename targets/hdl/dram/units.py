"""Plans the dataflow stages of functions and ports, with adapters to the scratchpad's words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Graph, Node
from hwexport.ir.ops.movement import Transpose
from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder
from hwexport.targets.hdl.dataflow.port_widths import fit_port_widths
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.timing import schedule
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.scratchpad import READ_CYCLES
from hwexport.targets.hdl.dram.tasks import FunctionTask, StoredTensor, Task, Transfer
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.placement import place_memories
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.request import Request

_TIME_SHARE = 0.2
"""The functions are sized to take about this part of the engine's cycles, all together."""
_PORT_BITS = 64
"""Without `--port-bits`, a beat has no more bits than this, unless one code has."""


class Pace(NamedTuple):
    """The elements and the products that each function handles in a cycle."""

    lanes: int
    multipliers: int


@dataclass(frozen=True)
class Unit:
    networks: list[Network]
    """Each feeds the next."""
    first_cycles: int
    """What a command of one step takes."""
    step_cycles: float
    channels: Cost

    def cycles(self, steps: int) -> float:
        return self.first_cycles + (steps - 1) * self.step_cycles

    @cached_property
    def cost(self) -> Cost:
        return sum((x.cost for network in self.networks for x in network.stages), self.channels)


def _words(engine: SharedEngine, task: Task) -> int:
    """The cycles of a step at the scratchpad's busier port."""
    pixels = [[x.pixels // task.steps for x in side] for side in (task.inputs, task.outputs)]
    if isinstance(task, FunctionTask):
        pixels[0] = [x.rows for x in task.graph.inputs]
    sides = zip(pixels, (task.inputs, task.outputs))
    return max(sum(n * engine.pitch(x) for n, x in zip(*side)) for side in sides)


def _serial_cycles(node: Node) -> int:
    """A transpose that moves the channels would need its whole tensor in registers to be faster."""
    last = (len(node.output.shape) - 1,)
    return node.output.size * (isinstance(node.op, Transpose) and node.op.axes[-1:] != last)


class UnitPlanner:
    """Remembers its designs, since engines of different sizes often ask for the same."""

    def __init__(self, graph: Graph, tasks: Sequence[Task], request: Request) -> None:
        self._graph = graph
        self._request = request
        self._tasks = [x for x in tasks if isinstance(x, FunctionTask | Transfer)]
        plain = Request(part=request.part, clock=request.clock, shares_multipliers=False)
        graphs = {x: x.graph if isinstance(x, FunctionTask) else x.front for x in self._tasks}
        self._searches = {x: IntervalSearch(own, plain) for x, own in graphs.items() if own}

    def paces(self, engine: SharedEngine) -> list[Pace]:
        """One that suits the engine, and then slower ones for when that does not fit."""
        cycles = _TIME_SHARE * sum(mapping.cycles for mapping in engine.mappings.values())
        own = [
            (x.steps, search) for x, search in self._searches.items() if isinstance(x, FunctionTask)
        ]
        elements = sum(steps * search.largest for steps, search in own)
        products = sum(steps * macs(node) for steps, search in own for node in search.nodes)
        lanes, multipliers = (1 << int(n / cycles).bit_length() for n in (elements, products))
        lanes = min(lanes, engine.lanes // 2)
        multipliers = min(multipliers, engine.lanes * engine.columns // 8)
        paces = (Pace(max(lanes // n, 1), max(multipliers // n, 1)) for n in (1, 4))
        return list(dict.fromkeys(paces))

    def _buffered(self, network: Network) -> Network:
        """Two adapters in a row can need a FIFO between them to keep their rate."""
        if network.stages:
            schedule(network)
            place_memories(network, self._request, Budget(self._request.fabric.family, None))
        return network

    def _adapters(
        self,
        engine: SharedEngine,
        inner: Sequence[StreamType],
        tensors: Sequence[StoredTensor],
        inward: bool,
    ) -> Network:
        """Between the words of `tensors` and the `inner` streams, which they feed if `inward`.

        Each pixel starts on a new word, but a stream of an awkward length is all one row.
        """
        builder = NetworkBuilder(self._request.fabric, 1)
        for x, tensor in zip(inner, tensors, strict=True):
            builder.ii = x.beats
            channels = tensor.channels
            rows = x.rows * x.channels // channels
            words = StreamType(rows, channels, min(engine.lanes, channels), x.bounds)
            source, sink = (words, x) if inward else (replace(x), words)
            builder.network.inputs.append(source)
            builder.network.outputs.append(builder.recut(source, sink.channels, sink.lanes))
        return self._buffered(builder.network)

    def _channels(self, engine: SharedEngine, task: Task) -> Cost:
        """A reader has a FIFO, and a writer an input of the scratchpad's mux."""
        total = Cost()
        for x in task.inputs:
            bits = min(engine.lanes, x.channels) * engine.bits
            total += Cost(85 + 0.6 * bits, 60 + bits * (x.planes(engine.bits) - 1))
        for y in task.outputs:
            bits = min(engine.lanes, y.channels) * engine.bits
            total += Cost(55 + 0.4 * bits * y.planes(engine.bits), 30)
        return total + Cost(total.lut * (self._request.fabric.family.lut_inputs < 6))

    def _function(self, engine: SharedEngine, task: FunctionTask, pace: Pace) -> Unit:
        search = self._searches[task]
        words = _words(engine, task)
        products = sum(map(macs, search.nodes))
        least = words, ceil_div(search.largest, pace.lanes), ceil_div(products, pace.multipliers)
        design = search.at(search.lower_bound(max(*least, *map(_serial_cycles, search.nodes))))
        networks = [
            self._adapters(engine, design.network.inputs, task.inputs, inward=True),
            design.network,
            self._adapters(engine, design.network.outputs, task.outputs, inward=False),
        ]
        around = sum(max((x.latency for x in n.stages), default=0) for n in networks[::2])
        first = READ_CYCLES + around + max(design.latency, design.interval, words)
        return Unit(networks, first, max(design.interval, words), self._channels(engine, task))

    def _port(self, engine: SharedEngine, task: Transfer) -> Unit:
        receives = not task.inputs
        x = (self._graph.inputs if receives else self._graph.outputs)[task.port]
        step: float = _words(engine, task)
        fronts = []
        if search := self._searches.get(task):
            design = search.at(max(search.tallest.rows, int(step)))
            fronts.append(design.network)
            step = max(step, design.interval)
            lanes = design.network.inputs[0].lanes
        else:
            suitable = (n for n in divisors(x.channels) if n == x.channels or engine.lanes % n == 0)
            most = min(engine.lanes, max(_PORT_BITS // x.bounds.bits, 1))
            lanes = max(n for n in suitable if n <= most)
        stream = StreamType.of(x, lanes)
        outer = Network(inputs=[stream]) if receives else Network(outputs=[stream])
        fit_port_widths(outer, self._request, stream.beats)
        outer = replace(outer, inputs=outer.inputs or [stream], outputs=outer.outputs or [stream])
        inner = fronts[0].outputs if fronts else [stream]
        adapters = self._adapters(engine, inner, [*task.inputs, *task.outputs], not receives)
        networks = [self._buffered(outer), *fronts, adapters]
        step = max(
            step, *(n / task.steps for n in (stream.beats, *(s.cycles for s in outer.stages)))
        )
        first = round(step) + READ_CYCLES * (not receives)
        channels = self._channels(engine, task)
        return Unit(networks if receives else networks[::-1], first, step, channels)

    def units(self, engine: SharedEngine, pace: Pace) -> dict[Task, Unit]:
        return {
            x: self._function(engine, x, pace)
            if isinstance(x, FunctionTask)
            else self._port(engine, x)
            for x in self._tasks
        }
