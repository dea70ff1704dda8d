"""Finds where rising functions cross thresholds, for many thresholds at once."""

from collections.abc import Callable

import numpy as np

from hwexport.ir.graph import Array

_INFINITY = int(np.array(np.inf).view(np.int64))


def first_true(holds: Callable[[Array], Array], lo: Array, hi: Array) -> Array:
    """The least integers from `lo` to `hi` at which a rising predicate holds, or else `hi + 1`."""
    end = hi + 1
    while np.any(lo < end):
        middle = np.minimum((lo >> 1) + (end >> 1) + (lo & end & 1), hi)
        passed = holds(middle)
        lo, end = np.where(passed, lo, middle + 1), np.where(passed, middle, end)
    return end


def _float_at(rank: Array) -> Array:
    """Doubles in rising order. The bits of a positive double rise with its value."""
    return np.asarray(np.copysign(np.abs(rank).view(np.float64), rank))


def preimage(function: Callable[[Array], Array], thresholds: Array) -> Array:
    """The doubles `b` such that `function(x) > thresholds` exactly where `x > b`."""
    last = np.full(thresholds.shape, _INFINITY)
    with np.errstate(all="ignore"):
        first = first_true(lambda rank: function(_float_at(rank)) > thresholds, 1 - last, last)
    return _float_at(first - 1)
