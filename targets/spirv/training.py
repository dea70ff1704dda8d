"""Compiles the phases of a trainable model. Their one arena starts with the variables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hwexport.bundle.checkpoint import dump_checkpoint
from hwexport.bundle.folder import Files
from hwexport.ir import hwx
from hwexport.ir.graph import Value
from hwexport.ir.model import Model, Port
from hwexport.ir.training import Phase, Training
from hwexport.kernels.phases import PhaseGraph
from hwexport.kernels.plans import WEIGHTS_FILE, PortRegion
from hwexport.kernels.profiles import Profile
from hwexport.kernels.program import FusedGraph
from hwexport.kernels.storage import Arena, ConstantPool
from hwexport.targets.spirv.compiler import compile_fused
from hwexport.targets.spirv.plan import (
    VARIABLES_FILE,
    ArenaCopy,
    PhasePlan,
    PlacedPort,
    Plan,
    TrainingPlan,
)


def _placed(port: Port, x: Value, region: PortRegion) -> PlacedPort:
    return PlacedPort.of(port, x, offset_words=region.offset_words, packing=region.packing)


def _place_variables(training: Training, profile: Profile) -> dict[str, PlacedPort]:
    values = {x.name: Value(x.codes.shape, x.bounds) for x in training.variables}
    arena = Arena((), list(values.values()), profile)
    return {
        name: _placed(
            Port(name, "int64", x.shape, tuple(range(len(x.shape)))),
            x,
            PortRegion(offset_words=arena.offsets[x], packing=arena.packing(x)),
        )
        for name, x in values.items()
    }


def _phase_plan(phase: Phase, plan: Plan, variables: Mapping[str, PlacedPort]) -> PhasePlan:
    def ports(
        named: Sequence[Port], values: Sequence[Value], regions: Sequence[PortRegion]
    ) -> list[PlacedPort]:
        return list(map(_placed, named, values, regions))

    graph = phase.model.graph
    copies = []
    for name, region in zip(phase.writes, plan.outputs[len(phase.outputs) :], strict=True):
        to = variables[name]
        assert region.packing == to.packing
        words = to.packing.words
        copies.append(ArenaCopy(source=region.offset_words, target=to.offset_words, words=words))
    return PhasePlan(
        inputs=ports(phase.inputs, graph.inputs, plan.inputs),
        outputs=ports(phase.outputs, graph.outputs, plan.outputs),
        dispatches=plan.dispatches,
        copies=copies,
    )


def compile_trainable(model: Model, profile: Profile) -> tuple[Plan, Files]:
    """The plan's own dispatches infer with the current weights. The files lack `plan.json`."""
    training = model.training
    assert training
    variables = _place_variables(training, profile)
    reserved = max(x.offset_words + x.packing.words for x in variables.values())
    pool = ConstantPool()
    plans: dict[str, Plan] = {}
    files: Files = {}
    for name, phase in training.phases.items():
        prepared = PhaseGraph.of(training, phase)
        fused = FusedGraph.of(prepared.graph)
        pinned = {x: variables[variable].offset_words for variable, x in prepared.reads.items()}
        fused = replace(fused, pinned=pinned, reserved_words=reserved)
        plans[name], kernels = compile_fused(fused, profile, None, pool, f"{name}_")
        files |= kernels
        for variable, region in zip(phase.reads, plans[name].inputs[len(phase.inputs) :]):
            assert region.packing == variables[variable].packing

    weights_bytes = max(plan.weights_bytes for plan in plans.values())
    files[WEIGHTS_FILE] = pool.tobytes(weights_bytes // 4)
    files[VARIABLES_FILE] = dump_checkpoint(model, training.codes)
    whole = {
        "features": sorted({feature for plan in plans.values() for feature in plan.features}),
        "long_loops": any(plan.long_loops for plan in plans.values()),
        "arena_bytes": max(plan.arena_bytes for plan in plans.values()),
        "weights_bytes": weights_bytes,
        "inputs": plans["infer"].inputs[: len(model.inputs)],
        "training": TrainingPlan(
            identity=list(hwx.identity(model)),
            classes=training.classes,
            rate=training.rate,
            variables=list(variables.values()),
            step=_phase_plan(training.step, plans["step"], variables),
            update=_phase_plan(training.update, plans["update"], variables),
        ),
    }
    return plans["infer"].model_copy(update=whole), files
