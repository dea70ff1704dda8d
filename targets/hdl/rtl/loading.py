"""Memories that are written at run time, and the image that holds their contents."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.graph import Array
from hwexport.targets.hdl.rtl.roms import PLACES, Rom


@dataclass(frozen=True, eq=False)
class LoadedRom(Rom):
    """Its fields may hold anything in `declared`, so every bit of them is stored."""

    declared: Bounds

    @cached_property
    def lo(self) -> Array:
        return np.broadcast_to(self.declared.lo, self.words.shape[1])

    @cached_property
    def hi(self) -> Array:
        return np.broadcast_to(self.declared.hi, self.words.shape[1])

    @cached_property
    def _stored(self) -> Array:
        return np.asarray(self._widths[:, None] > PLACES)


def rom_of(words: Array, declared: Bounds | None) -> Rom:
    return LoadedRom(words, declared) if declared else Rom(words)


class WritePort:
    """The wires on which the loader writes one memory, and all its copies."""

    def __init__(self, name: str, rom: LoadedRom) -> None:
        self.rom = rom
        self.write: Any = hdl.Signal(name=f"load_{name}")
        self.address: Any = hdl.Signal(width(0, rom.depth - 1), name=f"load_{name}_address")
        self.data: Any = hdl.Signal(rom.width, name=f"load_{name}_data")


@dataclass
class LoadBus:
    """The write ports of a design, in the order of the image."""

    ports: dict[str, WritePort] = field(default_factory=dict)

    def port(self, name: str, rom: LoadedRom) -> WritePort:
        if name not in self.ports:
            self.ports[name] = WritePort(name, rom)
        return self.ports[name]

    def image(self, beat_bytes: int) -> bytes:
        """Each row in whole bytes, the highest first, and then zeros up to a whole beat."""
        data = b"".join(rows.tobytes() for x in self.ports.values() for rows in x.rom.packed())
        return data + bytes(-len(data) % beat_bytes)
