"""The core with a reset and its serial link: all of a board's design but the clock."""

from collections.abc import Sequence
from typing import Any

from amaranth import hdl
from amaranth.lib import wiring

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.sim.memory_port import BASE_PIN, ERROR_PIN, PREFIX, axi_pins, memory_pins
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.boards import protocol
from hwexport.targets.hdl.boards.gateware.buffers import CommitFifo, ReplayFifo
from hwexport.targets.hdl.boards.gateware.controller import LinkController
from hwexport.targets.hdl.boards.gateware.loader import WORD_PORT, ImageLoader
from hwexport.targets.hdl.boards.gateware.stuffing import Stuffer, Unstuffer
from hwexport.targets.hdl.boards.gateware.uart import UartReceiver, UartTransmitter
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Narrow, Widen
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.figures import LinkFigures
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire

_RESET_MICROSECONDS = 16
"""An iCE40's block RAMs read as zero for about 3 microseconds after configuration."""
_SDRAM_MICROSECONDS = 200
"""An SDRAM needs a steady clock for so long before its first command."""
_SDRAM_BITS = 16


def memory_buses() -> dict[str, int]:
    """The widths of the signals between the link and the SDRAM's controller, by name."""
    widths = {f"{PREFIX}_{name}": pin.bits for name, pin in axi_pins(_SDRAM_BITS).items()}
    return widths | {f"word_{name}": member.shape for name, member in WORD_PORT.members.items()}


