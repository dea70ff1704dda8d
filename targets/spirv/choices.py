"""The schedules among which a step can choose, whatever kind of sum it holds, and its stage."""

from dataclasses import replace
from functools import lru_cache

from hwexport.targets.spirv.costs import cost
from hwexport.targets.spirv.general import GeneralStage
from hwexport.targets.spirv.matrices import MatrixStage, MatrixWork
from hwexport.targets.spirv.profiles import Profile
from hwexport.targets.spirv.schedules import Schedule, candidates
from hwexport.targets.spirv.stage import Stage
from hwexport.targets.spirv.steps import Step
from hwexport.targets.spirv.storage import Arena, ConstantPool
from hwexport.targets.spirv.tiled import TiledStage
from hwexport.targets.spirv.windows import RegisterStage
from hwexport.targets.spirv.work import Work


def work_of(step: Step) -> Work | MatrixWork | None:
    """Steps with equal work are equally fast with each schedule. Some have no choice."""
    if step.window:
        return Work.of(step.window, step.result)
    return MatrixWork.of(step) if step.product else None


@lru_cache(maxsize=256)
def ranked(work: Work | MatrixWork, profile: Profile) -> dict[Schedule, float]:
    """Every schedule that suits, with its estimated cost, the most promising first."""
    if isinstance(work, Work):
        costs = {s: cost(work, s, profile) for s in candidates(work, profile)}
    else:
        costs = {s: work.cost(s, profile) for s in work.schedules(profile)}
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def stage_for(
    step: Step, schedule: Schedule | None, profile: Profile, arena: Arena, pool: ConstantPool
) -> Stage:
    if (work := work_of(step)) is None:
        return GeneralStage(step, profile)
    schedule = schedule or next(iter(ranked(work, profile)))
    if isinstance(work, MatrixWork):
        return MatrixStage(step, work, schedule, profile)
    placed = replace(work, source=arena.packing(step.source), result=arena.packing(step.result))
    kind = TiledStage if schedule.spread == "tiled" else RegisterStage
    return kind(step, placed, schedule, profile, pool)
