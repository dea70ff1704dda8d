"""Finds the folded design for a request, or raises with the cause and a request that would work."""

import math
from dataclasses import replace
from difflib import get_close_matches

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.devices.parts import larger_parts
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.obstacles import obstacle, quoted, shortage
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.request import Request

_UNLIMITED = 10**9


def plan(graph: Graph, request: Request) -> Design:
    _check(graph, request)
    search = IntervalSearch(graph, request)
    interval = request.interval
    if interval is not None:
        if cause := obstacle(search, interval):
            asked = f"--ii {interval}" if request.fps is None else f"--fps {request.fps:g}"
            nearest = _speed_flag(request, _nearest_interval(search, interval))
            raise TargetError(
                f"{asked} cannot be met: {cause}. The nearest that works is {nearest}."
            )
    else:
        interval = _fastest(search) if request.part else search.default()
    if request.latency is None or search.at(interval).latency <= request.latency:
        return search.at(interval)
    return _for_latency(search, min(interval, search.slowest), request.latency)


def _check(graph: Graph, request: Request) -> None:
    names = sorted({name for node in graph.nodes for name in node.origin})
    for override in request.overrides:
        if not any(map(override.matches, graph.nodes)):
            near = get_close_matches(override.pattern, names, cutoff=0)
            raise InputError(
                f"The layer pattern {override.pattern!r} matches no node of the design. Names like "
                f"it are {near}; `hwexport inspect` lists them all."
            )
    if (part := request.part) and request.mhz > part.family.limit_mhz:
        raise TargetError(
            f"--clock {request.mhz:g} cannot be met: the block RAMs and DSPs of {part.name} stop "
            f"by {part.family.limit_mhz:g} MHz. The nearest that is likely to work is "
            f"--clock {int(request.fabric.top_mhz)}."
        )


def _nearest_interval(search: IntervalSearch, interval: int) -> int:
    nearest = (
        _fastest(search, interval + 1) if search.request.part else search.lower_bound(interval)
    )
    is_inexact = search.request.overrides or search.loops or search.states
    while is_inexact and search.at(nearest).interval > nearest:
        nearest = search.at(nearest).interval
    return nearest


def practical_interval(graph: Graph, request: Request) -> int:
    """The shortest interval at which the model can be built as a folded design."""
    _check(graph, request)
    search = IntervalSearch(graph, request)
    return _nearest_interval(search, 1) if obstacle(search, 1) else 1


def _speed_flag(request: Request, interval: int) -> str:
    """An interval as --ii or --fps, whichever the user gave."""
    if request.fps is None:
        return f"--ii {interval}"
    rate = request.mhz * 1e6 / (interval + 0.5)
    unit = 10.0 ** (math.floor(math.log10(rate)) - len(str(interval)) - 1)
    return f"--fps {rate // unit * unit:.12g}"


def _fastest(search: IntervalSearch, least: int = 1) -> int:
    interval = search.fastest(least)
    if search.fits(search.at(interval)):
        return interval
    part = search.request.part
    assert part

    def smallest(**changes: object) -> tuple[IntervalSearch, Design]:
        other = IntervalSearch(search.source_graph, replace(search.request, **changes))  # type: ignore[arg-type]
        return other, other.at(other.slowest)

    # Memories that get no block RAM show up as LUTs, so report what an unlimited part would use.
    _, natural = smallest(part=replace(part, lut=_UNLIMITED, ff=_UNLIMITED, bram=_UNLIMITED))
    cause = shortage(search, search.at(interval) if search.fits(natural) else natural)
    advice = "Use fewer --weight-bits or --bits, or a smaller --shape"
    for larger in larger_parts(part, natural.cost):
        if IntervalSearch.fits(*smallest(part=larger)):
            advice = f"The nearest that works is --part {larger.name}, with no speed given"
            advice += ", and fewer --weight-bits or --bits would need less"
            break
    raise TargetError(f"The model does not fit {part.name} at any speed: {cause}. {advice}.")


def _for_latency(search: IntervalSearch, interval: int, limit: int) -> Design:
    tried = search.for_latency(interval, limit)
    fitting = [design for design in tried if search.fits(design)]
    if soon := [design for design in fitting if design.latency <= limit]:
        return min(soon, key=search.price)
    best = min(fitting, key=lambda design: design.latency)
    if search.fits(tried[-1]):
        stages = sorted(best.network.stages, key=lambda stage: -stage.cycles - stage.latency)
        names = ", ".join(list(dict.fromkeys(quoted(stage.label) for stage in stages))[:3])
        cause = f"the layers can be given no more lanes, and the longest are {names}"
    else:
        cause = f"to be quicker, {shortage(search, tried[-1])}"
    raise TargetError(
        f"--latency {limit} cannot be met: {cause}. The nearest that works is "
        f"--latency {best.latency}."
    )
