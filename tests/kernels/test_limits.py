"""Splitting of dispatches, with limits so low that small tensors exceed them."""

from dataclasses import replace

import numpy as np
import pytest

from hwexport.errors import InputError, TargetError
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Concat, Transpose
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.kernels import dispatches
from hwexport.kernels.codegen.memory import Span, cover
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv.compiler import compile_kernels
from tests.support.kernels import SAME, check_kernels, layer_graph

LIMIT = 1 << 14


def limited(name):
    return replace(PROFILES[name], traits=replace(PROFILES[name].traits, binding_bytes=LIMIT))


def network(shape, *ops):
    b = Builder(integer=True)
    x = y = Value(shape, Bounds.of(-128, 127).per_channel(shape))
    for op in ops:
        y = b.add(op, y)
        if isinstance(op, Conv):
            y = b.add(Rescale((np.array(1),), *map(np.array, (0, 10, -128, 127))), y)
    return b.finish([x], [y])


def weights(*shape):
    return np.random.default_rng(0).integers(-127, 128, shape)


CASES = {
    "image": lambda: network((90, 97, 8), Conv(weights(6, 9, 8), (SAME, SAME))),
    "pool": lambda: network((80, 67, 12), Pool("max", (SAME, SAME), -128)),
    "weights": lambda: network((2, 48), Conv(weights(1500, 1, 48))),
    "transpose": lambda: network((150, 31, 12), Transpose((0, 2, 1))),
    "layers": lambda: network(
        (40, 31, 12),
        Conv(weights(24, 1, 12)),
        Conv(weights(24, 9, 1), (SAME, SAME), 24),
        Transpose((0, 1, 2)),
        Conv(weights(3, 1, 24)),
    ),
    "pointwise": lambda: network((2501, 40), Rescale((np.array(3),), *map(np.array, (0, 2, 0, 9)))),
    "reduction": lambda: network((3000, 8), Reduce("sum", 0)),
}


@pytest.mark.parametrize("profile", ["portable", "gpu"])
@pytest.mark.parametrize("case", CASES)
def test_what_outgrows_a_binding_is_split(case, profile):
    plan = check_kernels(CASES[case](), limited(profile), staged=case == "image")
    assert max(plan.arena_bytes, plan.weights_bytes) > LIMIT
    assert max(b.bytes for d in plan.dispatches for b in d.bindings) <= LIMIT
    assert len(plan.dispatches) > 1 or case == "reduction"


def test_one_result_that_needs_more_than_the_bindings_hold_is_refused():
    with pytest.raises(TargetError, match=r"more data at once.*--profile auto"):
        compile_kernels(network((20000, 8), Reduce("sum", 0)), limited("portable"))


def test_a_split_into_countless_dispatches_is_refused():
    b = Builder(integer=True)
    xs = [Value((40000, 4), Bounds.of(0, 9).per_channel((1, 4))) for _ in range(5)]
    with pytest.raises(TargetError, match="4 bindings"):
        compile_kernels(b.finish(xs, [b.add(Concat(1), *xs)]), limited("portable"))


def test_bindings_are_aligned_and_cover_every_span():
    spans = [Span("arena", 70, 300), Span("arena", 310, 330), Span("weights", 5, 6)]
    assert cover(spans, 256) == [("arena", 64, 320), ("arena", 320, 330), ("weights", 0, 6)]


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_too_many_workgroups_take_a_second_axis(profile, monkeypatch):
    monkeypatch.setattr(dispatches, "MAX_WORKGROUPS", 4)
    (dispatch,) = check_kernels(layer_graph("primes"), PROFILES[profile], batch=5).dispatches
    assert dispatch.groups[0] <= 4 and dispatch.groups[1] > 1


def test_a_batch_that_is_too_large_names_the_largest():
    with pytest.raises(InputError, match=f"at most {2**28 // (7 * 11 * 17)}"):
        compile_kernels(layer_graph("primes"), PROFILES["portable"], batch=10**6)
