"""What hardware is made of, and what that comes to on a family of FPGAs."""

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
    contents: Rom | None = None
    """Of a ROM, if they are known. Some of its tiles may need fewer bits."""


@dataclass
class ResourceEstimate:
    """Bits of logic by kind, as in `Family.luts`, flip-flops and DSPs, and memories."""

    amounts: Counter[str] = field(default_factory=Counter)
    memories: list[Memory] = field(default_factory=list)

    def add(self, **amounts: float) -> None:
        for kind, amount in amounts.items():
            self.amounts[kind] += amount  # type: ignore[assignment]  # a Counter can hold floats
