"""Chooses between an unrolled and a folded design for a request."""

from dataclasses import replace

from hwexport.errors import InputError, TargetError
from hwexport.ir.cost import macs
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.obstacles import RESOURCE_NAMES
from hwexport.targets.hdl.explore.planner import plan, practical_interval
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled, unroll
from hwexport.targets.hdl.unrolled.size import MAX_OPERATIONS, operations

_MAX_LATENCY = 1000


def plan_any(graph: Graph, request: Request) -> Design | Unrolled:
    """Unroll for an interval of one, and fold otherwise.

    A model that is too large to unroll may still reach one sample a cycle as a folded design.
    """
    if request.plain and request.interval != 1:
        raise InputError("--interface plain has no tready, so it cannot stall. Give --ii 1 too.")
    if request.plain and request.overrides:
        raise InputError(
            "The config folds layers, and --interface plain needs them all unrolled. Leave out "
            "their lanes, multipliers, memories and ii."
        )
    if graph.has_parameters and (request.plain or request.resync):
        other = "--interface plain" if request.plain else "--resync"
        raise InputError(
            f"--reloadable holds the inputs back and counts their samples, so it cannot go with "
            f"{other}. Leave one out."
        )
    if request.interval != 1 or request.overrides or graph.has_parameters:
        return plan(graph, request)
    if (request.latency or 0) > _MAX_LATENCY:
        raise InputError(
            f"With --ii 1, --latency is the exact number of register stages, and at most "
            f"{_MAX_LATENCY:,}. Leave it out to get as many as the clock needs."
        )
    if (count := operations(graph)) > MAX_OPERATIONS:
        products = sum(map(macs, graph.nodes))
        cause = (
            f"the model has {count:,} operations ({products:,} MACs), and at most "
            f"{MAX_OPERATIONS:,} can be unrolled"
        )
    else:
        design = unroll(graph, request)
        part = request.part
        short = Budget(request.fabric.family, part).exceeded(design.cost)
        if not part or not short:
            return design
        needs = (
            f"{getattr(design.cost, r):,.0f} {RESOURCE_NAMES[r]}, "
            f"and {part.name} has {getattr(part, r):,}"
            for r in short
        )
        cause = f"unrolled, the model needs {'; '.join(needs)}"
    interval = practical_interval(graph, replace(request, latency=None))
    if interval == 1 and not (request.plain or request.latency):
        return plan(graph, request)
    without = " without --interface plain or --latency" if interval == 1 else ""
    asked = "--ii 1" if request.fps is None else f"--fps {request.fps:g}"
    raise TargetError(
        f"{asked} cannot be met: {cause}. "
        f"The smallest that is practical is --ii {interval}{without}."
    )
