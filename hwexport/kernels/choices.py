"""Ranks the schedules of a fusion group by cost, and makes the kernel stage for one of them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from hwexport.kernels.costs import cost, serial_cost
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, candidates
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.stages.general import GeneralStage
from hwexport.kernels.stages.matrices import MatrixProblem, MatrixStage
from hwexport.kernels.stages.tiled import TiledStage
from hwexport.kernels.stages.windows import BlockStage, RegisterStage
from hwexport.kernels.storage import Arena, ConstantPool

_STAGES: dict[str, type[RegisterStage | BlockStage | TiledStage]] = {
    "block": BlockStage,
    "strip": BlockStage,
    "tiled": TiledStage,
}


def problem_of(group: FusionGroup) -> ProblemShape | MatrixProblem | None:
    """All that the group's schedule depends on, or None if the group has no schedules.

    Groups with equal problem shapes can share the result of tuning.
    """
    if group.window:
        return ProblemShape.of(group.window, group.result)
    return MatrixProblem.of(group) if group.matmul else None


@lru_cache(maxsize=256)
def ranked(problem: ProblemShape | MatrixProblem, profile: Profile) -> dict[Schedule, float]:
    """The valid schedules with their estimated costs, the cheapest first."""
    if isinstance(problem, ProblemShape):
        costs = {
            schedule: cost(problem, schedule, profile) for schedule in candidates(problem, profile)
        }
    else:
        costs = {
            schedule: problem.cost(schedule, profile) for schedule in problem.schedules(profile)
        }
    ordered = sorted(costs, key=costs.__getitem__)
    if profile.wide_loads and isinstance(problem, ProblemShape):
        ordered = _distinct(ordered)
    return {schedule: costs[schedule] for schedule in ordered}


def _distinct(ordered: Sequence[Schedule]) -> list[Schedule]:
    """The first two schedules for each register tile and team. The others differ little."""
    seen = Counter[Hashable]()
    found = []
    for schedule in ordered:
        key = schedule.mapping, schedule.product, schedule.pixels, schedule.channels, schedule.team
        seen[key] += 1
        if seen[key] <= 2:
            found.append(schedule)
    return found


@lru_cache(maxsize=256)
def best_in_chain(problem: ProblemShape, profile: Profile) -> tuple[Schedule, float]:
    """The schedule that is fastest if one workgroup computes the whole layer, and its cost."""
    chainable = (x for x in ranked(problem, profile) if x.product != "matrix")
    costs = {schedule: serial_cost(problem, schedule, profile) for schedule in chainable}
    return min(costs.items(), key=lambda item: item[1])


def chain_schedules(
    groups: Mapping[int, FusionGroup], profile: Profile, dispatch_cost: float
) -> dict[int, Schedule]:
    """Schedules for the layers that gain from a chain, and have a neighbour to form it with.

    A GPU's best schedule for a small layer has many workgroups, which a chain would run in turn.
    """
    found = {}
    is_small = []
    for index, group in groups.items():
        problem = problem_of(group)
        if isinstance(problem, ProblemShape):
            schedule, serial = best_in_chain(problem, profile)
            if serial < next(iter(ranked(problem, profile).values())) + dispatch_cost:
                found[index] = schedule
            is_small.append(index in found)
        else:
            is_inline = not (problem or group.scan)
            is_small.append(
                is_inline and GeneralStage(group, profile).is_small(profile, dispatch_cost)
            )
    neighbours = zip(groups, [False, *is_small], [*is_small[1:], False])
    return {i: found[i] for i, before, after in neighbours if i in found and (before or after)}


def stage_for(
    group: FusionGroup,
    schedule: Schedule | None,
    profile: Profile,
    arena: Arena,
    pool: ConstantPool,
) -> KernelStage:
    """With no `schedule`, the stage gets the cheapest one."""
    if (problem := problem_of(group)) is None:
        return GeneralStage(group, profile)
    schedule = schedule or next(iter(ranked(problem, profile)))
    if isinstance(problem, MatrixProblem):
        return MatrixStage(group, problem, schedule, profile)
    in_arena = replace(
        problem, source=arena.packing(group.source), result=arena.packing(group.result)
    )
    stage = _STAGES.get(schedule.mapping, RegisterStage)
    return stage(group, in_arena, schedule, profile, pool)
