"""Folding: how the loops of a convolution or a pool are divided between lanes and cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry, WindowAxis, is_padded
from hwexport.targets.hdl.dataflow.addressing import (
    AddressGenerator,
    Border,
    EndlessAxis,
    InductionVariable,
)

_WINDOW_LOOPS = "image", "row", "column", "group", "output", "kernel_y", "kernel_x", "input"


@cache
def _useful_lane_counts(total: int) -> list[int]:
    """For each possible trip count over `total` items, the fewest lanes that achieve it."""
    return sorted({ceil_div(total, trips) for trips in range(1, total + 1)})


class Fold(NamedTuple):
    """A number for each of a layer's four loops: its extent, its lanes or its trip count."""

    groups: int
    outputs: int
    taps: int
    inputs: int

    @property
    def size(self) -> int:
        return math.prod(self)

    def trips(self, lanes: Fold) -> Fold:
        """The trip counts of loops with these extents, on `lanes`."""
        return Fold(*map(ceil_div, self, lanes))


class Folding(NamedTuple):
    lanes: Fold
    gathered: int = 0
    """If not zero, an im2col stage first reads out each patch, this many channels a beat, and the
    layer runs as a dense layer on it. Any number of taps then need only one copy of the line
    buffer."""


@dataclass(frozen=True, eq=False)
class LoopNest:
    """The loops of a convolution or a pool."""

    node: Node

    @cached_property
    def op(self) -> Conv | Pool:
        assert isinstance(self.node.op, Conv | Pool)
        return self.node.op

    @cached_property
    def weight_range(self) -> tuple[int, int]:
        assert isinstance(self.op, Conv)
        return self.op.weight_range

    @cached_property
    def is_global(self) -> bool:
        """Whether the window is the whole image."""
        g = Geometry.of(self.op.window, self.node.inputs[0].shape)
        return g.taps == g.height * g.width and not is_padded(self.op.window)

    @cached_property
    def geometry(self) -> Geometry:
        """An ungrouped convolution whose window is the whole image counts as a dense layer."""
        g = Geometry.of(self.op.window, self.node.inputs[0].shape)
        if self.is_global and isinstance(self.op, Conv) and self.op.groups == 1:
            return Geometry(g.images, 1, 1, g.taps * g.channels, WindowAxis(), WindowAxis())
        return g

    @property
    def rows(self) -> int:
        return self.geometry.images * self.geometry.height * self.geometry.width

    @cached_property
    def extents(self) -> Fold:
        g = self.geometry
        groups = self.op.groups if isinstance(self.op, Conv) else g.channels
        return Fold(groups, self.node.output.channels // groups, g.taps, g.channels // groups)

    @property
    def flat(self) -> Fold:
        """The extents of the dense layer that runs on gathered patches."""
        return Fold(1, self.extents.outputs, 1, self.extents.taps * self.extents.inputs)

    def loops(self, folding: Folding) -> Fold:
        return self.flat if folding.gathered else self.extents

    def cycles(self, folding: Folding) -> int:
        g = self.geometry
        lanes = folding.lanes
        row_beats = ceil_div(g.channels, folding.gathered or lanes.groups * lanes.inputs)
        steps = self.loops(folding).trips(lanes).size
        if folding.gathered:
            steps = max(steps, g.taps * row_beats)
        return max(g.pixels * steps, self.rows * row_beats)

    def foldings(
        self, ii: int, outputs: int | None = None, operands: int | None = None
    ) -> list[Folding]:
        """The foldings that take at most `ii` cycles with no spare lanes, the smallest first.

        `outputs` and `operands` fix those lane counts. If no folding meets `ii`, the fastest are
        returned.
        """
        grouped = self.extents.groups > 1
        tried = self._grouped(outputs) if grouped else self._ungrouped(ii, outputs, operands)
        found = [
            f
            for f in dict.fromkeys(tried)
            if outputs in (None, f.lanes.groups * f.lanes.outputs)
            and operands in (None, f.lanes.taps * f.lanes.inputs)
        ]
        limit = max(ii, min(map(self.cycles, found), default=0))
        return sorted((f for f in found if self.cycles(f) <= limit), key=lambda f: f.lanes.size)

    @property
    def _tap_lanes(self) -> list[int]:
        """The lane counts for taps: a divisor of a kernel row, or whole rows."""
        g = self.geometry
        return [*divisors(g.x.kernel), *(n * g.x.kernel for n in divisors(g.y.kernel)[1:])]

    def _grouped(self, outputs: int | None) -> Iterator[Folding]:
        """Candidates for a grouped layer, whose beats hold part of one group or whole groups."""
        extents = self.extents
        shapes = [(1, o, i) for o in divisors(extents.outputs) for i in divisors(extents.inputs)]
        counts = [
            *_useful_lane_counts(extents.groups),
            min((outputs or 1) // extents.outputs, extents.groups),
        ]
        shapes += [(n, extents.outputs, extents.inputs) for n in counts if n > 1]
        return (Folding(Fold(n, o, t, i)) for n, o, i in shapes for t in self._tap_lanes)

    def _ungrouped(self, ii: int, outputs: int | None, operands: int | None) -> Iterator[Folding]:
        """Candidates with the fewest input lanes that meet `ii`, or with the next count whose width
        adapter is cheap."""
        g = self.geometry
        extents = self.extents
        patch = self.flat.inputs
        steps = max(ii // g.pixels, 1)
        row_beats = max(ii // self.rows, 1)
        beats = min(row_beats, steps // g.taps)
        gathered = 0
        if isinstance(self.op, Conv) and g.taps > 1:
            gathered = next((n for n in divisors(g.channels) if g.channels // n <= beats), 0)
        for o in (
            [min(outputs, extents.outputs)] if outputs else _useful_lane_counts(extents.outputs)
        ):
            left = max(steps // ceil_div(extents.outputs, o), 1)
            for t in self._tap_lanes:
                trips = max(min(left // (extents.taps // t), row_beats), 1)
                i = operands // t if operands else ceil_div(extents.inputs, trips)
                if 0 < i <= extents.inputs:
                    even = min(n for n in divisors(extents.inputs) if n >= i)
                    yield from (Folding(Fold(1, o, t, n)) for n in (i, even))
            if gathered and (i := operands or ceil_div(patch, left)) <= patch:
                even = ceil_div(i, gathered) * gathered
                yield from (Folding(Fold(1, o, 1, n), gathered) for n in (i, even))


def dense_addresses(rows: int, trips: Fold) -> AddressGenerator | None:
    """Reads each row once per trip of the output loop. With one trip, no buffer is needed."""
    if trips.outputs == 1:
        return None
    kept = {
        0: np.arange(rows) * trips.groups * trips.inputs,
        1: np.arange(trips.groups) * trips.inputs,
    }
    read = InductionVariable({**kept, 3: np.arange(trips.inputs)})
    return AddressGenerator(
        (rows, trips.groups, trips.outputs, trips.inputs),
        read,
        read,
        InductionVariable(kept),
        loop_names=("row", "group", "output", "input"),
    )


def _starts(axis: WindowAxis, length: int) -> Array:
    return np.arange(axis.positions(length)) * axis.stride - axis.before


def window_addresses(
    g: Geometry, extents: Fold, lanes: Fold, pad_value: int
) -> AddressGenerator | None:
    """The addresses of a sliding window, or None if the layer needs no buffer.

    Loops 0 to 7 are those of `_WINDOW_LOOPS`.
    """
    trips = extents.trips(lanes)
    if g.y == g.x == WindowAxis():
        return dense_addresses(g.pixels, trips)
    row_beats = trips.groups * trips.inputs
    across = min(lanes.taps, g.x.kernel)
    line = g.width * row_beats
    down = lanes.taps // across
    ys = _starts(g.y, g.height)
    xs = _starts(g.x, g.width)
    dy = np.arange(g.y.kernel).reshape(-1, down) * g.y.dilation
    dx = np.arange(g.x.kernel).reshape(-1, across) * g.x.dilation
    ports = [(y, x) for y in dy[0].tolist() for x in dx[0].tolist()]
    image = np.arange(g.images) * g.height * line
    read = {0: image, 1: ys * line, 2: xs * row_beats, 3: np.arange(trips.groups) * trips.inputs}
    read |= {5: dy[:, 0] * line, 6: dx[:, 0] * row_beats, 7: np.arange(trips.inputs)}
    need = {0: image, 1: np.clip(ys + g.y.span - 1, 0, g.height - 1) * line}
    need[2] = np.clip(xs + g.x.span, 1, g.width) * row_beats - 1
    # Padding above the image takes up buffer space, so that `keep` stays a sum of a row term and a
    # column term.
    keep = {0: image, 1: np.clip(ys, -g.height, g.height - 1) * line}
    keep[2] = np.clip(xs, 0, g.width) * row_beats
    endless = [isinstance(axis, EndlessAxis) for axis in (g.y, g.x)]
    if any(endless):
        keep |= {1: read[1]} if endless[0] else {2: read[2]}
    borders = [
        Border(
            InductionVariable({1 + axis: starts, 5 + axis: taps[:, 0]}),
            [p[axis] for p in ports],
            length,
            "yx"[axis],
            endless[axis],
        )
        for axis, (starts, taps, length) in enumerate(((ys, dy, g.height), (xs, dx, g.width)))
        if starts[0] < 0 or starts[-1] + taps.max() >= length
    ]
    lengths = [g.images, len(ys), len(xs), trips.groups, trips.outputs]
    lengths += len(dy), len(dx), trips.inputs
    offsets = [y * line + x * row_beats for y, x in ports]
    return AddressGenerator(
        lengths,
        InductionVariable(read),
        InductionVariable(need),
        InductionVariable(keep),
        offsets,
        borders,
        pad_value,
        _WINDOW_LOOPS,
    )
