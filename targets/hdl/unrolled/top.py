"""The top level of an unrolled design. A sample is one beat on every port."""

from collections.abc import Sequence

from amaranth import hdl

from hwexport.ir.names import distinct_identifiers
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.adders.building import CircuitBuilder
from hwexport.targets.hdl.dataflow.top import Shell, last_words
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire, split
from hwexport.targets.hdl.unrolled.design import Unrolled


def layer_names(design: Unrolled) -> dict[str, str]:
    """The name of each layer's signals in the Verilog."""
    labels = list(design.layers)
    names = (f"layer_{last_words(label)}" if label else "ports" for label in labels)
    return dict(zip(labels, distinct_identifiers(names)))


class UnrolledTop(Shell):
    """One pipeline of `design.latency` registers.

    With a handshake it is elastic: under back-pressure it fills up and then lowers `tready`. With
    none, it never stalls.
    """

    def __init__(
        self,
        design: Unrolled,
        name: str,
        inputs: Sequence[StreamPort],
        outputs: Sequence[StreamPort],
    ) -> None:
        super().__init__()
        widths = [x.width for x in design.inputs]
        self._handshake = outputs[0].handshake
        logic = Logic(widths, len(design.results), Naming(name, "unrolled", self.files), {})
        self.m.submodules.unrolled = self._logic = logic
        self._dp = Datapath(design.circuit.fabric, logic)
        for port, stream, sink in zip(inputs, design.inputs, logic.i):
            self.fork(self.input(port, stream), [sink])
        logic.header = ["The whole model as one pipeline, with a module for each layer."]
        with logic.registering_ready(design.registers_ready):
            self._build_data(design)
            self._build_control(design.latency)
        sinks = []
        start = 0
        for port, stream in zip(outputs, design.outputs):
            sinks.append((self.output(port, stream), slice(start, start + stream.width)))
            start += stream.width
        self.fork(logic.o, *zip(*sinks))

    def _register(self, wire: Wire, level: int, name: str) -> Wire:
        if self._handshake:
            return self._logic.register(
                self._logic.wire(wire, name=name), self._dp.moves[level], name
            )
        register = hdl.Signal(len(wire), name=name, reset_less=True)
        self._logic.m.d.sync += register.eq(wire)
        return register

    def _state_controls(self, design: Unrolled) -> list[tuple[Wire, Wire]]:
        """For each level: whether a sample leaves it, and whether its states are cleared."""
        if all(cell.kind != "state" for cell in design.circuit.cells):
            return []
        logic = self._logic
        present = hdl.Cat(i.valid for i in logic.i).all()
        controls = []
        for level in range(design.latency):
            moves = self._dp.moves[level] if self._handshake else 1
            # With no handshake, a sample can come in while the inner reset still lasts.
            clear = ~self.released if level == 0 and not self._handshake else hdl.ResetSignal()
            controls.append((logic.wire(present & moves, name=f"s{level}_advances"), clear))
            following = hdl.Signal(name=f"s{level + 1}_has_sample", reset_less=True)
            logic.m.d.sync += following.eq(~clear & hdl.Mux(moves, present, following))
            present = following
        return controls

    def _build_data(self, design: Unrolled) -> None:
        logic = self._logic
        first = int(design.latency > 1)
        elements = [
            self._register(x, 0, logic.numbered("input_code")) if first else x
            for i, stream in zip(logic.i, design.inputs)
            for x in split(i.payload, hdl.unsigned(stream.bounds.bits))
        ]
        builder = CircuitBuilder(
            design.circuit,
            design.pipeline,
            logic,
            lambda wire, stage, name: self._register(wire, first + stage, name),
            layer_names(design),
            self._state_controls(design)[first:],
        )
        builder.build(elements)
        results = builder.gather(design.results, design.pipeline.stages - 1)
        logic.m.d.comb += logic.o.payload.eq(self._register(results, design.latency - 1, "results"))

    def _build_control(self, latency: int) -> None:
        logic = self._logic
        m = self._logic.m
        valid = logic.wire(hdl.Cat(i.valid for i in logic.i).all(), name="valid")
        if self._handshake:
            for i in logic.i:
                others = (other.valid for other in logic.i if other is not i)
                m.d.comb += i.ready.eq(hdl.Cat(self._dp.moves[0], *others).all())
            valid = self._dp.connect(valid, latency, logic.ahead(logic.o.ready))
        else:
            # The inner reset ends a cycle late, and there is no tready to stall a sample until
            # then.
            valid = self._register(valid & self.released, 0, "valid")
            for _ in range(latency - 1):
                m.d.sync += (later := hdl.Signal(name="valid")).eq(valid)
                valid = later
        m.d.comb += logic.o.valid.eq(valid)
