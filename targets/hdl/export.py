"""Plans a design for a model, and gives its files and its figures."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

from hwexport.bundle.folder import Files
from hwexport.ir.graph import Value
from hwexport.ir.model import Model, Port
from hwexport.progress import working
from hwexport.sim.loading import IMAGE_FILE, Loads
from hwexport.sim.ports import WAKING_CYCLES, StreamPort
from hwexport.targets.base import Exported
from hwexport.targets.hdl.boards.catalog import SerialBoard, find_board
from hwexport.targets.hdl.boards.serial_design import link_figures, serial_files, serial_guide
from hwexport.targets.hdl.boards.zynq_design import zynq_files, zynq_guide
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.top import Shell, Top, stream_ports
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.dram.estimates import dram_figures, image_file
from hwexport.targets.hdl.dram.gateware.top import SharedTop
from hwexport.targets.hdl.estimates import (
    folded_figures,
    unrolled_figures,
)
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.figures import ImageFigures, VerilogFigures
from hwexport.targets.hdl.integration.benches import bench_files
from hwexport.targets.hdl.integration.core import ExportedCore
from hwexport.targets.hdl.integration.guide import guide, module_header, reload_guide
from hwexport.targets.hdl.integration.hosts import host_files
from hwexport.targets.hdl.integration.scripts import script_files
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.planning import plan_as_asked
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.toolchain.verilog import FOLDER, write_verilog
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.top import UnrolledTop


def _ports(
    model: Model, design: Design | Unrolled | SharedDesign, request: Request
) -> tuple[list[StreamPort], list[StreamPort]]:
    streams = design.network if isinstance(design, Design) else design

    def side(
        letter: str, ports: Sequence[Port], values: Sequence[Value], own: Sequence[StreamType]
    ) -> list[StreamPort]:
        names = [port.name for port in ports]
        if not (bits := request.port_bits):
            return stream_ports(letter, names, own, not request.plain)
        whole = [StreamType(1, x.size, x.size, x.bounds.overall) for x in values]
        return [x.with_width(bits) for x in stream_ports(letter, names, whole, not request.plain)]

    inputs = side("s", model.inputs, model.graph.inputs, streams.inputs)
    outputs = side("m", model.outputs, model.graph.outputs, streams.outputs)
    waking = WAKING_CYCLES if request.plain and isinstance(design, Design) else None
    return [replace(x, resync=request.resync, waking_cycles=waking) for x in inputs], outputs


def _core(
    model: Model, design: Design | Unrolled | SharedDesign, request: Request, top: str
) -> tuple[ExportedCore, Files]:
    inputs, outputs = _ports(model, design, request)
    if isinstance(design, Unrolled):
        figures = unrolled_figures(model, design, request)
    elif isinstance(design, SharedDesign):
        figures = dram_figures(model, design, request, top)
    else:
        figures = folded_figures(model, design, request)
    core = ExportedCore(top, model, inputs, outputs, (), request.part, figures)

    def build() -> Shell:
        nonlocal core
        shell: Shell
        if isinstance(design, Unrolled):
            shell = UnrolledTop(design, top, inputs, outputs)
        elif isinstance(design, SharedDesign):
            shell = SharedTop(design, top, inputs, outputs)
        else:
            shell = Top(design.network, top, inputs, outputs, request.port_bits)
            if shell.image:
                core = replace(core, loads=Loads([shell.image], request.port_bits))
        shell.header = module_header(core)
        return shell

    files = write_verilog(build, top, request.part)
    if isinstance(design, SharedDesign):
        files[image_file(top)] = design.image()
    sources = [name.removeprefix(f"{FOLDER}/") for name in files if name.endswith(".v")]
    return replace(core, sources=sources), files


def export(model: Model, options: VerilogOptions) -> Exported[VerilogFigures]:
    with working("Planning"):
        design, request = plan_as_asked(model, options)
    top = str(options.top)
    board = find_board(request.board) if request.board else None
    core, rtl = _core(model, design, request, top)
    if dram := core.figures.dram:
        core = replace(core, image=rtl[dram.image])
    texts = bench_files(core) | script_files(core) | host_files(core)
    files = rtl | {name: text.encode() for name, text in texts.items()}
    figures = core.figures
    usage = guide(core)
    if core.loads:
        files[IMAGE_FILE] = image = core.loads.images[0]
        figures.weights_file = ImageFigures(
            bytes=len(image), crc32=zlib.crc32(image), data_bits=request.port_bits
        )
        usage += reload_guide(figures.weights_file)
    if board:
        figures.board = request.board
    if isinstance(board, SerialBoard):
        figures.link = link = link_figures(core, rtl, request)
        files |= serial_files(core, board, link, request)
        usage = serial_guide(core, board, link) + usage
    elif board:
        files |= zynq_files(core, board)
        usage = zynq_guide(core, board) + usage
    packings = [port.packing for port in (*core.inputs, *core.outputs)]
    return Exported(files, figures, packings, usage, top)
