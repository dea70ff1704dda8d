"""The user's choices for a quantization: global widths, and rules for single layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from hwexport.ir.ops.floating import Rounding
from hwexport.quantizer.number_format import Format

WIDE = 16
"""The width of an output, and of the input of a softmax or of the model's own rounding."""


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

    @property
    def softmax_step(self) -> float:
        """The coarsest step that the input of a softmax may have."""
        return 2.0 ** -max(3 + self.bits // 2, 6)

    def chosen(
        self, names: Iterable[str], key: Literal["bits", "weight_bits", "format", "rounding"]
    ) -> Any:
        """The field `key` of the last rule that sets it and matches one of `names`, or None."""
        for rule in reversed(self.rules):
            if getattr(rule, key) is not None and any(map(rule.matches, names)):
                return getattr(rule, key)
        return None
