"""Lowers scans. A body is quantized like a model of its own, whose samples are the time steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds, RangeError
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.scan import Scan
from hwexport.ir.unrolling import unroll_scan, without_scans
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.formats.propagation import propagate_needs
from hwexport.quantizer.formats.scans import (
    MAX_BODY_INPUT_BITS,
    ScanFormats,
    state_format,
    whole_number_format,
    with_body_formats,
)
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.operators import lower_node
from hwexport.quantizer.lowering.rescale import rescale, without_low_bits
from hwexport.quantizer.lowering.tables import TableTolerance
from hwexport.quantizer.number_format import Format

_GATE_TOLERANCE = TableTolerance(steps=1)
"""Tighter than usual: interpolation errors keep one sign, so they add up in a state."""
MAX_INNER_STEPS = 64
"""Scans do not nest, so that of a TopK in a body is unrolled if it has at most this many steps."""


def _initial_state(
    context: LoweringContext, scans: ScanFormats, node: Node, index: int
) -> tuple[Term, Format]:
    """A state before the first time step, and its format. A state of whole numbers stays exact."""
    start = context.forms[node.inputs[index]]
    if to := scans.streamed_states.get((node, index)):
        return context.in_format(start, to), to
    body = scans.bodies[node].graph
    to = whole_number_format(body, body.outputs[index])
    if to and start.exact and start.holds_whole_numbers:
        lo, hi = start.range()
        if to.lo <= lo and hi <= to.hi:
            return context.on_grid(start, to), to
    to = state_format(context.chooser, scans.bodies, [(node, index)])
    return context.in_format(start, to), to


def _sequence(context: LoweringContext, x: Value) -> Term:
    """A sequence operand. If we widened it beyond what a body takes, it loses its low bits."""
    term = context.term(x, OUTPUT)
    excess = term.value.bounds.bits - MAX_BODY_INPUT_BITS
    if excess <= 0 or x not in context.rounded:
        return term
    return without_low_bits(context.builder, term, excess + 1)


def _body_inputs(
    body: LoweringContext, operands: Sequence[Term], formats: Sequence[Format]
) -> list[Value]:
    calibration = body.calibration
    inputs = []
    for x, term, to, samples in zip(body.graph.inputs, operands, formats, calibration.samples):
        if to.bits > MAX_BODY_INPUT_BITS:
            raise RangeError(f"one of its inputs needs more than {MAX_BODY_INPUT_BITS} bits")
        value = Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape))
        codes = to.codes(np.nan_to_num(samples[: calibration.fit_count]))
        body.add_input(x, term.with_value(value), codes)
        inputs.append(value)
    return inputs


def lower_scan(context: LoweringContext, scans: ScanFormats, node: Node) -> None:
    """Add the integer scan, and record the forms of its results."""
    op = node.op
    assert isinstance(op, Scan)
    context.builder.origin = node.origin
    states = [_initial_state(context, scans, node, index) for index in range(op.states)]
    state_formats = [to for _, to in states]
    sequences = [_sequence(context, x) for x in node.inputs[op.states :]]
    operands = [term for term, _ in states] + sequences

    chooser = with_body_formats(scans.bodies[node], state_formats)
    body = LoweringContext(chooser, propagate_needs(chooser), _GATE_TOLERANCE)
    inputs = _body_inputs(body, operands, state_formats + [x.format for x in sequences])
    for inner in op.body.nodes:
        lower_node(body, inner)
    body.builder.origin = node.origin
    outputs = [
        term.with_value(rescale(body.builder, body.forms[y], to))
        for y, (term, to) in zip(op.body.outputs, states)
    ]
    outputs += (body.term(y, OUTPUT) for y in op.body.outputs[op.states :])

    finished = body.builder.finish(inputs, (y.value for y in outputs))
    scan = replace(op, body=without_scans(finished, MAX_INNER_STEPS))
    values = [x.value for x in operands]
    if op.steps > 1:
        results = list(context.builder.add_all(scan, *values))
    else:
        results = unroll_scan(context.builder, scan, values)
    for index, y in context.graph.used_outputs(node):
        term = outputs[index].with_value(results[index])
        context.forms[y] = term.linear()
        if not term.exact:
            to = state_formats[index] if index < op.states else term.format
            context.note_rounding(y, term, to)
    if body.float_layers:  # the whole body counts as one layer, which ends in its last result
        context.float_layers[node] = max(bits for bits, _ in body.float_layers.values()), y
