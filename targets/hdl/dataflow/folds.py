"""The ways to spread the loops of a convolution or a pool over lanes and cycles."""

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
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, Border, Track


@cache
def _shares(total: int) -> list[int]:
    """The lane counts worth having: each is the least that takes its number of turns."""
    return sorted({ceil_div(total, turns) for turns in range(1, total + 1)})


class Fold(NamedTuple):
    """A count for each loop of a layer: all of it, or what is done in one cycle."""

    groups: int
    outputs: int
    taps: int
    inputs: int

    @property
    def size(self) -> int:
        return math.prod(self)

    def turns(self, lanes: Fold) -> Fold:
        return Fold(*map(ceil_div, self, lanes))


class Folding(NamedTuple):
    lanes: Fold
    gathered: int = 0
    """If not zero, each patch is first read out once, so many channels a beat, and the layer
    runs as a dense one on it. Lanes then span taps freely, with one copy of the line buffer."""


@dataclass(frozen=True, eq=False)
class LoopNest:
    """The loops of a node with a window."""

    node: Node

    @cached_property
    def op(self) -> Conv | Pool:
        assert isinstance(self.node.op, Conv | Pool)
        return self.node.op

    @cached_property
    def weight_range(self) -> tuple[int, int]:
        assert isinstance(self.op, Conv)
        return int(self.op.weights.min()), int(self.op.weights.max())

    @cached_property
    def covers(self) -> bool:
        """Its window is the whole image."""
        g = Geometry.of(self.op.window, self.node.inputs[0].shape)
        return g.taps == g.height * g.width and not is_padded(self.op.window)

    @cached_property
    def geometry(self) -> Geometry:
        """A convolution that covers its image is a dense layer on it."""
        g = Geometry.of(self.op.window, self.node.inputs[0].shape)
        if self.covers and isinstance(self.op, Conv) and self.op.groups == 1:
            return Geometry(g.images, 1, 1, g.taps * g.channels, WindowAxis(), WindowAxis())
        return g

    @property
    def rows(self) -> int:
        return self.geometry.images * self.geometry.height * self.geometry.width

    @cached_property
    def whole(self) -> Fold:
        g = self.geometry
        groups = self.op.groups if isinstance(self.op, Conv) else g.channels
        return Fold(groups, self.node.output.channels // groups, g.taps, g.channels // groups)

    @property
    def flat(self) -> Fold:
        """The loops of the dense layer on gathered patches."""
        return Fold(1, self.whole.outputs, 1, self.whole.taps * self.whole.inputs)

    def loops(self, folding: Folding) -> Fold:
        return self.flat if folding.gathered else self.whole

    def cycles(self, folding: Folding) -> int:
        g = self.geometry
        lanes = folding.lanes
        planes = ceil_div(g.channels, folding.gathered or lanes.groups * lanes.inputs)
        steps = self.loops(folding).turns(lanes).size
        if folding.gathered:
            steps = max(steps, g.taps * planes)
        return max(g.pixels * steps, self.rows * planes)

    def foldings(
        self, pace: int, outputs: int | None = None, operands: int | None = None
    ) -> list[Folding]:
        """Those that take at most `pace` cycles with no lane to spare, the smallest first.

        With lanes of `outputs` or `operands` given, the fastest if none is that fast.
        """
        grouped = self.whole.groups > 1
        tried = self._grouped(outputs) if grouped else self._ungrouped(pace, outputs, operands)
        found = [
            f
            for f in dict.fromkeys(tried)
            if outputs in (None, f.lanes.groups * f.lanes.outputs)
            and operands in (None, f.lanes.taps * f.lanes.inputs)
        ]
        limit = max(pace, min(map(self.cycles, found), default=0))
        return sorted((f for f in found if self.cycles(f) <= limit), key=lambda f: f.lanes.size)

    @property
    def _tap_lanes(self) -> list[int]:
        """Part of a row of the kernel, or whole rows."""
        g = self.geometry
        return [*divisors(g.x.kernel), *(n * g.x.kernel for n in divisors(g.y.kernel)[1:])]

    def _grouped(self, outputs: int | None) -> Iterator[Folding]:
        """A beat holds part of one group, or whole groups."""
        whole = self.whole
        shapes = [(1, o, i) for o in divisors(whole.outputs) for i in divisors(whole.inputs)]
        counts = [*_shares(whole.groups), min((outputs or 1) // whole.outputs, whole.groups)]
        shapes += [(n, whole.outputs, whole.inputs) for n in counts if n > 1]
        return (Folding(Fold(n, o, t, i)) for n, o, i in shapes for t in self._tap_lanes)

    def _ungrouped(self, pace: int, outputs: int | None, operands: int | None) -> Iterator[Folding]:
        """Each has the fewest lanes of inputs that will do, or a few more that adapt cheaply."""
        g = self.geometry
        whole = self.whole
        patch = self.flat.inputs
        steps = max(pace // g.pixels, 1)
        planes = max(pace // self.rows, 1)
        beats = min(planes, steps // g.taps)
        gathered = 0
        if isinstance(self.op, Conv) and g.taps > 1:
            gathered = next((n for n in divisors(g.channels) if g.channels // n <= beats), 0)
        for o in [min(outputs, whole.outputs)] if outputs else _shares(whole.outputs):
            left = max(steps // ceil_div(whole.outputs, o), 1)
            for t in self._tap_lanes:
                turns = max(min(left // (whole.taps // t), planes), 1)
                i = operands // t if operands else ceil_div(whole.inputs, turns)
                if 0 < i <= whole.inputs:
                    even = min(n for n in divisors(whole.inputs) if n >= i)
                    yield from (Folding(Fold(1, o, t, n)) for n in (i, even))
            if gathered and (i := operands or ceil_div(patch, left)) <= patch:
                even = ceil_div(i, gathered) * gathered
                yield from (Folding(Fold(1, o, 1, n), gathered) for n in (i, even))


def dense_walk(rows: int, turns: Fold) -> AddressGenerator | None:
    """Each row is read once for each turn of outputs, and so needs no buffer if that is once."""
    if turns.outputs == 1:
        return None
    kept = {
        0: np.arange(rows) * turns.groups * turns.inputs,
        1: np.arange(turns.groups) * turns.inputs,
    }
    read = Track({**kept, 3: np.arange(turns.inputs)})
    return AddressGenerator(
        (rows, turns.groups, turns.outputs, turns.inputs), read, read, Track(kept)
    )


def _starts(slide: WindowAxis, length: int) -> Array:
    return np.arange(slide.positions(length)) * slide.stride - slide.before


def window_walk(g: Geometry, whole: Fold, lanes: Fold, pad_value: int) -> AddressGenerator | None:
    """The loops are the image, its row and column, groups, outputs, two of taps, and inputs."""
    turns = whole.turns(lanes)
    if g.y == g.x == WindowAxis():
        return dense_walk(g.pixels, turns)
    planes = turns.groups * turns.inputs
    across = min(lanes.taps, g.x.kernel)
    line = g.width * planes
    down = lanes.taps // across
    ys = _starts(g.y, g.height)
    xs = _starts(g.x, g.width)
    dy = np.arange(g.y.kernel).reshape(-1, down) * g.y.dilation
    dx = np.arange(g.x.kernel).reshape(-1, across) * g.x.dilation
    ports = [(y, x) for y in dy[0].tolist() for x in dx[0].tolist()]
    image = np.arange(g.images) * g.height * line
    read = {0: image, 1: ys * line, 2: xs * planes, 3: np.arange(turns.groups) * turns.inputs}
    read |= {5: dy[:, 0] * line, 6: dx[:, 0] * planes, 7: np.arange(turns.inputs)}
    need = {0: image, 1: np.clip(ys + g.y.span - 1, 0, g.height - 1) * line}
    need[2] = np.clip(xs + g.x.span, 1, g.width) * planes - 1
    # Padding above an image keeps its room, so that the rows' and the columns' shares add up.
    keep = {0: image, 1: np.clip(ys, -g.height, g.height - 1) * line}
    keep[2] = np.clip(xs, 0, g.width) * planes
    borders = [
        Border(Track({1 + axis: starts, 5 + axis: taps[:, 0]}), [p[axis] for p in ports], length)
        for axis, (starts, taps, length) in enumerate(((ys, dy, g.height), (xs, dx, g.width)))
        if starts[0] < 0 or starts[-1] + taps.max() >= length
    ]
    lengths = [g.images, len(ys), len(xs), turns.groups, turns.outputs]
    lengths += len(dy), len(dx), turns.inputs
    offsets = [y * line + x * planes for y, x in ports]
    return AddressGenerator(
        lengths, Track(read), Track(need), Track(keep), offsets, borders, pad_value
    )
