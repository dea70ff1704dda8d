"""The table of rules that lower each float operator to integer primitives, and the short rules."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Node, Value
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
from hwexport.ir.ops.window import is_padded
from hwexport.ir.rules import Rules
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.lowering.context import EXACT_PRECISION, LoweringContext
from hwexport.quantizer.lowering.convolution import lower_conv
from hwexport.quantizer.lowering.forests import lower_forest
from hwexport.quantizer.lowering.functions import lower_lookup, lower_map
from hwexport.quantizer.lowering.grids import common_grid
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.quotients import (
    broadcast_operand,
    lower_divide,
    lower_normalize,
    lower_softmax,
)
from hwexport.quantizer.lowering.rescale import UNBOUNDED, combine, rescale, without_low_bits
from hwexport.quantizer.lowering.selection import lower_argmax, lower_suppress
from hwexport.quantizer.number_format import Format, as_floats, is_whole, select_channels
from hwexport.quantizer.settings import WIDE

_PRODUCT_BITS = 60


def _constant(context: LoweringContext, node: Node) -> Linear:
    assert isinstance(node.op, Constant)
    return Linear(node.output.shape, (), as_floats(node.op.data))


def _affine(context: LoweringContext, node: Node) -> Linear:
    assert isinstance(node.op, Affine)
    return context.forms[node.inputs[0]].affine(node.op.scale, node.op.offset)


def _clip(context: LoweringContext, node: Node) -> Linear:
    assert isinstance(node.op, Clip)
    return context.forms[node.inputs[0]].clip(node.op.lo, node.op.hi)


def _round(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    assert isinstance(op, Round)
    x = context.forms[node.inputs[0]].affine(np.sign(op.step))
    if op.takes_sign and x.terms:  # a sign ignores scale, so tiny channels are scaled up
        steps = functools.reduce(np.maximum, (np.abs(term.scale) for term in x.terms))
        gains = np.ldexp(1.0, np.frexp(op.step)[1] - np.frexp(steps)[1])
        x = x.affine(np.maximum(gains, 1) if x.exact else gains)
    widths = [term.value.bounds.bits for term in x.terms]
    if x.exact and len(widths) > 1 and max(widths) > WIDE and (grid := common_grid([x])):
        # Wide terms can cancel, and leave nothing but the errors of their multipliers.
        x = context.on_grid(x, grid).linear()
    to = Format.of(
        np.abs(op.step), op.zero, int(max(op.lo, -UNBOUNDED)), int(min(op.hi, UNBOUNDED))
    )
    size = max(np.abs(end / to.scale).max() for end in x.unclamped_range())
    if op.mode == "even" or not x.exact:  # other exact modes need precision over the whole range
        size = min(size, max(-to.lo, to.hi))
    precision = max(EXACT_PRECISION if x.exact else 16, int(size).bit_length() + 8)
    return Term.of(rescale(context.builder, x, to, op.mode, precision), exact=True).linear()


def _move(context: LoweringContext, node: Node) -> Linear:
    x = context.operand(node)
    if isinstance(node.op, Take) and not keeps_channels(node):
        x = replace(
            x,
            scale=select_channels(x.scale, node.op.indices),
            zero=select_channels(x.zero, node.op.indices),
        )
    return x.with_value(context.builder.add(node.op, x.value)).linear()


def _joined(context: LoweringContext, node: Node, first: int = 0) -> list[Term]:
    """The operands from index `first` on, in one common format that suits the result."""
    y = node.output
    forms = [context.forms[x] for x in node.inputs[first:]]
    need = context.needs.finest[y]
    per_channel = need.per_channel and isinstance(node.op, Concat)
    return context.in_one_format(forms, y, replace(need, per_channel=per_channel))


def _concat(context: LoweringContext, node: Node) -> Linear:
    parts = _joined(context, node)
    return parts[0].with_value(context.builder.add(node.op, *(x.value for x in parts))).linear()


def _select(context: LoweringContext, node: Node) -> Linear:
    condition = rescale(context.builder, context.forms[node.inputs[0]], Format.of(1, 0, 0, 1))
    a, b = _joined(context, node, 1)
    return a.with_value(context.builder.add(Select(), condition, a.value, b.value)).linear()


def _pool(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    x = context.operand(node)
    assert isinstance(op, Pool)
    if op.kind == "max":
        pool = replace(op, pad_value=x.value.bounds.min)
        return x.with_value(context.builder.add(pool, x.value)).linear()
    pool = replace(op, pad_value=int(np.rint(x.zero)) if is_padded(op.window) else 0)
    zero = pool.evaluate(np.broadcast_to(x.zero, (1, *x.value.shape)))[0]
    return Term.of(context.builder.add(pool, x.value), x.scale, zero, x.exact).linear()


def _reduce(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    source = node.inputs[0]
    assert isinstance(op, Reduce)
    # A sum of products reads them unrounded, since they are never stored.
    x = context.forms[source].as_term()
    producer = context.graph.producers.get(source)
    fused = producer and isinstance(producer.op, Arithmetic | Reduce) and op.kind == "sum"
    if not (fused and x and max(x.scale.ndim, x.zero.ndim) <= keeps_channels(node)):
        x = context.operand(node)
    count = source.shape[op.axis] if op.kind == "sum" else 1
    return Term.of(context.builder.add(op, x.value), x.scale, x.zero * count, x.exact).linear()


def _addend(context: LoweringContext, node: Node, index: int) -> Linear:
    """An operand of an addition, broadcast to the result. It stays symbolic where it may."""
    x = node.inputs[index]
    shape = node.output.shape
    form = context.forms[x]
    if form.is_clamped or not (
        x in context.chooser.layers.fused_addends or form.exact or context.is_from_ports(form)
    ):
        form = context.operand(node, index).linear()
    terms = tuple(
        t.with_value(broadcast_operand(context.builder, t.value, shape)) for t in form.terms
    )
    return replace(form, shape=shape, terms=terms)


def _unneeded_bits(context: LoweringContext, x: Value, term: Term) -> int:
    """How many low bits of an exact tensor lie over 24 bits below its calibrated peak."""
    if not context.calibration.from_user or is_whole(term.scale).all():
        return 0
    stats = context.chooser.statistics(x)
    peak = max(-stats.lo.min(), stats.hi.max()) / term.scale.max()
    return max(int(peak).bit_length() - EXACT_PRECISION, 0)


def _factors(context: LoweringContext, node: Node, terms: int = 1) -> list[Term]:
    """A product's two factors, less their low bits if a sum of `terms` products could overflow."""
    operands = [context.operand(node, index) for index in (0, 1)]
    pair = list(map(context.centered, operands))
    widths = [x.value.bounds.bits for x in pair]
    if sum(widths) <= 2 * EXACT_PRECISION:
        return pair
    spare = [0 if x.exact else max(x.value.bounds.bits - EXACT_PRECISION, 0) for x in operands]
    rounded = [index for index, x in enumerate(operands) if not x.exact]
    while rounded and sum(widths) - sum(spare) + terms.bit_length() > _PRODUCT_BITS:
        widest = max(rounded, key=lambda index: widths[index] - spare[index])
        if widths[widest] - spare[widest] <= WIDE:
            break
        spare[widest] += 1
    for index, x in enumerate(pair):
        excess = sum(widths) - sum(spare) + terms.bit_length() - _PRODUCT_BITS - 3
        if excess > 0 and index not in rounded:
            spare[index] = min(excess + 3, _unneeded_bits(context, node.inputs[index], x))
            pair[index] = replace(x, exact=x.exact and not spare[index])
    return [without_low_bits(context.builder, x, bits) for x, bits in zip(pair, spare)]


