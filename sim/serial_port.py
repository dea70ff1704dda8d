"""A pyserial port whose other end is a board's design in Verilator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import serial

from hwexport.sim.interactive import LiveSimulation
from hwexport.sim.job import SimulatedCore

_ONE_CYCLE = 65536
_IDEAL_CLOCK = """\
module {top}_clock (input wire osc, output wire clock, output wire locked, shifted);
  reg [7:0] settling = 0;
  assign clock = osc;
  assign shifted = !osc;
  assign locked = &settling;
  always @(posedge osc) if (!locked) settling <= settling + 8'd1;
endmodule
"""


@dataclass(frozen=True)
class SimulatedBoard(SimulatedCore):
    """A top module with the pins `osc`, `rx` and `tx`."""

    paths: tuple[Path, ...] = ()

    @property
    def sources(self) -> list[Path]:
        return list(self.paths)


def simulated_board(core: SimulatedCore, folder: Path) -> SimulatedBoard:
    """The design in `folder`. A PLL is analogue, so `osc` runs at its frequency and passes it."""
    own = (folder.resolve() / f"{core.top}_{name}.v" for name in ("board", "link", "link_memories"))
    models = {"ideal_clock.v": _IDEAL_CLOCK.format(top=core.top)}
    fields: dict[str, Any] = vars(core) | {"top": f"{core.top}_board", "models": models}
    return SimulatedBoard(**fields, paths=(*core.sources, *own))


class SimulatedSerial(serial.SerialBase):
    """Its timeouts are in simulated seconds, which pass only while the host waits in `read`."""

    def __init__(self, board: SimulatedBoard, hz: float, baud: int) -> None:
        self._hz = hz
        self._unsent = b""
        self._unread = b""
        super().__init__(baudrate=baud)
        self.name = "the simulated port"
        self._simulation = LiveSimulation(board, "uart.cpp", board.models)

    def seconds(self) -> float:
        return self._simulation.cycle / self._hz

    @property
    def in_waiting(self) -> int:
        return len(self._unread)

    def write(self, data: Any, /) -> int:
        self._unsent += bytes(data)
        return len(data)

    def read(self, size: int = 1, /) -> bytes:
        if (missing := size - len(self._unread)) > 0:
            bit = round(self._hz / self.baudrate * _ONE_CYCLE)
            cycles = int((self.timeout or 0) * self._hz)
            self._unread += self._simulation.ask((bit, cycles, missing), self._unsent)[1]
            self._unsent = b""
        data = self._unread[:size]
        self._unread = self._unread[size:]
        return data

    def close(self) -> None:
        if hasattr(self, "_simulation"):  # it is also called if the build failed
            self._simulation.close()
