"""Plots a ladder's cost against its speed, on logarithmic axes, as an SVG file."""

from typing import NamedTuple

from hwexport.bundle.results import LadderResult, LadderStep
from hwexport.report.page import template
from hwexport.report.scales import log_scale
from hwexport.wording import shortened

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 780, 76, 440
_LABEL_WIDTH = 62


class _Point(NamedTuple):
    x: float
    y: float
    step: LadderStep
    is_labelled: bool


def plot(name: str, result: LadderResult) -> bytes:
    found = [(x.fps, max(x.cost, 1), x) for x in result.steps if x.fps and x.cost is not None]
    across = log_scale([fps for fps, _, _ in found], _LEFT, _RIGHT)
    up = log_scale([cost for _, cost, _ in found], _BOTTOM, _TOP)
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
