"""The schedules and the stages of a scan.

A small body is a loop within one kernel, in which each workgroup takes a chunk of the samples
through the time steps. A large body uses the whole device, and the host repeats its dispatches.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Value
from hwexport.ir.ops.scan import Scan
from hwexport.kernels.choices import stage_for
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import ScanChoice, Schedule
from hwexport.kernels.stages.base import KernelStage, Repetition, SumStage
from hwexport.kernels.stages.scan_body import (
    ScanBody,
    ScanBodyEmitter,
    merge_dense_layers,
    samples_of,
)
from hwexport.kernels.storage import ConstantPool

_BARRIER_COST = 100
_NODE_COST = 8
_LONGEST_WORKGROUP = 500
"""In units of a dispatch's cost, which makes it some milliseconds. A host can split a dispatch
between workgroups, but one workgroup must end well before the driver's watchdog resets the GPU."""


def _cost(stage: KernelStage) -> float:
    """The cost of a workgroup, corrected for a scan body's long epilogues."""
    if not isinstance(stage, SumStage):
        return stage.cost
    outputs = stage.schedule.pixels * min(stage.schedule.channels, stage.group.result.channels)
    return stage.cost + outputs * _NODE_COST * (len(stage.group.nodes) - 1)


@dataclass(frozen=True)
class ScanSchedule:
    """One way to run a scan."""

    body: ScanBody
    profile: Profile
    """The profile for which the body's groups are scheduled."""
    choice: ScanChoice
    group: FusionGroup
    """The scan's fusion group, with the scratch memory as its result."""

    def stages(self, pool: ConstantPool) -> list[KernelStage]:
        def stages_of(
            groups: Sequence[FusionGroup], schedules: Sequence[Schedule | None]
        ) -> list[KernelStage]:
            pairs = itertools.zip_longest(groups, schedules)
            return [
                stage_for(x, chosen, self.profile, self.body.arena, pool) for x, chosen in pairs
            ]

        initializers = stages_of(self.body.initializers, ())
        inner = stages_of(self.body.groups, self.choice.schedules)
        if self.choice.in_kernel:
            return [_WholeScanStage(self, initializers, inner)]
        repetition = Repetition(self.body.time_steps)
        return [
            *(_BodyStage(self, x, None) for x in initializers),
            *(_BodyStage(self, x, repetition) for x in inner),
        ]

    def emitter_for(
        self, stage: KernelStage, outer: ElementEmitter, chunk: Index, time: Index | None
    ) -> ElementEmitter:
        return ScanBodyEmitter(stage.group, outer, self.body, self.group.result, chunk, time)


class _WholeScanStage(KernelStage):
    """A scan in one kernel, with a barrier after each group of its body.

    The host repeats the kernel of a long scan, and each dispatch takes the next span of steps.
    """

    has_barriers = True

    def __init__(
        self,
        schedule: ScanSchedule,
        initializers: Sequence[KernelStage],
        inner: Sequence[KernelStage],
    ) -> None:
        self.group = schedule.group
        self.workgroups = schedule.body.chunks
        self._schedule = schedule
        self._initializers = initializers
        self._inner = inner
        self.shared_words = max(x.shared_words for x in (*initializers, *inner))
        self.shuffles = any(x.shuffles for x in (*initializers, *inner))
        step_cost = sum(x.workgroups * _cost(x) + _BARRIER_COST for x in inner)
        steps = schedule.body.time_steps
        longest = max(int(_LONGEST_WORKGROUP * schedule.profile.dispatch_cost / step_cost), 1)
        spans = ceil_div(steps, longest)
        self._span = ceil_div(steps, spans)
        self.repetition = Repetition(spans) if spans > 1 else None
        self.cost = self._span * step_cost

    @property
    def macs(self) -> int:
        return self.workgroups * self._schedule.body.time_steps * sum(x.macs for x in self._inner)

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        builder = emitter.builder

        def run(stages: Sequence[KernelStage], time: Index | None) -> None:
            for stage in stages:
                with builder.scope(), repeat(builder, stage.workgroups) as part:
                    stage.emit(self._schedule.emitter_for(stage, emitter, workgroup, time), part)
                builder.barrier("binding")

        steps = self._schedule.body.time_steps
        span = emitter.memory.iteration(self.repetition.count) if self.repetition else emitter.zero
        with builder.when(span.inside(1)):
            run(self._initializers, None)
        with repeat(builder, self._span) as step:
            time = span * self._span + step
            with builder.when(time.inside(steps)):
                run(self._inner, time.clamped(0, steps - 1))


