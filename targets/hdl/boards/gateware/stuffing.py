"""Byte stuffing as in HDLC, which keeps one byte value for the flags between frames.

A symbol is a byte of data or, if its ninth bit is set, a flag.
"""

from typing import Any

from amaranth import hdl
from amaranth.lib import stream, wiring

from hwexport.targets.hdl.boards.protocol import ESCAPE, ESCAPED_BIT, FLAG

SYMBOLS = stream.Signature(9)
_BYTES = stream.Signature(8)


class Stuffer(wiring.Component):
    """Symbols to bytes. The latency is zero, and a symbol that is escaped stalls for one beat."""

    def __init__(self) -> None:
        super().__init__({"i": wiring.In(SYMBOLS), "o": wiring.Out(_BYTES)})
        self.header = ["Escapes data bytes that look like a flag. Bit 8 of the input is a flag."]

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        byte = self.i.payload[:8]
        is_flag = self.i.payload[8]
        escaped = hdl.Signal(name="escaped")
        escapes = hdl.Signal(name="escapes")
        plain = byte ^ hdl.Mux(escaped, ESCAPED_BIT, 0)
        m.d.comb += [
            escapes.eq(~is_flag & ~escaped & ((byte == FLAG) | (byte == ESCAPE))),
            self.o.payload.eq(hdl.Mux(is_flag, FLAG, hdl.Mux(escapes, ESCAPE, plain))),
            self.o.valid.eq(self.i.valid),
            self.i.ready.eq(self.o.ready & ~escapes),
        ]
        with m.If(self.o.valid & self.o.ready):
            m.d.sync += escaped.eq(escapes)
        return m


class Unstuffer(wiring.Component):
    """Bytes to symbols. The latency is zero. A flag is a flag whatever came before it."""

    def __init__(self) -> None:
        super().__init__({"i": wiring.In(_BYTES), "o": wiring.Out(SYMBOLS)})
        self.header = ["Removes escapes. Bit 8 of the output is a flag between frames."]

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        byte = self.i.payload
        escaped = hdl.Signal(name="escaped")
        plain = byte ^ hdl.Mux(escaped, ESCAPED_BIT, 0)
        m.d.comb += [
            self.o.payload.eq(hdl.Cat(plain, byte == FLAG)),
            self.o.valid.eq(self.i.valid & (byte != ESCAPE)),
            self.i.ready.eq(self.o.ready | (byte == ESCAPE)),
        ]
        with m.If(self.i.valid & self.i.ready):
            m.d.sync += escaped.eq(byte == ESCAPE)
        return m
