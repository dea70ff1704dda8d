"""The top-level module: clock, reset and AXI4-Stream ports, and the wiring between stages."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from amaranth import hdl
from amaranth.lib import stream

from hwexport.ir.names import distinct_identifiers, identifier
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire, at_least, fit, shape_of, split

_MAX_LABEL_LENGTH = 28


def stream_ports(
    side: str, names: Sequence[str], streams: Sequence[StreamType], handshake: bool = True
) -> list[StreamPort]:
    plain = list(map(identifier, names))
    macros = {f"{name}_{size}" for name in plain for size in ("BYTES", "ELEMENTS")}  # of the C host
    taken = sorted(macros.intersection(plain))
    return [
        StreamPort(
            f"{side}_axis_{name}",
            x.beats,
            x.lanes,
            1 << (x.bounds.bits - 1).bit_length(),
            x.bounds.signed,
            handshake,
        )
        for name, x in zip(distinct_identifiers([*taken, *names])[len(taken) :], streams)
    ]


def last_words(label: str) -> str:
    """An identifier for a label. A long one is cut to its last 28 characters, at a word's start."""
    name = identifier(label)
    return (
        name if len(name) <= _MAX_LABEL_LENGTH else name[-_MAX_LABEL_LENGTH - 1 :].split("_", 1)[-1]
    )


def stage_names(network: Network) -> list[str]:
    return distinct_identifiers(f"{s.kind}_{last_words(s.label)}" for s in network.stages)


class Shell(hdl.Elaboratable):
    """What folded and unrolled top levels share. Stages add their ROM contents to `files`."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.m = m = hdl.Module()
        clock = hdl.Signal(name="aclk")
        self.released = hdl.Signal(name="aresetn")
        self.ports = [clock, self.released]
        self._running = hdl.Signal(name="running")
        m.domains.sync = domain = hdl.ClockDomain()
        # The reset is registered, so that it has a whole cycle to reach every stage.
        reset = hdl.Signal(reset_less=True, name="reset")
        m.d.sync += reset.eq(~self.released)
        m.d.comb += [domain.clk.eq(clock), domain.rst.eq(reset)]
        m.d.comb += self._running.eq(self.released & ~reset)

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def _pins(self, port: StreamPort) -> list[Wire]:
        """The port's tdata, tvalid, tready and tlast.

        With no handshake the last two are internal wires, and `tready` stays high.
        """
        pins = [hdl.Signal(bits, name=f"{port.prefix}_{pin}") for pin, bits in port.pins.items()]
        self.ports += pins
        return pins if port.handshake else [*pins, hdl.Signal(init=1, name="high"), hdl.Signal()]

    def input(self, port: StreamPort, stream_type: StreamType) -> Any:
        """Add an input port. The design counts beats, so a host need not drive `tlast`."""
        data, valid, ready, _ = self._pins(port)
        inner = stream.Signature(stream_type.width).create(path=(f"from_{port.prefix}",))
        fields = split(
            data[: port.lanes * port.element_bits], hdl.Shape(port.element_bits, port.signed)
        )
        lo = stream_type.bounds.min
        hi = stream_type.bounds.max
        lanes = []
        for x in fields:  # out-of-range codes saturate, since all inner widths rely on the range
            least = -(1 << len(x) - 1) if port.signed else 0
            most = least + (1 << len(x)) - 1
            capped = hdl.Mux(at_least(x, hi + 1), hi, x) if most > hi else x
            clamped = hdl.Mux(at_least(x, lo), capped, lo) if least < lo else capped
            lanes.append(fit(clamped, shape_of(stream_type.bounds)))
        self.m.d.comb += [
            inner.payload.eq(hdl.Cat(lanes)),
            inner.valid.eq(valid),
            ready.eq(inner.ready & self._running),
        ]
        return inner

    def output(self, port: StreamPort, stream_type: StreamType) -> Any:
        data, valid, ready, last = self._pins(port)
        m = self.m
        inner = stream.Signature(stream_type.width).create(path=(f"to_{port.prefix}",))
        lanes = split(inner.payload, shape_of(stream_type.bounds))
        beat = hdl.Signal(range(max(port.beats, 2)))
        m.d.comb += [
            data.eq(hdl.Cat(fit(lane, hdl.unsigned(port.element_bits)) for lane in lanes)),
            valid.eq(inner.valid & self._running),
            inner.ready.eq(ready),
            last.eq(beat == port.beats - 1),
        ]
        with m.If(valid & ready):
            m.d.sync += beat.eq(hdl.Mux(last, 0, beat + 1))
        return inner

    def fork(self, source: Any, sinks: Sequence[Any], parts: Sequence[slice] = ()) -> None:
        """Broadcast a stream. Each sink takes a beat, or its part of it, as soon as it is ready,
        and the source advances once all have."""
        m = self.m
        settled = []
        for sink, part in zip(sinks, parts or [slice(None)] * len(sinks)):
            served = hdl.Signal() if len(sinks) > 1 else hdl.C(0)
            m.d.comb += [
                sink.payload.eq(source.payload[part]),
                sink.valid.eq(source.valid & ~served),
            ]
            settled.append(served | sink.ready)
            if len(sinks) > 1:
                m.d.sync += served.eq(source.valid & ~source.ready & settled[-1])
        m.d.comb += source.ready.eq(hdl.Cat(settled).all() if settled else 1)


class Top(Shell):
    def __init__(
        self,
        network: Network,
        name: str,
        inputs: Sequence[StreamPort],
        outputs: Sequence[StreamPort],
    ) -> None:
        super().__init__()
        sources = {
            stream_type: self.input(port, stream_type)
            for port, stream_type in zip(inputs, network.inputs)
        }
        sinks = defaultdict(list)
        for stage, label in zip(network.stages, stage_names(network)):
            widths = [x.width for x in stage.inputs]
            naming = Naming(name, label, self.files)
            logic = Logic(widths, stage.output.width, naming, stage.layouts)
            stage.build(logic)
            self.m.submodules[label] = logic
            sources[stage.output] = logic.o
            for stream_type, i in zip(stage.inputs, logic.i):
                sinks[network.wires(stream_type)].append(i)
        for port, stream_type in zip(outputs, network.outputs):
            sinks[network.wires(stream_type)].append(self.output(port, stream_type))
        for stream_type, source in sources.items():
            self.fork(source, sinks[stream_type])
