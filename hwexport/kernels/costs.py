"""The cost of a convolution's or a pool's schedule.

`cpu_costs` and `gpu_costs` have a model for each kind of device. The one here is for the `portable`
profile, which knows nothing of its device: it counts instructions, roughly.
"""

import math

from hwexport.ir.factors import ceil_div
from hwexport.kernels import cpu_costs
from hwexport.kernels.gpu_costs import GPU_MAPPINGS, workgroup_work
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, blocks, input_positions

RESULT_COST = 12
"""The epilogue of one result."""
ITERATION_COST = 60
"""The overhead of one iteration of a loop."""
WORKGROUP_COST = 150
"""The overhead of starting a workgroup."""
UNPACK_COST = 3
_SCATTERED_LOAD_COST = 10


def _workgroups(problem: ProblemShape, schedule: Schedule, profile: Profile) -> int:
    pixel_blocks, channel_blocks = blocks(problem, schedule, profile.workgroup_size)
    return math.prod(pixel_blocks) * channel_blocks


def serial_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The estimated time of the layer in a chain, where one workgroup does the work of all."""
    return _workgroups(problem, schedule, profile) * workgroup_cost(problem, schedule, profile)


def cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The estimated time of the whole layer, in a dispatch of its own."""
    workgroups = _workgroups(problem, schedule, profile)
    if schedule.mapping in GPU_MAPPINGS:
        return workgroup_work(problem, schedule, profile).time(workgroups, profile)
    time = profile.waves(workgroups) * workgroup_cost(problem, schedule, profile)
    if profile.device_addresses:
        time += cpu_costs.compile_cost(problem, schedule, profile)
    return time


def workgroup_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The time of one workgroup."""
    if schedule.mapping in GPU_MAPPINGS:
        return workgroup_work(problem, schedule, profile).alone
    if profile.device_addresses:
        return cpu_costs.workgroup_cost(problem, schedule, profile)
    geometry = problem.geometry
    channels = min(schedule.channels, problem.result.channels)
    outputs = schedule.pixels * channels
    terms = geometry.taps * problem.inputs_per_group
    cost = WORKGROUP_COST + outputs * (RESULT_COST + profile.load_cost / problem.result.lanes / 2)
    cost += _input_cost(problem, schedule, profile)
    if problem.weight_bits:
        cost += terms * (outputs * 3 * problem.accumulator_words**3 + channels * UNPACK_COST)
    else:
        cost += terms * outputs
    iterations = geometry.taps * problem.cells // math.prod(schedule.unroll)
    if iterations > 1:
        cost += iterations * (ITERATION_COST + outputs * problem.accumulator_words)
    return cost


def _input_cost(problem: ProblemShape, schedule: Schedule, profile: Profile) -> float:
    """The cost of loading and unpacking the inputs of a register tile."""
    positions = input_positions(problem, schedule) * problem.geometry.taps
    channels = min(schedule.channels, problem.result.channels)
    inputs = ceil_div(channels, problem.outputs_per_group) * problem.inputs_per_group
    words = max(ceil_div(inputs, problem.source.lanes), problem.cells)
    load = profile.load_cost
    if schedule.mapping == "channels":
        load = 2 if problem.groups == 1 else _SCATTERED_LOAD_COST
    return positions / math.prod(schedule.unroll[:2]) * (words * load + inputs * UNPACK_COST)
