"""What the user can choose about a quantization."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from hwexport.errors import InputError
from hwexport.ir.ops.floating import Rounding
from hwexport.quantizer.linear import Format

WIDE = 16
"""The bits of an output, and of what a softmax or the model's own rounding reads."""


@dataclass(frozen=True)
class LayerRule:
    """Choices for the layers that hold an ONNX node or input whose name matches `pattern`."""

    pattern: str
    bits: int | None = None
    weight_bits: int | None = None
    format: Format | None = None
    rounding: Rounding | None = None

    def matches(self, name: str) -> bool:
        return name == self.pattern or fnmatchcase(name, self.pattern)


@dataclass(frozen=True)
class Settings:
    bits: int = 8
    weight_bits: int | None = None
    power_of_two: bool = False
    input_formats: Mapping[str, Format] = field(default_factory=dict)
    rules: tuple[LayerRule, ...] = ()

    def chosen(self, names: Iterable[str], key: str) -> Any:
        """What the last rule that matches one of the names says, or None."""
        for rule in reversed(self.rules):
            if getattr(rule, key) is not None and any(map(rule.matches, names)):
                return getattr(rule, key)
        return None


def parse_format(text: str) -> Format:
    """`uintN`, `intN`, either with `*SCALE`, `Qm.n` (m counts the sign bit), or `bipolar`."""
    if text == "bipolar":
        return Format.of(2, 0.5, 0, 1)
    try:
        if found := re.fullmatch(r"(u?)int(\d+)(?:\*([^/]+)(?:/(.+))?)?", text):
            bits = int(found[2])
            scale = float(found[3] or 1) / float(found[4] or 1)
        elif found := re.fullmatch(r"(U?)Q(-?\d+)\.(\d+)", text):
            bits = int(found[2]) + int(found[3])
            scale = 2.0 ** -int(found[3])
    except (ValueError, ZeroDivisionError):
        found = None
    if not found or not 1 <= bits <= 32 or not 1e-30 < scale < 1e30:
        raise InputError(
            f"{text!r} is not a number format. Give uintN or intN (as in uint8 or uint8*0.00392), "
            "Qm.n (as in Q4.4), or bipolar, with 1 to 32 bits and a positive scale."
        )
    lo = 0 if found[1] else -(1 << bits - 1)
    return Format.of(scale, 0, lo, lo + (1 << bits) - 1)
