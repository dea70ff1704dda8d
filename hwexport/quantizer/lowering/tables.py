"""Functions of an integer, as tables that are no larger than their error allows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array, Builder, Value
from hwexport.ir.ops.pointwise import Binary, BitLength, Table
from hwexport.quantizer.lowering.rescale import combine

DIRECT_BITS = 10
"""Up to this width, every code gets an entry."""
MANTISSA = 18

_MAX_INDEX_BITS = 13
_PROBES = 1 << 16
_ROOM = 1 << 10

Curve = Callable[[Array], Array]
"""From codes, in rising order, to results that are not yet rounded."""


@dataclass(frozen=True)
class TableTolerance:
    """How far a table may lie from the true value."""

    steps: float = 1.25
    """Rounding the entries and the result takes one, and the rest is for the curvature."""
    share: float = 0
    """Of the value, if that allows more."""


DEFAULT_TOLERANCE = TableTolerance()


def probes(lo: int, hi: int) -> Array:
    """Codes from `lo` to `hi`: evenly spread, and ever closer towards zero."""
    near = np.geomspace(1, max(-lo, hi, 2), _PROBES // 8)
    points = np.rint(np.concatenate([np.linspace(lo, hi, min(hi - lo + 1, _PROBES)), near, -near]))
    return np.unique(np.clip(points, lo, hi).astype(np.int64))


def live_span(curve: Curve, lo: int, hi: int) -> tuple[int, int]:
    """The ends of a function that levels off need no entries."""
    points = probes(lo, hi)
    changes = np.flatnonzero(np.diff(np.floor(curve(points) + 0.5)))
    return (int(points[changes[0]]), int(points[changes[-1] + 1])) if changes.size else (lo, lo)


def _fit(
    curve: Curve, lo: int, hi: int, judged: Array, tolerance: TableTolerance
) -> tuple[Table, float]:
    """The smallest table that is near enough at the codes `judged`, or else the largest."""
    span = (hi - lo).bit_length()
    exact_values = curve(judged)
    allowed = np.maximum(tolerance.steps, tolerance.share * np.abs(exact_values))
    finest = min(max(span - _MAX_INDEX_BITS, 0), 30)
    for shift in range(min(span - 4, 30) if span > DIRECT_BITS else 0, finest - 1, -1):
        start = lo >> shift << shift  # then the index is a slice of the operand's bits
        knots = np.arange(start, hi + (1 << shift), 1 << shift)
        table = Table(np.floor(curve(knots) + 0.5).astype(np.int64), start, shift)
        errors = np.abs(table.evaluate(judged) - exact_values) / allowed
        if errors.max() <= 1:
            return table, 0
    return table, float(np.square(errors).mean())


def split_octaves(builder: Builder, x: Value, octaves: int = 1) -> tuple[Value, Value]:
    """m and n, where x = m * 2^(octaves * n - MANTISSA) and m has its top `octaves` bits in use."""
    exponent = combine(builder, [(builder.add(BitLength(), x), 1)], octaves - 1, octaves - 1)
    lifted = combine(builder, [(x, 1 << MANTISSA)])
    shifted = builder.add(Binary("shift"), lifted, combine(builder, [(exponent, octaves)]))
    lo = 1 << MANTISSA - octaves
    hi = (1 << MANTISSA) - 1
    return combine(builder, [(shifted, 1)], lo=lo, hi=hi), exponent


def _to_float(codes: Array) -> Array:
    """Positive codes as an exponent, followed by a mantissa without its leading one."""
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
    """`_to_float` in the graph."""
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
    judged: Array | None = None,
    tolerance: TableTolerance = DEFAULT_TOLERANCE,
) -> Value:
    """Look `x` up, to within `tolerance` at the codes `judged`, or at all codes.

    A curve that is too steep for even knots, as a logarithm is, gets some in each octave of the
    distance from zero, or else from an end of the curve.
    """
    lo, hi = live_span(curve, x.bounds.min, x.bounds.max)
    judged = probes(lo, hi) if judged is None else np.unique(np.clip(judged, lo, hi))
    table, error = _fit(curve, lo, hi, judged, tolerance)
    pole = None
    for origin, sign in ((0, 1), (lo, 1), (hi, -1)) if x.bounds.bits <= 61 - MANTISSA else ():
        near, far = sorted(sign * (end - origin) for end in (lo, hi))
        large = not origin and len(table.entries) > 1 << DIRECT_BITS + 1
        if near >= 0 and (error or large):
            ends = map(int, _to_float(np.array([near, far])))
            distances = _to_float(sign * (judged[::sign] - origin))
            floating, its_error = _fit(
                _by_distance(curve, origin, sign), next(ends), next(ends), distances, tolerance
            )
            if (its_error, 2 * len(floating.entries)) < (error, len(table.entries)):
                table = floating
                error = its_error
                pole = (origin, sign)
    both_sides = False
    if error and lo < 0 < hi and x.bounds.bits <= 61 - MANTISSA:
        start, end = _signed_float(np.array([lo, hi])).tolist()
        around, its_error = _fit(
            _by_signed_size(curve), start, end, _signed_float(judged), tolerance
        )
        if both_sides := 4 * its_error < error:
            table = around
            error = its_error
    first = int(judged[0])
    last = int(judged[-1])
    margin = max(2 * int(np.ptp(judged)), _ROOM)
    if error and 4 * (last - first + 2 * margin) < hi - lo:  # an integer uses little of its type
        within = combine(builder, [(x, 1)], lo=first - margin, hi=last + margin)
        return tabulate(builder, within, curve, judged, tolerance)
    if both_sides:
        x = _signed_float_codes(builder, x)
    elif pole:
        origin, sign = pole
        x = _float_codes(builder, combine(builder, [(x, sign)], -sign * origin))
    return builder.add(table, x)


def jumps(curve: Curve, lo: int, hi: int, most: int) -> Array | None:
    """The codes at which a staircase takes a new value, unless there are more than `most`."""
    points = probes(lo, hi)
    while len(at := np.flatnonzero(np.diff(curve(points)))) <= most:
        left = points[at]
        right = points[at + 1]
        if np.all(right - left == 1):
            return np.asarray(right)
        points = np.unique([*left, *(left + right) // 2, *right])
    return None
