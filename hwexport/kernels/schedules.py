"""Schedules: the ways to map a convolution or pool onto a device. All give the same bits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from hwexport.ir.factors import ceil_div, divisors
from hwexport.kernels.codegen.ir import QUAD, SHARED_WORDS
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile

ThreadMapping = Literal["flat", "patch", "channels", "block", "strip", "tiled"]
"""What the invocations of a workgroup compute.

- `flat`: consecutive pixels.
- `patch`: the pixels of a rectangle.
- `channels`: different output channels of the same pixels.
- `block`: a block of pixels by channels, and parts of its sums. See `Lanes`.
- `strip`: the same, but an invocation's pixels form a column, so that their windows overlap.
- `tiled`: a block of pixels by channels, with both operands staged in shared memory.
"""

TILE_WIDTH = 16
"""In a `tiled` workgroup, the number of invocations along the pixels."""
TILE_DEPTH = 8
"""In a `tiled` workgroup, an iteration stages `unroll[2]` times this many words of each row."""
TILE_PADDING = 4
"""The words after each staged row. They avoid bank conflicts, and keep the rows aligned."""

_PIXELS = (1, 2, 3, 4, 5, 7)
_PLANES = (1, 2, 3, 4, 6, 8, 12, 16)
_GPU_PIXELS = (1, 2, 3, 4, 7)
_GPU_PLANES = (1, 2, 4, 8)
_FULL_DEVICE = 4
"""Sums are not shared once a layer has this many times the workgroups that run at once."""


@dataclass(frozen=True)
class Schedule:
    """The field names are the keys under which a tuned plan stores a schedule."""

    spread: ThreadMapping
    """The stored name of `mapping`."""
    product: str
    """How to multiply: `integer`, `dot`, `matrix`, or a key of `FLOATS`."""
    pixels: int
    channels: int
    """An invocation's register tile is `pixels` by this many output channels."""
    unroll: tuple[int, int, int] = (1, 1, 1)
    """The window rows, window columns and input cells that one iteration of the loop covers."""
    width: int = 0
    """For `patch`, the number of invocations across the rectangle. For `block` and `strip`, the
    number along the pixels."""
    team: int = 1
    """The invocations that share the input cells of one register tile (split-K)."""

    def __str__(self) -> str:
        unroll = "x".join(map(str, self.unroll))
        tile = f"{self.pixels}x{self.channels}"
        team = f" team{self.team}" if self.team > 1 else ""
        return f"{self.mapping}{self.width or ''} {self.product} {tile} {unroll}{team}"

    @property
    def mapping(self) -> ThreadMapping:
        return self.spread

    @property
    def fields(self) -> int:
        """The number of output channels that one multiplication serves."""
        return FLOATS[self.product].fields if self.product in FLOATS else 1


@dataclass(frozen=True)
class ScanChoice:
    """How to run a scan. The field names are the keys under which a tuned plan stores it."""

    merged: bool
    """Whether the body's dense layers that read one tensor are merged."""
    chunk: int
    """The samples that run the body together."""
    in_kernel: bool
    """Whether the loop over time is in the kernel, and not on the host."""
    schedules: tuple[Schedule | None, ...] = ()
    """For the first fusion groups of the body. None, or no entry, stands for the cheapest."""

    def __str__(self) -> str:
        loop = f"kernel loop of {self.chunk}" if self.in_kernel else "host loop"
        parts = [loop + ", merged" * self.merged, *map(str, filter(None, self.schedules))]
        return "; ".join(parts)


@dataclass(frozen=True)
class LayerFusion:
    """How to fuse adjacent layers. The field names are the keys under which a plan stores it.

    A workgroup computes this tile of the last layer's result, and all that it needs of the others.
    """

    layers: int
    height: int
    width: int
    channels: int


