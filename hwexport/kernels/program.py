"""From fusion groups to a program: kernels in running order, their constants and a memory plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from hwexport.errors import TargetError
from hwexport.ir.graph import Graph, Value
from hwexport.kernels.choices import stage_for
from hwexport.kernels.codegen.ir import BufferName, Kernel
from hwexport.kernels.dispatches import C, Launch, Writer, chains
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup, underlying
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.stages.scans import plan_loop
from hwexport.kernels.storage import Arena, ConstantPool, Packing
from hwexport.progress import working

_MAX_BYTES = 1 << 31


@dataclass(frozen=True)
class FusedGraph:
    steps: Sequence[FusionGroup]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @staticmethod
    def of(graph: Graph) -> "FusedGraph":
        inputs = [underlying(graph, x) for x in graph.inputs]
        outputs = [underlying(graph, y) for y in graph.outputs]
        return FusedGraph(partition(graph), inputs, outputs)


@dataclass(frozen=True)
class Placement:
    """Where a port lies in the arena."""

    offset_words: int
    packing: Packing


@dataclass(frozen=True)
class Program(Generic[C]):
    launches: Sequence[Launch[C]]
    weights: bytes
    words: Mapping[BufferName, int]
    """The size of each buffer."""
    inputs: Sequence[Placement]
    outputs: Sequence[Placement]


def build_program(
    fused: FusedGraph,
    profile: Profile,
    render: Callable[[Kernel], C],
    schedules: Mapping[int, Schedule] | None = None,
    dispatch_cost: float | None = None,
) -> Program[C]:
    """`schedules`, by the number of the group, and `dispatch_cost` overrule the profile."""
    longest = None if profile.addresses else profile.traits.binding_bytes // 4
    threshold = profile.dispatch_cost if dispatch_cost is None else dispatch_cost
    loops = {x: plan_loop(x, profile, threshold, longest) for x in fused.steps if x.scan}
    stored = [loops[x].step if x.scan else x for x in fused.steps]
    arena = Arena(stored, [*fused.inputs, *fused.outputs], longest)
    _check_size("activations", arena.words)

    pool = ConstantPool()
    stages: list[KernelStage] = []
    for index, step in enumerate(fused.steps):
        if step.scan:
            stages += loops[step].stages(pool)
        else:
            stages.append(stage_for(step, (schedules or {}).get(index), profile, arena, pool))
    _check_size("weights", pool.words)

    writer = Writer(arena, pool, profile, render)
    launches: list[Launch[C]] = []
    with working("Writing kernels", len(stages)) as advance:
        for chain in chains(stages, profile, threshold):
            launches += writer.kernels(chain)
            advance(len(chain))

    # Spare invocations load a little past the last tensor and the last weight.
    words: dict[BufferName, int] = {"arena": arena.words, "weights": max(pool.words, 1)}
    for span in (span for launch in launches for span in launch.touched):
        words[span.buffer] = max(words[span.buffer], span.stop)
    inputs, outputs = (
        [Placement(arena.offsets[x], arena.packing(x)) for x in side]
        for side in (fused.inputs, fused.outputs)
    )
    return Program(launches, pool.tobytes(words["weights"]), words, inputs, outputs)


def _check_size(what: str, words: int) -> None:
    if 4 * words > _MAX_BYTES:
        raise TargetError(
            f"The {what} need more than 2 GiB. Use a smaller --batch or --shape, or cut the model "
            "with --outputs."
        )
