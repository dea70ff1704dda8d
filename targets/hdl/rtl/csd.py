"""Canonical signed digits (CSD): a constant as the fewest signed powers of two."""

from collections.abc import Iterator

import numpy as np

from hwexport.ir.graph import Array


def csd_digits(value: int, compact: bool = False) -> Iterator[tuple[int, int]]:
    """The position and sign of each nonzero digit. `compact` writes 3 as 2 + 1, not as 4 - 1."""
    place = 0
    while value:
        if value & 1:
            sign = 2 - value % 4
            if compact and value % 16 in (3, 13):
                sign = -sign
            yield place, sign
            value -= sign
        value >>= 1
        place += 1


def csd_digit_count(value: int) -> int:
    return (3 * abs(value) ^ abs(value)).bit_count()


def csd_digit_counts(values: Array) -> Array:
    """The number of nonzero canonical signed digits of each value."""
    size = np.abs(values).astype(np.uint64)
    half = size >> np.uint64(1)
    return np.asarray(np.bitwise_count((size + half) ^ half), int)
