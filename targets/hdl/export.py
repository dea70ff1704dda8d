"""Plans a design for a model, and gives its files and its figures."""

from contextlib import nullcontext
from dataclasses import asdict

from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.targets.base import Exported
from hwexport.targets.hdl.dataflow.top import Top, stream_ports
from hwexport.targets.hdl.estimates import (
    folded_figures,
    unrolled_figures,
)
from hwexport.targets.hdl.figures import VerilogFigures
from hwexport.targets.hdl.integration.benches import bench_files
from hwexport.targets.hdl.integration.core import ExportedCore
from hwexport.targets.hdl.integration.guide import guide
from hwexport.targets.hdl.integration.hosts import host_files
from hwexport.targets.hdl.integration.scripts import script_files
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.toolchain.verilog import FOLDER, write_verilog
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.planner import plan_any
from hwexport.targets.hdl.unrolled.top import UnrolledTop


def export(model: Model, request: Request, top: str) -> Exported[VerilogFigures]:
    # Unrolling shows progress of its own.
    with working("Planning") if request.interval != 1 else nullcontext():
        design = plan_any(model.graph, request)
    streams = design if isinstance(design, Unrolled) else design.network
    handshake = not request.plain
    inputs = stream_ports("s", [port.name for port in model.inputs], streams.inputs, handshake)
    outputs = stream_ports("m", [port.name for port in model.outputs], streams.outputs, handshake)
    if isinstance(design, Unrolled):
        files = write_verilog(lambda: UnrolledTop(design, top, inputs, outputs), top, request.part)
        figures = unrolled_figures(model, design, request)
    else:
        files = write_verilog(lambda: Top(design.network, top, inputs, outputs), top, request.part)
        figures = folded_figures(model, design, request)
    sources = [name.removeprefix(f"{FOLDER}/") for name in files if name.endswith(".v")]
    core = ExportedCore(top, model, inputs, outputs, sources, request.part, figures)
    texts = bench_files(core) | script_files(core) | host_files(core)
    files |= {name: text.encode() for name, text in texts.items()}
    packings = [asdict(port) for port in inputs + outputs]
    return Exported(files, figures, packings, guide(core), top)
