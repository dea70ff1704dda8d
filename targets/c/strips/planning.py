"""Chooses the strips that give the least peak of memory, and the order of their lines.

A *strip* is a run of layers that take turns. Each computes a line as soon as a later one needs it,
so that only a ring of a few lines is kept of every tensor between them. Nothing is computed twice.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

from hwexport.ir.graph import Value
from hwexport.kernels.groups import FusionGroup
from hwexport.targets.c.routine import tensor_bytes
from hwexport.targets.c.strips.lines import MOST_PIXELS, LineLayer, lines_read, pixel_bytes

_MOST_LAYERS = 12
_MOST_TURNS = 1 << 13


class Strip:
    """Only the last layer's result is stored whole. One layer alone is a strip too."""

    def __init__(self, layers: Sequence[LineLayer]) -> None:
        self.layers = layers
        self.result = layers[-1].group.result
        self.turns: list[tuple[int, int]] = []
        """In running order: the number of a layer, and the line that it computes."""
        self.rings = {layer.group.result: 1 for layer in layers[:-1]}
        """The lines that are kept of each tensor between the layers."""
        self._numbers = {layer.group.result: n for n, layer in enumerate(layers)}
        self._done = [0] * len(layers)
        self._advance(len(layers) - 1, layers[-1].lines)

    def _advance(self, number: int, stop: int) -> None:
        layer = self.layers[number]
        y = layer.group.result
        readers = [(n, x) for n, other in enumerate(self.layers) for x in other.windows.get(y, ())]
        for line in range(self._done[number], stop):
            for x, windows in layer.windows.items():
                if x in self.rings:
                    last = max(lines_read(window, line).last for window in windows)
                    self._advance(self._numbers[x], last + 1)
            for reader, window in readers:
                oldest = lines_read(window, self._done[reader]).first
                self.rings[y] = max(self.rings[y], line - oldest + 1)
            self.turns.append((number, line))
            self._done[number] = line + 1

    @property
    def operands(self) -> list[Value]:
        reads = (x for layer in self.layers for x in layer.group.reads)
        return [x for x in dict.fromkeys(reads) if x not in self.rings]

    @property
    def ring_bytes(self) -> int:
        return sum(self.rings[x.group.result] * x.line_bytes for x in self.layers[:-1])

    @cached_property
    def leads(self) -> Mapping[Value, int]:
        """The operands that the result can overwrite, if it starts so many bytes before them."""
        scattered = {x for one in self.layers for x in one.group.reads if x not in one.windows}
        return {x: self._lead(x) for x in self.operands if x not in scattered}

    def _lead(self, x: Value) -> int:
        """The most by which the bytes written can pass the first byte that is still to be read."""
        size = pixel_bytes(x)
        lead = 0
        needed = tensor_bytes(x)
        for number, line in reversed(self.turns):
            layer = self.layers[number]
            windows = layer.windows.get(x, ())
            starts = [lines_read(window, line).first * window.width for window in windows]
            if layer is self.layers[-1]:
                lead = max(lead, (line + 1) * layer.line_bytes - needed)
                for start, window in zip(starts, windows):
                    for column in 0, layer.width - 1:  # both addresses are linear in between
                        written = line * layer.width + column + MOST_PIXELS
                        read = start + column * window.x.stride - window.x.before
                        lead = max(lead, written * pixel_bytes(self.result) - read * size)
            needed = min([needed, *(start * size for start in starts)])
        return lead


def choose_strips(
    groups: Sequence[FusionGroup],
    outputs: Collection[Value],
    working_bytes: Callable[[LineLayer], int | None],
) -> list[Strip | FusionGroup]:
    """The least peak comes first, and then the fewest rings.

    `working_bytes` gives a layer's scratch memory, or None if no kernel computes it by lines.
    """
    layers: list[LineLayer | None] = []
    working = {}
    for layer in map(LineLayer.of, groups):
        size = working_bytes(layer) if layer else None
        layers.append(None if size is None else layer)
        working[layer] = size or 0
    born = {y: n for n, group in enumerate(groups) for y in (group.result, *group.scan_results)}
    last_read = {x: n for n, group in enumerate(groups) for x in group.reads}
    last_read |= dict.fromkeys(outputs, len(groups))

    def options(last: int) -> Iterator[tuple[int, Strip | FusionGroup, int]]:
        """The ways to end with this group: the first group, the step, and the bytes in use."""
        held = [x for x, end in last_read.items() if born.get(x, -1) <= last < end]
        result = groups[last].result
        others = sum(tensor_bytes(x) for x in held if x is not result)
        if not layers[last]:
            dying = [x for x in groups[last].reads if x not in held]
            yield last, groups[last], others + sum(map(tensor_bytes, (result, *dying)))
            return
        run: list[LineLayer] = []
        for first in range(last, max(last - _MOST_LAYERS, -1), -1):
            layer = layers[first]
            if not layer or (run and not _can_lead(layer, run, held)):
                return
            run = [layer, *run]
            strip = Strip(run)
            dying = [x for x in strip.operands if x not in held]
            size = tensor_bytes(result)
            shared = (min(size - strip.leads.get(x, size), tensor_bytes(x)) for x in dying)
            tensors = size + sum(map(tensor_bytes, dying)) - max([0, *shared])
            yield (
                first,
                strip,
                others + tensors + strip.ring_bytes + max(map(working.__getitem__, run)),
            )

    endings = [list(options(last)) for last in range(len(groups))]
    peaks = [0]
    for ways in endings:
        peaks.append(min(max(peaks[first], size) for first, _, size in ways))
    plans: dict[int, list[Strip | FusionGroup]] = {0: []}
    for last, ways in enumerate(endings):
        fitting = [[*plans[n], step] for n, step, size in ways if n in plans and size <= peaks[-1]]
        if fitting:
            plans[last + 1] = max(fitting, key=len)
    return plans[len(groups)]


def _can_lead(layer: LineLayer, run: Sequence[LineLayer], held: Collection[Value]) -> bool:
    y = layer.group.result
    readers = [other for other in run if y in other.group.reads]
    is_short = layer.lines + sum(other.lines for other in run) <= _MOST_TURNS
    is_read_here = bool(readers) and y not in held
    return is_short and is_read_here and all(other.can_follow(layer) for other in readers)
