"""Schedules: the ways to map a convolution or pool onto a device. All give the same bits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hwexport.ir.factors import ceil_div, divisors
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile

ThreadMapping = Literal["flat", "patch", "channels", "tiled"]
"""What the invocations of a workgroup compute.

- `flat`: consecutive pixels.
- `patch`: the pixels of a rectangle.
- `channels`: different output channels of the same pixels.
- `tiled`: a block of pixels by channels, with both operands staged in shared memory.
"""

TILE_WIDTH = 16
"""In a `tiled` workgroup, the number of invocations along the pixels."""
TILE_DEPTH = 8
"""In a `tiled` workgroup, the words of each operand row that one iteration stages."""

_PIXELS = (1, 2, 3, 4, 5, 7)
_PLANES = (1, 2, 3, 4, 6, 8, 12, 16)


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
    """For `patch`, the number of invocations across the rectangle."""

    def __str__(self) -> str:
        unroll = "x".join(map(str, self.unroll))
        tile = f"{self.pixels}x{self.channels}"
        return f"{self.mapping}{self.width or ''} {self.product} {tile} {unroll}"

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
    along_pixels = {"flat": workgroup_size, "channels": 1, "tiled": TILE_WIDTH}[schedule.mapping]
    pixel_blocks = ceil_div(geometry.pixels, schedule.pixels * along_pixels)
    return (pixel_blocks,), ceil_div(tiles, workgroup_size // along_pixels)


def candidates(problem: ProblemShape, profile: Profile) -> list[Schedule]:
    """Every schedule that is exact for the problem and within the profile's limits."""
    geometry = problem.geometry
    found = list(_tiled(problem, profile))
    for mapping, width in _register_mappings(problem, profile):
        max_pixels = geometry.out_height if mapping == "patch" else geometry.pixels
        products = _products(problem, mapping, profile)
        for product, pixels, planes in itertools.product(products, _PIXELS, _PLANES):
            channels = planes * problem.result.lanes
            schedule = Schedule(mapping, product, pixels, channels, width=width)
            if pixels <= max_pixels and _fits_registers(problem, schedule, profile):
                found += _unrolled(problem, schedule, profile)
    return found


def _tiled(problem: ProblemShape, profile: Profile) -> Iterator[Schedule]:
    if not (profile.shared_memory and problem.suits_dot_product and problem.groups == 1):
        return
    matrix = profile.traits.matrix
    for pixels, channels in itertools.product((1, 2, 4), (4, 8)):
        yield Schedule("tiled", "dot" if profile.traits.dot else "integer", pixels, channels)
        rows = pixels * TILE_WIDTH
        columns = channels * profile.workgroup_size // TILE_WIDTH
        if not matrix or rows % matrix.m or columns % matrix.n or 4 * TILE_DEPTH % matrix.k:
            continue
        fragments = (rows // matrix.m) * (columns // matrix.n)
        subgroups = profile.workgroup_size // matrix.subgroup
        if fragments % subgroups == 0:
            yield Schedule("tiled", "matrix", pixels, channels)


def _register_mappings(problem: ProblemShape, profile: Profile) -> list[tuple[ThreadMapping, int]]:
    """The thread mappings that use no shared memory, each with its `width`."""
    geometry = problem.geometry
    found: list[tuple[ThreadMapping, int]] = [("flat", 0), ("channels", 0)]
    # A tensor that outgrows a binding is bound in bands of rows, and a patch spans many rows.
    largest_bytes = 4 * max(problem.source.words, problem.result.words)
    banded = not profile.device_addresses and largest_bytes > profile.traits.binding_bytes
    if (geometry.taps > 1 or not problem.keeps_pixels) and not banded:
        widths = divisors(profile.workgroup_size)
        found += [("patch", width) for width in widths if width < 2 * geometry.out_width]
    return found


def _products(problem: ProblemShape, mapping: ThreadMapping, profile: Profile) -> list[str]:
    found = ["integer"]
    if profile.traits.dot and problem.suits_dot_product:
        found.append("dot")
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

    Each version also unrolls as many input cells as the profile allows.
    """
    window_rows = problem.geometry.y.kernel
    window_columns = problem.geometry.x.kernel
    packs = ceil_div(min(schedule.channels, problem.result.channels), schedule.fields)
    per_cell = 1 if schedule.product == "dot" else problem.cell_inputs
    if schedule.product == "integer":
        per_cell *= problem.accumulator_words**3
    if profile.device_addresses and schedule.mapping == "channels":
        per_cell *= 4  # each invocation selects its weight from several uniform loads
    budget = max(profile.max_unrolled // (schedule.pixels * max(packs * per_cell, 4)), 1)
    cells = divisors(problem.cells // problem.splits_for(schedule.product))
    columns = max(d for d in divisors(window_columns) if d <= budget)
    boxes = (1, 1), (1, columns), (window_rows, 1), (window_rows, window_columns)
    for unroll_y, unroll_x in dict.fromkeys(boxes):
        taps = unroll_y * unroll_x
        if taps <= budget:
            unroll_cells = max(d for d in cells if taps * d <= budget)
            yield replace(schedule, unroll=(unroll_y, unroll_x, unroll_cells))
