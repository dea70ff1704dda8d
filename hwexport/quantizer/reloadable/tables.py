"""Lowers functions of one number to tables of a fixed size, whose entries are a parameter."""

from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Node, Value, between
from hwexport.ir.ops.floating import Map, Round
from hwexport.ir.ops.pointwise import Table
from hwexport.quantizer.formats.functions import function_of
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.lowering.functions import check_no_pole_test, on_codes
from hwexport.quantizer.lowering.functions import lower_map as lower_fixed_map
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.tables import DIRECT_BITS, varying_span
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.context import ReloadableContext
from hwexport.quantizer.reloadable.forms import Form
from hwexport.quantizer.reloadable.rescale import loaded_rescale, parameter
from hwexport.quantizer.reloadable.rounding import rounded, rounded_format
from hwexport.quantizer.settings import WIDE

_EXTRA_INPUT_BITS = 4
_FRACTION_BITS = 8
_PROBE_BITS = 20


def _codes(op: Map, form: Form, x: Term, to: Format, codes: Array) -> Array:
    """The function's unrounded codes in the format `to`, at the `codes` of `x`."""
    function = function_of(op)
    domain = float(form.linear.lo.min()), float(form.linear.hi.max())
    curve = on_codes(lambda v: function(v) / to.scale + to.zero, x, domain)
    return np.clip(curve(codes), to.lo, to.hi)


def _fine_operand(
    context: ReloadableContext, op: Map, x: Value, to: Format, bits: int, shift: int
) -> Term:
    """The operand over the part of its range in which the result varies. Zero lies on a knot."""
    form = context.known[x]
    lo, hi = context.calibrated_range(x, Need(per_channel=False), max(bits, 14))
    probe = Term.of(x, (hi - lo) / 2**_PROBE_BITS, -lo / (hi - lo) * 2**_PROBE_BITS)
    first, last = varying_span(lambda c: _codes(op, form, probe, to, c), 0, 2**_PROBE_BITS)
    if last > first:
        lo, hi = lo + probe.scale * first, lo + probe.scale * last
    step = (hi - lo) / ((1 << bits - shift) - 1)
    fine = Format.of(step / 2**shift, np.ceil(-lo / step) * 2**shift, 0, (1 << bits) - 1)
    term = Term(loaded_rescale(context.builder, form, fine), fine.scale, fine.zero)
    context.note_rounding(x, term, fine)
    return term


def _is_narrow(form: Form) -> bool:
    """Whether a table can have an entry for each of the tensor's codes."""
    is_uniform = form.layout is not None and not form.layout.per_channel
    return is_uniform and form.term.value.bounds.bits <= DIRECT_BITS


def _table(context: ReloadableContext, op: Map, source: Value, to: Format) -> Term:
    form = context.known[source]
    shift = 0
    if _is_narrow(form):
        x = form.term
    else:
        bits = min(max(to.bits, 8), WIDE) + _EXTRA_INPUT_BITS
        shift = bits - (8 if to.bits <= DIRECT_BITS else 9)
        x = _fine_operand(context, op, source, to, bits, shift)
    bounds = x.value.bounds
    knots = np.arange(bounds.min, bounds.max + (1 << shift), 1 << shift)
    entries = np.floor(_codes(op, form, x, to, knots) + 0.5).astype(np.int64)
    declared = parameter(context.builder, "entries", to.lo, to.hi)
    table = Table(entries, bounds.min, shift, parameters=(declared,))
    return Term(context.builder.add(table, x.value), to.scale, to.zero)


def _step_function(context: ReloadableContext, node: Node, op: Map, last: Round) -> Form:
    """A function whose result the model rounds. Of a wide tensor, it is interpolated first."""
    (x,) = node.inputs
    form = context.known[x]
    to, layout = rounded_format(last)
    if _is_narrow(form):
        return Form.stored(replace(_table(context, op, x, to), exact=True), layout)
    if form.layout and form.linear.exact and form.linear.holds_whole_numbers:  # such as token ids
        steps = lower_fixed_map(context, node)
        return Form(steps, clamp="any" if steps.is_clamped else "none")
    before = Map(between(op.body.producers, op.body.inputs, op.body.nodes[-1].inputs))
    if last.takes_sign or any(isinstance(inner.op, Round) for inner in before.body.nodes):
        raise IRError(
            "it compares a function of a wide tensor, and where the steps lie depends on the "
            "weights; leave --reloadable out, or quantize the function's input too"
        )
    end = (max(-to.lo, to.hi) + 1) << _FRACTION_BITS
    fine = Format.of(np.abs(last.step) / 2**_FRACTION_BITS, 0, -end, end)
    return rounded(context.builder, last, Form(_table(context, before, x, fine).linear()))


def lower_map(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    y = node.output
    assert isinstance(op, Map)
    check_no_pole_test(op)
    if isinstance(last := op.body.nodes[-1].op, Round):
        return _step_function(context, node, op, last)
    to, layout = context.format(y, replace(context.needs.finest[y], per_channel=False))
    result = _table(context, op, node.inputs[0], to)
    context.note_rounding(y, result, to)
    return Form.stored(result, layout)
