"""Turns a function of one integer into the smallest lookup table that meets an error tolerance.

A wide input gets linear interpolation between evenly spaced knots. For a steep function, the input
is first converted to a floating-point code, which spaces the knots logarithmically.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array, Builder, Value
from hwexport.ir.ops.pointwise import Binary, BitLength, Table
from hwexport.quantizer.lowering.rescale import combine

DIRECT_BITS = 10
"""An input of up to this width gets one entry for each code."""
MANTISSA = 18

_MAX_INDEX_BITS = 13
_TEST_POINTS = 1 << 16
_MIN_MARGIN = 1 << 10

Curve = Callable[[Array], Array]
"""Maps input codes, in ascending order, to unrounded output codes."""


@dataclass(frozen=True)
class TableTolerance:
    """How far a table's result may lie from the true value."""

    steps: float = 1.25
    """In output steps. Rounding the entries and the result takes 1, and interpolation the rest."""
    share: float = 0
    """A relative tolerance, which applies where it allows more."""


DEFAULT_TOLERANCE = TableTolerance()


def distinct_codes(codes: Array) -> Array:
    """In order. With no counts asked for, NumPy hashes integers, which takes five times as long."""
    return np.unique(codes, return_counts=True)[0]


def spread_codes(lo: int, hi: int) -> Array:
    """Test points from `lo` to `hi`: evenly spaced, and geometrically spaced near zero."""
    near = np.geomspace(1, max(-lo, hi, 2), _TEST_POINTS // 8)
    points = np.rint(
        np.concatenate([np.linspace(lo, hi, min(hi - lo + 1, _TEST_POINTS)), near, -near])
    )
    return distinct_codes(np.clip(points, lo, hi).astype(np.int64))


def varying_span(curve: Curve, lo: int, hi: int) -> tuple[int, int]:
    """The codes between which the rounded function varies. The flat ends need no entries."""
    points = spread_codes(lo, hi)
    changes = np.flatnonzero(np.diff(np.floor(curve(points) + 0.5)))
    return (int(points[changes[0]]), int(points[changes[-1] + 1])) if changes.size else (lo, lo)


def _fit(
    curve: Curve, lo: int, hi: int, checked: Array, tolerance: TableTolerance
) -> tuple[Table, float]:
    """The smallest table within tolerance at the codes `checked`, with an error of 0.

    If there is none, the largest table, with its mean squared error relative to the tolerance.
    """
    span = (hi - lo).bit_length()
    expected = curve(checked)
    allowed = np.maximum(tolerance.steps, tolerance.share * np.abs(expected))
    finest = min(max(span - _MAX_INDEX_BITS, 0), 30)
    for shift in range(min(span - 4, 30) if span > DIRECT_BITS else 0, finest - 1, -1):
        start = lo >> shift << shift  # then the index is a slice of the operand's bits
        knots = np.arange(start, hi + (1 << shift), 1 << shift)
        table = Table(np.floor(curve(knots) + 0.5).astype(np.int64), start, shift)
        errors = np.abs(table.evaluate(checked) - expected) / allowed
        if errors.max() <= 1:
            return table, 0
    return table, float(np.square(errors).mean())


def split_octaves(builder: Builder, x: Value, octaves: int = 1) -> tuple[Value, Value]:
    """Normalize x to m * 2^(octaves * n - MANTISSA). One of the top `octaves` bits of m is set."""
    exponent = combine(builder, [(builder.add(BitLength(), x), 1)], octaves - 1, octaves - 1)
    lifted = combine(builder, [(x, 1 << MANTISSA)])
    shifted = builder.add(Binary("shift"), lifted, combine(builder, [(exponent, octaves)]))
    lo = 1 << MANTISSA - octaves
    hi = (1 << MANTISSA) - 1
    return combine(builder, [(shifted, 1)], lo=lo, hi=hi), exponent


def _to_float(codes: Array) -> Array:
    """Encode positive integers as an exponent followed by a mantissa without its leading one."""
    mantissa, exponent = np.frexp(np.maximum(codes, 0.5))
    return np.asarray((exponent + 2 * mantissa - 1) * 2 ** (MANTISSA - 1), np.int64)


def _from_float(codes: Array) -> Array:
    exponent, fraction = np.divmod(codes / 2 ** (MANTISSA - 1), 1)
    return np.asarray(
        np.where(exponent < 1, fraction, np.ldexp(1 + fraction, exponent.astype(int) - 1))
    )


def _by_distance(curve: Curve, origin: int, sign: int) -> Curve:
    return lambda codes: curve(origin + sign * _from_float(codes)[::sign])[::sign]


def _signed_float(codes: Array) -> Array:
    return np.asarray(np.sign(codes) * _to_float(np.abs(codes)))


def _by_signed_size(curve: Curve) -> Curve:
    return lambda codes: curve(np.sign(codes) * _from_float(np.abs(codes)))


def _float_codes(builder: Builder, size: Value) -> Value:
    """Build the integer nodes that compute `_to_float`."""
    mantissa, exponent = split_octaves(builder, size)
    half = 1 << MANTISSA - 1
    return combine(builder, [(exponent, half), (mantissa, 1)], -half)


def _signed_float_codes(builder: Builder, x: Value) -> Value:
    above, below = (_float_codes(builder, combine(builder, [(x, s)], lo=0)) for s in (1, -1))
    return combine(builder, [(above, 1), (below, -1)])


def tabulate(
    builder: Builder,
    x: Value,
    curve: Curve,
    checked: Array | None = None,
    tolerance: TableTolerance = DEFAULT_TOLERANCE,
) -> Value:
    """Add a table for `curve` of `x`, within `tolerance` at the codes `checked` or at all codes.

    A curve that is too steep for evenly spaced knots, such as a logarithm, gets knots in each
    octave of the distance from zero, or else from an end of the curve.
    """
    lo, hi = varying_span(curve, x.bounds.min, x.bounds.max)
    checked = spread_codes(lo, hi) if checked is None else distinct_codes(np.clip(checked, lo, hi))
    table, error = _fit(curve, lo, hi, checked, tolerance)
    pole = None
    fits_float = x.bounds.bits <= 61 - MANTISSA
    poles = [(0, 1), (lo, 1), (hi, -1)] if fits_float else []
    for origin, sign in poles:
        near, far = sorted(sign * (end - origin) for end in (lo, hi))
        large = not origin and len(table.entries) > 1 << DIRECT_BITS + 1
        if near >= 0 and (error or large):
            start, end = _to_float(np.array([near, far])).tolist()
            distances = _to_float(sign * (checked[::sign] - origin))
            floating, new_error = _fit(
                _by_distance(curve, origin, sign), start, end, distances, tolerance
            )
            if (new_error, 2 * len(floating.entries)) < (error, len(table.entries)):
                table = floating
                error = new_error
                pole = (origin, sign)
    both_sides = False
    if error and lo < 0 < hi and fits_float:
        start, end = _signed_float(np.array([lo, hi])).tolist()
        around, new_error = _fit(
            _by_signed_size(curve), start, end, _signed_float(checked), tolerance
        )
        both_sides = 4 * new_error < error
        if both_sides:
            table = around
            error = new_error
    first = int(checked[0])
    last = int(checked[-1])
    margin = max(2 * int(np.ptp(checked)), _MIN_MARGIN)
    if error and 4 * (last - first + 2 * margin) < hi - lo:  # the data use little of the range
        within = combine(builder, [(x, 1)], lo=first - margin, hi=last + margin)
        return tabulate(builder, within, curve, checked, tolerance)
    if both_sides:
        x = _signed_float_codes(builder, x)
    elif pole:
        origin, sign = pole
        x = _float_codes(builder, combine(builder, [(x, sign)], -sign * origin))
    return builder.add(table, x)


def thresholds(curve: Curve, lo: int, hi: int, limit: int) -> Array | None:
    """The codes at which a step function changes, by bisection. None if there are over `limit`."""
    points = spread_codes(lo, hi)
    while len(at := np.flatnonzero(np.diff(curve(points)))) <= limit:
        left = points[at]
        right = points[at + 1]
        if np.all(right - left == 1):
            return np.asarray(right)
        points = np.unique([*left, *(left + right) // 2, *right])
    return None
