"""Blocks, teams and fused layers: on lavapipe, and interpreted with the traits of real GPUs."""

import ctypes
import random

import numpy as np
import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Reduce
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Opcode, instructions
from hwexport.kernels.profiles import PROFILES, DeviceTraits, MatrixShape
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.fused import FusedStage
from hwexport.targets.spirv import compiler
from hwexport.targets.spirv import tuning as tuning_module
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Plan, Tuning
from tests.support import kernels
from tests.support.host import Host
from tests.support.kernel_interpreter import check_interpreted
from tests.support.kernels import check_kernels, layer_graph, profile_named, schedules_of
from tests.support.targets import save_graph

GPU = PROFILES["gpu"]
CHIPS = {
    "rdna2": GPU.fitted(DeviceTraits(dot=True, subgroup=64)),
    "ampere": GPU.fitted(DeviceTraits(True, MatrixShape(16, 16, 32, 32), subgroup=32)),
    "adreno": PROFILES["mobile"].fitted(DeviceTraits(dot=True, mixed_dot=True, subgroup=64)),
    "unknown": GPU,
}


def opcodes(program):
    return {x.opcode for launch in program.launches for x, _ in instructions(launch.kernel.body)}


@pytest.mark.parametrize(
    ("layer", "chip"),
    [
        ("blocks", "ampere"),
        ("deep", "rdna2"),
        ("deep", "unknown"),
        ("wide sums", "adreno"),
        ("wide sums", "unknown"),
        ("two channels", "adreno"),
        ("many groups", "rdna2"),
    ],
)
def test_each_kind_of_schedule_runs_in_the_interpreter(layer, chip):
    r = random.Random(layer)
    (every,) = schedules_of(layer_graph(layer), CHIPS[chip]).values()
    shuffled = r.sample(every, len(every))
    kinds = {(s.mapping, s.product, min(s.team, 4)): s for s in shuffled}
    graph, tuning = kernels.scheduled_layers(layer, list(kinds.values()), inner=True)
    used = opcodes(check_interpreted(graph, CHIPS[chip], tuning))
    assert (Opcode.DOT_MIXED in used) == (chip == "adreno") != (Opcode.DOT_SIGNED in used)
    assert (Opcode.FRAGMENT_MULTIPLY_ADD in used) == (chip == "ampere")
    if layer in ("deep", "wide sums"):
        assert (Opcode.SHUFFLE_XOR in used) == (chip != "unknown")


@pytest.mark.parametrize("name", kernels.RUNS)
def test_fused_layers_give_the_same_bits(name):
    r = random.Random(name)
    for limits, variant in ((-128, 127), "gpu"), ((0, 255), "gpu+mixed"), ((0, 4095), "gpu"):
        graph = kernels.run_graph(name, limits)
        profile = profile_named(variant)
        every = kernels.fusions_of(graph, profile)
        longest = max(fusion.layers for _, fusion in every)
        first, fusion = r.choice([option for option in every if option[1].layers == longest])
        tuning = Tuning(dispatch_cost=r.choice([-1, 1e9]), fusions={first: fusion})
        check_kernels(graph, profile, tuning=tuning)
    stages = (x for launch in check_interpreted(graph, GPU, tuning).launches for x in launch.stages)
    assert sum(isinstance(stage, FusedStage) for stage in stages) == 1


def test_a_fused_inverted_residual_stores_only_its_result():
    graph = kernels.run_graph("inverted residual")
    fusion = next(x for _, x in kernels.fusions_of(graph, GPU) if x.layers == 3)
    fused, _ = compile_kernels(graph, GPU, tuning=Tuning(dispatch_cost=-1, fusions={0: fusion}))
    apart, _ = compile_kernels(graph, GPU, tuning=Tuning(dispatch_cost=-1, fusions={}))
    assert (len(fused.dispatches), len(apart.dispatches)) == (1, 3)
    assert fused.arena_bytes < apart.arena_bytes / 3
    assert fused.dispatches[0].macs == sum(dispatch.macs for dispatch in apart.dispatches)


def test_a_tensor_with_a_second_reader_is_not_fused_away():
    graph = kernels.run_graph("perceptron")
    inner = graph.nodes[1].output
    exposed = type(graph)(graph.inputs, graph.nodes, (*graph.outputs, inner))
    assert {first for first, _ in kernels.fusions_of(graph, GPU)} == {0, 1}
    assert {first for first, _ in kernels.fusions_of(exposed, GPU)} == {1}


@pytest.mark.parametrize("kind", ["sum", "max"])
@pytest.mark.parametrize(
    ("shape", "axis", "limits"),
    [((5, 203), 1, (-128, 127)), ((3, 48), 1, (-(2**30), 2**30)), ((301, 12), 0, (0, 255))],
)
def test_a_team_shares_a_reduction(kind, shape, axis, limits):
    """The total of a row is subtracted from it, as in a softmax or a normalisation."""
    b = Builder(integer=True)
    x = Value(shape, Bounds.of(*limits).per_channel(shape))
    one = np.array(1)
    total = b.add(Reduce(kind, axis), x)
    if axis:
        y = b.add(Rescale((one, -one), 0 * one, 0 * one, one * -(2**40), one * 2**40), x, total)
    else:
        y = b.add(Rescale((one,), 0 * one, 9 * one, 0 * one, 255 * one), total)
    graph = b.finish([x], [y])
    assert Opcode.SHARED in opcodes(check_interpreted(graph, CHIPS["unknown"]))
    assert Opcode.SHUFFLE_XOR in opcodes(check_interpreted(graph, CHIPS["rdna2"]))
    check_kernels(graph, profile_named("mobile+dot"))


