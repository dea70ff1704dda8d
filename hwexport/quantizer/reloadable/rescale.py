"""A rescale of fixed widths, whose multipliers, shifts, biases and clamps are all parameters.

A multiplier and its shift form a floating-point number, so the same widths serve any scale.
"""

import functools

import numpy as np

from hwexport.ir.graph import Array, Builder, Shape, Value
from hwexport.ir.ops.floating import ROUND, Rounding
from hwexport.ir.ops.pointwise import Constant, Rescale
from hwexport.ir.parameters import Parameter
from hwexport.quantizer.lowering.rescale import without_low_bits
from hwexport.quantizer.number_format import Format, is_whole
from hwexport.quantizer.reloadable.forms import Form

_MAX_SUM_BITS = 59
_MAX_PRECISION = 17
"""With its sign, a multiplier then fits the narrow operand of a DSP."""
_GUARD_BITS = 4


def parameter(builder: Builder, attribute: str, lo: int, hi: int) -> Parameter:
    """Named after the layer that is being lowered."""
    return Parameter(".".join([*builder.origin[:1], attribute]), attribute, lo, hi)


def _whole(data: Array, shape: Shape) -> Array:
    return np.broadcast_to(data, shape).astype(np.int64)


def _rounded(numbers: Array, mode: Rounding) -> Array:
    return ROUND[mode](np.where(is_whole(numbers), np.rint(numbers), numbers))


def loaded_rescale(
    builder: Builder,
    form: Form,
    to: Format,
    mode: Rounding = "up",
    precision: int | None = None,
    saturation_clamps: bool = False,
) -> Value:
    """The codes of `form` in the format `to`, with multipliers of `precision` bits.

    With `saturation_clamps`, the format's range lies within the form's clamp for any weights.
    """
    x = form.linear
    channels = x.shape[-1:]
    scale_shape = np.broadcast_shapes(form.scale_shape, channels)
    offset_shape = np.broadcast_shapes(form.offset_shape, scale_shape)
    ends = (_rounded(end / to.scale + to.zero, mode) for end in (x.lo, x.hi))
    lo, hi = (np.clip(end, to.lo, to.hi) for end in ends)
    offset = x.offset / to.scale + to.zero
    if not x.terms:
        data = _whole(np.clip(_rounded(offset, mode), lo, hi), offset_shape)
        declared = parameter(builder, "data", to.lo, to.hi)
        return builder.add(Constant(data, x.shape, parameters=(declared,)))

    precision = precision or min(max(to.bits, 8) + _GUARD_BITS, _MAX_PRECISION)
    room = _MAX_SUM_BITS - precision - len(x.terms).bit_length()
    terms = [without_low_bits(builder, t, max(t.value.bounds.bits - room, 0)) for t in x.terms]
    widest = max(term.value.bounds.bits for term in terms)
    most_shift = min(widest + max(precision - to.bits, _GUARD_BITS), _MAX_SUM_BITS - to.bits)
    top = (1 << precision) - 1
    ratios = [np.broadcast_to(term.scale / to.scale, scale_shape) for term in terms]
    largest = functools.reduce(np.maximum, map(np.abs, ratios))
    wanted = np.where(largest > 0, precision - np.frexp(largest)[1], most_shift)
    shift = np.clip(wanted, 0, most_shift).astype(np.int64)
    factors = [np.clip(np.rint(np.ldexp(r, shift)), -top, top).astype(np.int64) for r in ratios]

    # The offset is added where the terms are zero, so that no error in a factor reaches it.
    bias = np.zeros(offset_shape, np.int64)
    for term, ratio, factor in zip(terms, ratios, factors):
        centre = np.clip(np.rint(term.zero), term.value.bounds.min, term.value.bounds.max)
        offset = offset + ratio * (centre - term.zero)
        bias = bias - factor * centre.astype(np.int64)
    products = sum(int(term.value.bounds.magnitude.max()) * top for term in terms)
    limit = (1 << (products + (1 << to.bits + most_shift)).bit_length()) - 1
    scaled = np.clip(np.ldexp(offset, shift), -2.0 * limit, 2.0 * limit)  # beyond, it saturates
    if mode == "ceil":
        bias = bias + _whole(_rounded(scaled, "ceil"), offset_shape) + (1 << shift) - 1
    else:
        nudge = {"up": np.ldexp(0.5, shift), "even": 0.5}.get(mode, 0)
        bias = bias + _whole(_rounded(scaled + nudge, "floor"), offset_shape)

    parameters = [
        parameter(builder, "multipliers", -top, top),
        parameter(builder, "bias", -limit, limit),
        parameter(builder, "shift", 0, most_shift),
    ]
    if form.clamp == "none" or saturation_clamps:
        limits = np.array(to.lo), np.array(to.hi)
    else:
        limits = _whole(lo, offset_shape), _whole(hi, offset_shape)
        parameters += (parameter(builder, end, to.lo, to.hi) for end in ("lo", "hi"))
    op = Rescale(
        tuple(_whole(factor, scale_shape) for factor in factors),
        _whole(np.clip(bias, -limit, limit), offset_shape),
        _whole(shift, scale_shape),
        *limits,
        "even" if mode == "even" else "floor",
        parameters=tuple(parameters),
    )
    return builder.add(op, *(term.value for term in terms))


def plus_loaded(builder: Builder, x: Value, addend: Array, most: int) -> Value:
    """`x` plus one number for each channel, which may be anything from 0 to `most`."""
    top = x.bounds.max + most
    op = Rescale(
        (np.array(1),),
        _whole(np.minimum(addend, most), x.shape[-1:]),
        np.array(0),
        np.array(x.bounds.min),
        np.array(top),
        parameters=(parameter(builder, "bias", 0, most),),
    )
    return builder.add(op, x)
