"""The stages for convolutions and pools."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal
from hwexport.kernels.costs import group_cost
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, blocks
from hwexport.kernels.stages.base import SumStage
from hwexport.kernels.stages.pixels import OutputPixel, Tap
from hwexport.kernels.stages.products import (
    DotProducts,
    FloatProducts,
    IntegerProducts,
    PoolingProducts,
    Products,
    Weights,
)
from hwexport.kernels.storage import ConstantPool


class WindowStage(SumStage):
    def __init__(
        self, step: FusionGroup, work: ProblemShape, schedule: Schedule, profile: Profile
    ) -> None:
        assert step.window and isinstance(step.window.op, Conv | Pool)
        self.step = step
        self.work = work
        self.schedule = schedule
        self.profile = profile
        self.node = step.window
        self.op = step.window.op
        self.source: Value = step.source
        self.along, self.across = blocks(work, schedule, profile.workgroup)
        self.groups = math.prod(self.along) * self.across
        self.cost = group_cost(work, schedule, profile)

    def locate(self, group: Index) -> tuple[Index, Index]:
        """A workgroup's block of pixels and of channels. The larger operand changes least often."""
        g = self.work.geometry
        work = self.work
        weights = g.taps * work.inputs * work.result.channels
        if (
            work.source.interleaved
            or work.result.interleaved
            or (work.groups == 1 and work.source.words > weights)
        ):
            return divmod(group, self.across)
        channels, pixels = divmod(group, math.prod(self.along))
        return pixels, channels

    def tap(self, code: Elements, place: OutputPixel, ky: Index, kx: Index) -> Tap:
        return Tap(code, self.work, self.source, place, (ky, kx))

    def finish(
        self,
        code: Elements,
        places: Sequence[OutputPixel],
        tile: Index,
        sums: Sequence[Sequence[Int]],
    ) -> None:
        for place, totals in zip(places, sums):
            self.finish_row(code, place.row, place.wanted, tile, totals)


class RegisterStage(WindowStage):
    """Each invocation walks the window by itself."""

    def __init__(
        self,
        step: FusionGroup,
        work: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(step, work, schedule, profile)
        g = work.geometry
        fields = schedule.fields
        (uy, ux, cells) = schedule.unroll
        self.units = ceil_div(min(schedule.channels, work.result.channels), fields)
        self.passes = work.cells // cells, g.y.kernel // uy, g.x.kernel // ux
        tiles = ceil_div(work.result.channels, schedule.channels)
        self.pitch = min(tiles, profile.workgroup) if schedule.spread == "channels" else 1
        """The tiles whose weights alternate word by word, since neighbours load them together."""
        self.products = self._choose_products()
        self.weight_start = self.pass_words = 0
        if isinstance(self.op, Conv):
            words = self._arrange(self.op.weights)
            self.weight_start = pool.add(words)
            self.pass_words = words.shape[2]

    def _choose_products(self) -> Products:
        work = self.work
        product = self.schedule.product
        if not work.weight_bits:
            return PoolingProducts()
        if product in FLOATS:
            return FloatProducts(work.cell_inputs, FLOATS[product])
        if product == "dot":
            return DotProducts()
        widen = self.profile.addresses and self.schedule.spread != "channels"
        bits = next(n for n in (8, 16, 32) if n >= work.weight_bits)
        return IntegerProducts(work.cell_inputs, 32 if widen else bits)

    def _arrange(self, weights: Array) -> Array:
        """As [block of tiles, pass, word, tile of the block], and in a pass in the order of use."""
        work = self.work
        s = self.schedule
        tiles = self.across * self.pitch
        outputs = np.arange(tiles)[:, None] * s.channels + np.arange(self.units * s.fields)
        spare = work.cells * work.cell_inputs - work.inputs
        chosen = np.pad(weights, ((0, 0), (0, 0), (0, spare)))[outputs.clip(max=len(weights) - 1)]
        (nc, ny, nx) = self.passes
        (uy, ux, cells) = s.unroll
        split = chosen.reshape(tiles, -1, ny, uy, nx, ux, nc, cells, work.cell_inputs)
        stored = self.products.arrange(split.transpose(0, 6, 2, 4, 7, 5, 3, 1, 8))
        data = np.ascontiguousarray(stored).reshape(tiles, nc * ny * nx, -1).view(np.uint8)
        if spare := -data.shape[2] % 4:
            data = np.pad(data, ((0, 0), (0, 0), (0, spare)))
        words = data.view("<u4").reshape(self.across, self.pitch, nc * ny * nx, -1)
        return words.transpose(0, 2, 3, 1)

    def _places(self, code: Elements, block: Index) -> list[OutputPixel]:
        s = self.schedule
        work = self.work
        each = range(self.schedule.pixels)
        workgroup = code.memory.workgroup
        if s.spread == "channels":
            return [OutputPixel.of_row(work, block * s.pixels + p) for p in each]
        if s.spread == "flat":
            first = block * s.pixels * workgroup + code.memory.lane
            return [OutputPixel.of_row(work, first + p * workgroup) for p in each]
        (image, down, across) = block.unravel(self.along)
        (y, x) = code.memory.lanes(s.width)
        top = (down * (workgroup // s.width) + y) * s.pixels
        return [OutputPixel.at(work, image, top + p, across * s.width + x) for p in each]

    def emit(self, code: Elements, group: Index) -> None:
        pixels, block = self.locate(group)
        places = self._places(code, pixels)
        tile = block
        passes = math.prod(self.passes)
        weights = block * (passes * self.pass_words * self.pitch) + self.weight_start
        if self.schedule.spread == "channels":
            tile = block * code.memory.workgroup + code.memory.lane
            weights = weights + code.memory.lane
        channels = self.channels(tile, self.units * self.schedule.fields)
        m = code.builder
        y = self.node.output.bounds
        kind = getattr(self.op, "kind", "sum")
        sums = [[RunningTotal(m, kind, y.min, y.max) for _ in channels] for _ in places]
        rounds = self.work.rounds_of(self.schedule.product)
        with repeat(m, rounds) as outer, self.products.round(code, sums):
            with repeat(m, passes // rounds) as inner:
                turn = outer * (passes // rounds) + inner
                start = weights + turn * (self.pass_words * self.pitch)
                self._pass(code, places, channels, turn, start)
                self.products.commit()
        self.finish(code, places, tile, [[total.result() for total in pixel] for pixel in sums])

    def _pass(
        self,
        code: Elements,
        places: Sequence[OutputPixel],
        channels: Sequence[Index],
        turn: Index,
        weights: Index,
    ) -> None:
        """The order keeps few values live: a group of channels, and in it a cell, at a time."""
        work = self.work
        (uy, ux, cells) = self.schedule.unroll
        readers = defaultdict(list)
        for unit, channel in enumerate(channels[:: self.schedule.fields]):
            readers[divmod(channel, work.sharing)[0] * work.inputs].append(unit)
        first, top, left = (at * n for at, n in zip(turn.unravel(self.passes), (cells, uy, ux)))
        taps = {
            (dx, dy): [self.tap(code, place, top + dy, left + dx) for place in places]
            for dx, dy in itertools.product(range(ux), range(uy))
        }
        for start, units in readers.items():
            for step, (cell, where) in enumerate(itertools.product(range(cells), taps)):
                offsets = ((first + cell) * work.cell_inputs + i for i in range(work.cell_inputs))
                inputs = [start + offset for offset in offsets if offset.lo < work.inputs]
                for unit in units:
                    at = (step * self.units + unit) * self.products.per_cell
                    self.products.take(taps[where], inputs, unit, Weights(weights, self.pitch, at))
