"""Autotuning: times the best-ranked schedules of each fusion group on a device.

The fastest schedule whose results match the reference interpreter is kept.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from filelock import FileLock

from hwexport.bundle.folder import Files
from hwexport.errors import TargetError
from hwexport.ir.batching import batched
from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.movement import Reshape
from hwexport.kernels.choices import problem_of, ranked
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import ProblemShape
from hwexport.kernels.profiles import Profile
from hwexport.kernels.program import FusedGraph
from hwexport.kernels.schedules import ScanChoice, Schedule
from hwexport.kernels.stages.matrices import MatrixProblem
from hwexport.progress import working
from hwexport.targets.spirv.compiler import compile_fused, compile_kernels
from hwexport.targets.spirv.plan import Plan, Tuning
from hwexport.targets.spirv.tuning_file import (
    Choice,
    Trial,
    TuningFile,
    is_offered,
    scan_outlines,
    shape_of,
    tunable,
    with_choice,
)
from hwexport.targets.spirv.vulkan.devices import Device
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.tools.locate import cache_folder

_MAX_COST_RATIO = 3
"""A schedule whose estimated cost is this many times the lowest is not tried."""
_MARGIN = 0.97
"""An alternative must take less than this fraction of the time, so that noise changes nothing."""
_SECONDS_EACH = 0.03
_RUNS = 7
_RUNS_IF_SLOW = 3
_SLOW_SECONDS = 0.2
_DISTINCT_SAMPLES = 3
"""A large batch repeats this many test samples, since the reference is slow."""
_COPY = "(copy for tuning)"

Compiled = tuple[Plan, Files]


@dataclass(frozen=True)
class TunedModel:
    faster: Compiled | None
    """None unless it is at least 3% faster than the present kernels, or those are wrong."""
    trials: list[tuple[str, Trial]]
    """For each shape that has a result, with the name of its first layer."""
    is_complete: bool
    """Whether the time sufficed for every shape."""
    before_ms: float
    after_ms: float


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
            counted = [dispatch.layers != [_COPY] for dispatch in runtime.plan.dispatches]
            return lambda: float(timer()[counted].sum())

        def measure() -> float:
            start = time.perf_counter()
            runtime.submit()
            return 1e3 * (time.perf_counter() - start)

        return measure

    clocks = list(map(clock, runtimes))
    times = list[list[float]]()
    start = time.perf_counter()
    while True:
        times.append([measure() for measure in clocks])
        seconds_each = (time.perf_counter() - start) / len(runtimes) / (10 if whole else 1)
        runs = _RUNS_IF_SLOW if seconds_each > _SLOW_SECONDS else _RUNS
        if len(times) >= runs and seconds_each > _SECONDS_EACH:
            break
    return [float(ms) for ms in np.median(times, 0)]


@contextmanager
def device_to_ourselves() -> Iterator[None]:
    """Several runs of `tune` can compile at once, but they take turns to measure."""
    with ExitStack() as stack:
        with suppress(OSError):  # a cache folder that cannot be written must not stop the work
            cache_folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder() / "tuning.lock"))
        yield


def _test_inputs(inputs: Sequence[Value], count: int = 1) -> list[Array]:
    """`count` samples of full-range codes, which saturate many results, and then small ones."""
    generator = np.random.default_rng(0)
    found = []
    for x in inputs:
        full = generator.integers(x.bounds.lo, x.bounds.hi, (2, count, *x.shape), endpoint=True)
        found.append(np.concatenate([full[0], (full[1] >> 3).clip(x.bounds.lo, x.bounds.hi)]))
    return found


def _results(runtime: Runtime, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of one run for each entry of the inputs' first axis."""
    runs = [runtime.run(sample) for sample in zip(*inputs)]
    return [np.stack(column) for column in zip(*runs)]


