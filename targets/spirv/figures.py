"""The figures that a SPIR-V export's manifest holds."""

from pydantic import Field

from hwexport.bundle.manifest import Figure, Figures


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
    untuned_layers: Figure | None = None
    """If it was tuned: the layers that keep their default schedule for want of a measurement."""
