"""Finds the folded design for a request, or raises with the cause and a request that would work."""

import math
from dataclasses import replace
from difflib import get_close_matches

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.devices.parts import larger_parts
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.obstacles import dram_advice, obstacle, quoted, shortage
from hwexport.targets.hdl.explore.search import (
    MAX_BEAT_BITS,
    IntervalSearch,
    least_good,
    widest_stream,
)
from hwexport.targets.hdl.request import Request

_UNLIMITED = 10**9


def plan(graph: Graph, request: Request) -> Design:
    check_request(graph, request)
    search = IntervalSearch(graph, request)
    interval = request.interval
    if interval is None:
        interval = _fastest(search) if request.part else _buildable(search, search.default())
    elif cause := obstacle(search, interval):
        nearest = _nearest_interval(search)
        if nearest > interval:
            raise TargetError(
                f"{speed_asked(request)} cannot be met: {cause}. The nearest that works is "
                f"{speed_flag(request, nearest)}."
            )
        interval = nearest  # a looser request never fails where a tighter one works
    design = search.at(interval) if request.interval is None else search.cheapest(interval)
    if request.latency is None or design.latency <= request.latency:
        return design
    return _for_latency(search, min(interval, search.slowest), request.latency)


def check_request(graph: Graph, request: Request) -> None:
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


def _buildable(search: IntervalSearch, interval: int) -> int:
    """The least interval, from this one on, at which no beat is too wide to be written."""

    def is_writable(ii: int) -> bool:
        return widest_stream(search.sketch(search.uniform(ii)))[1] <= MAX_BEAT_BITS

    if is_writable(interval):
        return interval
    return least_good(is_writable, interval, max(search.slowest, interval), 0.02)


def _nearest_interval(search: IntervalSearch) -> int:
    """The shortest interval that works, to within a few percent."""
    nearest = _fastest(search) if search.request.part else _buildable(search, search.lower_bound())
    if search.request.overrides:  # a sketch finds a slow layer without solving any adder graph
        stages = search.sketch(search.uniform(nearest)).stages
        nearest = max([nearest, *(stage.cycles for stage in stages)])
    is_inexact = search.request.overrides or search.loops or search.states
    while is_inexact and search.at(nearest).interval > nearest:
        nearest = search.at(nearest).interval
    return nearest


def speed_asked(request: Request) -> str:
    return f"--ii {request.ii}" if request.fps is None else f"--fps {request.fps:g}"


def speed_flag(request: Request, interval: int) -> str:
    """An interval as --ii or --fps, whichever the user gave."""
    if request.fps is None:
        return f"--ii {interval}"
    rate = request.mhz * 1e6 / (interval + 0.5)
    unit = 10.0 ** (math.floor(math.log10(rate)) - len(str(interval)) - 1)
    return f"--fps {rate // unit * unit:.12g}"


def _fastest(search: IntervalSearch) -> int:
    interval = search.fastest()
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
    raise TargetError(
        f"The model does not fit {part.name} at any speed: {cause}. {advice}.{dram_advice(search)}"
    )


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
