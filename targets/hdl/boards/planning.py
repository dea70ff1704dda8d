"""Plans a core for a board: in the room that the rest leaves, and as fast as its link."""

from contextlib import suppress
from dataclasses import replace

from hwexport.errors import InputError, TargetError
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph
from hwexport.targets.hdl.boards import protocol
from hwexport.targets.hdl.boards.catalog import Board, ZynqBoard
from hwexport.targets.hdl.boards.requests import MAX_DMA_BITS
from hwexport.targets.hdl.dataflow.port_widths import sample_bits
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.parts import Part
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.port_planning import plan_with_ports
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled

_MAX_DMA_PORTS = 16
"""One SmartConnect has so many interfaces."""
_MAX_DMA_BYTES = (1 << 26) - 1

# Allowances for the design around the core: a fixed part, and a part for each port.
_LINK = Cost(lut=500, ff=200), Cost(lut=100, ff=60, bram=1)
_DMA = Cost(lut=2000, ff=3000), Cost(lut=2500, ff=3500, bram=6)


def _port_count(graph: Graph, request: Request) -> int:
    """A reloadable core has two more, for its weights and their checksum."""
    return len(sample_bits(graph, len(request.states))) + 2 * graph.has_parameters


def _check_ports(graph: Graph, request: Request, board: Board) -> None:
    count = _port_count(graph, request)
    most = _MAX_DMA_PORTS if isinstance(board, ZynqBoard) else protocol.MAX_PORTS
    if count > most:
        raise InputError(
            f"The model has {count} ports, and a design for the {board.title} at most {most}. "
            "Leave some out with --outputs or --const."
        )
    if (
        isinstance(board, ZynqBoard)
        and max(sample_bits(graph, len(request.states))) > 8 * _MAX_DMA_BYTES
    ):
        raise InputError("AXI DMA moves less than 64 MiB at a time, and a port's sample is larger.")


def _room(graph: Graph, request: Request, board: Board) -> Part:
    part = request.part
    assert part
    fixed, each = _DMA if isinstance(board, ZynqBoard) else _LINK
    used = fixed + each * _port_count(graph, request)
    if request.interval == 1 and request.baud:  # the link gathers a whole sample
        used += Cost(ff=sum(sample_bits(graph, len(request.states))))
    left = part.capacity - used - Cost(lut=used.ff * part.family.cells_per_ff)
    if min(left.lut, left.ff) < 1 or left.bram < 0:
        raise TargetError(
            f"The buffers for the model's ports alone do not fit the {board.title}. Use a larger "
            "board, or leave ports out with --outputs or --const."
        )
    name = f"the room for a core on the {board.title}"
    return replace(part, name=name, lut=int(left.lut), ff=int(left.ff), bram=int(left.bram))


def with_dma_width(graph: Graph, request: Request, board: ZynqBoard) -> Request:
    """Unless it is given, the ports' width is the processor's, or what the speed needs."""
    bits = board.port_bits
    while request.interval and bits * request.interval < max(
        sample_bits(graph, len(request.states))
    ):
        bits *= 2
    return replace(request, port_bits=request.port_bits or min(bits, MAX_DMA_BITS))


def plan_for_board(graph: Graph, request: Request, board: Board) -> Design | Unrolled:
    """With no speed given, a core behind a serial link is the cheapest that keeps up with it."""
    _check_ports(graph, request, board)
    request = replace(request, part=_room(graph, request, board))
    if request.baud and request.interval is None:
        line_bits = (
            sum(ceil_div(bits, 8) for bits in sample_bits(graph, len(request.states)))
            * protocol.BITS_PER_BYTE
        )
        cycles = line_bits * protocol.divisor(request.mhz, request.baud)
        with suppress(TargetError):  # then the fastest that fits is the nearest to it
            return plan_with_ports(graph, replace(request, ii=cycles))
    return plan_with_ports(graph, request)
