"""Plans a design for a model, and gives its files and its figures."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.top import Top, stream_ports
from hwexport.targets.hdl.figures import (
    folded_figures,
    unrolled_figures,
)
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


@dataclass(frozen=True)
class Exported:
    inputs: list[StreamPort]
    outputs: list[StreamPort]
    figures: dict[str, Any]
    files: dict[str, bytes]
    guide: str


def export(model: Model, request: Request, top: str) -> Exported:
    with working("Planning") if request.interval != 1 else nullcontext():
        design = plan_any(model.graph, request)
    links = design if isinstance(design, Unrolled) else design.network
    handshake = not request.plain
    inputs = stream_ports("s", [port.name for port in model.inputs], links.inputs, handshake)
    outputs = stream_ports("m", [port.name for port in model.outputs], links.outputs, handshake)
    if isinstance(design, Unrolled):
        files = write_verilog(lambda: UnrolledTop(design, top, inputs, outputs), top, request.part)
        found = unrolled_figures(model, design, request)
    else:
        files = write_verilog(lambda: Top(design.network, top, inputs, outputs), top, request.part)
        found = folded_figures(model, design, request)
    sources = [name.removeprefix(f"{FOLDER}/") for name in files if name.endswith(".v")]
    core = ExportedCore(top, model, inputs, outputs, sources, request.part, found)
    texts = bench_files(core) | script_files(core) | host_files(core)
    files |= {name: text.encode() for name, text in texts.items()}
    return Exported(inputs, outputs, core.figures, files, guide(core))
