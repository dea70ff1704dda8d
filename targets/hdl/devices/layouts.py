"""Maps a memory to a family's block RAMs or LUTs, and estimates what that takes."""

import math
from dataclasses import dataclass
from typing import Literal

from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.devices.cost import Cost, Memory, ResourceEstimate
from hwexport.targets.hdl.devices.families import Fabric, Family

_MAX_TILE_BITS = 4
_MAX_MUX_LEVELS = 10

Style = Literal["block", "lut", "deep", "huge"]
"""`deep` is a LUT ROM that stays a module of its own in synthesis. Flattened into other logic, it
takes Yosys four times as many 6-input LUTs."""


@dataclass(frozen=True)
class MemoryLayout:
    """How one memory is implemented."""

    style: Style
    depth: int
    """The depth of a tile. A deeper ROM is cut into tiles side by side, and a deeper RAM into
    banks. A mux picks one."""
    amounts: tuple[tuple[str, float], ...]
    cost: Cost

    @property
    def block(self) -> bool:
        return self.style == "block"

    @property
    def kind(self) -> str:
        """As the manifest names it."""
        return "lut" if self.style == "deep" else self.style


def _layout(
    memory: Memory, fabric: Fabric, style: Style, depth: int, **each: float
) -> MemoryLayout:
    resources = ResourceEstimate()
    resources.add(**{kind: amount * memory.copies for kind, amount in each.items()})
    return MemoryLayout(
        style, depth, tuple(resources.amounts.items()), Cost.of(resources.amounts, fabric.family)
    )


def _tiled_width(memory: Memory, depth: int) -> int:
    if memory.contents:
        return memory.contents.tiled(depth).width
    return ceil_div(memory.depth, depth) * memory.width


def _write_enable_bits(width: int) -> int:
    """The bits that one write enable covers, in a block RAM of this width."""
    if width % 9 == 0:
        return 9
    return 1 if width == 16 else width


def _in_blocks(memory: Memory, fabric: Fabric) -> MemoryLayout:
    family = fabric.family
    delays = fabric.delays
    options = []
    levels = min(max(int((fabric.logic_ns - delays.block) / delays.lut), 0), _MAX_MUX_LEVELS)
    most = (family.lut_inputs // 2) ** levels
    for depth, width in family.blocks:
        tiles = ceil_div(memory.depth, depth)
        if memory.writable and not family.rounds_depths:
            unit = _write_enable_bits(width)  # tiles share a block where it has write enables
            bits = tiles * ceil_div(memory.width, unit) * unit
            depth = memory.depth  # synthesis makes these tiles
        elif tiles > most and width > 2:  # the mux between tiles would miss the clock
            continue
        elif memory.writable:  # each bank fills its blocks' depth, so no tool can round it up
            bits = tiles * ceil_div(memory.width, width) * width
        else:
            bits = _tiled_width(memory, depth)
        blocks = ceil_div(bits, width)
        select = min((tiles - 1) * memory.width, bits)
        # Yosys prices the mux in the same way, so it keeps this shape.
        options.append((blocks + select / (14 * family.block_kbit), blocks, select, depth))
    _, blocks, select, depth = min(options)
    return _layout(memory, fabric, "block", depth, bram=blocks, select=select)


def in_huge_blocks(memory: Memory, fabric: Fabric) -> MemoryLayout:
    """Synthesis cuts it into tiles, which share a block where that has write enables."""
    assert fabric.family.huge_block
    depth, width, unit = fabric.family.huge_block
    tiles = ceil_div(memory.depth, depth)
    blocks = ceil_div(tiles * ceil_div(memory.width, unit) * unit, width)
    select = (tiles - 1) * memory.width
    return _layout(memory, fabric, "huge", memory.depth, huge=blocks, select=select)


def _rom_in_luts(memory: Memory, fabric: Fabric) -> MemoryLayout:
    family = fabric.family
    depth = memory.depth
    width = memory.width
    one = 2**family.lut_inputs
    if family.lut_inputs == 6 and depth > one // 2:  # a slice's muxes join four LUTs
        tile = max(4 * one, 1 << max((depth - 1).bit_length() - _MAX_TILE_BITS, 0))
        depth = min(depth, tile)
        width = _tiled_width(memory, tile)
        size = 1 << ((depth - 1) // one).bit_length()
        select = max(width - memory.width, 0)
        return _layout(memory, fabric, "deep", depth, ff=width, lut=width * size, select=select)
    if depth > one:
        return _layout(memory, fabric, "lut", depth, ff=width, rom=width * depth / one)
    patterns = 2**depth - 2  # equal columns are built once
    width = round(patterns * -math.expm1(-width / patterns))
    return _layout(memory, fabric, "lut", depth, ff=width, table=width * (depth > 2))


def _ram_in_luts(memory: Memory, fabric: Fabric) -> MemoryLayout:
    family = fabric.family
    depth = memory.depth
    width = memory.width
    if not family.lut_rams:
        amounts = {"ff": width * (depth + 1), "select": width * (depth - 1), "gate": depth}
        return _layout(memory, fabric, "lut", depth, **amounts)
    options = []
    for rows, bits, luts in family.lut_rams:
        tiles = ceil_div(depth, rows)
        amounts = {"lut": tiles * ceil_div(width, bits) * luts, "select": (tiles - 1) * width}
        options.append(_layout(memory, fabric, "lut", depth, ff=width, gate=tiles - 1, **amounts))
    return min(options, key=lambda layout: layout.cost.lut)


def lay_out(memory: Memory, fabric: Fabric, block: bool) -> MemoryLayout:
    if block:
        return _in_blocks(memory, fabric)
    return _ram_in_luts(memory, fabric) if memory.writable else _rom_in_luts(memory, fabric)


def may_use_blocks(memory: Memory, family: Family) -> bool:
    """A shallow ROM always stays in LUTs, so its reader need not allow for a block RAM's delay."""
    return memory.writable or memory.depth > 2**family.lut_inputs // 2
