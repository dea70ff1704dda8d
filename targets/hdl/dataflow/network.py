"""A network of stages and streams, and a builder that inserts width adapters between them."""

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
    """The stages of one feedback loop. They are consecutive in the network."""

    trip_count: int
    stages: list[Stage] = field(default_factory=list)
    returns: dict[Feedback, Backlog] = field(default_factory=dict)

    @property
    def period(self) -> int:
        """The cycles per iteration."""
        return next(iter(self.returns)).period

    @property
    def busiest(self) -> int:
        """The most cycles for which any one stage works in an iteration."""
        return ceil_div(
            max(x.cycles for x in self.stages if x not in self.returns), self.trip_count
        )


@dataclass
class Release:
    """When a network with no handshake gives its results. The scheduler sets the cycles."""

    registers: list[Stage]
    """With several outputs, their last stages, which all step in the same cycle."""
    latency: int = 0
    interval: int = 0


@dataclass
class Network:
    inputs: list[StreamType] = field(default_factory=list)
    outputs: list[StreamType] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    views: dict[StreamType, StreamType] = field(default_factory=dict)
    """Streams that share another stream's wires, and only count its beats in different rows."""
    nodes: dict[Stage, Node] = field(default_factory=dict)
    """The node that each stage implements."""
    loops: list[LoopStages] = field(default_factory=list)
    states: dict[Stage, Stage] = field(default_factory=dict)
    """For each state that returns: its `Preset`, and the FIFO before it. They lead `stages`."""
    release: Release | None = None

    def insert(self, index: int, stage: Stage, owner: Stage) -> None:
        """Add a helper stage, which counts as part of the node of `owner`."""
        self.stages.insert(index, stage)
        if owner in self.nodes:
            self.nodes[stage] = self.nodes[owner]

    def wires(self, stream: StreamType) -> StreamType:
        """The stream whose wires carry this one."""
        while stream in self.views:
            stream = self.views[stream]
        return stream


def lanes_for(size: int, channels: int, ii: int) -> int:
    """The fewest lanes that divide `channels` and pass `size` elements in `ii` cycles, else all."""
    return next((n for n in range(ceil_div(size, ii), channels) if channels % n == 0), channels)


class NetworkBuilder:
    """Appends the stages of the current `node`, sized to take at most `ii` cycles per sample."""

    def __init__(self, fabric: Fabric, ii: int) -> None:
        self.fabric = fabric
        self.ii = ii
        self.network = Network()
        self.node: Node | None = None
        self.trip_count = 1
        """The trip count of the enclosing feedback loop. No beat may span two iterations."""
        self._adapted: dict[tuple[StreamType, int], StreamType] = {}
        self._viewed: dict[tuple[StreamType, int], StreamType] = {}

    def lanes(self, size: int, channels: int) -> int:
        return lanes_for(size, channels, self.ii)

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

    def adapt(self, stream: StreamType, lanes: int) -> StreamType:
        """The same stream with `lanes` lanes. Readers share the adapters that this adds."""
        if stream.lanes != lanes and (stream, lanes) not in self._adapted:
            few, many = sorted((stream.lanes, lanes))
            if many % few == 0 or many == stream.channels:
                result = self.add(
                    Narrow if lanes == few else Widen, [stream], stream.with_lanes(lanes)
                )
            else:
                between = math.gcd(few, many)
                if stream.with_lanes(between).beats > self.ii:
                    between = min(math.lcm(few, many), stream.channels)
                result = self.adapt(self.adapt(stream, between), lanes)
            self._adapted[stream, lanes] = result
        return self._adapted.get((stream, lanes), stream)

    def view(self, stream: StreamType, channels: int) -> StreamType:
        """The same beats in rows of another length. The lanes must divide both lengths."""
        if channels == stream.channels:
            return stream
        if (stream, channels) not in self._viewed:
            rows = stream.rows * stream.channels // channels
            self._viewed[stream, channels] = seen = replace(stream, rows=rows, channels=channels)
            self.network.views[seen] = stream
        return self._viewed[stream, channels]

    def recut(self, stream: StreamType, channels: int, lanes: int) -> StreamType:
        """The same elements in rows of `channels` and beats of `lanes`. Either may be ragged."""
        if channels != stream.channels:
            size = stream.rows * stream.channels
            whole = size // self.trip_count
            if stream.channels < whole and stream.channels % stream.lanes:
                stream = self.adapt(stream, self.lanes(size, stream.channels))
            is_even = channels == whole or channels % lanes == 0
            even = lanes if is_even else self.lanes(size, channels)
            stream = self.view(self.adapt(self.view(stream, whole), even), channels)
        return self.adapt(stream, lanes)

    def regroup(self, stream: StreamType, channels: int) -> StreamType:
        """The same elements in rows of another length."""
        size = stream.rows * stream.channels
        if channels == stream.channels:
            return stream
        lanes = self.lanes(size, math.gcd(channels, stream.channels))
        if size // lanes <= self.ii:
            return self.view(self.adapt(stream, lanes), channels)
        return self.recut(stream, channels, self.lanes(size, channels))
