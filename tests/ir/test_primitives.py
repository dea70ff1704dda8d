"""The meaning of the primitives, from first principles, and the ranges that they prove."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwexport.ir.bounds import Bounds, IRError, RangeError, width
from hwexport.ir.graph import Builder, Graph, Node, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import BitLength, Rescale, Table
from hwexport.ir.ops.reductions import Conv, MatMul
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.verifier import verify_graph
from tests.support.random_graphs import random_graph
from tests.support.targets import check_both, save_graph

AROUND_POWERS = [sign * (2**n + d) for n in range(40) for d in (-1, 0, 1) for sign in (1, -1)]


def value(lo, hi, shape=(1,)):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


@given(
    st.integers(-(2**20), 2**20), st.integers(-(2**40), 2**40), st.integers(0, 45), st.booleans()
)
def test_rescale_rounds_once(factor, bias, shift, even):
    constants = map(np.array, (bias, shift, -(2**50), 2**50))
    op = Rescale((np.array(factor),), *constants, "even" if even else "floor")
    exact = [Fraction(x * factor + bias, 2**shift) for x in AROUND_POWERS]
    expected = [min(max((round if even else math.floor)(y), -(2**50)), 2**50) for y in exact]
    assert op.evaluate(np.array(AROUND_POWERS)).tolist() == expected


def test_bit_length():
    assert BitLength().evaluate(np.array(AROUND_POWERS)).tolist() == [
        max(x, 0).bit_length() for x in AROUND_POWERS
    ]


def test_table_interpolates_half_up_and_holds_its_ends():
    found = Table(np.array([10, 12, 5]), start=-4, shift=2).evaluate(np.arange(-6, 7))
    assert found.tolist() == [10, 10, 10, 11, 11, 12, 12, 10, 9, 7, 5, 5, 5]


def test_convolution_stays_exact_past_double_precision():
    x = np.array([[[2**52 + 1], [3]]])
    op = Conv(np.array([[[5], [7]]]), (WindowAxis(2, before=1),), pad_value=-1)
    assert op.evaluate(x).ravel().tolist() == [7 * (2**52 + 1) - 5, 5 * (2**52 + 1) + 21]


@pytest.mark.parametrize(
    ("lo", "hi", "bits"),
    [(0, 0, 1), (0, 255, 8), (0, 256, 9), (-128, 127, 8), (-129, 0, 9), (-1, 0, 1)],
)
def test_width(lo, hi, bits):
    assert width(lo, hi) == bits


def test_a_sum_takes_its_range_from_the_weights():
    y = Builder(integer=True).add(Conv(np.array([[[3, -2]], [[0, 1]]])), value(-1, 10, (2,)))
    assert (y.bounds.lo.tolist(), y.bounds.hi.tolist()) == ([-23, -1], [32, 10])


def test_what_could_pass_64_bits_is_refused():
    with pytest.raises(RangeError):
        Builder(integer=True).add(Conv(np.full((1, 1, 4), 2**30)), value(0, 2**31, (4,)))


@pytest.mark.parametrize("seed", range(40))
def test_values_stay_in_their_proved_ranges(seed):
    graph = random_graph(seed)
    rng = np.random.default_rng(seed)
    seen = []

    def check(x, array):
        seen.append(x)
        assert np.all((x.bounds.lo <= array) & (array <= x.bounds.hi))

    run(
        graph,
        [rng.choice([x.bounds.min, x.bounds.max], (64, *x.shape)) for x in graph.inputs],
        check,
    )
    assert len(seen) == len(graph.inputs) + len(graph.nodes)


def test_the_verifier_refuses_a_claim_that_is_too_narrow():
    x = value(0, 100)
    y = value(0, 6)
    with pytest.raises(IRError, match="'culprit': its result can leave the range"):
        verify_graph(
            Graph((x,), (Node(BitLength(), (x,), (y,), ("culprit",)),), (y,)), integer=True
        )


@pytest.mark.parametrize("bits", [22, 23, 24, 25, 51, 52, 53, 54])
def test_sums_are_exact_on_both_sides_of_each_floats_limit(bits):
    x = np.array([[[(1 << bits) - 1, 1 - (1 << bits), 2]]])
    weights = np.array([[1, 0, 1], [1, -1, 1]])
    expected = [[[(1 << bits) + 1, (2 << bits)]]]
    assert Conv(weights[:, None]).evaluate(x).tolist() == expected
    assert MatMul(transposed=True).evaluate(x, weights[None]).tolist() == expected


def test_a_table_may_have_wide_entries_if_its_slopes_are_small(tmp_path):
    entries = (1 << 40) + np.array([0, 1 << 25, 3 << 25, 5])
    builder = Builder(integer=True)
    x = Value((2,), Bounds.of(0, 3 << 25).per_channel((2,)))
    wide = builder.add(Table(entries, 0, 25), x)
    limit = np.array(1 << 30)
    y = builder.add(Rescale((np.array(1),), *map(np.array, (-1 << 40, 0, 0, limit))), wide)
    graph = builder.finish([x], [y])
    assert run(graph, [np.array([[7, (1 << 25) + 7]])])[0].tolist() == [[7, (1 << 25) + 14]]
    check_both(save_graph(graph, tmp_path))
    with pytest.raises(IRError, match="64 bits"):
        builder.add(Table(np.array([0, 1 << 40]), 0, 25), x)
