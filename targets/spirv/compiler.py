"""From an integer graph to SPIR-V kernels, their weights and a dispatch plan."""

from collections.abc import Mapping

from hwexport.bundle.folder import Files
from hwexport.ir.batching import batched
from hwexport.ir.graph import Graph
from hwexport.ir.names import identifier
from hwexport.kernels.codegen.ir import BufferName
from hwexport.kernels.dispatches import MAX_ITERATIONS, Launch
from hwexport.kernels.plans import (
    FOLDER,
    PLAN_FILE,
    WEIGHTS_FILE,
    PortRegion,
    bindings_of,
    repeats_of,
)
from hwexport.kernels.profiles import Profile
from hwexport.kernels.program import FusedGraph, build_program
from hwexport.kernels.storage import ConstantPool
from hwexport.targets.spirv.opcodes import FEATURES, Capability
from hwexport.targets.spirv.plan import Dispatch, Plan, Tuning
from hwexport.targets.spirv.renderer import Shader, render


def compile_kernels(
    graph: Graph, profile: Profile, batch: int = 1, tuning: Tuning | None = None
) -> tuple[Plan, Files]:
    """The plan, and the files of the `kernels` folder."""
    plan, files = compile_fused(FusedGraph.of(batched(graph, batch)), profile, tuning)
    plan.batch = batch
    files[PLAN_FILE] = plan.dumps()
    return plan, files


def compile_fused(
    fused: FusedGraph,
    profile: Profile,
    tuning: Tuning | None,
    pool: ConstantPool | None = None,
    prefix: str = "",
) -> tuple[Plan, Files]:
    """Like `compile_kernels`, for a graph that is fused already. The files lack `plan.json`.

    Graphs of one export share a `pool` of weights, and each has a `prefix` for its kernels' files.
    """
    choices = tuning or Tuning()
    program = build_program(
        fused,
        profile,
        render,
        choices.schedules,
        choices.dispatch_cost,
        choices.scans,
        choices.fusions,
        pool,
    )
    launches = program.launches
    names: dict[bytes, str] = {}  # a kernel that several dispatches share is named after the first
    for index, launch in enumerate(launches):
        names.setdefault(launch.code.code, f"{prefix}{index:03}_{identifier(launch.label)}.spv")
    dispatches = [_dispatch(names[x.code.code], x, program.words, profile) for x in launches]
    for dispatch, repeat in zip(dispatches, repeats_of(launches)):
        dispatch.repeat = repeat
    files = {f"{FOLDER}/{name}": code for code, name in names.items()}
    files[WEIGHTS_FILE] = program.weights
    capabilities = {capability for launch in launches for capability in launch.code.capabilities}
    plan = Plan(
        profile=profile.name,
        traits=profile.traits,
        device_addresses=profile.device_addresses,
        features=sorted(name for c in capabilities for name in FEATURES.get(c, ())),
        long_loops=any(launch.iterations > MAX_ITERATIONS for launch in launches),
        arena_bytes=4 * program.words["arena"],
        weights_bytes=4 * program.words["weights"],
        inputs=[PortRegion(offset_words=x.offset_words, packing=x.packing) for x in program.inputs],
        outputs=[
            PortRegion(offset_words=x.offset_words, packing=x.packing) for x in program.outputs
        ],
        dispatches=dispatches,
        tuning=tuning,
    )
    return plan, files


def _dispatch(
    file: str, launch: Launch[Shader], words: Mapping[BufferName, int], profile: Profile
) -> Dispatch:
    traits = profile.traits
    subgroup = None
    if traits.matrix and Capability.CooperativeMatrix in launch.code.capabilities:
        subgroup = traits.matrix.subgroup
    elif Capability.GroupNonUniformShuffle in launch.code.capabilities:
        subgroup = traits.subgroup
    return Dispatch(
        file=file,
        groups=launch.workgroups,
        bindings=bindings_of(launch, words),
        subgroup_size=subgroup,
        layers=launch.layers,
        macs=launch.macs,
    )
