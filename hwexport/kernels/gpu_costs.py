"""The cost model for GPUs: a roofline of three units, and the wait for loads.

The counts of instructions follow what Mesa's compilers for AMD and NVIDIA emit, which
`./dev bench counts` checks. The rates and the latency are those of a typical device.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from hwexport.ir.factors import ceil_div
from hwexport.kernels.codegen.ir import QUAD
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import (
    TILE_DEPTH,
    Lanes,
    Schedule,
    accumulators,
    input_positions,
    shared_words,
    tiled_shape,
)

GPU_MAPPINGS = "block", "strip", "tiled"
BARRIER_COST = 30
_SUBGROUP = 32
_START = 25
_PIXEL = 8
"""The instructions that locate one pixel, and store its results."""
_RESULT = 5
_CLAMPED_RESULT = 4
"""What a result costs more if the last tile has too few channels."""
_ITERATION = 8
_WIDE_PRODUCT = 5
_UNPACKED_DOT = 6
_QUAD_LOAD = 4
"""The first cache's time for a wide load that all lanes share. Distinct lanes take twice that."""
_MATRIX_DEPTH = 8
"""Cooperative matrices of depth k count as k / 8 times as fast as dot products."""
_REGISTERS = 512
"""The registers of one invocation, times the workgroups that a core holds at once."""
_MAX_RESIDENT = 8
_CORE_SHARED_WORDS = 1 << 14
_WORDS_IN_FLIGHT = 64
_OVERLAP = 0.75
"""The part of the other units' time that is hidden behind that of the busiest."""


