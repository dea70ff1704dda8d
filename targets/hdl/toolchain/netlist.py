"""One module of Amaranth's netlist: its ports, the names of its cells, and who reads each cell.

A net is one bit of a cell's result. The nets 0 and 1 are the constants.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from amaranth import hdl
from amaranth.hdl import _nir
from amaranth.lib import wiring

from hwexport.targets.hdl.toolchain.simplified import build_netlist

Nets = Sequence[int]
"""The least significant first."""

_BITS = 16
"""A net's number is its cell's, followed by this many bits for its place in the result."""


class Run(NamedTuple):
    """The adjacent bits `start` to `stop` of one cell's result."""

    cell: int
    start: int
    stop: int

    @property
    def nets(self) -> range:
        return range(self.cell << _BITS | self.start, (self.cell << _BITS) + self.stop)


class ModulePort(NamedTuple):
    name: str
    nets: Nets
    is_output: bool


@cache
def keywords() -> frozenset[str]:
    return frozenset((resources.files(__package__) / "keywords.txt").read_text("utf-8").split())


def runs(nets: Nets) -> Iterator[Run]:
    """The runs that make up `nets`, apart from constants."""
    at = 0
    while at < len(nets):
        first = nets[at]
        count = 1
        if first > 1:
            while at + count < len(nets) and nets[at + count] == first + count:
                count += 1
            start = first % (1 << _BITS)
            yield Run(first >> _BITS, start, start + count)
        at += count


def shortened(nets: Nets, signed: bool) -> Nets:
    """`nets` without their sign extension or their leading zeros."""
    size = len(nets)
    while size > 1 and nets[size - 1] == (nets[size - 2] if signed else 0):
        size -= 1
    return nets[:size]


def _operands(cell: Any) -> list[Nets]:
    match cell:
        case _nir.Operator():
            return list(cell.inputs)
        case _nir.AssignmentList():
            return [cell.default, *(x for a in cell.assignments for x in ([a.cond], a.value))]
        case _nir.Instance():
            return list(cell.ports_i.values())
        case _nir.Top():
            return []
    fields = "value", "offset", "inputs", "data", "addr", "en", "clk", "arst"
    found = (getattr(cell, field, ()) for field in fields)
    return [[x] if isinstance(x, int) else x for x in found]


class ModuleScope:
    """`origins` has the elaboratables that each module was made from, by the module's path."""

    def __init__(self, netlist: Any, index: int, origins: dict[tuple[str, ...], Any]) -> None:
        self.index = index
        self.cells = netlist.cells
        self.module = module = netlist.modules[index]
        self.path = [self._plain(name) for name in module.name]
        self._signals = netlist.signals
        self._origins = origins[module.name]
        children = (ModuleScope(netlist, child, origins) for child in module.submodules)
        self.children: list[ModuleScope] = [x for x in children if x.module.cells or x.children]
        self._taken = set(keywords()).union(child.path[-1] for child in self.children)
        self._repeats = Counter[str]()
        self.ports = list(self._ports())
        self.attributes: dict[int, dict[str, Any]] = {}
        self.names = self._cell_names()
        """For each cell that drives a named signal, that name. It may not be unique yet."""
        self.readers = Counter[int]()
        self.widths = Counter[int]()
        """For each cell, the low bits of its result among which are all that anything reads."""
        read = [x for cell in module.cells for x in _operands(self.cells[cell])]
        read += (port.nets for port in self.ports if port.is_output)
        read += (port.nets for x in self.children for port in x.ports if not port.is_output)
        for run in (run for nets in read for run in runs(nets)):
            self.readers[run.cell] += 1
            self.widths[run.cell] = max(self.widths[run.cell], run.stop)

    @staticmethod
    def of(design: Any, name: str) -> ModuleScope:
        """The top module of an elaboratable that has `ports`."""
        prepared = hdl.Fragment.get(design, None).prepare(ports=design.ports, hierarchy=(name,))
        origins = {info.name: x.origins or () for x, info in prepared.fragments.items()}
        return ModuleScope(build_netlist(prepared), 0, origins)

    @property
    def header(self) -> list[str]:
        return next((x.header for x in self._origins if hasattr(x, "header")), [])

    @staticmethod
    def _plain(name: str) -> str:
        return re.sub(r"\W", "_", name, flags=re.ASCII)

    def unique(self, name: str) -> str:
        """Reserve an identifier that is as close to `name` as possible."""
        name = choice = self._plain(name)
        while choice in self._taken:
            self._repeats[name] += 1
            choice = f"{name}_{self._repeats[name]}"
        self._taken.add(choice)
        return choice

    def _declared_ports(self) -> Iterator[ModulePort]:
        """A component's own ports. Amaranth would name each after any signal with the same nets."""
        flows = self.module.net_flow
        for component in (x for x in self._origins[:1] if isinstance(x, wiring.Component)):
            for path, member, value in component.signature.flatten(component):
                signal = hdl.Value.cast(value)
                if isinstance(signal, hdl.Signal) and signal in self.module.signal_names:
                    nets = self._signals[signal]
                    is_output = member.flow == wiring.Out
                    enters = all(x <= 1 or flows[x] is _nir.ModuleNetFlow.Input for x in nets)
                    if nets and (is_output or enters):
                        yield ModulePort("__".join(map(str, path)), nets, is_output)

    def _ports(self) -> Iterator[ModulePort]:
        is_top = self.module.parent is None
        declared = [] if is_top else list(self._declared_ports())
        carried = {(net, port.is_output) for port in declared for net in port.nets}
        others = []
        for name, (nets, flow) in self.module.ports.items():
            is_output = flow is _nir.ModuleNetFlow.Output
            if is_top or any((net, is_output) not in carried for net in nets):
                others.append(ModulePort(name.split("$")[0], nets, is_output))
        for port in (*others, *declared):
            yield port._replace(name=self.unique(port.name))

    def _cell_names(self) -> dict[int, str]:
        names = {}
        ports = {port.name for port in self.ports}
        # A register shares the dictionary of attributes with the signal that was assigned to.
        registers = {
            id(self.cells[cell].attributes): cell
            for cell in self.module.cells
            if isinstance(self.cells[cell], _nir.FlipFlop)
        }
        for signal in self.module.signal_names:
            if (cell := registers.get(id(signal.attrs))) is not None:
                names[cell] = signal.name + "_reg" * (signal.name in ports)
            elif signal.name not in ports:
                nets = shortened(shortened(self._signals[signal], signed=False), signed=True)
                if len(cells := {run.cell for run in runs(nets)}) != 1:
                    continue
                names.setdefault(cell := cells.pop(), signal.name)
            if cell is not None and signal.attrs:
                self.attributes[cell] = signal.attrs
        return names
