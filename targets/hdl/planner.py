"""Finds the design for a request, or says what is short and what would work."""

import math
from collections import Counter
from dataclasses import replace
from difflib import get_close_matches

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.ir.sums import macs
from hwexport.targets.hdl.budget import USABLE
from hwexport.targets.hdl.designer import Design
from hwexport.targets.hdl.parts import larger_parts
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.search import MAX_MULTIPLIERS, Search
from hwexport.targets.hdl.stages.feedback import Feedback
from hwexport.wording import shortened

RESOURCE_NAMES = {"lut": "LUTs", "ff": "flip-flops", "dsp": "DSPs", "bram": "block RAMs"}
_ENDLESS = 10**9


def plan(graph: Graph, request: Request) -> Design:
    _check(graph, request)
    search, interval = Search(graph, request), request.interval
    if interval is not None:
        if cause := _obstacle(search, interval):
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


def _quoted(label: str) -> str:
    return repr(shortened(label))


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


def _obstacle(search: Search, interval: int) -> str | None:
    """Why there is no design for an interval."""
    request, tallest = search.request, search.tallest
    if interval < tallest.rows:
        source = search.graph.producers.get(tallest)
        name = _quoted(source.label) if source else "an input"
        clock = f" at {request.mhz:g} MHz" if request.fps else ""
        return f"{name} has {tallest.rows:,} position(s), which take a cycle each{clock}"
    if interval < search.quickest(interval):
        return _too_many_multipliers(search, interval)
    if (design := search.at(interval)).interval > interval:
        stage = max(design.network.stages, key=lambda stage: stage.cycles)
        if isinstance(stage, Feedback):
            return (
                f"{_quoted(stage.label)} takes {stage.turns:,} steps of {stage.period:,} cycles, "
                "since each has to wait for the one before"
            )
        return f"as the config has it, {_quoted(stage.label)} takes {stage.cycles:,} cycles"
    return None if search.fits(design) else _shortage(search, design)


def _nearest_interval(search: Search, interval: int) -> int:
    nearest = _fastest(search, interval + 1) if search.request.part else search.quickest(interval)
    while (search.request.overrides or search.loops) and search.at(nearest).interval > nearest:
        nearest = search.at(nearest).interval
    return nearest


def practical_interval(graph: Graph, request: Request) -> int:
    """The least at which the model can be built as stages."""
    _check(graph, request)
    search = Search(graph, request)
    return _nearest_interval(search, 1) if _obstacle(search, 1) else 1


def _speed_flag(request: Request, interval: int) -> str:
    """An interval in the terms that the user gave."""
    if request.fps is None:
        return f"--ii {interval}"
    rate = request.mhz * 1e6 / (interval + 0.5)
    unit = 10.0 ** (math.floor(math.log10(rate)) - len(str(interval)) - 1)
    return f"--fps {rate // unit * unit:.12g}"


def _fastest(search: Search, least: int = 1) -> int:
    if search.fits(search.at(interval := search.fastest(least))):
        return interval
    part = search.request.part
    assert part

    def smallest(**changes: object) -> tuple[Search, Design]:
        other = Search(search.given, replace(search.request, **changes))  # type: ignore[arg-type]
        return other, other.at(other.slowest)

    # Memories that found no block RAM show as LUTs, so blame what an endless part would use.
    _, natural = smallest(part=replace(part, lut=_ENDLESS, ff=_ENDLESS, bram=_ENDLESS))
    cause = _shortage(search, search.at(interval) if search.fits(natural) else natural)
    advice = "Use fewer --weight-bits or --bits, or a smaller --shape"
    for larger in larger_parts(part, natural.cost):
        if Search.fits(*smallest(part=larger)):
            advice = f"The nearest that works is --part {larger.name}, with no speed given"
            advice += ", and fewer --weight-bits or --bits would need less"
            break
    raise TargetError(f"The model does not fit {part.name} at any speed: {cause}. {advice}.")


def _for_latency(search: Search, interval: int, limit: int) -> Design:
    tried = search.for_latency(interval, limit)
    fitting = [design for design in tried if search.fits(design)]
    if soon := [design for design in fitting if design.latency <= limit]:
        return min(soon, key=search.price)
    best = min(fitting, key=lambda design: design.latency)
    if search.fits(tried[-1]):
        stages = sorted(best.network.stages, key=lambda stage: -stage.cycles - stage.latency)
        names = ", ".join(list(dict.fromkeys(_quoted(stage.label) for stage in stages))[:3])
        cause = f"the layers can be given no more lanes, and the longest are {names}"
    else:
        cause = f"to be quicker, {_shortage(search, tried[-1])}"
    raise TargetError(
        f"--latency {limit} cannot be met: {cause}. The nearest that works is "
        f"--latency {best.latency}."
    )


def _too_many_multipliers(search: Search, interval: int) -> str:
    work = sorted(search.nodes, key=macs, reverse=True)
    needs = ", ".join(
        f"{_quoted(n.label)} {-(-macs(n) // interval):,}" for n in work[:3] if macs(n)
    )
    limit = f"the limit of {MAX_MULTIPLIERS:,}"
    count, part = search.multipliers(search.uniform(interval)), search.request.part
    if part and (count <= MAX_MULTIPLIERS or 4 * part.dsp + part.lut < 4 * MAX_MULTIPLIERS):
        limit = f"the {part.dsp:,} DSPs and {part.lut:,} LUTs of {part.name} can hold"
    return f"it would take {count:,} multipliers ({needs}), more than {limit}"


def _shortage(search: Search, design: Design) -> str:
    """Each resource that is short, and who uses it."""
    part, notes, short = search.request.part, [], search.budget.short(design.cost)
    assert part
    for resource in short:
        users: Counter[str] = Counter()
        for stage in design.network.stages:
            users[stage.label] += round(getattr(search.budget.used(stage.cost), resource))
        most = ", ".join(f"{_quoted(name)} {n:,}" for name, n in users.most_common(3) if n)
        has = f"{getattr(part, resource):,}"
        has += f", of which {USABLE:.0%} can be planned on" if resource in ("lut", "ff") else ""
        notes.append(
            f"{users.total():,} {RESOURCE_NAMES[resource]} ({most}), and {part.name} has {has}"
        )
    hard = ("dsp", "bram") if short[0] == "lut" else ()  # what they cannot hold is in LUTs
    full = [r for r in hard if getattr(design.cost, r) > 0.9 * getattr(part, r) > 0]
    spent = " and ".join(
        f"{getattr(part, r):,} {RESOURCE_NAMES[r]}" for r in full if r not in short
    )
    return (f"with the part's {spent} spent, " if spent else "") + "it needs " + "; ".join(notes)
