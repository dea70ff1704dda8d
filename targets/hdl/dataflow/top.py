"""The top-level module: clock, reset and AXI4-Stream ports, and the wiring between stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from amaranth import hdl
from amaranth.lib import stream

from hwexport.ir.names import distinct_identifiers, identifier
from hwexport.sim.loading import checksum_port, weights_port
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.loader import IdleDetector, Loader
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.plain import release_pulse
from hwexport.targets.hdl.dataflow.port_widths import element_shape, saturated
from hwexport.targets.hdl.dataflow.resync import FrameGuard
from hwexport.targets.hdl.dataflow.sharing import SharedMultipliers
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.shared import SharedProducts
from hwexport.targets.hdl.rtl.datapath import FANOUT
from hwexport.targets.hdl.rtl.loading import LoadBus
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire, fit, shape_of, split

_MAX_LABEL_LENGTH = 28


def stream_ports(
    side: str, names: Sequence[str], streams: Sequence[StreamType], handshake: bool = True
) -> list[StreamPort]:
    plain = list(map(identifier, names))
    macros = {f"{name}_{size}" for name in plain for size in ("BYTES", "ELEMENTS")}  # of the C host
    taken = sorted(macros.intersection(plain))
    ports = []
    for name, x in zip(distinct_identifiers([*taken, *names])[len(taken) :], streams):
        bits = element_shape(x.bounds).width
        whole = StreamPort(f"{side}_axis_{name}", 1, x.channels, bits, x.bounds.signed, handshake)
        if x.channels % x.lanes:
            ports.append(whole.with_width(x.lanes * bits))
        else:
            ports.append(replace(whole, beats=x.beats, lanes=x.lanes))
    return ports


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

    def __init__(self, held: Wire = None) -> None:
        """While `held` is high, the stages stay in reset."""
        self.files: dict[str, bytes] = {}
        self.header: list[str] = []
        """The lines of the module's comment."""
        self.m = m = hdl.Module()
        clock = hdl.Signal(name="aclk")
        self.released = hdl.Signal(name="aresetn")
        self.ports = [clock, self.released]
        self._running = hdl.Signal(name="running")
        m.domains.sync = domain = hdl.ClockDomain()
        # The reset is registered, so that it has a whole cycle to reach every stage.
        reset = hdl.Signal(reset_less=True, name="reset", attrs=FANOUT)
        wanted = self.released if held is None else self.released & ~held
        m.d.sync += reset.eq(~wanted)
        m.d.comb += [domain.clk.eq(clock), domain.rst.eq(reset)]
        m.d.comb += self._running.eq(wanted & ~reset)

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def _pins(self, port: StreamPort) -> dict[str, Wire]:
        """With no handshake, `tready` and `tlast` are internal wires, and `tready` stays high."""
        widths = port.pins | dict.fromkeys(port.flags, 1)
        pins = {pin: hdl.Signal(bits, name=f"{port.prefix}_{pin}") for pin, bits in widths.items()}
        self.ports += pins.values()
        if not port.handshake:
            pins |= {"tready": hdl.Signal(init=1, name="high"), "tlast": hdl.Signal(name="unused")}
        return pins

    def _guarded(self, port: StreamPort, pins: Mapping[str, Wire], beats: Any) -> Any:
        guard = FrameGuard(port)
        self.m.submodules[f"resync_{port.prefix}"] = guard
        self.fork(beats, [guard.i])
        for pin in (pin for pin in ("tlast", "tuser", "tkeep") if pin in pins):
            self.m.d.comb += getattr(guard, pin).eq(pins[pin])
        for flag in port.flags:
            self.m.d.comb += pins[flag].eq(getattr(guard, flag) & self._running)
        return guard.o

    def input(self, port: StreamPort, stream_type: StreamType) -> Any:
        """Add an input port. Unless it resynchronises, it counts beats and reads no `tlast`."""
        pins = self._pins(port)
        m = self.m
        beats = stream.Signature(len(pins["tdata"])).create(path=(f"at_{port.prefix}",))
        m.d.comb += [
            beats.payload.eq(pins["tdata"]),
            beats.valid.eq(pins["tvalid"]),
            pins["tready"].eq(beats.ready & self._running),
        ]
        if port.resync:
            beats = self._guarded(port, pins, beats)
        inner = stream.Signature(stream_type.width).create(path=(f"from_{port.prefix}",))
        shape = element_shape(stream_type.bounds)
        fields = split(beats.payload[: stream_type.lanes * shape.width], shape)
        m.d.comb += [
            inner.payload.eq(hdl.Cat(saturated(x, stream_type.bounds) for x in fields)),
            inner.valid.eq(beats.valid),
            beats.ready.eq(inner.ready),
        ]
        return inner

    def output(self, port: StreamPort, stream_type: StreamType) -> Any:
        pins = self._pins(port)
        m = self.m
        last = pins["tlast"]
        inner = stream.Signature(stream_type.width).create(path=(f"to_{port.prefix}",))
        lanes = split(inner.payload, shape_of(stream_type.bounds))
        if unused := -stream_type.channels % stream_type.lanes:  # they are undefined
            lanes[-unused:] = [hdl.Mux(last, 0, lane) for lane in lanes[-unused:]]
        field = hdl.unsigned(element_shape(stream_type.bounds).width)
        beat = hdl.Signal(range(max(port.beats, 2)), name=f"{port.prefix}_beat")
        m.d.comb += [
            pins["tdata"].eq(hdl.Cat(fit(lane, field) for lane in lanes)),
            pins["tvalid"].eq(inner.valid & self._running),
            inner.ready.eq(pins["tready"]),
            last.eq(beat == port.beats - 1),
        ]
        if "tkeep" in pins:
            m.d.comb += pins["tkeep"].eq(hdl.Mux(last, port.last_keep, port.full_keep))
        with m.If(pins["tvalid"] & pins["tready"]):
            m.d.sync += beat.eq(hdl.Mux(last, 0, beat + 1))
        return inner

    def fork(self, source: Any, sinks: Sequence[Any], parts: Sequence[slice] = ()) -> None:
        """Broadcast a stream. Each sink takes a beat, or its part of it, as soon as it is ready,
        and the source advances once all have."""
        m = self.m
        settled = []
        for sink, part in zip(sinks, parts or [slice(None)] * len(sinks)):
            served = hdl.Signal(name="served") if len(sinks) > 1 else hdl.C(0)
            m.d.comb += [
                sink.payload.eq(source.payload[part]),
                sink.valid.eq(source.valid & ~served),
            ]
            settled.append(served | sink.ready)
            if len(sinks) > 1:
                m.d.sync += served.eq(source.valid & ~source.ready & settled[-1])
        m.d.comb += source.ready.eq(hdl.Cat(settled).all() if settled else 1)

    def add_network(
        self, network: Network, naming: Naming, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Build the stages between the streams `inputs` and `outputs`. Each stage's name begins
        with `naming.stage`."""
        sources = dict(zip(network.inputs, inputs, strict=True))
        sinks = defaultdict(list)
        for stage, label in zip(network.stages, stage_names(network)):
            own = replace(naming, stage=naming.stage + label)
            logic = Logic([x.width for x in stage.inputs], stage.output.width, own, stage.layouts)
            stage.build(logic)
            self.m.submodules[own.stage] = logic
            sources[stage.output] = logic.o
            for stream_type, i in zip(stage.inputs, logic.i):
                sinks[network.wires(stream_type)].append(i)
        for stream_type, output in zip(network.outputs, outputs, strict=True):
            sinks[network.wires(stream_type)].append(output)
        for stream_type, source in sources.items():
            self.fork(source, sinks[stream_type])
        if sharing := [stage for stage in network.stages if isinstance(stage, SharedProducts)]:
            offered = hdl.Cat(x.valid for x in inputs).any()
            shared = SharedMultipliers(sharing, offered)
            self.m.submodules[f"{naming.stage}shared_multipliers"] = shared


class Top(Shell):
    def __init__(
        self,
        network: Network,
        name: str,
        inputs: Sequence[StreamPort],
        outputs: Sequence[StreamPort],
        port_bits: int | None = None,
    ) -> None:
        is_reloadable = any(stage.resources.loaded_widths for stage in network.stages)
        loading = hdl.Signal(init=1, name="loading") if is_reloadable else None
        super().__init__(loading)
        bus = LoadBus()
        self.image: bytes | None = None
        """What a reloadable core must be sent on `s_weights`."""
        sources = list(map(self.input, inputs, network.inputs))
        if network.release:  # a sample is taken only in a cycle in which all inputs are valid
            taken_now = hdl.Cat(x.valid for x in sources).all()
            sources = [self._after(x, taken_now) for x in sources]
        results = list(map(self.output, outputs, network.outputs))
        if network.release:
            is_due = release_pulse(self.m, network.release, taken_now)
            results = [self._before(x, is_due) for x in results]
        self.add_network(network, Naming(name, "", self.files, bus), sources, results)
        if is_reloadable:
            detector = IdleDetector(list(zip(sources, inputs)), list(zip(results, outputs)))
            self._add_loader(bus, loading, detector, port_bits)

    def _after(self, source: Any, valid: Wire) -> Any:
        """The beats of an input that cannot be stalled, in the cycles in which `valid` is high."""
        inner = stream.Signature(len(source.payload)).create(path=("sample",))
        self.m.d.comb += [inner.payload.eq(source.payload), inner.valid.eq(valid)]
        self.m.d.comb += source.ready.eq(1)
        return inner

    def _before(self, sink: Any, is_due: Wire) -> Any:
        """A stream whose beats wait for `is_due`, and then go to an output that never stalls."""
        inner = stream.Signature(len(sink.payload)).create(path=("result",))
        self.m.d.comb += [sink.payload.eq(inner.payload), sink.valid.eq(inner.valid & is_due)]
        self.m.d.comb += inner.ready.eq(is_due)
        return inner

    def _add_loader(
        self, bus: LoadBus, loading: Wire, detector: IdleDetector, data_bits: int | None
    ) -> None:
        """The loader has a reset of its own, since it holds everything else in reset."""
        m = self.m
        m.domains.load = domain = hdl.ClockDomain()
        reset = hdl.Signal(reset_less=True, name="loader_reset")
        m.d.sync += reset.eq(~self.released)
        m.d.comb += [domain.clk.eq(hdl.ClockSignal()), domain.rst.eq(reset)]
        self.image = bus.image((data_bits or 8) // 8)
        weights = weights_port(len(self.image), data_bits)
        checksum = checksum_port(data_bits)
        loader = Loader(bus, loading, detector.idle, self.released & ~reset)
        loader.take_from(weights, self._pins(weights))
        loader.answer_on(checksum, self._pins(checksum))
        m.submodules.idle_detector = detector
        m.submodules.loader = hdl.DomainRenamer("load")(loader)
