"""A UART with eight data bits, no parity and one stop bit. A bit takes `divisor` cycles."""

from typing import Any

from amaranth import hdl
from amaranth.lib import stream, wiring

from hwexport.targets.hdl.boards.protocol import BITS_PER_BYTE


class UartReceiver(wiring.Component):
    """Samples each bit in its middle. A byte with a low stop bit is dropped.

    A byte is offered for one cycle, during its stop bit. The line cannot be stalled, so the reader
    must always be ready.
    """

    def __init__(self, divisor: int) -> None:
        super().__init__({"rx": wiring.In(1, init=1), "o": wiring.Out(stream.Signature(8))})
        self._divisor = divisor
        self.header = [f"UART receiver, 8N1, {divisor} cycles a bit."]

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        synchroniser = hdl.Signal(2, init=0b11, name="synchroniser")
        level = synchroniser[1]
        countdown = hdl.Signal(range(self._divisor), name="countdown")
        bits_left = hdl.Signal(range(BITS_PER_BYTE + 1), name="bits_left")
        m.d.sync += [synchroniser.eq(hdl.Cat(self.rx, synchroniser[0])), self.o.valid.eq(0)]
        with m.If(bits_left == 0):
            m.d.sync += countdown.eq((self._divisor - 3) // 2)
            m.d.sync += bits_left.eq(hdl.Mux(level, 0, BITS_PER_BYTE))
        with m.Elif(countdown != 0):
            m.d.sync += countdown.eq(countdown - 1)
        with m.Else():
            is_glitch = (bits_left == BITS_PER_BYTE) & level
            m.d.sync += countdown.eq(self._divisor - 1)
            m.d.sync += bits_left.eq(hdl.Mux(is_glitch, 0, bits_left - 1))
            with m.If(bits_left == 1):
                m.d.sync += self.o.valid.eq(level)
            with m.Else():
                m.d.sync += self.o.payload.eq(hdl.Cat(self.o.payload[1:], level))
        return m


class UartTransmitter(wiring.Component):
    """The start bit begins one cycle after a byte is taken. `ready` is low until the byte ends."""

    def __init__(self, divisor: int) -> None:
        super().__init__({"i": wiring.In(stream.Signature(8)), "tx": wiring.Out(1, init=1)})
        self._divisor = divisor
        self.header = [f"UART transmitter, 8N1, {divisor} cycles a bit."]

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        pending = hdl.Signal(8, name="pending")
        countdown = hdl.Signal(range(self._divisor), name="countdown")
        bits_left = hdl.Signal(range(BITS_PER_BYTE + 1), name="bits_left")
        m.d.comb += self.i.ready.eq(bits_left == 0)
        with m.If(self.i.ready):
            m.d.sync += [
                self.tx.eq(~self.i.valid),
                pending.eq(self.i.payload),
                countdown.eq(self._divisor - 1),
                bits_left.eq(hdl.Mux(self.i.valid, BITS_PER_BYTE, 0)),
            ]
        with m.Elif(countdown != 0):
            m.d.sync += countdown.eq(countdown - 1)
        with m.Else():
            m.d.sync += [
                self.tx.eq(pending[0]),
                pending.eq(hdl.Cat(pending[1:], 1)),
                countdown.eq(self._divisor - 1),
                bits_left.eq(bits_left - 1),
            ]
        return m
