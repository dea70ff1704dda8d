"""What a manifest says of its board, and where the board's files lie in the export."""

import shlex

from hwexport.errors import InputError
from hwexport.targets.hdl.boards.catalog import Board, SerialBoard, find_board
from hwexport.targets.hdl.boards.flows import flow_of
from hwexport.targets.hdl.figures import LinkFigures
from hwexport.targets.hdl.runner import VerilogExport, intact_file

FOLDER = "board"


def bitstream_name(board: Board, top: str) -> str:
    suffix = flow_of(board).bitstream_suffix if isinstance(board, SerialBoard) else "bit"
    return f"{FOLDER}/{top}.{suffix}"


def program_command(board: SerialBoard, path: str) -> str:
    return shlex.join(["openFPGALoader", "-b", board.loader, path])


def board_of(export: VerilogExport, purpose: str) -> Board:
    if (name := export.manifest.design.board) is None:
        raise InputError(
            f"{purpose} needs a whole design, and {export.path} is only a core. Export again with "
            "--board NAME."
        )
    return find_board(name)


def image_of(export: VerilogExport) -> bytes | None:
    dram = export.manifest.design.dram
    return intact_file(export, dram.image) if dram else None


def link_of(export: VerilogExport) -> LinkFigures:
    figures = export.manifest.design
    if figures.link is None or not 1 <= figures.clock_mhz <= 1000:
        raise InputError(f"The manifest of {export.path} is damaged. Export again.")
    return figures.link
