"""The schedules among which a step can choose, whatever kind of sum it holds, and its stage."""

from dataclasses import replace
from functools import lru_cache

from hwexport.kernels.costs import cost
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule, candidates
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.stages.general import GeneralStage
from hwexport.kernels.stages.matrices import MatrixProblem, MatrixStage
from hwexport.kernels.stages.tiled import TiledStage
from hwexport.kernels.stages.windows import RegisterStage
from hwexport.kernels.storage import Arena, ConstantPool


def problem_of(step: FusionGroup) -> ProblemShape | MatrixProblem | None:
    """Steps with equal work are equally fast with each schedule. Some have no choice."""
    if step.window:
        return ProblemShape.of(step.window, step.result)
    return MatrixProblem.of(step) if step.product else None


@lru_cache(maxsize=256)
def ranked(work: ProblemShape | MatrixProblem, profile: Profile) -> dict[Schedule, float]:
    """Every schedule that suits, with its estimated cost, the most promising first."""
    if isinstance(work, ProblemShape):
        costs = {s: cost(work, s, profile) for s in candidates(work, profile)}
    else:
        costs = {s: work.cost(s, profile) for s in work.schedules(profile)}
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def stage_for(
    step: FusionGroup, schedule: Schedule | None, profile: Profile, arena: Arena, pool: ConstantPool
) -> KernelStage:
    if (work := problem_of(step)) is None:
        return GeneralStage(step, profile)
    schedule = schedule or next(iter(ranked(work, profile)))
    if isinstance(work, MatrixProblem):
        return MatrixStage(step, work, schedule, profile)
    placed = replace(work, source=arena.packing(step.source), result=arena.packing(step.result))
    kind = TiledStage if schedule.spread == "tiled" else RegisterStage
    return kind(step, placed, schedule, profile, pool)
