"""The figures that a Verilog export's manifest holds. Defaults stand for what version 1 lacks."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hwexport.bundle.manifest import Figure, Figures
from hwexport.bundle.results import Resources
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Family


def resources(cost: Cost, family: Family) -> Resources:
    depth, width, _ = family.huge_block or (0, 0, 0)
    return Resources(
        lut=round(cost.lut),
        ff=round(cost.ff),
        dsp=round(cost.dsp),
        bram_kbit=round(cost.bram * family.block_kbit),
        huge_ram_kbit=round(cost.huge * depth * width / 1024),
    )


class MemoryFigures(Figures, populate_by_name=True):
    role: str
    depth: Figure
    width: Figure
    copies: Figure
    kind: str = Field(validation_alias="in", serialization_alias="in")


class StageFigures(Figures):
    name: str
    layer: str | None = None
    cycles: Figure
    multipliers: Figure = 0
    lanes: dict[str, Figure] | None = None
    lut: Figure = 0
    ff: Figure = 0
    dsp: Figure = 0
    bram_kbit: Figure = 0
    memories: list[MemoryFigures] = Field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name if self.layer is None else self.layer


class LinkFigures(Figures):
    """A board's serial link."""

    baud: int = Field(gt=0, le=10**9)
    identity: str = Field(pattern="^[0-9a-f]{32}$")
    buffer_bytes: int = Field(ge=2, le=1 << 15)
    """The depth of each port's FIFO."""
    fps: float
    """The most samples that the line can carry in a second."""


class DramFigures(Figures):
    """The external memory behind the core's AXI4 master."""

    image: str = Field(pattern=r"^\w+/\w+\.bin$")
    """The file that the host copies to the base address, before it releases the reset."""
    size_bytes: int = Field(gt=0, le=1 << 32)
    """What the core uses from the base address on: the image, and then room for activations."""
    data_bits: Literal[16, 32, 64, 128, 256, 512, 1024]
    bytes_per_cycle: float = Field(gt=0, le=128)
    read_bytes: Figure
    written_bytes: Figure
    """The traffic of one sample."""
    limit: Literal["compute", "memory"]
    overlaps: bool = False
    """Whether a sample's last layers are interleaved with the next one's first."""


class ImageFigures(Figures):
    """The weights that a reloadable core is sent."""

    bytes: Figure
    crc32: Figure
    data_bits: Figure | None = None
    """The width of its two ports, if `--port-bits` or a board sets one."""


class VerilogFigures(Figures):
    macs: Figure
    multipliers: Figure
    """`macs` and `multipliers` count folded layers, and `unrolled_macs` those in adder graphs.
    Only a design that is unrolled as a whole has `adders`."""
    unrolled_macs: Figure | None = None
    adders: Figure | None = None
    latency_cycles: Figure
    ii_cycles: Figure
    clock_mhz: float = 0
    expected_mhz: float = 0
    fps: float = 0
    family: str | None = None
    part: str | None = None
    capacity: Resources | None = None
    estimate: Resources
    bottleneck: str | None = None
    stages: list[StageFigures]
    board: str | None = None
    link: LinkFigures | None = None
    weights_file: ImageFigures | None = None
    dram: DramFigures | None = None

    @model_validator(mode="after")
    def _has_the_clock_of_its_rate(self) -> Self:
        if self.fps and not self.clock_mhz:
            raise ValueError("fps needs clock_mhz")
        return self
