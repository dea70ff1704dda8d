"""From kernel stages to launches: small stages share a kernel, and large ones are split."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from hwexport.errors import TargetError
from hwexport.ir.factors import ceil_div
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.hoisting import hoisted
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import BasicType, Kernel, Opcode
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
from hwexport.kernels.sharing import extend_rolled, shared_kernels
from hwexport.kernels.stages.base import KernelStage, Repetition
from hwexport.kernels.storage import Arena, ConstantPool

MAX_WORKGROUPS = 65535
"""The limit along one axis of a dispatch."""
MAX_BINDINGS = 4
MAX_ITERATIONS = 65_000
"""Older Mesa drivers silently stop an invocation after 65,535 loop iterations."""
_MAX_MERGED_WORKGROUPS = 16
_MAX_PARTS = 256
_MAX_CHAINED_STAGES = 32


class RenderedKernel(Protocol):
    """A kernel in a target's own language."""

    @property
    def slow_to_compile(self) -> bool:
        """If true, and the kernel chains several stages, it is split and rendered again."""


C = TypeVar("C", bound=RenderedKernel)


@dataclass(frozen=True)
class Launch(Generic[C]):
    """A kernel, with what a host needs to dispatch it."""

    stages: Sequence[KernelStage]
    fraction: float
    """The part of its stages' work that this launch does: below 1 if a stage was split."""
    workgroups: tuple[int, int, int]
    """The size of the grid along x, y and z."""
    bindings: Sequence[Span]
    """The span for each slot. Clip each to its buffer's size."""
    touched: set[Span]
    kernel: Kernel
    code: C

    @property
    def iterations(self) -> int:
        return self.kernel.iterations

    @property
    def label(self) -> str:
        return self.stages[0].group.label

    @property
    def layers(self) -> list[str]:
        """The ONNX nodes that it computes."""
        nodes = (node for stage in self.stages for node in stage.group.nodes)
        return list(dict.fromkeys(name for node in nodes for name in node.origin))

    @property
    def macs(self) -> int:
        return round(sum(stage.macs for stage in self.stages) * self.fraction)

    @property
    def repetition(self) -> Repetition | None:
        """Adjacent launches with the same repetition run in a loop on the host."""
        return self.stages[0].repetition


def chains(
    stages: Sequence[KernelStage], profile: Profile, dispatch_cost: float
) -> list[list[KernelStage]]:
    """Group the stages into kernels. Adjacent stages share one if they are small."""
    found = []
    runs = itertools.groupby(stages, lambda x: (x.is_small(profile, dispatch_cost), x.repetition))
    for (small, _), members in runs:
        run = list(members)
        most = _MAX_CHAINED_STAGES if small else 1
        found += [run[i : i + most] for i in range(0, len(run), most)]
    return found


