"""A convolution of bytes as an implicit GEMM, with tiles of both operands in shared memory."""

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Opcode
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule
from hwexport.kernels.stages.pixels import OutputPixel
from hwexport.kernels.stages.tiles import CooperativeTiles, RegisterTiles, Tiles
from hwexport.kernels.stages.windows import WindowStage
from hwexport.kernels.storage import ConstantPool


class TiledStage(WindowStage):
    """A workgroup computes `rows` pixels by `columns` channels.

    The loop runs over the input words of all taps, `TILE_DEPTH` at a time. Both operands are signed
    bytes: 128 is subtracted from an unsigned input, and 128 times the sum of the weights is added
    to the result.
    """

    uses_shared_memory = True

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(group, problem, schedule, profile)
        assert isinstance(self.op, Conv)
        self.rows = schedule.pixels * TILE_WIDTH
        self.columns = schedule.channels * profile.workgroup_size // TILE_WIDTH
        self.iterations = ceil_div(problem.geometry.taps * problem.cells, TILE_DEPTH)
        outputs = np.arange(self.channel_blocks * self.columns).clip(
            max=problem.result.channels - 1
        )
        cells = np.pad(self.op.weights, ((0, 0), (0, 0), (0, -problem.inputs_per_group % 4)))[
            outputs
        ]
        words = cells.astype(np.int8).reshape(len(outputs), -1).view("<u4")
        words = np.pad(words, ((0, 0), (0, -words.shape[1] % TILE_DEPTH)))
        self.weight_start = pool.add(
            words.reshape(self.channel_blocks, self.columns, -1).transpose(0, 2, 1)
        )
        input_offset = 0 if problem.source.signed else 128
        self.correction = self.op.weights.sum((1, 2), np.int64) * input_offset

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder
        schedule = self.schedule
        geometry = self.problem.geometry
        workgroup_size = emitter.memory.workgroup_size
        pixel_block, block = self.locate(workgroup)
        matrix = self.profile.traits.matrix
        if schedule.product == "matrix" and matrix:
            tiles: Tiles = CooperativeTiles(emitter, schedule, self.rows, self.columns, matrix)
        else:
            tiles = RegisterTiles(emitter, schedule, self.rows, self.columns)
        input_word, input_row = emitter.memory.grid_position(self.rows)
        weight_word, weight_row = emitter.memory.grid_position(self.columns)
        loaded = OutputPixel.of_row(self.problem, pixel_block * self.rows + input_row)
        with repeat(builder, self.iterations) as iteration:
            for k in (
                input_word + first for first in range(0, TILE_DEPTH, workgroup_size // self.rows)
            ):
                at = (iteration * TILE_DEPTH + k).clamped(0, geometry.taps * self.problem.cells - 1)
                ky, kx, plane = at.unravel(
                    (geometry.y.kernel, geometry.x.kernel, self.problem.cells)
                )
                (word,) = self.tap(emitter, loaded, ky, kx).cell(plane)
                if not self.problem.source.signed:
                    word = builder.compute(Opcode.XOR, word, builder.constant(0x80808080))
                tiles.put(input_row, k, word)
            for k in (
                weight_word + first
                for first in range(0, TILE_DEPTH, workgroup_size // self.columns)
            ):
                at = (
                    (block * self.iterations + iteration) * TILE_DEPTH + k
                ) * self.columns + weight_row
                tiles.put(
                    weight_row + self.rows,
                    k,
                    emitter.memory.load("weights", at + self.weight_start),
                )
            tiles.multiply()
        y, x = emitter.memory.grid_position(TILE_WIDTH)
        rows = [x + p * TILE_WIDTH for p in range(schedule.pixels)]
        tile = block * (workgroup_size // TILE_WIDTH) + y
        bounds = self.node.output.bounds
        corrections = [
            emitter.lookup(self.correction, c).low for c in self.channels(tile, schedule.channels)
        ]
        sums = [
            [
                Int(
                    builder,
                    (builder.compute(Opcode.ADD, word, correction),),
                    bounds.min,
                    bounds.max,
                )
                for word, correction in zip(pixel, corrections)
            ]
            for pixel in tiles.results()
        ]
        self.finish(
            emitter,
            [OutputPixel.of_row(self.problem, pixel_block * self.rows + r) for r in rows],
            tile,
            sums,
        )
