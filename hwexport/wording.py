"""What the terminal, the report and the error messages say in the same way."""

from collections.abc import Iterable, Sequence

RESOURCES = {"lut": "LUT", "ff": "FF", "dsp": "DSP", "bram_kbit": "BRAM kbit"}
_HUGE = {"huge_ram_kbit": "URAM/SPRAM kbit"}


def resource_names(huge_ram_kbit: int) -> dict[str, str]:
    """Few designs use UltraRAM or SPRAM, so it is listed only for those."""
    return RESOURCES | _HUGE if huge_ram_kbit else RESOURCES


def shortened(name: str, limit: float = 48) -> str:
    """Keep the end of a long name, which is the part that tells layers apart."""
    return name if len(name) <= limit else "..." + name[3 - int(limit) :]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_scale(scale: float | Sequence[float]) -> str:
    """A port's scale, or the range of those of its channels."""
    return f"{min(scale):.6g}..{max(scale):.6g}" if isinstance(scale, Sequence) else f"{scale:.6g}"


def against(reference: str) -> str:
    return "against onnxruntime" if reference == "onnxruntime" else "against the imported graph"
