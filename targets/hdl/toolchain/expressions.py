"""Writes the combinational cells of a netlist as Verilog expressions.

A cell with one reader and no name is written inside that reader. Every expression is unsigned and
exactly as wide as its nets, so that Verilog's rules for sizing operands cannot change its value.
Cells that need those rules, such as signed products, get a wire of their own.
"""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from amaranth.hdl import _nir

from hwexport.targets.hdl.toolchain.netlist import ModuleScope, Nets, Run, runs, shortened

_MAX_DEPTH = 6
_MAX_GATE_INPUTS = 4
_BITWISE = "~", "&", "|", "^", "m"
_REDUCTIONS = {"b": "|", "r|": "|", "r&": "&", "r^": "^"}
_COMPARISON = re.compile(r"([us]?)([<>]=?|[=!]=)")
_WORDS = {"+": "sum", "-": "difference", "*": "product", "m": "choice", "u>>": "shifted"}


class Place(NamedTuple):
    """A bit of a declared wire or register."""

    name: str
    bit: int
    width: int


def literal(value: int, width: int) -> str:
    value %= 1 << width  # a signed memory's contents can be negative
    if width == 1:
        return f"1'b{value}"
    return f"{width}'d{value}" if value < 1 << 16 else f"{width}'h{value:x}"


def _joined(parts: Sequence[str]) -> str:
    """The concatenation of parts, of which the first is the least significant."""
    return parts[0] if len(parts) == 1 else "{" + ", ".join(reversed(parts)) + "}"


def _bare(text: str) -> str:
    """Without its outer parentheses. Only an expression that is all enclosed starts with one."""
    return text[1:-1] if text.startswith("(") else text


def _sized(text: str) -> str:
    """An operand that keeps its own width inside a wider expression."""
    return f"{{{_bare(text)}}}" if text.startswith(("(", "~")) else text


def _unary(symbol: str, operand: str) -> str:
    text = f"{symbol}({operand})" if operand.startswith("~") else symbol + operand
    return text if symbol == "~" else f"({text})"


def _is_signed(operands: Sequence[Nets]) -> bool:
    """Whether the operands of a sum or a product are shorter if they are read as signed."""
    varying = [x for x in operands if max(x) > 1]
    signed, unsigned = (sum(len(shortened(x, way)) for x in varying) for way in (True, False))
    return signed < unsigned


