"""The serial link's protocol, which the gateware and the host share. See docs/boards.md."""

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

from hwexport.errors import InputError

VERSION = 1
FLAG = 0x7E
ESCAPE = 0x7D
ESCAPED_BIT = 0x20
REPLY = 0x80
"""Set in the command of a reply."""
HEADER = struct.Struct("<BBBHH")
CHECKSUM_BYTES = 4
IDENTITY_BYTES = 16
MAX_PORTS = 256
BITS_PER_BYTE = 10
"""With the start bit and the stop bit."""
MEMORY_REQUEST = struct.Struct("<BIII")
"""To the loader of a board's DRAM: a command, the first word, the count of words, and a CRC-32."""
WORD_BYTES = 2

_BAUDS = 3_000_000, 2_000_000, 1_500_000, 1_000_000, 921_600, 460_800, 230_400, 115_200, 57_600
_LEAST_DIVISOR = 8
_BAUD_TOLERANCE = 0.02


class LinkCommand(IntEnum):
    IDENTIFY = 0
    START = 1
    WRITE = 2
    READ = 3


class LinkStatus(IntEnum):
    OK = 0
    DAMAGED = 1
    UNKNOWN = 2
    STOPPED = 3


class MemoryCommand(IntEnum):
    STORE = 0
    CHECK = 1
    RELEASE = 2


class Message(NamedTuple):
    command: int
    tag: int
    port: int = 0
    """In a reply, this is the status."""
    position: int = 0
    length: int = 0
    payload: bytes = b""


def _escaped(byte: int) -> tuple[bytes, bytes]:
    return bytes([byte]), bytes([ESCAPE, byte ^ ESCAPED_BIT])


def encode_frame(message: Message) -> bytes:
    body = HEADER.pack(*message[:-1]) + message.payload
    body += zlib.crc32(body).to_bytes(CHECKSUM_BYTES, "little")
    return bytes([FLAG]) + body.replace(*_escaped(ESCAPE)).replace(*_escaped(FLAG)) + bytes([FLAG])


def decode_frame(frame: bytes) -> Message | None:
    """The message in the bytes between two flags, or None if they are corrupt."""
    plain = frame.replace(*_escaped(FLAG)[::-1]).replace(*_escaped(ESCAPE)[::-1])
    body = plain[:-CHECKSUM_BYTES]
    checksum = int.from_bytes(plain[-CHECKSUM_BYTES:], "little")
    if len(body) < HEADER.size or zlib.crc32(body) != checksum:
        return None
    command, tag, port, position, length = HEADER.unpack_from(body)
    return Message(command, tag, port, position, length, body[HEADER.size :])


def divisor(mhz: float, baud: int) -> int:
    """The cycles of one bit."""
    return round(mhz * 1e6 / baud)


def _suits(mhz: float, baud: int) -> bool:
    cycles = divisor(mhz, baud)
    return cycles >= _LEAST_DIVISOR and abs(cycles * baud / (mhz * 1e6) - 1) <= _BAUD_TOLERANCE


def choose_baud(mhz: float, highest: int, asked: int | None) -> int:
    """The rate that was asked for, or else the highest common one that the clock can make."""
    usable = next(baud for baud in _BAUDS if baud <= highest and _suits(mhz, baud))
    if asked is not None and not _suits(mhz, asked):
        raise InputError(
            f"--baud {asked} cannot be made from {mhz:g} MHz: a bit must take {_LEAST_DIVISOR} or "
            f"more whole cycles, to within {_BAUD_TOLERANCE:.0%}. Try --baud {usable}."
        )
    return asked or usable
