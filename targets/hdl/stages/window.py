"""Convolutions, dense layers and pools: a line buffer, a weight ROM and an array of MACs."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array, Node
from hwexport.ir.sums import Conv, Pool, weight_width
from hwexport.ir.window import Geometry, Slide
from hwexport.targets.hdl.logic import (
    Count,
    Logic,
    Pipe,
    Wire,
    greater,
    shape_of,
    split,
    tree_levels,
)
from hwexport.targets.hdl.stage import Cost, Jobs
from hwexport.targets.hdl.stages.buffered import Buffered


def _turns(total: int, at_once: int) -> int:
    return -(-total // at_once)


def _shares(total: int) -> list[int]:
    """The lane counts worth having: each is the least that takes its number of turns."""
    return np.unique(-(-total // np.arange(1, total + 1))).tolist()  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Fold:
    """A count for each loop of a layer: all of it, or what is done in one cycle."""

    groups: int
    outputs: int
    taps: int
    inputs: int

    @staticmethod
    def whole(node: Node) -> Fold:
        op = node.op
        if isinstance(op, Conv):
            outputs, taps, inputs = op.weights.shape
            return Fold(op.groups, outputs // op.groups, taps, inputs)
        assert isinstance(op, Pool)
        return Fold(node.output.channels, 1, Geometry.of(op.window, node.inputs[0].shape).taps, 1)

    @property
    def size(self) -> int:
        return self.groups * self.outputs * self.taps * self.inputs

    def turns(self, lanes: Fold) -> Fold:
        return Fold(
            _turns(self.groups, lanes.groups),
            _turns(self.outputs, lanes.outputs),
            _turns(self.taps, lanes.taps),
            _turns(self.inputs, lanes.inputs),
        )

    def foldings(self, turns: int) -> Iterator[Fold]:
        """Ways to finish in `turns` cycles. A beat holds part of one group, or whole groups."""

        def options(total: int) -> list[int]:
            return [n for n in _shares(total) if self.groups == 1 or total % n == 0]

        shapes = [(1, o, i) for o in options(self.outputs) for i in options(self.inputs)]
        shapes += [(g, self.outputs, self.inputs) for g in _shares(self.groups)[1:]]
        for groups, outputs, inputs in shapes:
            if passes := turns // self.turns(Fold(groups, outputs, self.taps, inputs)).size:
                yield Fold(groups, outputs, _turns(self.taps, passes), inputs)


@dataclass(frozen=True)
class _Axis:
    """For each position of the window on an axis: where it starts, and what it needs and frees."""

    starts: Array
    ends: Array
    floors: Array

    @staticmethod
    def of(slide: Slide, length: int) -> _Axis:
        starts = np.arange(slide.positions(length)) * slide.stride - slide.before
        return _Axis(starts, np.clip(starts + slide.span, 1, length), np.clip(starts, 0, length))


@dataclass(eq=False)
class Window(Buffered):
    node: Node
    fold: Fold

    @cached_property
    def op(self) -> Conv | Pool:
        assert isinstance(self.node.op, Conv | Pool)
        return self.node.op

    @property
    def kind(self) -> str:
        return self.op.name

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.op.window, self.node.inputs[0].shape)

    @cached_property
    def turns(self) -> Fold:
        return Fold.whole(self.node).turns(self.fold)

    @property
    def multipliers(self) -> int:
        return self.fold.size if isinstance(self.op, Conv) else 0

    @property
    def latency(self) -> int:
        """Memory, operands, products, the tree, the accumulator, and the result's register."""
        return 4 + isinstance(self.op, Conv) + tree_levels(self.fold.taps * self.fold.inputs)

    def _axes(self) -> tuple[_Axis, _Axis]:
        g = self.geometry
        return _Axis.of(g.y, g.height), _Axis.of(g.x, g.width)

    def list_jobs(self) -> Jobs:
        g, planes, (y, x) = self.geometry, self.inputs[0].planes, self._axes()
        image = np.arange(g.images)[:, None, None] * g.height * g.width
        needs = (image + (y.ends[:, None] - 1) * g.width + x.ends) * planes - 1
        inside = (y.starts >= 0) & (y.starts < g.height)
        keeps = (image + y.floors[:, None] * g.width + inside[:, None] * x.floors) * planes
        pixel, plane = np.divmod(np.arange(self.output.beats), self.output.planes)
        delays = (plane + 1) * self.turns.taps * self.turns.inputs - 1 + self.latency
        return Jobs(g.pixels, [needs.ravel()], pixel, delays, self.turns.size, keeps.ravel())

    def _weight_words(self, weights: Array) -> Array:
        """A row for each cycle of a pixel, with zeros for the lanes that have no work."""
        pairs = list(zip(vars(self.turns).values(), vars(self.fold).values()))
        grouped = weights.reshape(*vars(Fold.whole(self.node)).values())
        padded = np.pad(grouped, [(0, a * b - n) for (a, b), n in zip(pairs, grouped.shape)])
        return (
            padded.reshape(*np.ravel(pairs))
            .transpose(0, 2, 4, 6, 1, 3, 5, 7)
            .reshape(-1, self.fold.size)
        )

    def cost(self) -> Cost:
        fold, x, total = self.fold, self.inputs[0].bounds.bits, self.output.bounds.bits
        operands = fold.taps * self.inputs[0].width
        cost = self.buffer_cost(fold.taps) + Cost(operands / 2 + 40, operands + 40)
        cost += Cost(total, 2 * total) * self.output.lanes
        if isinstance(self.op, Conv):
            w = weight_width(self.node)
            cost += (
                Cost.of_memory(self.turns.size, w * fold.size, False)
                + Cost.of_product(x, w) * fold.size
            )
            x += w
        return cost + Cost(x + 2, (x + 2) / 3) * (fold.size - self.output.lanes)

    def _requests(self, logic: Logic) -> tuple[Pipe, list[Wire]]:
        """Walk the window over the image, and read a word for each lane of taps."""
        g, turns, planes, (y, x) = self.geometry, self.turns, self.inputs[0].planes, self._axes()
        pipe = Pipe(logic, 1)
        counts = logic.loops(pipe.taken, g.images, g.out_height, g.out_width, *vars(turns).values())
        image, row, column, group, _, tap, part = counts
        line, follow = g.width * planes, logic.follow

        def along(count: Count, step: int) -> Wire:
            return follow(count, np.arange(count.length) * step)

        start, top, left = (
            along(image, g.height * line),
            follow(row, y.starts),
            follow(column, x.starts),
        )
        down, across = follow(row, y.starts * line), follow(column, x.starts * planes)

        def clipped(at: Wire, table: Array, offset: int, unit: int, starts: Array) -> Wire:
            """`table * unit`, which is `at + offset` but for a floor and a ceiling."""
            free, value = starts * unit + offset, logic.wire(at + offset)
            lo, hi = int(table.min()) * unit, int(table.max()) * unit
            value = hdl.Mux(value < lo, lo, value) if free.min() < lo else value
            return logic.wire(hdl.Mux(value > hi, hi, value) if free.max() > hi else value)

        need = start + clipped(down, y.ends - 1, (g.y.span - 1) * line, line, y.starts)
        need += clipped(across, x.ends, g.x.span * planes, planes, x.starts)
        moving = hdl.Mux(
            (top >= 0) & (top < g.height), clipped(across, x.floors, 0, planes, x.starts), 0
        )
        keep = start + clipped(down, y.floors, 0, line, y.starts) + moving
        corner = logic.wire(start + down + across + along(group, turns.inputs) + part.value)

        addresses = []
        for lane in range(self.fold.taps):
            taps = np.arange(turns.taps) * self.fold.taps + lane
            ky, kx = np.divmod(np.minimum(taps, g.taps - 1), g.x.kernel)
            dy, dx = ky * g.y.dilation, kx * g.x.dilation
            addresses.append(corner + follow(tap, dy * line + dx * planes))
            inside = hdl.C(1)
            for at, starts, offsets, length in (
                (top, y.starts, dy, g.height),
                (left, x.starts, dx, g.width),
            ):
                if starts[0] + offsets.min() < 0 or starts[-1] + offsets.max() >= length:
                    position = logic.wire(at + follow(tap, offsets))
                    inside = inside & (position >= 0) & (position < length)
            pipe.carried[f"inside{lane}"] = inside
            if taps[-1] >= g.taps and isinstance(self.op, Pool) and self.op.kind == "sum":
                pipe.carried[f"spare{lane}"] = tap.last  # a maximum may see a tap twice
        pipe.carried.update(first=tap.first & part.first, last=tap.last & part.last)
        return self.read(logic, pipe, image.wraps, addresses, need, keep)

    def build(self, logic: Logic) -> None:
        op, fold, shape = self.op, self.fold, shape_of(self.output.bounds)
        pipe, words = self._requests(logic)
        weights = []
        if isinstance(op, Conv):
            (turn,) = logic.loops(pipe.taken, self.turns.size)
            weights = logic.rom("weights", self._weight_words(op.weights), turn.value, pipe.enable)
        pipe.register()
        seen = []
        for lane, word in enumerate(words):
            inside, spare = (
                pipe.carried.pop(f"inside{lane}"),
                pipe.carried.pop(f"spare{lane}", None),
            )
            for x in split(word, shape_of(self.inputs[0].bounds)):
                x = x if isinstance(inside, hdl.Const) else hdl.Mux(inside, x, int(op.fill))
                seen.append(x if spare is None else hdl.Mux(spare, 0, x))
        held = pipe.register([*seen, *weights])
        terms = [
            held[(tap * fold.groups + group) * fold.inputs + i]
            for group, _, tap, i in np.ndindex(*vars(fold).values())
        ]
        if weights:
            terms = pipe.register([x * w for x, w in zip(terms, held[len(seen) :])])
        combine = greater if isinstance(op, Pool) and op.kind == "max" else operator.add
        size = fold.taps * fold.inputs
        sums = pipe.reduce(
            [terms[at : at + size] for at in range(0, len(terms), size)], combine, shape
        )
        pipe.finish(pipe.register(pipe.accumulate(sums, combine, shape)), shape, self.latency)