def _agree(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    return all(np.array_equal(a.ravel(), b.ravel()) for a, b in zip(found, expected))


def _load(stack: ExitStack, compiled: Compiled, device: Device) -> Runtime:
    plan, files = compiled
    return stack.enter_context(closing(Runtime(files.__getitem__, plan, device, cached=False)))


def _between_copies(group: FusionGroup) -> FusedGraph:
    """The group's tensors are not ports, and so have the layouts that they have within a model."""

    def copy(x: Value, y: Value) -> FusionGroup:
        return FusionGroup(y, (Node(Reshape(y.shape), (x,), (y,), (_COPY,)),), (x,))

    *inputs, output = (Value(x.shape, x.bounds) for x in (*group.reads, group.result))
    groups = [*map(copy, inputs, group.reads), group, copy(group.result, output)]
    return FusedGraph(groups, inputs, [output])


@dataclass(frozen=True)
class Search:
    device: Device
    profile: Profile
    tries: int
    deadline: float
    """On the clock `time.monotonic`. No further schedule is compiled after it."""

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def trial(self, group: FusionGroup) -> Trial:
        if group.scan:
            return self._scan_trial(group)
        problem = problem_of(group)
        assert problem
        return self._compare(group, shortlist(problem, self.profile, self.tries))

    def _scan_trial(self, group: FusionGroup) -> Trial:
        """Coordinate descent: first the kind of loop, and then one layer of the body at a time."""
        outlines = scan_outlines(group, self.profile)
        trial = self._compare(group, list(outlines)[: self.tries])
        best = trial.ranking[0]
        assert isinstance(best, ScanChoice)
        scan = outlines[best]
        for index, inner in enumerate(scan.body.groups):
            if self.is_late or not (problem := problem_of(inner)):
                continue
            earlier = (*best.schedules, *[None] * index)[:index]
            others = shortlist(problem, scan.profile, self.tries)[1:]
            variants = [replace(best, schedules=(*earlier, x)) for x in others]
            step = self._compare(group, [best, *variants])
            best = step.ranking[0]
            assert isinstance(best, ScanChoice)
            trial.ranking = list(dict.fromkeys([best, *trial.ranking]))
            trial.wrong += step.wrong
            trial.tried += step.tried - 1
            trial.ms *= step.ms / step.default_ms
        trial.tries = 0 if self.is_late else self.tries
        return trial

    def _compare(self, group: FusionGroup, choices: Sequence[Choice]) -> Trial:
        """Check and time one fusion group by itself. The first choice is the one to beat."""
        inputs = _test_inputs(group.reads)
        fused = FusedGraph([group], group.reads, group.graph.outputs)
        tuning = Tuning()
        if self.profile.wide_loads and not group.scan:
            fused = _between_copies(group)
            tuning = Tuning(dispatch_cost=-1)
        with ExitStack() as stack:
            runtimes = {}
            for choice in choices:
                chosen = with_choice(tuning, fused.groups.index(group), choice)
                alone = compile_fused(fused, self.profile, chosen)
                runtimes[choice] = _load(stack, alone, self.device)
                if self.is_late:
                    break
            stack.enter_context(device_to_ourselves())
            correct = self._correct(group, runtimes, inputs)
            times = _race([runtimes[choice] for choice in correct], whole=False)
        best = _winner(times)
        return Trial(
            ranking=[correct[i] for i in dict.fromkeys([best, *np.argsort(times)])],
            wrong=[choice for choice in runtimes if choice not in correct],
            tries=self.tries if len(runtimes) == len(choices) else 0,
            tried=len(runtimes),
            default_ms=times[0],
            ms=times[best],
        )

    def _correct(
        self, group: FusionGroup, runtimes: dict[Choice, Runtime], inputs: Sequence[Array]
    ) -> list[Choice]:
        """The reference is slow, so here it only settles a disagreement between the schedules.

        The whole model is always compared with it, before any result is kept.
        """
        first, *others = runtimes.values()
        expected = _results(first, inputs)
        if all(_agree(_results(runtime, inputs), expected) for runtime in others):
            return list(runtimes)
        expected = run(group.graph, inputs)
        correct = [
            x for x, runtime in runtimes.items() if _agree(_results(runtime, inputs), expected)
        ]
        if not correct:
            raise TargetError(
                f"{self.device.name} computes {group.label!r} wrongly with every schedule."
            )
        return correct


def _try_layers(search: Search, groups: Sequence[FusionGroup], known: TuningFile) -> dict[str, str]:
    """Add a trial to `known` for each shape that lacks one. The most work comes first.

    Returns the name of each shape's first layer.
    """
    firsts = dict[str, FusionGroup]()
    work = Counter[str]()
    for group in tunable(groups).values():
        shape = shape_of(group)
        firsts.setdefault(shape, group)
        work[shape] += sum(map(macs, group.nodes)) + sum(x.size for x in group.reads)
    with working("Trying schedules", len(work)) as advance:
        for shape, _ in work.most_common():
            group = firsts[shape]
            kept = known.layers.get(shape)
            is_known = (
                kept
                and kept.tries >= search.tries
                and is_offered(kept.ranking[0], group, search.profile)
            )
            if not (is_known or search.is_late):
                trial = search.trial(group)
                if trial.tries or trial.tried > (kept.tried if kept else 1):
                    known.layers[shape] = trial
            advance(1)
    return {shape: group.label for shape, group in firsts.items()}


def _compare_plans(
    graph: Graph, contenders: Sequence[Compiled], device: Device
) -> tuple[list[float], list[bool]]:
    """The milliseconds of each plan, and whether its results are right."""
    batch = contenders[0][0].batch
    distinct = min(batch, _DISTINCT_SAMPLES)
    samples = _test_inputs(graph.inputs, distinct)
    chosen = np.arange(2 * distinct).reshape(2, distinct)[:, np.arange(batch) % distinct]
    inputs = [x[chosen] for x in samples]
    expected = [y[chosen] for y in run(graph, samples)]
    with ExitStack() as stack, working("Comparing plans"):
        runtimes = [_load(stack, compiled, device) for compiled in contenders]
        stack.enter_context(device_to_ourselves())
        correct = [_agree(_results(runtime, inputs), expected) for runtime in runtimes]
        if not any(correct[1:]):
            raise TargetError(
                f"{device.name} computes the tuned model wrongly, so nothing was changed. Check "
                "the export with `hwexport verify`, or try --profile portable."
            )
        return _race(runtimes, whole=True), correct


def tune(graph: Graph, present: Compiled, search: Search, known: TuningFile) -> TunedModel:
    """`known` spares the search the shapes that it holds, and gets the new results."""
    plan = present[0]
    profile = search.profile
    groups = partition(batched(graph, plan.batch))
    labels = _try_layers(search, groups, known)
    tuning = known.tuning(groups, plan.tuning)
    # The cost of a dispatch varies from machine to machine, and decides which stages are chained.
    costs = [factor * profile.dispatch_cost for factor in (1, 0.25, 4)]
    alternatives: dict[str, Compiled] = {}
    first = known.dispatch_cost or costs[0]
    variants = [(cost, known.fuses) for cost in (first, *costs)]
    if profile.shared_memory:  # fused layers have no trials of their own
        variants.insert(1, (first, not known.fuses))
    for cost, fuses in dict.fromkeys(variants):
        chosen = tuning.model_copy(update={"dispatch_cost": cost, "fusions": None if fuses else {}})
        compiled = compile_kernels(graph, profile, plan.batch, chosen)
        alternatives.setdefault(repr(compiled[0].dispatches), compiled)
        if search.is_late:
            break
    contenders = [present, *alternatives.values()]
    measured, correct = _compare_plans(graph, contenders, search.device)
    times = [ms if is_correct else np.inf for ms, is_correct in zip(measured, correct)]
    best = 1 + _winner(times[1:])
    best_tuning = contenders[best][0].tuning
    assert best_tuning
    known.dispatch_cost = best_tuning.dispatch_cost
    known.fuses = best_tuning.fusions is None
    trials = [
        (name, known.layers[shape]) for shape, name in labels.items() if shape in known.layers
    ]
    is_complete = sum(trial.tries >= search.tries for _, trial in trials) == len(labels)
    if _winner([times[0], times[best]]) == 0:
        return TunedModel(None, trials, is_complete, times[0], times[0])
    return TunedModel(contenders[best], trials, is_complete, measured[0], times[best])
