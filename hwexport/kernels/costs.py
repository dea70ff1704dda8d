"""What a schedule of a convolution or pool is likely to cost, in instructions."""

import math

from hwexport.ir.factors import ceil_div
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule, blocks

EPILOGUE = 12
PASS = 60
GROUP = 150
"""The overheads of a result, of a pass of a loop, and of a workgroup."""
_SCATTERED = 10


def _load_cost(work: ProblemShape, s: Schedule, profile: Profile) -> float:
    """Of one word for every invocation, with the test for padding."""
    g = work.geometry
    if s.spread == "channels":
        return 2 if work.groups == 1 else min(_SCATTERED, profile.load_cost)
    if not profile.addresses:
        return profile.load_cost
    if s.spread == "flat":
        return 3 if work.keeps_pixels else profile.load_cost
    runs = profile.workgroup // s.width if g.x.stride == 1 else profile.workgroup
    return 3 if runs == 1 else min(2 + 2 * runs, _SCATTERED)


def group_cost(work: ProblemShape, s: Schedule, profile: Profile) -> float:
    """The instructions that one workgroup runs, roughly."""
    g = work.geometry
    (uy, ux, cells) = s.unroll
    channels = min(s.channels, work.result.channels)
    outputs = s.pixels * channels
    units = ceil_div(channels, s.fields)
    packed = s.product in ("dot", "matrix")
    terms = g.taps * (work.cells if packed else work.inputs)
    each = {"integer": 3 * work.words**3, "dot": 1, "matrix": 0.125}.get(s.product, 1)
    cost = s.pixels * units * terms * (each if work.weight_bits else 1)
    cost += GROUP + outputs * (EPILOGUE + profile.load_cost / work.result.lanes / 2)
    if s.spread == "tiled":
        depth = ceil_div(g.taps * work.cells, TILE_DEPTH) * TILE_DEPTH
        staged = s.pixels * TILE_WIDTH / profile.workgroup + s.channels / TILE_WIDTH
        read = (s.pixels + s.channels) * (0.25 if s.product == "matrix" else 2)
        return cost + depth * (staged * profile.load_cost + read + PASS / TILE_DEPTH)
    rows = s.pixels * uy
    if s.spread == "patch" and g.y.dilation == 1:  # pixels above each other share their inputs
        rows = min(rows, (s.pixels - 1) * g.y.stride + uy)
    reads = g.taps * rows / uy
    starts = ceil_div(channels, work.sharing)
    words = max(ceil_div(starts * work.inputs, work.source.lanes), work.cells)
    cost += reads * (words * _load_cost(work, s, profile) + starts * work.inputs * 3 * (not packed))
    if work.weight_bits:
        widened = profile.addresses and s.spread != "channels"
        cost += units * terms * (0.4 if widened else profile.load_cost / 4 if packed else 3)
    passes = g.taps * work.cells // (uy * ux * cells)
    rounds = work.rounds_of(s.product)
    cost += (passes > 1) * passes * (PASS + s.pixels * units * work.words)
    return cost + (rounds - 1) * outputs * 6


def cost(work: ProblemShape, s: Schedule, profile: Profile) -> float:
    along, across = blocks(work, s, profile.workgroup)
    return profile.waves(math.prod(along) * across) * group_cost(work, s, profile)
