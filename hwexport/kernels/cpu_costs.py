"""The cost model for lavapipe on a CPU. The unit is one vector multiply-add.

The constants are a least-squares fit to the times of about 270 schedules of 15 layers on an AMD
EPYC (Zen 5), with AVX-512 and with AVX2 alone.
"""

import math

from hwexport.ir.factors import ceil_div
from hwexport.kernels.problem import FLOATS, ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, input_positions

_WORKGROUP = 100
_ITERATION = 60
_CARRIED = 4
"""Lavapipe masks each register that a loop carries, in every iteration."""
_INTEGER_PRODUCT = 1.7
_WIDE_PRODUCT = 8
_WEIGHT = 0.4
_WEIGHT_OF_A_LANE = 1.3
_UNPACK = 0.85
_LOAD = 1
_RUN = 1.2
"""Each further run of adjacent words in one load."""
_GATHER = 20
_PADDING = 2
_RESULT = 2
_SPLIT = 4
"""Moving one partial sum from a float to its integer accumulator."""
_SPILL = 1.2
_STORE = 16
_SCATTER = 76
"""AVX-512 stores with a scatter instruction, which is slower than eight stores."""
_COMPILE = 2
"""What one instruction of a kernel costs in compile time, spread over some 100,000 runs."""
_AVX512_BYTES = 2048


def _has_avx512(profile: Profile) -> bool:
    return (profile.traits.register_bytes or _AVX512_BYTES) >= _AVX512_BYTES


def vectors(product: str, profile: Profile) -> int:
    """The registers for one value of each of the eight invocations."""
    is_double = product in FLOATS and FLOATS[product].bits == 64
    return 2 if is_double and not _has_avx512(profile) else 1


def spill_cost(accumulators: int, inputs: int, profile: Profile) -> float:
    """For each term, if these registers and one for a weight are more than the processor has."""
    return _SPILL * max(accumulators + inputs + 1 - (32 if _has_avx512(profile) else 16), 0)


def _load_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    if schedule.mapping == "patch":
        runs = profile.workgroup_size // schedule.width
        if problem.geometry.x.stride > 2:
            runs = profile.workgroup_size
        return _LOAD * min(problem.geometry.x.stride, 2) + _RUN * (runs - 1)
    if schedule.mapping == "flat":
        return _LOAD if problem.keeps_pixels else _GATHER
    return _LOAD if problem.groups == 1 else _LOAD + _RUN * profile.workgroup_size


def workgroup_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    geometry = problem.geometry
    channels = min(schedule.channels, problem.result.channels)
    packs = ceil_div(channels, schedule.fields)
    terms = geometry.taps * problem.inputs_per_group
    size = vectors(schedule.product, profile)
    accumulators = schedule.pixels * packs * size
    product = 1.0
    if schedule.product == "integer":
        accumulators *= problem.accumulator_words
        if problem.weight_bits:
            product = _INTEGER_PRODUCT if problem.accumulator_words == 1 else _WIDE_PRODUCT
    per_term = accumulators * product
    if problem.weight_bits:
        per_term += packs * (_WEIGHT_OF_A_LANE if schedule.mapping == "channels" else _WEIGHT)
    if problem.outputs_per_group > 1:  # depthwise channels are summed one after another
        per_term += spill_cost(accumulators, schedule.pixels * size, profile)
    inputs = ceil_div(channels, problem.outputs_per_group) * problem.inputs_per_group
    words = max(ceil_div(inputs, problem.source.lanes), problem.cells)
    unpacking = inputs * _UNPACK * (1 if schedule.product == "integer" else 2 * size)
    per_position = unpacking + words * _load_cost(problem, schedule, profile)
    per_position += _PADDING * (geometry.taps > 1)
    positions = input_positions(problem, schedule) * geometry.taps / math.prod(schedule.unroll[:2])
    iterations = geometry.taps * problem.cells // math.prod(schedule.unroll)
    loop = iterations * (_ITERATION + accumulators * _CARRIED) if iterations > 1 else 0
    per_result = _RESULT + (problem.splits_for(schedule.product) - 1) * _SPLIT
    stores = ceil_div(channels, problem.result.lanes) * problem.result.cell_words
    per_store = _SCATTER if _has_avx512(profile) else _STORE
    results = schedule.pixels * (channels * per_result + stores * per_store)
    return _WORKGROUP + terms * per_term + positions * per_position + loop + results


def compile_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """It decides between schedules of nearly equal speed, in favour of the shorter kernel."""
    channels = min(schedule.channels, problem.result.channels)
    packs = ceil_div(channels, schedule.fields)
    terms = math.prod(schedule.unroll) * problem.cell_inputs
    selected = 3 * profile.workgroup_size
    per_weight = schedule.pixels + (selected / 4 if schedule.mapping == "channels" else 2)
    inputs = (
        ceil_div(channels, problem.outputs_per_group) * schedule.unroll[2] * problem.cell_inputs
    )
    loads = input_positions(problem, schedule) * inputs * (3 + selected / problem.source.lanes)
    return _COMPILE * (terms * packs * per_weight + loads + 20 * schedule.pixels * channels)
