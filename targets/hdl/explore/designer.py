"""Makes the cheapest design in which each node keeps a given pace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hwexport.errors import InputError
from hwexport.ir.cost import macs, product_bits
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.reductions import Conv, MatMul, Pool
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.dataflow.folds import Folding, LoopNest
from hwexport.targets.hdl.dataflow.latency import latency
from hwexport.targets.hdl.dataflow.loops import Previous, opened
from hwexport.targets.hdl.dataflow.lowering import NodeChoice, StageLowering, folded_constants
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stages.matrices import MatrixFold
from hwexport.targets.hdl.dataflow.timing import cut_ready_paths, schedule
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.placement import likely_costs, place_memories
from hwexport.targets.hdl.request import Request

_LANE_PRICE = 2.5
"""In LUTs, for each partial product of each multiplier. It keeps idle ones out of a design, which
would look free where they share a DSP."""
_FOLDINGS_TRIED = 20
_FOLDINGS_IN_FABRIC = 3
_NARROW_PRODUCT = 30
"""Up to so many partial products, a multiplier in LUTs may be cheaper even with DSPs to spare."""
_RETRIES = 3

Paces = Mapping[Value, int]
"""The cycles a sample for the inputs and the layers' results. What follows each keeps up."""


@dataclass(frozen=True)
class Design:
    network: Network
    interval: int
    paces: Paces

    @cached_property
    def latency(self) -> int:
        return latency(self.network)

    @property
    def multipliers(self) -> int:
        return sum(stage.multipliers for stage in self.network.stages)

    @cached_property
    def cost(self) -> Cost:
        return Cost.total(stage.cost for stage in self.network.stages)


@dataclass(frozen=True)
class _Option:
    choice: NodeChoice
    cost: Cost
    surcharge: float


