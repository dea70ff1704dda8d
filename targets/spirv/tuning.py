"""Times the likely schedules of each step on a device, and keeps the fastest that is right."""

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

_HOPELESS = 3
"""A schedule whose estimate is this many times the best one's is not tried."""
_MARGIN = 0.97
"""A rival must take less than this share of the time, so that noise changes nothing."""
_TURNS = 7
_SECONDS = 0.03


@dataclass(frozen=True)
class Trial:
    layer: str
    ms: dict[Schedule, float]
    """The profile's own choice comes first."""
    wrong: list[Schedule]

    @property
    def best(self) -> Schedule:
        return list(self.ms)[_winner(list(self.ms.values()))]


def _winner(times: Sequence[float]) -> int:
    return int(np.argmin([times[0] * _MARGIN, *times[1:]]))


def shortlist(work: ProblemShape | MatrixProblem, profile: Profile, count: int) -> list[Schedule]:
    """Each way of spreading and multiplying gets a turn before any gets a second tile."""
    costs = ranked(work, profile)
    limit = _HOPELESS * min(costs.values())
    likely = [s for s, cost in costs.items() if cost < limit]
    ways = {(s.spread, s.product): s for s in reversed(likely)}
    tiles = {(s.spread, s.product, s.pixels, s.channels): s for s in reversed(likely)}
    first = sorted(ways.values(), key=likely.index)[: ceil_div(count, 3)]
    return list(dict.fromkeys([*first, *sorted(tiles.values(), key=likely.index), *likely]))[:count]


def _race(runtimes: Sequence[Runtime], whole: bool) -> list[float]:
    """Median milliseconds. The runtimes take turns, so that a change of load hits them alike."""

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
    end = time.perf_counter() + _SECONDS * len(runtimes) * (10 if whole else 1)
    while len(times) < _TURNS or time.perf_counter() < end:
        times.append([measure() for measure in clocks])
    return [float(ms) for ms in np.median(times, 0)]


def _samples(inputs: Sequence[Value]) -> list[Array]:
    """Codes of the full range, which saturate many results, and small ones, which do not."""
    generator = np.random.default_rng(0)
    found = []
    for x in inputs:
        full = generator.integers(x.bounds.lo, x.bounds.hi, (2, *x.shape), endpoint=True)
        found.append(np.stack([full[0], (full[1] >> 3).clip(x.bounds.lo, x.bounds.hi)]))
    return found


def _is_right(runtime: Runtime, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    return all(
        np.array_equal(found.ravel(), expected[index].ravel())
        for index in range(len(inputs[0]))
        for found, expected in zip(runtime.run([x[index] for x in inputs]), outputs)
    )


def _load(stack: ExitStack, compiled: tuple[Plan, Files], device: Device) -> Runtime:
    plan, files = compiled
    return stack.enter_context(closing(Runtime(files.__getitem__, plan, device, cached=False)))


def try_schedules(
    step: FusionGroup, schedules: Sequence[Schedule], profile: Profile, device: Device
) -> Trial:
    inputs = _samples(step.reads)
    outputs = run(step.graph, inputs)
    fused = FusedGraph([step], step.reads, [step.result])
    with ExitStack() as stack:
        right = {}
        for schedule in schedules:
            alone = compile_fused(fused, profile, Tuning(schedules={0: schedule}))
            if _is_right(runtime := _load(stack, alone, device), inputs, outputs):
                right[schedule] = runtime
        if not right:
            raise TargetError(f"{device.name} computes {step.label!r} wrongly with every schedule.")
        times = _race(list(right.values()), whole=False)
    return Trial(step.label, dict(zip(right, times)), [s for s in schedules if s not in right])


def tune(
    graph: Graph, present: tuple[Plan, Files], device: Device, tries: int
) -> tuple[tuple[Plan, Files] | None, list[Trial], tuple[float, float]]:
    """The new kernels, or None if the present ones are as fast, and the times before and after."""
    profile = present[0].made_for
    batch = present[0].batch
    schedules = {}
    trials = dict[ProblemShape | MatrixProblem, Trial]()
    stacked = batched(graph, batch)
    steps = partition(stacked)
    with working("Trying schedules", len(steps)) as advance:
        for index, step in enumerate(steps):
            if work := problem_of(step):
                if work not in trials:
                    trials[work] = try_schedules(
                        step, shortlist(work, profile, tries), profile, device
                    )
                schedules[index] = trials[work].best
            advance(1)
    # What a dispatch costs varies from machine to machine, and decides which steps to chain.
    rivals: dict[bytes, tuple[Plan, Files]] = {}
    for factor in 1, 0.25, 4:
        tuning = Tuning(
            device=device.name, schedules=schedules, dispatch_cost=factor * profile.dispatch_cost
        )
        plan, files = compile_kernels(graph, profile, batch, tuning)
        rivals.setdefault(repr(plan.dispatches).encode(), (plan, files))
    field = [present, *rivals.values()]
    inputs = _samples(stacked.inputs)
    outputs = run(graph, [codes.reshape(-1, *x.shape) for codes, x in zip(inputs, graph.inputs)])
    outputs = [codes.reshape(len(inputs[0]), -1) for codes in outputs]
    with ExitStack() as stack, working("Comparing plans"):
        runtimes = [_load(stack, compiled, device) for compiled in field]
        right = [runtime for runtime in runtimes if _is_right(runtime, inputs, outputs)]
        if not right:
            raise TargetError(f"{device.name} computes the model wrongly. Try --profile portable.")
        times = _race(runtimes, whole=True)
    best = _winner([ms if runtime in right else np.inf for runtime, ms in zip(runtimes, times)])
    return (
        field[best] if best else None,
        list(trials.values()),
        (times[0], times[best]),
    )
