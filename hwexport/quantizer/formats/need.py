"""The constraints that the readers of a tensor put on its format."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    """What a reader needs of a tensor's format. `a | b` satisfies both readers."""

    wide: bool = False
    """The tensor gets 16 bits, whatever `--bits` says."""
    per_channel: bool = True
    """Each channel may have a scale of its own."""
    padded: bool = False
    """The tensor is padded with zeros, so one code must stand for zero in all channels."""
    extra: int = 0
    """Bits to add to the layer's own width."""
    step: float = math.inf
    """The coarsest step allowed. A softmax needs one, since it reads differences of inputs."""
    centered: bool = False
    """The tensor is a factor of a product. Subtracting a zero point would cost it a bit."""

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
