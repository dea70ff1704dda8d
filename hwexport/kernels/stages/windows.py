"""The stages that map a convolution or a pool onto register tiles, and their base class."""

import math

from hwexport.ir.factors import ceil_div
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Ref
from hwexport.kernels.codegen.teams import Team
from hwexport.kernels.costs import workgroup_cost
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Lanes, Schedule, blocks, shared_words
from hwexport.kernels.stages.base import RowCells, SumStage, epilogue, store_rows
from hwexport.kernels.stages.pixels import OutputPixel
from hwexport.kernels.stages.window_sums import WindowSums, with_offset
from hwexport.kernels.storage import ConstantPool


class WindowStage(SumStage):
    def __init__(
        self, group: FusionGroup, problem: ProblemShape, schedule: Schedule, profile: Profile
    ) -> None:
        assert group.window
        self.group = group
        self.problem = problem
        self.schedule = schedule
        self.profile = profile
        self.node = group.window
        self.pixel_blocks, self.channel_blocks = blocks(problem, schedule, profile.workgroup_size)
        self.workgroups = math.prod(self.pixel_blocks) * self.channel_blocks
        self.cost = workgroup_cost(problem, schedule, profile)
        self.shared_words = shared_words(problem, schedule, profile)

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

    def finish(
        self,
        emitter: ElementEmitter,
        pixel: OutputPixel,
        in_range: Ref | None,
        plane: Index,
        sums: list[Int],
        offset: int,
    ) -> RowCells:
        """A pixel's cells from `plane` on, from sums whose inputs lack `offset`.

        They are to be stored if the pixel exists and `in_range` holds.
        """
        sums = with_offset(emitter, offset, plane * self.problem.result.lanes, sums)
        cells = epilogue(emitter, self.node, pixel.row, plane, sums)
        return RowCells(pixel.row, pixel.only_if(in_range).in_range, plane, cells)


class RegisterStage(WindowStage):
    """The mappings `flat`, `patch` and `channels`, in which invocations differ along one axis."""

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(group, problem, schedule, profile)
        tiles = ceil_div(problem.result.channels, schedule.channels)
        block_tiles = min(tiles, profile.workgroup_size) if schedule.mapping == "channels" else 1
        self.sums = WindowSums(group, problem, schedule, profile, pool, block_tiles)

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
        within = emitter.zero
        if self.schedule.mapping == "channels":
            within = emitter.memory.invocation
            tile = block * emitter.memory.workgroup_size + within
        sums = self.sums.emit(emitter, pixels, tile, (block, within), emitter.zero)
        plane = tile * (self.schedule.channels // self.problem.result.lanes)
        rows = [
            self.finish(emitter, pixel, None, plane, totals, self.sums.offset)
            for pixel, totals in zip(pixels, sums)
        ]
        store_rows(emitter, rows)


class BlockStage(WindowStage):
    """The mappings `block` and `strip`: a workgroup spans pixels, channels and the reduction."""

    def __init__(
        self,
        group: FusionGroup,
        problem: ProblemShape,
        schedule: Schedule,
        profile: Profile,
        pool: ConstantPool,
    ) -> None:
        super().__init__(group, problem, schedule, profile)
        self.lanes = Lanes.of(problem, schedule, profile.workgroup_size)
        self.sums = WindowSums(group, problem, schedule, profile, pool, self.lanes.tiles)
        self.shuffles = self.lanes.shuffles(profile)

    def _pixel(self, block: Index, lane: Index, p: Index) -> OutputPixel:
        """Pixel number `p` of an invocation's tile."""
        schedule = self.schedule
        geometry = self.problem.geometry
        if schedule.mapping == "block":
            row = (block * schedule.pixels + p) * schedule.width + lane
            return OutputPixel.of_row(self.problem, row)
        strips = geometry.images, ceil_div(geometry.out_height, schedule.pixels), geometry.out_width
        strip = block * schedule.width + lane
        image, down, x = strip.clamped(0, math.prod(strips) - 1).unravel(strips)
        pixel = OutputPixel.at(self.problem, image, down * schedule.pixels + p, x)
        return pixel.only_if(strip.inside(math.prod(strips)))

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        schedule = self.schedule
        result = self.problem.result
        lanes = self.lanes
        pixel_block, block = self.locate(workgroup)
        far, member, lane, near = emitter.memory.invocation.unravel(lanes)
        within = far * lanes.near + near
        tiles = ceil_div(result.channels, schedule.channels)
        tile = block * lanes.tiles + within
        exists = tile.inside(tiles)
        tile = tile.clamped(0, tiles - 1)
        pixels = [self._pixel(pixel_block, lane, emitter.zero + p) for p in range(schedule.pixels)]
        sums = self.sums.emit(emitter, pixels, tile, (block, within), member)
        first_plane = tile * (schedule.channels // result.lanes)
        if schedule.team == 1:
            for pixel, totals in zip(pixels, sums):
                row = self.finish(emitter, pixel, exists, first_plane, totals, self.sums.offset)
                store_rows(emitter, [row])
            return
        # The members share the epilogue, cell by cell. The last cell may repeat a channel.
        size = min(result.lanes, result.channels)
        planes = ceil_div(len(sums[0]), size)
        cells = [
            [totals[min(plane * size + i, len(totals) - 1)] for i in range(size)]
            for totals in sums
            for plane in range(planes)
        ]
        team = Team(emitter.memory, schedule.team, lanes.width * lanes.near, member, self.shuffles)
        for number, totals in team.scatter(cells):
            p, plane = divmod(number.clamped(0, len(cells) - 1), planes)
            in_range = emitter.builder.both(exists, number.inside(len(cells)))
            pixel = self._pixel(pixel_block, lane, p)
            row = self.finish(
                emitter, pixel, in_range, first_plane + plane, totals, self.sums.offset
            )
            store_rows(emitter, [row])
