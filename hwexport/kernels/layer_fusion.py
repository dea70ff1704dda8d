"""Fuses adjacent convolutions and pools, so that the tensors between them stay in shared memory.

A workgroup computes a tile of the last layer, and the region of each earlier layer that the tile
needs. The regions of neighbouring tiles overlap, so fusion trades recomputation for dispatches and
traffic. An inverted residual's three layers are the usual case.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.ir.ops.window import WindowAxis
from hwexport.kernels.choices import best_in_chain, problem_of, ranked
from hwexport.kernels.codegen.ir import QUAD, SHARED_WORDS
from hwexport.kernels.dispatches import MAX_BINDINGS
from hwexport.kernels.gpu_costs import BARRIER_COST, Work, tile_work, traffic
from hwexport.kernels.groups import FusionGroup, is_view, merged, view_source
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Lanes, LayerFusion, Schedule, gpu_tiles, near_tiles
from hwexport.kernels.storage import Layout, Packing

_MAX_LAYERS = 3
_HEIGHTS = (1, 2, 4, 8, 16)
_WIDTHS = (2, 4, 8, 16, 32, 64)
_CHANNELS = (16, 32, 64)
_SUBGROUP = 32

Problems = tuple[ProblemShape, ...]


class TileExtent(NamedTuple):
    """A layer's region along one axis. That of tile t starts at `start + t * step` of the image."""

    start: int
    step: int
    size: int
    computed: range
    """The places of the region that are computed. The others lie outside the image."""

    def source(self, axis: WindowAxis, length: int, tiles: int) -> "TileExtent":
        """The region that this one reads through a window, from an image of this length."""
        start = self.start * axis.stride - axis.before
        size = (self.size - 1) * axis.stride + axis.span
        inside = range(max(-start, 0), min(length - start, size))
        return TileExtent(
            start, self.step * axis.stride, size, inside if tiles == 1 else range(size)
        )


