"""Writes the modules of a netlist as Verilog-2005 that is meant to be read.

Registers with the same reset and enable share an `always` block. Logic that nothing reads is left
out.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from amaranth import hdl
from amaranth.hdl import _nir

from hwexport.targets.hdl.toolchain.expressions import Expressions, literal
from hwexport.targets.hdl.toolchain.netlist import ModuleScope, Nets, Run, runs
from hwexport.targets.hdl.toolchain.tables import SharedTables

_COLUMNS = 100
# For Vivado and for Quartus. Only products that are meant for a DSP are written with `*`.
_IN_DSP = {"use_dsp": "yes", "multstyle": "dsp"}


def _range(width: int) -> str:
    return f"[{width - 1}:0] " if width > 1 else ""


def _constant(value: object) -> str:
    if isinstance(value, hdl.Const):
        return literal(value.value, len(value))
    return f'"{value}"' if isinstance(value, str) else str(value)


def _attributes(attributes: Mapping[str, object]) -> str:
    pairs = ", ".join(f"{name} = {_constant(value)}" for name, value in attributes.items())
    return f"(* {pairs} *) " if pairs else ""


def _listed(opening: str, items: Sequence[str], closing: str) -> list[str]:
    lines = [f"    {item}," for item in items[:-1]] + [f"    {item}" for item in items[-1:]]
    return [opening, *lines, closing]


def _wrapped(line: str, continuation: str = "    ") -> list[str]:
    if len(line) <= _COLUMNS:
        return [line]
    indent = " " * (len(line) - len(line.lstrip())) + continuation
    return textwrap.wrap(
        line, _COLUMNS, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


class _ModuleWriter:
    def __init__(self, scope: ModuleScope, tables: SharedTables) -> None:
        self._scope = scope
        self._tables = tables
        self._expressions = Expressions(scope)
        self._text = self._expressions.text
        self._declarations: list[tuple[int, str]] = []
        self._assignments: list[tuple[int, str]] = []
        """Both with the number of their cell, which puts them in the order of their making."""
        self._blocks: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
        """By event and conditions: for each register, its statement in each branch."""
        self._memories: dict[int, str] = {}
        self._statements: list[str] = []

    def _wire(self, name: str, nets: Nets) -> str:
        """Declare the wire for an instance's output."""
        name = self._scope.unique(name)
        self._expressions.place(name, nets)
        self._declarations.append((0, f"wire {_range(len(nets))}{name};"))
        return name

    def _instances(self) -> list[str]:
        """All outputs get their wires first, since an input may come from a later instance."""
        scope = self._scope
        instances: list[tuple[str, dict[str, Nets | str]]] = []
        for child in scope.children:
            name = child.path[-1]
            pins: dict[str, Nets | str] = {}
            for port in child.ports:
                # An output can pass on an input, whose readers must keep its true source.
                flows = (child.module.net_flow.get(net) for net in port.nets)
                own = [
                    x if flow is _nir.ModuleNetFlow.Output else -1
                    for x, flow in zip(port.nets, flows)
                ]
                pins[port.name] = (
                    self._wire(f"{name}_{port.name}", own) if port.is_output else port.nets
                )
            instances.append((f"{'_'.join(child.path)} {name} (", pins))
        for index in scope.module.cells:
            if isinstance(cell := scope.cells[index], _nir.Instance):
                name = scope.unique(cell.name)
                pins = dict(cell.ports_i)
                for pin, (start, width) in cell.ports_o.items():
                    pins[pin] = self._wire(f"{name}_{pin}", Run(index, start, start + width).nets)
                values = ", ".join(f".{k}({_constant(v)})" for k, v in cell.parameters.items())
                kind = f"{cell.type} #({values})" if values else cell.type
                instances.append((f"{_attributes(cell.attributes)}{kind} {name} (", pins))
        lines = []
        for opening, pins in instances:
            texts = {pin: x if isinstance(x, str) else self._text(x) for pin, x in pins.items()}
            lines += _listed(opening, [f".{pin}({text})" for pin, text in texts.items()], ");")
        return lines

    def _branches(self, data: Nets) -> Iterator[tuple[int, Nets]]:
        """A register's next values by priority, each with its condition. The last has none."""
        while len(found := list(runs(data))) == 1 and list(found[0].nets) == list(data):
            (run,) = found
            cell = self._scope.cells[run.cell]
            if run.start or not self._expressions.is_private(run.cell):
                break
            if getattr(cell, "operator", None) == "m":
                yield cell.inputs[0][0], cell.inputs[1][: run.stop]
                data = cell.inputs[2][: run.stop]
            elif isinstance(cell, _nir.AssignmentList) and all(
                x.start == 0 and len(x.value) >= run.stop for x in cell.assignments
            ):
                for x in reversed(cell.assignments):
                    yield self._expressions.condition(x.cond), x.value[: run.stop]
                data = cell.default[: run.stop]
            else:
                break
        yield 1, data

    def _event(self, cell: Any) -> str:
        return f"{cell.clk_edge}edge {self._text([cell.clk])}"

    def _register(self, cell: Any, run: Run, name: str) -> None:
        initial = literal(cell.init, run.stop)
        *earlier, last = self._branches(cell.data)
        branches = earlier if earlier and list(last[1]) == list(run.nets) else [*earlier, last]
        event = self._event(cell)
        tests = [self._text([test]) for test, _ in branches]
        values = [self._text(value) for _, value in branches]
        if cell.arst:
            tests.insert(0, self._text([cell.arst]))
            values.insert(0, initial)
            event += f" or posedge {tests[0]}"
        declaration = f"{_attributes(cell.attributes)}reg {_range(run.stop)}{name} = {initial};"
        self._declarations.append((run.cell, declaration))
        self._blocks[event, *tests].append([f"{name} <= {value};" for value in values])

    def _memory(self, index: int) -> str:
        """The name of an array. Its first use declares it, with its contents and its writes."""
        scope = self._scope
        if index not in self._memories:
            cell = scope.cells[index]
            self._memories[index] = name = scope.unique(cell.name)
            shape = f"[{cell.width - 1}:0] {name}[0:{cell.depth - 1}]"
            self._declarations.append((index, f"{_attributes(cell.attributes)}reg {shape};"))
            words = (f"  {name}[{n}] = {literal(x, cell.width)};" for n, x in enumerate(cell.init))
            self._statements += ["initial begin", *words, "end"]
            for port in map(scope.cells.__getitem__, scope.module.cells):
                if isinstance(port, _nir.SyncWritePort) and port.memory == index:
                    if len(set(port.en)) > 1:
                        raise NotImplementedError("There is no Verilog for partial writes")
                    write = f"{name}[{self._text(port.addr)}] <= {self._text(port.data)};"
                    self._blocks[self._event(port), self._text(port.en[:1])].append([write])
        return self._memories[index]

    def _look_up(self, cell: Any, run: Run, name: str, module: str) -> None:
        table = self._scope.unique(self._scope.cells[cell.memory].name)
        pins = f".address({self._text(cell.addr)}), .data({name})"
        self._declarations.append((run.cell, f"wire {_range(run.stop)}{name};"))
        self._assignments.append((run.cell, f"{module} {table} ({pins});"))

    def _drive(self, run: Run) -> None:
        cell = self._scope.cells[run.cell]
        name = self._expressions.places[run.nets[0]].name
        if isinstance(cell, _nir.FlipFlop):
            self._register(cell, run, name)
            return
        if module := self._tables.module_for(run.cell):
            self._look_up(cell, run, name, module)
            return
        if isinstance(cell, _nir.AsyncReadPort | _nir.SyncReadPort):
            value = f"{self._memory(cell.memory)}[{self._text(cell.addr)}]"
        else:
            value = self._expressions.driver(run)
        if isinstance(cell, _nir.SyncReadPort):
            for port in map(self._scope.cells.__getitem__, cell.transparent_for):
                hit = f"{self._text(port.en[:1])}) && ({self._text(port.addr)}) == ("
                value = f"({hit}{self._text(cell.addr)}) ? ({self._text(port.data)}) : {value}"
            self._declarations.append((run.cell, f"reg {_range(run.stop)}{name};"))
            self._blocks[self._event(cell), self._text([cell.en])].append([f"{name} <= {value};"])
            return
        is_product = getattr(cell, "operator", None) == "*"
        attributes = _IN_DSP if is_product else self._scope.attributes.get(run.cell, {})
        declaration = f"{_attributes(attributes)}wire {_range(run.stop)}{name};"
        self._declarations.append((run.cell, declaration))
        self._assignments.append((run.cell, f"assign {name} = {value};"))

    def _always(self) -> Iterator[str]:
        for (event, *tests), registers in reversed(self._blocks.items()):
            yield f"always @({event})"
            for n, (test, statements) in enumerate(zip(tests, zip(*reversed(registers)))):
                words = ["else"] * (n > 0) + [f"if ({test})"] * (test != literal(1, 1))
                if len(statements) == 1:
                    yield "  " + " ".join([*words, *statements])
                else:
                    yield "  " + " ".join([*words, "begin"])
                    yield from (f"    {statement}" for statement in statements)
                    yield "  end"

    def lines(self) -> Iterator[str]:
        scope = self._scope
        for port in (port for port in scope.ports if not port.is_output):
            self._expressions.place(port.name, port.nets)
        instances = self._instances()
        outputs = [f"assign {x.name} = {self._text(x.nets)};" for x in scope.ports if x.is_output]
        while self._expressions.pending:
            self._drive(self._expressions.pending.popleft())
        ports = [
            f"{'output' if port.is_output else 'input'} wire {_range(len(port.nets))}{port.name}"
            for port in scope.ports
        ]
        for line in scope.header:
            yield from _wrapped(f"// {line}", "//   ")
        yield from _listed(f"module {'_'.join(scope.path)}(", ports, ");")
        declarations, assignments = (
            [line for _, line in sorted(x, key=lambda pair: pair[0])]
            for x in (self._declarations, self._assignments)
        )
        body = declarations, assignments, [*self._statements, *self._always()], instances, outputs
        for n, section in enumerate(filter(None, body)):
            yield from [""] * (n > 0)
            yield from (part for line in section for part in _wrapped(f"  {line}"))
        yield "endmodule"


def module_texts(scope: ModuleScope) -> Iterator[str]:
    """The Verilog of a module, and then of all the modules inside it."""
    tables = SharedTables(scope)
    yield "\n".join(_ModuleWriter(scope, tables).lines())
    yield from tables.texts()
    for child in scope.children:
        yield from module_texts(child)