class _BodyStage(KernelStage):
    """One group of the body, for all samples. The host repeats it, unless it is an initializer."""

    def __init__(
        self, schedule: ScanSchedule, stage: KernelStage, repetition: Repetition | None
    ) -> None:
        self.group = stage.group
        self.workgroups = stage.workgroups
        self.cost = _cost(stage)
        self.can_chain = stage.can_chain
        self.shared_words = stage.shared_words
        self.shuffles = stage.shuffles
        self.repetition = repetition
        self._schedule = schedule
        self._stage = stage

    @property
    def macs(self) -> int:
        return self._stage.macs * self._schedule.body.time_steps

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        time = emitter.memory.iteration(self.repetition.count) if self.repetition else None
        inner = self._schedule.emitter_for(self._stage, emitter, emitter.zero, time)
        self._stage.emit(inner, workgroup)


def _candidates(group: FusionGroup, profile: Profile) -> Iterator[ScanSchedule]:
    assert group.scan and isinstance(group.scan.op, Scan)
    samples = samples_of(group)
    graphs = [group.scan.op.body]
    merged = merge_dense_layers(graphs[0])
    if len(merged.nodes) > len(graphs[0].nodes):  # a merge adds one node more than it removes
        graphs.append(merged)
    one_workgroup = replace(profile, concurrent_workgroups=1, shared_memory=False)
    limits = 1, 8, profile.workgroup_size
    chunks = dict.fromkeys(max(n for n in divisors(samples) if n <= limit) for limit in limits)
    options = [(chunk, one_workgroup, True) for chunk in chunks]
    options.append((samples, profile, False))
    for graph, (chunk, body_profile, in_kernel) in itertools.product(graphs, options):
        body = ScanBody(group, graph, chunk, profile)
        scratch = Value((body.chunks * body.arena.words, 1), Bounds.of(0, 1 << 30))  # of words
        choice = ScanChoice(graph is merged, chunk, in_kernel)
        yield ScanSchedule(body, body_profile, choice, replace(group, result=scratch))


def ranked_scans(group: FusionGroup, profile: Profile, dispatch_cost: float) -> list[ScanSchedule]:
    """Every way to run the scan, the one with the lowest estimated time first."""

    def time(stage: KernelStage) -> float:
        parallel = profile.waves(stage.workgroups) * stage.cost
        if not stage.repetition:
            return parallel
        return stage.repetition.count * min(parallel + dispatch_cost, stage.workgroups * stage.cost)

    def total(schedule: ScanSchedule) -> float:
        host_steps = 0 if schedule.choice.in_kernel else schedule.body.time_steps
        repeats = host_steps * (dispatch_cost + _BARRIER_COST)
        return repeats + sum(map(time, schedule.stages(ConstantPool())))

    return sorted(_candidates(group, profile), key=total)


def schedule_scan(
    group: FusionGroup,
    profile: Profile,
    dispatch_cost: float,
    choice: ScanChoice | None = None,
) -> ScanSchedule:
    """With no `choice`, the scan gets the cheapest schedule."""
    if choice is None:
        return ranked_scans(group, profile, dispatch_cost)[0]
    outline = replace(choice, schedules=())
    found = next(x for x in _candidates(group, profile) if x.choice == outline)
    return replace(found, choice=choice)
