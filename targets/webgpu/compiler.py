"""From an integer model to WGSL kernels, their weights and a dispatch plan."""

import math
from dataclasses import replace

from hwexport.bundle.folder import Files
from hwexport.errors import TargetError
from hwexport.ir.batching import batched
from hwexport.ir.factors import ceil_div
from hwexport.ir.model import Model
from hwexport.ir.names import identifier
from hwexport.kernels.codegen.ir import QUAD, BufferName
from hwexport.kernels.dispatches import MAX_ITERATIONS, Launch
from hwexport.kernels.plans import (
    FOLDER,
    PLAN_FILE,
    WEIGHTS_FILE,
    PortRegion,
    bindings_of,
    repeats_of,
)
from hwexport.kernels.profiles import PROFILES, DeviceTraits, Profile
from hwexport.kernels.program import FusedGraph, Program, build_program
from hwexport.kernels.states import check_batch, kernel_graph
from hwexport.targets.webgpu.plan import LIMITS, ProfileName, StateRegions, WgslDispatch, WgslPlan
from hwexport.targets.webgpu.renderer import WgslKernel, render

_SUBMISSION_WORK = 5000
"""In units of a dispatch's cost, which makes it some tens of milliseconds on the profile's GPU."""
_TYPICAL_LANES = 512
"""The ALUs that `mobile` assumes: those of a mid-range phone, or of a laptop's integrated GPU."""
_CONTENTS: dict[BufferName, str] = {"arena": "activations", "weights": "weights"}


def web_profile(name: ProfileName) -> Profile:
    """The visitor's GPU is unknown, so it has only what every browser offers."""
    profile = PROFILES[name]
    if name == "mobile":
        profile = replace(profile, concurrent_workgroups=_TYPICAL_LANES // profile.workgroup_size)
    return replace(profile, traits=DeviceTraits(dot=True)) if profile.adapts else profile


def compile_wgsl(model: Model, profile: Profile, batch: int = 1) -> tuple[WgslPlan, Files]:
    """The plan, and the files of the `kernels` folder."""
    check_batch(model, batch)
    fused = FusedGraph.of(batched(kernel_graph(model), batch))
    return package(build_program(fused, profile, render), model, profile, batch)


def package(
    program: Program[WgslKernel], model: Model, profile: Profile, batch: int
) -> tuple[WgslPlan, Files]:
    # A binding may be seen as quads, so each buffer ends with a whole one.
    words = {name: ceil_div(count, QUAD) * QUAD for name, count in program.words.items()}
    for name, count in words.items():
        _check_size(_CONTENTS[name], 4 * count)
    launches = program.launches
    names: dict[str, str] = {}  # a kernel that several dispatches share is named after the first
    dispatches = []
    for index, (launch, repeat) in enumerate(zip(launches, repeats_of(launches))):
        source = launch.code.source(launch.bindings)
        dispatch = WgslDispatch(
            file=names.setdefault(source, f"{index:03}_{identifier(launch.label)}.wgsl"),
            groups=launch.workgroups,
            bindings=bindings_of(launch, words),
            repeat=repeat,
            work=_work(launch, profile),
            layers=launch.layers,
            macs=launch.macs,
        )
        dispatches.append(dispatch)
    inputs, outputs = (
        [PortRegion(offset_words=x.offset_words, packing=x.packing) for x in side]
        for side in (program.inputs, program.outputs)
    )
    states = zip(model.states, inputs[len(model.inputs) :], outputs[len(model.outputs) :])
    plan = WgslPlan(
        profile=profile.name,  # type: ignore[arg-type]
        long_loops=any(launch.iterations > MAX_ITERATIONS for launch in launches),
        batch=batch,
        arena_bytes=4 * words["arena"],
        weights_bytes=4 * words["weights"],
        submission_work=_SUBMISSION_WORK,
        inputs=inputs[: len(model.inputs)],
        outputs=outputs[: len(model.outputs)],
        states=[StateRegions(initial=x.initial, input=a, output=b) for x, a, b in states],
        dispatches=dispatches,
    )
    files = {f"{FOLDER}/{name}": source.encode() for source, name in names.items()}
    files[WEIGHTS_FILE] = program.weights.ljust(plan.weights_bytes, b"\0")
    files[PLAN_FILE] = plan.dumps()
    return plan, files


def _work(launch: Launch[WgslKernel], profile: Profile) -> int:
    """The estimated time of the launch, in units of a dispatch's cost."""
    serial = launch.fraction * sum(stage.workgroups * stage.cost for stage in launch.stages)
    parallel = min(math.prod(launch.workgroups), profile.concurrent_workgroups)
    return 1 + int(serial / parallel / profile.dispatch_cost)


def _check_size(what: str, size: int) -> None:
    limit = LIMITS["max-buffer-size"]
    if size > limit:
        raise TargetError(
            f"The {what} need {ceil_div(size, 1 << 20)} MiB, and a browser guarantees buffers of "
            f"only {limit >> 20} MiB. Use fewer --bits, a smaller --batch or --shape, or cut the "
            "model with --outputs."
        )
