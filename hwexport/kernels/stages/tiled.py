"""A convolution of bytes as an implicit GEMM, with tiles of both operands in shared memory."""

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import QUAD, Ref
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule, tiled_shape
from hwexport.kernels.stages.base import store_rows
from hwexport.kernels.stages.pixels import OutputPixel, Tap
from hwexport.kernels.stages.tiles import CooperativeTiles, RegisterTiles, Tiles
from hwexport.kernels.stages.windows import WindowStage
from hwexport.kernels.storage import ByteForm, ConstantPool


class TiledStage(WindowStage):
    """A workgroup computes `rows` pixels by `columns` channels.

    The loop runs over the input words of all taps, `depth` at a time. Each iteration loads the next
    tiles into registers before it multiplies, so that the wait for them is hidden.
    """

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(group, problem, schedule, profile)
        op = self.node.op
        assert isinstance(op, Conv)
        self.matrix = profile.traits.matrix if schedule.product == "matrix" else None
        self.can_chain = not self.matrix  # its memory model has no coherent buffers
        self.signed = not (schedule.product == "dot" and profile.traits.mixed_dot)
        self.form = ByteForm.of(problem.source, self.signed)
        self.rows, self.columns = tiled_shape(schedule, profile.workgroup_size)
        self.depth = TILE_DEPTH * schedule.unroll[2]
        self.iterations = ceil_div(problem.geometry.taps * problem.cells, self.depth)
        last = problem.result.channels - 1
        outputs = np.arange(self.channel_blocks * self.columns).clip(max=last)
        padded = np.pad(op.weights, ((0, 0), (0, 0), (0, -problem.inputs_per_group % 4)))
        words = padded[outputs].astype(np.int8).reshape(len(outputs), -1).view("<u4")
        words = np.pad(words, ((0, 0), (0, -words.shape[1] % self.depth)))
        by_block = words.reshape(self.channel_blocks, self.columns, -1, QUAD)
        self.weight_start = pool.add(
            by_block.transpose(0, 2, 1, 3), key=self if op.parameters else None
        )

    def _fetch(
        self, emitter: ElementEmitter, first_pixel: Index, channel_block: Index, iteration: Index
    ) -> list[tuple[Index, Index, Ref | None, list[Ref]]]:
        """This invocation's quads of an iteration's tiles.

        Each comes with its row and its number in the row, and the condition that it exists.
        """
        memory = emitter.memory
        quads = self.depth // QUAD
        found = []
        for is_weight, count in enumerate((self.rows, self.columns)):
            first_quad, row = memory.grid_position(count)
            for offset in range(0, quads, memory.workgroup_size // count):
                exists = (first_quad + offset).inside(quads)
                quad = (first_quad + offset).clamped(0, quads - 1)
                along = iteration * quads + quad
                if is_weight:
                    at = (channel_block * (self.iterations * quads) + along) * self.columns + row
                    indices = (at * QUAD + i for i in range(QUAD))
                    words = [memory.load("weights", i, self.weight_start) for i in indices]
                else:
                    pixel = OutputPixel.of_row(self.problem, first_pixel + row)
                    words = self._input_quad(emitter, pixel, along)
                found.append((row + is_weight * self.rows, quad, exists, words))
        return found

    def _input_quad(self, emitter: ElementEmitter, pixel: OutputPixel, quad: Index) -> list[Ref]:
        """Four words of the pixel's window. The weights past the window's end are zero."""
        geometry = self.problem.geometry
        cells = self.problem.cells
        total = geometry.taps * cells
        first = quad.clamped(0, ceil_div(total, QUAD) - 1) * QUAD
        words = []
        for i in range(QUAD):
            word = (first + i).clamped(0, total - 1)
            *offsets, plane = word.unravel((geometry.y.kernel, geometry.x.kernel, cells))
            tap = Tap(emitter, self.problem, self.group.source, pixel, offsets)
            words += tap.cell(plane, self.form.flip)
        return words

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder
        memory = emitter.memory
        schedule = self.schedule
        pixel_block, channel_block = self.locate(workgroup)
        first_pixel = pixel_block * self.rows
        if self.matrix:
            tiles: Tiles = CooperativeTiles(emitter, schedule, self.matrix)
        else:
            tiles = RegisterTiles(emitter, schedule, self.signed)

        quads = self._fetch(emitter, first_pixel, channel_block, emitter.zero)
        fetched = [list(map(builder.variable, words)) for *_, words in quads]
        with repeat(builder, self.iterations) as iteration:
            builder.barrier("shared")
            for (row, quad, exists, _), variables in zip(quads, fetched):
                with builder.when(exists):
                    for i, variable in enumerate(variables):
                        tiles.put(row, quad * QUAD + i, builder.load(variable))
            builder.barrier("shared")
            if self.iterations > 1:
                following = (iteration + 1).clamped(0, self.iterations - 1)
                quads = self._fetch(emitter, first_pixel, channel_block, following)
                for (*_, words), variables in zip(quads, fetched):
                    for variable, word in zip(variables, words):
                        builder.store(variable, word)
            tiles.multiply()

        y, x = memory.grid_position(TILE_WIDTH)
        tile = channel_block * (memory.workgroup_size // TILE_WIDTH) + y
        count = ceil_div(self.problem.result.channels, schedule.channels)
        plane = tile.clamped(0, count - 1) * (schedule.channels // self.problem.result.lanes)
        bounds = self.node.output.bounds
        for p, words in enumerate(tiles.results()):
            pixel = OutputPixel.of_row(self.problem, first_pixel + x + p * TILE_WIDTH)
            sums = [Int(builder, (word,), bounds.min, bounds.max) for word in words]
            cells = self.finish(emitter, pixel, tile.inside(count), plane, sums, self.form.offset)
            store_rows(emitter, [cells])
