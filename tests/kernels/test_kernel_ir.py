"""The kernel IR by itself. These tests need no Vulkan device."""

from dataclasses import dataclass

import numpy as np
import pytest

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Pointwise
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.ir import CPU_ONLY, Opcode, varying_values
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.fusion import partition
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv import renderer
from hwexport.targets.spirv.plan import Tuning
from tests.support.kernel_interpreter import check_interpreted
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan


def after_dense_layer(op):
    builder = Builder(integer=True)
    x = Value((5, 3), Bounds.of(-128, 127).per_channel((5, 3)))
    sums = builder.add(Conv(np.arange(-9, 9).reshape(6, 1, 3)), x)
    return builder.finish([x], [builder.add(op, sums)])


@dataclass(frozen=True, eq=False)
class Rectify(Pointwise):
    traits = frozenset({Trait.POINTWISE, Trait.MONOTONE})

    def infer(self, shape):
        return shape

    def evaluate(self, x):
        return np.maximum(x, 0)


def test_every_opcode_has_a_rule_in_the_spirv_renderer():
    assert set(renderer.RULES) == set(Opcode) - CPU_ONLY


@pytest.mark.parametrize("seed", range(16))
def test_the_interpreted_kernels_match_the_reference(seed):
    check_interpreted(random_graph(seed), tuning=Tuning(dispatch_cost=-1 if seed % 2 else None))


@pytest.mark.parametrize("seed", range(16, 22))
def test_the_optional_features_are_interpreted_too(seed):
    check_interpreted(random_graph(seed), PROFILES[("cpu", "gpu", "mobile")[seed % 3]])


@pytest.mark.parametrize("on_host", [False, True])
def test_an_interpreted_scan_matches_the_reference(on_host):
    program = check_interpreted(
        random_scan(7), tuning=Tuning(dispatch_cost=-1e9 if on_host else 1e9)
    )
    assert any(launch.repetition for launch in program.launches) == on_host


def test_a_new_pointwise_primitive_needs_only_its_element_rule(monkeypatch):
    graph = after_dense_layer(Rectify())
    with pytest.raises(NotImplementedError, match="no rule for Rectify"):
        check_interpreted(graph)

    def rectify(emitter, node, at):
        (x,) = emitter.operands(node, at)
        return x.max(0)

    monkeypatch.setitem(ELEMENT_RULES.rows, Rectify, rectify)
    (launch,) = check_interpreted(graph).launches
    assert len(launch.stages) == 1


def test_a_new_reduction_is_not_fused_by_default(monkeypatch):
    graph = after_dense_layer(Rectify())
    monkeypatch.setattr(Rectify, "traits", frozenset({Trait.REDUCTION}))
    with pytest.raises(NotImplementedError, match="Kernel fusion has no rule for Rectify"):
        partition(graph)


def test_a_store_later_in_a_loop_makes_an_earlier_load_varying():
    builder = KernelBuilder(workgroup_size=8)
    total = builder.variable(builder.constant(0))
    with builder.loop(3, unroll=False) as counter:
        before = builder.load(total)
        builder.store(total, builder.built_in(Opcode.LOCAL_INDEX))
    varying = varying_values(builder.finish(argument_bytes=0))
    assert before in varying
    assert counter not in varying
