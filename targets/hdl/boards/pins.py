"""A board's oscillator and pins from amaranth-boards, and the constraint files that name them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from hwexport.targets.hdl.boards.catalog import SerialBoard

_SDRAM = {"clk": "clk", "cke": "clk_en", "cs_n": "cs", "ras_n": "ras", "cas_n": "cas", "we_n": "we"}
_SDRAM |= {"ba": "ba", "a": "a", "dm": "dqm", "dq": "dq"}
"""LiteDRAM's name for each signal, and that of amaranth-boards."""


class PackagePin(NamedTuple):
    site: str
    attributes: Mapping[str, object]


Pinout = Mapping[str, PackagePin]
"""By the name of the top module's port."""


def _platform(board: SerialBoard) -> Any:
    module, name = board.platform.split(".")
    return getattr(import_module(f"amaranth_boards.{module}"), name)()


def oscillator_mhz(board: SerialBoard) -> float:
    return float(_platform(board).default_clk_frequency) / 1e6


def _sdram_pins(board: SerialBoard) -> dict[str, Any]:
    """By the names of the controller's ports."""
    chip = _platform(board).request("sdram", dir="-")
    return {f"sdram_{ours}": getattr(chip, theirs).io.metadata for ours, theirs in _SDRAM.items()}


def sdram_widths(board: SerialBoard) -> dict[str, int]:
    return {name: len(pins) for name, pins in _sdram_pins(board).items()}


def pinout(board: SerialBoard, with_sdram: bool = False) -> Pinout:
    platform = _platform(board)
    uart = platform.request("uart", dir="-")
    ports = {"osc": platform.request(platform.default_clk, dir="-"), "rx": uart.rx, "tx": uart.tx}
    for resource, signal in board.held_high:
        ports[f"{resource}_{signal}"] = getattr(platform.request(resource, dir="-"), signal)
    found = {name: port.io.metadata[0] for name, port in ports.items()}
    for name, pins in _sdram_pins(board).items() if with_sdram else ():
        found |= {f"{name}[{n}]" if len(pins) > 1 else name: pin for n, pin in enumerate(pins)}
    return {name: PackagePin(pin.name, pin.attrs) for name, pin in found.items()}


def _settings(pin: PackagePin) -> str:
    return " ".join(f"{key}={item}" for key, item in pin.attributes.items())


def pcf_lines(name: str, pin: PackagePin) -> list[str]:
    pull = "-pullup yes " if pin.attributes.get("PULLUP") else ""
    return [f"set_io {pull}{name} {pin.site}"]


def lpf_lines(name: str, pin: PackagePin) -> list[str]:
    return [f'LOCATE COMP "{name}" SITE "{pin.site}";', f'IOBUF PORT "{name}" {_settings(pin)};']


def cst_lines(name: str, pin: PackagePin) -> list[str]:
    return [f'IO_LOC "{name}" {pin.site};', f'IO_PORT "{name}" {_settings(pin)};']