class KernelWriter(Generic[C]):
    """Emits and renders the kernels for chains of stages."""

    def __init__(
        self, arena: Arena, pool: ConstantPool, profile: Profile, render: Callable[[Kernel], C]
    ) -> None:
        self._render = render
        self.arena = arena
        self.pool = pool
        self.profile = profile
        self._binding_words = profile.traits.binding_bytes // 4

    def launches(
        self, chain: Sequence[KernelStage], part: range | None = None
    ) -> Iterator[Launch[C]]:
        """One launch for the chain if it fits the limits, or else the launches of its halves.

        `part` is a range of the workgroups of a single stage.
        """
        part = part or range(chain[0].workgroups)
        if launch := self._fit(chain, part):
            yield launch
        elif len(chain) > 1:
            yield from self.launches(chain[: len(chain) // 2])
            yield from self.launches(chain[len(chain) // 2 :])
        elif len(part) > max(chain[0].workgroups // _MAX_PARTS, 1):
            yield from self.launches(chain, part[: len(part) // 2])
            yield from self.launches(chain, part[len(part) // 2 :])
        else:
            raise TargetError(
                f"Node {chain[0].group.label!r} needs more data at once than "
                f"{MAX_BINDINGS} bindings of {self._binding_words >> 18} MiB hold. "
                "Use a smaller --batch or --shape or, for Vulkan, --profile auto on the device "
                "that will run it."
            )

    def shared(self, launches: Sequence[Launch[C]]) -> list[Launch[C]]:
        """The launches with one kernel for all layers of a shape, if the profile says so."""
        found = list(launches)
        if self.profile.shares_kernels:
            for kernel, spans in shared_kernels([x.kernel for x in launches], self.pool):
                code = self._render(kernel)
                for index, span in spans.items():
                    found[index] = replace(found[index], bindings=[span], kernel=kernel, code=code)
        return found

    def _fit(self, chain: Sequence[KernelStage], part: range) -> Launch[C] | None:
        """The launch, or None if it passes a limit.

        The first attempt binds each buffer from its start. If the kernel touches words past those
        two bindings, it is emitted again with bindings that cover what it touches.
        """
        whole = [Span("arena", 0, self._binding_words), Span("weights", 0, self._binding_words)]
        bindings = [] if self.profile.device_addresses else whole
        memory, grid = self._emit(chain, part, bindings)
        if bindings and any(span.stop > self._binding_words for span in memory.touched):
            bindings = cover(memory.touched, self._binding_words)
            if len(bindings) > MAX_BINDINGS:
                return None
            memory, grid = self._emit(chain, part, bindings)
        kernel = memory.builder.finish(ARGUMENT_BYTES if chain[0].repetition else ITERATION_OFFSET)
        if self.profile.device_addresses:
            # Lavapipe masks, in every iteration, a value that is used again after its loop.
            kernel = hoisted(kernel)
        code = self._render(kernel)
        if len(chain) > 1 and (kernel.iterations > MAX_ITERATIONS or code.slow_to_compile):
            return None
        fraction = len(part) / chain[0].workgroups
        return Launch(chain, fraction, grid, bindings, memory.touched, kernel, code)

    def _emit(
        self, chain: Sequence[KernelStage], part: range, bindings: Sequence[Span]
    ) -> tuple[MemoryAccess, tuple[int, int, int]]:
        """Emit the kernel. Returns its memory accesses and the size of its grid."""
        builder = KernelBuilder(self.profile.workgroup_size)
        chained = len(chain) > 1
        coherent = chained or chain[0].has_barriers
        memory = (
            BoundMemory(builder, bindings, coherent, self.profile.wide_loads)
            if bindings
            else AddressedMemory(builder)
        )
        memory.shared_words = max(stage.shared_words for stage in chain)
        if self.profile.traits.subgroup and any(stage.shuffles for stage in chain):
            memory.number_by_subgroup(self.profile.traits.subgroup)
        if chained:
            parts = []
            for stage in chain:
                with builder.captured() as statements:
                    builder.barrier("binding")
                    with repeat(builder, stage.workgroups) as workgroup:
                        emitter = ElementEmitter(stage.group, memory, self.arena, self.pool)
                        stage.emit(emitter, workgroup)
                parts.append(statements)
            if self.profile.shares_kernels:
                extend_rolled(memory, self.pool, parts)
            else:
                builder.extend(itertools.chain(parts[0][1:], *parts[1:]))
            return memory, (1, 1, 1)
        # Cheap workgroups are merged, and a long row of them is folded into a second axis.
        worthwhile = int(self.profile.min_workgroup_cost / chain[0].cost)
        most = min(max(worthwhile, 1), _MAX_MERGED_WORKGROUPS)
        merged = max(n for n in range(1, most + 1) if len(part) % n == 0)
        count = len(part) // merged
        height = ceil_div(count, MAX_WORKGROUPS)
        width = ceil_div(count, height)
        workgroup_id = builder.built_in(Opcode.WORKGROUP_ID, BasicType.WORD_TRIPLE)
        x, y = (
            Index.of(Int(builder, (builder.extract(workgroup_id, axis),), 0, length - 1))
            for axis, length in enumerate((width, height))
        )
        workgroup = y * width + x
        with builder.when(workgroup.inside(count)), repeat(builder, merged) as i:
            emitter = ElementEmitter(chain[0].group, memory, self.arena, self.pool)
            chain[0].emit(emitter, workgroup.clamped(0, count - 1) * merged + i + part.start)
        return memory, (width, height, 1)
