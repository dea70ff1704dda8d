"""Chooses between a design that is unrolled as a whole and a folded one, for any request."""

from dataclasses import replace
from functools import cache

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.dataflow.port_widths import port_beats, sample_bits
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.planner import check_request, plan
from hwexport.targets.hdl.explore.search import MAX_BEAT_BITS
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled, unroll
from hwexport.targets.hdl.unrolled.size import MAX_OPERATIONS, least_unrolled_luts, operations

_MAX_LATENCY = 1000
_DEAD_LOGIC = 2
"""Even the low estimate can be this many times too high, if much of the logic is dead."""
_QUICK_OPERATIONS = 300
"""A model of so few is always unrolled for comparison, since that takes under a second."""
_NEARLY_UNROLLED = 2
"""Up to this interval, the unrolled design is always compared with the folded one."""


def _check(graph: Graph, request: Request) -> None:
    if graph.has_parameters and (request.plain or request.resync):
        other = "--interface plain" if request.plain else "--resync"
        raise InputError(
            f"--reloadable holds the inputs back and counts their samples, so it cannot go with "
            f"{other}. Leave one out."
        )
    if request.plain and (bits := max(sample_bits(graph, len(request.states)))) > MAX_BEAT_BITS:
        raise InputError(
            f"With --interface plain a sample is one beat, of at most {MAX_BEAT_BITS:,} bits, and "
            f"this model has one of {bits:,}. Use --interface axis."
        )
    if request.interval == 1 and (request.latency or 0) > _MAX_LATENCY:
        raise InputError(
            f"With --ii 1, --latency is the exact number of register stages, and at most "
            f"{_MAX_LATENCY:,}. Leave it out to get as many as the clock needs."
        )


def _can_unroll(graph: Graph, request: Request) -> bool:
    """Behind a serial link, a sample in one beat costs the link more than it could save."""
    if request.overrides or graph.has_parameters or (request.baud and request.interval != 1):
        return False
    is_one_beat = max(sample_bits(graph, len(request.states))) <= MAX_BEAT_BITS
    is_one_beat &= port_beats(graph, request) == 1
    return request.interval != 0 and is_one_beat and operations(graph) <= MAX_OPERATIONS


def _unrolled(graph: Graph, request: Request, budget: Budget) -> Unrolled | None:
    """The unrolled design, if it fits. With `--ii 1`, `--latency` is exact, and else a limit."""
    design = unroll(graph, request if request.interval == 1 else replace(request, latency=None))
    if request.latency and design.latency > request.latency:
        design = unroll(graph, request)
    return None if budget.exceeded(design.cost) else design


def _is_late(design: Unrolled, request: Request) -> bool:
    """Whether it misses the clock, for a short --latency, a state's cycle or a DSP's delay."""
    return design.pipeline.slowest > max(request.fabric.logic_ns, request.fabric.adder_delay(32))


def plan_any(graph: Graph, request: Request) -> Design | Unrolled:
    """The unrolled design meets every interval and latency, so it is a candidate for them all."""
    _check(graph, request)
    if request.interval is None:  # else an unrolled design may do, as it needs no block RAM
        check_request(graph, request)
    budget = Budget(request.fabric.family, request.part)
    if request.is_default or not _can_unroll(graph, request):
        return plan(graph, request)
    least = least_unrolled_luts(graph) if operations(graph) > _QUICK_OPERATIONS else 0
    if least > _DEAD_LOGIC * budget.limits.lut:
        return plan(graph, request)
    unrolled = cache(lambda: _unrolled(graph, request, budget))
    if request.interval == 1:
        return unrolled() or plan(graph, request)
    wants_fastest = request.interval is None and request.part is not None
    design = unrolled() if wants_fastest and least < budget.limits.lut else None
    if design and not _is_late(design, request):
        return design
    try:
        folded = plan(graph, request)
    except TargetError:
        if design := unrolled():
            return design
        raise
    area = budget.area(folded.cost)
    if wants_fastest or (folded.interval > _NEARLY_UNROLLED and area <= least):
        return folded
    design = unrolled()
    if design and budget.area(design.cost) < area and not _is_late(design, request):
        return design
    return folded
