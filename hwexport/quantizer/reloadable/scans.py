"""Lowers scans for any weights. Each state has 16 bits, or holds the model's whole numbers."""

from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.scan import Scan
from hwexport.ir.unrolling import unroll_scan, without_scans
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.formats.scans import state_format, whole_number_format
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.scans import MAX_INNER_STEPS
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.context import ReloadableContext, spanning
from hwexport.quantizer.reloadable.forms import Form, Layout
from hwexport.quantizer.reloadable.operators import lower_node
from hwexport.quantizer.reloadable.rescale import loaded_rescale
from hwexport.quantizer.settings import WIDE


def _state_format(outer: ReloadableContext, body: ReloadableContext, node: Node, n: int) -> Format:
    if to := whole_number_format(body.graph, body.graph.outputs[n]):
        return to
    to = state_format(outer.chooser, {node: body.chooser}, [(node, n)])
    return spanning(to.real(to.lo), to.real(to.hi), WIDE, centered=True)


def lower_scan(context: ReloadableContext, node: Node) -> None:
    op = node.op
    assert isinstance(op, Scan)
    settings = replace(context.settings, input_formats={})
    body = ReloadableContext(replace(context.chooser.for_body(node), settings=settings))
    context.builder.origin = node.origin
    formats = [_state_format(context, body, node, n) for n in range(op.states)]
    operands = []
    for x, to in zip(node.inputs, formats):
        codes = loaded_rescale(context.builder, context.known[x], to)
        operands.append(Form.stored(Term(codes, to.scale, to.zero), Layout()))
    operands += (context.stored(x, OUTPUT) for x in node.inputs[op.states :])

    inputs = []
    ranges = formats + [form.term.format for form in operands[op.states :]]
    for x, form, to, samples in zip(body.graph.inputs, operands, ranges, body.calibration.samples):
        inputs.append(Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape)))
        seen = to.codes(np.nan_to_num(samples[: body.calibration.fit_count]))
        body.add_stored_input(x, form.term.with_value(inputs[-1]), form.layout, seen)
    for inner in op.body.nodes:
        lower_node(body, inner)
    body.builder.origin = node.origin
    outputs = []
    for y, to in zip(op.body.outputs, formats):
        codes = loaded_rescale(body.builder, body.known[y], to)
        outputs.append(Form.stored(Term(codes, to.scale, to.zero), Layout()))
    outputs += (body.stored(y, OUTPUT) for y in op.body.outputs[op.states :])

    finished = body.builder.finish(inputs, (y.term.value for y in outputs))
    scan = replace(op, body=without_scans(finished, MAX_INNER_STEPS))
    values = [x.term.value for x in operands]
    if op.steps > 1:
        results = list(context.builder.add_all(scan, *values))
    else:
        results = unroll_scan(context.builder, scan, values)
    for index, y in context.graph.used_outputs(node):
        term = outputs[index].term.with_value(results[index])
        context.define(y, Form(term.linear(), outputs[index].layout))
        context.note_rounding(y, term, term.format)
    if body.float_layers:
        context.float_layers[node] = max(bits for bits, _ in body.float_layers.values()), y
