"""The top level's AXI4-Stream ports, and how integer codes are packed into their beats."""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array


@dataclass(frozen=True)
class StreamPort:
    """In `tdata` an element takes `element_bits`, a power of two, and the first one is lowest."""

    prefix: str
    beats: int
    lanes: int
    element_bits: int
    signed: bool
    handshake: bool = True
    """Without it there is no `tready` and no `tlast`, and a sample is one beat."""

    @property
    def beat_bytes(self) -> int:
        return ceil_div(self.lanes * self.element_bits, 8)

    @property
    def pins(self) -> dict[str, int]:
        """The width of each signal, by name."""
        flags = ("tvalid", "tready", "tlast") if self.handshake else ("tvalid",)
        return {"tdata": 8 * self.beat_bytes, **dict.fromkeys(flags, 1)}

    def pack(self, codes: Array) -> Array:
        """Codes of any number of samples, as [beat, byte]."""
        fields = np.ascontiguousarray(codes, "<i8").reshape(-1, self.lanes, 1).view(np.uint8)
        bits = np.unpackbits(fields, axis=2, count=self.element_bits, bitorder="little")
        return np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")

    def unpack(self, data: Array) -> Array:
        """The inverse of `pack`, as [sample, element]."""
        count = self.lanes * self.element_bits
        bits = np.unpackbits(
            data.reshape(-1, self.beat_bytes), axis=1, count=count, bitorder="little"
        )
        fields = bits.reshape(-1, self.element_bits)
        top = np.repeat(fields[:, -1:] * self.signed, 64 - self.element_bits, 1).astype(np.uint8)
        codes = np.packbits(np.hstack([fields, top]), axis=1, bitorder="little").view("<i8")
        return codes.reshape(-1, self.beats * self.lanes)
