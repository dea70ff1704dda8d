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


def even_runs(count: int, longest: int) -> list[range]:
    """`range(count)` in the fewest runs of at most `longest`, as even as can be, longer first."""
    runs = ceil_div(count, longest)
    length, longer = divmod(count, runs)
    ends = [n * length + min(n, longer) for n in range(runs + 1)]
    return list(map(range, ends, ends[1:]))
