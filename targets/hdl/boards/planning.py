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
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.port_planning import plan_with_ports
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.size import MAX_OPERATIONS, operations

_MAX_DMA_PORTS = 16
"""One SmartConnect has so many interfaces."""
_MAX_DMA_BYTES = (1 << 26) - 1
_MODEST_SHARE = 1 / 3

# Allowances for the design around the core: a fixed part, and a part for each port.
_LINK = Cost(lut=500, ff=200), Cost(lut=100, ff=60, bram=1)
_DMA = Cost(lut=2000, ff=3000), Cost(lut=2500, ff=3500, bram=6)
_SDRAM = Cost(lut=2400, ff=1000, bram=2)
"""The controller, and the loader with its two buffers."""
_MEMORY_PORT = Cost(lut=1500, ff=2000)
"""A SmartConnect, and a GPIO for the base address."""


def _port_count(graph: Graph, request: Request) -> int:
    """A reloadable core has two more, for its weights and their checksum."""
    return len(sample_bits(graph, len(request.states))) + 2 * graph.has_parameters


def _check_ports(graph: Graph, request: Request, board: Board) -> None:
    count = _port_count(graph, request)
    most = _MAX_DMA_PORTS if isinstance(board, ZynqBoard) else protocol.MAX_PORTS
    most -= bool(request.dram)  # for the GPIO, or the loader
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
    if request.dram:
        used += _MEMORY_PORT if isinstance(board, ZynqBoard) else _SDRAM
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


def check_memory_size(size_bytes: int, board: Board) -> None:
    if board.memory and size_bytes > board.memory.size_bytes:
        raise TargetError(
            f"The model needs {size_bytes / 2**20:,.1f} MiB of DRAM, and the {board.title} has "
            f"{board.memory.size_bytes >> 20} MiB for it. Use fewer bits, or a larger board."
        )


def with_dma_width(graph: Graph, request: Request, board: ZynqBoard) -> Request:
    """Unless it is given, the ports' width is the processor's, or what the speed needs."""
    bits = board.port_bits
    while request.interval and bits * request.interval < max(
        sample_bits(graph, len(request.states))
    ):
        bits *= 2
    return replace(request, port_bits=request.port_bits or min(bits, MAX_DMA_BITS))


def plan_for_board(
    graph: Graph, request: Request, board: Board
) -> Design | Unrolled | SharedDesign:
    """With no speed given, a core behind a serial link is the cheapest that keeps up with it.

    With DRAM, a sample is sent and then computed, so speed always helps. The line still takes most
    of the time, so the core is the fastest in a share of the LUTs, which keeps its build short.
    """
    _check_ports(graph, request, board)
    try:
        return _plan_in_room(graph, request, board)
    except TargetError:
        is_looser = (request.interval or 0) > 1 and operations(graph) <= MAX_OPERATIONS
        if request.baud and is_looser:  # only --ii 1 unrolls behind a serial link
            with suppress(InputError, TargetError):
                return _plan_in_room(graph, replace(request, ii=1, fps=None), board)
        raise


def _plan_in_room(graph: Graph, request: Request, board: Board) -> Design | Unrolled | SharedDesign:
    room = _room(graph, request, board)
    request = replace(request, part=room)
    if request.baud and request.dram and request.interval is None and request.latency is None:
        with suppress(TargetError):
            modest = replace(room, lut=int(room.lut * _MODEST_SHARE))
            return plan_with_ports(graph, replace(request, part=modest))
    elif request.baud and request.interval is None and not request.dram:
        sizes = sample_bits(graph, len(request.states))
        line_bits = sum(ceil_div(bits, 8) for bits in sizes) * protocol.BITS_PER_BYTE
        cycles = line_bits * protocol.divisor(request.mhz, request.baud)
        with suppress(TargetError):  # then the fastest that fits is the nearest to it
            return plan_with_ports(graph, replace(request, ii=cycles))
    return plan_with_ports(graph, request)
