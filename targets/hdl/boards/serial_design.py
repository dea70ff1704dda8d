"""The files that surround a core on a board with a serial link, and its part of the README."""

import hashlib

from hwexport.bundle.folder import Files
from hwexport.targets.hdl.boards import plls, protocol
from hwexport.targets.hdl.boards.catalog import SerialBoard
from hwexport.targets.hdl.boards.flows import clock_setting, flow_of
from hwexport.targets.hdl.boards.gateware.link import SerialLink
from hwexport.targets.hdl.boards.pins import oscillator_mhz, pinout
from hwexport.targets.hdl.boards.stored import FOLDER, bitstream_name, program_command
from hwexport.targets.hdl.figures import LinkFigures
from hwexport.targets.hdl.integration.core import ExportedCore, filled
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.toolchain.verilog import write_verilog

_NO_PLL = "  assign clock = osc;\n  assign locked = 1'b1;"


def link_figures(core: ExportedCore, rtl: Files, request: Request) -> LinkFigures:
    """The identity is a hash of the core's files, which fix its results and its ports."""
    assert request.baud
    digests = [(name, hashlib.sha256(data).hexdigest()) for name, data in sorted(rtl.items())]
    sample_bytes = sum(port.beats * port.beat_bytes for port in (*core.inputs, *core.outputs))
    return LinkFigures(
        baud=request.baud,
        identity=hashlib.sha256(repr(digests).encode()).digest()[: protocol.IDENTITY_BYTES].hex(),
        buffer_bytes=max(depth for depth, width in request.fabric.family.blocks if width >= 8),
        fps=request.baud / protocol.BITS_PER_BYTE / sample_bytes,
    )


def serial_files(
    core: ExportedCore, board: SerialBoard, link: LinkFigures, request: Request
) -> Files:
    top = core.top
    flow = flow_of(board)
    pins = pinout(board)
    mhz, pll = clock_setting(board, request.mhz)
    held = [name for name in pins if name not in ("osc", "rx", "tx")]
    constraints = (line for pin in pins.items() for line in flow.constraint_lines(*pin))
    texts = {
        f"{top}_board.v": filled(
            "board.v",
            __package__,
            top=top,
            title=board.title,
            held_ports="".join(f"    output wire {name},\n" for name in held),
            held="".join(f"  assign {name} = 1'b1;\n" for name in held),
        ),
        f"{top}_clock.v": filled(
            "clock.v",
            __package__,
            top=top,
            mhz=f"{mhz:g}",
            source=f"{oscillator_mhz(board):g}",
            body=plls.instance(pll) if pll else _NO_PLL,
        ),
        f"{top}.{flow.constraint_suffix}": "\n".join([*constraints, ""]),
    }
    gateware = write_verilog(
        lambda: SerialLink(top, core.all_inputs, core.all_outputs, link, request.fabric),
        f"{top}_link",
        request.part,
    )
    files = {name.rpartition("/")[2]: data for name, data in gateware.items()}
    files |= {name: text.encode() for name, text in texts.items()}
    return {f"{FOLDER}/{name}": data for name, data in files.items()}


def serial_guide(core: ExportedCore, board: SerialBoard, link: LinkFigures) -> str:
    return filled(
        "serial_guide.md",
        __package__,
        top=core.top,
        title=board.title,
        program=program_command(board, bitstream_name(board, core.top)),
        bitstream=bitstream_name(board, core.top),
        suffix=flow_of(board).constraint_suffix,
        mhz=f"{core.figures.clock_mhz:g}",
        baud=f"{link.baud:,}",
        fps=f"{link.fps:,.0f}",
        identity=link.identity,
    )
