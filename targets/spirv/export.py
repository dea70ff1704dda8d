"""From an integer graph to kernels, weights and a plan."""

import itertools
from collections.abc import Sequence

from hwexport.errors import TargetError
from hwexport.ir.batching import batched
from hwexport.ir.graph import Graph, Value
from hwexport.ir.names import identifier
from hwexport.progress import working
from hwexport.targets.spirv.choices import stage_for
from hwexport.targets.spirv.dispatches import MAX_ITERATIONS, Kernel, Writer, chains
from hwexport.targets.spirv.fusion import partition
from hwexport.targets.spirv.loops import plan_loop
from hwexport.targets.spirv.memory import Buffer
from hwexport.targets.spirv.opcodes import FEATURES, Capability
from hwexport.targets.spirv.plan import (
    FOLDER,
    PLAN_FILE,
    WEIGHTS_FILE,
    Binding,
    Dispatch,
    Plan,
    Region,
    Repeat,
    Tuning,
)
from hwexport.targets.spirv.profiles import Profile
from hwexport.targets.spirv.stage import Stage
from hwexport.targets.spirv.steps import Step, underlying
from hwexport.targets.spirv.storage import Arena, ConstantPool

Files = dict[str, bytes]

_MAX_BYTES = 1 << 31


def export(
    graph: Graph, profile: Profile, batch: int = 1, tuning: Tuning | None = None
) -> tuple[Plan, Files]:
    """The plan, and the files by their paths in the export folder."""
    graph = batched(graph, batch)
    inputs, outputs = ([underlying(graph, x) for x in xs] for xs in (graph.inputs, graph.outputs))
    plan, files = compile_steps(partition(graph), inputs, outputs, profile, tuning)
    plan.batch = batch
    files[PLAN_FILE] = plan.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"
    return plan, files


def compile_steps(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    profile: Profile,
    tuning: Tuning | None,
) -> tuple[Plan, Files]:
    longest = None if profile.addresses else profile.traits.binding_bytes // 4
    pool, choices = ConstantPool(), tuning or Tuning()
    threshold = profile.dispatch_cost if choices.dispatch_cost is None else choices.dispatch_cost
    loops = {x: plan_loop(x, profile, threshold, longest) for x in steps if x.scan}
    arena = Arena([loops[x].step if x.scan else x for x in steps], [*inputs, *outputs], longest)
    _check_size("activations", arena.words)
    stages: list[Stage] = []
    for index, step in enumerate(steps):
        if step.scan:
            stages += loops[step].stages(pool)
        else:
            stages.append(stage_for(step, choices.schedules.get(index), profile, arena, pool))
    _check_size("weights", pool.words)
    writer, kernels = Writer(arena, pool, profile), list[Kernel]()
    with working("Writing kernels", len(stages)) as advance:
        for chain in chains(stages, profile, threshold):
            kernels += writer.kernels(chain)
            advance(len(chain))
    # Spare invocations load a little past the last tensor and the last weight.
    words: dict[Buffer, int] = {"arena": arena.words, "weights": max(pool.words, 1)}
    for span in (span for kernel in kernels for span in kernel.touched):
        words[span.buffer] = max(words[span.buffer], span.stop)
    dispatches = [_dispatch(i, kernel, words, profile) for i, kernel in enumerate(kernels)]
    pairs = zip(kernels, dispatches)
    for repetition, run in itertools.groupby(pairs, lambda pair: pair[0].stages[0].repetition):
        if repetition and (members := [dispatch for _, dispatch in run]):
            members[0].repeat = Repeat(dispatches=len(members), times=repetition.count)
    files = {f"{FOLDER}/{d.file}": kernel.code for d, kernel in zip(dispatches, kernels)}
    files[WEIGHTS_FILE] = pool.tobytes(words["weights"])
    capabilities = {capability for kernel in kernels for capability in kernel.capabilities}
    regions = {
        x: Region(offset_words=arena.offsets[x], packing=arena.packing(x))
        for x in (*inputs, *outputs)
    }
    plan = Plan(
        profile=profile.name,
        traits=profile.traits,
        device_addresses=profile.addresses,
        features=sorted(name for c in capabilities for name in FEATURES.get(c, ())),
        long_loops=any(kernel.iterations > MAX_ITERATIONS for kernel in kernels),
        arena_bytes=4 * words["arena"],
        weights_bytes=4 * words["weights"],
        inputs=[regions[x] for x in inputs],
        outputs=[regions[x] for x in outputs],
        dispatches=dispatches,
        tuning=tuning,
    )
    return plan, files


def _check_size(what: str, words: int) -> None:
    if 4 * words > _MAX_BYTES:
        raise TargetError(
            f"The {what} need more than 2 GiB. Use a smaller --batch or --shape, or cut the model "
            "with --outputs."
        )


def _dispatch(index: int, kernel: Kernel, words: dict[Buffer, int], profile: Profile) -> Dispatch:
    nodes, matrix = [n for stage in kernel.stages for n in stage.step.nodes], profile.traits.matrix
    cooperates = matrix and Capability.CooperativeMatrix in kernel.capabilities
    return Dispatch(
        file=f"{index:03}_{identifier(kernel.stages[0].step.label)}.spv",
        groups=kernel.groups,
        bindings=tuple(
            Binding(buffer=buffer, offset=4 * start, bytes=4 * (min(stop, words[buffer]) - start))
            for buffer, start, stop in kernel.bindings
        ),
        subgroup_size=matrix.subgroup if matrix and cooperates else None,
        layers=list(dict.fromkeys(name for node in nodes for name in node.origin)),
        macs=round(sum(stage.macs for stage in kernel.stages) * kernel.share),
    )