def _arithmetic(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    shape = node.output.shape
    assert isinstance(op, Arithmetic)
    if op.kind == "add":
        return _addend(context, node, 0) + _addend(context, node, 1)
    if op.kind == "divide":
        return lower_divide(context, node)
    if op.kind == "multiply":
        a, b = _factors(context, node)
        result = Term.of(a.value, a.scale * b.scale, 0, a.exact and b.exact)
    else:
        a, b = _joined(context, node)
        result = a
    operands = (broadcast_operand(builder, x.value, shape) for x in (a, b))
    value = builder.add(Binary(op.kind), *operands)
    if op.kind == "multiply" and node.inputs[0] is node.inputs[1]:
        # Interval arithmetic cannot prove that a square is not negative.
        value = combine(builder, [(value, 1)], lo=0)
    return result.with_value(value).linear()


def _matmul(context: LoweringContext, node: Node) -> Linear:
    a, b = _factors(context, node, node.inputs[0].channels)
    sums = context.builder.add(node.op, a.value, b.value)
    return Term.of(sums, a.scale * b.scale, 0, a.exact and b.exact).linear()


LOWERINGS = Rules[Callable[[LoweringContext, Node], Linear]](
    "The quantizer",
    {
        Affine: _affine,
        ArgMax: lower_argmax,
        Arithmetic: _arithmetic,
        Clip: _clip,
        Concat: _concat,
        Constant: _constant,
        Conv: lower_conv,
        ExactConv: lower_conv,
        FourierConv: lower_conv,
        Forest: lower_forest,
        Lookup: lower_lookup,
        Map: lower_map,
        MatMul: _matmul,
        Normalize: lower_normalize,
        Pool: _pool,
        Reduce: _reduce,
        Reshape: _move,
        Round: _round,
        Select: _select,
        Softmax: lower_softmax,
        Suppress: lower_suppress,
        Take: _move,
        Transpose: _move,
    },
)


def lower_node(context: LoweringContext, node: Node) -> None:
    """Record the form of the node's result. Scans have several results, and go to `lower_scan`."""
    context.builder.origin = node.origin
    y = node.output
    context.forms[y] = LOWERINGS[node.op](context, node)
    if y in context.chooser.fixed:  # rounded once, for all its readers
        context.forms[y] = context.term(y, OUTPUT).linear()
