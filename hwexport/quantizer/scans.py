"""Scans. The body is quantized as a model of its own, whose samples are the steps.

Every format inside is a power of two, so that the cell's rescales are shifts. States are wide,
since their rounding errors add up from step to step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds, IRError, RangeError
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import Affine, Arithmetic, Map, Round
from hwexport.ir.ops.movement import Reshape, Take
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan
from hwexport.ir.unrolling import unroll_scan
from hwexport.quantizer.calibration import Statistics
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.demands import OUTPUT, Need
from hwexport.quantizer.linear import Format, Linear, Term
from hwexport.quantizer.ranges import bits_under_mask, choose_format
from hwexport.quantizer.rescale import rescale, without_low_bits
from hwexport.quantizer.settings import WIDE
from hwexport.quantizer.states import ScanState, circuits
from hwexport.quantizer.tables import TableTolerance

_GATE_BITS = 6
"""Beyond `--bits`. Two of them are the headroom of a wide format."""
_GATE_TOLERANCE = TableTolerance(steps=1)
"""The error of interpolating has one sign over a wide range, so it adds up in a state."""
_BYTE = 8
"""A state may pass 16 bits by as much as `--bits` passes this."""
_MAX_BITS = 32
"""Of a body's input, as of a port."""


def _binary_format(statistics: Sequence[Statistics], bits: int = WIDE) -> Format:
    """One wide format for several tensors."""
    pooled = Statistics(
        np.concatenate([s.lo.min(1, keepdims=True) for s in statistics]),
        np.concatenate([s.hi.max(1, keepdims=True) for s in statistics]),
        np.concatenate([s.rows.reshape(-1, 1) for s in statistics]),
        sum(s.count * s.rows.shape[1] for s in statistics),
    )
    return choose_format(pooled, bits, OUTPUT, np.ones(1), power_of_two=True, may_change_sign=True)


def _spread(statistics: Sequence[Statistics]) -> int:
    """The bits by which the largest channel outgrows the small ones, as a long memory does."""
    peaks = np.concatenate([np.maximum(s.hi, -s.lo).max(0) for s in statistics])
    peaks = peaks[peaks > 0]
    return int(np.log2(peaks.max() / np.quantile(peaks, 0.25))) if peaks.size else 0


def _moved_from(graph: Graph, x: Value) -> list[Value]:
    """`x`, and the tensors that it is a rearranged part of."""
    node = graph.producers.get(x)
    moved = node and isinstance(node.op, Reshape | Take)
    return [x, *_moved_from(graph, node.inputs[0])] if node and moved else [x]


def _has_float_weights(graph: Graph, sums: Value) -> bool:
    node = graph.producers.get(sums)
    if node and isinstance(node.op, Affine | Arithmetic):
        return any(_has_float_weights(graph, x) for x in node.inputs)
    return bool(node and type(node.op) is Conv)


def _whole_numbers(graph: Graph, x: Value) -> Format | None:
    """The format of a tensor that the model rounds, if it also bounds it."""
    node = graph.producers.get(_moved_from(graph, x)[-1])
    if node and isinstance(op := node.op, Round) and op.hi - op.lo < 2**_MAX_BITS:
        return Format.of(1, 0, op.lo, op.hi)
    return None


