"""A symbolic sum becomes the codes that exact arithmetic gives."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.quantizer.lowering.grids import common_grid, common_step
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import rescale
from hwexport.quantizer.number_format import Format

ROUND = {
    "even": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "up": lambda x: math.floor(x + Fraction(1, 2)),
}
X = Value((1,), Bounds.of(-128, 127).per_channel((1,)))
CODES = np.arange(-128, 128)
dyadic = st.builds(lambda n, k: Fraction(n, 2**k), st.integers(-300, 300), st.integers(0, 9))


def evaluated(linear, to, mode):
    builder = Builder(integer=True)
    graph = builder.finish([X], [rescale(builder, linear, to, mode, 24)])
    return run(graph, [CODES[:, None]])[0].ravel().tolist()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(dyadic, dyadic, st.integers(-5, 5), st.integers(-5, 5), st.sampled_from(list(ROUND)), dyadic)
def test_binary_fractions_round_exactly(scale, offset, zero, new_zero, mode, floor):
    linear = (
        Term.of(X, 1, zero, exact=True)
        .linear()
        .affine(float(scale), float(offset))
        .clip(float(floor), np.inf)
    )
    exact = (max(scale * (x - zero) + offset, floor) for x in CODES.tolist())
    expected = [min(max(ROUND[mode](y) + new_zero, -100), 100) for y in exact]
    assert evaluated(linear, Format.of(1, new_zero, -100, 100), mode) == expected


@pytest.mark.parametrize("mode", ["floor", "ceil"])
@pytest.mark.parametrize("divisor", [3, 7, 10, 49])
def test_exact_multiples_fall_on_the_right_side(divisor, mode):
    found = evaluated(Term.of(X, exact=True).linear(), Format.of(divisor, 0, -999, 999), mode)
    assert found == [ROUND[mode](Fraction(x, divisor)) for x in CODES.tolist()]


def test_the_step_of_quantized_weights_is_found_through_float32_noise():
    weights = np.float32(0.0123) * np.array([6, -10, 15, 127, 0], np.float32)
    assert common_step(weights.astype(float), 3e-7, 128) == pytest.approx(0.0123)
    assert common_step(np.array([1, math.pi, math.e]), 1e-13, 1 << 20) is None


def test_a_grid_holds_both_parts():
    grid = common_grid([Term.of(X, 0.75).linear(), Linear((1,), (), np.array(0.5))])
    assert (grid.scale, grid.zero, grid.lo, grid.hi) == (0.25, 0, -384, 381)
