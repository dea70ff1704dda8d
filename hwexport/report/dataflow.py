"""Lays the graph out as a column of layers. An edge that skips a layer runs beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hwexport.ir.cost import macs
from hwexport.ir.graph import Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.pointwise import Constant
from hwexport.wording import format_shape

PITCH = 44
HEIGHT = 30
"""The distance from one box to the next, and a box's height, in pixels."""
_TRACK = 9
_MOST_TRACKS = 20


@dataclass(eq=False)
class Box:
    """A port, or the nodes that come from one ONNX node."""

    name: str
    result: Value
    port: str = ""
    nodes: list[Node] = field(default_factory=list)
    sources: dict["Box", None] = field(default_factory=dict)

    @property
    def macs(self) -> int:
        return sum(map(macs, self.nodes))

    @property
    def kind(self) -> str:
        return self.port or ", ".join(dict.fromkeys(node.op.name for node in self.nodes))

    @property
    def tensor(self) -> str:
        return f"{self.result.bounds} {format_shape(self.result.shape)}"


def boxes_of(model: Model) -> list[Box]:
    graph = model.graph
    layers = dict[str, Box]()
    owners = {x: Box(port.name, x, "input") for port, x in zip(model.inputs, graph.inputs)}
    held = zip(model.states, graph.inputs[len(model.inputs) :])
    owners |= {x: Box(state.name, x, "state") for state, x in held}
    inputs = list(owners.values())
    for node in graph.nodes:
        sources = [owners[x] for x in node.inputs if x in owners]
        if isinstance(node.op, Reshape | Constant):
            if sources:
                owners[node.output] = sources[0]
            continue
        result = graph.used_outputs(node)[-1][1]
        box = layers.setdefault(node.label, Box(node.label, result))
        owners |= dict.fromkeys(node.outputs, box)
        box.nodes.append(node)
        box.result = result
        box.sources.update(dict.fromkeys(source for source in sources if source is not box))
    outputs = [
        Box(port.name, y, "output", sources={owners[y]: None} if y in owners else {})
        for port, y in zip(model.outputs, graph.outputs)
    ]
    return [*inputs, *layers.values(), *outputs]


def _tracks(spans: Sequence[tuple[int, int]]) -> Iterator[int]:
    """Give each span of rows the nearest vertical track that is free along all of it."""
    taken = [0] * _MOST_TRACKS  # the rows in use, as bits
    for first, last in spans:
        rows = (1 << 2 * last + 1) - (1 << 2 * first + 1)
        track = next((n for n, used in enumerate(taken) if not used & rows), _MOST_TRACKS - 1)
        taken[track] |= rows
        yield track


def links_of(boxes: Sequence[Box]) -> tuple[list[str], int]:
    """SVG paths that end at a box, with the boxes' left edge at 0, and the room that they need."""
    rows = {box: row for row, box in enumerate(boxes)}
    paths = []
    far: dict[int, list[int]] = {}
    for box, row in rows.items():
        for source in map(rows.__getitem__, box.sources):
            if source == row - 1:
                paths.append(f"M24 {source * PITCH + HEIGHT}V{row * PITCH - 1}")
            else:
                far.setdefault(source, []).append(row)
    spans = {source: (min(source, *ends), max(source, *ends)) for source, ends in far.items()}
    order = sorted(far, key=lambda source: spans[source][1] - spans[source][0])
    room = 2
    for source, track in zip(order, _tracks([spans[source] for source in order])):
        x = _TRACK * track + 16
        start = source * PITCH + HEIGHT - 8
        room = max(room, x + 2)
        paths += [f"M0 {start}H{-x}V{end * PITCH + 8}H-1" for end in far[source]]
    return paths, room
