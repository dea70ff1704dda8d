"""Chooses between a design that is unrolled as a whole and a folded one, for any request."""

from dataclasses import replace

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.dataflow.port_widths import port_beats, sample_bits
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.planner import check_request, plan
from hwexport.targets.hdl.explore.search import MAX_BEAT_BITS
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled, unroll
from hwexport.targets.hdl.unrolled.size import MAX_OPERATIONS, least_luts, operations

_MAX_LATENCY = 1000
_NEARLY_UNROLLED = 2
"""Up to this interval, the unrolled design is always compared with the folded one."""


def _check(graph: Graph, request: Request) -> None:
    if graph.has_parameters and (request.plain or request.resync):
        other = "--interface plain" if request.plain else "--resync"
        raise InputError(
            f"--reloadable holds the inputs back and counts their samples, so it cannot go with "
            f"{other}. Leave one out."
        )
    if request.plain and (bits := max(sample_bits(graph))) > MAX_BEAT_BITS:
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
    is_one_beat = max(sample_bits(graph)) <= MAX_BEAT_BITS
    is_one_beat &= port_beats(graph, request.port_bits) == 1
    return request.interval != 0 and is_one_beat and operations(graph) <= MAX_OPERATIONS


def _unrolled(graph: Graph, request: Request, budget: Budget) -> Unrolled | None:
    """The unrolled design, if it fits. With `--ii 1`, `--latency` is exact, and else a limit."""
    design = unroll(graph, request if request.interval == 1 else replace(request, latency=None))
    if request.latency and design.latency > request.latency:
        design = unroll(graph, request)
    return None if budget.exceeded(design.cost) else design


def plan_any(graph: Graph, request: Request) -> Design | Unrolled:
    """The unrolled design meets every interval and latency, so it is a candidate for them all."""
    _check(graph, request)
    budget = Budget(request.fabric.family, request.part)
    is_default = not (request.interval or request.part or request.latency)
    if is_default or not _can_unroll(graph, request):
        return plan(graph, request)
    least = sum(least_luts(graph, node) for node in graph.nodes)
    if least > 2 * budget.limits.lut:
        return plan(graph, request)
    wants_fastest = request.interval is None and request.part is not None
    if request.interval == 1 or (wants_fastest and least < budget.limits.lut):
        if request.interval != 1:
            check_request(graph, request)
        return _unrolled(graph, request, budget) or plan(graph, request)
    check_request(graph, request)
    try:
        folded = plan(graph, request)
    except TargetError:
        if design := _unrolled(graph, request, budget):
            return design
        raise
    area = budget.area(folded.cost)
    if folded.interval > _NEARLY_UNROLLED and area <= least:
        return folded
    design = _unrolled(graph, request, budget)
    if design is None or budget.area(design.cost) >= area:
        return folded
    # A design that meets the latency at the clock is worth more than a smaller one that does not.
    is_late = design.pipeline.slowest > request.fabric.logic_ns
    return folded if is_late and request.latency else design
