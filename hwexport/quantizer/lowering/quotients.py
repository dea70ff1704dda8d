"""Lowers division, softmax and normalization.

A divisor is first split into a mantissa and an exponent, so that one small table of reciprocals
serves any range.
"""

import math
from collections.abc import Callable

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Builder, Node, Shape, Value
from hwexport.ir.ops.floating import MASK_FLOOR, Normalize, Round, Softmax
from hwexport.ir.ops.movement import expand
from hwexport.ir.ops.pointwise import Binary, Select, Table
from hwexport.ir.ops.reductions import Reduce
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import combine, rescale
from hwexport.quantizer.lowering.tables import (
    DEFAULT_TOLERANCE,
    MANTISSA,
    Curve,
    TableTolerance,
    split_octaves,
    tabulate,
)
from hwexport.quantizer.number_format import Format

_WORD = 61
_MAX_NORMALIZED_BITS = 18
_MAX_WIDENED_BITS = 25
_COARSEST_LOGIT = 1 / 16


def broadcast_operand(builder: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    """Expand `x` to `shape` on all axes but the last, which primitives broadcast themselves."""
    return expand(builder, x, (*shape[:-1], *x.shape[-1:]))


def _narrowed(builder: Builder, x: Value, bits: int, multiple: int = 1) -> tuple[Value, int]:
    """`x` rounded to about `bits` bits, and the number of low bits that were dropped."""
    dropped = ceil_div(max(x.bounds.bits - bits, 0), multiple) * multiple
    return combine(builder, [(x, 1)], 1 << dropped >> 1, dropped), dropped


def _of_mantissa(builder: Builder, x: Value, octaves: int, function: Curve) -> tuple[Value, Value]:
    """Split x into m * 2^(octaves * n) with m < 1. Returns function(m), rounded, and n."""
    mantissa, exponent = split_octaves(builder, x, octaves)
    return tabulate(builder, mantissa, lambda m: function(m / 2**MANTISSA)), exponent


def _quotient(builder: Builder, a: Value, b: Value, octaves: int, step: float, bits: int) -> Term:
    """a / b, or a / sqrt(b) if `octaves` is 2, to `bits` bits and as fine as `step` if it fits.

    `b` must not be negative. A `b` of zero counts as a half or less.
    """
    b, dropped = _narrowed(builder, b, _WORD - MANTISSA, octaves)
    a, lost = _narrowed(builder, a, _WORD - bits - 4)
    inverse, exponent = _of_mantissa(builder, b, octaves, lambda m: 2.0**bits * m ** (-1 / octaves))
    scale = 2.0 ** (lost - bits - dropped // octaves)
    room = _WORD - a.bounds.bits - inverse.bounds.bits
    guard = min(max(math.ceil(math.log2(scale / step)), 0), room)
    factor = broadcast_operand(builder, combine(builder, [(inverse, 1 << guard)]), a.shape)
    product = builder.add(Binary("multiply"), a, factor)
    value = builder.add(Binary("shift"), product, broadcast_operand(builder, exponent, a.shape))
    return Term.of(value, scale / 2**guard, -0.5 if guard else 0)  # the shift rounds down


def precision(context: LoweringContext, y: Value) -> int:
    return min(context.chooser.nominal_bits(y, context.needs.finest[y]) + 4, MANTISSA - 1)


def divided(
    builder: Builder, a: Value, denominator: Value, shape: Shape, step: float, bits: int
) -> Term:
    """The quotient of two tensors of either sign, as `_quotient` gives it."""
    numerator = broadcast_operand(builder, a, shape)
    if denominator.bounds.signed:
        negative = broadcast_operand(
            builder, combine(builder, [(denominator, -1)], lo=0, hi=1), shape
        )
        numerator = builder.add(Select(), negative, combine(builder, [(numerator, -1)]), numerator)
        size = builder.add(Binary("max"), denominator, combine(builder, [(denominator, -1)]))
        denominator = combine(builder, [(size, 1)], lo=0)
    return _quotient(builder, numerator, denominator, 1, step, bits)


def lower_divide(context: LoweringContext, node: Node) -> Linear:
    y = node.output
    a, b = (context.centered(context.operand(node, index)) for index in (0, 1))
    ratio = float(a.scale / b.scale)
    step = context.chooser.format(y, context.needs.finest[y]).scale.min() / ratio / 16
    quotient = divided(context.builder, a.value, b.value, y.shape, step, precision(context, y))
    return quotient.linear().affine(ratio)


def _masked_logits(context: LoweringContext, node: Node) -> Term:
    """Logits in a fixed format that reaches down to the mask, with the usual softmax step."""
    step = context.settings.softmax_step
    calibration = context.calibration
    if calibration.from_user and context.chooser.statistics(node.inputs[0]).hi.max() > -MASK_FLOOR:
        raise IRError("the inputs of a masked softmax must stay under 32,768; scale them down")
    to = Format.of(step, 0, MASK_FLOOR / step, -MASK_FLOOR / step - 1)
    form = context.forms[node.inputs[0]]
    return Term.of(rescale(context.builder, form, to, precision=context.settings.bits + 6), step)


def lower_softmax(context: LoweringContext, node: Node) -> Linear:
    assert isinstance(node.op, Softmax)
    x = _masked_logits(context, node) if node.op.masked else context.operand(node)
    return softmax_of(context, node, x)


def softmax_of(context: LoweringContext, node: Node, x: Term) -> Linear:
    op = node.op
    builder = context.builder
    y = node.output
    assert isinstance(op, Softmax)
    scale = float(x.scale)
    bits = MANTISSA
    if scale > _COARSEST_LOGIT and not x.exact and x.value.bounds.bits > 30:
        raise IRError("the inputs span too wide a range; for a mask, use a constant like -10000")
    peak = builder.add(Reduce("max", op.axis), x.value)
    if op.masked == "zero":
        peak = combine(builder, [(peak, 1)], lo=round(0.99 * MASK_FLOOR / scale))
    gap = combine(builder, [(broadcast_operand(builder, peak, y.shape), 1), (x.value, -1)], lo=0)
    users = context.graph.consumers[y]
    rounded_later = bool(users) and all(isinstance(user.op, Round) for user in users)
    # A plain softmax has two bits fewer than this table, which may therefore be coarser.
    tolerance = DEFAULT_TOLERANCE if op.log or rounded_later else TableTolerance(3)
    powers = tabulate(
        builder, gap, lambda d: 2.0**bits * np.exp(-scale * np.maximum(d, 0)), tolerance=tolerance
    )
    total = builder.add(Reduce("sum", op.axis), powers)
    total = combine(builder, [(total, 1)], lo=1 << bits)  # the peak alone gives that much
    if op.log:
        logarithm, exponent = _of_mantissa(builder, total, 1, lambda m: 2.0**16 * np.log(m))
        octaves = np.rint(2.0**16 * math.log(2) * (np.arange(exponent.bounds.max + 1) - bits))
        whole = builder.add(Table(octaves.astype(np.int64)), exponent)
        log_sum = broadcast_operand(
            builder, combine(builder, [(logarithm, 1), (whole, 1)]), y.shape
        )
        return Linear(y.shape, (Term.of(gap, -scale), Term.of(log_sum, -(2.0**-16)))).clip(
            -np.inf, 0
        )
    quotient = _quotient(builder, powers, total, 1, 2.0**-20, MANTISSA - 1)
    if rounded_later:
        return quotient.linear().clip(0, 1)
    shift = round(-math.log2(quotient.scale)) - 16
    value = combine(builder, [(quotient.value, 1)], 1 << shift >> 1, shift, 0, (1 << 16) - 1)
    return Term.of(value, 2.0**-16).linear()


def lower_normalize(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    assert isinstance(op, Normalize)
    x = context.operand(node)
    source = node.inputs[0]
    max_bits = _MAX_WIDENED_BITS if source in context.chooser.max_steps else _MAX_NORMALIZED_BITS
    if x.value.bounds.bits > max_bits:  # a wide integer seldom uses its whole range
        need = context.needs.operands[node, source]
        to = context.chooser.forced_format(source) or context.chooser.calibrated(
            source, need, max_bits
        )
        x = context.in_format(x.linear(), to)

    def plus_epsilon(energy: Value, epsilon: Array) -> Value:
        return combine(context.builder, [(energy, 1)], epsilon)

    extra = max_bits + 2 - x.value.bounds.bits if x.exact else 2
    return normalized(context, node, x if op.center else context.centered(x), extra, plus_epsilon)


def normalized(
    context: LoweringContext,
    node: Node,
    x: Term,
    extra: int,
    plus_epsilon: Callable[[Value, Array], Value],
) -> Linear:
    """The mean has `extra` bits, so that rounding it adds little error."""
    op = node.op
    builder = context.builder
    y = node.output
    assert isinstance(op, Normalize)
    count = y.shape[op.axis]
    if op.center:
        total = builder.add(Reduce("sum", op.axis), x.value)
        shift = x.value.bounds.bits + count.bit_length() + 2
        mean = combine(
            builder, [(total, round(2 ** (shift + extra) / count))], 1 << shift - 1, shift
        )
        value = combine(
            builder, [(x.value, 1 << extra), (broadcast_operand(builder, mean, y.shape), -1)]
        )
        x = Term.of(value, x.scale / 2**extra)
    squares = combine(builder, [(builder.add(Binary("multiply"), x.value, x.value), 1)], lo=0)
    squares, dropped = _narrowed(builder, squares, _WORD - 1 - count.bit_length(), 2)
    epsilon = np.minimum(np.rint(op.epsilon * count / x.scale**2 / 2**dropped), 2.0 ** (_WORD - 1))
    energy = plus_epsilon(builder.add(Reduce("sum", op.axis), squares), epsilon)
    bits = precision(context, y)
    gain = math.sqrt(count / 2**dropped)
    quotient = _quotient(builder, x.value, energy, 2, 2.0**-bits / gain, bits)
    limit = math.ceil(1.01 * 2 ** (dropped / 2) / quotient.scale)  # interval arithmetic misses this
    return (
        quotient.with_value(combine(builder, [(quotient.value, 1)], lo=-limit, hi=limit))
        .linear()
        .affine(gain)
    )
