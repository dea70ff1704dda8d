"""The stage for fused layers, whose inner tensors stay in shared memory. See `layer_fusion`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, ravel, repeat
from hwexport.kernels.codegen.ir import QUAD, Ref
from hwexport.kernels.groups import FusionGroup, merged
from hwexport.kernels.layer_fusion import (
    Region,
    best_schedule,
    fused_work,
    grid,
    problems_of,
    regions,
)
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import LayerFusion
from hwexport.kernels.stages.base import KernelStage, RowCells, epilogue, store_rows
from hwexport.kernels.stages.pixels import OutputPixel
from hwexport.kernels.stages.window_sums import WindowSums, with_offset
from hwexport.kernels.storage import ConstantPool, Layout


class _SharedTensor(NamedTuple):
    layout: Layout
    """That of one region."""
    origin: int


class _FusedEmitter(ElementEmitter):
    """The rows of a tensor in shared memory count the pixels of the workgroup's region."""

    def __init__(
        self,
        group: FusionGroup,
        outer: ElementEmitter,
        shared: Mapping[Value, _SharedTensor],
        channel_block: Index,
    ) -> None:
        super().__init__(group, outer.memory, outer.arena, outer.pool)
        self._shared = shared
        self._channel_block = channel_block
        for x, tensor in shared.items():
            self._layouts[x] = replace(tensor.layout, channels=x.channels)

    def _shared_word(self, x: Value, row: Index, plane: Index) -> Index:
        layout, origin = self._shared[x]
        return layout.word(row, plane + self._channel_block * -layout.planes) + origin

    def _stored_cell(self, x: Value, row: Index, plane: Index) -> list[Ref]:
        if x not in self._shared:
            return super()._stored_cell(x, row, plane)
        first = self._shared_word(x, row, plane)
        return [self.memory.load_shared(first + i) for i in range(self.layout(x).cell_words)]

    def _store_words(self, x: Value, row: Index, plane: Index, words: Sequence[Ref]) -> None:
        if x not in self._shared:
            super()._store_words(x, row, plane, words)
            return
        for i, word in enumerate(words):
            self.memory.store_shared(self._shared_word(x, row, plane) + i, word)


class FusedStage(KernelStage):
    """A workgroup computes each layer's region in turn, with a barrier before each."""

    def __init__(
        self, run: Sequence[FusionGroup], fusion: LayerFusion, profile: Profile, pool: ConstantPool
    ) -> None:
        problems = problems_of(run)
        assert problems
        self.group = merged(run)
        self._grid = grid(problems, fusion)
        self._regions = regions(problems, fusion)
        self.workgroups = math.prod(self._grid)
        self.cost = fused_work(self._regions, profile).alone
        self._sums = []
        for group, region in zip(run, self._regions):
            schedule, _ = best_schedule(region, profile)
            tiles = ceil_div(region.channels, schedule.channels)
            self._sums.append(WindowSums(group, region.problem, schedule, profile, pool, tiles))
        self._shared = {}
        for (group, following), region in zip(itertools.pairwise(run), self._regions):
            layout = region.layout(profile, following.convolves)
            origin = ceil_div(self.shared_words, QUAD) * QUAD
            self._shared[group.result] = _SharedTensor(layout, origin)
            self.shared_words = origin + layout.words

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder
        size = emitter.memory.workgroup_size
        *place, channel_block = workgroup.unravel(self._grid)
        for layer, (region, sums) in enumerate(zip(self._regions, self._sums)):
            inner = _FusedEmitter(sums.group, emitter, self._shared, channel_block)
            count = math.prod(region.items(sums.schedule))
            builder.barrier("shared")
            with builder.scope(), repeat(builder, ceil_div(count, size)) as turn:
                item = turn * size + emitter.memory.invocation
                with builder.when(item.inside(count)):
                    self._emit_item(inner, layer, place, channel_block, item.clamped(0, count - 1))

    def _emit_item(
        self,
        emitter: ElementEmitter,
        layer: int,
        place: Sequence[Index],
        channel_block: Index,
        item: Index,
    ) -> None:
        """Compute one register tile of a layer's region."""
        region = self._regions[layer]
        sums = self._sums[layer]
        schedule = sums.schedule
        items = region.items(schedule)
        far, _, number, near = item.unravel(items)
        within = far * items.near + near
        tile = channel_block * items.tiles + within
        shape = len(region.y.computed), len(region.x.computed)
        pixels = []
        for p in range(schedule.pixels):
            if schedule.mapping == "strip":
                strip, x = divmod(number, shape[1])
                y = strip * schedule.pixels + p
                exists = None
            else:
                at = number + p * items.width
                y, x = at.clamped(0, math.prod(shape) - 1).unravel(shape)
                exists = at.inside(math.prod(shape))
            y += region.y.computed.start
            x += region.x.computed.start
            pixels.append((self._pixel(layer, place, y, x), y * region.x.size + x, exists))
        places = [pixel for pixel, _, _ in pixels]
        totals = sums.emit(emitter, places, tile, (channel_block, within), emitter.zero)
        lanes = region.problem.result.lanes
        plane = tile * (schedule.channels // lanes)
        for (pixel, local_row, exists), row_sums in zip(pixels, totals):
            corrected = with_offset(emitter, sums.offset, plane * lanes, row_sums)
            cells = epilogue(emitter, sums.node, pixel.row, plane, corrected)
            if sums.group.result in self._shared:
                row = RowCells(local_row, exists, plane, cells)
            else:
                row = RowCells(pixel.row, pixel.only_if(exists).in_range, plane, cells)
            store_rows(emitter, [row])

    def _pixel(self, layer: int, place: Sequence[Index], y: Index, x: Index) -> OutputPixel:
        """The pixel at (y, x) of a layer's region. One outside the image gets any value."""
        region = self._regions[layer]
        geometry = region.problem.geometry
        image, down, across = place
        image_y = down * region.y.step + y + region.y.start
        image_x = across * region.x.step + x + region.x.start
        inside_y = image_y.clamped(0, geometry.out_height - 1)
        inside_x = image_x.clamped(0, geometry.out_width - 1)
        if layer == 0:
            return OutputPixel.at(region.problem, image, inside_y, inside_x)
        source: Region = self._regions[layer - 1]
        top = y * geometry.y.stride + geometry.y.before
        left = x * geometry.x.stride + geometry.x.before
        pixel = OutputPixel.at(region.problem, image, image_y, image_x)
        shape = geometry.images, geometry.out_height, geometry.out_width
        row = ravel(y.builder, (image, inside_y, inside_x), shape)
        return replace(pixel, row=row, corner=top * source.x.size + left, pitch=source.x.size)
