"""Chooses the engine for a request with `--dram`, or says what would make the request work."""

import math
from collections.abc import Iterator

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.sizing import Sizer
from hwexport.targets.hdl.explore.planner import check_request, speed_flag
from hwexport.targets.hdl.explore.search import DEFAULT_MULTIPLIERS
from hwexport.targets.hdl.request import Request

_MAX_BYTES_PER_CYCLE = 128
_MAX_MEMORY_BYTES = 1 << 31
_NEARLY = 1.03
"""A smaller engine is preferred if it takes at most this many times the cycles."""


def _compute_cycles(engine: SharedEngine) -> int:
    """A lower bound on the interval."""
    return sum(mapping.cycles for mapping in engine.mappings.values())


def _weight_cycles(engine: SharedEngine, rate: float) -> float:
    """Another lower bound: the time to read every weight once."""
    words = sum(x.groups * x.group_words for x in engine.mappings.values())
    return words * engine.word_bits / 8 / rate


def _fastest(sizer: Sizer, rate: float, engines: list[SharedEngine]) -> SharedDesign:
    designs: list[SharedDesign] = []
    for engine in reversed(engines):
        if designs and _compute_cycles(engine) > _NEARLY * min(x.interval for x in designs):
            continue
        if isinstance(found := sizer.design(engine, rate), SharedDesign):
            designs.append(found)
    if not designs:
        part = sizer.request.part
        raise TargetError(
            f"The model does not fit {part.name if part else 'any part'}, even with --dram and the "
            f"smallest engine: {sizer.design(engines[0], rate)}. Use a larger part, fewer --bits "
            "or a smaller --shape."
        )
    least = min(x.interval for x in designs)
    return [x for x in designs if x.interval <= _NEARLY * least][-1]


def _meeting(sizer: Sizer, rate: float, cycles: int) -> Iterator[SharedDesign]:
    """The designs that are fast enough, the smallest first."""
    for engine in sizer.engines:
        if max(_compute_cycles(engine), _weight_cycles(engine, rate)) <= cycles:
            found = sizer.design(engine, rate)
            if isinstance(found, SharedDesign) and found.interval <= cycles:
                yield found


def _enough_bandwidth(sizer: Sizer, rate: float, cycles: int) -> float | None:
    """The least bandwidth that meets the speed, to two digits or about a tenth."""
    lo = rate
    hi = (sizer.request.dram_bits or 8 * _MAX_BYTES_PER_CYCLE) / 8
    if not next(_meeting(sizer, hi, cycles), None):
        return None
    while lo < (middle := float(f"{math.sqrt(lo * hi):.2g}")) < hi and hi > 1.1 * lo:
        lo, hi = (lo, middle) if next(_meeting(sizer, middle, cycles), None) else (middle, hi)
    return hi


def _refusal(sizer: Sizer, rate: float, cycles: int) -> TargetError:
    request = sizer.request
    nearest = _fastest(sizer, rate, sizer.engines)
    if cycles == request.latency:
        asked = f"--latency {cycles}"
        works = f"--latency {nearest.interval}"
    else:
        asked = f"--ii {cycles}" if request.fps is None else f"--fps {request.fps:g}"
        works = speed_flag(request, nearest.interval)
    if enough := _enough_bandwidth(sizer, rate, cycles):
        return TargetError(
            f"{asked} cannot be met with --dram {rate:g}: memory is the limit. It takes "
            f"--dram {enough:g}. At this bandwidth, the nearest that works is {works}."
        )
    if request.dram_bits and _weight_cycles(nearest.engine, request.dram_bits / 8) > cycles:
        return TargetError(
            f"{asked} cannot be met: memory is the limit, and this board's moves at most "
            f"{request.dram_bits // 8} bytes a cycle. The nearest that works is {works}."
        )
    return TargetError(
        f"{asked} cannot be met at any bandwidth: compute is the limit, with an engine of "
        f"{nearest.description}. The nearest that works is {works}."
    )


def plan_shared(graph: Graph, request: Request) -> SharedDesign | None:
    """None if the model has no layer for the engine, and so no use for external memory."""
    check_request(graph, request)
    sizer = Sizer(graph, request)
    rate = request.dram
    assert rate
    if not sizer.layers:
        return None
    if request.overrides:
        raise InputError(
            "With --dram the layers share one engine, so a config cannot choose their lanes, "
            "multipliers, memories or ii. Leave those out."
        )
    limits = [n for n in (request.interval, request.latency) if n is not None]
    if limits:
        design = next(_meeting(sizer, rate, min(limits)), None)
        if design is None:
            raise _refusal(sizer, rate, min(limits))
    elif request.part:
        design = _fastest(sizer, rate, sizer.engines)
    else:
        small = [x for x in sizer.engines if x.lanes * x.columns <= DEFAULT_MULTIPLIERS]
        design = _fastest(sizer, rate, small or sizer.engines[:1])
    if (size := design.program.memory_words * design.engine.word_bits // 8) > _MAX_MEMORY_BYTES:
        raise TargetError(f"The model needs {size >> 20:,} MiB of DRAM, and the limit is 2,048.")
    return design
