"""Constants as sums and differences of powers of two."""

from collections.abc import Iterator

import numpy as np

from hwexport.ir.graph import Array


def digits(value: int, compact: bool = False) -> Iterator[tuple[int, int]]:
    """The fewest places and signs of powers of two that add up to `value`."""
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


def digit_counts(values: Array) -> Array:
    size = np.abs(values).astype(np.uint64)
    half = size >> np.uint64(1)
    return np.asarray(np.bitwise_count((size + half) ^ half), int)