@dataclass(frozen=True)
class Region:
    """What a workgroup computes of one layer."""

    problem: ProblemShape
    y: TileExtent
    x: TileExtent
    channels: int
    is_first: bool

    def layout(self, profile: Profile, multiplied: bool = False) -> Layout:
        """The layout of the region in shared memory."""
        whole = Layout.for_profile(self.problem.result, profile, multiplied)
        return replace(whole, rows=self.y.size * self.x.size, channels=self.channels)

    def items(self, schedule: Schedule) -> Lanes:
        """The region's register tiles, which the invocations take in turns."""
        pixels = ceil_div(len(self.y.computed) * len(self.x.computed), schedule.pixels)
        tiles = ceil_div(self.channels, schedule.channels)
        near = math.gcd(near_tiles(self.problem, schedule), tiles)
        return Lanes(tiles // near, 1, pixels, near)

    def suits(self, schedule: Schedule) -> bool:
        whole_tiles = self.channels % schedule.channels == 0
        if not whole_tiles and self.channels < self.problem.result.channels:
            return False
        whole_columns = len(self.y.computed) % schedule.pixels == 0
        return schedule.mapping == "block" or (whole_columns and not self.is_first)

    def work(self, schedule: Schedule, profile: Profile) -> Work:
        items = self.items(schedule)
        count = math.prod(items)
        tile = tile_work(self.problem, schedule, items, profile)
        busy = ceil_div(count, _SUBGROUP) * _SUBGROUP / profile.workgroup_size
        stall = tile.stall * ceil_div(count, profile.workgroup_size) + BARRIER_COST
        return Work(tile.instructions * busy, tile.first_cache * busy, 0, stall, tile.registers)


@lru_cache(maxsize=256)
def _tiles(problem: ProblemShape, profile: Profile) -> list[Schedule]:
    """Each register tile with its cheapest unrolling."""

    def cost(schedule: Schedule) -> float:
        work = tile_work(problem, schedule, Lanes(1, 1, profile.workgroup_size, 1), profile)
        return work.alone

    ordered = sorted(gpu_tiles(problem, profile), key=cost, reverse=True)
    return list({(s.mapping, s.product, s.pixels, s.channels): s for s in ordered}.values())


@lru_cache(maxsize=4096)
def best_schedule(region: Region, profile: Profile) -> tuple[Schedule, Work]:
    suitable = filter(region.suits, _tiles(region.problem, profile))
    options = ((schedule, region.work(schedule, profile)) for schedule in suitable)
    return min(options, key=lambda option: option[1].busy + option[1].stall / 2)


def _is_pointwise(problem: ProblemShape) -> bool:
    return problem.geometry.taps == 1 and problem.keeps_pixels


def problems_of(run: Sequence[FusionGroup]) -> Problems | None:
    """The run's problem shapes, or None if its layers see their tensors as different images.

    A dense layer has no image of its own, and takes that of its neighbours.
    """
    problems = [problem for group in run if isinstance(problem := problem_of(group), ProblemShape)]
    first = next((p.geometry for p in problems if not _is_pointwise(p)), None)
    shape = (first.images, first.height, first.width) if first else (1, 1, run[0].result.rows)
    found = []
    for problem in problems:
        geometry = problem.geometry
        if _is_pointwise(problem):
            geometry = replace(geometry, images=shape[0], height=shape[1], width=shape[2])
        elif shape != (geometry.images, geometry.height, geometry.width):
            return None
        shape = geometry.images, geometry.out_height, geometry.out_width
        found.append(replace(problem, geometry=geometry))
    return tuple(found)


def grid(problems: Problems, fusion: LayerFusion) -> tuple[int, int, int, int]:
    """The workgroups along the images, their height, their width and the channels."""
    last = problems[-1]
    geometry = last.geometry
    down = ceil_div(geometry.out_height, fusion.height)
    across = ceil_div(geometry.out_width, fusion.width)
    return geometry.images, down, across, last.result.channels // fusion.channels


def regions(problems: Problems, fusion: LayerFusion) -> list[Region]:
    _, down, across, parts = grid(problems, fusion)
    y, x = (TileExtent(0, size, size, range(size)) for size in (fusion.height, fusion.width))
    found = []
    for index, problem in reversed(list(enumerate(problems))):
        found.append(Region(problem, y, x, problem.result.channels // parts, index == 0))
        geometry = problem.geometry
        y = y.source(geometry.y, geometry.height, down)
        x = x.source(geometry.x, geometry.width, across)
    return found[::-1]


def fused_work(layers: Sequence[Region], profile: Profile) -> Work:
    work = Work()
    moved = 0.0
    for region in layers:
        work = work.then(best_schedule(region, profile)[1])
        pixels = len(region.y.computed) * len(region.x.computed)
        inputs, weights, results = traffic(region.problem, pixels, region.channels)
        moved += weights + inputs * region.is_first + results * (region is layers[-1])
    return work.then(Work(last_cache=moved / profile.bandwidth))


@lru_cache(maxsize=256)
def ranked_fusions(problems: Problems, profile: Profile) -> dict[LayerFusion, float]:
    """The tiles whose regions fit in shared memory, with their costs, the cheapest first.

    A tile that is small enough for a chain is credited with the dispatch that this saves.
    """
    last = problems[-1]
    total = last.result.channels
    channelwise = all(p.groups == p.source.channels == p.result.channels for p in problems[1:])
    channels = {total, *(n for n in _CHANNELS if channelwise and total % n == 0)}

    def balanced(length: int, sizes: Sequence[int]) -> list[int]:
        return sorted({ceil_div(length, ceil_div(length, size)) for size in sizes})

    heights = balanced(last.geometry.out_height, _HEIGHTS)
    widths = balanced(last.geometry.out_width, _WIDTHS)
    costs = {}
    for tile in itertools.product(heights, widths, sorted(channels)):
        fusion = LayerFusion(len(problems), *tile)
        layers = regions(problems, fusion)
        fits = sum(region.layout(profile).words for region in layers[:-1]) <= SHARED_WORDS - QUAD
        if fits and all(region.y.computed and region.x.computed for region in layers):
            workgroups = math.prod(grid(problems, fusion))
            work = fused_work(layers, profile)
            spread = work.time(workgroups, profile)
            costs[fusion] = min(spread, workgroups * work.alone - profile.dispatch_cost)
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def _feeds(group: FusionGroup, following: FusionGroup, readers: Counter[Value]) -> bool:
    """Whether only the window of the following group reads the result."""
    y = group.result
    if not (group.window and following.window and readers[y] == 1 and following.source is y):
        return False
    users = (
        node
        for node in following.nodes
        if not is_view(node) and any(view_source(following.graph, x) is y for x in node.inputs)
    )
    return all(node is following.window for node in users)


def fusible_runs(
    groups: Sequence[FusionGroup], ports: Sequence[Value], profile: Profile
) -> Iterator[tuple[int, Problems]]:
    """Each run of groups that can be fused: the index of its first group, and its problems."""
    if not (profile.shared_memory and profile.binding_words):
        return
    readers = Counter([*ports, *(x for group in groups for x in group.reads)])
    links = [_feeds(a, b, readers) for a, b in itertools.pairwise(groups)]
    for first, count in itertools.product(range(len(groups)), range(2, _MAX_LAYERS + 1)):
        run = groups[first : first + count]
        if len(run) < count or not all(links[first : first + count - 1]):
            continue
        # A fused kernel cannot be split into bands, so each tensor must lie in one binding.
        tensors = [*merged(run).reads, run[-1].result]
        weights = sum(node.op.weight_count for group in run for node in group.nodes)
        largest = max(weights, *(Packing.of(x).words for x in tensors))
        bound = len(tensors) < MAX_BINDINGS and 2 * largest <= profile.binding_words
        if bound and (problems := problems_of(run)):
            yield first, problems


def _cost_apart(group: FusionGroup, profile: Profile) -> float:
    problem = problem_of(group)
    assert isinstance(problem, ProblemShape)
    spread = next(iter(ranked(problem, profile).values()))
    return min(spread, best_in_chain(problem, profile)[1] - profile.dispatch_cost)


def chosen_fusions(
    groups: Sequence[FusionGroup], ports: Sequence[Value], profile: Profile, dispatch_cost: float
) -> dict[int, LayerFusion]:
    """The fusions that save the most estimated time, by the index of their first group."""
    savings: dict[int, list[tuple[float, LayerFusion]]] = {}
    for first, problems in fusible_runs(groups, ports, profile):
        if options := ranked_fusions(problems, profile):
            fusion, cost = next(iter(options.items()))
            apart = sum(_cost_apart(x, profile) for x in groups[first : first + fusion.layers])
            saving = apart - cost + (fusion.layers - 1) * dispatch_cost
            savings.setdefault(first, []).append((saving, fusion))
    best: list[tuple[float, dict[int, LayerFusion]]] = [(0, {})] * (len(groups) + 1)
    for first in reversed(range(len(groups))):
        best[first] = best[first + 1]
        for saving, fusion in savings.get(first, ()):
            rest, later = best[first + fusion.layers]
            if saving + rest > best[first][0]:
                best[first] = saving + rest, {first: fusion, **later}
    return best[0][1]
