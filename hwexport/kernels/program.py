"""From fusion groups to a program: kernels in running order, their weights and a memory plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from hwexport.errors import TargetError
from hwexport.ir.graph import Graph, Value
from hwexport.kernels.choices import chain_schedules, stage_for
from hwexport.kernels.codegen.ir import BufferName, Kernel
from hwexport.kernels.dispatches import C, KernelWriter, Launch, chains
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup, merged, view_source
from hwexport.kernels.layer_fusion import chosen_fusions
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import LayerFusion, ScanChoice, Schedule
from hwexport.kernels.stages.base import KernelStage
from hwexport.kernels.stages.fused import FusedStage
from hwexport.kernels.stages.scans import schedule_scan
from hwexport.kernels.storage import Arena, ConstantPool, Packing
from hwexport.progress import working

_MAX_BYTES = 1 << 31


@dataclass(frozen=True)
class FusedGraph:
    """A graph's fusion groups, and the stored tensors of its ports."""

    groups: Sequence[FusionGroup]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    pinned: Mapping[Value, int] = field(default_factory=dict)
    """Inputs whose offsets are given. Only they lie in the first `reserved_words`."""
    reserved_words: int = 0

    @staticmethod
    def of(graph: Graph) -> "FusedGraph":
        inputs = [view_source(graph, x) for x in graph.inputs]
        outputs = [view_source(graph, y) for y in graph.outputs]
        return FusedGraph(partition(graph), inputs, outputs)


@dataclass(frozen=True)
class Placement:
    """Where a port lies in the arena, and its layout."""

    offset_words: int
    packing: Packing


@dataclass(frozen=True)
class Program(Generic[C]):
    """A host binds the buffers, writes the inputs, and dispatches the launches in order.

    Each dispatch must see the stores of those before it.
    """

    launches: Sequence[Launch[C]]
    weights: bytes
    words: Mapping[BufferName, int]
    """The size of each buffer, in 32-bit words."""
    inputs: Sequence[Placement]
    outputs: Sequence[Placement]


def build_program(
    fused: FusedGraph,
    profile: Profile,
    render: Callable[[Kernel], C],
    schedules: Mapping[int, Schedule] | None = None,
    dispatch_cost: float | None = None,
    scans: Mapping[int, ScanChoice] | None = None,
    fusions: Mapping[int, LayerFusion] | None = None,
    pool: ConstantPool | None = None,
) -> Program[C]:
    """The entry point for a target, whose `render` translates each kernel.

    The other arguments override the profile's cost model. Their keys index the fusion groups.
    `fusions` has the first group of each run of fused layers, so an empty one fuses none.
    The weights are added to `pool`, if other programs share them.
    """
    if dispatch_cost is None:
        dispatch_cost = profile.dispatch_cost
    scan_schedules = {
        x: schedule_scan(x, profile, dispatch_cost, (scans or {}).get(index))
        for index, x in enumerate(fused.groups)
        if x.scan
    }
    ports = [*fused.inputs, *fused.outputs]
    if fusions is None:
        fusions = chosen_fusions(fused.groups, ports, profile, dispatch_cost)
    runs = {i: fused.groups[i : i + fusion.layers] for i, fusion in fusions.items()}
    inner = {group for run in runs.values() for group in run[1:]}
    stored = {
        index: scan_schedules[x].group if x.scan else merged(runs.get(index, [x]))
        for index, x in enumerate(fused.groups)
        if x not in inner
    }
    arena = Arena(list(stored.values()), ports, profile, fused.pinned, fused.reserved_words)
    _check_size("activations", arena.words)

    chosen = dict(schedules or {})
    if profile.wide_loads:
        apart = {index: group for index, group in stored.items() if index not in runs}
        chosen = chain_schedules(apart, profile, dispatch_cost) | chosen
    pool = pool or ConstantPool()
    stages: list[KernelStage] = []
    for index, group in stored.items():
        if group.scan:
            stages += scan_schedules[fused.groups[index]].stages(pool)
        elif index in runs:
            stages.append(FusedStage(runs[index], fusions[index], profile, pool))
        else:
            stages.append(stage_for(group, chosen.get(index), profile, arena, pool))
    _check_size("weights", pool.words)

    writer = KernelWriter(arena, pool, profile, render)
    launches: list[Launch[C]] = []
    with working("Writing kernels", len(stages)) as advance:
        for chain in chains(stages, profile, dispatch_cost):
            launches += writer.launches(chain)
            advance(len(chain))
    launches = writer.shared(launches)

    # Out-of-range invocations load a little past the last tensor and the last weight.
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
