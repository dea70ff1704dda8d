"""A core's AXI4 port to external memory, and the timing of the memory that stands in for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

PREFIX = "m_axi"
BASE_PIN = "dram_base"
ERROR_PIN = "dram_error"
ALIGNMENT = 4096
"""Of the base address. No burst crosses a multiple of it."""

READ_LATENCY = 64
"""The cycles from a burst's address to its first beat."""
WRITE_LATENCY = 32
"""The cycles from a burst's last beat to its response."""
OUTSTANDING = 8
"""The bursts that can be open in each direction."""
REFRESH_PERIOD = 2048
REFRESH_CYCLES = 64
"""In so many cycles of each period, no beat moves."""
SIMULATED_BASE = 0x7FFF_F000
"""Adding an offset to it carries through every bit of the address."""

Transfer = Literal["read", "write"]


class MemoryPin(NamedTuple):
    bits: int
    is_output: bool


def axi_pins(data_bits: int) -> dict[str, MemoryPin]:
    """The master's signals, by their names in the AXI specification. Its only ID is zero."""
    address = {"id": 1, "addr": 32, "len": 8, "size": 3, "burst": 2}
    channels = {
        "aw": address,
        "w": {"data": data_bits, "strb": data_bits // 8, "last": 1},
        "b": {"id": 1, "resp": 2},
        "ar": address,
        "r": {"id": 1, "data": data_bits, "resp": 2, "last": 1},
    }
    pins: dict[str, MemoryPin] = {}
    for channel, fields in channels.items():
        sends = channel not in ("b", "r")
        pins |= {channel + x: MemoryPin(bits, sends) for x, bits in (fields | {"valid": 1}).items()}
        pins[f"{channel}ready"] = MemoryPin(1, not sends)
    return pins


def memory_pins(data_bits: int) -> dict[str, MemoryPin]:
    """All that a core with external memory has beyond its clock, its reset and its streams."""
    pins = {f"{PREFIX}_{name}": pin for name, pin in axi_pins(data_bits).items()}
    return pins | {BASE_PIN: MemoryPin(32, False), ERROR_PIN: MemoryPin(1, True)}


@dataclass(frozen=True)
class MemoryPort:
    image: Path
    """The core may read these bytes at the base address, and never writes them."""
    size_bytes: int
    data_bits: int
    bytes_per_cycle: float
    failing: Transfer | None = None
    """The memory answers the first such transfer with an error."""


def failure_setting(port: MemoryPort | None) -> dict[str, str]:
    """For a harness's environment, so that a failing memory needs no other build."""
    return {"HWEXPORT_MEMORY_FAILS": (port and port.failing) or ""}


def memory_header(port: MemoryPort | None) -> str:
    """The constants of `axi_memory.h`."""
    constants: dict[str, float] = {"MEMORY": int(port is not None)}
    if port:
        constants |= {
            "BEAT_BYTES": port.data_bits // 8,
            "BYTES_PER_CYCLE": port.bytes_per_cycle,
            "PAGE_BYTES": ALIGNMENT,
            "READ_LATENCY": READ_LATENCY,
            "WRITE_LATENCY": WRITE_LATENCY,
            "OUTSTANDING": OUTSTANDING,
            "REFRESH_PERIOD": REFRESH_PERIOD,
            "REFRESH_CYCLES": REFRESH_CYCLES,
            "IMAGE_BYTES": port.image.stat().st_size,
            "SIZE_BYTES": port.size_bytes,
        }
    return "".join(f"#define {name} {number}\n" for name, number in constants.items())
