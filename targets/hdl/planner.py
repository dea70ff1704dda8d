"""Chooses the interval, and gives the design that meets it."""

import bisect
from dataclasses import dataclass

from hwexport.errors import TargetError
from hwexport.ir.graph import Graph
from hwexport.ir.sums import Conv, macs
from hwexport.targets.hdl.network import Network, build_network, choose_fold
from hwexport.targets.hdl.stage import Cost
from hwexport.targets.hdl.timing import Timing, schedule

DEFAULT_MULTIPLIERS = 64
_DEFAULT_LANES = 16
_MAX_MULTIPLIERS = 1 << 15


@dataclass(frozen=True)
class Design:
    network: Network
    timing: Timing

    @property
    def multipliers(self) -> int:
        return sum(stage.multipliers for stage in self.network.stages)

    @property
    def cost(self) -> Cost:
        return sum((stage.cost() for stage in self.network.stages), Cost())


def _interval_for(graph: Graph, multipliers: int, least: int) -> int:
    """The shortest interval, from `least` on, that needs no more multipliers than given."""
    layers = [node for node in graph.nodes if isinstance(node.op, Conv)]
    longest = max([least, *map(macs, layers), *(node.inputs[0].size for node in layers)])

    def affordable(interval: int) -> bool:
        return sum(choose_fold(n, interval).size for n in layers) <= max(
            multipliers, 2 * len(layers)
        )

    return least + bisect.bisect_left(range(least, longest), True, key=affordable)


def plan(graph: Graph, interval: int | None) -> Design:
    values = {
        **dict.fromkeys(graph.inputs, "an input"),
        **{n.output: repr(n.label) for n in graph.nodes},
    }
    tallest = max(values, key=lambda x: x.rows)
    if interval is None:
        least = max(tallest.rows, max(x.size for x in values) // _DEFAULT_LANES)
        interval = _interval_for(graph, DEFAULT_MULTIPLIERS, least)
    elif interval < (
        fastest := _interval_for(graph, _MAX_MULTIPLIERS, max(interval, tallest.rows))
    ):
        cause = f"it would take more than {_MAX_MULTIPLIERS:,} multipliers"
        if interval < tallest.rows:
            cause = f"{values[tallest]} has {tallest.rows:,} positions, which take a cycle each"
        raise TargetError(
            f"--ii {interval} cannot be met: {cause}. The least that works is --ii {fastest}."
        )
    network = build_network(graph, interval)
    return Design(network, schedule(network))
