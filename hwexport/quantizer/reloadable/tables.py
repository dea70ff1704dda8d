"""Lowers functions of one number to tables of a fixed size, whose entries are a parameter."""

from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.floating import Map, Round, is_pole_test
from hwexport.ir.ops.pointwise import Table
from hwexport.quantizer.formats.functions import function_of
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.lowering.functions import on_codes
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.tables import DIRECT_BITS, varying_span
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.context import ReloadableContext
from hwexport.quantizer.reloadable.forms import Form, Layout
from hwexport.quantizer.reloadable.rescale import loaded_rescale, parameter

_EXTRA_INPUT_BITS = 4
_PROBE_BITS = 20


def rounded_format(op: Round) -> Format:
    """The results of the model's own rounding less its zero point, which can then be any code."""
    if not np.isfinite(op.hi - op.lo):
        return Format.of(1, 0, max(op.lo, -(2.0**31)), min(op.hi, 2.0**31 - 1))
    if op.mode != "even":
        return Format.of(1, 0, op.lo, op.hi)
    span = int(op.hi - op.lo)
    if np.any((op.zero < op.lo) | (op.zero > op.hi)):
        raise IRError("--reloadable needs a zero point that is one of the codes")
    return Format.of(1, -op.zero, -span, span)


def _codes(context: ReloadableContext, node: Node, x: Term, to: Format, codes: Array) -> Array:
    assert isinstance(node.op, Map)
    function = function_of(node.op)
    linear = context.forms[node.inputs[0]]
    domain = float(linear.lo.min()), float(linear.hi.max())
    return np.clip(
        on_codes(lambda v: function(v) / to.scale + to.zero, x, domain)(codes), to.lo, to.hi
    )


def _fine_operand(
    context: ReloadableContext, node: Node, to: Format, bits: int, shift: int
) -> Term:
    """The operand over the part of its range in which the result varies. Zero lies on a knot."""
    (x,) = node.inputs
    form = context.known[x]
    lo, hi = context.calibrated_range(x, Need(per_channel=False), max(bits, 14))
    probe = Term.of(x, (hi - lo) / 2**_PROBE_BITS, -lo / (hi - lo) * 2**_PROBE_BITS)
    first, last = varying_span(lambda c: _codes(context, node, probe, to, c), 0, 2**_PROBE_BITS)
    if last > first:
        lo, hi = lo + probe.scale * first, lo + probe.scale * last
    segments = 1 << bits - shift
    step = (hi - lo) / (segments - 1)
    fine = Format.of(step / 2**shift, np.ceil(-lo / step) * 2**shift, 0, (1 << bits) - 1)
    term = Term(loaded_rescale(context.builder, form, fine), fine.scale, fine.zero)
    context.note_rounding(x, term, fine)
    return term


def lower_map(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    y = node.output
    assert isinstance(op, Map)
    if any(is_pole_test(reader.op) for reader in op.body.consumers[op.body.inputs[0]]):
        raise IRError("it compares with infinity, which no code holds; compare with a finite limit")
    form = context.known[node.inputs[0]]
    is_uniform = form.layout is not None and not form.layout.per_channel
    is_narrow = is_uniform and form.term.value.bounds.bits <= DIRECT_BITS
    last = op.body.nodes[-1].op
    if not isinstance(last, Round):
        to, layout = context.format(y, replace(context.needs.finest[y], per_channel=False))
    elif is_narrow:
        to = rounded_format(last)
        layout = Layout(centered=last.mode != "even")
    else:
        raise IRError(
            "the model rounds a function of a wide tensor, and where its steps lie depends on the "
            "weights; leave --reloadable out, or quantize the function's input too"
        )
    shift = 0
    if is_narrow:
        x = form.term
    else:
        bits = min(max(to.bits, 8), 16) + _EXTRA_INPUT_BITS
        shift = bits - (8 if to.bits <= 10 else 9)
        x = _fine_operand(context, node, to, bits, shift)
    bounds = x.value.bounds
    knots = np.arange(bounds.min, bounds.max + (1 << shift), 1 << shift)
    entries = np.floor(_codes(context, node, x, to, knots) + 0.5).astype(np.int64)
    declared = parameter(context.builder, "entries", to.lo, to.hi)
    table = Table(entries, bounds.min, shift, parameters=(declared,))
    exact = isinstance(last, Round)
    result = Term(context.builder.add(table, x.value), to.scale, to.zero, exact)
    if not exact:
        context.note_rounding(y, result, to)
    return Form.stored(result, layout)