class Work(NamedTuple):
    """What a workgroup asks of a core. All but `registers` are in units of cost."""

    instructions: float = 0
    first_cache: float = 0
    """Loads from the first cache, and from shared memory."""
    last_cache: float = 0
    stall: float = 0
    """The wait for loads and barriers, in which other workgroups can run."""
    registers: int = 0

    def then(self, other: "Work") -> "Work":
        a, b, c, d = (x + y for x, y in zip(self[:4], other))
        return Work(a, b, c, d, max(self.registers, other.registers))

    @property
    def busy(self) -> float:
        units = self[:3]
        return _OVERLAP * max(units) + (1 - _OVERLAP) * sum(units)

    @property
    def alone(self) -> float:
        """The time of one workgroup on an idle core."""
        return self.busy + self.stall

    def time(self, workgroups: int, profile: Profile) -> float:
        """The time of a dispatch. If the profile runs one workgroup at a time, none can overlap."""
        resident = min(_REGISTERS // self.registers, _MAX_RESIDENT, profile.concurrent_workgroups)
        waiting = self.stall * profile.waves(ceil_div(workgroups, max(resident, 1)))
        return self.busy * profile.waves(workgroups) + waiting


class Tile(NamedTuple):
    """The counts for one register tile. The first three are for one iteration of its loop."""

    instructions: float
    input_quads: float
    weight_quads: float
    iterations: int
    results: float
    """The instructions of the epilogue."""
    registers: int
    waits: float
    """The times that an iteration waits for loads: more than once if they outgrow the registers."""


@lru_cache(maxsize=4096)
def _tile_counts(problem: ProblemShape, schedule: Schedule) -> Tile:
    geometry = problem.geometry
    pixels = schedule.pixels
    cells = schedule.unroll[2]
    channels = min(schedule.channels, problem.result.channels)
    terms = math.prod(schedule.unroll)
    positions = input_positions(problem, schedule)
    inputs = ceil_div(channels, problem.outputs_per_group) * cells * problem.cell_inputs
    words = max(ceil_div(inputs, problem.source.lanes), cells) * problem.source.cell_words
    blocked = problem.source.planes > QUAD // 2
    in_quads = blocked and (words % QUAD == 0 or words == problem.source.planes)
    input_loads = positions * (ceil_div(words, QUAD) if in_quads else words)
    # Adjacent invocations share a block of the layout only if they take different channels of it.
    sparse = blocked and problem.groups == 1
    input_quads = input_loads if sparse else positions * words / QUAD
    if schedule.product == "dot":
        steps = ceil_div(terms, problem.cells_per_dot)
        weight_words = steps * channels
        repacking = 2 * pixels * terms if problem.cells_per_dot > 1 else 0
        arithmetic = pixels * weight_words * problem.input_bytes + repacking
    else:
        weights = terms * problem.cell_inputs * channels
        weight_words = ceil_div(weights * problem.weight_bits, 32)
        per_product = _WIDE_PRODUCT if problem.accumulator_words > 1 else 1
        unpacking = positions * inputs + (weights if problem.weight_bits else 0)
        arithmetic = pixels * weights * per_product + unpacking
    weight_quads = ceil_div(weight_words, QUAD)
    padded = any(axis.before or axis.after for axis in (geometry.y, geometry.x))
    padding = positions * (words + 2) if padded else 0
    iterations = geometry.taps * problem.cells // terms
    overhead = _ITERATION if iterations > 1 else 0
    instructions = arithmetic + padding + input_loads + weight_quads + overhead
    ragged = problem.result.channels % channels
    results = pixels * channels * (_RESULT + (_CLAMPED_RESULT if ragged else 0))
    sums = accumulators(problem, schedule)
    loaded = positions * words + weight_words
    registers = 16 + sums + min(loaded, _WORDS_IN_FLIGHT)
    waits = max(loaded / _WORDS_IN_FLIGHT, 1)
    return Tile(instructions, input_quads, weight_quads, iterations, results, registers, waits)


def tile_of(problem: ProblemShape, schedule: Schedule) -> Tile:
    tile = schedule.pixels, schedule.channels, schedule.unroll
    return _tile_counts(problem, Schedule(schedule.mapping, schedule.product, *tile))


def tile_work(problem: ProblemShape, schedule: Schedule, lanes: Lanes, profile: Profile) -> Work:
    """The work for one register tile in each invocation, without the last cache's."""
    tile = tile_of(problem, schedule)
    iterations = tile.iterations // lanes.team
    # The parts of a subgroup's lanes that load inputs and weights of their own.
    own_inputs = min(lanes.width * lanes.team / _SUBGROUP, 1 / lanes.near)
    own_weights = 1 / min(lanes.width, _SUBGROUP / lanes.near)
    if problem.groups > 1:
        own_inputs = 1
    loads = tile.input_quads * (1 + own_inputs) + tile.weight_quads * (1 + own_weights)
    cells = schedule.pixels * schedule.channels // problem.result.lanes
    share = ceil_div(cells, lanes.team) / cells
    return Work(
        _START + schedule.pixels * _PIXEL + iterations * tile.instructions + tile.results * share,
        (iterations * loads + cells) * _QUAD_LOAD,
        0,
        (iterations * tile.waits + 1) * profile.latency,
        tile.registers,
    )


def traffic(problem: ProblemShape, pixels: float, channels: int) -> tuple[float, float, float]:
    """The bytes of inputs, weights and results for a block of pixels by channels."""
    geometry = problem.geometry
    channels = min(channels, problem.result.channels)
    inputs = ceil_div(channels, problem.outputs_per_group) * problem.inputs_per_group
    # A block is a few lines of the image, and also reads the lines above and below them.
    lines = max(pixels / geometry.out_width, 1)
    halo = ((lines - 1) * geometry.y.stride + geometry.y.kernel) / lines
    positions = pixels * halo * geometry.x.stride
    weights = channels * geometry.taps * problem.inputs_per_group * problem.weight_bits / 8
    input_bytes = positions * inputs * problem.source.bits / 8
    return input_bytes, weights, pixels * channels * problem.result.bits / 8


def workgroup_work(problem: ProblemShape, schedule: Schedule, profile: Profile) -> Work:
    if schedule.mapping == "tiled":
        return _tiled_work(problem, schedule, profile)
    lanes = Lanes.of(problem, schedule, profile.workgroup_size)
    work = tile_work(problem, schedule, lanes, profile)
    moved = sum(traffic(problem, schedule.pixels * lanes.width, schedule.channels * lanes.tiles))
    sums = schedule.pixels * schedule.channels * problem.accumulator_words
    if lanes.shuffles(profile):
        exchanged = sums + problem.result.lanes * math.log2(lanes.team)
        work = work.then(Work(4 * exchanged, exchanged))
    elif lanes.team > 1:
        read = max(sums, problem.result.lanes * lanes.team)
        loads = (sums + read) / QUAD
        work = work.then(Work(read + 2 * loads, 2 * loads * _QUAD_LOAD, 0, 2 * BARRIER_COST))
    return work.then(Work(last_cache=moved / profile.bandwidth))


def _tiled_work(problem: ProblemShape, schedule: Schedule, profile: Profile) -> Work:
    size = profile.workgroup_size
    rows, columns = tiled_shape(schedule, size)
    depth = TILE_DEPTH * schedule.unroll[2]
    iterations = ceil_div(problem.geometry.taps * problem.cells, depth)
    sums = schedule.pixels * schedule.channels
    input_quads, weight_quads = (ceil_div(n * depth, QUAD * size) for n in (rows, columns))
    per_input = 16 if problem.cells % QUAD == 0 else 64  # four words then need four taps
    staging = _ITERATION + input_quads * per_input + weight_quads * 4
    read = (schedule.pixels + schedule.channels) * depth / QUAD
    products: float = sums * depth * (_UNPACKED_DOT if schedule.product == "integer" else 1)
    results = sums * _RESULT + schedule.pixels * _PIXEL
    if schedule.product == "matrix" and profile.traits.matrix:
        rate = max(profile.traits.matrix.k / _MATRIX_DEPTH, 1)
        products /= rate
        read /= rate
        results += 2 * sums
    loads = 1.5 * read + 4 * (input_quads + weight_quads)
    # The next tiles are loaded while these are multiplied.
    stall = max(profile.latency - products, 0) + 2 * BARRIER_COST
    resident = _CORE_SHARED_WORDS // shared_words(problem, schedule, profile)
    return Work(
        _START + iterations * (staging + read + products) + results,
        iterations * loads * _QUAD_LOAD,
        sum(traffic(problem, rows, columns)) / profile.bandwidth,
        iterations * stall + 2 * profile.latency,
        max(40 + sums, _REGISTERS // resident),
    )
