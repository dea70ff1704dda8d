"""Resource estimates, and their conversion to LUTs, flip-flops, DSPs and block RAMs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hwexport.targets.hdl.devices.families import Family

if TYPE_CHECKING:  # it imports Amaranth, which listing the parts must not load
    from hwexport.targets.hdl.rtl.roms import Rom

RESOURCES = "lut", "ff", "dsp", "bram"


@dataclass(frozen=True)
class Cost:
    lut: float = 0
    ff: float = 0
    dsp: float = 0
    bram: float = 0
    """Counted in blocks of `Family.block_kbit`."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.lut + other.lut, self.ff + other.ff, self.dsp + other.dsp, self.bram + other.bram
        )

    def __sub__(self, other: Cost) -> Cost:
        return self + other * -1

    def __mul__(self, count: float) -> Cost:
        return Cost(self.lut * count, self.ff * count, self.dsp * count, self.bram * count)

    def price(self, prices: Cost) -> float:
        lut = self.lut * prices.lut
        ff = self.ff * prices.ff
        return lut + ff + self.dsp * prices.dsp + self.bram * prices.bram

    @staticmethod
    def total(costs: Iterable[Cost]) -> Cost:
        return sum(costs, Cost())

    @staticmethod
    def of(amounts: Counter[str], family: Family) -> Cost:
        luts = sum(amounts[kind] * each for kind, each in family.luts.items())
        return Cost(luts + amounts["lut"], amounts["ff"], amounts["dsp"], amounts["bram"])


def base_prices(family: Family) -> Cost:
    """The price of each resource in LUTs, by which designs are compared when all of them fit."""
    scale = 1 if family.lut_inputs == 6 else 2
    return Cost(1, 0.15 + family.cells_per_ff, 45 * scale, (30 + 5 * family.block_kbit) * scale)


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


@dataclass
class ResourceEstimate:
    """What a piece of hardware needs, before it is priced for a family.

    `amounts` counts bits of logic by the kinds in `Family.luts`, plus "lut", "ff", "dsp" and
    "bram".
    """

    amounts: Counter[str] = field(default_factory=Counter)
    memories: list[Memory] = field(default_factory=list)

    def add(self, **amounts: float) -> None:
        for kind, amount in amounts.items():
            self.amounts[kind] += amount  # type: ignore[assignment]  # a Counter can hold floats
