"""The boards that `--board` can name."""

from dataclasses import dataclass
from typing import TypeAlias

from hwexport.errors import InputError


@dataclass(frozen=True)
class BoardMemory:
    """The DRAM that a core can use."""

    size_bytes: int
    data_bits: int
    bytes_per_cycle: float
    """What the planner may count on."""


@dataclass(frozen=True)
class Sdram(BoardMemory):
    """An SDR SDRAM of 16 bits, on an ECP5's pins."""

    chip: str
    """Its class in `litedram.modules`."""
    mhz: float
    """The design's default clock. It is the one at which LiteX runs this board's SDRAM."""


@dataclass(frozen=True)
class SerialBoard:
    """A board that the open tools can build for, and that has a serial port over USB."""

    title: str
    platform: str
    """Its module and class in amaranth-boards, which knows the oscillator and the pins."""
    part: str
    mhz: float
    """The default clock. It leaves room for the routing of a nearly full part."""
    baud: int
    """The highest rate that is chosen without `--baud`."""
    loader: str
    """Its name in openFPGALoader."""
    oscillator_at_pll: bool = False
    """Whether the oscillator is on the pad that an iCE40's PLL takes over."""
    held_high: tuple[tuple[str, str], ...] = ()
    """Further pins to drive, each as a resource and its subsignal."""
    memory: Sdram | None = None


@dataclass(frozen=True)
class ZynqBoard:
    """A board whose processor runs PYNQ, and reaches the core through AXI DMA."""

    title: str
    board_part: str
    """A pattern for its board files in Vivado."""
    part: str
    mhz: float
    port_bits: int
    """The width of the processor's ports to memory."""
    memory: BoardMemory


Board: TypeAlias = SerialBoard | ZynqBoard

BOARDS: dict[str, Board] = {
    "icebreaker": SerialBoard(
        "iCEBreaker",
        "icebreaker.ICEBreakerPlatform",
        "ice40up5k",
        mhz=24,
        baud=3_000_000,
        loader="ice40_generic",
        oscillator_at_pll=True,
    ),
    "ulx3s-85f": SerialBoard(
        "ULX3S-85F",
        "ulx3s.ULX3S_85F_Platform",
        "lfe5u-85f-6bg381c",
        mhz=75,
        baud=3_000_000,
        loader="ulx3s",
        held_high=(("esp32", "gpio0"),),  # the ESP32 can reprogram the FPGA if this is low
        memory=Sdram(32 << 20, 16, 1.75, "MT48LC16M16", mhz=50),
    ),
    "tangnano9k": SerialBoard(
        "Tang Nano 9K",
        "tang_nano_9k.TangNano9kPlatform",
        "gw1nr-lv9qn88pc6/i5",
        mhz=54,
        baud=1_000_000,
        loader="tangnano9k",
    ),
    "pynq-z2": ZynqBoard(
        "PYNQ-Z2",
        "tul.com.tw:pynq-z2:part0:*",
        "xc7z020clg400-1",
        100,
        64,
        BoardMemory(128 << 20, 64, 6),
    ),
    "kv260": ZynqBoard(
        "Kria KV260",
        "xilinx.com:kv260_som:part0:*",
        "xck26",
        200,
        128,
        BoardMemory(512 << 20, 128, 12),
    ),
}


def find_board(name: str) -> Board:
    if (board := BOARDS.get(name.strip().lower())) is None:
        raise InputError(
            f"The board {name!r} is unknown. There are {', '.join(BOARDS)}. For another board, "
            "export the core alone with --part."
        )
    return board
