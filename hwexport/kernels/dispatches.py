"""Turns stages into kernels: small ones are chained in one, and those past a limit are split."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from hwexport.errors import TargetError
from hwexport.ir.factors import ceil_div
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Basic, Kernel, Opcode
from hwexport.kernels.codegen.memory import (
    ARGUMENT_BYTES,
    ITERATION_OFFSET,
    AddressedMemory,
    BoundMemory,
    MemoryAccess,
    Span,
    cover,
)
from hwexport.kernels.profiles import Profile
from hwexport.kernels.stages.base import KernelStage, Repetition
from hwexport.kernels.storage import Arena, ConstantPool

MAX_GROUPS = 65535
MAX_BINDINGS = 4
_MAX_MERGED = 16
MAX_ITERATIONS = 65_000  # older Mesa drivers silently stop an invocation at 65,535
_MAX_PARTS = 256
# Longer kernels are slow to compile.
_MAX_CHAIN_WORDS = 120_000
_MAX_CHAIN = 32


class Code(Protocol):
    """A kernel in a target's own language."""

    @property
    def size(self) -> int:
        """Roughly four for each instruction."""


C = TypeVar("C", bound=Code)


@dataclass(frozen=True)
class Launch(Generic[C]):
    """A kernel, with what a host needs to dispatch it."""

    stages: Sequence[KernelStage]
    share: float
    """Of its stages' work."""
    groups: tuple[int, int, int]
    bindings: Sequence[Span]
    touched: set[Span]
    code: C
    iterations: int

    @property
    def label(self) -> str:
        return self.stages[0].step.label

    @property
    def layers(self) -> list[str]:
        """The ONNX nodes that it computes."""
        nodes = (node for stage in self.stages for node in stage.step.nodes)
        return list(dict.fromkeys(name for node in nodes for name in node.origin))

    @property
    def macs(self) -> int:
        return round(sum(stage.macs for stage in self.stages) * self.share)

    @property
    def repetition(self) -> Repetition | None:
        return self.stages[0].repetition


def chains(
    stages: Sequence[KernelStage], profile: Profile, dispatch_cost: float
) -> list[list[KernelStage]]:
    """Neighbours share a kernel where one workgroup does each in less time than a dispatch."""

    def is_small(stage: KernelStage) -> bool:
        saved = (stage.groups - profile.waves(stage.groups)) * stage.cost
        return saved < dispatch_cost and not stage.uses_shared_memory

    found = []
    for (small, _), members in itertools.groupby(stages, lambda x: (is_small(x), x.repetition)):
        run = list(members)
        most = _MAX_CHAIN if small else 1
        found += [run[i : i + most] for i in range(0, len(run), most)]
    return found


class Writer(Generic[C]):
    def __init__(
        self, arena: Arena, pool: ConstantPool, profile: Profile, render: Callable[[Kernel], C]
    ) -> None:
        self._render = render
        self.arena = arena
        self.pool = pool
        self.profile = profile
        self._longest = profile.traits.binding_bytes // 4

    def kernels(
        self, chain: Sequence[KernelStage], part: range | None = None
    ) -> Iterator[Launch[C]]:
        """`part` is a range of the workgroups of a lone stage."""
        part = part or range(chain[0].groups)
        if kernel := self._fit(chain, part):
            yield kernel
        elif len(chain) > 1:
            yield from self.kernels(chain[: len(chain) // 2])
            yield from self.kernels(chain[len(chain) // 2 :])
        elif len(part) > max(chain[0].groups // _MAX_PARTS, 1):
            yield from self.kernels(chain, part[: len(part) // 2])
            yield from self.kernels(chain, part[len(part) // 2 :])
        else:
            raise TargetError(
                f"Node {chain[0].step.label!r} needs more data at once than "
                f"{MAX_BINDINGS} bindings of {self._longest >> 18} MiB hold. Use --profile auto on "
                "the device that will run it, or a smaller --batch or --shape."
            )

    def _fit(self, chain: Sequence[KernelStage], part: range) -> Launch[C] | None:
        """Where the buffers fit a binding each, the kernel has just those two."""
        whole = [Span("arena", 0, self._longest), Span("weights", 0, self._longest)]
        bindings = [] if self.profile.addresses else whole
        memory, groups = self._emit(chain, part, bindings)
        if bindings and any(span.stop > self._longest for span in memory.touched):
            bindings = cover(memory.touched, self._longest)
            if len(bindings) > MAX_BINDINGS:
                return None
            memory, groups = self._emit(chain, part, bindings)
        kernel = memory.builder.finish(ARGUMENT_BYTES if chain[0].repetition else ITERATION_OFFSET)
        code = self._render(kernel)
        if len(chain) > 1 and (kernel.iterations > MAX_ITERATIONS or code.size > _MAX_CHAIN_WORDS):
            return None
        share = len(part) / chain[0].groups
        return Launch(chain, share, groups, bindings, memory.touched, code, kernel.iterations)

    def _emit(
        self, chain: Sequence[KernelStage], part: range, bindings: Sequence[Span]
    ) -> tuple[MemoryAccess, tuple[int, int, int]]:
        m = KernelBuilder(self.profile.workgroup)
        chained = len(chain) > 1
        memory = (
            BoundMemory(m, bindings, chained or chain[0].has_barriers)
            if bindings
            else AddressedMemory(m)
        )
        if chained:
            for index, stage in enumerate(chain):
                if index:
                    m.barrier("binding")
                with m.scope(), repeat(m, stage.groups) as group:
                    stage.emit(Elements(stage.step, memory, self.arena, self.pool), group)
            return memory, (1, 1, 1)
        most = min(max(int(self.profile.least_cost / chain[0].cost), 1), _MAX_MERGED)
        each = max(n for n in range(1, most + 1) if len(part) % n == 0)
        count = len(part) // each
        height = ceil_div(count, MAX_GROUPS)
        width = ceil_div(count, height)
        place = m.built_in(Opcode.WORKGROUP_ID, Basic.WORDS3)
        x, y = (
            Index.of(Int(m, (m.extract(place, axis),), 0, count - 1))
            for axis, count in enumerate((width, height))
        )
        group = y * width + x
        with m.when(group.inside(count)), repeat(m, each) as i:
            code = Elements(chain[0].step, memory, self.arena, self.pool)
            chain[0].emit(code, group.clamped(0, count - 1) * each + i + part.start)
        return memory, (width, height, 1)
