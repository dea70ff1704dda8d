"""The host's side of the serial link. It drives a real port and a simulated one alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import serial

from hwexport.errors import ToolError
from hwexport.targets.hdl.boards import protocol
from hwexport.targets.hdl.boards.protocol import LinkCommand, LinkStatus, Message
from hwexport.targets.hdl.figures import LinkFigures

_ATTEMPTS = 6
_USB_SECONDS = 0.25
"""An allowance for the delays of a USB adapter and of the operating system."""
_PROGRAM = "Run `hwexport bitstream` on this export, and program the board as its README says."
_SLOWER = "Check the cable, or export again with a lower --baud."


@dataclass
class _InputChannel:
    position: int
    free: int
    """At least so many bytes fit in the board's buffer."""


def open_port(name: str, baud: int) -> serial.SerialBase:
    try:
        port = serial.Serial(name, baud, exclusive=True)
    except Exception as error:  # pyserial lets termios's own errors through
        raise ToolError(
            f"The serial port {name} cannot be opened: {error}. Check that the board is plugged "
            "in, that you may use the port, and that no other program has it open."
        ) from None
    with suppress(AttributeError, NotImplementedError, ValueError):
        port.set_low_latency_mode(True)  # FTDI adapters otherwise hold each reply for 16 ms
    return port


