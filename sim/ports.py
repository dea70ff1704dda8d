"""The top level's AXI4-Stream ports, and how integer codes are packed into their beats."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array

PORT_BITS = tuple(8 << n for n in range(13))
"""The widths that `--port-bits` may have."""

WAKING_CYCLES = 8
"""The cycles that a folded core needs after a reset, for its constant streams to fill."""

Resync = Literal["tlast", "tuser"]
"""The signal that marks an input's frames: on their last beat, or on their first."""


@dataclass(frozen=True)
class StreamPort:
    """In `tdata` an element takes `element_bits`, a power of two, and the first one is lowest."""

    prefix: str
    beats: int
    lanes: int
    element_bits: int
    signed: bool
    handshake: bool = True
    """Without it there is no `tready` and no `tlast`, and a sample is one beat. Samples must then
    be at least the core's interval apart."""
    data_bits: int | None = None
    """With `--port-bits`, the width of `tdata`. A sample's `elements` then lie back to back."""
    elements: int | None = None
    resync: Resync | None = None
    waking_cycles: int | None = None
    """An input with no handshake must get no sample for so long after a reset."""

    def with_width(self, data_bits: int) -> "StreamPort":
        beats = ceil_div(self.size * self.element_bits, data_bits)
        lanes = max(data_bits // self.element_bits, 1)
        return replace(self, beats=beats, lanes=lanes, data_bits=data_bits, elements=self.size)

    @property
    def packing(self) -> dict[str, Any]:
        """Its entry in the manifest."""
        return {key: item for key, item in asdict(self).items() if item is not None}

    @property
    def size(self) -> int:
        """The codes of a sample."""
        return self.elements or self.beats * self.lanes

    @property
    def group(self) -> int:
        """The number of codes that lie back to back, before padding fills a byte."""
        return self.elements or self.lanes

    @property
    def beat_bytes(self) -> int:
        return ceil_div(self.data_bits or self.lanes * self.element_bits, 8)

    @property
    def sample_bytes(self) -> int:
        """Without those of the last beat that `tkeep` leaves out."""
        return self.size // self.group * ceil_div(self.group * self.element_bits, 8)

    @property
    def full_keep(self) -> int:
        return (1 << self.beat_bytes) - 1

    @property
    def last_keep(self) -> int:
        """The `tkeep` of a sample's last beat."""
        return self.full_keep >> self.beats * self.beat_bytes - self.sample_bytes

    @property
    def pins(self) -> dict[str, int]:
        """The width of each AXI4-Stream signal, by name."""
        pins = {"tdata": 8 * self.beat_bytes, "tvalid": 1}
        if self.handshake:
            pins |= {"tready": 1, "tlast": 1}
        if self.handshake and self.data_bits:
            pins["tkeep"] = self.beat_bytes
        if self.resync == "tuser":
            pins["tuser"] = 1
        return pins

    @property
    def flags(self) -> tuple[str, ...]:
        """The core's outputs that report a frame of the wrong length on this input."""
        return ("short", "long") if self.resync else ()

    def pack(self, codes: Array) -> Array:
        """Codes of any number of samples, as [beat, byte]. Bits that hold no code are zero."""
        fields = np.ascontiguousarray(codes, "<i8").reshape(-1, self.group, 1).view(np.uint8)
        bits = np.unpackbits(fields, axis=2, count=self.element_bits, bitorder="little")
        groups = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")
        padding = -groups.shape[1] % self.beat_bytes
        return np.pad(groups, ((0, 0), (0, padding))).reshape(-1, self.beat_bytes)

    def unpack(self, data: Array) -> Array:
        """The inverse of `pack`, as [sample, element]."""
        groups = data.reshape(-1, self.beat_bytes * (self.beats if self.elements else 1))
        bits = np.unpackbits(
            groups, axis=1, count=self.group * self.element_bits, bitorder="little"
        )
        fields = bits.reshape(-1, self.element_bits)
        top = np.repeat(fields[:, -1:] * self.signed, 64 - self.element_bits, 1).astype(np.uint8)
        codes = np.packbits(np.hstack([fields, top]), axis=1, bitorder="little").view("<i8")
        return codes.reshape(-1, self.size)
