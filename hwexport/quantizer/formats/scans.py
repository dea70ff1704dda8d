"""The formats in and around scans.

Every scale in a body is a power of two. States are wide, since their rounding errors add up from
one time step to the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Port
from hwexport.ir.ops.floating import Affine, Arithmetic, Map, Round
from hwexport.ir.ops.movement import Reshape, Take
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan
from hwexport.quantizer.calibration.statistics import Statistics
from hwexport.quantizer.calibration.streaming import ScanState, state_loops
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.formats.ranges import bits_under_mask, choose_format
from hwexport.quantizer.formats.refusal import refusing
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.settings import WIDE

MAX_BODY_INPUT_BITS = 32
_GATE_EXTRA_BITS = 6
"""A gate has this many more bits than `--bits`. Two of them are the headroom of a wide format."""
_DEFAULT_BITS = 8
"""A state may exceed 16 bits by as much as `--bits` exceeds this."""


@dataclass(frozen=True)
class ScanFormats:
    bodies: Mapping[Node, FormatChooser]
    streamed_states: Mapping[ScanState, Format]
    """The states that a host feeds back from an output to an input, with the ports' format."""
    fixed: Mapping[Value, Format]
    """The formats that the scans impose on the graph around them."""


def pooled_format(statistics: Sequence[Statistics], bits: int = WIDE) -> Format:
    """One power-of-two format that holds several tensors."""
    pooled = Statistics(
        np.concatenate([s.lo.min(1, keepdims=True) for s in statistics]),
        np.concatenate([s.hi.max(1, keepdims=True) for s in statistics]),
        np.concatenate([s.rows.reshape(-1, 1) for s in statistics]),
        sum(s.count * s.rows.shape[1] for s in statistics),
    )
    return choose_format(pooled, bits, OUTPUT, np.ones(1), power_of_two=True, may_change_sign=True)


def _channel_spread(statistics: Sequence[Statistics]) -> int:
    """The bits by which the largest channel exceeds the lower quartile, as in an LSTM's cell."""
    peaks = np.concatenate([np.maximum(s.hi, -s.lo).max(0) for s in statistics])
    peaks = peaks[peaks > 0]
    return int(np.log2(peaks.max() / np.quantile(peaks, 0.25))) if peaks.size else 0


def _moved_from(graph: Graph, x: Value) -> list[Value]:
    """`x`, and the tensors that it was reshaped or sliced from, back to the first."""
    node = graph.producers.get(x)
    moved = node and isinstance(node.op, Reshape | Take)
    return [x, *_moved_from(graph, node.inputs[0])] if node and moved else [x]


def _has_float_weights(graph: Graph, sums: Value) -> bool:
    node = graph.producers.get(sums)
    if node and isinstance(node.op, Affine | Arithmetic):
        return any(_has_float_weights(graph, x) for x in node.inputs)
    return bool(node and type(node.op) is Conv)


def whole_number_format(graph: Graph, x: Value) -> Format | None:
    """The format of a tensor that the model rounds to whole numbers within 32 bits, or None."""
    node = graph.producers.get(_moved_from(graph, x)[-1])
    if node and isinstance(op := node.op, Round) and op.hi - op.lo < 2**MAX_BODY_INPUT_BITS:
        return Format.of(1, 0, op.lo, op.hi)
    return None


def state_format(
    chooser: FormatChooser,
    bodies: Mapping[Node, FormatChooser],
    states: Sequence[ScanState],
    outside: Sequence[Statistics] = (),
) -> Format:
    """One format for the `states`, and for the tensors `outside` the scans that carry them."""
    ends = [
        (bodies[node], values[index])
        for node, index in states
        for values in (bodies[node].graph.inputs, bodies[node].graph.outputs)
    ]
    forced = next(filter(None, (body.forced_format(x) for body, x in ends)), None)
    inside = [body.statistics(x) for body, x in ends]
    max_extra = max(body.nominal_bits(x) for body, x in ends) - _DEFAULT_BITS
    bits = WIDE + max(min(_channel_spread(inside), max_extra), 0)
    if any(node.inputs[index] in chooser.layers.masked for node, index in states):
        bits += max(map(bits_under_mask, inside))  # such as a maximum that starts from -10000
    if bits > MAX_BODY_INPUT_BITS and not forced:
        raise IRError("a state starts too far from its later values; start from one like -10000")
    return forced or pooled_format([*outside, *inside], bits)


def _sequence_formats(chooser: FormatChooser, scan: Node) -> dict[Value, Format]:
    """A float layer whose sums go straight into a scan rounds them to a power-of-two format."""
    assert isinstance(scan.op, Scan)
    fixed: dict[Value, Format] = {}
    for x in scan.inputs[scan.op.states :]:
        path = _moved_from(chooser.graph, x)
        sums = path[-1]
        if sums in chooser.layers.accumulators and _has_float_weights(chooser.graph, sums):
            to = chooser.forced_format(sums) or pooled_format([chooser.statistics(sums)])
            fixed |= dict.fromkeys(path, to)
    return fixed


def scan_formats(chooser: FormatChooser, ports: Sequence[Port]) -> ScanFormats:
    """These are chosen before all other formats, since ports and earlier layers adopt them."""
    graph = chooser.graph
    bodies = {node: chooser.for_body(node) for node in chooser.calibration.bodies}
    fixed: dict[Value, Format] = {}
    for node in bodies:
        fixed |= _sequence_formats(chooser, node)
    given = {
        x: chooser.settings.input_formats.get(port.name) or chooser.forced_format(x)
        for port, x in zip(ports, graph.inputs)
        if port.dtype.startswith("float")
    }
    streamed: dict[ScanState, Format] = {}
    for loop in state_loops(graph):
        if inputs := [x for x in given if x in loop.values]:
            states = sorted(loop.states, key=lambda s: (graph.nodes.index(s[0]), s[1]))
            to = next(filter(None, map(given.get, inputs)), None)
            if not to:
                outside = [chooser.statistics(x) for x in graph.values if x in loop.values]
                with refusing(states[0][0].origin):
                    to = state_format(chooser, bodies, states, outside)
            streamed |= dict.fromkeys(states, to)
            fixed |= dict.fromkeys(loop.values, to)
    return ScanFormats(bodies, streamed, fixed)


def with_body_formats(body: FormatChooser, states: Sequence[Format]) -> FormatChooser:
    """Fix the formats of a body's next states, and narrow its gates to suit `--bits`."""
    graph = body.graph
    next_states: dict[Value, Format] = {}
    for y, to in zip(graph.outputs, states):
        if y not in graph.inputs and not whole_number_format(graph, y):
            next_states.setdefault(y, to)
    body = body.with_fixed(next_states)
    gates = {}
    for node in graph.nodes:
        y = node.output
        if isinstance(node.op, Map) and not isinstance(node.op.body.nodes[-1].op, Round):
            spare = WIDE - _GATE_EXTRA_BITS - body.nominal_bits(y)
            if spare > 0 and not body.forced_format(y):
                to = body.format(y, OUTPUT)
                gates[y] = Format.of(to.scale * 2**spare, 0, to.lo >> spare, to.hi >> spare)
    return body.with_fixed(gates)
