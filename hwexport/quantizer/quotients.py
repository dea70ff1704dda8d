"""Division, softmax and normalisation.

A divisor is first shifted into one octave, so that one small table serves any range.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Builder, Node, Value
from hwexport.ir.movement import expand
from hwexport.ir.pointwise import Binary, BitLength, Select, Table
from hwexport.ir.real import Normalize, Round, Softmax
from hwexport.ir.sums import Reduce
from hwexport.quantizer.context import Context
from hwexport.quantizer.linear import Linear, Term
from hwexport.quantizer.rescale import combine
from hwexport.quantizer.tables import tabulate

_MANTISSA = 18
_WORD = 61
_COARSEST_LOGIT = 1 / 16


def spread(builder: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    """`x` as an operand for a result of `shape`. The last axis broadcasts by itself."""
    return expand(builder, x, (*shape[:-1], *x.shape[-1:]))


def _narrowed(builder: Builder, x: Value, bits: int, multiple: int = 1) -> tuple[Value, int]:
    """`x` without the low bits that keep it from fitting, and their number."""
    dropped = -(-max(x.bounds.bits - bits, 0) // multiple) * multiple
    return combine(builder, [(x, 1)], 1 << dropped >> 1, dropped), dropped


def _of_mantissa(
    builder: Builder, x: Value, octaves: int, function: Callable[[Array], Array]
) -> tuple[Value, Value]:
    """Split x into m * 2^(octaves * n), with m under one. Gives function(m), rounded, and n."""
    exponent = combine(builder, [(builder.add(BitLength(), x), 1)], octaves - 1, octaves - 1)
    lifted = combine(builder, [(x, 1 << _MANTISSA)])
    shifted = builder.add(Binary("shift"), lifted, combine(builder, [(exponent, octaves)]))
    lo, hi = 1 << _MANTISSA - octaves, (1 << _MANTISSA) - 1
    mantissa = combine(builder, [(shifted, 1)], lo=lo, hi=hi)
    return tabulate(builder, mantissa, lambda m: function(m / 2**_MANTISSA), lo, hi), exponent


def _quotient(builder: Builder, a: Value, b: Value, octaves: int, step: float, bits: int) -> Term:
    """a / b, or a / sqrt(b) with two octaves, to `bits` bits and at least as fine as `step`.

    `b` is not negative, and zero counts as a half or less.
    """
    b, dropped = _narrowed(builder, b, _WORD - _MANTISSA, octaves)
    a, lost = _narrowed(builder, a, _WORD - bits - 4)
    inverse, exponent = _of_mantissa(builder, b, octaves, lambda m: 2.0**bits * m ** (-1 / octaves))
    scale = 2.0 ** (lost - bits - dropped // octaves)
    room = _WORD - a.bounds.bits - inverse.bounds.bits
    guard = min(max(math.ceil(math.log2(scale / step)), 0), room)
    factor = spread(builder, combine(builder, [(inverse, 1 << guard)]), a.shape)
    product = builder.add(Binary("multiply"), a, factor)
    value = builder.add(Binary("shift"), product, spread(builder, exponent, a.shape))
    return Term.of(value, scale / 2**guard, -0.5 if guard else 0)  # the shift rounds down


def _precision(context: Context, y: Value) -> int:
    return min(context.demands.bits(y, context.demands.finest(y)) + 4, _MANTISSA - 1)


def lower_divide(context: Context, node: Node) -> Linear:
    builder, y = context.builder, node.output
    a, b = context.centered(node, 0), context.centered(node, 1)
    top, bottom = spread(builder, a.value, y.shape), b.value
    if bottom.bounds.signed:
        negative = spread(builder, combine(builder, [(bottom, -1)], lo=0, hi=1), y.shape)
        top = builder.add(Select(), negative, combine(builder, [(top, -1)]), top)
        size = builder.add(Binary("max"), bottom, combine(builder, [(bottom, -1)]))
        bottom = combine(builder, [(size, 1)], lo=0)
    ratio = float(a.scale / b.scale)
    step = context.format(y, context.demands.finest(y)).scale.min() / ratio / 16
    return _quotient(builder, top, bottom, 1, step, _precision(context, y)).linear().affine(ratio)


def lower_softmax(context: Context, node: Node) -> Linear:
    op, builder, y, x = node.op, context.builder, node.output, context.operand(node)
    assert isinstance(op, Softmax)
    scale, bits = float(x.scale), _MANTISSA
    if scale > _COARSEST_LOGIT and not x.exact and not context.forced_format(node.inputs[0]):
        raise IRError("the inputs span too wide a range; for a mask, use a constant like -10000")
    peak = spread(builder, builder.add(Reduce("max", op.axis), x.value), y.shape)
    gap = combine(builder, [(peak, 1), (x.value, -1)], lo=0)
    reach = min(math.ceil((bits + 1) * math.log(2) / scale), gap.bounds.max)
    powers = tabulate(
        builder, gap, lambda d: 2.0**bits * np.exp(-scale * np.maximum(d, 0)), 0, reach
    )
    total = builder.add(Reduce("sum", op.axis), powers)
    total = combine(builder, [(total, 1)], lo=1 << bits)  # the peak alone gives that much
    if op.log:
        logarithm, exponent = _of_mantissa(builder, total, 1, lambda m: 2.0**16 * np.log(m))
        octaves = np.rint(2.0**16 * math.log(2) * (np.arange(exponent.bounds.max + 1) - bits))
        whole = builder.add(Table(octaves.astype(np.int64)), exponent)
        lift = spread(builder, combine(builder, [(logarithm, 1), (whole, 1)]), y.shape)
        return Linear(y.shape, (Term.of(gap, -scale), Term.of(lift, -(2.0**-16)))).clip(-np.inf, 0)
    share = _quotient(builder, powers, total, 1, 2.0**-20, _MANTISSA - 1)
    if (
        all(isinstance(user.op, Round) for user in context.graph.consumers[y])
        and context.graph.consumers[y]
    ):
        return share.linear().clip(0, 1)
    shift = round(-math.log2(share.scale)) - 16
    value = combine(builder, [(share.value, 1)], 1 << shift >> 1, shift, 0, (1 << 16) - 1)
    return Term.of(value, 2.0**-16).linear()


def lower_normalize(context: Context, node: Node) -> Linear:
    op, builder, y = node.op, context.builder, node.output
    assert isinstance(op, Normalize)
    x = context.operand(node) if op.center else context.centered(node, 0)
    count = y.shape[op.axis]
    value, dropped = _narrowed(builder, x.value, 22)
    scale = float(x.scale) * 2**dropped
    if op.center:  # with two more bits, so that the mean's rounding does not show
        total = builder.add(Reduce("sum", op.axis), value)
        shift = value.bounds.bits + count.bit_length() + 2
        mean = combine(builder, [(total, round(4 * 2**shift / count))], 1 << shift - 1, shift)
        value, scale = (
            combine(builder, [(value, 4), (spread(builder, mean, y.shape), -1)]),
            scale / 4,
        )
    squares = builder.add(Binary("multiply"), value, value)
    squares, dropped = _narrowed(
        builder, combine(builder, [(squares, 1)], lo=0), _WORD - 1 - count.bit_length(), 2
    )
    floor = min(round(op.epsilon * count / scale**2 / 2**dropped), 1 << _WORD - 1)
    energy = combine(builder, [(builder.add(Reduce("sum", op.axis), squares), 1)], floor)
    bits, gain = _precision(context, y), math.sqrt(count / 2**dropped)
    result = _quotient(builder, value, energy, 2, 2.0**-bits / gain, bits)
    return replace(result, scale=result.scale * gain).linear()
