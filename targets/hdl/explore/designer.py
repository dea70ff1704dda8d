"""Builds the cheapest folded design in which each node meets a given initiation interval."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hwexport.errors import InputError
from hwexport.ir.cost import macs, product_bits
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.reductions import Conv, MatMul, Pool
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.dataflow.beats import beat_shape
from hwexport.targets.hdl.dataflow.folds import Folding, LoopNest
from hwexport.targets.hdl.dataflow.latency import latency
from hwexport.targets.hdl.dataflow.loader import loader_cost
from hwexport.targets.hdl.dataflow.loops import Previous, open_scans
from hwexport.targets.hdl.dataflow.lowering import NodeChoice, StageLowering
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.plain import fit_plain_ports, timer_cost
from hwexport.targets.hdl.dataflow.port_widths import fit_port_widths
from hwexport.targets.hdl.dataflow.sharing import share_multipliers
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.matrices import MatrixFold
from hwexport.targets.hdl.dataflow.states import close_states, with_line_buffers
from hwexport.targets.hdl.dataflow.streams import folded_constants, shaped_like
from hwexport.targets.hdl.dataflow.timing import cut_ready_paths, schedule
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.placement import likely_costs, place_memories
from hwexport.targets.hdl.explore.tile_choices import TileChoices
from hwexport.targets.hdl.request import Request

_LANE_PRICE = 2.5
"""A surcharge in LUTs for each partial product of each multiplier. Without it, idle multipliers
would look free where they share a DSP."""
_FOLDINGS_TRIED = 20
_FOLDINGS_IN_FABRIC = 3
_NARROW_PRODUCT = 30
"""Up to this many partial products, a LUT multiplier may be cheaper even with DSPs to spare."""
_RETRIES = 3
_SOLVED_WEIGHTS = 1024
_CLOSE_CALL = 1.25
"""An adder graph of few weights is solved before it is chosen, if it seems this close to best."""

Intervals = Mapping[Value, int]
"""Cycles per sample for the inputs and the layers' results. Other nodes follow their operands."""


@dataclass(frozen=True)
class Design:
    network: Network
    interval: int
    intervals: Intervals

    @cached_property
    def latency(self) -> int:
        release = self.network.release
        return release.latency if release else latency(self.network)

    @property
    def multipliers(self) -> int:
        return sum(stage.multipliers for stage in self.network.stages)

    @cached_property
    def cost(self) -> Cost:
        stages = Cost.total(stage.cost for stage in self.network.stages)
        return stages + loader_cost(self.network) + timer_cost(self.network)


@dataclass(frozen=True)
class _Option:
    choice: NodeChoice
    cost: Cost
    surcharge: float
    rescale: NodeChoice | None = None
    """The choice for the rescale after the node, if the two are chosen together."""


