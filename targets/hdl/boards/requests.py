"""What `--board` implies for a request: the part, the clock, and the rate of the link."""

from dataclasses import replace

from hwexport.errors import InputError
from hwexport.targets.hdl.boards.catalog import Board, Sdram, SerialBoard, ZynqBoard, find_board
from hwexport.targets.hdl.boards.flows import clock_setting
from hwexport.targets.hdl.boards.protocol import choose_baud
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.request import Request

MAX_DMA_BITS = 1024
_SDRAM_MHZ = 25, 75


def _with_link(request: Request, board: SerialBoard, baud: int | None) -> Request:
    if request.resync:
        raise InputError(
            f"The serial link of the {board.title} has frames of its own, and loses no beat. Leave "
            "--resync out."
        )
    if request.dram and not _SDRAM_MHZ[0] <= request.mhz <= _SDRAM_MHZ[1]:
        raise InputError(
            f"The SDRAM of the {board.title} runs on the design's clock, which must be from "
            f"{_SDRAM_MHZ[0]} to {_SDRAM_MHZ[1]} MHz. Change --clock, or leave it out."
        )
    mhz, _ = clock_setting(board, request.mhz, needs_pll=bool(request.dram))
    return replace(request, clock=mhz, baud=choose_baud(mhz, board.baud, baud))


def _check_dma(request: Request, board: ZynqBoard, baud: int | None) -> None:
    if baud is not None:
        raise InputError(f"The {board.title} has no serial link. Leave --baud out.")
    if request.resync == "tuser":
        raise InputError("AXI DMA drives no tuser. Give --resync tlast, or none.")
    if (request.port_bits or 0) > MAX_DMA_BITS:
        raise InputError(f"AXI DMA takes at most --port-bits {MAX_DMA_BITS}.")


def _with_memory(request: Request, board: Board) -> Request:
    assert request.dram
    if (memory := board.memory) is None:
        raise InputError(f"The {board.title} has no DRAM that a core can use. Leave --dram out.")
    most = memory.data_bits // 8 * (1 if isinstance(memory, Sdram) else 2)
    if request.dram > most:
        raise InputError(
            f"The DRAM of the {board.title} moves at most {most} bytes a cycle. Give --dram "
            f"{memory.bytes_per_cycle:g}, or leave it out."
        )
    clock = request.clock or (memory.mhz if isinstance(memory, Sdram) else None)
    return replace(request, dram_bits=memory.data_bits, clock=clock)


def for_board(request: Request, name: str, baud: int | None) -> Request:
    board = find_board(name)
    if request.part:
        raise InputError(f"--board {name} implies its part, {board.part}. Leave --part out.")
    if request.plain:
        raise InputError("A board has to stall the core, which --interface plain cannot do.")
    if request.dram:
        request = _with_memory(request, board)
    clock = request.clock or board.mhz
    request = replace(request, board=name.strip().lower(), part=find_part(board.part), clock=clock)
    if isinstance(board, SerialBoard):
        return _with_link(request, board, baud)
    _check_dma(request, board, baud)
    return request
