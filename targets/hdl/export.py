"""Plans a design for a model, and gives its files and its figures."""

from dataclasses import asdict, dataclass
from typing import Any

from hwexport.ir.model import Model
from hwexport.ir.sums import macs
from hwexport.progress import working
from hwexport.targets.hdl.cost import Cost
from hwexport.targets.hdl.designer import Design
from hwexport.targets.hdl.families import Family
from hwexport.targets.hdl.handover.benches import bench_files
from hwexport.targets.hdl.handover.core import Core
from hwexport.targets.hdl.handover.guide import guide
from hwexport.targets.hdl.handover.hosts import host_files
from hwexport.targets.hdl.handover.scripts import script_files
from hwexport.targets.hdl.planner import plan
from hwexport.targets.hdl.ports import StreamPort
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.stage import Stage
from hwexport.targets.hdl.stages.window import Window
from hwexport.targets.hdl.top import stage_names, stream_ports
from hwexport.targets.hdl.verilog import FOLDER, write_verilog


@dataclass(frozen=True)
class Exported:
    inputs: list[StreamPort]
    outputs: list[StreamPort]
    figures: dict[str, Any]
    files: dict[str, bytes]
    guide: str


def resources(cost: Cost, family: Family) -> dict[str, int]:
    amounts = asdict(cost)
    amounts["bram_kbit"] = amounts.pop("bram") * family.block_kbit
    return {name: round(amount) for name, amount in amounts.items()}


def _stage_figures(name: str, stage: Stage) -> dict[str, Any]:
    memories = [
        {
            "role": memory.role,
            "depth": memory.depth,
            "width": memory.width,
            "copies": memory.copies,
            "in": "block" if stage.layouts[memory.role].block else "lut",
        }
        for memory in stage.memories
    ]
    return {
        "name": name,
        "layer": stage.label,
        "cycles": stage.cycles,
        "multipliers": stage.multipliers,
        **({"lanes": stage.fold._asdict()} if isinstance(stage, Window) else {}),
        **resources(stage.cost, stage.fabric.family),
        "memories": memories,
    }


def figures(model: Model, design: Design, request: Request) -> dict[str, Any]:
    fabric, part, stages = request.fabric, request.part, design.network.stages
    slowest = max((stage.sketch.slowest for stage in stages), default=0)
    expected = min(fabric.top_mhz, 1000 / (slowest + fabric.delays.register))
    bottleneck = max(stages, key=lambda stage: (stage.cycles, stage.multipliers), default=None)
    return {
        "macs": sum(map(macs, model.graph.nodes)),
        "multipliers": design.multipliers,
        "ii_cycles": design.interval,
        "latency_cycles": design.latency,
        "clock_mhz": request.mhz,
        "expected_mhz": round(expected, 1),
        "fps": request.mhz * 1e6 / design.interval,
        "family": fabric.family.name,
        **({"part": part.name, "capacity": resources(part.capacity, part.family)} if part else {}),
        "estimate": resources(design.cost, fabric.family),
        **({"bottleneck": bottleneck.label} if bottleneck else {}),
        "stages": list(map(_stage_figures, stage_names(design.network), stages)),
    }


def export(model: Model, request: Request, top: str) -> Exported:
    with working("Planning"):
        design = plan(model.graph, request)
    network = design.network
    inputs = stream_ports("s", [port.name for port in model.inputs], network.inputs)
    outputs = stream_ports("m", [port.name for port in model.outputs], network.outputs)
    files = write_verilog(network, top, inputs, outputs, request.part)
    sources = [name.removeprefix(f"{FOLDER}/") for name in files if name.endswith(".v")]
    core = Core(top, model, inputs, outputs, sources, request.part, figures(model, design, request))
    texts = bench_files(core) | script_files(core) | host_files(core)
    files |= {name: text.encode() for name, text in texts.items()}
    return Exported(inputs, outputs, core.figures, files, guide(core))
