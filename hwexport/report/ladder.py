"""Plots a ladder's cost against its speed, on logarithmic axes, as an SVG file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hwexport.bundle.results import LadderResult, LadderStep
from hwexport.report.page import template
from hwexport.wording import shortened

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 780, 76, 440
_MARGIN = 0.1
"""The part of each axis that is kept free at either end, for the points' labels."""
_MAX_TICKS = 10
_LABEL_WIDTH = 62


class _Scale(NamedTuple):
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


class _Point(NamedTuple):
    x: float
    y: float
    step: LadderStep
    is_labelled: bool


def _scale(values: Sequence[float], start: float, end: float) -> _Scale:
    lo = math.log10(min(values))
    hi = math.log10(max(values))
    spare = max(_MARGIN * (hi - lo), (0.5 - (hi - lo)) / 2)
    return _Scale(lo - spare, hi + spare, start, end)


def _short(number: float) -> str:
    power = min(max(math.floor(math.log10(number) / 3 + 1e-9), 0), 3)
    return f"{number / 1000**power:.3g}{('', 'k', 'M', 'G')[power]}"


def plot(name: str, result: LadderResult) -> bytes:
    found = [(x.fps, max(x.cost, 1), x) for x in result.steps if x.fps and x.cost is not None]
    across = _scale([fps for fps, _, _ in found], _LEFT, _RIGHT)
    up = _scale([cost for _, cost, _ in found], _BOTTOM, _TOP)
    points: list[_Point] = []
    for fps, cost, step in found:
        x = across.place(fps)
        is_clear = all(abs(x - other.x) > _LABEL_WIDTH for other in points if other.is_labelled)
        points.append(_Point(x, up.place(cost), step, is_clear))
    text = template("ladder.svg").render(
        name=shortened("".join(x if x.isprintable() else "?" for x in name)),
        result=result,
        points=points,
        across=across,
        up=up,
    )
    return text.encode(errors="replace")
