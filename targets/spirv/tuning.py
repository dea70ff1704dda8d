"""Autotuning: times the best-ranked schedules of each fusion group on a device.

The fastest schedule whose results match the reference interpreter is kept.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from hwexport.errors import TargetError
from hwexport.ir.batching import batched
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.interpreter import run
from hwexport.kernels.choices import problem_of, ranked
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.program import FusedGraph
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.matrices import MatrixProblem
from hwexport.progress import working
from hwexport.targets.spirv.compiler import Files, compile_fused, compile_kernels
from hwexport.targets.spirv.plan import Plan, Tuning
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.runtime import Runtime

_MAX_COST_RATIO = 3
"""A schedule whose estimated cost is this many times the lowest is not tried."""
_MARGIN = 0.97
"""An alternative must take less than this fraction of the time, so that noise changes nothing."""
_MIN_RUNS = 7
_SECONDS_EACH = 0.03


@dataclass(frozen=True)
class Trial:
    """The measurements for one problem shape."""

    layer: str
    ms: dict[Schedule, float]
    """The time of each correct schedule, in the order of `shortlist`: the default comes first."""
    wrong: list[Schedule]
    """The schedules for which the device gave wrong results."""

    @property
    def best(self) -> Schedule:
        return list(self.ms)[_winner(list(self.ms.values()))]


def _winner(times: Sequence[float]) -> int:
    """The index of the shortest time, with a margin in favour of the first."""
    return int(np.argmin([times[0] * _MARGIN, *times[1:]]))


def shortlist(
    problem: ProblemShape | MatrixProblem, profile: Profile, count: int
) -> list[Schedule]:
    """Up to `count` schedules to try, chosen for variety as well as for a low estimated cost.

    Up to a third are the best of each thread mapping and product. Then comes the best unrolling of
    each register tile, and then the rest.
    """
    costs = ranked(problem, profile)
    limit = _MAX_COST_RATIO * min(costs.values())
    likely = [s for s, cost in costs.items() if cost < limit]
    kinds = {(s.mapping, s.product): s for s in reversed(likely)}
    tiles = {(s.mapping, s.product, s.pixels, s.channels): s for s in reversed(likely)}
    first = sorted(kinds.values(), key=likely.index)[: ceil_div(count, 3)]
    return list(dict.fromkeys([*first, *sorted(tiles.values(), key=likely.index), *likely]))[:count]


def _race(runtimes: Sequence[Runtime], whole: bool) -> list[float]:
    """The median milliseconds of each runtime. They alternate, so that load affects all alike.

    `whole` times a submission on the host's clock. Otherwise the device's timestamps are used, if
    any.
    """

    def clock(runtime: Runtime) -> Callable[[], float]:
        if not whole and (timer := runtime.timer()):
            return lambda: float(timer().sum())

        def measure() -> float:
            start = time.perf_counter()
            runtime.submit()
            return 1e3 * (time.perf_counter() - start)

        return measure

    clocks = list(map(clock, runtimes))
    times = list[list[float]]()
    end = time.perf_counter() + _SECONDS_EACH * len(runtimes) * (10 if whole else 1)
    while len(times) < _MIN_RUNS or time.perf_counter() < end:
        times.append([measure() for measure in clocks])
    return [float(ms) for ms in np.median(times, 0)]


def _test_inputs(inputs: Sequence[Value]) -> list[Array]:
    """Two samples: full-range codes, which saturate many results, and small ones, which do not."""
    generator = np.random.default_rng(0)
    found = []
    for x in inputs:
        full = generator.integers(x.bounds.lo, x.bounds.hi, (2, *x.shape), endpoint=True)
        found.append(np.stack([full[0], (full[1] >> 3).clip(x.bounds.lo, x.bounds.hi)]))
    return found


def _is_correct(runtime: Runtime, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    return all(
        np.array_equal(found.ravel(), expected[index].ravel())
        for index in range(len(inputs[0]))
        for found, expected in zip(runtime.run([x[index] for x in inputs]), outputs)
    )


def _load(stack: ExitStack, compiled: tuple[Plan, Files], device: Device) -> Runtime:
    plan, files = compiled
    return stack.enter_context(closing(Runtime(files.__getitem__, plan, device, cached=False)))


def try_schedules(
    group: FusionGroup, schedules: Sequence[Schedule], profile: Profile, device: Device
) -> Trial:
    """Check and time one fusion group by itself, with each schedule."""
    inputs = _test_inputs(group.reads)
    outputs = run(group.graph, inputs)
    fused = FusedGraph([group], group.reads, [group.result])
    with ExitStack() as stack:
        correct = {}
        for schedule in schedules:
            alone = compile_fused(fused, profile, Tuning(schedules={0: schedule}))
            if _is_correct(runtime := _load(stack, alone, device), inputs, outputs):
                correct[schedule] = runtime
        if not correct:
            raise TargetError(
                f"{device.name} computes {group.label!r} wrongly with every schedule."
            )
        times = _race(list(correct.values()), whole=False)
    wrong = [schedule for schedule in schedules if schedule not in correct]
    return Trial(group.label, dict(zip(correct, times)), wrong)


def tune(
    graph: Graph, present: tuple[Plan, Files], device: Device, tries: int
) -> tuple[tuple[Plan, Files] | None, list[Trial], tuple[float, float]]:
    """Returns the new kernels, the trials, and the milliseconds before and after.

    The kernels are None unless they are at least 3% faster than the present ones, or those are
    wrong.
    """
    profile = present[0].made_for
    batch = present[0].batch
    schedules = {}
    trials = dict[ProblemShape | MatrixProblem, Trial]()
    stacked = batched(graph, batch)
    groups = partition(stacked)
    with working("Trying schedules", len(groups)) as advance:
        for index, group in enumerate(groups):
            if problem := problem_of(group):
                if problem not in trials:
                    candidates = shortlist(problem, profile, tries)
                    trials[problem] = try_schedules(group, candidates, profile, device)
                schedules[index] = trials[problem].best
            advance(1)
    # The cost of a dispatch varies from machine to machine, and decides which stages are chained.
    alternatives: dict[bytes, tuple[Plan, Files]] = {}
    for factor in 1, 0.25, 4:
        tuning = Tuning(
            device=device.name, schedules=schedules, dispatch_cost=factor * profile.dispatch_cost
        )
        plan, files = compile_kernels(graph, profile, batch, tuning)
        alternatives.setdefault(repr(plan.dispatches).encode(), (plan, files))
    contenders = [present, *alternatives.values()]
    inputs = _test_inputs(stacked.inputs)
    outputs = run(graph, [codes.reshape(-1, *x.shape) for codes, x in zip(inputs, graph.inputs)])
    outputs = [codes.reshape(len(inputs[0]), -1) for codes in outputs]
    with ExitStack() as stack, working("Comparing plans"):
        runtimes = [_load(stack, compiled, device) for compiled in contenders]
        correct = [runtime for runtime in runtimes if _is_correct(runtime, inputs, outputs)]
        if not correct:
            raise TargetError(f"{device.name} computes the model wrongly. Try --profile portable.")
        times = _race(runtimes, whole=True)
    best = _winner([ms if runtime in correct else np.inf for runtime, ms in zip(runtimes, times)])
    faster = contenders[best] if best else None
    return faster, list(trials.values()), (times[0], times[best])
