"""The engine's dimensions, and how each layer is mapped onto it.

In a cycle the engine reads one word of the scratchpad, which has `lanes` channels of a pixel, and
one row of the weight buffer, which has a word for each of its `columns`. A group is the `columns`
output channels that it computes at once. In the buffer, a group's rescale constants come first,
and then its weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.dram.layers import Layer, Range
from hwexport.targets.hdl.dram.tasks import StoredTensor

_MAX_SLIDE = 5


@dataclass(frozen=True, eq=False)
class SharedEngine:
    lanes: int
    columns: int
    bits: int
    layers: Sequence[Layer]
    pair_width: int = 0
    """Depthwise layers whose kernel is so wide are computed two lines at a time."""

    @property
    def word_bits(self) -> int:
        return self.lanes * self.bits

    @property
    def slices(self) -> int:
        """The groups in a word."""
        return self.lanes // self.columns

    def pitch(self, x: StoredTensor) -> int:
        return x.pitch(self.lanes, self.bits)

    @cached_property
    def mappings(self) -> dict[Layer, "LayerMapping"]:
        return {layer: LayerMapping(self, layer) for layer in self.layers}

    @cached_property
    def slide(self) -> int:
        """The accumulators of each column."""
        return max(mapping.slide * mapping.lines for mapping in self.mappings.values())

    @cached_property
    def partial_range(self) -> Range:
        """Of the accumulators that only sliding windows use."""
        sliding = (x for x in self.mappings.values() if x.slide > 1)
        most = max((x.layer.sweep.geometry.taps for x in sliding), default=1) << 2 * self.bits - 1
        return min((-most, most), self.ranges["sum"], key=lambda own: width(*own))

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """What each number of a rescale can be, in any layer."""
        own = [layer.ranges for layer in self.layers]
        return {key: (min(x[key][0] for x in own), max(x[key][1] for x in own)) for key in own[0]}

    @cached_property
    def streamed(self) -> dict[str, int]:
        """The constants that differ between channels and so come with the weights, by width."""

        def varies(key: str) -> bool:
            return key == "bias" or any(len(set(x.ranges[key])) > 1 for x in self.layers)

        return {key: width(*self.ranges[key]) for key in self.layers[0].constants if varies(key)}

    @cached_property
    def constant_rows(self) -> int:
        return ceil_div(sum(self.streamed.values()), self.word_bits)

    @cached_property
    def constant_columns(self) -> int:
        """The words of each row of constants."""
        bits = self.columns * sum(self.streamed.values())
        return ceil_div(bits, self.word_bits * self.constant_rows)

    @cached_property
    def result_planes(self) -> int:
        return max(layer.outputs[0].planes(self.bits) for layer in self.layers)

    @cached_property
    def addend_planes(self) -> int:
        return max(mapping.addend_planes for mapping in self.mappings.values())


class LayerMapping:
    """A layer's loops: over groups, lines, positions, kernel rows, kernel columns and words.

    A depthwise window can slide: each word that is read is multiplied by a whole kernel row, and
    goes to `slide` accumulators, which move on by one at each position (a transposed FIR filter).
    With two `lines`, as many accumulators again serve the lower one.
    """

    def __init__(self, engine: SharedEngine, layer: Layer) -> None:
        self.engine = engine
        self.layer = layer
        kind = layer.sweep.kind
        g = layer.sweep.geometry
        self.addend_planes = sum(x.planes(engine.bits) for x in layer.inputs[1:])
        crossed = (g.out_width - 1) * g.x.stride + g.x.kernel
        slides = (
            kind in ("depthwise", "sum")
            and not self.addend_planes
            and g.x.dilation == 1
            and g.x.kernel <= min(engine.columns, _MAX_SLIDE)
            and crossed < g.out_width * g.x.kernel
        )
        self.slide = g.x.kernel if slides else 1
        self.lines = layer.step_lines if slides and self.slide == engine.pair_width else 1
        self.kernel_rows = g.y.kernel + (self.lines - 1) * g.y.stride
        self.groups = ceil_div(layer.outputs[0].channels, engine.columns)
        self.positions = crossed if slides else g.out_width
        self.kernel_columns = 1 if slides else g.x.kernel
        self.words = ceil_div(g.channels, engine.lanes) if kind == "dense" else 1
        self.reads = self.kernel_rows * self.kernel_columns * self.words
        self.tail = max(self.addend_planes, layer.outputs[0].planes(engine.bits) - self.reads)
        """The cycles after each position's reads, to read its addend or to write its planes."""
        self.weight_rows = {"sum": 1, "max": 0}.get(kind, self.reads)
        self.weight_columns = engine.columns if kind == "dense" else self.slide * self.lines

    @property
    def step_cycles(self) -> int:
        """For one group."""
        return self.layer.step_lines // self.lines * self.positions * (self.reads + self.tail)

    @property
    def cycles(self) -> int:
        return self.groups * self.layer.steps * self.step_cycles

    @property
    def group_rows(self) -> int:
        return self.engine.constant_rows + self.weight_rows

    @property
    def group_words(self) -> int:
        """What a group takes of the memory image."""
        constants = self.engine.constant_rows * self.engine.constant_columns
        return constants + self.weight_rows * self.weight_columns

    def _weights(self) -> Array:
        """As [group, row, column, lane]."""
        engine = self.engine
        weights = self.layer.sweep.weights
        shape = self.groups, self.weight_rows, self.weight_columns, engine.lanes
        if weights is None:
            return np.ones(shape, np.int32)
        outputs, taps, inputs = weights.shape
        spare = 0, self.groups * engine.columns - outputs
        if self.layer.sweep.kind == "dense":
            padded = np.pad(weights, (spare, (0, 0), (0, self.words * engine.lanes - inputs)))
            return padded.reshape(self.groups, engine.columns, -1, engine.lanes).swapaxes(1, 2)
        rows = np.pad(weights, (spare, (0, 0), (0, 0)))
        rows = rows.reshape(self.groups, engine.columns, taps // self.slide, self.slide)
        rows = rows[..., ::-1].transpose(0, 2, 3, 1)
        gap = self.weight_rows - rows.shape[1]
        lanes = 0, engine.lanes - engine.columns
        shifts = [(0, gap), (gap, 0)][: self.lines]
        return np.concatenate([np.pad(rows, ((0, 0), own, (0, 0), lanes)) for own in shifts], 2)

    def _constants(self) -> Array:
        """As [group, byte]."""
        engine = self.engine
        packed = np.zeros(self.layer.outputs[0].channels, object)
        at = 0
        for key, bits in engine.streamed.items():
            packed += self.layer.constants[key] % (1 << bits) << at
            at += bits
        size = engine.constant_rows * engine.constant_columns * engine.word_bits // 8
        groups = (packed[n : n + engine.columns] for n in range(0, len(packed), engine.columns))
        words = (sum(x << at * n for n, x in enumerate(group)) for group in groups)
        data = b"".join(word.to_bytes(size, "little") for word in words)
        return np.frombuffer(data, np.uint8).reshape(self.groups, size)

    def image(self) -> bytes:
        """Weights are stored unsigned, so that two can share a DSP with no sign to correct."""
        bits = self.engine.bits
        weights = (self._weights().astype(np.int32) + (1 << bits - 1)).astype(f"<u{bits // 8}")
        rows = np.ascontiguousarray(weights).view(np.uint8)
        return np.hstack([self._constants(), rows.reshape(self.groups, rows[0].size)]).tobytes()

    def settings(self) -> dict[str, int]:
        """Its row of the layer table. A loop's step is what changes when that loop advances."""
        engine = self.engine
        layer = self.layer
        sweep = layer.sweep
        g = sweep.geometry
        x = layer.inputs[0]
        slides = self.slide > 1
        pitch = engine.pitch(x)
        counts = self.words, self.kernel_columns, self.kernel_rows, self.positions
        across = 0, g.x.dilation, 0, 1 if slides else g.x.stride, 0
        down = 0, 0, g.y.dilation, 0, g.y.stride * self.lines
        words = [(dy * g.width + dx) * pitch for dy, dx in zip(down, across)]
        rows = (1, 1, self.kernel_columns, 0, 0) if sweep.weights is not None else (0,) * 5
        strides = {
            "address": [1, *words[1:]],
            "x": across,
            "y": down,
            "row": [rows[0], *(n * self.words for n in rows[1:])],
        }
        settings = {f"last{level}": count - 1 for level, count in enumerate(counts)}
        for name, own in strides.items():
            for level, stride in enumerate(own):
                rewound = sum((count - 1) * inner for count, inner in zip(counts[:level], own))
                settings[f"{name}_step{level}"] = stride - rewound
        for key, values in layer.constants.items():
            if key not in engine.streamed:
                settings[key] = values[0]
        return settings | {
            "row_step5": min(self.weight_rows, 1),
            "dense": sweep.kind == "dense",
            "maximum": sweep.kind == "max",
            "height": g.height,
            "width": g.width,
            "left": -g.x.before,
            "pad": 0 if sweep.pad_value is None else sweep.pad_value - x.offset(engine.bits),
            "chain": sum((1 << self.slide - 1) - 1 << n * self.slide for n in range(self.lines)),
            "paired": self.lines - 1,
            "result_line": (self.lines - 1) * g.out_width * engine.pitch(layer.outputs[0]),
            "lead": self.slide - 1,
            "skip": g.x.stride - 1 if slides else 0,
            "tail": self.tail,
            "addend_planes": self.addend_planes,
            "addend_pitch": engine.pitch(layer.inputs[-1]) if self.addend_planes else 0,
            "result_planes": layer.outputs[0].planes(engine.bits),
            "result_pitch": engine.pitch(layer.outputs[0]),
        }
