"""The constraints that the readers of a tensor put on its format."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    wide: bool = False
    per_channel: bool = True
    """Each channel may have a scale of its own."""
    padded: bool = False
    """One code must stand for zero in all channels."""
    extra: int = 0
    """Bits beyond the layer's own."""
    step: float = math.inf
    """The coarsest step that will do. A softmax sees differences, however large its inputs."""
    centered: bool = False
    """It is a factor, which a zero point would make a bit wider."""

    def __or__(self, other: "Need") -> "Need":
        return Need(
            self.wide or other.wide,
            self.per_channel and other.per_channel,
            self.padded or other.padded,
            max(self.extra, other.extra),
            min(self.step, other.step),
            self.centered or other.centered,
        )


OUTPUT = Need(wide=True, per_channel=False)
"""What an output port needs: 16 bits and one scale."""
