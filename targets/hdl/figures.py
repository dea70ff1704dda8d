"""A design's figures, as the manifest holds them."""

from dataclasses import asdict
from typing import Any

from hwexport.ir.cost import macs
from hwexport.ir.model import Model
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.window import SlidingWindow
from hwexport.targets.hdl.dataflow.top import stage_names
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Family
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.top import layer_names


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
        **({"lanes": stage.fold._asdict()} if isinstance(stage, SlidingWindow) else {}),
        **resources(stage.cost, stage.fabric.family),
        "memories": memories,
    }


def _shared_figures(
    request: Request, interval: int, slowest: float, cost: Cost, top_mhz: float
) -> dict[str, Any]:
    fabric = request.fabric
    part = request.part
    return {
        "ii_cycles": interval,
        "clock_mhz": request.mhz,
        "expected_mhz": round(min(top_mhz, 1000 / (slowest + fabric.delays.register)), 1),
        "fps": request.mhz * 1e6 / interval,
        "family": fabric.family.name,
        **({"part": part.name, "capacity": resources(part.capacity, part.family)} if part else {}),
        "estimate": resources(cost, fabric.family),
    }


def folded_figures(model: Model, design: Design, request: Request) -> dict[str, Any]:
    stages = design.network.stages
    slowest = max((stage.estimate.slowest for stage in stages), default=0)
    bottleneck = max(stages, key=lambda stage: (stage.cycles, stage.multipliers), default=None)
    return {
        "macs": sum(map(macs, model.graph.nodes)),
        "multipliers": design.multipliers,
        "latency_cycles": design.latency,
        **_shared_figures(request, design.interval, slowest, design.cost, request.fabric.top_mhz),
        **({"bottleneck": bottleneck.label} if bottleneck else {}),
        "stages": list(map(_stage_figures, stage_names(design.network), stages)),
    }


def unrolled_figures(model: Model, design: Unrolled, request: Request) -> dict[str, Any]:
    """`macs` and `multipliers` count folded layers, and there are none."""
    fabric = request.fabric
    names = layer_names(design)
    top_mhz = fabric.family.limit_mhz if request.plain else fabric.top_mhz
    stage = {"cycles": 1, "multipliers": 0, "memories": []}
    return {
        "macs": 0,
        "multipliers": 0,
        "unrolled_macs": sum(map(macs, model.graph.nodes)),
        "adders": design.adders,
        "latency_cycles": design.latency,
        **_shared_figures(request, 1, design.pipeline.slowest, design.cost, top_mhz),
        "stages": [
            {"name": names[x], "layer": x or "the ports", **stage, **resources(cost, fabric.family)}
            for x, cost in design.layers.items()
        ],
    }
