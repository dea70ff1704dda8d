"""Puts each memory in block RAM or in LUTs, and shapes ring buffers to what holds them."""

from dataclasses import dataclass

from hwexport.ir.graph import Node
from hwexport.targets.hdl.budget import Budget
from hwexport.targets.hdl.cost import Cost, Layout, Memory, lay_out, may_use_blocks
from hwexport.targets.hdl.network import Network
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.stage import Stage
from hwexport.targets.hdl.stages.ring import BUFFER, Buffered


@dataclass(frozen=True)
class Way:
    """One way to build a memory. The cost includes the logic that depends on its depth."""

    memory: Memory
    layout: Layout
    cost: Cost


def logic_cost(stage: Stage) -> Cost:
    """What no way to build its memories changes."""
    return Cost.of(stage.sketch.bill.amounts, stage.fabric.family)


def ways(stage: Stage, memory: Memory, request: Request, node: Node | None) -> list[Way]:
    family = stage.fabric.family
    place = request.chosen(node, "buffer_memory" if memory.writable else "weight_memory")
    blocks = [place == "block"] if place else [False, True][: 1 + may_use_blocks(memory, family)]
    shapes = [(memory, Cost())]
    if isinstance(stage, Buffered) and memory.role == BUFFER:  # a power of two wraps for free
        depths = dict.fromkeys([1 << (memory.depth - 1).bit_length(), memory.depth])
        shapes = [(stage.buffer(n), Cost.of(stage.buffer_bill(n).amounts, family)) for n in depths]
    layouts = (
        (m, lay_out(m, stage.fabric, block), logic) for m, logic in shapes for block in blocks
    )
    return [Way(m, layout, layout.cost + logic) for m, layout, logic in layouts]


def place_memories(network: Network, request: Request, budget: Budget) -> None:
    pieces = [
        (stage, ways(stage, memory, request, network.nodes.get(stage)))
        for stage in network.stages
        for memory in stage.memories
    ]
    fixed = Cost.total(map(logic_cost, network.stages))
    picked = budget.pick([[(way.cost, 0) for way in options] for _, options in pieces], fixed)
    for (stage, options), index in zip(pieces, picked):
        memory = options[index].memory
        stage.layouts[memory.role] = options[index].layout
        if memory.role == BUFFER:
            stage.depth = memory.depth