class SerialLink(hdl.Elaboratable):
    """Its ports are `clock`, the PLL's `locked`, `rx` and `tx`.

    With a memory image, it also has those of `memory_buses`, `memory_reset` and `memory_ready`.
    The image's loader is then the link's last input and its last output.
    """

    def __init__(
        self,
        core: str,
        inputs: Sequence[StreamPort],
        outputs: Sequence[StreamPort],
        link: LinkFigures,
        fabric: Fabric,
        image_bytes: int | None = None,
    ) -> None:
        # The core's name stays out: a comment that began with it could read as a tool's directive.
        self.header = [f"The core and its serial link, at {link.baud} baud and {fabric.mhz:g} MHz."]
        self.files: dict[str, bytes] = {}
        self.m = m = hdl.Module()
        self._name = f"{core}_link"
        self._fabric = fabric
        self._restart = hdl.Signal(name="restart")
        clock, locked, rx, tx = (hdl.Signal(name=x) for x in ("clock", "locked", "rx", "tx"))
        self.ports = [clock, locked, rx, tx]
        m.domains.sync = domain = hdl.ClockDomain()
        wait = _RESET_MICROSECONDS if image_bytes is None else _SDRAM_MICROSECONDS
        m.d.comb += [domain.clk.eq(clock), domain.rst.eq(self._power_on_reset(locked, wait))]

        self._core_pins = {"i_aclk": clock, "i_aresetn": ~(domain.rst | self._restart)}
        commit_fifos = [self._input(port, link.buffer_bytes) for port in inputs]
        replay_fifos = [self._output(port, link.buffer_bytes) for port in outputs]
        if image_bytes is not None:
            requests, answers = self._memory(image_bytes, link.buffer_bytes, domain.rst)
            commit_fifos.append(requests)
            replay_fifos.append(answers)
        m.submodules.core = hdl.Instance(core, **self._core_pins)

        cycles = protocol.divisor(fabric.mhz, link.baud)
        identity = bytes.fromhex(link.identity)
        m.submodules.receiver = receiver = UartReceiver(cycles)
        m.submodules.unstuffer = unstuffer = Unstuffer()
        m.submodules.controller = controller = LinkController(identity, commit_fifos, replay_fifos)
        m.submodules.stuffer = stuffer = Stuffer()
        m.submodules.transmitter = transmitter = UartTransmitter(cycles)
        wiring.connect(m, receiver.o, unstuffer.i)
        wiring.connect(m, unstuffer.o, controller.requests)
        wiring.connect(m, controller.replies, stuffer.i)
        wiring.connect(m, stuffer.o, transmitter.i)
        m.d.comb += [receiver.rx.eq(rx), tx.eq(transmitter.tx)]
        m.d.comb += self._restart.eq(controller.restart)

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def _power_on_reset(self, locked: Wire, microseconds: int) -> Wire:
        """High until the PLL has been locked for a while. It relies on registers starting at 0."""
        bits = int(microseconds * self._fabric.mhz).bit_length() + 1
        synchroniser = hdl.Signal(2, reset_less=True, name="lock_synchroniser")
        uptime = hdl.Signal(bits, reset_less=True, name="uptime")
        self.m.d.sync += [
            synchroniser.eq(hdl.Cat(locked, synchroniser[0])),
            uptime.eq(hdl.Mux(synchroniser[1], uptime + ~uptime[-1], 0)),
        ]
        return ~uptime[-1]

    def _naming(self, label: str) -> Naming:
        return Naming(self._name, label, self.files)

    def _add(self, label: str, logic: hdl.Elaboratable) -> None:
        """Add a module that the host's START resets, along with the core."""
        self.m.submodules[label] = hdl.ResetInserter(self._restart)(logic)

    def _memory(self, image_bytes: int, depth: int, reset: Wire) -> tuple[CommitFifo, ReplayFifo]:
        """START also resets the controller, since the core's reset abandons its bursts."""
        m = self.m
        loader = ImageLoader(ceil_div(image_bytes, protocol.WORD_BYTES))
        requests = CommitFifo(depth, self._fabric, self._naming("fifo_to_loader"))
        answers = ReplayFifo(depth, self._fabric, self._naming("fifo_from_loader"))
        self._add("loader", loader)
        self._add("fifo_to_loader", requests)
        self._add("fifo_from_loader", answers)
        wiring.connect(m, requests.o, loader.i)
        wiring.connect(m, loader.o, answers.i[0])
        pins = {name: hdl.Signal(bits, name=name) for name, bits in memory_buses().items()}
        memory_reset, ready = (hdl.Signal(name=f"memory_{x}") for x in ("reset", "ready"))
        self.ports += [memory_reset, ready, *pins.values()]
        m.d.comb += [memory_reset.eq(reset | self._restart), loader.memory_ready.eq(ready)]
        for name, member in WORD_PORT.members.items():
            inner = getattr(loader.word, name)
            outer = pins[f"word_{name}"]
            m.d.comb += outer.eq(inner) if member.flow == wiring.Out else inner.eq(outer)
        pins[BASE_PIN] = hdl.C(0, 32)
        pins[ERROR_PIN] = hdl.Signal(name="unused_error")  # LiteDRAM never answers with one
        for name, pin in memory_pins(_SDRAM_BITS).items():
            self._core_pins[f"{'o' if pin.is_output else 'i'}_{name}"] = pins[name]
        self._core_pins["i_aresetn"] = loader.released
        return requests, answers

    def _adapter(self, kind: type[Widen | Narrow], port: StreamPort) -> Logic:
        """Between bytes and the port's beats."""
        single = StreamType(1, port.beat_bytes, 1, Bounds.of(0, 255))
        whole = single.with_lanes(port.beat_bytes)
        source, result = (single, whole) if kind is Widen else (whole, single)
        stage = kind(port.prefix, self._fabric, [source], result)
        label = f"{stage.kind}_{port.prefix}"
        logic = Logic([source.width], result.width, self._naming(label), {})
        stage.build(logic)
        self._add(label, logic)
        return logic

    def _input(self, port: StreamPort, depth: int) -> CommitFifo:
        label = f"fifo_{port.prefix}"
        self._add(label, fifo := CommitFifo(depth, self._fabric, self._naming(label)))
        beats = fifo.o
        if port.beat_bytes > 1:
            adapter = self._adapter(Widen, port)
            wiring.connect(self.m, fifo.o, adapter.i[0])
            beats = adapter.o
        # The core counts beats, and reads no other signal.
        driven = {pin: hdl.C(0, bits) for pin, bits in port.pins.items() if pin != "tready"}
        driven |= {"tdata": beats.payload, "tvalid": beats.valid}
        self._core_pins |= {f"i_{port.prefix}_{pin}": wire for pin, wire in driven.items()}
        self._core_pins[f"o_{port.prefix}_tready"] = beats.ready
        return fifo

    def _output(self, port: StreamPort, depth: int) -> ReplayFifo:
        label = f"fifo_{port.prefix}"
        self._add(label, fifo := ReplayFifo(depth, self._fabric, self._naming(label)))
        beats = fifo.i[0]
        if port.beat_bytes > 1:
            adapter = self._adapter(Narrow, port)
            wiring.connect(self.m, adapter.o, fifo.i[0])
            beats = adapter.i[0]
        seen = {"tdata": beats.payload, "tvalid": beats.valid}
        for pin, bits in port.pins.items():
            if pin not in (*seen, "tready"):
                seen[pin] = hdl.Signal(bits, name=f"unused_{port.prefix}_{pin}")
        self._core_pins |= {f"o_{port.prefix}_{pin}": wire for pin, wire in seen.items()}
        self._core_pins[f"i_{port.prefix}_tready"] = beats.ready
        return fifo