class Designer:
    """Caches the cost of each choice for each node, since a search asks for it many times."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self.source_graph = graph
        graph, self.states = with_line_buffers(graph, request.states)
        graph, self.loops = open_scans(graph)
        self.graph = graph
        self.request = request
        self.budget = Budget(request.fabric.family, request.part)
        self._constants = folded_constants(graph)
        self.nodes = [node for node in graph.nodes if node.output not in self._constants]
        windows = (LoopNest(node) for node in self.nodes if isinstance(node.op, Conv | Pool))
        self.layers = {x.node: x for x in windows if isinstance(x.op, Conv) or not x.is_global}
        self.partial_products = {node: product_bits(node) for node in self.nodes}
        self.tiles = TileChoices(graph, self.loops, request)
        self._priced: dict[object, list[tuple[Cost, float]]] = {}
        self._foldings: dict[tuple[Node, int], list[Folding]] = {}

    def uniform(self, ii: int, step_iis: Sequence[int] = ()) -> dict[Value, int]:
        """The same interval for every layer outside feedback loops.

        A loop's stages wait for each other, so they get `step_iis` cycles per scan step instead.
        """
        layers = (node.output for node in self.nodes if macs(node))
        intervals = dict.fromkeys((*self.graph.inputs, *layers), ii)
        for loop, step_ii in zip(self.loops, step_iis or [x.step_ii_for(ii) for x in self.loops]):
            own = (
                node.output for node in loop.nodes if macs(node) or isinstance(node.op, Previous)
            )
            intervals |= dict.fromkeys(own, loop.steps * step_ii)
        return intervals

    def _propagate(self, intervals: Intervals) -> dict[Value, int]:
        """Propagate the intervals to every value."""
        slowest = max(intervals.values(), default=1)
        all_intervals = {**dict.fromkeys(self._constants, slowest), **intervals}
        for node in self.nodes:
            ii = intervals.get(node.output) or min(all_intervals[x] for x in node.inputs)
            ii = self.request.chosen(node, "ii") or ii
            rows = (x.rows for x in (*node.inputs, node.output))
            all_intervals[node.output] = ii if self.tiles.can_be_wide(node) else max(ii, *rows)
        return all_intervals

    def foldings(self, node: Node, ii: int) -> list[Folding]:
        if (node, ii) not in self._foldings:
            keys = "output_lanes", "input_lanes"
            fixed_lanes = [
                self.request.chosen(node, k) if isinstance(node.op, Conv) else None for k in keys
            ]
            if not (found := self.layers[node].foldings(ii, *fixed_lanes)):
                extents = self.layers[node].extents
                given = " and ".join(f"{k} = {n}" for k, n in zip(keys, fixed_lanes) if n)
                raise InputError(
                    f"The layer {node.label!r} cannot have {given}. It has {extents.groups} "
                    f"group(s) of {extents.outputs} output(s), each from {extents.taps} tap(s) of "
                    f"{extents.inputs} input(s). With several groups, lanes must divide a group or "
                    "hold whole ones."
                )
            self._foldings[node, ii] = found
        return self._foldings[node, ii]

    def multipliers(self, intervals: Intervals) -> int:
        """The fewest multipliers that can meet the intervals."""
        all_intervals = self._propagate(intervals)
        return sum(
            self._fewest(node, all_intervals[node.output]) for node in self.nodes if macs(node)
        )

    def _fewest(self, node: Node, ii: int) -> int:
        if isinstance(node.op, MatMul):
            return max(MatrixFold.of(node, ii).size, ceil_div(macs(node), ii))
        fewest = self.foldings(node, ii)[0].lanes.size
        return max(fewest, ceil_div(macs(node), ii)) if self.tiles.can_be_wide(node) else fewest

    def _price(
        self, node: Node, choice: NodeChoice, intervals: Intervals, approximate: bool = True
    ) -> list[_Option]:
        """The costs of a choice, including the width adapters around the node."""
        y = (choice.fused or node).output
        shapes = {x: beat_shape(x.shape, intervals[x]) for x in (*node.inputs, y)}
        ends = [(shape, x.size <= choice.ii) for x, shape in shapes.items()]
        folding = MatrixFold.of(node, choice.ii) if isinstance(node.op, MatMul) else choice.folding
        key = node, folding, choice.dsp, choice.tile, approximate, *ends
        if key not in self._priced:
            trial = StageLowering(self.request.fabric, self._constants, self.layers, approximate)
            trial.streams = {
                x: shaped_like(x, shapes[x]) for x in node.inputs if x not in self._constants
            }
            trial.lower(node, choice)
            trial.network.outputs = [trial.shaped(y, trial.natural_shape(y))]
            cut_ready_paths(trial.network)
            stages = trial.network.stages
            surcharge = (
                _LANE_PRICE * self.partial_products[node] * sum(s.multipliers for s in stages)
            )
            costs = likely_costs(stages, self.request, node, self.budget.prices)
            self._priced[key] = [(cost, surcharge) for cost in costs]
        return [_Option(choice, *priced) for priced in self._priced[key]]

    def _options(self, node: Node, intervals: Intervals, save_dsps: bool) -> Iterator[_Option]:
        """The ways to build a node. `save_dsps` adds those that spend LUTs instead of DSPs."""
        ii = intervals[node.output]
        place = self.request.chosen(node, "multipliers")
        no_dsp = place == "fabric" or (place is None and not self.budget.limits.dsp)
        choices = [NodeChoice(ii, None, 0 if no_dsp else 1)]
        if node in self.layers:
            foldings = self.foldings(node, ii)[:_FOLDINGS_TRIED]
            limit = 1.3 * foldings[0].lanes.size + 1
            choices = [replace(choices[0], folding=f) for f in foldings if f.lanes.size <= limit]
        options = [option for choice in choices for option in self._price(node, choice, intervals)]
        yield from options
        if place is not None or no_dsp:
            return
        for choice in choices if macs(node) else ():
            if choice.folding and choice.folding.lanes == self.layers[node].loops(choice.folding):
                yield from self._price(node, replace(choice, dsp=0), intervals)  # an adder graph
        narrow = 0 < self.partial_products[node] <= _NARROW_PRODUCT
        if narrow or (save_dsps and options[0].cost.dsp):
            options.sort(key=lambda x: x.cost.price(self.budget.prices) + x.surcharge)
            best = list(dict.fromkeys(x.choice for x in options))
            for choice in best if narrow and not save_dsps else best[:_FOLDINGS_IN_FABRIC]:
                for share in (0, 0.25, 0.5, 0.75) if save_dsps and choice.folding else (0,):
                    yield from self._price(node, replace(choice, dsp=share), intervals)

    def _with_tiles(
        self, node: Node, intervals: Intervals, save_dsps: bool, solve: bool
    ) -> list[_Option]:
        """A node's foldings and tiles. A tile can take in the rescale after it, so that is then
        chosen with the node."""
        ii = intervals[node.output]
        tiles = [NodeChoice(ii, tile=tile) for tile in self.tiles.choices(node, ii)]
        if not tiles:
            return list(self._options(node, intervals, save_dsps))
        folded = []
        if self.layers[node].cycles(self.foldings(node, ii)[0]) <= ii:
            if isinstance(node.op, Pool):
                return list(self._options(node, intervals, save_dsps))
            folded = list(self._options(node, intervals, save_dsps))
        rescale = next(filter(None, (choice.fused for choice in tiles)), None)
        after = list(self._options(rescale, intervals, save_dsps)) if rescale else []
        # The surcharge only ranks foldings, so a tile pays the least that one of them does.
        surcharge = min((option.surcharge for option in folded), default=0)

        def completed(options: Sequence[_Option]) -> list[_Option]:
            options = [replace(x, surcharge=surcharge) if x.choice.tile else x for x in options]
            if not after or options[0].choice.fused:
                return options
            return [
                replace(x, cost=x.cost + y.cost, rescale=y.choice) for x in options for y in after
            ]

        def least(options: Sequence[_Option]) -> float:
            return min(x.cost.price(self.budget.prices) + x.surcharge for x in options)

        groups = [completed(self._price(node, choice, intervals)) for choice in tiles]
        others = completed(folded) if folded else []
        if solve and isinstance(node.op, Conv) and node.op.weights.size <= _SOLVED_WEIGHTS:
            limit = _CLOSE_CALL * least([*others, *(x for group in groups for x in group)])
            close = [least(group) <= limit for group in groups]
            groups = [
                completed(self._price(node, choice, intervals, False)) if is_close else group
                for choice, group, is_close in zip(tiles, groups, close)
            ]
        return [*others, *(x for group in groups for x in group)]

    def _choose(
        self, intervals: Intervals, fixed: Cost, solve: bool = False
    ) -> tuple[dict[Node, NodeChoice], Cost]:
        """With `solve`, small adder graphs are priced exactly."""
        nodes = [node for node in self.nodes if not node.op.has(Trait.MOVEMENT)]
        for save_dsps in False, True:
            options: dict[Node, list[_Option]] = {}
            paired = set[Node]()
            for node in (node for node in nodes if node not in paired):
                options[node] = own = self._with_tiles(node, intervals, save_dsps, solve)
                paired.update(filter(None, (option.choice.fused for option in own)))
            pieces = [[(x.cost, x.surcharge) for x in own] for own in options.values()]
            picked = self.budget.pick(pieces, fixed)
            chosen = {node: options[node][index] for node, index in zip(options, picked)}
            cost = Cost.total(option.cost for option in chosen.values())
            if "dsp" not in self.budget.exceeded(cost + fixed):
                break
        choices = {node: NodeChoice(intervals[node.output]) for node in self.nodes}
        for node, option in chosen.items():
            choices[node] = option.choice
            if option.rescale:
                choices[self.graph.consumers[node.output][0]] = option.rescale
        return choices, cost

    def _lowered(
        self, intervals: Intervals, choices: Mapping[Node, NodeChoice], approximate: bool = False
    ) -> Network:
        lowering = StageLowering(self.request.fabric, self._constants, self.layers, approximate)
        network = lowering.lower_graph(self.graph, intervals, choices, self.loops)
        close_states(network, self.states, self.request.fabric, max(intervals.values()))
        fit = fit_plain_ports if self.request.plain else fit_port_widths
        fit(network, self.request, max(intervals.values()))
        return network

    def sketch(self, intervals: Intervals) -> Network:
        """A design's stages and streams, with no schedule and no search for adder graphs."""
        all_intervals = self._propagate(intervals)
        return self._lowered(all_intervals, self._choose(all_intervals, Cost())[0], True)

    def guess(self, intervals: Intervals) -> Cost:
        """The cost before buffers are sized, which is much quicker to get than a design."""
        return self._choose(self._propagate(intervals), Cost())[1]

    def _share(self, network: Network) -> None:
        """Sharing a multiplier adds latency, and overrides what a config says of a layer."""

        def may_share(stage: Stage) -> bool:
            return not any(x.matches(network.nodes[stage]) for x in self.request.overrides)

        request = self.request
        must_be_prompt = request.latency is not None or request.plain
        is_possible = request.shares_multipliers and not self.graph.has_parameters
        if request.part and is_possible and not must_be_prompt:
            share_multipliers(network, self.budget.prices, may_share)

    def design(self, intervals: Intervals) -> Design:
        """A design that fits the part if one is found, and otherwise the last attempt."""
        all_intervals = self._propagate(intervals)
        unpriced = Cost()
        previous: dict[Node, NodeChoice] | None = None
        solve = not self.request.is_default
        for _ in range(_RETRIES):
            choices, guessed = self._choose(all_intervals, unpriced, solve)
            if choices == previous:
                break
            network = self._lowered(all_intervals, choices)
            self._share(network)
            interval = schedule(network)
            cut_ready_paths(network)
            place_memories(network, self.request, self.budget)
            design = Design(network, interval, intervals)
            previous = choices
            if not self.budget.exceeded(design.cost):
                break
            unpriced = design.cost - guessed
        return design
