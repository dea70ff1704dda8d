"""The stages of a scan.

A small cell is a loop within one kernel, where a workgroup takes some samples through all steps.
A large one is spread over the device, and its dispatches are repeated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import divisors
from hwexport.ir.graph import Value
from hwexport.ir.ops.scan import Scan
from hwexport.kernels.choices import stage_for
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.profiles import Profile
from hwexport.kernels.stages.base import KernelStage, Repetition, SumStage
from hwexport.kernels.stages.scan_body import (
    ScanBody,
    ScanBodyElements,
    samples_of,
    with_joint_products,
)
from hwexport.kernels.storage import ConstantPool

_BARRIER = 100
_NODE = 8


def _cost(stage: KernelStage) -> float:
    """Of a workgroup. In a cell much follows each sum, and a schedule's cost allows for little."""
    if not isinstance(stage, SumStage):
        return stage.cost
    outputs = stage.schedule.pixels * min(stage.schedule.channels, stage.step.result.channels)
    return stage.cost + outputs * _NODE * (len(stage.step.nodes) - 1)


@dataclass(frozen=True)
class ScanSchedule:
    """One way to run a scan."""

    cell: ScanBody
    profile: Profile
    """What the cell's steps are scheduled for."""
    in_kernel: bool
    step: FusionGroup
    """Its result is the scratch memory."""

    def stages(self, pool: ConstantPool) -> list[KernelStage]:
        starts, inner = (
            [stage_for(step, None, self.profile, self.cell.arena, pool) for step in steps]
            for steps in (self.cell.starts, self.cell.steps)
        )
        if self.in_kernel:
            return [_WholeScanStage(self, starts, inner)]
        again = Repetition(self.cell.passes)
        return [
            *(_GroupStage(self, x, None) for x in starts),
            *(_GroupStage(self, x, again) for x in inner),
        ]

    def elements(
        self, stage: KernelStage, outer: Elements, chunk: Index, time: Index | None
    ) -> Elements:
        return ScanBodyElements(stage.step, outer, self.cell, self.step.result, chunk, time)


class _WholeScanStage(KernelStage):
    has_barriers = True

    def __init__(
        self, loop: ScanSchedule, starts: Sequence[KernelStage], inner: Sequence[KernelStage]
    ) -> None:
        self.step = loop.step
        self.groups = loop.cell.chunks
        self._loop = loop
        self._starts = starts
        self._inner = inner
        self.cost = loop.cell.passes * sum(x.groups * _cost(x) + _BARRIER for x in inner)

    @property
    def macs(self) -> int:
        return self.groups * self._loop.cell.passes * sum(x.macs for x in self._inner)

    def emit(self, code: Elements, group: Index) -> None:
        m = code.builder

        def run(stages: Sequence[KernelStage], time: Index | None) -> None:
            for stage in stages:
                with m.scope(), repeat(m, stage.groups) as part:
                    stage.emit(self._loop.elements(stage, code, group, time), part)
                m.barrier("binding")

        run(self._starts, None)
        with repeat(m, self._loop.cell.passes) as time:
            run(self._inner, time)


class _GroupStage(KernelStage):
    """One step of a cell that holds all samples."""

    def __init__(
        self, loop: ScanSchedule, stage: KernelStage, repetition: Repetition | None
    ) -> None:
        self.step = stage.step
        self.groups = stage.groups
        self.cost = _cost(stage)
        self.uses_shared_memory = stage.uses_shared_memory
        self.repetition = repetition
        self._loop = loop
        self._stage = stage

    @property
    def macs(self) -> int:
        return self._stage.macs * self._loop.cell.passes

    def emit(self, code: Elements, group: Index) -> None:
        time = code.memory.iteration(self.repetition.count) if self.repetition else None
        self._stage.emit(self._loop.elements(self._stage, code, code.zero, time), group)


def _ways(step: FusionGroup, profile: Profile, longest: int | None) -> Iterator[ScanSchedule]:
    assert step.scan and isinstance(step.scan.op, Scan)
    samples = samples_of(step)
    bodies = [step.scan.op.body]
    if len((joint := with_joint_products(bodies[0])).nodes) > len(bodies[0].nodes):
        bodies.append(joint)
    lone = replace(profile, parallel=1, shared_memory=False)
    sizes = (max(n for n in divisors(samples) if n <= most) for most in (1, 8, profile.workgroup))
    shapes = [*((n, lone, True) for n in dict.fromkeys(sizes)), (samples, profile, False)]
    for body in bodies:
        for chunk, own, in_kernel in shapes:
            cell = ScanBody(step, body, chunk, longest)
            scratch = Value((cell.chunks * cell.arena.words, 1), Bounds.of(0, 1 << 30))
            yield ScanSchedule(cell, own, in_kernel, replace(step, result=scratch))


def plan_loop(
    step: FusionGroup, profile: Profile, dispatch_cost: float, longest: int | None
) -> ScanSchedule:
    """The way that is likely to be fastest."""

    def time(stage: KernelStage) -> float:
        spread = profile.waves(stage.groups) * stage.cost
        if not stage.repetition:
            return spread
        return stage.repetition.count * min(spread + dispatch_cost, stage.groups * stage.cost)

    def total(loop: ScanSchedule) -> float:
        repeats = 0 if loop.in_kernel else loop.cell.passes * (dispatch_cost + _BARRIER)
        return repeats + sum(map(time, loop.stages(ConstantPool())))

    return min(_ways(step, profile, longest), key=total)
