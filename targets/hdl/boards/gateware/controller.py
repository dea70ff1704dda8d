"""The state machine that checks each request, carries it out, and sends the reply."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from amaranth import hdl
from amaranth.lib import wiring
from amaranth.lib.crc.catalog import CRC32_ISO_HDLC

from hwexport.targets.hdl.boards import protocol
from hwexport.targets.hdl.boards.gateware.buffers import CommitFifo, ReplayFifo
from hwexport.targets.hdl.boards.gateware.stuffing import SYMBOLS
from hwexport.targets.hdl.boards.protocol import LinkCommand, LinkStatus
from hwexport.targets.hdl.rtl.logic import Wire

_SETTLING = 7
"""The cycles in which the next symbol of a reply passes its registers. A byte takes far longer."""


def _selected(options: Iterable[tuple[Wire, Wire]]) -> Wire:
    """A one-hot mux of (select, value), which gives zero if nothing is selected."""
    return reduce(operator.or_, (hdl.Mux(select, value, 0) for select, value in options))


class LinkController(wiring.Component):
    """It is half duplex: what arrives during a reply is lost. `requests` is never stalled.

    A request has no effect before its checksum has passed. A new command is a member of
    `LinkCommand`, a flag in `_decode`, and its effect in `_execute`.
    """

    def __init__(
        self, identity: bytes, inputs: Sequence[CommitFifo], outputs: Sequence[ReplayFifo]
    ) -> None:
        streams = {"requests": wiring.In(SYMBOLS), "replies": wiring.Out(SYMBOLS)}
        super().__init__({**streams, "restart": wiring.Out(1)})
        self.header = [f"Serves protocol {protocol.VERSION} for the design {identity.hex()}."]
        self._identity = identity
        self._inputs = inputs
        self._outputs = outputs
        self._crc = CRC32_ISO_HDLC(data_width=8).create()
        # One shift register takes the request's header, and then sends the reply's.
        self._command = hdl.Signal(8, name="command")
        self._port = hdl.Signal(8, name="port_or_status")
        self._position = hdl.Signal(16, name="position")
        self._length = hdl.Signal(16, name="length")
        tag = hdl.Signal(8, name="tag")
        self._fields = hdl.Cat(self._command, tag, self._port, self._position, self._length)
        self._index = hdl.Signal(range(protocol.HEADER.size), name="byte_index")
        self._identifies = hdl.Signal(name="identifies")
        self._starts = hdl.Signal(name="starts")
        self._writes = hdl.Signal(len(inputs), name="writes")
        self._reads = hdl.Signal(len(outputs), name="reads")
        self._actions = hdl.Cat(self._identifies, self._starts, self._writes, self._reads)
        self._intact = hdl.Signal(name="intact")
        self._overflowed = hdl.Signal(name="overflowed")
        self._started = hdl.Signal(name="started")
        self._pause = hdl.Signal(range(_SETTLING + 1), name="pause")

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        m.submodules.crc = self._crc
        m.d.comb += self.requests.ready.eq(1)
        m.d.sync += self.restart.eq(0)
        with m.If(self._pause != 0):
            m.d.sync += self._pause.eq(self._pause - 1)
        with m.FSM(name="link"):
            self._receive(m)
            self._execute(m)
            self._reply(m)
        return m

    def _count(self, m: Any, length: int, following: str) -> None:
        """Count one byte of a field, and move on after its last."""
        m.d.sync += self._index.eq(self._index + 1)
        with m.If(self._index == length - 1):
            m.d.sync += self._index.eq(0)
            m.next = following

    def _decode(self) -> list[Any]:
        def on_port(command: LinkCommand, ports: int) -> Wire:
            return hdl.Cat((self._command == command) & (self._port == n) for n in range(ports))

        return [
            self._identifies.eq(self._command == LinkCommand.IDENTIFY),
            self._starts.eq(self._command == LinkCommand.START),
            self._writes.eq(on_port(LinkCommand.WRITE, len(self._inputs))),
            self._reads.eq(on_port(LinkCommand.READ, len(self._outputs))),
        ]

    def _receive(self, m: Any) -> None:
        crc = self._crc
        byte = hdl.Signal(8, name="received")
        got_byte = hdl.Signal(name="got_byte")
        got_flag = hdl.Signal(name="got_flag")
        in_payload = self._writes.any() & (self._length != 0)
        listen = [
            byte.eq(self.requests.payload[:8]),
            got_byte.eq(self.requests.valid & ~self.requests.payload[8]),
            got_flag.eq(self.requests.valid & self.requests.payload[8]),
        ]
        with m.State("HEADER"):
            m.d.sync += [*listen, self._intact.eq(0), self._overflowed.eq(0)]
            m.d.comb += [crc.data.eq(byte), crc.valid.eq(got_byte)]
            with m.If(got_byte):
                m.d.sync += self._fields.eq(hdl.Cat(self._fields[8:], byte))
                self._count(m, protocol.HEADER.size, "BODY")
            with m.If(got_flag & (self._index != 0)):
                m.next = "CHECK"
        with m.State("BODY"):
            m.d.sync += [
                *listen,
                *self._decode(),
                self._intact.eq(crc.match_detected & ~in_payload),
            ]
            m.d.comb += [crc.data.eq(byte), crc.valid.eq(got_byte)]
            m.d.comb += [fifo.i[0].payload.eq(byte) for fifo in self._inputs]
            with m.If(got_byte & in_payload):
                m.d.sync += self._length.eq(self._length - 1)
                for writes, fifo in zip(self._writes, self._inputs):
                    m.d.comb += fifo.i[0].valid.eq(writes)
                    with m.If(writes & ~fifo.i[0].ready):
                        m.d.sync += self._overflowed.eq(1)
            with m.If(got_flag):
                m.next = "CHECK"

    def _execute(self, m: Any) -> None:
        status = self._port
        with m.State("CHECK"):
            m.d.sync += [self._index.eq(0), status.eq(LinkStatus.OK)]
            with m.If(~self._intact):
                m.d.sync += [status.eq(LinkStatus.DAMAGED), self._actions.eq(0)]
            with m.Elif(self._actions == 0):
                m.d.sync += status.eq(LinkStatus.UNKNOWN)
            with m.Elif(~self._started & ~self._identifies & ~self._starts):
                m.d.sync += [status.eq(LinkStatus.STOPPED), self._actions.eq(0)]
            m.next = "EXECUTE"
        with m.State("EXECUTE"):
            for writes, fifo in zip(self._writes, self._inputs):
                # A repeated request has an old position, so its bytes are not taken twice.
                is_next = self._position[: len(fifo.committed)] == fifo.committed
                m.d.comb += fifo.commit.eq(writes & is_next & ~self._overflowed)
                m.d.comb += fifo.discard.eq(~fifo.commit)
            for reads, replay in zip(self._reads, self._outputs):
                m.d.comb += [replay.seek.eq(reads), replay.position.eq(self._position)]
            m.d.sync += [
                self.restart.eq(self._starts),
                self._started.eq(self._started | self._starts),
                self._pause.eq(_SETTLING),
            ]
            m.next = "ANSWER"
        with m.State("ANSWER"), m.If(self._pause == 0):
            written = list(zip(self._writes, self._inputs))
            positions = [(self._identifies, protocol.VERSION), (self._reads.any(), self._position)]
            positions += [(writes, fifo.committed) for writes, fifo in written]
            lengths = [(self._identifies, len(self._identity))]
            lengths += [(writes, fifo.free) for writes, fifo in written]
            lengths += [(reads, fifo.held) for reads, fifo in zip(self._reads, self._outputs)]
            m.d.sync += [
                self._command.eq(self._command | protocol.REPLY),
                self._position.eq(_selected(positions)),
                self._length.eq(_selected(lengths)),
            ]
            m.next = "OPEN"

    def _reply(self, m: Any) -> None:
        crc = self._crc
        byte = hdl.Signal(8, name="outgoing")
        sent = hdl.Signal(name="sent")

        def offer(is_flag: int) -> None:
            m.d.comb += self.replies.payload.eq(hdl.Cat(byte, is_flag))
            m.d.comb += [self.replies.valid.eq(self._pause == 0), crc.data.eq(byte)]
            m.d.sync += sent.eq(self.replies.valid & self.replies.ready)
            with m.If(self.replies.valid & self.replies.ready):
                m.d.sync += self._pause.eq(_SETTLING)

        with m.State("OPEN"):
            offer(is_flag=1)
            m.d.comb += crc.start.eq(1)
            with m.If(sent):
                m.next = "REPLY_HEADER"
        with m.State("REPLY_HEADER"):
            offer(is_flag=0)
            m.d.sync += byte.eq(self._fields[:8])
            m.d.comb += crc.valid.eq(sent)
            with m.If(sent):
                m.d.sync += self._fields.eq(self._fields.rotate_right(8))
                self._count(m, protocol.HEADER.size, "PAYLOAD")
        with m.State("PAYLOAD"):
            offer(is_flag=0)
            # The length counts down, from 16 for the first byte to 1 for the last.
            table = int.from_bytes(self._identity[1:] + self._identity[:1], "big")
            identity = hdl.C(table, 8 * len(self._identity)).word_select(self._length[:4], 8)
            sources = [(reads, fifo.o.payload) for reads, fifo in zip(self._reads, self._outputs)]
            m.d.sync += byte.eq(_selected([(self._identifies, identity), *sources]))
            m.d.comb += crc.valid.eq(sent)
            m.d.comb += [x.o.ready.eq(sent & reads) for reads, x in zip(self._reads, self._outputs)]
            with m.If(sent):
                m.d.sync += self._length.eq(self._length - 1)
            with m.If((self._length == 0) | self._writes.any()):
                m.next = "CHECKSUM"
        with m.State("CHECKSUM"):
            offer(is_flag=0)
            m.d.sync += byte.eq(crc.crc.word_select(self._index[:2], 8))
            with m.If(sent):
                self._count(m, protocol.CHECKSUM_BYTES, "CLOSE")
        with m.State("CLOSE"):
            offer(is_flag=1)
            m.d.comb += crc.start.eq(1)
            with m.If(sent):
                m.next = "HEADER"