class Lanes(NamedTuple):
    """The invocations of a `block` or `strip` workgroup, as the axes of a row-major array.

    The `near` tiles of channels fill one block of the layout, so that accesses coalesce.
    """

    far: int
    team: int
    width: int
    near: int

    @staticmethod
    def of(problem: ProblemShape, schedule: Schedule, workgroup_size: int) -> "Lanes":
        tiles = workgroup_size // (schedule.width * schedule.team)
        near = min(tiles, near_tiles(problem, schedule))
        return Lanes(tiles // near, schedule.team, schedule.width, near)

    @property
    def tiles(self) -> int:
        return self.far * self.near

    def shuffles(self, profile: Profile) -> bool:
        """Whether there are teams, and each lies within a subgroup."""
        subgroup = profile.traits.subgroup or 0
        return self.team > 1 and self.team * self.width * self.near <= subgroup


def near_tiles(problem: ProblemShape, schedule: Schedule) -> int:
    """The register tiles that it takes to fill whole blocks of four planes."""
    return QUAD // math.gcd(schedule.channels // problem.result.lanes, QUAD)


def shared_words(problem: ProblemShape, schedule: Schedule, profile: Profile) -> int:
    """The shared memory of a workgroup: for a team's sums, or for the tiles of the operands."""
    size = profile.workgroup_size
    if schedule.mapping == "tiled":
        rows, columns = tiled_shape(schedule, size)
        staged = (rows + columns) * (TILE_DEPTH * schedule.unroll[2] + TILE_PADDING)
        return max(staged, rows * columns) if schedule.product == "matrix" else staged
    if schedule.team == 1 or Lanes.of(problem, schedule, size).shuffles(profile):
        return 0
    return size * schedule.pixels * schedule.channels * problem.accumulator_words


def tiled_shape(schedule: Schedule, workgroup_size: int) -> tuple[int, int]:
    """The pixels and the channels of a `tiled` workgroup."""
    return schedule.pixels * TILE_WIDTH, schedule.channels * workgroup_size // TILE_WIDTH


def input_positions(problem: ProblemShape, schedule: Schedule) -> int:
    """The input pixels that an iteration reads. The windows of a column of pixels overlap."""
    axis = problem.geometry.y
    unroll_y, unroll_x, _ = schedule.unroll
    rows = schedule.pixels * unroll_y
    if schedule.mapping in ("patch", "strip") and axis.dilation == 1:
        rows = min(rows, (schedule.pixels - 1) * axis.stride + unroll_y)
    return rows * unroll_x


def pixel_tiles(problem: ProblemShape, schedule: Schedule) -> int:
    """The register tiles along the pixels, for any mapping but `patch`."""
    geometry = problem.geometry
    if schedule.mapping == "strip":
        return geometry.images * ceil_div(geometry.out_height, schedule.pixels) * geometry.out_width
    return ceil_div(geometry.pixels, schedule.pixels)


def blocks(
    problem: ProblemShape, schedule: Schedule, workgroup_size: int
) -> tuple[tuple[int, ...], int]:
    """The numbers of workgroups along the pixels and along the channels.

    The first is a shape: (images, down, across) for `patch`, and one axis for other mappings.
    """
    geometry = problem.geometry
    tiles = ceil_div(problem.result.channels, schedule.channels)
    if schedule.mapping == "patch":
        down = ceil_div(geometry.out_height, schedule.pixels * workgroup_size // schedule.width)
        return (geometry.images, down, ceil_div(geometry.out_width, schedule.width)), tiles
    along = {"flat": workgroup_size, "channels": 1, "tiled": TILE_WIDTH}
    along_pixels = along.get(schedule.mapping, schedule.width)
    pixel_blocks = ceil_div(pixel_tiles(problem, schedule), along_pixels)
    return (pixel_blocks,), ceil_div(tiles, workgroup_size // (along_pixels * schedule.team))


def candidates(problem: ProblemShape, profile: Profile) -> list[Schedule]:
    """Every schedule that is exact for the problem and within the profile's limits."""
    if profile.wide_loads:
        mapped = (_mapped(problem, tile, profile) for tile in gpu_tiles(problem, profile))
        return [*itertools.chain.from_iterable(mapped), *_tiled(problem, profile)]
    geometry = problem.geometry
    found: list[Schedule] = []
    for mapping, width in _register_mappings(problem, profile):
        max_pixels = geometry.out_height if mapping == "patch" else geometry.pixels
        products = _products(problem, mapping, profile)
        for product, pixels, planes in itertools.product(products, _PIXELS, _PLANES):
            channels = planes * problem.result.lanes
            schedule = Schedule(mapping, product, pixels, channels, width=width)
            if pixels <= max_pixels and _fits_registers(problem, schedule, profile):
                found += _unrolled(problem, schedule, profile)
    return found


def gpu_tiles(problem: ProblemShape, profile: Profile) -> Iterator[Schedule]:
    """The register tiles and unrollings for `block` and `strip`, which still lack their `Lanes`."""
    geometry = problem.geometry
    result = problem.result
    dot = profile.traits.dot and problem.suits_dot_product
    products = ["dot"] if dot else []
    if not (dot and (problem.whole_cells or problem.input_bytes == 1)):
        products.append("integer")
    mappings: list[tuple[ThreadMapping, int]] = [("block", geometry.pixels)]
    if geometry.y.kernel > geometry.y.stride and not _is_banded(problem, profile):
        mappings.append(("strip", geometry.out_height))
    for (mapping, most), product, pixels, planes in itertools.product(
        mappings, products, _GPU_PIXELS, _GPU_PLANES
    ):
        schedule = Schedule(mapping, product, pixels, planes * result.lanes)
        fits = accumulators(problem, schedule) <= profile.max_accumulators or pixels == planes == 1
        is_column = mapping == "strip"
        if fits and is_column < pixels <= most and planes < 2 * result.planes:
            for unroll in _gpu_unrollings(problem, schedule, profile):
                if not is_column or unroll[0] > 1:
                    yield replace(schedule, unroll=unroll)


def accumulators(problem: ProblemShape, schedule: Schedule) -> int:
    """The registers that hold the sums of a GPU's register tile."""
    words = problem.input_bytes if schedule.product == "dot" else problem.accumulator_words
    return schedule.pixels * min(schedule.channels, problem.result.channels) * words


def _gpu_unrollings(
    problem: ProblemShape, schedule: Schedule, profile: Profile
) -> Iterator[tuple[int, int, int]]:
    """Input cells are unrolled by whole blocks where possible, since one load brings a block."""
    per_term = accumulators(problem, schedule)
    if schedule.product == "integer":
        per_term *= problem.cell_inputs * problem.accumulator_words**2
    budget = max(profile.max_unrolled // max(per_term, 8), 1)
    fitting = [d for d in divisors(problem.cells) if d <= min(budget, 4 * QUAD)]
    whole_blocks = [d for d in fitting if d % QUAD == 0]
    for cells in whole_blocks or fitting[-1:]:
        for unroll_y, unroll_x in _boxes(problem, budget // cells):
            yield unroll_y, unroll_x, cells


def _mapped(problem: ProblemShape, tile: Schedule, profile: Profile) -> Iterator[Schedule]:
    """The tile with each division of a workgroup between pixels, teams and channels."""
    size = profile.workgroup_size
    along_pixels = pixel_tiles(problem, tile)
    along_channels = ceil_div(problem.result.channels, tile.channels)
    wanted = _FULL_DEVICE * profile.concurrent_workgroups * size / (along_pixels * along_channels)
    parts = problem.cells // tile.unroll[2] if profile.teams and problem.weight_bits else 1
    for team in (n for n in divisors(math.gcd(size, parts)) if n == 1 or n <= wanted):
        widths = [n for n in divisors(size // team) if n < 2 * along_pixels]
        filled = [n for n in widths if size // (team * n) < 2 * along_channels]
        for width in filled or widths[-1:]:
            schedule = replace(tile, width=width, team=team)
            if shared_words(problem, schedule, profile) <= SHARED_WORDS:
                yield schedule


def _tiled(problem: ProblemShape, profile: Profile) -> Iterator[Schedule]:
    suits = problem.suits_dot_product and problem.input_bytes == 1 and problem.groups == 1
    if not (profile.shared_memory and suits):
        return
    matrix = profile.traits.matrix
    for pixels, channels, depth in itertools.product((1, 2, 4), (4, 8), (1, 2)):
        product = "dot" if profile.traits.dot else "integer"
        schedule = Schedule("tiled", product, pixels, channels, (1, 1, depth))
        yield schedule
        rows, columns = tiled_shape(schedule, profile.workgroup_size)
        if not matrix or rows % matrix.m or columns % matrix.n or 4 * TILE_DEPTH % matrix.k:
            continue
        fragments = (rows // matrix.m) * (columns // matrix.n)
        subgroups = profile.workgroup_size // matrix.subgroup
        if fragments % subgroups == 0:
            yield replace(schedule, product="matrix")


def _is_banded(problem: ProblemShape, profile: Profile) -> bool:
    """A tensor that outgrows a binding is bound in bands of rows, and a column spans many rows."""
    limit = profile.binding_words
    return limit is not None and max(problem.source.words, problem.result.words) > limit


def _register_mappings(problem: ProblemShape, profile: Profile) -> list[tuple[ThreadMapping, int]]:
    """The thread mappings of `RegisterStage`, each with its `width`."""
    geometry = problem.geometry
    found: list[tuple[ThreadMapping, int]] = [("flat", 0), ("channels", 0)]
    if (geometry.taps > 1 or not problem.keeps_pixels) and not _is_banded(problem, profile):
        widths = divisors(profile.workgroup_size)
        found += [("patch", width) for width in widths if width < 2 * geometry.out_width]
    return found


def _products(problem: ProblemShape, mapping: ThreadMapping, profile: Profile) -> list[str]:
    found = ["integer"]
    if profile.device_addresses and mapping != "channels":
        for name, _ in problem.splits:
            # The channels that share a float must read the same inputs.
            if problem.groups == 1 or problem.outputs_per_group % FLOATS[name].fields == 0:
                found.append(name)
    return found


def _fits_registers(problem: ProblemShape, schedule: Schedule, profile: Profile) -> bool:
    """The smallest tile always fits, so that every problem has a schedule."""
    planes = schedule.channels // problem.result.lanes
    if schedule.channels % schedule.fields or planes >= problem.result.planes + schedule.fields:
        return False
    registers = schedule.pixels * schedule.channels // schedule.fields
    if schedule.product == "integer":
        registers *= problem.accumulator_words
    if problem.outputs_per_group == 1 and schedule.mapping == "patch":
        # Depthwise channels are summed one after another, so few are live at once.
        registers = min(registers, 3 * schedule.pixels * planes)
    smallest = schedule.pixels == 1 and planes <= schedule.fields
    return smallest or registers <= profile.max_accumulators


def _unrolled(problem: ProblemShape, schedule: Schedule, profile: Profile) -> Iterator[Schedule]:
    """The schedule unrolled over one tap, a row, a column and the whole window.

    Each version also unrolls as many input cells as the profile allows. For a CPU, whose driver is
    slow to compile, there is also the next smaller number.
    """
    packs = ceil_div(min(schedule.channels, problem.result.channels), schedule.fields)
    per_cell = problem.cell_inputs
    if schedule.product == "integer":
        per_cell *= problem.accumulator_words**3
    if profile.device_addresses and schedule.mapping == "channels":
        per_cell *= 4  # each invocation selects its weight from several uniform loads
    budget = max(profile.max_unrolled // (schedule.pixels * max(packs * per_cell, 4)), 1)
    cells = divisors(problem.cells // problem.splits_for(schedule.product))
    for unroll_y, unroll_x in _boxes(problem, budget):
        fitting = [d for d in cells if unroll_y * unroll_x * d <= budget]
        for unroll_cells in fitting[-2 if profile.device_addresses else -1 :]:
            yield replace(schedule, unroll=(unroll_y, unroll_x, unroll_cells))


def _boxes(problem: ProblemShape, most: int) -> list[tuple[int, int]]:
    """One tap, a row, a column and the whole window, if they have at most so many taps."""
    rows = problem.geometry.y.kernel
    columns = problem.geometry.x.kernel
    part = max(d for d in divisors(columns) if d <= most)
    boxes = dict.fromkeys([(1, 1), (1, part), (rows, 1), (rows, columns)])
    return [box for box in boxes if math.prod(box) <= most]
