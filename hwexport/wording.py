"""What the terminal, the report and the error messages say in the same way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

RESOURCES = {"lut": "LUT", "ff": "FF", "dsp": "DSP", "bram_kbit": "BRAM kbit"}


def shortened(name: str, limit: float = 48) -> str:
    """The end of a long name tells most."""
    return name if len(name) <= limit else "..." + name[3 - int(limit) :]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def layer_totals(stages: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, int]]:
    """A design's figures by layer. The stages of an export of version 1 lack some."""
    totals: dict[str, dict[str, int]] = {}
    for stage in stages:
        own = totals.setdefault(stage.get("layer", stage["name"]), {})
        own["cycles"] = max(own.get("cycles", 0), stage["cycles"])
        for key in "multipliers", *RESOURCES:
            own[key] = own.get(key, 0) + stage.get(key, 0)
    return totals


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_scale(scale: float | Sequence[float]) -> str:
    """A port's scale, or the range of those of its channels."""
    return f"{min(scale):.6g}..{max(scale):.6g}" if isinstance(scale, Sequence) else f"{scale:.6g}"


def against(reference: str) -> str:
    return "against onnxruntime" if reference == "onnxruntime" else "against the imported graph"
