"""Plans a design whose ports may have a fixed width, which then limits its speed."""

from dataclasses import replace

from hwexport.errors import TargetError
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph
from hwexport.sim.ports import PORT_BITS
from hwexport.targets.hdl.dataflow.port_widths import element_shape
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.planner import plan_any


def sample_bits(graph: Graph, states: int = 0) -> list[int]:
    """For each input port and then each output port, the bits of one sample in `tdata`."""
    sides = (side[: len(side) - states] for side in (graph.inputs, graph.outputs))
    return [x.size * element_shape(x.bounds).width for side in sides for x in side]


def plan_with_ports(graph: Graph, request: Request) -> Design | Unrolled:
    if not request.port_bits:
        return plan_any(graph, request)
    bits = max(sample_bits(graph, len(request.states)))
    beats = ceil_div(bits, request.port_bits)
    interval = request.interval
    if interval is not None and interval < beats:
        asked = f"--ii {interval}" if request.fps is None else f"--fps {request.fps:g}"
        wider = [f", or --port-bits {n}" for n in PORT_BITS if n * interval >= bits][:1]
        raise TargetError(
            f"{asked} cannot be met: a sample has {bits:,} bits on its largest port, which are "
            f"{beats:,} beats of {request.port_bits} bits. Give --ii {beats}{''.join(wider)}."
        )
    design = plan_any(graph, request)
    if interval is None and isinstance(design, Design) and max(design.intervals.values()) < beats:
        return plan_any(graph, replace(request, ii=beats))  # faster layers would wait for the port
    return design
