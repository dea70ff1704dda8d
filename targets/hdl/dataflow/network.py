"""Stages and the links between them, with the adapters that join unlike beats."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Node
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Narrow, Widen
from hwexport.targets.hdl.dataflow.stages.feedback import Backlog, Feedback
from hwexport.targets.hdl.devices.families import Fabric


@dataclass(eq=False)
class LoopStages:
    """The stages of a loop, which follow each other in the network."""

    turns: int
    stages: list[Stage] = field(default_factory=list)
    returns: dict[Feedback, Backlog] = field(default_factory=dict)

    @property
    def period(self) -> int:
        """The cycles of a step."""
        return next(iter(self.returns)).period

    @property
    def busiest(self) -> int:
        """The most cycles of a step that one stage works for."""
        return ceil_div(max(x.cycles for x in self.stages if x not in self.returns), self.turns)


@dataclass
class Network:
    inputs: list[StreamType] = field(default_factory=list)
    outputs: list[StreamType] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    views: dict[StreamType, StreamType] = field(default_factory=dict)
    """Links that are another link's wires, with the beats counted in other rows."""
    nodes: dict[Stage, Node] = field(default_factory=dict)
    """What each stage was made for."""
    cells: list[LoopStages] = field(default_factory=list)

    def insert(self, index: int, stage: Stage, owner: Stage) -> None:
        """Add a stage that `owner` needs."""
        self.stages.insert(index, stage)
        if owner in self.nodes:
            self.nodes[stage] = self.nodes[owner]

    def wires(self, link: StreamType) -> StreamType:
        while link in self.views:
            link = self.views[link]
        return link


def lanes_for(size: int, channels: int, pace: int) -> int:
    """The fewest lanes that divide `channels` and pass `size` elements in time, else all."""
    return next((n for n in range(ceil_div(size, pace), channels) if channels % n == 0), channels)


class Wiring:
    """Adds the stages of one node after another, each within `pace` cycles a sample."""

    def __init__(self, fabric: Fabric, pace: int) -> None:
        self.fabric = fabric
        self.pace = pace
        self.network = Network()
        self.node: Node | None = None
        self.turns = 1
        """In a loop, its steps. No beat may span two of them."""
        self._adapted: dict[tuple[StreamType, int], StreamType] = {}

    def lanes(self, size: int, channels: int) -> int:
        return lanes_for(size, channels, self.pace)

    def add(
        self,
        kind: type[Stage],
        inputs: list[StreamType],
        output: StreamType,
        *fields: Any,
        **named: Any,
    ) -> StreamType:
        label = self.node.label if self.node else "output"
        stage = kind(label, self.fabric, inputs, output, *fields, **named)
        self.network.stages.append(stage)
        if self.node:
            self.network.nodes[stage] = self.node
        return output

    def adapt(self, link: StreamType, lanes: int) -> StreamType:
        if link.lanes != lanes and (link, lanes) not in self._adapted:
            few, many = sorted((link.lanes, lanes))
            if many % few == 0 or many == link.channels:
                result = self.add(Narrow if lanes == few else Widen, [link], link.with_lanes(lanes))
            else:
                between = math.gcd(few, many)
                if link.with_lanes(between).beats > self.pace:
                    between = min(math.lcm(few, many), link.channels)
                result = self.adapt(self.adapt(link, between), lanes)
            self._adapted[link, lanes] = result
        return self._adapted.get((link, lanes), link)

    def view(self, link: StreamType, channels: int) -> StreamType:
        """The same beats in rows of another length. The lanes must divide both lengths."""
        seen = replace(link, rows=link.rows * link.channels // channels, channels=channels)
        self.network.views[seen] = link
        return seen

    def regroup(self, link: StreamType, channels: int) -> StreamType:
        """The same elements in rows of another length."""
        size = link.rows * link.channels
        if channels == link.channels:
            return link
        lanes = self.lanes(size, math.gcd(channels, link.channels))
        if size // lanes <= self.pace:
            return self.view(self.adapt(link, lanes), channels)
        whole = self.view(self.adapt(link, self.lanes(size, link.channels)), size // self.turns)
        return self.view(self.adapt(whole, self.lanes(size, channels)), channels)
