"""Tiling: a convolution or a pool computes several of its output pixels at once.

One of the axes of images, lines and pixels is cut into tiles, and those inside it lie in a tile
whole. A beat holds several input pixels, so the line buffer sees a smaller image of wider pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.window import Geometry, WindowAxis
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, EndlessAxis
from hwexport.targets.hdl.dataflow.beats import BeatShape, even_count, round_count
from hwexport.targets.hdl.dataflow.folds import Fold, window_addresses

_COUNTS_TRIED = 3


def _axes(g: Geometry) -> list[tuple[int, WindowAxis]]:
    return [(g.images, WindowAxis()), (g.height, g.y), (g.width, g.x)]


@dataclass(frozen=True)
class Tiling:
    """Along `axis`, a tile has `outputs` positions and an input beat has `inputs`."""

    geometry: Geometry
    axis: int
    outputs: int
    inputs: int

    def _shape(self, lengths: list[int], count: int, channels: int) -> BeatShape:
        unit = math.prod(lengths[self.axis + 1 :]) * channels
        length = lengths[self.axis]
        return BeatShape((length if length % count else count) * unit, count * unit)

    @property
    def _lengths(self) -> list[int]:
        return [length for length, _ in _axes(self.geometry)]

    @property
    def _positions(self) -> list[int]:
        return [window.positions(length) for length, window in _axes(self.geometry)]

    @property
    def input_shape(self) -> BeatShape:
        return self._shape(self._lengths, self.inputs, self.geometry.channels)

    def output_shape(self, channels: int) -> BeatShape:
        return self._shape(self._positions, self.outputs, channels)

    def _beats(self, lengths: list[int], count: int) -> int:
        return math.prod(lengths[: self.axis]) * ceil_div(lengths[self.axis], count)

    @property
    def tiles(self) -> int:
        return self._beats(self._positions, self.outputs)

    @property
    def cycles(self) -> int:
        """The interval at one tile and one input beat a cycle."""
        return max(self.tiles, self._beats(self._lengths, self.inputs))

    @property
    def pixels(self) -> int:
        """The output pixels of a tile."""
        return self.output_shape(1).lanes

    @property
    def reads_past_line(self) -> bool:
        """Whether some window has padding where the unused lanes of a ragged line are."""
        length, window = _axes(self.geometry)[self.axis]
        return (window.positions(length) - 1) * window.stride - window.before + window.span > length

    @cached_property
    def _reach(self) -> Array:
        """What the first tile reads along the axis that is cut, as [position, tap]."""
        length, window = _axes(self.geometry)[self.axis]
        return window.taps(length)[: self.outputs]

    @cached_property
    def _packed(self) -> Geometry:
        """The window that slides over beats."""
        axes = _axes(self.geometry)
        length, window = axes[self.axis]
        beats = ceil_div(length, self.inputs)
        before = ceil_div(window.before, self.inputs)
        kernel = before + int(self._reach.max()) // self.inputs + 1
        stride = self.outputs * window.stride // self.inputs
        tiles = ceil_div(window.positions(length), self.outputs)
        after = (tiles - 1) * stride + kernel - before - beats
        axes[self.axis] = beats, type(window)(kernel, stride, 1, before, after)
        axes[self.axis + 1 :] = [(1, WindowAxis()) for _ in axes[self.axis + 1 :]]
        (images, _), (height, y), (width, x) = axes
        return Geometry(images, height, width, self.input_shape.lanes, y, x)

    @cached_property
    def _sources(self) -> tuple[Array, Array]:
        """For each [pixel, tap] of a tile, the tap of the packed window and the pixel of its beat.

        The pixel is -1 where every tile has padding.
        """
        taps = np.zeros((1, 1), np.int64)
        pixels = np.zeros((1, 1), np.int64)
        packed = _axes(self._packed)
        for axis, (length, window) in enumerate(_axes(self.geometry)):
            if axis < self.axis:
                size = 1
                tap = np.arange(window.kernel)[None]
                place = tap * 0
            elif axis == self.axis:
                size = self.inputs
                tap, place = np.divmod(self._reach + packed[axis][1].before * size, size)
            else:
                size = length
                place = window.taps(length)
                place = np.where((place >= 0) & (place < length), place, -1)
                tap = place * 0
            ones = np.ones_like(place)
            taps = np.kron(taps, ones) * packed[axis][1].kernel + np.kron(np.ones_like(taps), tap)
            outer = np.kron(pixels, ones)
            inner = np.kron(np.ones_like(pixels), place)
            pixels = np.where((outer < 0) | (inner < 0), -1, outer * size + inner)
        return taps, pixels

    @cached_property
    def _taps(self) -> list[int]:
        """The taps of the packed window that are read. A dilated window skips the others."""
        return np.unique(self._sources[0]).tolist()  # type: ignore[no-any-return]

    @property
    def patches(self) -> tuple[Array, Array]:
        """Like `_sources`, with the buffer's read port in place of the tap."""
        taps, pixels = self._sources
        return np.searchsorted(self._taps, taps), pixels

    def addresses(self, repeats: int, pad_value: int) -> AddressGenerator | None:
        """Reads each tile's beats `repeats` times. None if a tile is just one input beat."""
        g = self._packed
        if g.y == g.x == WindowAxis():
            return None
        every = window_addresses(g, Fold(1, repeats, g.taps, 1), Fold(1, 1, g.taps, 1), pad_value)
        assert every
        borders = [replace(x, offsets=[x.offsets[n] for n in self._taps]) for x in every.borders]
        return replace(every, ports=[every.ports[n] for n in self._taps], borders=borders)


def tilings(g: Geometry, ii: int) -> Iterator[Tiling]:
    """Tilings with few pixels that take at most `ii` cycles."""
    for axis, (length, window) in reversed(list(enumerate(_axes(g)))):
        whole = Tiling(g, axis, window.positions(length), length)
        if whole.tiles > ii:
            continue
        positions = whole.outputs
        least = ceil_div(positions, ii // whole.tiles)
        counts = {even_count(positions, least)}
        count = round_count(least)
        for _ in range(_COUNTS_TRIED):  # a window without padding has more inputs than outputs
            counts.add(count)
            if Tiling(g, axis, count, count * window.stride).cycles <= ii:
                break
            count = round_count(count + 1)
        is_endless = isinstance(window, EndlessAxis)
        if is_endless:  # the next sample goes on where this one ends, so no beat can have a gap
            counts = {even_count(positions, least)}
        found = [
            Tiling(g, axis, count, inputs)
            for count in sorted(counts)
            for inputs in dict.fromkeys([count * window.stride, count])
            if count < positions or axis == 0 or is_endless
            if inputs <= length and not (is_endless and length % inputs)
        ]
        found = [tiling for tiling in found if tiling.cycles <= ii]
        yield from found
        # The whole axis is worth trying only if the tiles waste lanes, and it is not far longer.
        if is_endless or any(x.outputs == least or 4 * x.outputs < positions for x in found):
            return
