"""What a bitstream takes in each family, beyond the commands of `synth --route`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hwexport.errors import InputError
from hwexport.targets.hdl.boards import pins, plls
from hwexport.targets.hdl.boards.catalog import SerialBoard
from hwexport.targets.hdl.boards.plls import PllSetting
from hwexport.targets.hdl.devices.parts import find_part


@dataclass(frozen=True)
class BitstreamFlow:
    """In the commands, `{pins}`, `{bitstream}` and `{die}` are filled in."""

    pll_settings: Callable[[SerialBoard, float], Iterator[PllSetting]]
    constraint_lines: Callable[[str, pins.PackagePin], list[str]]
    constraint_suffix: str
    nextpnr_options: tuple[str, ...]
    packer: tuple[str, ...]
    """It comes with the family's nextpnr."""
    bitstream_suffix: str


_FLOWS = {
    "ice40": BitstreamFlow(
        plls.ice40_settings,
        pins.pcf_lines,
        "pcf",
        ("--pcf", "{pins}", "--asc", "routed.asc"),
        ("yowasp-icepack", "routed.asc", "{bitstream}"),
        "bin",
    ),
    "ecp5": BitstreamFlow(
        plls.ecp5_settings,
        pins.lpf_lines,
        "lpf",
        ("--lpf", "{pins}", "--textcfg", "routed.config"),
        ("yowasp-ecppack", "--compress", "routed.config", "{bitstream}"),
        "bit",
    ),
    "gowin": BitstreamFlow(
        plls.gowin_settings,
        pins.cst_lines,
        "cst",
        ("--vopt", "cst={pins}", "--write", "routed.json"),
        ("gowin_pack", "-d", "{die}", "-o", "{bitstream}", "routed.json"),
        "fs",
    ),
}


def flow_of(board: SerialBoard) -> BitstreamFlow:
    return _FLOWS[find_part(board.part).family.name]


def clock_setting(
    board: SerialBoard, mhz: float, needs_pll: bool = False
) -> tuple[float, PllSetting | None]:
    """The fastest clock of at most `mhz`, and its PLL unless the oscillator itself serves."""
    source = pins.oscillator_mhz(board)
    clocks: list[tuple[float, PllSetting | None]] = [] if needs_pll else [(source, None)]
    clocks += [(round(x.mhz, 6), x) for x in flow_of(board).pll_settings(board, source)]
    if slow_enough := [clock for clock in clocks if clock[0] <= mhz]:
        return max(slow_enough, key=lambda clock: clock[0])
    least = min(clock[0] for clock in clocks)
    raise InputError(
        f"--clock {mhz:g} is too slow: the {board.title} makes no clock below {least:g} MHz."
    )
