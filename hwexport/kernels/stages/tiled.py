"""A convolution of bytes as an implicit GEMM, with tiles of both operands in shared memory."""

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Opcode, Ref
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
        last = problem.result.channels - 1
        outputs = np.arange(self.channel_blocks * self.columns).clip(max=last)
        padded = np.pad(self.op.weights, ((0, 0), (0, 0), (0, -problem.inputs_per_group % 4)))
        words = padded[outputs].astype(np.int8).reshape(len(outputs), -1).view("<u4")
        words = np.pad(words, ((0, 0), (0, -words.shape[1] % TILE_DEPTH)))
        by_block = words.reshape(self.channel_blocks, self.columns, -1)
        self.weight_start = pool.add(by_block.transpose(0, 2, 1))
        input_offset = 0 if problem.source.signed else 128
        self.correction = self.op.weights.sum((1, 2), np.int64) * input_offset

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder
        memory = emitter.memory
        schedule = self.schedule
        pixel_block, channel_block = self.locate(workgroup)
        first_pixel = pixel_block * self.rows
        matrix = self.profile.traits.matrix
        if schedule.product == "matrix" and matrix:
            tiles: Tiles = CooperativeTiles(emitter, schedule, self.rows, self.columns, matrix)
        else:
            tiles = RegisterTiles(emitter, schedule, self.rows, self.columns)

        # Each invocation stages some words of one row of inputs, and of one row of weights.
        input_word, input_row = memory.grid_position(self.rows)
        weight_word, weight_row = memory.grid_position(self.columns)
        staged = OutputPixel.of_row(self.problem, first_pixel + input_row)
        with repeat(builder, self.iterations) as iteration:
            for offset in range(0, TILE_DEPTH, memory.workgroup_size // self.rows):
                k = input_word + offset
                word = self._load_input(emitter, staged, iteration * TILE_DEPTH + k)
                tiles.put(input_row, k, word)
            for offset in range(0, TILE_DEPTH, memory.workgroup_size // self.columns):
                k = weight_word + offset
                depth = (channel_block * self.iterations + iteration) * TILE_DEPTH + k
                word = memory.load("weights", depth * self.columns + weight_row + self.weight_start)
                tiles.put(weight_row + self.rows, k, word)
            tiles.multiply()

        y, x = memory.grid_position(TILE_WIDTH)
        tile = channel_block * (memory.workgroup_size // TILE_WIDTH) + y
        channels = self.channels(tile, schedule.channels)
        corrections = [emitter.lookup(self.correction, channel).low for channel in channels]
        bounds = self.node.output.bounds

        def corrected(word: Ref, correction: Ref) -> Int:
            total = builder.compute(Opcode.ADD, word, correction)
            return Int(builder, (total,), bounds.min, bounds.max)

        sums = [list(map(corrected, words, corrections)) for words in tiles.results()]
        rows = [first_pixel + x + p * TILE_WIDTH for p in range(schedule.pixels)]
        self.finish(emitter, [OutputPixel.of_row(self.problem, row) for row in rows], tile, sums)

    def _load_input(self, emitter: ElementEmitter, pixel: OutputPixel, depth: Index) -> Ref:
        """Word number `depth` of the pixel's window, as four signed bytes."""
        geometry = self.problem.geometry
        cells = self.problem.cells
        depth = depth.clamped(0, geometry.taps * cells - 1)  # the weights past the end are zero
        ky, kx, plane = depth.unravel((geometry.y.kernel, geometry.x.kernel, cells))
        (word,) = self.tap(emitter, pixel, ky, kx).cell(plane)
        if self.problem.source.signed:
            return word
        return emitter.builder.compute(Opcode.XOR, word, emitter.builder.constant(0x80808080))
