"""Small helpers for fixed pipelines, and modules that are written once and instantiated often."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from amaranth import hdl

from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire, fit


def flag(logic: Logic, value: Wire, name: str) -> Wire:
    """`value` a cycle later. Unlike a data register, it has a reset."""
    register = hdl.Signal(hdl.Value.cast(value).shape(), name=name)
    logic.m.d.sync += register.eq(value)
    return register


def delayed(logic: Logic, value: Wire, cycles: int, name: str) -> Wire:
    for cycle in range(cycles):
        value = logic.register(value, 1, f"{name}_d{cycle + 1}")
    return value


def one_hot(choices: Sequence[tuple[Wire, Wire]], bits: int) -> Wire:
    """The value whose condition is high, or zero. At most one condition may be."""
    masked = (hdl.Mux(condition, fit(x, hdl.unsigned(bits)), 0) for condition, x in choices)
    return reduce(or_, masked, hdl.C(0, bits))


def picked(index: Wire, options: Sequence[Wire]) -> Wire:
    for bit in fit(index, hdl.unsigned((len(options) - 1).bit_length())):
        pairs = zip(options[::2], [*options[1::2], options[-1]])
        options = [hdl.Mux(bit, b, a) for a, b in pairs]
    return options[0]


class Token:
    """A flag that travels down a pipeline. `token[n]` is its value at stage n."""

    def __init__(self, logic: Logic, name: str, value: Wire, stage: int = 0) -> None:
        self.name = name
        self._logic = logic
        self._first = stage
        self._stages = [logic.wire(value, name=f"{name}_s{stage}")]

    def __getitem__(self, stage: int) -> Wire:
        assert stage >= self._first
        while (next_stage := self._first + len(self._stages)) <= stage:
            self._stages.append(flag(self._logic, self._stages[-1], f"{self.name}_s{next_stage}"))
        return self._stages[stage - self._first]


class SharedModule(Logic):
    """A Verilog module of its own with no reset. Tools compile it once for all its instances."""

    def __init__(self, name: str, header: list[str]) -> None:
        super().__init__([], 1, Naming(name, name, {}), {})
        self.name = name
        self.header = header
        self.m.domains.sync = domain = hdl.ClockDomain(reset_less=True)
        self.ports = [domain.clk]
        self._inputs: dict[str, Wire] = {}
        self._outputs: dict[str, Wire] = {}

    def input(self, name: str, shape: Any) -> Wire:
        self._inputs[name] = signal = hdl.Signal(shape, name=name)
        self.ports.append(signal)
        return signal

    def output(self, name: str, value: Wire) -> None:
        self._outputs[name] = signal = self.wire(value, name=name)
        self.ports.append(signal)

    def place(self, parent: Logic, label: str, inputs: Mapping[str, Wire]) -> dict[str, Wire]:
        """Add an instance to `parent`, and return its outputs."""
        outputs = {k: hdl.Signal(x.shape(), name=f"{label}_{k}") for k, x in self._outputs.items()}
        parent.m.submodules[label] = hdl.Instance(
            self.name,
            a_keep_hierarchy="yes",
            i_clk=hdl.ClockSignal(),
            **{f"i_{key}": fit(inputs[key], x.shape()) for key, x in self._inputs.items()},
            **{f"o_{key}": x for key, x in outputs.items()},
        )
        return outputs
