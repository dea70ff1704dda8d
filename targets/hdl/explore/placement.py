"""Puts each memory in block RAM or in LUTs, and shapes ring buffers to what holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwexport.ir.graph import Node
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.dataflow.stages.ring import BUFFER
from hwexport.targets.hdl.devices.cost import Cost, Memory
from hwexport.targets.hdl.devices.layouts import MemoryLayout, lay_out, may_use_blocks
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.request import Request


@dataclass(frozen=True)
class _Way:
    """One way to build a memory. The cost includes the logic that depends on its depth."""

    memory: Memory
    layout: MemoryLayout
    cost: Cost


def _logic_cost(stage: Stage) -> Cost:
    """What no way to build its memories changes."""
    return Cost.of(stage.sketch.bill.amounts, stage.fabric.family)


def _ways(stage: Stage, memory: Memory, request: Request, node: Node | None) -> list[_Way]:
    fabric = stage.fabric
    family = stage.fabric.family
    place = request.chosen(node, "buffer_memory" if memory.writable else "weight_memory")
    if place:
        blocks = [place == "block"]
    else:
        blocks = [False, True] if may_use_blocks(memory, family) else [False]
    shapes = [(memory, Cost())]
    if isinstance(stage, Buffered) and memory.role == BUFFER:  # a power of two wraps for free
        depths = dict.fromkeys([1 << (memory.depth - 1).bit_length(), memory.depth])
        bills = map(stage.buffer_bill, depths)
        shapes = [(bill.memories[0], Cost.of(bill.amounts, family)) for bill in bills]
    layouts = [(m, lay_out(m, fabric, block), logic) for m, logic in shapes for block in blocks]
    return [_Way(m, layout, layout.cost + logic) for m, layout, logic in layouts]


def likely_costs(stages: Sequence[Stage], request: Request, node: Node, prices: Cost) -> list[Cost]:
    """With their memories at the cheapest, in the fewest blocks, and in the fewest LUTs."""
    pieces = [_ways(stage, m, request, node) for stage in stages for m in stage.memories]

    def total(own: Cost) -> Cost:
        best = (min(ways, key=lambda way: way.cost.price(own)).cost for ways in pieces)
        return sum(best, Cost.total(map(_logic_cost, stages)))

    views = prices, replace(prices, bram=8 * prices.bram), replace(prices, bram=1)
    return list(dict.fromkeys(map(total, views)))


def place_memories(network: Network, request: Request, budget: Budget) -> None:
    pieces = [
        (stage, _ways(stage, memory, request, network.nodes.get(stage)))
        for stage in network.stages
        for memory in stage.memories
    ]
    fixed = Cost.total(map(_logic_cost, network.stages))
    picked = budget.pick([[(way.cost, 0) for way in options] for _, options in pieces], fixed)
    for (stage, options), index in zip(pieces, picked):
        memory = options[index].memory
        stage.layouts[memory.role] = options[index].layout
        if memory.role == BUFFER:
            stage.depth = memory.depth
