"""Plans the dataflow stages of functions and ports, with adapters to the scratchpad's words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder
from hwexport.targets.hdl.dataflow.port_widths import fit_port_widths
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.dram.engine import Engine
from hwexport.targets.hdl.dram.gateware.scratchpad import READ_CYCLES
from hwexport.targets.hdl.dram.tasks import Function, Task, Tensor, Transfer
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.request import Request

_LANES_SHARE = 8
_MULTIPLIERS_SHARE = 16
"""A function gets this part of the engine's lanes, and of its multipliers."""
_PORT_BITS = 64
"""Without `--port-bits`, a beat has no more bits than this, unless one code has."""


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


class UnitPlanner:
    """Remembers its designs, since engines of different sizes often ask for the same."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._graph = graph
        self._request = request
        self._searches: dict[Graph, IntervalSearch] = {}

    def _search(self, graph: Graph) -> IntervalSearch:
        if graph not in self._searches:
            request = Request(part=self._request.part, clock=self._request.clock)
            self._searches[graph] = IntervalSearch(graph, request)
        return self._searches[graph]

    def _adapters(self, engine: Engine, inner: Sequence[StreamType], inward: bool) -> Network:
        """Between words and the `inner` streams, which they feed if `inward`."""
        builder = NetworkBuilder(self._request.fabric, 1)
        for x in inner:
            builder.ii = x.beats
            lanes = min(engine.lanes, x.channels)
            source = x.with_lanes(lanes if inward else x.lanes)
            builder.network.inputs.append(source)
            builder.network.outputs.append(builder.adapt(source, x.lanes if inward else lanes))
        return builder.network

    def _channels(self, engine: Engine, task: Task) -> Cost:
        """A reader has a FIFO, and a writer an input of the scratchpad's mux."""
        scale = 1 if self._request.fabric.family.lut_inputs == 6 else 2

        def bits(x: Tensor) -> int:
            return min(engine.lanes, x.channels) * engine.bits

        readers = (
            Cost(85 + 0.6 * bits(x), 60 + bits(x) * (x.planes(engine.bits) - 1))
            for x in task.inputs
        )
        writers = (Cost(55 + 0.4 * bits(y) * y.planes(engine.bits), 30) for y in task.outputs)
        total = Cost.total([*readers, *writers])
        return replace(total, lut=total.lut * scale)

    def _words(self, engine: Engine, task: Task) -> int:
        """The cycles of a step at the scratchpad's busier port."""
        if isinstance(task, Function):
            pixels = [[x.rows for x in side] for side in (task.graph.inputs, task.graph.outputs)]
        else:
            pixels = [
                [x.pixels // task.steps for x in side] for side in (task.inputs, task.outputs)
            ]
        sides = zip(pixels, (task.inputs, task.outputs))
        return max(sum(n * engine.pitch(x) for n, x in zip(*side)) for side in sides)

    def _function(self, engine: Engine, task: Function) -> Unit:
        search = self._search(task.graph)
        words = self._words(engine, task)
        lanes = max(engine.lanes // _LANES_SHARE, 1)
        multipliers = max(engine.lanes * engine.columns // _MULTIPLIERS_SHARE, 1)
        products = sum(map(macs, search.nodes))
        least = words, ceil_div(search.largest, lanes), ceil_div(products, multipliers)
        design = search.at(search.lower_bound(max(least)))
        networks = [
            self._adapters(engine, design.network.inputs, inward=True),
            design.network,
            self._adapters(engine, design.network.outputs, inward=False),
        ]
        around = sum(max((x.latency for x in n.stages), default=0) for n in networks[::2])
        first = READ_CYCLES + around + max(design.latency, words)
        return Unit(networks, first, max(design.interval, words), self._channels(engine, task))

    def _port(self, engine: Engine, task: Transfer) -> Unit:
        receives = not task.inputs
        x = (self._graph.inputs if receives else self._graph.outputs)[task.port]
        front: Design | None = None
        if task.front:
            search = self._search(task.front)
            front = search.at(max(search.tallest.rows, self._words(engine, task)))
            lanes = front.network.inputs[0].lanes
        else:
            suitable = (n for n in divisors(x.channels) if n == x.channels or engine.lanes % n == 0)
            most = min(engine.lanes, max(_PORT_BITS // x.bounds.bits, 1))
            lanes = max(n for n in suitable if n <= most)
        stream = StreamType.of(x, lanes)
        side = Network(inputs=[stream]) if receives else Network(outputs=[stream])
        fit_port_widths(side, self._request, stream.beats)
        outer = replace(side, inputs=side.inputs or [stream], outputs=side.outputs or [stream])
        inner = front.network.outputs if front else [stream]
        networks = [
            outer,
            *([front.network] if front else []),
            self._adapters(engine, inner, not receives),
        ]
        beats = max(
            stream.beats,
            outer.inputs[0].beats,
            outer.outputs[0].beats,
            *(s.cycles for s in outer.stages),
        )
        step = max(beats / task.steps, self._words(engine, task), front.interval if front else 0)
        first = round(step) + READ_CYCLES * (not receives)
        return Unit(
            networks if receives else networks[::-1], first, step, self._channels(engine, task)
        )

    def units(self, engine: Engine, tasks: Sequence[Task]) -> dict[Task, Unit]:
        units: dict[Task, Unit] = {}
        for task in tasks:
            if isinstance(task, Function):
                units[task] = self._function(engine, task)
            elif isinstance(task, Transfer):
                units[task] = self._port(engine, task)
        return units
