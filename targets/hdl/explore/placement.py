"""Assigns each memory to block RAM or LUTs, and rounds ring buffers up where that is cheaper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwexport.ir.graph import Node
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.dataflow.stages.ring import BUFFER
from hwexport.targets.hdl.devices.cost import Cost, Memory
from hwexport.targets.hdl.devices.layouts import (
    MemoryLayout,
    in_huge_blocks,
    lay_out,
    may_use_blocks,
)
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.request import Request


@dataclass(frozen=True)
class _MemoryOption:
    """One way to build a memory. The cost includes the logic that depends on its depth."""

    memory: Memory
    layout: MemoryLayout
    cost: Cost


def _logic_cost(stage: Stage) -> Cost:
    """The cost of a stage that is independent of how its memories are built."""
    return Cost.of(stage.estimate.resources.amounts, stage.fabric.family)


def _options(
    stage: Stage, memory: Memory, request: Request, node: Node | None
) -> list[_MemoryOption]:
    fabric = stage.fabric
    family = stage.fabric.family
    is_buffer = memory.writable and not memory.loaded
    place = request.chosen(node, "buffer_memory" if is_buffer else "weight_memory")
    if place:
        blocks = [place == "block"]
    else:
        blocks = [False, True] if may_use_blocks(memory, family) else [False]
    shapes = [(memory, Cost())]
    if isinstance(stage, Buffered) and memory.role == BUFFER:  # a power of two wraps for free
        depths = dict.fromkeys([1 << (memory.depth - 1).bit_length(), memory.depth])
        estimates = map(stage.buffer_resources, depths)
        shapes = [
            (resources.memories[0], Cost.of(resources.amounts, family)) for resources in estimates
        ]
    layouts = [(m, lay_out(m, fabric, block), logic) for m, logic in shapes for block in blocks]
    if memory.loaded and not place and family.huge_block and request.part and request.part.huge:
        layouts.append((memory, in_huge_blocks(memory, fabric), Cost()))
    return [_MemoryOption(m, layout, layout.cost + logic) for m, layout, logic in layouts]


def likely_costs(stages: Sequence[Stage], request: Request, node: Node, prices: Cost) -> list[Cost]:
    """The stages' cost with the cheapest memories, with few block RAMs, and with few LUTs."""
    pieces = [_options(stage, m, request, node) for stage in stages for m in stage.memories]

    def total(own: Cost) -> Cost:
        best = (min(options, key=lambda option: option.cost.price(own)).cost for options in pieces)
        return sum(best, Cost.total(map(_logic_cost, stages)))

    views = prices, replace(prices, bram=8 * prices.bram), replace(prices, bram=1)
    return list(dict.fromkeys(map(total, views)))


def place_memories(network: Network, request: Request, budget: Budget) -> None:
    pieces = [
        (stage, _options(stage, memory, request, network.nodes.get(stage)))
        for stage in network.stages
        for memory in stage.memories
    ]
    fixed = Cost.total(map(_logic_cost, network.stages))
    picked = budget.pick([[(option.cost, 0) for option in options] for _, options in pieces], fixed)
    for (stage, options), index in zip(pieces, picked):
        memory = options[index].memory
        stage.layouts[memory.role] = options[index].layout
        if memory.role == BUFFER:
            stage.depth = memory.depth
