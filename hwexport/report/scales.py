"""A logarithmic axis of a plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MARGIN = 0.1
"""The part of each axis that is kept free at either end, for the points' labels."""
_MAX_TICKS = 10


class LogScale(NamedTuple):
    """Maps the logarithms from `lo` to `hi` to the pixels from `start` to `end`."""

    lo: float
    hi: float
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (math.log10(value) - self.lo) / (self.hi - self.lo)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        decades = range(math.floor(self.lo), math.ceil(self.hi) + 1)
        for leads in range(1, 10), (1, 2, 5), (1,):
            values = [lead * 10.0**n for n in decades for lead in leads]
            values = [x for x in values if self.lo <= math.log10(x) <= self.hi]
            if len(values) <= _MAX_TICKS:
                break
        return [(self.place(x), _short(x)) for x in values]


def log_scale(values: Sequence[float], start: float, end: float) -> LogScale:
    lo = math.log10(min(values))
    hi = math.log10(max(values))
    spare = max(_MARGIN * (hi - lo), (0.5 - (hi - lo)) / 2)
    return LogScale(lo - spare, hi + spare, start, end)


def _short(number: float) -> str:
    power = min(max(math.floor(math.log10(number) / 3 + 1e-9), 0), 3)
    return f"{number / 1000**power:.3g}{('', 'k', 'M', 'G')[power]}"