class Scans:
    """It settles the formats around the scans first, since ports and earlier layers take them."""

    def __init__(self, context: LoweringContext, model: Model) -> None:
        self._context = context
        graph = model.graph
        self._cells: dict[Node, LoweringContext] = {}
        self._formats: dict[ScanState, Format] = {}
        for node in graph.nodes:
            if isinstance(node.op, Scan):
                self._cells[node] = self._cell(node, node.op.body)
                for x in node.inputs[node.op.states :]:
                    self._fix_sums(_moved_from(graph, x))
        given = {
            x: context.settings.input_formats.get(port.name) or context.forced_format(x)
            for port, x in zip(model.inputs, graph.inputs)
            if port.dtype.startswith("float")
        }
        for circuit in circuits(graph):
            if ports := [x for x in given if x in circuit.values]:
                states = sorted(circuit.states, key=lambda s: (graph.nodes.index(s[0]), s[1]))
                outside = [x for x in graph.values if x in circuit.values]
                to = next(filter(None, map(given.get, ports)), None)
                to = to or self._format(states, [context.calibration[x] for x in outside])
                self._formats |= dict.fromkeys(states, to)
                context.fixed |= dict.fromkeys(circuit.values, to)

    def _cell(self, node: Node, body: Graph) -> LoweringContext:
        ports = tuple(Port(node.label, "float64", x.shape, ()) for x in body.inputs)
        settings = replace(self._context.settings, power_of_two=True, input_formats={})
        cell = LoweringContext(
            Model(body, ports, ()), self._context.calibration.body(node), settings
        )
        cell.table_tolerance = _GATE_TOLERANCE
        return cell

    def _fix_sums(self, path: Sequence[Value]) -> None:
        """A layer whose sums go into the cell rounds them to a format of the cell's kind."""
        context = self._context
        sums = path[-1]
        if sums in context.demands.sums and _has_float_weights(context.graph, sums):
            to = context.forced_format(sums) or _binary_format([context.calibration[sums]])
            context.fixed |= dict.fromkeys(path, to)

    def _format(self, states: Sequence[ScanState], outside: Sequence[Statistics] = ()) -> Format:
        self._context.builder.origin = states[0][0].origin
        ends = [
            (cell, x)
            for node, index in states
            for cell in [self._cells[node]]
            for x in (cell.graph.inputs[index], cell.graph.outputs[index])
        ]
        forced = next(filter(None, (cell.forced_format(x) for cell, x in ends)), None)
        inside = [cell.calibration[x] for cell, x in ends]
        most = max(cell.demands.bits(x, Need()) for cell, x in ends) - _BYTE
        bits = WIDE + max(min(_spread(inside), most), 0)
        if any(node.inputs[index] in self._context.demands.masked for node, index in states):
            bits += max(map(bits_under_mask, inside))  # as where a maximum starts from -10000
        if bits > _MAX_BITS and not forced:
            raise IRError(
                "a state starts too far from its later values; start from one like -10000"
            )
        return forced or _binary_format([*outside, *inside], bits)

    def _state(self, node: Node, index: int) -> Term:
        """A state before its first step. One of whole numbers stays exact."""
        context = self._context
        body = self._cells[node].graph
        start = context.forms[node.inputs[index]]
        own = _whole_numbers(body, body.outputs[index])
        whole = start.exact and _is_whole(start) and (node, index) not in self._formats
        if own and whole and own.lo <= start.range()[0] and start.range()[1] <= own.hi:
            self._formats[node, index] = own
            return context.on_grid(start, own)
        if (node, index) not in self._formats:
            self._formats[node, index] = self._format([(node, index)])
        return context.in_format(start, self._formats[node, index])

    def _sequence(self, x: Value) -> Term:
        """A tensor that we widened gives up the low bits that a body cannot take."""
        term = self._context.term(x, OUTPUT)
        excess = term.value.bounds.bits - _MAX_BITS
        if excess <= 0 or x not in self._context.rounded:
            return term
        return without_low_bits(self._context.builder, term, excess + 1)

    def lower(self, node: Node, lower_nodes: Callable[[LoweringContext], None]) -> None:
        """Give the scan's results their forms. `lower_nodes` lowers a graph whose inputs have."""
        op = node.op
        context = self._context
        cell = self._cells[node]
        assert isinstance(op, Scan)
        context.builder.origin = node.origin
        operands = [self._state(node, index) for index in range(op.states)]
        operands += (self._sequence(x) for x in node.inputs[op.states :])
        formats = [self._formats[node, index] for index in range(op.states)]
        formats += (
            Format(x.scale, x.zero, x.value.bounds.min, x.value.bounds.max)
            for x in operands[op.states :]
        )
        inputs = []
        for x, term, to, samples in zip(
            op.body.inputs, operands, formats, cell.calibration.samples
        ):
            if to.bits > _MAX_BITS:
                raise RangeError(f"one of its inputs needs more than {_MAX_BITS} bits")
            inputs.append(value := Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape)))
            cell.forms[x] = term.holding(value).linear()
            codes = to.codes(np.nan_to_num(samples[: cell.calibration.kept]))
            cell.traces[value] = codes.astype(value.bounds.dtype)
        for y, to in zip(op.body.outputs, formats[: op.states]):
            if y not in op.body.inputs and not _whole_numbers(op.body, y):
                cell.fixed.setdefault(y, to)
        _narrow_gates(cell)
        lower_nodes(cell)
        cell.builder.origin = node.origin
        outputs = [
            term.holding(rescale(cell.builder, cell.forms[y], to))
            for y, term, to in zip(op.body.outputs, operands, formats[: op.states])
        ]
        outputs += (cell.term(y, OUTPUT) for y in op.body.outputs[op.states :])
        scan = replace(op, body=cell.builder.finish(inputs, (y.value for y in outputs)))
        values = [x.value for x in operands]
        if op.steps > 1:
            results = list(context.builder.add_all(scan, *values))
        else:
            results = unroll_scan(context.builder, scan, values)
        self._hand_back(node, [y.holding(value) for y, value in zip(outputs, results)])

    def _hand_back(self, node: Node, results: Sequence[Term]) -> None:
        """The whole cell counts as one layer, which ends in its last result."""
        context = self._context
        cell = self._cells[node]
        context.calibration.consulted |= cell.calibration.consulted
        for index, y in context.graph.used_outputs(node):
            term = results[index]
            context.forms[y] = term.linear()
            if not term.exact:
                bounds = term.value.bounds
                to = self._formats.get((node, index))
                context.note_rounding(
                    y, term, to or Format(term.scale, term.zero, bounds.min, bounds.max)
                )
        if cell.layers:
            context.layers[node] = max(bits for bits, _ in cell.layers.values()), y


def _narrow_gates(cell: LoweringContext) -> None:
    """With few `--bits`, a wide result would only make a gate's table large."""
    for node in cell.graph.nodes:
        y = node.output
        if isinstance(node.op, Map) and not isinstance(node.op.body.nodes[-1].op, Round):
            spare = WIDE - _GATE_BITS - cell.demands.bits(y, Need())
            if spare > 0 and not cell.forced_format(y):
                to = cell.format(y, OUTPUT)
                cell.fixed[y] = Format.of(to.scale * 2**spare, 0, to.lo >> spare, to.hi >> spare)


def _is_whole(x: Linear) -> bool:
    numbers = [x.offset, *(a for term in x.terms for a in (term.scale, term.scale * term.zero))]
    return all(np.all(a == np.rint(a)) for a in (*numbers, x.lo, x.hi))
