"""Plans a design whose ports may have a fixed width, which then limits its speed."""

from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Graph
from hwexport.sim.ports import PORT_BITS
from hwexport.targets.hdl.dataflow.port_widths import port_beats, sample_bits
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.planner import speed_asked
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.planner import plan_any


def plan_with_ports(graph: Graph, request: Request) -> Design | Unrolled:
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
