"""Integer division helpers, with which the targets tile and unroll loops."""

import math
from functools import cache


def ceil_div(total: int, size: int) -> int:
    """How many parts of `size` it takes to hold `total`."""
    return -(-total // size)


@cache
def divisors(n: int) -> tuple[int, ...]:
    """All divisors of `n`, in ascending order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return tuple(sorted({*small, *(n // d for d in small)}))
