"""The rules that lower each float operator with no regard to its values."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    FourierConv,
    Map,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, Constant, Lookup, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.rules import Rules
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.lowering import quotients
from hwexport.quantizer.lowering.context import EXACT_PRECISION
from hwexport.quantizer.lowering.convolution import layer_end, lower_weights
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import combine
from hwexport.quantizer.lowering.selection import lower_argmax
from hwexport.quantizer.number_format import Format, as_floats, select_channels
from hwexport.quantizer.reloadable.context import ReloadableContext, spanning
from hwexport.quantizer.reloadable.forms import Form, FormatKind
from hwexport.quantizer.reloadable.rescale import loaded_rescale, parameter, plus_loaded
from hwexport.quantizer.reloadable.rounding import rounded
from hwexport.quantizer.reloadable.tables import lower_map
from hwexport.quantizer.settings import WIDE

RULES = Rules[Callable[[ReloadableContext, Node], Form]]("Reloadable lowering", {Map: lower_map})

_ADDEND_EXTRA_BITS = 4
_MAX_LOGIT = 1 << 15
"""Masks saturate here. Whether a softmax has one depends on the weights, so all get this range."""


@RULES.rule(Forest, Suppress)
def _refuse(context: ReloadableContext, node: Node) -> NoReturn:
    what = "the shape of its trees" if isinstance(node.op, Forest) else "the range of its boxes"
    raise IRError(
        f"its circuit depends on {what}, so it cannot be --reloadable; cut the model before it "
        "with --outputs, or leave --reloadable out"
    )


@RULES.rule(Constant)
def _constant(context: ReloadableContext, node: Node) -> Form:
    assert isinstance(node.op, Constant)
    data = as_floats(node.op.data)
    return Form(Linear(node.output.shape, (), data), offset_shape=data.shape)


@RULES.rule(Affine)
def _affine(context: ReloadableContext, node: Node) -> Form:
    assert isinstance(node.op, Affine)
    return context.known[node.inputs[0]].affine(node.op.scale, node.op.offset)


@RULES.rule(Clip)
def _clip(context: ReloadableContext, node: Node) -> Form:
    assert isinstance(node.op, Clip)
    return context.known[node.inputs[0]].clip(node.op.lo, node.op.hi)


@RULES.rule(Round)
def _round(context: ReloadableContext, node: Node) -> Form:
    assert isinstance(node.op, Round)
    return rounded(context.builder, node.op, context.known[node.inputs[0]])


@RULES.rule(Conv, ExactConv, FourierConv)
def _convolution(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    assert isinstance(op, Conv)
    x = context.operand(node)
    bits = context.weight_bits(node, layer_end(context, node)[0])
    declared = parameter(context.builder, "weights", -(1 << bits - 1), (1 << bits - 1) - 1)
    return Form(lower_weights(context, node, x, declared))


@RULES.rule(Reshape, Take, Transpose)
def _move(context: ReloadableContext, node: Node) -> Form:
    (source,) = node.inputs
    form = context.stored(source, context.needs.operands[node, source])
    x = form.term
    if isinstance(node.op, Take) and not keeps_channels(node):
        scale, zero = (select_channels(a, node.op.indices) for a in (x.scale, x.zero))
        x = replace(x, scale=scale, zero=zero)
    layout = form.layout
    if layout and node.output.channels == 1:
        layout = replace(layout, per_channel=False)
    return Form(x.with_value(context.builder.add(node.op, x.value)).linear(), layout)


def _joined(context: ReloadableContext, node: Node, first: int = 0) -> tuple[list[Value], Form]:
    """The operands from index `first` on in one format, and the first of them as a form."""
    y = node.output
    need = context.needs.finest[y]
    need = replace(need, per_channel=need.per_channel and isinstance(node.op, Concat))
    forms = [context.known[x] for x in node.inputs[first:]]
    is_relu = all(form.clamp == "relu" and np.isinf(form.linear.hi) for form in forms)
    is_relu = is_relu and not context.chooser.forced_format(y)
    to, layout = context.format(y, need, relu_limit=np.array(np.inf) if is_relu else None)
    values = []
    start = 0
    for x, form in zip(node.inputs[first:], forms):
        own = to.channels(slice(start, start + x.channels)) if x.channels < y.channels else to
        values.append(loaded_rescale(context.builder, form, own, "up", None, is_relu))
        start += x.channels
    context.note_rounding(y, None, to)
    return values, Form.stored(Term(values[0], to.scale, to.zero), layout)


def _like(form: Form, value: Value) -> Form:
    return Form(form.term.with_value(value).linear(), form.layout)


@RULES.rule(Concat)
def _concat(context: ReloadableContext, node: Node) -> Form:
    parts, form = _joined(context, node)
    return _like(form, context.builder.add(node.op, *parts))


def _index(context: ReloadableContext, x: Value, count: int) -> Value:
    """`x` as whole numbers below `count`."""
    to = Format.of(1, 0, 0, count - 1)
    return loaded_rescale(context.builder, context.known[x], to, precision=EXACT_PRECISION)


@RULES.rule(Select)
def _select(context: ReloadableContext, node: Node) -> Form:
    condition = _index(context, node.inputs[0], 2)
    parts, form = _joined(context, node, 1)
    return _like(form, context.builder.add(Select(), condition, *parts))


@RULES.rule(Pool, Reduce)
def _combine(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    (source,) = node.inputs
    assert isinstance(op, Pool | Reduce)
    form = context.stored(source, context.needs.operands[node, source])
    x = form.term
    if isinstance(op, Pool):
        count = int(np.prod([axis.kernel for axis in op.window]))
        op = replace(op, pad_value=x.value.bounds.min if op.kind == "max" else 0)
    else:
        count = source.shape[op.axis]
    value = context.builder.add(op, x.value)
    if op.kind == "max":
        return _like(form, value)
    return Form(Term.of(value, x.scale, x.zero * count, x.exact).linear())


def _addend(context: ReloadableContext, node: Node, x: Value) -> Form:
    """Sums are rounded first, since a rescale gives all its multipliers one width."""
    form = context.known[x]
    widest = max((term.value.bounds.bits for term in form.linear.terms), default=0)
    need = context.needs.operands[node, x]
    bits = context.chooser.nominal_bits(x, need)
    fine = min(bits + _ADDEND_EXTRA_BITS, WIDE)
    if form.clamp != "none":
        form = context.stored(x, need)
    elif widest > fine and not (form.layout and form.term.exact):
        form = context.stored(x, Need(), fine)
    shape = node.output.shape
    terms = tuple(
        term.with_value(quotients.broadcast_operand(context.builder, term.value, shape))
        for term in form.linear.terms
    )
    return replace(form, linear=replace(form.linear, shape=shape, terms=terms))


@RULES.rule(Arithmetic)
def _arithmetic(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    builder = context.builder
    y = node.output
    assert isinstance(op, Arithmetic)
    if op.kind == "add":
        return _addend(context, node, node.inputs[0]) + _addend(context, node, node.inputs[1])
    if op.kind in ("min", "max"):
        parts, form = _joined(context, node)
        operands = [quotients.broadcast_operand(builder, x, y.shape) for x in parts]
        return _like(form, builder.add(Binary(op.kind), *operands))
    a, b = (context.factor(node, index) for index in (0, 1))
    if op.kind == "divide":
        bits = quotients.precision(context, y)
        quotient = quotients.divided(builder, a.value, b.value, y.shape, 2.0**-20, bits)
        return Form(quotient.linear().affine(a.scale / b.scale))
    operands = [quotients.broadcast_operand(builder, x.value, y.shape) for x in (a, b)]
    value = builder.add(Binary("multiply"), *operands)
    if node.inputs[0] is node.inputs[1]:
        value = combine(builder, [(value, 1)], lo=0)
    return Form(Term.of(value, a.scale * b.scale, 0, a.exact and b.exact).linear())


@RULES.rule(MatMul)
def _matmul(context: ReloadableContext, node: Node) -> Form:
    a, b = (context.factor(node, index) for index in (0, 1))
    sums = context.builder.add(node.op, a.value, b.value)
    return Form(Term.of(sums, a.scale * b.scale, 0, a.exact and b.exact).linear())


@RULES.rule(Softmax)
def _softmax(context: ReloadableContext, node: Node) -> Form:
    """The logits have a fixed step, so that the table of powers is a constant."""
    op = node.op
    assert isinstance(op, Softmax)
    step = context.settings.softmax_step
    end = _MAX_LOGIT / step
    if not op.masked and context.calibration.from_user:
        peaks = context.chooser.statistics(node.inputs[0]).hi
        if peaks.max() > _MAX_LOGIT:
            raise IRError(f"with --reloadable, logits must stay under {_MAX_LOGIT:,}")
    to = Format.of(step, 0, -end, end - 1)
    logits = loaded_rescale(context.builder, context.known[node.inputs[0]], to)
    result = quotients.softmax_of(context, node, Term.of(logits, step))
    if result.is_clamped or op.log:
        return Form(result, clamp="any")
    return Form(result, FormatKind())


@RULES.rule(Normalize)
def _normalize(context: ReloadableContext, node: Node) -> Form:
    """The epsilon in codes depends on the input's scale, and may be 256 times the energy."""
    op = node.op
    (source,) = node.inputs
    assert isinstance(op, Normalize)
    need = context.needs.operands[node, source]
    bits = context.chooser.nominal_bits(source, need)
    lo, hi = context.calibrated_range(source, need, bits)
    least = np.sqrt(op.epsilon) / 8
    to = spanning(lo, np.maximum(hi, lo + 2 * least), bits, centered=not op.center)
    x = Term(loaded_rescale(context.builder, context.known[source], to), to.scale, to.zero)
    context.note_rounding(source, x, to)

    def plus_epsilon(energy: Value, epsilon: Array) -> Value:
        return plus_loaded(context.builder, energy, epsilon, min(energy.bounds.max << 8, 1 << 60))

    return Form(quotients.normalized(context, node, x, 2, plus_epsilon))


