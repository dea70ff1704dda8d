"""The error report: the formats that the quantizer chose, and the errors that it measured.

The report is stored in the `.hwx` file, so every export can show it.
"""

from dataclasses import dataclass, field
from typing import Literal

ReferenceName = Literal["onnxruntime", "imported graph"]


@dataclass(frozen=True)
class LayerReport:
    """A tensor that the quantizer rounds. The measured figures need held-out samples."""

    name: str
    format: str
    bits: int
    weight_bits: int | None = None
    macs: int = 0
    sqnr_db: float | None = None
    clipped: float | None = None
    """The fraction of values outside the format's range."""
    error_share: float | None = None
    """The fraction of the outputs' error that this layer causes."""


@dataclass(frozen=True)
class OutputReport:
    name: str
    sqnr_db: float
    top1_agreement: float | None
    worst_channel_db: float | None = None
    """The lowest SQNR of any one channel. Older files lack it."""


@dataclass(frozen=True)
class ErrorReport:
    layers: tuple[LayerReport, ...] = ()
    outputs: tuple[OutputReport, ...] = ()
    calibration_samples: int = 0
    held_out_samples: int = 0
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The range that calibration saw at each input, or that the user fixed for it."""
    reference: ReferenceName = "imported graph"
    """What the outputs were measured against."""
