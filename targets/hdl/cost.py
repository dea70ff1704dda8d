"""What hardware is made of, and what that comes to on a family of FPGAs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from hwexport.targets.hdl.families import Fabric, Family

RESOURCES = "lut", "ff", "dsp", "bram"


@dataclass(frozen=True)
class Cost:
    lut: float = 0
    ff: float = 0
    dsp: float = 0
    bram: float = 0
    """In the family's smallest blocks."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.lut + other.lut, self.ff + other.ff, self.dsp + other.dsp, self.bram + other.bram
        )

    def __sub__(self, other: Cost) -> Cost:
        return self + other * -1

    def __mul__(self, count: float) -> Cost:
        return Cost(self.lut * count, self.ff * count, self.dsp * count, self.bram * count)

    def price(self, prices: Cost) -> float:
        lut, ff = self.lut * prices.lut, self.ff * prices.ff
        return lut + ff + self.dsp * prices.dsp + self.bram * prices.bram

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        return sum(costs, Cost())

    @staticmethod
    def of(amounts: Counter[str], family: Family) -> Cost:
        luts = sum(amounts[kind] * each for kind, each in family.luts.items())
        return Cost(luts + amounts["lut"], amounts["ff"], amounts["dsp"], amounts["bram"])


def usual_prices(family: Family) -> Cost:
    """What each resource is worth in LUTs while none is short."""
    scale = 1 if family.lut_inputs == 6 else 2
    return Cost(1, 0.15 + family.cells_per_ff, 45 * scale, (30 + 5 * family.block_kbit) * scale)


@dataclass(frozen=True)
class Memory:
    role: str
    depth: int
    width: int
    writable: bool = False
    copies: int = 1


@dataclass
class Bill:
    """Bits of logic by kind, as in `Family.luts`, flip-flops and DSPs, and memories."""

    amounts: Counter[str] = field(default_factory=Counter)
    memories: list[Memory] = field(default_factory=list)

    def add(self, **amounts: float) -> None:
        for kind, amount in amounts.items():
            self.amounts[kind] += amount  # type: ignore[assignment]  # a Counter can hold floats


@dataclass(frozen=True)
class Layout:
    """How a memory lies in the part."""

    block: bool
    depth: int
    """Of a tile. In a ROM of several tiles they lie side by side, and a mux picks one."""
    amounts: tuple[tuple[str, float], ...]
    cost: Cost


def _layout(memory: Memory, fabric: Fabric, block: bool, depth: int, **each: float) -> Layout:
    bill = Bill()
    bill.add(**{kind: amount * memory.copies for kind, amount in each.items()})
    return Layout(block, depth, tuple(bill.amounts.items()), Cost.of(bill.amounts, fabric.family))


def _in_blocks(memory: Memory, fabric: Fabric) -> Layout:
    family, delays, options = fabric.family, fabric.delays, []
    levels = max(int((fabric.budget - delays.block) / delays.lut), 0)
    for depth, width in family.blocks:
        tiles, bits = -(-memory.depth // depth), memory.width
        if memory.writable:  # tiles can share a block only where it has write enables
            unit = 9 if width % 9 == 0 else 1 if width == 16 else width
            bits = -(-bits // unit) * unit
        if memory.writable or tiles <= (family.lut_inputs // 2) ** levels or width <= 2:
            blocks, select = -(-tiles * bits // width), (tiles - 1) * memory.width
            options.append((blocks + select / (14 * family.block_kbit), blocks, select, depth))
    _, blocks, select, depth = min(options)
    return _layout(memory, fabric, True, depth, bram=blocks, select=select)


def _in_luts(memory: Memory, fabric: Fabric) -> Layout:
    family, depth, width = fabric.family, memory.depth, memory.width
    if not memory.writable:
        width = min(width, 2 ** min(depth, 20) - 2)  # equal columns are built once
        size = depth / 2**family.lut_inputs
        amounts = {"table": width * (depth > 2)} if size <= 1 else {"rom": width * size}
        return _layout(memory, fabric, False, depth, ff=width, **amounts)
    if not family.lut_rams:
        select = width * (depth - 1)
        return _layout(
            memory, fabric, False, depth, ff=width * (depth + 1), select=select, gate=depth
        )
    options = []
    for rows, bits, luts in family.lut_rams:
        tiles = -(-depth // rows)
        amounts = {"lut": tiles * -(-width // bits) * luts, "select": (tiles - 1) * width}
        options.append(_layout(memory, fabric, False, depth, ff=width, gate=tiles - 1, **amounts))
    return min(options, key=lambda layout: layout.cost.lut)


@lru_cache(maxsize=1 << 14)
def lay_out(memory: Memory, fabric: Fabric, block: bool) -> Layout:
    return _in_blocks(memory, fabric) if block else _in_luts(memory, fabric)


def may_use_blocks(memory: Memory, family: Family) -> bool:
    """A ROM that is one LUT deep and narrow stays in LUTs, so what reads it need not wait."""
    return memory.writable or memory.depth > 2**family.lut_inputs // 2
