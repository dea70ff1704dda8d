"""The ways to spread a convolution or pool over a device. All give the same bits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hwexport.ir.factors import ceil_div, divisors
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile

ThreadMapping = Literal["flat", "patch", "channels", "tiled"]

TILE_WIDTH = 16
TILE_DEPTH = 8
"""A tiled workgroup's invocations along the pixels, and the words of one step along the sum."""

_PIXELS = (1, 2, 3, 4, 5, 7)
_PLANES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Schedule:
    spread: ThreadMapping
    """What the invocations of a workgroup differ in.

    `flat`: consecutive pixels. `patch`: the pixels of a rectangle, `width` across. `channels`:
    their outputs. `tiled`: both, with the operands staged in shared memory.
    """
    product: str
    """`integer`, `dot`, `matrix`, or a kind of float."""
    pixels: int
    channels: int
    """An invocation computes this many output channels for that many pixels."""
    unroll: tuple[int, int, int] = (1, 1, 1)
    """Kernel rows, kernel columns and input cells in one pass of the loop."""
    width: int = 0

    def __str__(self) -> str:
        unroll = "x".join(map(str, self.unroll))
        return (
            f"{self.spread}{self.width or ''} {self.product} {self.pixels}x{self.channels} {unroll}"
        )

    @property
    def fields(self) -> int:
        """The channels that one multiplication serves."""
        return FLOATS[self.product].fields if self.product in FLOATS else 1


def blocks(work: ProblemShape, s: Schedule, workgroup: int) -> tuple[tuple[int, ...], int]:
    """The workgroups along the pixels (for `patch`: images, down, across), and the channels."""
    g = work.geometry
    tiles = ceil_div(work.result.channels, s.channels)
    if s.spread == "patch":
        down = ceil_div(g.out_height, s.pixels * workgroup // s.width)
        return (g.images, down, ceil_div(g.out_width, s.width)), tiles
    along = {"flat": workgroup, "channels": 1, "tiled": TILE_WIDTH}[s.spread]
    return (ceil_div(g.pixels, s.pixels * along),), ceil_div(tiles, workgroup // along)


def _products(work: ProblemShape, spread: ThreadMapping, profile: Profile) -> list[str]:
    found = ["integer"] + ["dot"] * (profile.traits.dot and work.in_bytes)
    if profile.addresses and spread != "channels":
        fitting = (name for name, _ in work.rounds)
        found += [n for n in fitting if work.groups == 1 or work.sharing % FLOATS[n].fields == 0]
    return found


def _tiled(work: ProblemShape, profile: Profile) -> Iterator[Schedule]:
    if not (profile.shared_memory and work.in_bytes and work.groups == 1):
        return
    matrix = profile.traits.matrix
    for pixels, channels in itertools.product((1, 2, 4), (4, 8)):
        yield Schedule("tiled", "dot" if profile.traits.dot else "integer", pixels, channels)
        m = pixels * TILE_WIDTH
        n = channels * profile.workgroup // TILE_WIDTH
        if not matrix or m % matrix.m or n % matrix.n or 4 * TILE_DEPTH % matrix.k:
            continue
        if m // matrix.m * n // matrix.n % (profile.workgroup // matrix.subgroup) == 0:
            yield Schedule("tiled", "matrix", pixels, channels)


def _unrolled(work: ProblemShape, s: Schedule, profile: Profile) -> Iterator[Schedule]:
    """The longest passes that the profile allows, for each box of taps."""
    g = work.geometry
    units = ceil_div(min(s.channels, work.result.channels), s.fields)
    each = 1 if s.product == "dot" else work.cell_inputs
    each *= work.words**3 if s.product == "integer" else 1
    each *= (
        4 if profile.addresses and s.spread == "channels" else 1
    )  # its weights are picked by lane
    room = profile.body // (s.pixels * max(units * each, 4))
    cells = divisors(work.cells // work.rounds_of(s.product))
    columns = max(d for d in divisors(g.x.kernel) if d <= max(room, 1))
    for uy, ux in dict.fromkeys([(1, 1), (1, columns), (g.y.kernel, 1), (g.y.kernel, g.x.kernel)]):
        if uy * ux <= max(room, 1):
            most = max(d for d in cells if uy * ux * d <= max(room, 1))
            yield replace(s, unroll=(uy, ux, most))


def _fits_registers(work: ProblemShape, s: Schedule, profile: Profile) -> bool:
    planes = s.channels // work.result.lanes
    if s.channels % s.fields or planes >= work.result.planes + s.fields:
        return False
    held = s.pixels * s.channels // s.fields * (work.words if s.product == "integer" else 1)
    if work.sharing == 1 and s.spread == "patch":  # the channels are summed one after another
        held = min(held, 3 * s.pixels * planes)
    return held <= profile.accumulators or (s.pixels == 1 and planes <= s.fields)


def candidates(work: ProblemShape, profile: Profile) -> list[Schedule]:
    g = work.geometry
    lanes = work.result.lanes
    found = list(_tiled(work, profile))
    spreads: list[tuple[ThreadMapping, int]] = [("flat", 0), ("channels", 0)]
    banded = (
        not profile.addresses
        and 4 * max(work.source.words, work.result.words) > profile.traits.binding_bytes
    )
    if (g.taps > 1 or not work.keeps_pixels) and not banded:  # a patch spans many rows
        spreads += [("patch", w) for w in divisors(profile.workgroup) if w < 2 * g.out_width]
    for spread, width in spreads:
        most = g.out_height if spread == "patch" else g.pixels
        for product in _products(work, spread, profile):
            for pixels, planes in itertools.product(_PIXELS, _PLANES):
                s = Schedule(spread, product, pixels, planes * lanes, width=width)
                if pixels <= most and _fits_registers(work, s, profile):
                    found += _unrolled(work, s, profile)
    return found
