"""Plans a design whose ports may have a fixed width, which then limits its speed."""

from contextlib import suppress

import numpy as np

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.ir.ops.reductions import Conv
from hwexport.sim.ports import PORT_BITS
from hwexport.targets.hdl.chip_planning import plan_any
from hwexport.targets.hdl.dataflow.port_widths import port_beats, sample_bits
from hwexport.targets.hdl.devices.parts import Part
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.dram.planner import plan_shared
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.planner import speed_asked
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled


def outweighs(graph: Graph, part: Part) -> bool:
    """Whether the weights alone are more than all the part's block RAMs and LUTs could hold."""
    convs = (node.op for node in graph.nodes if isinstance(node.op, Conv))
    bits = sum(np.log2(2.0 * np.abs(op.weights, dtype=np.float32) + 1).sum() for op in convs)
    family = part.family
    return bool(bits > part.bram * family.block_kbit * 1024 + (part.lut << family.lut_inputs))


def _may_fit(graph: Graph, request: Request) -> bool:
    """One design is much quicker to try than a refusal, which searches for the nearest request."""
    search = IntervalSearch(graph, request)
    interval = request.interval or search.slowest
    return interval >= search.lower_bound() and search.fits(search.at(interval))


def plan_with_ports(graph: Graph, request: Request) -> Design | Unrolled | SharedDesign:
    """With `--dram` and a part, a model stays on chip if it fits there at the asked speed."""
    if request.dram and graph.has_parameters:
        raise InputError(
            "--dram sizes its engine for the values of these weights, so it cannot go with "
            "--reloadable. Leave one out."
        )
    if request.dram and request.states:
        raise InputError(
            "The shared engine of --dram keeps nothing between samples, so it cannot go with "
            "--state or --continuous. Leave one out."
        )
    if not request.dram or request.plain or request.interval == 1:
        return _on_chip(graph, request)
    if request.part and not outweighs(graph, request.part) and _may_fit(graph, request):
        with suppress(TargetError):
            return _on_chip(graph, request)
    return plan_shared(graph, request) or _on_chip(graph, request)


def _on_chip(graph: Graph, request: Request) -> Design | Unrolled:
    if not request.port_bits:
        return plan_any(graph, request)
    bits = max(sample_bits(graph, len(request.states)))
    beats = port_beats(graph, request)
    interval = request.interval
    if request.plain and beats > 1:
        raise InputError(
            f"With --interface plain a sample is one beat, and it has {bits:,} bits on its largest "
            "port. Give more --port-bits, or none."
        )
    if interval is not None and interval < beats:
        asked = speed_asked(request)
        wider = [f", or --port-bits {n}" for n in PORT_BITS if n * interval >= bits][:1]
        raise TargetError(
            f"{asked} cannot be met: a sample has {bits:,} bits on its largest port, which are "
            f"{beats:,} beats of {request.port_bits} bits. Give --ii {beats}{''.join(wider)}."
        )
    return plan_any(graph, request)