class SerialDriver:
    """Sends one request at a time, and repeats it until an intact reply comes."""

    def __init__(
        self,
        port: serial.SerialBase,
        link: LinkFigures,
        patience: float,
        clock: Callable[[], float] = time.monotonic,
        delay: float = _USB_SECONDS,
    ) -> None:
        """The core is stuck if nothing moves for `patience`. All times are seconds by `clock`."""
        self._port = port
        self._link = link
        self._patience = patience
        self._clock = clock
        self._where = f"The board on {port.name}"
        self._tag = 0
        self._has_answered = False
        self._inputs: list[_InputChannel] = []
        self._output_positions: list[int] = []
        """Both are empty until the board has been started, and after a run that failed."""
        longest = 2 * (link.buffer_bytes + 2 * (protocol.HEADER.size + protocol.CHECKSUM_BYTES + 1))
        self._timeout = delay + longest * protocol.BITS_PER_BYTE / link.baud
        with self._plugged_in():
            port.timeout = self._timeout
            port.write_timeout = _ATTEMPTS * self._timeout

    @contextmanager
    def _plugged_in(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # which pyserial's exceptions are
            raise ToolError(f"{self._where} is gone: {error}. Was it unplugged?") from None

    def _replies(self) -> Iterator[Message | None]:
        """The frames that arrive before the timeout. A corrupt one is None."""
        deadline = self._clock() + self._timeout
        pending = b""
        while True:
            is_late = self._clock() > deadline
            waiting = self._port.in_waiting  # type: ignore[attr-defined]  # every port has it
            data = self._port.read(max(waiting, 1))
            *frames, pending = (pending + data).split(bytes([protocol.FLAG]))
            yield from map(protocol.decode_frame, filter(None, frames))
            if is_late or not data:
                break
        if pending:
            yield None

    def _ask(
        self, command: LinkCommand, port: int = 0, position: int = 0, payload: bytes = b""
    ) -> Message:
        self._tag = (self._tag + 1) % 256  # it tells this request's replies from late ones
        request = Message(command, self._tag, port, position, len(payload), payload)
        is_corrupt = False
        for _ in range(_ATTEMPTS):
            with self._plugged_in():
                self._port.write(protocol.encode_frame(request))
                for reply in self._replies():
                    if reply is None or reply.port == LinkStatus.DAMAGED:
                        is_corrupt = True
                    elif (reply.command, reply.tag) == (command | protocol.REPLY, self._tag):
                        return self._accepted(reply)
        raise ToolError(self._silence(is_corrupt))

    def _silence(self, is_corrupt: bool) -> str:
        if self._has_answered and is_corrupt:
            return f"{self._where} exchanged {_ATTEMPTS} corrupt frames in a row. {_SLOWER}"
        if self._has_answered:
            return f"{self._where} has stopped answering. Was it unplugged, or switched off?"
        rate = f"at {self._link.baud:,} baud"
        if is_corrupt:
            return (
                f"{self._where} sends only corrupt frames {rate}, so it may hold another "
                f"bitstream. {_PROGRAM} If it is programmed already: {_SLOWER}"
            )
        return f"{self._where} does not answer {rate}. Is this its port? {_PROGRAM}"

    def _accepted(self, reply: Message) -> Message:
        self._has_answered = True
        if reply.port == LinkStatus.STOPPED:
            raise ToolError(f"{self._where} was reset or programmed during the run. Run it again.")
        if reply.port != LinkStatus.OK:
            raise ToolError(f"{self._where} refuses a request of this export. {_PROGRAM}")
        return reply

    def _identify(self) -> None:
        reply = self._ask(LinkCommand.IDENTIFY)
        if reply.position != protocol.VERSION:
            raise ToolError(
                f"{self._where} speaks version {reply.position} of the protocol, and this hwexport "
                f"version {protocol.VERSION}. Use the hwexport that made its bitstream."
            )
        if reply.payload.hex() != self._link.identity:
            raise ToolError(
                f"{self._where} holds the bitstream of another export: its design is "
                f"{reply.payload.hex()}, and this one is {self._link.identity}. {_PROGRAM}"
            )

    @property
    def is_started(self) -> bool:
        """If not, the next run begins with a reset of the core."""
        return bool(self._output_positions)

    def stop(self) -> None:
        """Make the next run begin with a reset of the core."""
        self._inputs = []
        self._output_positions = []

    def _advanced(self, position: int, count: int) -> int:
        return (position + count) % (2 * self._link.buffer_bytes)

    def _write(self, port: int, data: memoryview) -> int:
        """Returns how many bytes the board took. With no room, this only asks for the room."""
        channel = self._inputs[port]
        # Half a buffer, so that the core has one half to work on while the other is sent.
        chunk = bytes(data[: min(channel.free, self._link.buffer_bytes // 2)])
        reply = self._ask(LinkCommand.WRITE, port, channel.position, chunk)
        channel.position = self._advanced(channel.position, len(chunk))
        channel.free = reply.length
        if reply.position != channel.position:
            raise ToolError(f"{self._where} is out of step. Is another program using the port?")
        return len(chunk)

    def _read(self, port: int, most: int) -> bytes:
        position = self._output_positions[port]
        data = self._ask(LinkCommand.READ, port, position).payload[:most]
        self._output_positions[port] = self._advanced(position, len(data))
        return data

    def exchange(
        self, inputs: Sequence[bytes], sizes: Sequence[int], advance: Callable[[int], None]
    ) -> list[bytes]:
        """Send each input's bytes, and receive `sizes` bytes. `advance` is told what has moved."""
        if not self._output_positions:
            self._identify()
            self._ask(LinkCommand.START)
            self._inputs = [_InputChannel(0, self._link.buffer_bytes) for _ in inputs]
            self._output_positions = [0] * len(sizes)
        try:
            return self._stream([memoryview(data) for data in inputs], sizes, advance)
        except BaseException:
            self.stop()
            raise

    def _stream(
        self, unsent: list[memoryview], sizes: Sequence[int], advance: Callable[[int], None]
    ) -> list[bytes]:
        outputs = [bytearray() for _ in sizes]
        last_move = self._clock()
        while any(unsent) or any(len(x) < size for x, size in zip(outputs, sizes)):
            is_overdue = self._clock() - last_move > self._patience
            moved = 0
            for port in (port for port, data in enumerate(unsent) if data):
                count = self._write(port, unsent[port])
                unsent[port] = unsent[port][count:]
                moved += count
            # A request costs a round trip, so results pile up until the inputs stall.
            for port, size in enumerate(() if moved else sizes):
                if missing := size - len(outputs[port]):
                    data = self._read(port, missing)
                    outputs[port] += data
                    moved += len(data)
            advance(moved)
            if moved or any(data and x.free for data, x in zip(unsent, self._inputs)):
                last_move = self._clock()
            elif is_overdue:
                raise ToolError(
                    f"{self._where} answers, but its core has stopped. Run `hwexport verify` on "
                    "the export, and if that passes, export again with a lower --clock."
                )
        return list(map(bytes, outputs))