def test_the_interpreter_notices_a_missing_barrier(monkeypatch):
    graph = kernels.run_graph("signal")
    tuning = Tuning(fusions=dict(kernels.fusions_of(graph, GPU)[:1]))
    monkeypatch.setattr(KernelBuilder, "barrier", lambda builder, space: None)
    with pytest.raises(AssertionError, match="data race"):
        check_interpreted(graph, GPU, tuning)


@pytest.mark.parametrize("most", [6, 1000, 65535, 2**21, 2**28])
def test_an_index_is_divided_exactly_up_to_its_bound(most):
    """Small ones are divided by a multiplication and a shift."""
    numbers = np.unique(np.r_[:4096, most - np.arange(4096)].clip(0, most)).astype(np.uint32)
    steps = {
        Opcode.MULTIPLY: np.multiply,
        Opcode.SHIFT_RIGHT_UNSIGNED: np.right_shift,
        Opcode.DIVIDE_UNSIGNED: np.floor_divide,
        Opcode.ADD: np.add,
        Opcode.AND: np.bitwise_and,
    }
    for divisor in 3, 4, 7, 49, 56, 641, 3136:
        builder = KernelBuilder(1)
        x = builder.built_in(Opcode.LOCAL_INDEX)
        parts = [part.value() for part in divmod(Index.of(Int(builder, (x,), 0, most)), divisor)]
        values = {x: numbers}
        for step, _ in instructions(builder.finish(0).body):
            if step.opcode is Opcode.CONSTANT:
                values[step.result] = np.array([step.attribute], np.uint32)
            elif step.operands:
                values[step.result] = steps[step.opcode](*map(values.get, step.operands))
        for part, expected in zip(parts, divmod(numbers, divisor)):
            assert np.all(values[part.low] == expected)


@pytest.mark.parametrize(
    "stored",
    [
        {"spread": "flat", "product": "dot", "pixels": 2, "channels": 8, "unroll": [1, 3, 2]},
        {"spread": "patch", "product": "dot", "pixels": 3, "channels": 4, "width": 8},
        {"spread": "channels", "product": "integer", "pixels": 2, "channels": 4},
        {"spread": "tiled", "product": "dot", "pixels": 4, "channels": 8},
    ],
)
def test_a_schedule_of_an_earlier_release_still_compiles(stored):
    """`verify` rebuilds an export from its plan, to say which weight was changed."""
    graph = layer_graph("blocks", inner=True)
    content = compile_kernels(graph, GPU)[0].model_dump()
    content["traits"] = {"dot": True, "binding_bytes": 1 << 27}
    content["tuning"] = {"device": "a GPU", "schedules": {"1": stored}, "dispatch_cost": 750.0}
    plan = Plan.model_validate(content)
    assert isinstance(plan.tuning.schedules[1], Schedule)
    check_kernels(graph, plan.made_for, tuning=plan.tuning.model_copy(update={"fusions": {}}))


def test_a_small_deep_layer_gets_enough_workgroups():
    b = Builder(integer=True)
    x = Value((7, 7, 256), Bounds.of(0, 255).per_channel((1, 1, 256)))
    y = kernels.add_layer(b, x, (0, 255), 256, (kernels.SAME,) * 2, 1, 8)
    for profile in CHIPS["rdna2"], CHIPS["adreno"]:
        (dispatch,) = compile_kernels(b.finish([x], [y]), profile)[0].dispatches
        assert dispatch.groups[0] >= 40


def test_a_small_layer_gets_one_workgroup_only_in_a_chain():
    def grids(*widths):
        b = Builder(integer=True)
        x = y = Value((16, 16, 16), Bounds.of(0, 255).per_channel((1, 1, 16)))
        for width in widths:
            y = kernels.add_layer(b, y, (0, 255), width, (), 1, 8)
        plan, _ = compile_kernels(b.finish([x], [y]), GPU, tuning=Tuning(fusions={}))
        return [dispatch.groups[0] for dispatch in plan.dispatches]

    assert grids(32, 8) == [1]
    assert min(grids(32, 2048)) > 1


def test_tune_tries_a_model_without_its_fusions(here, monkeypatch):
    """The clock is replaced by one for which the plan with the most dispatches wins."""

    def race(field, whole):
        return [1 / len(runtime.plan.dispatches) for runtime in field]

    monkeypatch.setattr(tuning_module, "_race", race)
    b = Builder(integer=True)
    x = y = Value((40, 40, 16), Bounds.of(0, 255).per_channel((1, 1, 16)))
    for layer in (64, (), 1, 8), (64, (kernels.SAME,) * 2, 64, 8):
        y = kernels.add_layer(b, y, (0, 255), *layer)
    model = save_graph(b.finish([x], [y]), here)
    assert hwexport.spirv(model, "out", profile="gpu")["kernels"] == 1
    assert hwexport.tune("out", tries=1, keep="kept.json")["changed"]
    assert hwexport.spirv(model, "again", tuning="kept.json")["kernels"] == 2


def test_a_device_with_other_subgroups_refuses_the_export(tmp_path, monkeypatch):
    graph = layer_graph("deep")
    (every,) = schedules_of(graph, CHIPS["rdna2"]).values()
    tuning = Tuning(schedules={0: next(s for s in every if s.team > 1 and s.width == 1)})
    compiled = compile_kernels(graph, CHIPS["rdna2"], tuning=tuning)
    monkeypatch.setattr(compiler, "compile_kernels", lambda *_: compiled)
    hwexport.spirv(save_graph(graph, tmp_path), folder := tmp_path / "out", profile="gpu")
    with pytest.raises(hwexport.ToolError, match="subgroups of 64 invocations"):
        hwexport.bench(folder)
    host = Host(folder, tmp_path)
    host.c.hwexport_status_text.restype = ctypes.c_char_p
    assert b"lacks a feature" in host.c.hwexport_status_text(host.create(folder)[0])
