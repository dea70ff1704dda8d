"""Turns each frame on an input into exactly one sample, whatever the frame's length."""

from typing import Any

from amaranth import hdl
from amaranth.lib import stream, wiring

from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.rtl.logic import Wire, split


class FrameGuard(wiring.Component):
    """Pads a short frame with zeros, and drops what a long frame has too many.

    The latency is zero. The input stalls while padding is sent, and never while beats are dropped.
    `short` and `long` are high for one cycle for each such frame.
    """

    def __init__(self, port: StreamPort) -> None:
        beats = stream.Signature(8 * port.beat_bytes)
        marks = {"tlast": 1, "tuser": 1, "tkeep": port.beat_bytes}
        members = {"i": wiring.In(beats), "o": wiring.Out(beats)}
        members |= {name: wiring.In(bits) for name, bits in marks.items()}
        super().__init__(members | dict.fromkeys(port.flags, wiring.Out(1)))
        self._port = port
        self.header = [
            f"Aligns {port.prefix} to its {port.resync}. A frame has {port.beats} beat(s): a "
            "shorter one is padded with zeros, and a longer one is cut."
        ]

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        beats = self._port.beats
        passes = self.o.valid & self.o.ready
        beat = hdl.Signal(range(max(beats, 2)), name="beat")
        at_start = hdl.Signal(init=1, name="at_start")
        at_end = hdl.Signal(init=beats == 1, name="at_end")
        if beats > 1:
            with m.If(passes):
                m.d.sync += beat.eq(hdl.Mux(at_end, 0, beat + 1))
                m.d.sync += [at_start.eq(at_end), at_end.eq(beat == beats - 2)]
        if self._port.resync == "tlast":
            self._follow_tlast(m, passes, at_end)
        else:
            self._follow_tuser(m, passes, at_start, at_end)
        return m

    def _follow_tlast(self, m: Any, passes: Wire, at_end: Wire) -> None:
        port = self._port
        keep = self.tkeep if "tkeep" in port.pins else hdl.C(port.full_keep, port.beat_bytes)
        wanted = hdl.Mux(at_end, port.last_keep, port.full_keep)
        padding = hdl.Signal(name="padding")
        dropping = hdl.Signal(name="dropping")
        lacked = hdl.Signal(name="lacked_bytes")
        lacks = padding | lacked | (wanted & ~keep).any()
        exceeds = ~padding & (~self.tlast | (keep & ~wanted).any())
        lanes = zip(split(self.i.payload, hdl.unsigned(8)), keep)
        m.d.comb += [
            self.o.payload.eq(hdl.Cat(hdl.Mux(kept & ~padding, x, 0) for x, kept in lanes)),
            self.o.valid.eq(padding | self.i.valid & ~dropping),
            self.i.ready.eq(dropping | self.o.ready & ~padding),
        ]
        m.d.sync += self.short.eq(passes & at_end & lacks)
        m.d.sync += self.long.eq(passes & at_end & exceeds)
        with m.If(passes):
            m.d.sync += [
                padding.eq(~at_end & (padding | self.tlast)),
                dropping.eq(at_end & ~padding & ~self.tlast),
                lacked.eq(~at_end & lacks),
            ]
        with m.Elif(self.i.valid & self.tlast):
            m.d.sync += dropping.eq(0)

    def _follow_tuser(self, m: Any, passes: Wire, at_start: Wire, at_end: Wire) -> None:
        """The next frame's first beat waits on the input while the frame before it is padded."""
        early = self.i.valid & self.tuser & ~at_start
        stray = self.i.valid & ~self.tuser & at_start
        dropping = hdl.Signal(name="dropping")
        m.d.comb += [
            self.o.payload.eq(hdl.Mux(early, 0, self.i.payload)),
            self.o.valid.eq(self.i.valid & ~stray),
            self.i.ready.eq(stray | self.o.ready & ~early),
        ]
        m.d.sync += [
            self.short.eq(passes & at_end & early),
            self.long.eq(stray & ~dropping),
            dropping.eq(stray | dropping & ~passes),
        ]
