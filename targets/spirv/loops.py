"""The stages of a scan.

A small cell is a loop within one kernel, where a workgroup takes some samples through all steps.
A large one is spread over the device, and its dispatches are repeated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import divisors
from hwexport.ir.graph import Value
from hwexport.ir.scan import Scan
from hwexport.targets.spirv.cells import Cell, CellElements, samples_of, with_joint_products
from hwexport.targets.spirv.choices import stage_for
from hwexport.targets.spirv.elements import Elements
from hwexport.targets.spirv.index import Index, repeat
from hwexport.targets.spirv.profiles import Profile
from hwexport.targets.spirv.stage import Repetition, Stage, SumStage
from hwexport.targets.spirv.steps import Step
from hwexport.targets.spirv.storage import ConstantPool

_BARRIER, _NODE = 100, 8


def _cost(stage: Stage) -> float:
    """Of a workgroup. In a cell much follows each sum, and a schedule's cost allows for little."""
    if not isinstance(stage, SumStage):
        return stage.cost
    outputs = stage.schedule.pixels * min(stage.schedule.channels, stage.step.result.channels)
    return stage.cost + outputs * _NODE * (len(stage.step.nodes) - 1)


@dataclass(frozen=True)
class Loop:
    """One way to run a scan."""

    cell: Cell
    profile: Profile
    """What the cell's steps are scheduled for."""
    in_kernel: bool
    step: Step
    """Its result is the scratch memory."""

    def stages(self, pool: ConstantPool) -> list[Stage]:
        starts, inner = (
            [stage_for(step, None, self.profile, self.cell.arena, pool) for step in steps]
            for steps in (self.cell.starts, self.cell.steps)
        )
        if self.in_kernel:
            return [_Whole(self, starts, inner)]
        again = Repetition(self.cell.passes)
        return [*(_Part(self, x, None) for x in starts), *(_Part(self, x, again) for x in inner)]

    def elements(self, stage: Stage, outer: Elements, chunk: Index, time: Index | None) -> Elements:
        return CellElements(stage.step, outer, self.cell, self.step.result, chunk, time)


class _Whole(Stage):
    has_barriers = True

    def __init__(self, loop: Loop, starts: Sequence[Stage], inner: Sequence[Stage]) -> None:
        self.step, self.groups = loop.step, loop.cell.chunks
        self._loop, self._starts, self._inner = loop, starts, inner
        self.cost = loop.cell.passes * sum(x.groups * _cost(x) + _BARRIER for x in inner)

    @property
    def macs(self) -> int:
        return self.groups * self._loop.cell.passes * sum(x.macs for x in self._inner)

    def emit(self, code: Elements, group: Index) -> None:
        m = code.builder

        def run(stages: Sequence[Stage], time: Index | None) -> None:
            for stage in stages:
                with m.scope(), repeat(m, stage.groups) as part:
                    stage.emit(self._loop.elements(stage, code, group, time), part)
                m.barrier("binding")

        run(self._starts, None)
        with repeat(m, self._loop.cell.passes) as time:
            run(self._inner, time)


class _Part(Stage):
    """One step of a cell that holds all samples."""

    def __init__(self, loop: Loop, stage: Stage, repetition: Repetition | None) -> None:
        self.step, self.groups, self.cost = stage.step, stage.groups, _cost(stage)
        self.uses_shared_memory, self.repetition = stage.uses_shared_memory, repetition
        self._loop, self._stage = loop, stage

    @property
    def macs(self) -> int:
        return self._stage.macs * self._loop.cell.passes

    def emit(self, code: Elements, group: Index) -> None:
        time = code.memory.iteration(self.repetition.count) if self.repetition else None
        self._stage.emit(self._loop.elements(self._stage, code, code.zero, time), group)


def _ways(step: Step, profile: Profile, longest: int | None) -> Iterator[Loop]:
    assert step.scan and isinstance(step.scan.op, Scan)
    samples, bodies = samples_of(step), [step.scan.op.body]
    if len((joint := with_joint_products(bodies[0])).nodes) > len(bodies[0].nodes):
        bodies.append(joint)
    lone = replace(profile, parallel=1, shared_memory=False)
    sizes = (max(n for n in divisors(samples) if n <= most) for most in (1, 8, profile.workgroup))
    shapes = [*((n, lone, True) for n in dict.fromkeys(sizes)), (samples, profile, False)]
    for body in bodies:
        for chunk, own, in_kernel in shapes:
            cell = Cell(step, body, chunk, longest)
            scratch = Value((cell.chunks * cell.arena.words, 1), Bounds.of(0, 1 << 30))
            yield Loop(cell, own, in_kernel, replace(step, result=scratch))


def plan_loop(step: Step, profile: Profile, dispatch_cost: float, longest: int | None) -> Loop:
    """The way that is likely to be fastest."""

    def time(stage: Stage) -> float:
        spread = profile.waves(stage.groups) * stage.cost
        if not stage.repetition:
            return spread
        return stage.repetition.count * min(spread + dispatch_cost, stage.groups * stage.cost)

    def total(loop: Loop) -> float:
        repeats = 0 if loop.in_kernel else loop.cell.passes * (dispatch_cost + _BARRIER)
        return repeats + sum(map(time, loop.stages(ConstantPool())))

    return min(_ways(step, profile, longest), key=total)