@RULES.rule(ArgMax)
def _argmax(context: ReloadableContext, node: Node) -> Form:
    result = lower_argmax(context, node)
    term = result.as_term()
    return Form.stored(term, FormatKind(centered=not term.zero.any())) if term else Form(result)


@RULES.rule(Lookup)
def _lookup(context: ReloadableContext, node: Node) -> Form:
    op = node.op
    assert isinstance(op, Lookup)
    row = _index(context, node.inputs[0], len(op.rows))
    need = context.needs.finest[node.output]
    layout = FormatKind.allowed_by(need)
    finite = np.where(np.isfinite(op.rows), op.rows, 0)
    axis = 0 if layout.per_channel else None
    lo = np.minimum(finite.min(axis), 0)
    hi = np.maximum(finite.max(axis), 0)
    bits = context.chooser.nominal_bits(node.output, need)
    to = spanning(lo, np.where(hi > lo, hi, 1), bits, layout.centered)
    declared = parameter(context.builder, "rows", to.lo, to.hi)
    table = Lookup(to.codes(np.nan_to_num(op.rows)).astype(np.int64), parameters=(declared,))
    return Form.stored(Term(context.builder.add(table, row), to.scale, to.zero), layout)


def lower_node(context: ReloadableContext, node: Node) -> None:
    context.builder.origin = node.origin
    context.define(node.output, RULES[node.op](context, node))
