"""The cost model for the schedules of a convolution or pool. Costs count instructions, roughly.

`gpu_costs` prices the mappings for GPUs.
"""

import math

from hwexport.ir.factors import ceil_div
from hwexport.kernels.gpu_costs import GPU_MAPPINGS, workgroup_work
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, blocks

RESULT_COST = 12
"""The epilogue of one result."""
ITERATION_COST = 60
"""The overhead of one iteration of a loop."""
WORKGROUP_COST = 150
"""The overhead of starting a workgroup."""
_SCATTERED_LOAD_COST = 10
_UNPACK_COST = 3
_SPLIT_COST = 6
"""Moving one partial sum from a float to its integer accumulator."""


def cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The estimated time of the whole layer."""
    pixel_blocks, channel_blocks = blocks(problem, schedule, profile.workgroup_size)
    workgroups = math.prod(pixel_blocks) * channel_blocks
    if schedule.mapping in GPU_MAPPINGS:
        work = workgroup_work(problem, schedule, profile)
        return work.time(workgroups, profile, can_chain=schedule.product != "matrix")
    return profile.waves(workgroups) * workgroup_cost(problem, schedule, profile)


def workgroup_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The instructions that one workgroup runs."""
    if schedule.mapping in GPU_MAPPINGS:
        return workgroup_work(problem, schedule, profile).alone(profile)
    geometry = problem.geometry
    channels = min(schedule.channels, problem.result.channels)
    outputs = schedule.pixels * channels
    packs = ceil_div(channels, schedule.fields)
    terms = geometry.taps * problem.inputs_per_group
    cost = schedule.pixels * packs * terms * _term_cost(problem, schedule)
    cost += WORKGROUP_COST + outputs * (RESULT_COST + profile.load_cost / problem.result.lanes / 2)
    cost += _input_cost(problem, schedule, profile)
    if problem.weight_bits:
        cost += packs * terms * _weight_cost(schedule, profile)
    iterations = geometry.taps * problem.cells // math.prod(schedule.unroll)
    if iterations > 1:
        cost += iterations * (ITERATION_COST + schedule.pixels * packs * problem.accumulator_words)
    return cost + (problem.splits_for(schedule.product) - 1) * outputs * _SPLIT_COST


def _term_cost(problem: ProblemShape, schedule: Schedule) -> float:
    """The cost of adding one product, or one input of a pool, to an accumulator."""
    if problem.weight_bits and schedule.product == "integer":
        return 3 * problem.accumulator_words**3
    return 1


def _input_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The cost of loading and unpacking the inputs of a register tile."""
    geometry = problem.geometry
    unroll_y = schedule.unroll[0]
    rows = schedule.pixels * unroll_y
    if schedule.mapping == "patch" and geometry.y.dilation == 1:
        # The pixels form a column, so their windows overlap.
        rows = min(rows, (schedule.pixels - 1) * geometry.y.stride + unroll_y)
    positions = geometry.taps * rows / unroll_y
    channels = min(schedule.channels, problem.result.channels)
    inputs = ceil_div(channels, problem.outputs_per_group) * problem.inputs_per_group
    words = max(ceil_div(inputs, problem.source.lanes), problem.cells)
    unpacking = inputs * _UNPACK_COST
    return positions * (words * _load_cost(problem, schedule, profile) + unpacking)


def _load_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The cost of loading one input word in every invocation, with the test for padding."""
    if schedule.mapping == "channels":
        return 2 if problem.groups == 1 else min(_SCATTERED_LOAD_COST, profile.load_cost)
    if not profile.device_addresses:
        return profile.load_cost
    if schedule.mapping == "flat":
        return 3 if problem.keeps_pixels else profile.load_cost
    contiguous = schedule.width if problem.geometry.x.stride == 1 else 1
    vector_loads = profile.workgroup_size // contiguous
    return 3 if vector_loads == 1 else min(2 + 2 * vector_loads, _SCATTERED_LOAD_COST)


def _weight_cost(schedule: Schedule, profile: Profile) -> float:
    """The cost of fetching the weight of one term."""
    if profile.device_addresses and schedule.mapping != "channels":
        return 0.4  # a uniform load of a weight that is stored at full width
    return _UNPACK_COST
