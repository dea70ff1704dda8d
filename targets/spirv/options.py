"""The SPIR-V target's options, and the figures that its manifest holds."""

from typing import Annotated, Literal

from pydantic import Field

from hwexport.bundle.manifest import Figure, Figures
from hwexport.config.options import ExportOptions, PositiveCount


class SpirvOptions(ExportOptions):
    profile: Literal["auto", "portable", "cpu", "gpu", "mobile"] = "auto"
    batch: PositiveCount = 1
    device: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None

    @property
    def verify_device(self) -> str | None:
        return self.device


class SpirvFigures(Figures):
    """The defaults stand for figures that version 1 lacks."""

    profile: str
    features: list[str] = Field(default_factory=list)
    batch: Figure = 1
    macs: Figure = 0
    kernels: Figure
    weights_bytes: Figure
    arena_bytes: Figure
    tuned_on: str | None = None
