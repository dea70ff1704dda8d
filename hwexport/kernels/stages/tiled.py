"""A convolution of bytes whose workgroup stages tiles of both operands in shared memory."""

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Opcode
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule
from hwexport.kernels.stages.pixels import OutputPixel
from hwexport.kernels.stages.tiles import CooperativeTiles, RegisterTiles
from hwexport.kernels.stages.windows import WindowStage
from hwexport.kernels.storage import ConstantPool


class TiledStage(WindowStage):
    """The sum runs over the words of all taps, `TILE_DEPTH` at a time.

    Both operands are signed bytes: 128 is taken from an unsigned input, and made up for at the end.
    """

    uses_shared_memory = True

    def __init__(
        self,
        step: FusionGroup,
        work: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(step, work, schedule, profile)
        assert isinstance(self.op, Conv)
        self.m = schedule.pixels * TILE_WIDTH
        self.n = schedule.channels * profile.workgroup // TILE_WIDTH
        self.steps = ceil_div(work.geometry.taps * work.cells, TILE_DEPTH)
        outputs = np.arange(self.across * self.n).clip(max=work.result.channels - 1)
        cells = np.pad(self.op.weights, ((0, 0), (0, 0), (0, -work.inputs % 4)))[outputs]
        rows = cells.astype(np.int8).reshape(len(outputs), -1).view("<u4")
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % TILE_DEPTH)))
        self.weight_start = pool.add(rows.reshape(self.across, self.n, -1).transpose(0, 2, 1))
        self.correction = self.op.weights.sum((1, 2), np.int64) * 128 * (not work.source.signed)

    def emit(self, code: Elements, group: Index) -> None:
        m = code.builder
        s = self.schedule
        g = self.work.geometry
        workgroup = code.memory.workgroup
        pixels, block = self.locate(group)
        matrix = self.profile.traits.matrix
        if s.product == "matrix" and matrix:
            tiles: RegisterTiles | CooperativeTiles = CooperativeTiles(
                code, s, self.m, self.n, matrix
            )
        else:
            tiles = RegisterTiles(code, s, self.m, self.n)
        (a_word, a_row) = code.memory.lanes(self.m)
        (b_word, b_row) = code.memory.lanes(self.n)
        loaded = OutputPixel.of_row(self.work, pixels * self.m + a_row)
        with repeat(m, self.steps) as step:
            for k in (a_word + first for first in range(0, TILE_DEPTH, workgroup // self.m)):
                at = (step * TILE_DEPTH + k).clamped(0, g.taps * self.work.cells - 1)
                ky, kx, plane = at.unravel((g.y.kernel, g.x.kernel, self.work.cells))
                (word,) = self.tap(code, loaded, ky, kx).cell(plane)
                if not self.work.source.signed:
                    word = m.compute(Opcode.XOR, word, m.constant(0x80808080))
                tiles.put(a_row, k, word)
            for k in (b_word + first for first in range(0, TILE_DEPTH, workgroup // self.n)):
                at = ((block * self.steps + step) * TILE_DEPTH + k) * self.n + b_row
                tiles.put(b_row + self.m, k, code.memory.load("weights", at + self.weight_start))
            tiles.multiply()
        y, x = code.memory.lanes(TILE_WIDTH)
        rows = [x + p * TILE_WIDTH for p in range(s.pixels)]
        tile = block * (workgroup // TILE_WIDTH) + y
        bounds = self.node.output.bounds
        extra = [code.lookup(self.correction, c).low for c in self.channels(tile, s.channels)]
        sums = [
            [
                Int(m, (m.compute(Opcode.ADD, word, more),), bounds.min, bounds.max)
                for word, more in zip(pixel, extra)
            ]
            for pixel in tiles.results()
        ]
        self.finish(
            code, [OutputPixel.of_row(self.work, pixels * self.m + r) for r in rows], tile, sums
        )
