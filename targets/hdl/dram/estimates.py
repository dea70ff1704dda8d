"""The manifest's figures for a design with external memory."""

from hwexport.ir.cost import macs
from hwexport.ir.model import Model
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.dram.program import Move, Queue
from hwexport.targets.hdl.dram.tasks import Task
from hwexport.targets.hdl.estimates import shared_figures
from hwexport.targets.hdl.figures import (
    DramFigures,
    MemoryFigures,
    StageFigures,
    VerilogFigures,
    resources,
)
from hwexport.targets.hdl.request import Request


def image_file(top: str) -> str:
    return f"memory/{top}.bin"


def _engine_figures(design: SharedDesign) -> StageFigures:
    engine = design.engine
    memories = [
        MemoryFigures(
            role=x.role,
            depth=x.depth,
            width=x.width,
            copies=x.copies,
            kind="block" if design.layouts[x.role].block else "lut",
        )
        for x in design.memories
    ]
    return StageFigures(
        name="shared",
        layer="the shared engine",
        cycles=0,  # they are counted with the layers
        multipliers=engine.lanes * engine.columns,
        lanes={
            "outputs": engine.columns,
            "inputs": engine.lanes,
            "lines": 1 + (engine.pair_width > 0),
        },
        memories=memories,
        **resources(design.shared_cost, design.fabric.family).model_dump(),
    )


def _task_figures(design: SharedDesign, task: Task) -> StageFigures:
    figures = StageFigures(
        name=design.name_of(task), layer=task.label, cycles=design.timing.tasks[task]
    )
    if unit := design.units.get(task):
        own = resources(unit.cost, design.fabric.family).model_dump()
        own["multipliers"] = sum(x.multipliers for n in unit.networks for x in n.stages)
        return figures.model_copy(update=own)
    return figures


def dram_figures(model: Model, design: SharedDesign, request: Request, top: str) -> VerilogFigures:
    program = design.program
    busy = design.timing.busy
    tasks = [_task_figures(design, task) for task in program.tasks]
    stages = [_engine_figures(design), *tasks]
    dram = DramFigures.model_validate(
        {
            "image": image_file(top),
            "size_bytes": design.size_bytes,
            "data_bits": design.data_bits,
            "bytes_per_cycle": design.bytes_per_cycle,
            "read_bytes": program.traffic(Move.WEIGHTS, Move.LOAD),
            "written_bytes": program.traffic(Move.STORE),
            "limit": "memory" if busy[Queue.DMA] > busy[Queue.COMPUTE] else "compute",
            "overlaps": design.overlaps,
        }
    )
    own = {
        "macs": sum(map(macs, model.graph.nodes)),
        "multipliers": sum(stage.multipliers for stage in stages),
        "latency_cycles": design.latency,
        "bottleneck": max(tasks, key=lambda task: task.cycles).label,
        "stages": stages,
        "dram": dram,
    }
    networks = (network for unit in design.units.values() for network in unit.networks)
    paths = (stage.estimate.slowest for network in networks for stage in network.stages)
    slowest = max(design.pipeline.tile.slowest, design.pipeline.lane.slowest, *paths)
    shared = shared_figures(request, design.interval, slowest, design.cost, request.fabric.top_mhz)
    return VerilogFigures.model_validate(own | shared)
