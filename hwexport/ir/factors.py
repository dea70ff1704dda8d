"""The ways to split a loop evenly, which both targets search."""

import math
from functools import cache


@cache
def divisors(n: int) -> tuple[int, ...]:
    """In rising order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return tuple(sorted({*small, *(n // d for d in small)}))
