"""WGSL kernels give the reference's bits on wgpu, within WebGPU's default limits."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hwexport.errors import TargetError
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Binary, Rescale
from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.ir import Opcode
from hwexport.kernels.codegen.memory import BoundMemory, Span
from hwexport.targets.webgpu import compiler, renderer, runtime
from hwexport.targets.webgpu.adapters import choose_adapter, device_of
from hwexport.targets.webgpu.compiler import compile_wgsl, web_profile
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan
from tests.support.targets import plain_model
from tests.support.wgsl import check_wgsl

PROFILES = "mobile", "gpu", "portable"


def port(shape, lo, hi):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


@pytest.mark.parametrize("seed", range(9))
def test_a_random_graph(seed):
    model = plain_model(random_graph(seed))
    check_wgsl(model, PROFILES[seed % 3], batch=1 + seed % 2, schedules=seed // 3 and seed)


def test_a_repeated_dispatch_knows_its_iteration_across_submissions(monkeypatch):
    monkeypatch.setattr(compiler, "_SUBMISSION_WORK", 2)
    plan = check_wgsl(plain_model(random_scan(3)), dispatch_cost=-1e9)
    assert any(dispatch.repeat for dispatch in plan.dispatches)
    assert len(runtime.submissions(plan)) > 1


@pytest.mark.parametrize("bits", [(31, 31), (40, 22)])
def test_wide_products_at_the_ends_of_their_halves(bits):
    edges = [0, 1, 0x7FFF, 0x8000, 0xFFFF, 0x10000, 0x7FFF8000, 0xFFFFFFFF, 2**40 - 1]
    ends = [[sign * x for x in edges if x >> n == 0 for sign in (1, -1)] + [-1 << n] for n in bits]
    a, b = (x.reshape(1, -1, 1) for x in np.meshgrid(*ends))
    builder = Builder(integer=True)
    ports = [port(a.shape[1:], -1 << n, (1 << n) - 1) for n in bits]
    graph = builder.finish(ports, [builder.add(Binary("multiply"), *ports)])
    check_wgsl(plain_model(graph), inputs=[a, b])


def test_constants_may_overflow_and_shift_too_far():
    builder = KernelBuilder(1)
    large = builder.constant(-3)
    for opcode in Opcode.ADD, Opcode.MULTIPLY, Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT_SIGNED:
        builder.compute(opcode, large, builder.constant(37))
        builder.compute(opcode, builder.built_in(Opcode.LOCAL_INDEX), builder.constant(37))
    source = renderer.render(builder.finish(0)).source([])
    assert "4294967293u +" not in source and "<< 37u" not in source
    device_of(choose_adapter(None)).create_shader_module(code=source)


def test_no_numbered_name_hides_a_type():
    """Names end in the number of their value, and `i32` and `u32` look the same."""
    for before in range(20, 33):
        builder = KernelBuilder(1)
        for number in range(before):
            builder.constant(1000 + number)
        with builder.loop(3, unroll=False) as index:
            builder.compute(Opcode.MIN_SIGNED, index, builder.constant(1))
        source = renderer.render(builder.finish(0)).source([])
        device_of(choose_adapter(None)).create_shader_module(code=source)
        assert not re.search(r"(let|var) [fiu]\d", source)


@pytest.mark.parametrize(("words", "view"), [(4, "vec4u"), (1, "array<u32, 4>")])
def test_no_word_is_stored_into_a_vector(words, view):
    """On Metal and Direct3D that can rewrite its neighbours. No software driver shows it."""
    bindings = [Span("arena", 0, 1024)]
    memory = BoundMemory(KernelBuilder(8), bindings, coherent=False, wide=True)
    first = memory.invocation * 4
    memory.store_adjacent(first + 64, [memory.load("arena", first + i) for i in range(words)])
    source = renderer.render(memory.builder.finish(0)).source(bindings)
    assert f"buffer0: array<{view}>;" in source
    assert source.count("@binding") == 1


def test_what_outgrows_a_binding_is_split():
    builder = Builder(integer=True)
    x = port((1500, 8), -128, 127)
    y = builder.add(Conv(np.random.default_rng(0).integers(-127, 128, (8, 1, 8))), x)
    y = builder.add(Rescale((np.array(1),), *map(np.array, (0, 9, -128, 127))), y)
    profile = web_profile("mobile")
    small = replace(profile, traits=replace(profile.traits, binding_bytes=1 << 14))
    plan = check_wgsl(plain_model(builder.finish([x], [y])), small)
    assert any([x.buffer for x in d.bindings].count("arena") > 1 for d in plan.dispatches)


def test_what_outgrows_a_buffer_is_refused():
    builder = Builder(integer=True)
    x = port((1 << 25, 4), 0, 255)
    y = builder.add(Rescale((np.array(3),), *map(np.array, (0, 0, 0, 999))), x)
    with pytest.raises(TargetError, match=r"activations need 384 MiB.*only 256 MiB"):
        compile_wgsl(plain_model(builder.finish([x], [y])), web_profile("mobile"))
