"""The beats that a bench sends or expects on a port, with their `tlast`, `tuser` and `tkeep`."""

from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array
from hwexport.sim.ports import StreamPort

BROKEN_FRAMES = 2
"""Under stalls, a core with `--resync` gets a frame that is too long, and then one too short."""
_EXTRA_BEATS = 2
_JUNK = 0xA5


class Traffic(NamedTuple):
    data: Array
    """As [beat, byte]."""
    marks: Array
    """As [beat, byte]: `tlast`, `tuser`, and then the bits of `tkeep`."""


def _marks(port: StreamPort, beats: int, kept_bytes: int) -> Array:
    each = np.arange(beats)
    kept = np.arange(beats * port.beat_bytes).reshape(beats, -1) < kept_bytes
    columns = each == beats - 1, each == 0, np.packbits(kept, axis=1, bitorder="little")
    return np.column_stack(columns).astype(np.uint8)


def sample_marks(port: StreamPort) -> Array:
    """The marks of one well-formed sample."""
    return _marks(port, port.beats, port.sample_bytes)


def _frame(port: StreamPort, data: Array, beats: int) -> Traffic:
    """A sample's beats, cut or extended to a frame of the wrong length."""
    junk = np.full((_EXTRA_BEATS, port.beat_bytes), _JUNK, np.uint8)
    return Traffic(np.vstack([data, junk])[:beats], _marks(port, beats, beats * port.beat_bytes))


def input_traffic(port: StreamPort, codes: Array, seed: int) -> Traffic:
    """With a nonzero seed, whatever the core must not read is junk, and frames are broken."""
    samples = port.pack(codes).reshape(len(codes), -1)
    if seed:
        samples[:, port.sample_bytes :] = _JUNK
    marks = sample_marks(port)
    frames = [Traffic(sample.reshape(port.beats, -1), marks) for sample in samples]
    if seed and port.resync:
        frames[0] = _frame(port, frames[0].data, port.beats + _EXTRA_BEATS)
        if port.beats > 1:
            frames[1] = _frame(port, frames[1].data, port.beats // 2)
    traffic = Traffic(*map(np.vstack, zip(*frames)))
    if seed and port.resync != "tlast":
        traffic.marks[:, 0] = np.random.default_rng(seed).integers(0, 2, len(traffic.marks))
    return traffic


def due_flags(port: StreamPort, seed: int) -> list[int]:
    """How many frames of `input_traffic` the core must flag as short, and as long."""
    return [int(bool(seed) and port.beats > 1), int(bool(seed))]
