"""The stages for convolutions and pools: the base class, and direct convolution in registers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal
from hwexport.kernels.costs import workgroup_cost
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
    WeightSlice,
)
from hwexport.kernels.storage import ConstantPool


class WindowStage(SumStage):
    def __init__(
        self, group: FusionGroup, problem: ProblemShape, schedule: Schedule, profile: Profile
    ) -> None:
        assert group.window and isinstance(group.window.op, Conv | Pool)
        self.group = group
        self.problem = problem
        self.schedule = schedule
        self.profile = profile
        self.node = group.window
        self.op = group.window.op
        self.source: Value = group.source
        self.pixel_blocks, self.channel_blocks = blocks(problem, schedule, profile.workgroup_size)
        self.workgroups = math.prod(self.pixel_blocks) * self.channel_blocks
        self.cost = workgroup_cost(problem, schedule, profile)

    def locate(self, workgroup: Index) -> tuple[Index, Index]:
        """A workgroup's block of pixels and block of channels.

        Consecutive workgroups share their block of the larger operand, which then stays in the
        cache.
        """
        geometry = self.problem.geometry
        problem = self.problem
        weights = geometry.taps * problem.inputs_per_group * problem.result.channels
        if (
            problem.source.interleaved
            or problem.result.interleaved
            or (problem.groups == 1 and problem.source.words > weights)
        ):
            return divmod(workgroup, self.channel_blocks)
        channel_block, pixel_block = divmod(workgroup, math.prod(self.pixel_blocks))
        return pixel_block, channel_block

    def tap(self, emitter: ElementEmitter, pixel: OutputPixel, ky: Index, kx: Index) -> Tap:
        return Tap(emitter, self.problem, self.source, pixel, (ky, kx))

    def finish(
        self,
        emitter: ElementEmitter,
        pixels: Sequence[OutputPixel],
        tile: Index,
        sums: Sequence[Sequence[Int]],
    ) -> None:
        for pixel, totals in zip(pixels, sums):
            self.finish_row(emitter, pixel.row, pixel.in_range, tile, totals)


class RegisterStage(WindowStage):
    """Each invocation loops over the window for its own tile of pixels by channels."""

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(group, problem, schedule, profile)
        geometry = problem.geometry
        fields = schedule.fields
        unroll_y, unroll_x, cells = schedule.unroll
        self.packs = ceil_div(min(schedule.channels, problem.result.channels), fields)
        self.trip_counts = (
            problem.cells // cells,
            geometry.y.kernel // unroll_y,
            geometry.x.kernel // unroll_x,
        )
        """Along the input cells, the window's rows and its columns. They form a single loop."""
        tiles = ceil_div(problem.result.channels, schedule.channels)
        self.pitch = min(tiles, profile.workgroup_size) if schedule.mapping == "channels" else 1
        """How many tiles have their weights interleaved word by word, for coalesced loads."""
        self.products = self._choose_products()
        self.weight_start = self.iteration_words = 0
        if isinstance(self.op, Conv):
            words = self._arrange(self.op.weights)
            self.weight_start = pool.add(words)
            self.iteration_words = words.shape[2]

    def _choose_products(self) -> Products:
        problem = self.problem
        product = self.schedule.product
        if not problem.weight_bits:
            return PoolingProducts()
        if product in FLOATS:
            return FloatProducts(problem.cell_inputs, FLOATS[product])
        if product == "dot":
            return DotProducts()
        widen = self.profile.device_addresses and self.schedule.mapping != "channels"
        bits = next(n for n in (8, 16, 32) if n >= problem.weight_bits)
        return IntegerProducts(problem.cell_inputs, 32 if widen else bits)

    def _arrange(self, weights: Array) -> Array:
        """The weights as [channel block, iteration, word, tile of the block], in order of use."""
        problem = self.problem
        schedule = self.schedule
        tiles = self.channel_blocks * self.pitch
        channels = np.arange(self.packs * schedule.fields)
        outputs = np.arange(tiles)[:, None] * schedule.channels + channels
        padding = problem.cells * problem.cell_inputs - problem.inputs_per_group
        padded = np.pad(weights, ((0, 0), (0, 0), (0, padding)))
        by_tile = padded[outputs.clip(max=len(weights) - 1)]
        trips_cells, trips_y, trips_x = self.trip_counts
        unroll_y, unroll_x, cells = schedule.unroll
        by_iteration = by_tile.reshape(
            tiles, -1, trips_y, unroll_y, trips_x, unroll_x, trips_cells, cells, problem.cell_inputs
        )
        # To [tile, the three trip counts, cell, x, y, channel, input], as `_emit_iteration` reads.
        stored = self.products.arrange(by_iteration.transpose(0, 6, 2, 4, 7, 5, 3, 1, 8))
        iterations = math.prod(self.trip_counts)
        data = np.ascontiguousarray(stored).reshape(tiles, iterations, -1).view(np.uint8)
        if padding := -data.shape[2] % 4:
            data = np.pad(data, ((0, 0), (0, 0), (0, padding)))
        words = data.view("<u4").reshape(self.channel_blocks, self.pitch, iterations, -1)
        return words.transpose(0, 2, 3, 1)

    def _pixels(self, emitter: ElementEmitter, block: Index) -> list[OutputPixel]:
        schedule = self.schedule
        problem = self.problem
        offsets = range(self.schedule.pixels)
        workgroup_size = emitter.memory.workgroup_size
        if schedule.mapping == "channels":
            return [OutputPixel.of_row(problem, block * schedule.pixels + p) for p in offsets]
        if schedule.mapping == "flat":
            first = block * schedule.pixels * workgroup_size + emitter.memory.invocation
            return [OutputPixel.of_row(problem, first + p * workgroup_size) for p in offsets]
        image, down, across = block.unravel(self.pixel_blocks)
        y, x = emitter.memory.grid_position(schedule.width)
        top = (down * (workgroup_size // schedule.width) + y) * schedule.pixels
        return [
            OutputPixel.at(problem, image, top + p, across * schedule.width + x) for p in offsets
        ]

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        pixel_block, block = self.locate(workgroup)
        pixels = self._pixels(emitter, pixel_block)
        tile = block
        iterations = math.prod(self.trip_counts)
        weights = block * (iterations * self.iteration_words * self.pitch) + self.weight_start
        if self.schedule.mapping == "channels":
            tile = block * emitter.memory.workgroup_size + emitter.memory.invocation
            weights = weights + emitter.memory.invocation
        channels = self.channels(tile, self.packs * self.schedule.fields)
        builder = emitter.builder
        y = self.node.output.bounds
        kind = self.op.kind if isinstance(self.op, Pool) else "sum"
        sums = [[RunningTotal(builder, kind, y.min, y.max) for _ in channels] for _ in pixels]
        splits = self.problem.splits_for(self.schedule.product)
        with repeat(builder, splits) as outer, self.products.partial_sums(emitter, sums):
            with repeat(builder, iterations // splits) as inner:
                iteration = outer * (iterations // splits) + inner
                start = weights + iteration * (self.iteration_words * self.pitch)
                self._emit_iteration(emitter, pixels, channels, iteration, start)
                self.products.commit()
        results = [[total.result() for total in totals] for totals in sums]
        self.finish(emitter, pixels, tile, results)

    def _emit_iteration(
        self,
        emitter: ElementEmitter,
        pixels: Sequence[OutputPixel],
        channels: Sequence[Index],
        iteration: Index,
        weights: Index,
    ) -> None:
        """Takes one convolution group at a time, cell by cell, to keep few values live."""
        problem = self.problem
        unroll_y, unroll_x, cells = self.schedule.unroll
        packs_by_first_input = defaultdict(list)
        for pack, channel in enumerate(channels[:: self.schedule.fields]):
            conv_group, _ = divmod(channel, problem.outputs_per_group)
            packs_by_first_input[conv_group * problem.inputs_per_group].append(pack)
        trip_cell, trip_y, trip_x = iteration.unravel(self.trip_counts)
        top = trip_y * unroll_y
        left = trip_x * unroll_x
        taps = [
            [self.tap(emitter, pixel, top + dy, left + dx) for pixel in pixels]
            for dx, dy in itertools.product(range(unroll_x), range(unroll_y))
        ]
        for first_input, packs in packs_by_first_input.items():
            for index, (cell, pixel_taps) in enumerate(itertools.product(range(cells), taps)):
                cell_start = (trip_cell * cells + cell) * problem.cell_inputs
                offsets = (cell_start + i for i in range(problem.cell_inputs))
                inputs = [first_input + x for x in offsets if x.lo < problem.inputs_per_group]
                for pack in packs:
                    first_weight = (index * self.packs + pack) * self.products.per_cell
                    weight_slice = WeightSlice(weights, self.pitch, first_weight)
                    self.products.accumulate(pixel_taps, inputs, pack, weight_slice)
