"""The schedules among which a step can choose, whatever kind of sum it holds."""

from functools import lru_cache

from hwexport.targets.spirv.fusion import Step
from hwexport.targets.spirv.matrices import MatrixWork
from hwexport.targets.spirv.profiles import Profile
from hwexport.targets.spirv.schedules import Schedule, candidates, cost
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
