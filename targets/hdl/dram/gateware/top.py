"""The top level of a design with external memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from amaranth import hdl
from amaranth.lib import stream

from hwexport.sim.memory_port import BASE_PIN, ERROR_PIN, PREFIX, memory_pins
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.top import Shell
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.dram.gateware import planes
from hwexport.targets.hdl.dram.gateware.dma import Dma
from hwexport.targets.hdl.dram.gateware.pipeline import EngineBuilder
from hwexport.targets.hdl.dram.gateware.scratchpad import Order, Scratchpad
from hwexport.targets.hdl.dram.gateware.sequencer import Sequencer
from hwexport.targets.hdl.dram.gateware.wires import flag
from hwexport.targets.hdl.dram.program import Queue
from hwexport.targets.hdl.dram.tasks import FunctionTask, Task, Transfer
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire


class SharedTop(Shell):
    def __init__(
        self,
        design: SharedDesign,
        name: str,
        inputs: Sequence[StreamPort],
        outputs: Sequence[StreamPort],
    ) -> None:
        super().__init__()
        self._design = design
        self._name = name
        self._sources = list(map(self.input, inputs, design.inputs))
        self._sinks = list(map(self.output, outputs, design.outputs))
        self._logic = logic = Logic([], 1, Naming(name, "shared", self.files), design.layouts)
        logic.header = ["The scratchpad with its channels, and the units that share it."]
        self.m.submodules.shared = logic
        self._scratchpad = scratchpad = Scratchpad(logic, design.engine, design.scratchpad_words)
        queues = {}
        for queue in Queue:
            with self._sequencer(queue):
                queues[queue] = Sequencer(logic, design.tables[queue])
        self._begins = hdl.Signal(name="sample_begins")
        self._offers: list[Wire] = []
        self._admitting: list[Wire] = []
        busy: dict[Queue, list[Wire]] = defaultdict(list)
        for task in design.units:
            queue = Queue.PORTS if isinstance(task, Transfer) else Queue.COMPUTE
            busy[queue] += self._unit(task, queues[queue])
        dma = self._dma(queues[Queue.DMA])
        compute = queues[Queue.COMPUTE]
        with logic.within("engine", [f"The engine: {design.description}."]):
            engine = EngineBuilder(
                logic,
                design.pipeline,
                name,
                compute.fields | design.layer_table.read(logic, compute.fields["unit"]),
                compute.start & ~compute.fields["function"],
                scratchpad.pauses_engine,
                scratchpad.word,
                dma.weights,
                scratchpad.address_bits,
            )
        self.modules = engine.modules
        scratchpad.connect(engine.address, engine.write)
        busy[Queue.COMPUTE].append(engine.busy)
        busy[Queue.DMA].append(dma.busy)
        self._run(queues, busy)

    @contextmanager
    def _sequencer(self, queue: Queue) -> Iterator[None]:
        name = queue.name.lower()
        count = len(self._design.tables[queue].rows)
        with self._logic.within(
            f"{name}_queue", [f"Runs the {count} {name} commands of a sample."]
        ):
            yield

    def _run(self, queues: Mapping[Queue, Sequencer], busy: Mapping[Queue, list[Wire]]) -> None:
        """A pass starts when an input has a beat to offer, and ends when all queues have.

        Where samples overlap, a pass that began a sample is followed by one that finishes it.
        """
        logic = self._logic
        rewinds = hdl.Signal(name="rewinds")
        active = hdl.Signal(name="active")
        finished = hdl.Cat(x.finished for x in queues.values()).all()
        logic.load(rewinds, finished & ~hdl.Cat(*self._admitting, rewinds).any(), 1)
        offered = flag(logic, hdl.Cat(self._offers).any(), "offered")
        live = hdl.Signal(2, name="live_samples")
        following = hdl.Cat(offered, live[0] & self._design.overlaps)
        logic.load(live, following, ~active)
        logic.m.d.comb += self._begins.eq(offered & ~active)
        logic.load(active, ~rewinds & following.any(), rewinds | ~active)
        for queue, sequencer in queues.items():
            logic.m.d.comb += sequencer.busy.eq(hdl.Cat(busy[queue]).any())
            with self._sequencer(queue):
                others = {key: x.done for key, x in queues.items() if key != queue}
                sequencer.run(others, active, live, rewinds)

    def _admitted(self, port: int) -> Any:
        """An input stream that lets one sample through for each pass that begins one."""
        logic = self._logic
        source = self._sources[port]
        inner = stream.Signature(len(source.payload)).create(path=(f"admitted{port}",))
        is_open = hdl.Signal(name=f"input{port}_open")
        taken = inner.valid & inner.ready
        (beat,) = logic.loops(taken, **{f"input{port}_beat": self._design.inputs[port].beats})
        logic.load(is_open, self._begins, self._begins | taken & beat.last)
        logic.m.d.comb += [
            inner.payload.eq(source.payload),
            inner.valid.eq(source.valid & is_open),
            source.ready.eq(inner.ready & is_open),
        ]
        self._offers.append(source.valid & ~is_open)
        self._admitting.append(is_open)
        return inner

    def _dma(self, sequencer: Sequencer) -> Dma:
        design = self._design
        pins = {
            name: hdl.Signal(pin.bits, name=name)
            for name, pin in memory_pins(design.data_bits).items()
        }
        self.ports += pins.values()
        axi = {name.removeprefix(f"{PREFIX}_"): pin for name, pin in pins.items()}
        for name in "arvalid", "awvalid", "wvalid":  # they must fall as soon as the reset does
            inner = hdl.Signal(name=name)
            self.m.d.comb += axi[name].eq(inner & self._running)
            axi[name] = inner
        with self._logic.within("dma", ["The AXI4 master, for weights and spilled tensors."]):
            dma = Dma(
                self._logic,
                design.engine,
                axi,
                pins[BASE_PIN],
                sequencer.fields,
                sequencer.start,
                design.program.weight_rows,
                self._scratchpad if design.program.layout.spilled else None,
            )
        self.m.d.comb += pins[ERROR_PIN].eq(dma.error)
        return dma

    def _network(self, network: Network, prefix: str, inputs: Sequence[Any]) -> list[Any]:
        """Add dataflow stages, and return their output streams."""
        outputs = [stream.Signature(x.width).create(path=(prefix,)) for x in network.outputs]
        self.add_network(network, Naming(self._name, f"{prefix}_", self.files), inputs, outputs)
        return outputs

    def _unit(self, task: Task, sequencer: Sequencer) -> list[Wire]:
        """Add a function or a port, between its channels. Returns whether each is busy."""
        design = self._design
        logic = self._logic
        unit = design.units[task]
        name = design.name_of(task)
        fields = sequencer.fields
        is_chosen = fields["unit"] == design.program.units[task]
        start = sequencer.start & is_chosen & (fields["function"] == isinstance(task, FunctionTask))
        rings = design.program.rings[task]
        orders = [
            Order(start, fields[f"address{slot}"], fields[f"count{slot}"], rings[x])
            for slot, x in enumerate([*task.inputs, *task.outputs])
        ]
        channels = []
        streams = []
        header = [f"The scratchpad's channels for {name}."]
        with logic.within(f"{name}_channels", header):
            for n, (x, kind) in enumerate(zip(task.inputs, unit.networks[0].inputs)):
                channels.append(self._scratchpad.reader(f"operand{n}", orders[n]))
                streams.append(stream.Signature(kind.width).create(path=(f"operand{n}",)))
                planes.unpack(logic, design.engine, x, kind, channels[-1].words, streams[-1])
        if isinstance(task, Transfer) and not task.inputs:
            streams = [self._admitted(task.port)]
        for n, network in enumerate(unit.networks):
            streams = self._network(network, f"{name}_part{n}", streams)
        with logic.within(f"{name}_channels", header):
            for n, (y, kind) in enumerate(zip(task.outputs, unit.networks[-1].outputs)):
                channels.append(self._scratchpad.writer(f"result{n}", orders[len(task.inputs) + n]))
                planes.pack(logic, design.engine, y, kind, streams[n], channels[-1].words)
        if isinstance(task, Transfer) and task.inputs:
            self.fork(streams[0], [self._sinks[task.port]])
        return [channel.busy for channel in channels]