class Designer:
    """It remembers what each choice for each node costs, since a search asks again and again."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self.given = graph
        (graph, self.loops) = opened(graph)
        self.graph = graph
        self.request = request
        self.budget = Budget(request.fabric.family, request.part)
        self._constants = folded_constants(graph)
        self.nodes = [node for node in graph.nodes if node.output not in self._constants]
        windows = (LoopNest(node) for node in self.nodes if isinstance(node.op, Conv | Pool))
        self.layers = {x.node: x for x in windows if isinstance(x.op, Conv) or not x.covers}
        self.partial_products = {node: product_bits(node) for node in self.nodes}
        self._priced: dict[object, list[tuple[Cost, float]]] = {}
        self._foldings: dict[tuple[Node, int], list[Folding]] = {}

    def uniform(self, pace: int, turns: Sequence[int] = ()) -> dict[Value, int]:
        """A loop's stages wait for each other, so `turns` gives them cycles a step of their own."""
        layers = (node.output for node in self.nodes if macs(node))
        paces = dict.fromkeys((*self.graph.inputs, *layers), pace)
        for loop, turn in zip(self.loops, turns or [x.turn_for(pace) for x in self.loops]):
            own = (
                node.output for node in loop.nodes if macs(node) or isinstance(node.op, Previous)
            )
            paces |= dict.fromkeys(own, loop.steps * turn)
        return paces

    def _spread(self, paces: Paces) -> dict[Value, int]:
        """A pace for every value."""
        slowest = max(paces.values(), default=1)
        every = {**dict.fromkeys(self._constants, slowest), **paces}
        for node in self.nodes:
            pace = paces.get(node.output) or min(every[x] for x in node.inputs)
            pace = self.request.chosen(node, "ii") or pace
            every[node.output] = max(pace, *(x.rows for x in (*node.inputs, node.output)))
        return every

    def foldings(self, node: Node, pace: int) -> list[Folding]:
        if (node, pace) not in self._foldings:
            keys = "output_lanes", "input_lanes"
            pins = [
                self.request.chosen(node, k) if isinstance(node.op, Conv) else None for k in keys
            ]
            if not (found := self.layers[node].foldings(pace, *pins)):
                whole = self.layers[node].whole
                given = " and ".join(f"{k} = {n}" for k, n in zip(keys, pins) if n)
                raise InputError(
                    f"The layer {node.label!r} cannot have {given}. It has {whole.groups} group(s) "
                    f"of {whole.outputs} output(s), each from {whole.taps} tap(s) of "
                    f"{whole.inputs} input(s). With several groups, lanes must divide a group or "
                    "hold whole ones."
                )
            self._foldings[node, pace] = found
        return self._foldings[node, pace]

    def multipliers(self, paces: Paces) -> int:
        """The fewest that could keep the paces."""
        every = self._spread(paces)
        return sum(self._fewest(node, every[node.output]) for node in self.nodes if macs(node))

    def _fewest(self, node: Node, pace: int) -> int:
        if isinstance(node.op, MatMul):
            return MatrixFold.of(node, pace).size
        return self.foldings(node, pace)[0].lanes.size

    def _price(self, node: Node, choice: NodeChoice, paces: Paces) -> list[_Option]:
        """With the adapters around it."""
        trial = StageLowering(self.request.fabric, self._constants, self.layers, rough=True)
        ends = []
        for x in (*node.inputs, node.output):
            trial.pace = paces[x]
            ends.append((trial.lanes(x.size, x.channels), x.size <= choice.pace))
        folding = (
            MatrixFold.of(node, choice.pace) if isinstance(node.op, MatMul) else choice.folding
        )
        key = node, folding, choice.dsp, *ends
        if key not in self._priced:
            trial.ports(tuple(x for x in node.inputs if x not in self._constants), paces, True)
            trial.lower(node, choice)
            trial.plain(node.output)
            stages = trial.network.stages
            surcharge = (
                _LANE_PRICE * self.partial_products[node] * sum(s.multipliers for s in stages)
            )
            costs = likely_costs(stages, self.request, node, self.budget.prices)
            self._priced[key] = [(cost, surcharge) for cost in costs]
        return [_Option(choice, *priced) for priced in self._priced[key]]

    def _options(self, node: Node, paces: Paces, thrifty: bool) -> Iterator[_Option]:
        """`thrifty` adds those that take more LUTs to save DSPs."""
        pace = paces[node.output]
        place = self.request.chosen(node, "multipliers")
        no_dsp = place == "fabric" or (place is None and not self.budget.limits.dsp)
        choices = [NodeChoice(pace, None, 0 if no_dsp else 1)]
        if node in self.layers:
            foldings = self.foldings(node, pace)[:_FOLDINGS_TRIED]
            limit = 1.3 * foldings[0].lanes.size + 1
            choices = [replace(choices[0], folding=f) for f in foldings if f.lanes.size <= limit]
        options = [option for choice in choices for option in self._price(node, choice, paces)]
        yield from options
        if place is not None or no_dsp:
            return
        for choice in choices if macs(node) else ():
            if choice.folding and choice.folding.lanes == self.layers[node].loops(choice.folding):
                yield from self._price(node, replace(choice, dsp=0), paces)  # an adder graph
        narrow = 0 < self.partial_products[node] <= _NARROW_PRODUCT
        if narrow or (thrifty and options[0].cost.dsp):
            options.sort(key=lambda x: x.cost.price(self.budget.prices) + x.surcharge)
            best = list(dict.fromkeys(x.choice for x in options))
            for choice in best if narrow and not thrifty else best[:_FOLDINGS_IN_FABRIC]:
                for share in (0, 0.25, 0.5, 0.75) if thrifty and choice.folding else (0,):
                    yield from self._price(node, replace(choice, dsp=share), paces)

    def _choose(self, paces: Paces, fixed: Cost) -> tuple[dict[Node, NodeChoice], Cost]:
        nodes = [node for node in self.nodes if not node.op.has(Trait.MOVEMENT)]
        for thrifty in False, True:
            options = [list(self._options(node, paces, thrifty)) for node in nodes]
            pieces = [[(x.cost, x.surcharge) for x in own] for own in options]
            picked = self.budget.pick(pieces, fixed)
            chosen = {node: own[index] for node, own, index in zip(nodes, options, picked)}
            cost = Cost.total(option.cost for option in chosen.values())
            if "dsp" not in self.budget.short(cost + fixed):
                break
        choices = {
            n: chosen[n].choice if n in chosen else NodeChoice(paces[n.output]) for n in self.nodes
        }
        return choices, cost

    def guess(self, paces: Paces) -> Cost:
        """The cost before buffers are sized, which is much quicker than a design."""
        return self._choose(self._spread(paces), Cost())[1]

    def design(self, paces: Paces) -> Design:
        """One that fits the part if it can find one, and otherwise the nearest."""
        every = self._spread(paces)
        unseen = Cost()
        previous: dict[Node, NodeChoice] | None = None
        for _ in range(_RETRIES):
            choices, guessed = self._choose(every, unseen)
            if choices == previous:
                break
            lowering = StageLowering(self.request.fabric, self._constants, self.layers)
            network = lowering.lower_graph(self.graph, every, choices, self.loops)
            interval = schedule(network)
            cut_ready_paths(network)
            place_memories(network, self.request, self.budget)
            design = Design(network, interval, paces)
            previous = choices
            if not self.budget.short(design.cost):
                break
            unseen = design.cost - guessed
        return design
