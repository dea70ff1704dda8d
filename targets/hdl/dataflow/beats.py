"""Chooses how a tensor is cut into beats, so that it passes in a given number of cycles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hwexport.ir.factors import ceil_div, divisors

_FEW_LANES = 8


class BeatShape(NamedTuple):
    """A stream's `channels` and `lanes`.

    If a beat holds several rows of the tensor, `channels` is the size of a line: one or more of the
    tensor's last axes. A line is ragged if the lanes do not divide it.
    """

    channels: int
    lanes: int


def round_count(least: int) -> int:
    """The next number that is a power of two times 1, 3 or 5.

    Adapters between such widths are small, since their common multiples are.
    """
    return min(odd << (ceil_div(least, odd) - 1).bit_length() for odd in (1, 3, 5))


def even_count(length: int, least: int) -> int:
    """The least divisor of `length` from `least` on."""
    return next((n for n in divisors(length) if n >= least), length)


def count_per_beat(length: int, beats: int, unit: int) -> int:
    """How many of `length` items, of `unit` elements each, go in each of at most `beats` beats."""
    least = ceil_div(length, beats)
    even = even_count(length, least)
    ragged = round_count(least)
    return even if even <= (ragged if unit > 1 else max(2 * ragged, _FEW_LANES)) else ragged


def beat_shape(shape: Sequence[int], ii: int) -> BeatShape:
    """Cuts the innermost axis that can be cut. Those inside it go into a beat whole."""
    shape = shape or (1,)
    axis = max(n for n in range(len(shape)) if math.prod(shape[:n]) <= ii)
    unit = math.prod(shape[axis + 1 :])
    count = count_per_beat(shape[axis], ii // math.prod(shape[:axis]), unit)
    return BeatShape(shape[axis] * unit, count * unit)
