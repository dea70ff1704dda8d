"""Works out the manifest's figures from a planned design."""

from hwexport.ir.cost import macs
from hwexport.ir.model import Model
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.tiled import AdderGraphStage, TileStage
from hwexport.targets.hdl.dataflow.stages.window import SlidingWindow
from hwexport.targets.hdl.dataflow.top import stage_names
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.figures import MemoryFigures, StageFigures, VerilogFigures, resources
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled
from hwexport.targets.hdl.unrolled.top import layer_names


def _lanes(stage: Stage) -> dict[str, int] | None:
    if isinstance(stage, AdderGraphStage):
        return {"pixels": stage.tiling.pixels, "bits": stage.layer.digit_bits}
    if isinstance(stage, TileStage):
        return {"pixels": stage.tiling.pixels}
    return stage.fold._asdict() if isinstance(stage, SlidingWindow) else None


def _stage_figures(name: str, stage: Stage) -> StageFigures:
    memories = [
        MemoryFigures(
            role=memory.role,
            depth=memory.depth,
            width=memory.width,
            copies=memory.copies,
            kind=stage.layouts[memory.role].kind,
        )
        for memory in stage.memories
    ]
    return StageFigures(
        name=name,
        layer=stage.label,
        cycles=stage.cycles,
        multipliers=stage.multipliers,
        lanes=_lanes(stage),
        **resources(stage.cost, stage.fabric.family).model_dump(),
        memories=memories,
    )


def _shared_figures(
    request: Request, interval: int, slowest: float, cost: Cost, top_mhz: float
) -> dict[str, object]:
    """`slowest` is the longest path between two registers, in nanoseconds."""
    fabric = request.fabric
    part = request.part
    return {
        "ii_cycles": interval,
        "clock_mhz": request.mhz,
        "expected_mhz": round(min(top_mhz, 1000 / (slowest + fabric.delays.register)), 1),
        "fps": request.mhz * 1e6 / interval,
        "family": fabric.family.name,
        "part": part.name if part else None,
        "capacity": resources(part.capacity, part.family) if part else None,
        "estimate": resources(cost, fabric.family),
    }


def folded_figures(model: Model, design: Design, request: Request) -> VerilogFigures:
    stages = design.network.stages
    slowest = max((stage.estimate.slowest for stage in stages), default=0)
    bottleneck = max(stages, key=lambda stage: (stage.cycles, stage.multipliers), default=None)
    wired = sum(macs(x.layer.conv) for x in stages if isinstance(x, AdderGraphStage))
    own = {
        "macs": sum(map(macs, model.graph.nodes)) - wired,
        "unrolled_macs": wired or None,
        "multipliers": design.multipliers,
        "latency_cycles": design.latency,
        "bottleneck": bottleneck.label if bottleneck else None,
        "stages": list(map(_stage_figures, stage_names(design.network), stages)),
    }
    shared = _shared_figures(request, design.interval, slowest, design.cost, request.fabric.top_mhz)
    return VerilogFigures.model_validate(own | shared)


def unrolled_figures(model: Model, design: Unrolled, request: Request) -> VerilogFigures:
    fabric = request.fabric
    names = layer_names(design)
    stages = [
        StageFigures(
            name=names[layer],
            layer=layer or "the ports",
            cycles=1,
            multipliers=0,
            memories=[],
            **resources(cost, fabric.family).model_dump(),
        )
        for layer, cost in design.layers.items()
    ]
    own = {
        "macs": 0,
        "multipliers": 0,
        "unrolled_macs": sum(map(macs, model.graph.nodes)),
        "adders": design.adders,
        "latency_cycles": design.latency,
        "stages": stages,
    }
    top_mhz = fabric.family.limit_mhz if request.plain else fabric.top_mhz
    shared = _shared_figures(request, 1, design.pipeline.slowest, design.cost, top_mhz)
    return VerilogFigures.model_validate(own | shared)
