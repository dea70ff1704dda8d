"""Models of PYNQ's DMA channels, on the ports of a core in Verilator."""

from enum import IntEnum

import numpy as np

from hwexport.ir.graph import Array
from hwexport.sim.interactive import LiveSimulation
from hwexport.sim.job import SimulatedCore

_POLL_CYCLES = 2000
"""The most cycles that pass while the driver reads a status register."""


class _DmaState(IntEnum):
    IDLE = 0
    BUSY = 1
    FAILED = 2


class SimulatedChannel:
    """It has the members of a channel of `pynq.lib.DMA` in simple mode, and keeps their rules."""

    def __init__(self, simulation: LiveSimulation, index: int) -> None:
        self._simulation = simulation
        self._index = index
        self._state = _DmaState.IDLE
        self._buffer: Array = np.zeros(0, np.uint8)
        self._moved = b""
        self.transferred = 0

    def _ask(self, cycles: int, data: bytes = b"") -> _DmaState:
        status, self._moved = self._simulation.ask((self._index, cycles), data)
        self._state = _DmaState(status)
        return self._state

    @property
    def idle(self) -> bool:
        return self._ask(_POLL_CYCLES) == _DmaState.IDLE

    @property
    def error(self) -> bool:
        return self._state == _DmaState.FAILED

    def transfer(self, array: Array) -> None:
        if self._state != _DmaState.IDLE:
            raise RuntimeError("DMA channel not idle")
        self._buffer = array
        self.transferred = 0
        self._ask(0, array.tobytes())

    def wait(self) -> None:
        """As on a board, the processor sees the received bytes only after this call."""
        while not self.idle:
            if self.error:
                raise RuntimeError("DMA Internal Error")
        self.transferred = len(self._moved)
        self._buffer[: self.transferred] = np.frombuffer(self._moved, np.uint8)


class SimulatedDma(LiveSimulation):
    """`channels` has one for each port, by its prefix. The ports need `tkeep`."""

    def __init__(self, core: SimulatedCore) -> None:
        ports = [*core.all_inputs, *core.all_outputs]
        listed = (
            f"CHANNEL({x.prefix}, {x.beat_bytes}, {int(x in core.all_inputs)})" for x in ports
        )
        super().__init__(core, "dma.cpp", {"channels.h": f"#define CHANNELS {' '.join(listed)}\n"})
        self.channels = {x.prefix: SimulatedChannel(self, n) for n, x in enumerate(ports)}
