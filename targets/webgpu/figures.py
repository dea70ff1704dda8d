"""The figures that a WebGPU export's manifest holds."""

from hwexport.bundle.manifest import Figure, Figures


class WebGpuFigures(Figures):
    profile: str
    batch: Figure
    macs: Figure
    kernels: Figure
    weights_bytes: Figure
    arena_bytes: Figure
