"""Direct convolution in registers: the loop over a window, and the weights in its order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, combined
from hwexport.kernels.codegen.ir import QUAD
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.base import tile_channels
from hwexport.kernels.stages.pixels import OutputPixel, Tap
from hwexport.kernels.stages.products import (
    DotProducts,
    FloatProducts,
    IntegerProducts,
    PoolingProducts,
    Products,
    WeightSlice,
    WindowTerm,
)
from hwexport.kernels.storage import ConstantPool, Loaded


def with_offset(
    emitter: ElementEmitter, offset: int, first: Index, sums: Sequence[Int]
) -> list[Int]:
    """The sums for the channels from `first` on, if every input were `offset` greater."""
    node = emitter.group.window
    if not offset:
        return list(sums)
    assert node and isinstance(node.op, Conv)
    builder = emitter.builder
    key = "correction", node
    if key not in builder.cache:
        builder.cache[key] = node.op.weights.sum((1, 2), np.int64) * offset
    lo = node.output.bounds.min
    hi = node.output.bounds.max
    if loaded := Loaded.of(node, "weights"):
        ends = (end * offset * node.op.weights[0].size for end in node.op.weight_range)
        loaded = loaded.derived(f"offset {offset}", *sorted(ends))
    corrections = builder.cache[key]
    return [
        combined("sum", total, emitter.lookup(corrections, channel, loaded), lo, hi).within(lo, hi)
        for total, channel in zip(sums, tile_channels(emitter.group, first, len(sums)))
    ]


class WindowSums:
    """Emits the sums of one register tile, for any thread mapping.

    The tiles come in blocks of `block_tiles`. The weights of a block's tiles, and of the members of
    a team, are interleaved, so that the loads of adjacent invocations coalesce.
    """

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
        block_tiles: int,
    ) -> None:
        assert group.window and isinstance(group.window.op, Conv | Pool)
        self.group = group
        self.node = group.window
        self.op = group.window.op
        self.problem = problem
        self.schedule = schedule
        self.block_tiles = block_tiles
        geometry = problem.geometry
        unroll_y, unroll_x, cells = schedule.unroll
        self.packs = ceil_div(min(schedule.channels, problem.result.channels), schedule.fields)
        self.trip_counts = (
            problem.cells // cells // schedule.team,
            geometry.y.kernel // unroll_y,
            geometry.x.kernel // unroll_x,
        )
        """Along the input cells, the window's rows and its columns. They form a single loop."""
        order = list(itertools.product(range(cells), range(unroll_x), range(unroll_y)))
        if profile.wide_loads:  # use up the cells of a wide load before the next one
            order.sort(key=lambda term: (term[0] // QUAD, *term[1:]))
        self._order = order
        """The cell, x and y of each term of an iteration."""
        self._run = QUAD if profile.wide_loads else 1
        self.products = self._choose_products(profile)
        self._origin = self._iteration_words = 0
        if isinstance(self.op, Conv):
            words = self._arrange(self.op.weights)
            self._origin = pool.add(words, key=self if self.op.parameters else None)
            self._iteration_words = words[0, 0].size

    @property
    def offset(self) -> int:
        """What the inputs of the sums lack. See `with_offset`."""
        return self.products.form.offset if isinstance(self.products, DotProducts) else 0

    def _choose_products(self, profile: Profile) -> Products:
        problem = self.problem
        product = self.schedule.product
        if not isinstance(self.op, Conv):
            return PoolingProducts()
        if product in FLOATS:
            return FloatProducts(problem.cell_inputs, FLOATS[product])
        if product == "dot":
            return DotProducts(problem, signed=not profile.traits.mixed_dot)
        widen = profile.device_addresses and self.schedule.mapping != "channels"
        bits = next(n for n in (8, 16, 32) if n >= problem.weight_bits)
        return IntegerProducts(problem.cell_inputs, 32 if widen else bits, self.op.weight_range)

    def _by_cell(self, weights: Array) -> Array:
        """The weights as [output, tap, cell, input].

        If a cell mixes the inputs of several groups, as in a depthwise layer, a dot product takes
        the whole cell, with zeros for the weights of the other lanes. Nothing is unpacked.
        """
        problem = self.problem
        if self.schedule.product == "dot" and not problem.whole_cells:
            lanes = problem.source.lanes
            conv_groups = np.arange(len(weights)) // problem.outputs_per_group
            inputs = conv_groups[:, None] * problem.inputs_per_group + np.arange(problem.cells)
            return weights[..., None] * np.eye(lanes, dtype=np.int8)[inputs % lanes][:, None]
        padding = problem.cells * problem.cell_inputs - problem.inputs_per_group
        padded = np.pad(weights, ((0, 0), (0, 0), (0, padding)))
        return padded.reshape(*weights.shape[:2], problem.cells, problem.cell_inputs)

    def _arrange(self, weights: Array) -> Array:
        """The weights as [block, iteration, run, member, tile of the block, word of the run]."""
        schedule = self.schedule
        team = schedule.team
        blocks = ceil_div(len(weights), schedule.channels * self.block_tiles)
        tiles = blocks * self.block_tiles
        channels = np.arange(self.packs * schedule.fields)
        outputs = np.arange(tiles)[:, None] * schedule.channels + channels
        by_tile = self._by_cell(weights)[outputs.clip(max=len(weights) - 1)]
        inputs = by_tile.shape[-1]
        trips_cells, trips_y, trips_x = self.trip_counts
        unroll_y, unroll_x, cells = schedule.unroll
        by_trip = by_tile.reshape(
            tiles, -1, trips_y, unroll_y, trips_x, unroll_x, trips_cells, team, cells, inputs
        )
        # To [tile, member, the three trip counts, cell, x, y, channel, input].
        by_term = by_trip.transpose(0, 7, 6, 2, 4, 8, 5, 3, 1, 9)
        terms = by_term[:, :, :, :, :, *np.transpose(self._order)]
        iterations = math.prod(self.trip_counts)
        terms = _padded(terms, -3, self.products.terms)
        steps = terms.reshape(-1, self.products.terms, len(channels), inputs).swapaxes(1, 2)
        stored = np.ascontiguousarray(self.products.arrange(steps))
        data = _padded(stored.reshape(tiles * team * iterations, -1).view("u1"), -1, 4 * self._run)
        words = data.view("<u4").reshape(blocks, self.block_tiles, team, iterations, -1, self._run)
        return words.transpose(0, 3, 4, 2, 1, 5)

    def emit(
        self,
        emitter: ElementEmitter,
        pixels: Sequence[OutputPixel],
        tile: Index,
        place: tuple[Index, Index],
        member: Index,
    ) -> list[list[Int]]:
        """A member's part of the sums, as [pixel][channel].

        `place` is the tile's block and its number within the block.
        """
        builder = emitter.builder
        schedule = self.schedule
        iterations = math.prod(self.trip_counts)
        block, within = place
        slot = (member * self.block_tiles + within) * self._run
        first_word = block * (iterations * self._iteration_words) + slot
        pitch = schedule.team * self.block_tiles * self._run
        count = self.packs * schedule.fields
        channels = tile_channels(self.group, tile * schedule.channels, count)
        y = self.node.output.bounds
        kind = self.op.kind if isinstance(self.op, Pool) else "sum"
        sums = [[RunningTotal(builder, kind, y.min, y.max) for _ in channels] for _ in pixels]
        splits = self.problem.splits_for(schedule.product)
        with repeat(builder, splits) as outer, self.products.partial_sums(emitter, sums):
            with repeat(builder, iterations // splits) as inner:
                iteration = outer * (iterations // splits) + inner
                start = first_word + iteration * self._iteration_words
                weights = WeightSlice(self._origin, start, self._run, pitch)
                self._emit_iteration(emitter, pixels, channels, iteration, member, weights)
                self.products.commit()
        return [[total.result() for total in totals] for totals in sums]

    def _emit_iteration(
        self,
        emitter: ElementEmitter,
        pixels: Sequence[OutputPixel],
        channels: Sequence[Index],
        iteration: Index,
        member: Index,
        weights: WeightSlice,
    ) -> None:
        """Takes one convolution group at a time, step by step, to keep few values live."""
        problem = self.problem
        products = self.products
        unroll_y, unroll_x, cells = self.schedule.unroll
        packs_by_first_input = defaultdict(list)
        for pack, channel in enumerate(channels[:: self.schedule.fields]):
            conv_group, _ = divmod(channel, problem.outputs_per_group)
            packs_by_first_input[conv_group * problem.inputs_per_group].append(pack)
        trip_cell, trip_y, trip_x = iteration.unravel(self.trip_counts)
        first_cell = (trip_cell * self.schedule.team + member) * cells
        taps = {}
        for dx, dy in itertools.product(range(unroll_x), range(unroll_y)):
            offsets = trip_y * unroll_y + dy, trip_x * unroll_x + dx
            taps[dx, dy] = [Tap(emitter, problem, self.group.source, p, offsets) for p in pixels]
        for first_input, packs in packs_by_first_input.items():
            terms = []
            for cell, dx, dy in self._order:
                start = (first_cell + cell) * problem.cell_inputs
                within = (start + i for i in range(problem.cell_inputs))
                inputs = [first_input + x for x in within if x.lo < problem.inputs_per_group]
                terms.append(WindowTerm(taps[dx, dy], inputs))
            for step, first in enumerate(range(0, len(terms), products.terms)):
                slices = {
                    pack: weights._replace(first=(step * self.packs + pack) * products.per_step)
                    for pack in packs
                }
                products.accumulate(terms[first : first + products.terms], slices)


def _padded(array: Array, axis: int, multiple: int) -> Array:
    """With zeros at the end of one axis, up to a multiple."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, -array.shape[axis] % multiple
    return np.pad(array, padding) if padding[axis][1] else array
