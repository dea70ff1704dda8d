"""The bits of the C kernels and of the ports' conversions, under the sanitizers."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.movement import Transpose
from hwexport.ir.ops.pointwise import Rescale, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Reduce
from hwexport.ir.ops.window import WindowAxis
from hwexport.targets.c import memory
from tests.support.kernels import add_layer
from tests.support.native import PATHS, check_c
from tests.support.native_layers import random_layer
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan
from tests.support.targets import plain_model

SAME = WindowAxis(3, 1, 1, 1, 1)


def tensor(shape, lo, hi):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


@pytest.mark.parametrize("seed", range(9))
def test_random_graph(seed):
    check_c(plain_model(random_graph(seed)), PATHS[seed % 3])


@pytest.mark.parametrize("seed", range(3))
def test_random_scan(seed):
    check_c(plain_model(random_scan(seed)), PATHS[seed % 3])


@pytest.mark.parametrize("seed", range(20))
def test_random_layer(seed):
    check_c(plain_model(random_layer(seed)), ("avx512", "avx2", "avx512", "portable")[seed % 4])


def mobile_block():
    """Signed bytes, so that dot products need an offset."""
    b = Builder(integer=True)
    limits = -128, 127
    x = tensor((1, 6, 8, 3), *limits)
    y = add_layer(b, x, limits, 8, (SAME, SAME), 1, 8)
    y = add_layer(b, y, limits, 8, (SAME, SAME), 8, 8)
    y = add_layer(b, y, (0, 255), 32, (SAME, WindowAxis()), 8, 8)
    return plain_model(b.finish([x], [y, b.add(Reduce("sum", 3), y)]))


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "fallback"])
@pytest.mark.parametrize(
    ("cpu", "functions"),
    [
        ("avx2", {"v_dot2", "v_narrow_u8", "v_sum_across"}),
        ("avx512", {"v_dot4_mixed", "v_interleave_3", "v_narrow_i8", "v_narrow_u8"}),
    ],
)
def test_a_tuned_path_and_its_fallback(cpu, functions, tuned):
    source = check_c(mobile_block(), cpu, tuned=tuned).files["src/hwx_net.c"].decode()
    assert functions <= set(re.findall(r"v_\w+", source))


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
def test_the_largest_sums_overflow_no_partial_sum(cpu):
    b = Builder(integer=True)
    x = tensor((2, 1024), -32768, 32767)
    other = tensor((1024, 3), -32768, 32767)
    layers = [b.add(Conv(np.full((3, 1, 1024), w)), x) for w in (-128, -32768, 32767)]
    model = plain_model(b.finish([x, other], [*layers, b.add(MatMul(), x, other)]))
    assert "v_dot2" in check_c(model, cpu).files["src/hwx_net.c"].decode()


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "fallback"])
def test_tables_in_registers(tuned):
    b = Builder(integer=True)
    x = tensor((9, 37), 0, 1100)
    generator = np.random.default_rng(0)
    kinds = (500, 0, 256), (300, -128, 128), (200, -999, 999), (90, 0, 1 << 20), (1100, 0, 256)
    tables = [b.add(Table(generator.integers(lo, hi, count)), x) for count, lo, hi in kinds]
    model = plain_model(b.finish([x], tables))
    assert b"v_permute" in check_c(model, "avx512", tuned=tuned).files["src/hwx_net.c"]


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
def test_a_transposed_first_operand_needs_no_gather(cpu):
    b = Builder(integer=True)
    inputs = [tensor((2, 23, 19), -128, 127), tensor((2, 23, 21), -100, 100)]
    y = b.add(MatMul(), b.add(Transpose((0, 2, 1)), inputs[0]), inputs[1])
    assert b"gather" not in check_c(plain_model(b.finish(inputs, [y])), cpu).files["src/hwx_net.c"]


@pytest.mark.parametrize(
    ("dtype", "limits", "changes"),
    [
        ("float32", (0, 255), {"scale": 0.1, "zero_point": 3}),
        ("float32", (-128, 127), {"scale": 0.5, "zero_point": -0.5}),
        ("float32", (0, 65535), {"scale": 0.3, "zero_point": -3_000_001}),
        ("float32", (-100, 100), {"scale": (0.5, 0.01, 3.0)}),
        ("float32", (-500, 500), {"scale": 0.25, "rounding": "sticky"}),
        ("float64", (-(1 << 31), (1 << 31) - 1), {"scale": 1e-3, "zero_point": 7}),
        ("int8", (0, 1000), {"scale": 0.5, "zero_point": 300}),
        ("bool", (0, 1), {}),
    ],
)
def test_ports_convert_as_the_reference_does(dtype, limits, changes):
    b = Builder(integer=True)
    x = tensor((1, 5, 7, 3), *limits)
    y = b.add(Rescale((np.array(-1),), *map(np.array, (sum(limits), 0, *limits))), x)
    port = replace(Port("x", dtype, (1, 3, 5, 7), (0, 2, 3, 1)), **changes)
    check_c(Model(b.finish([x], [y]), (port,), (replace(port, name="y"),)), "portable")


def test_the_sanitizer_sees_an_arena_that_is_too_small(monkeypatch):
    monkeypatch.setattr(memory, "overread", lambda cpu: -64)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        check_c(mobile_block(), "portable")
