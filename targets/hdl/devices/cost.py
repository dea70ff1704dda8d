"""Resource estimates, and their conversion to LUTs, flip-flops, DSPs and block RAMs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from hwexport.targets.hdl.devices.families import Family

if TYPE_CHECKING:  # it imports Amaranth, which listing the parts must not load
    from hwexport.targets.hdl.rtl.roms import Rom

RESOURCES = "lut", "ff", "dsp", "bram", "huge"
_HUGE_PRICE = 5
"""In block RAMs. It is far below their size, since nothing else can use the huge ones."""


@dataclass(frozen=True)
class Cost:
    lut: float = 0
    ff: float = 0
    dsp: float = 0
    bram: float = 0
    """Counted in blocks of `Family.block_kbit`."""
    huge: float = 0
    """UltraRAMs, or the iCE40's SPRAMs. They hold only memories that are loaded at run time."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.lut + other.lut,
            self.ff + other.ff,
            self.dsp + other.dsp,
            self.bram + other.bram,
            self.huge + other.huge,
        )

    def __sub__(self, other: Cost) -> Cost:
        return self + other * -1

    def __mul__(self, count: float) -> Cost:
        return Cost(
            self.lut * count,
            self.ff * count,
            self.dsp * count,
            self.bram * count,
            self.huge * count,
        )

    def price(self, prices: Cost) -> float:
        lut = self.lut * prices.lut
        ff = self.ff * prices.ff
        memory = self.bram * prices.bram + self.huge * prices.huge
        return lut + ff + self.dsp * prices.dsp + memory

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        return sum(costs, Cost())

    @staticmethod
    def of(amounts: Counter[str], family: Family) -> Cost:
        luts = sum(amounts[kind] * each for kind, each in family.luts.items())
        return Cost(
            luts + amounts["lut"], amounts["ff"], amounts["dsp"], amounts["bram"], amounts["huge"]
        )


def base_prices(family: Family) -> Cost:
    """The price of each resource in LUTs, by which designs are compared when all of them fit."""
    scale = 1 if family.lut_inputs == 6 else 2
    block = (30 + 5 * family.block_kbit) * scale
    return Cost(1, 0.15 + family.cells_per_ff, 45 * scale, block, _HUGE_PRICE * block)


@dataclass(frozen=True)
class Memory:
    role: str
    """Its name within its stage, such as "weights" or "buffer"."""
    depth: int
    width: int
    writable: bool = False
    copies: int = 1
    contents: Rom | None = None
    """A ROM's data, if known. Tiles of it may need fewer bits than `width`."""
    loaded: bool = False
    """It holds parameters, which are written only while nothing reads them."""


@dataclass
class ResourceEstimate:
    """What a piece of hardware needs, before it is priced for a family.

    `amounts` counts bits of logic by the kinds in `Family.luts`, plus "lut", "ff", "dsp" and
    "bram".
    """

    amounts: Counter[str] = field(default_factory=Counter)
    memories: list[Memory] = field(default_factory=list)
    loaded_widths: list[int] = field(default_factory=list)
    """The width of each memory or register that holds parameters."""

    def add_rom(self, memory: Memory, loaded: bool) -> Memory:
        """Returns what is built: for parameters a RAM, or else registers if it has one row."""
        if loaded:
            self.loaded_widths.append(memory.width)
            memory = replace(memory, writable=memory.depth > 1, contents=None, loaded=True)
        if loaded and memory.depth == 1:
            self.add(ff=memory.width * memory.copies)
        elif memory.width:
            self.memories.append(memory)
        return memory

    def add(self, **amounts: float) -> None:
        for kind, amount in amounts.items():
            self.amounts[kind] += amount  # type: ignore[assignment]  # a Counter can hold floats
