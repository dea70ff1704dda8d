"""What the planner knows of each kind of FPGA: its blocks, its delays, and what logic costs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Delays(NamedTuple):
    """Nanoseconds at the slowest speed grade, each with the wires that lead to it."""

    register: float
    lut: float
    adder: float
    carry: float
    """For each bit of an adder."""
    block: float
    """From the clock to a block RAM's data."""


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    lut_inputs: int
    dsp: tuple[int, int]
    """The signed operand widths of one multiplier, the wider first."""
    dsp_adds: bool
    """Synthesis moves the registers around a product, and one adder, into its DSP."""
    block_kbit: int
    blocks: tuple[tuple[int, int], ...]
    """The depths and widths that a block RAM can take."""
    lut_rams: tuple[tuple[int, int, int], ...]
    """The depth, width and LUTs of each kind of LUT RAM."""
    delays: Delays
    limit_mhz: float
    """No grade's block RAMs and DSPs run faster."""
    luts: Mapping[str, float]
    """The LUTs for a unit of each kind of logic, fitted by `./dev bench calibration`."""
    cells_per_ff: float = 0
    """Where a flip-flop is reached only through a LUT, the share that use one up."""

    @property
    def fuses(self) -> bool:
        """An adder's own LUT has room for a function of five bits as its second operand."""
        return self.lut_inputs >= 6


_BLOCKS_18K = tuple((512 << n, width) for n, width in enumerate((36, 18, 9, 4, 2, 1)))
_KINDS = "adder", "compare", "counter", "cursor", "gate", "mask", "mux", "rom", "select", "table"


def _prices(*luts: float) -> dict[str, float]:
    return dict(zip(_KINDS, luts, strict=True))


XC7 = Family(
    "xc7",
    lut_inputs=6,
    dsp=(25, 18),
    dsp_adds=True,
    block_kbit=18,
    blocks=_BLOCKS_18K,
    lut_rams=((32, 6, 4), (64, 3, 4)),
    delays=Delays(1.2, 0.9, 1.6, 0.03, 3.0),
    limit_mhz=600,
    luts=_prices(0.9, 0.55, 0.98, 0.8, 0.91, 0.32, 1.13, 2.0, 0.36, 0.66),
)
XCUP = Family(
    "xcup",
    lut_inputs=6,
    dsp=(27, 18),
    dsp_adds=False,
    block_kbit=18,
    blocks=_BLOCKS_18K,
    lut_rams=((32, 14, 8), (64, 7, 8)),
    delays=Delays(0.6, 0.45, 0.7, 0.01, 1.4),
    limit_mhz=825,
    luts=_prices(0.71, 0.28, 1.04, 1.04, 0.88, 0.49, 1.03, 2.0, 0.42, 0.92),
)
ECP5 = Family(
    "ecp5",
    lut_inputs=4,
    dsp=(18, 18),
    dsp_adds=False,
    block_kbit=18,
    blocks=_BLOCKS_18K,
    lut_rams=((16, 4, 6),),
    delays=Delays(2.2, 1.5, 2.8, 0.05, 7.0),
    limit_mhz=275,
    luts=_prices(1.29, 0.98, 1.53, 1.36, 0.99, 0.56, 0.96, 1.28, 0.99, 1.18),
)
ICE40 = Family(
    "ice40",
    lut_inputs=4,
    dsp=(16, 16),
    dsp_adds=False,
    block_kbit=4,
    blocks=((256, 16), (512, 8), (1024, 4), (2048, 2)),
    lut_rams=(),
    delays=Delays(5.0, 3.4, 5.0, 0.32, 4.0),
    limit_mhz=275,
    luts=_prices(1.31, 0.1, 0.92, 1.85, 1.05, 0.56, 0.81, 1.58, 0.83, 0.32),
    cells_per_ff=0.6,
)
FAMILIES = {family.name: family for family in (XC7, XCUP, ECP5, ICE40)}


@dataclass(frozen=True)
class Fabric:
    """A family at a speed grade and a clock."""

    family: Family
    mhz: float
    speed: float = 1
    """How much faster the part is than the family's delays."""

    @cached_property
    def delays(self) -> Delays:
        return Delays(*(delay / self.speed for delay in self.family.delays))

    @cached_property
    def budget(self) -> float:
        """The nanoseconds that logic may take between two registers."""
        return 1000 / self.mhz - self.delays.register

    def adder_delay(self, bits: int) -> float:
        return self.delays.adder + self.delays.carry * bits

    @property
    def control_delay(self) -> float:
        """The loop that no register can cut: a handshake, and the count that it moves."""
        return 2 * self.delays.lut + self.adder_delay(12)

    @property
    def ready_levels(self) -> int:
        """The LUTs that a `ready` may pass between two registers."""
        return int((self.budget - self.control_delay) / self.delays.lut) + 1

    @property
    def top_mhz(self) -> float:
        """The clock that deep pipelines can be expected to reach."""
        delays = self.delays
        return 1000 / (delays.register + max(self.control_delay, delays.block))