class Expressions:
    def __init__(self, scope: ModuleScope) -> None:
        self._scope = scope
        self.places: dict[int, Place] = {}
        self.pending = deque[Run]()
        """Cells that have been given a wire or a register, which the caller has yet to drive."""

    def place(self, name: str, nets: Nets) -> None:
        for bit, net in enumerate(nets):
            self.places.setdefault(net, Place(name, bit, len(nets)))

    def declare(self, index: int) -> None:
        scope = self._scope
        cell = scope.cells[index]
        width = len(cell.data) if isinstance(cell, _nir.FlipFlop) else scope.widths[index]
        word = _WORDS.get(getattr(cell, "operator", ""), "term")
        run = Run(index, 0, width)
        self.place(scope.unique(scope.names.get(index, word)), run.nets)
        self.pending.append(run)

    def is_private(self, cell: int) -> bool:
        """Whether the cell can vanish into its reader."""
        scope = self._scope
        is_here = scope.cells[cell].module_idx == scope.index
        return is_here and scope.readers[cell] == 1 and cell not in scope.names

    def text(self, nets: Nets) -> str:
        return _bare(self._operand(nets, 0))

    def condition(self, net: int) -> int:
        """The net that decides `net`. Amaranth wraps the test of every `If` in two cells."""
        while net > 1:
            (run,) = runs([net])
            cell = self._scope.cells[run.cell]
            if isinstance(cell, _nir.PriorityMatch) and cell.en == 1 and not run.start:
                net = cell.inputs[0]
            elif isinstance(cell, _nir.Matches) and cell.patterns == ("1",):
                net = cell.value[0]
            else:
                break
        return net

    def _operand(self, nets: Nets, depth: int) -> str:
        parts = []
        at = 0
        while at < len(nets):
            rest = nets[at:]
            if rest[0] <= 1:
                bits = list(itertools.takewhile(lambda net: net <= 1, rest))
                count = len(bits)
                parts.append(literal(sum(bit << n for n, bit in enumerate(bits)), count))
            elif (count := len(list(itertools.takewhile(rest[0].__eq__, rest)))) > 1:
                parts.append(f"{{{count}{{{self._operand(rest[:1], depth)}}}}}")
            else:
                text, count = self._start_of(rest, depth)
                parts.append(text)
            at += count
        return _joined(parts or ["1'b0"])

    def _start_of(self, nets: Nets, depth: int) -> tuple[str, int]:
        """The text of as many of the first nets as one operand can hold, and their count."""
        if nets[0] not in self.places:
            run = next(runs(nets))
            if depth < _MAX_DEPTH and self.is_private(run.cell) and self._is_exact(run):
                return self._cell(run, depth + 1), len(run.nets)
            self.declare(run.cell)
        name, first, width = self.places[nets[0]]
        count = 1
        while count < len(nets) and self.places.get(nets[count]) == (name, first + count, width):
            count += 1
        if count == width:
            return name, count
        return f"{name}[{first + count - 1}:{first}]" if count > 1 else f"{name}[{first}]", count

    def _is_exact(self, run: Run) -> bool:
        """Whether an expression can give just these bits of a cell."""
        cell = self._scope.cells[run.cell]
        if not isinstance(cell, _nir.Operator):
            return isinstance(cell, _nir.AssignmentList | _nir.PriorityMatch | _nir.Matches)
        if cell.operator in ("+", "-"):
            return not run.start and not _is_signed(cell.inputs)
        is_flag = cell.operator in _REDUCTIONS or _COMPARISON.fullmatch(cell.operator)
        return cell.operator in _BITWISE or bool(is_flag)

    def driver(self, run: Run) -> str:
        """What a cell's own wire is assigned."""
        return _bare(self._cell(run, 0))

    def _cell(self, run: Run, depth: int) -> str:
        cell = self._scope.cells[run.cell]
        match cell:
            case _nir.Operator():
                return self._operator(cell, run, depth)
            case _nir.AssignmentList():
                return self._assignments(cell, run, depth)
            case _nir.Matches():
                tests = [self._match(cell.value, pattern, depth) for pattern in cell.patterns]
                return tests[0] if len(tests) == 1 else f"({' | '.join(tests) or literal(0, 1)})"
            case _nir.PriorityMatch():
                return _joined([self._first(cell, n, depth) for n in range(run.start, run.stop)])
            case _nir.Part():
                offset = self._operand(cell.offset, depth)
                amount = offset if cell.stride == 1 else f"{_sized(offset)} * {cell.stride}"
                value = self._operand(cell.value, depth)
                if cell.value_signed:
                    return f"($signed({value}) >>> {amount})"
                return f"({_sized(value)} >> {amount})"
        raise NotImplementedError(f"There is no Verilog for Amaranth's {type(cell).__name__}")

    def _match(self, value: Nets, pattern: str, depth: int) -> str:
        tested = [(net, int(bit)) for net, bit in zip(value, reversed(pattern)) if bit != "-"]
        text = self._operand([net for net, _ in tested], depth)
        wanted = sum(bit << n for n, (_, bit) in enumerate(tested))
        if len(tested) == wanted == 1:
            return text
        return f"({text} == {literal(wanted, max(len(tested), 1))})"

    def _first(self, cell: Any, index: int, depth: int) -> str:
        """Whether a case is the first of its switch that matches."""
        wanted = [net for net in (cell.en, cell.inputs[index]) if net != 1]
        terms = [self._operand([self.condition(net)], depth) for net in wanted]
        terms += (
            _unary("~", self._operand([self.condition(x)], depth)) for x in cell.inputs[:index]
        )
        return f"({' & '.join(terms) or literal(1, 1)})"

    def _assignments(self, cell: Any, run: Run, depth: int) -> str:
        ends = {end for x in cell.assignments for end in (x.start, x.start + len(x.value))}
        cuts = [run.start, *sorted(end for end in ends if run.start < end < run.stop), run.stop]
        parts = []
        for start, stop in itertools.pairwise(cuts):
            text = self._operand(cell.default[start:stop], depth)
            for x in (x for x in cell.assignments if x.start <= start < x.start + len(x.value)):
                value = self._operand(x.value[start - x.start : stop - x.start], depth)
                test = self._operand([self.condition(x.cond)], depth)
                text = value if x.cond == 1 else f"({test} ? {value} : {_bare(text)})"
            parts.append(text)
        return _joined(parts)

    def _operator(self, cell: Any, run: Run, depth: int) -> str:
        operator = cell.operator
        operands = list(cell.inputs)

        def texts(values: Sequence[Nets], signed: bool = False) -> list[str]:
            found = [self._operand(x, depth) for x in values]
            return [f"$signed({_bare(text)})" for text in found] if signed else found

        if operator == "m":
            test, a, b = texts([operands[0], *(x[run.start : run.stop] for x in operands[1:])])
            return f"({test} ? {a} : {_bare(b)})"
        if operator in _REDUCTIONS:
            symbol = _REDUCTIONS[operator]
            (nets,) = operands
            if len(nets) > _MAX_GATE_INPUTS or len(nets) > len(list(runs(nets))):
                return _unary(symbol, *texts(operands)) if nets else literal(int(symbol == "&"), 1)
            bits = texts([[net] for net in nets]) or [literal(int(symbol == "&"), 1)]
            return bits[0] if len(bits) == 1 else f"({f' {symbol} '.join(bits)})"
        if compared := _COMPARISON.fullmatch(operator):
            a, b = texts(operands, signed=compared[1] == "s")
            return f"({a} {compared[2]} {b})"
        if operator in ("<<", "u>>", "s>>"):
            (a,) = texts(operands[:1], signed=operator == "s>>")
            symbol = ">>>" if operator == "s>>" else operator[-2:]
            return f"({a} {symbol} {texts(operands[1:])[0]})"
        if operator in ("+", "-", "*") and not self._is_exact(run._replace(start=0)):
            signed = _is_signed(operands)
            found = list(map(_sized, texts([shortened(x, signed) for x in operands], signed)))
        elif operator in ("+", "-", *_BITWISE):
            found = texts([x[run.start : run.stop] for x in operands])
        else:
            raise NotImplementedError(f"There is no Verilog for Amaranth's operator {operator}")
        return _unary(operator, *found) if len(found) == 1 else f"({f' {operator} '.join(found)})"
