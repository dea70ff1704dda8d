"""Requantization: turns a `Linear` into the codes of a `Format`.

The result is usually one `Rescale`, a fixed-point multiply, add and shift, with the narrowest
multipliers that are precise enough.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import RangeError
from hwexport.ir.graph import Array, Builder, Value
from hwexport.ir.ops.floating import ROUND, Rounding
from hwexport.ir.ops.pointwise import MAX_SHIFT, Constant, Rescale
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.number_format import Format, as_floats, is_whole

UNBOUNDED = 1 << 62
_GUARD_BITS = 16
_MAX_SUM = 1.45 * 2.0**62


def integers(data: ArrayLike) -> Array:
    return compact(np.asarray(data).astype(np.int64))


def combine(
    builder: Builder,
    terms: Sequence[tuple[Value, ArrayLike]],
    bias: ArrayLike = 0,
    shift: int = 0,
    lo: ArrayLike = -UNBOUNDED,
    hi: ArrayLike = UNBOUNDED,
) -> Value:
    """Plain integer arithmetic: clamp((sum of value * factor + bias) >> shift)."""
    factors = tuple(integers(factor) for _, factor in terms)
    op = Rescale(factors, integers(bias), integers(shift), integers(lo), integers(hi))
    return _emit(builder, op, [value for value, _ in terms])


def _emit(builder: Builder, op: Rescale, operands: Sequence[Value]) -> Value:
    """Add a rescale, unless it is the identity. A clamp with no effect becomes the proved range."""
    free = op.unclamped(*operands)
    keeps_lo = np.any(free.lo < op.lo)
    keeps_hi = np.any(free.hi > op.hi)
    trivial = (
        len(operands) == 1
        and np.all(op.multipliers[0] == 1)
        and op.infer(operands[0].shape) == operands[0].shape
    )
    if trivial and not (keeps_lo or keeps_hi or op.bias.any() or op.shift.any()):
        return operands[0]
    lo = op.lo if keeps_lo else integers(min(free.min, op.hi.min()))
    hi = op.hi if keeps_hi else integers(max(free.max, lo.max()))
    return builder.add(Rescale(op.multipliers, op.bias, op.shift, lo, hi, op.rounding), *operands)


def _rounded(numbers: Array, mode: Rounding) -> Array:
    with np.errstate(invalid="ignore"):
        return ROUND[mode](np.where(is_whole(numbers), np.rint(numbers), numbers))


def _magnitude(terms: Sequence[Term], ratios: list[Array], offset: Array) -> Array:
    """A bound on every partial sum, in steps of the result."""
    sizes = [t.value.bounds.magnitude * np.abs(r) for t, r in zip(terms, ratios)]
    zeros = sum(np.abs(t.zero * r) for t, r in zip(terms, ratios))
    return np.asarray(sum(sizes, np.abs(offset) + zeros + 1))


def _shifts(
    terms: Sequence[Term], ratios: list[Array], offset: Array, precision: int, tolerance: float
) -> Array:
    """The smallest shifts that make each multiplier precise enough.

    That is to `precision` significant bits, or to an error of `tolerance` steps in the result.
    """
    size = _magnitude(terms, ratios, offset)
    room = np.floor(np.log2(_MAX_SUM / size))
    shape = np.broadcast_shapes(*(ratio.shape for ratio in ratios))
    shift = np.full(shape, MAX_SHIFT)
    for trial in reversed(range(MAX_SHIFT)):
        good = np.ones(shape, bool)
        for term, ratio in zip(terms, ratios):
            error = np.abs(np.rint(np.ldexp(ratio, trial)) / 2.0**trial - ratio)
            harmless = error * term.reach.max() <= tolerance
            good &= harmless | (error <= np.abs(ratio) * 2.0**-precision)
        shift[good] = trial
    shift = np.minimum(shift, room).astype(np.int64)
    only_shifts = len(terms) == 1 and np.abs(np.rint(np.ldexp(ratios[0], shift))).max() <= 1
    if only_shifts or shift.max() > room.min():
        return compact(shift)
    # One shift for all channels saves a variable shifter, unless it makes numbers exceed 32 bits.
    top = int(shift.max())
    wider = (size * 2.0**shift).max() < 2**31 <= size.max() * 2.0**top
    too_long = max(np.abs(ratio).max() for ratio in ratios) * 2.0**top >= 2**31
    return compact(shift if wider or too_long else top)


def without_low_bits(builder: Builder, term: Term, dropped: int) -> Term:
    value = combine(builder, [(term.value, 1)], 1 << dropped >> 1, dropped)
    return Term.of(value, term.scale * 2.0**dropped, term.zero / 2.0**dropped, term.exact)


def _lacks_room(term: Term, ratio: Array, shift: Array, precision: int, tolerance: float) -> bool:
    """Whether a term is so wide that 64 bits leave no room for a precise multiplier."""
    wanted = np.ldexp(ratio, shift)
    error = np.abs(np.rint(wanted) - wanted)
    coarse = error > np.abs(wanted) * 2.0 ** -min(precision - 1, _GUARD_BITS)
    return bool(np.any(coarse & (error * term.reach.max() > np.ldexp(2 * tolerance + 0.25, shift))))


def _negligible_bits(term: Term, ratio: Array) -> int:
    """How many low bits of a term lie more than 16 bits below a step of the result."""
    count = -_GUARD_BITS - int(np.frexp(np.abs(ratio).max())[1])
    return count if 0 < count < term.value.bounds.bits else 0


def _shortened(builder: Builder, term: Term, ratio: Array, farthest: float) -> Term | None:
    """A narrower term with the same effect on the result, or None.

    Codes that all lie far from zero are shifted to start at zero. Otherwise negligible low bits are
    dropped, or else the term is clamped at `farthest` steps, where the result saturates anyway.
    """
    least = term.value.bounds.min
    greatest = term.value.bounds.max
    if abs(least) > 16 * (greatest - least):
        moved = combine(builder, [(term.value, 1)], -least)
        return replace(term, value=moved, zero=as_floats(term.zero - least))
    if dropped := _negligible_bits(term, ratio):
        return without_low_bits(builder, term, dropped)
    limit = farthest / np.abs(ratio[ratio != 0]).min() + np.abs(term.zero).max() + 1
    if limit > 2.0 ** (term.value.bounds.bits - 3):
        return None
    return term.with_value(combine(builder, [(term.value, 1)], lo=-int(limit), hi=int(limit)))


def _rescaled_alone(builder: Builder, term: Term, to: Format, shift: Array) -> Term:
    """Rescale one term to a finer grid of the result, so that adding it takes only a shift."""
    guard = min(int(shift.min()) - 1, _GUARD_BITS)
    if guard < 2:
        raise RangeError("a value could need more than 64 bits")
    fine = Format.of(to.scale / 2.0**guard, 0, -UNBOUNDED, UNBOUNDED)
    codes = rescale(builder, term.linear(), fine, precision=term.value.bounds.bits)
    return Term.of(codes, fine.scale, 0, False)


def _summed_coarsely(builder: Builder, x: Linear, to: Format) -> Linear:
    """`x` as one term, where rounded terms cancel and `to` is far finer than their rounding error.

    The sum is formed on a grid just below that error, which loses nothing that was known.
    """
    step = max((float(np.abs(t.scale).min()) / 16 for t in x.terms if not t.exact), default=0)
    if len(x.terms) < 2 or step < 2 * to.scale.max():
        raise RangeError("a value could need more than 64 bits")
    terms = []
    for term in x.terms:
        dropped = int(np.frexp(step / (np.abs(term.scale).max() or step))[1]) - 1
        dropped = min(dropped, term.value.bounds.bits)
        terms.append(without_low_bits(builder, term, dropped) if dropped > 0 else term)
    grid = Format.of(step, 0, -UNBOUNDED, UNBOUNDED)
    codes = rescale(builder, replace(x, terms=tuple(terms)), grid, precision=_GUARD_BITS + 8)
    return Term.of(codes, step, 0, False).linear()


def _recentered(x: Linear) -> Linear:
    """Move a zero point that lies far outside a term's codes, as a raw sensor's does, to the
    offset.

    It would otherwise amplify the multiplier's error, and use up bits of the sum.
    """
    terms = []
    offset = x.offset
    for term in x.terms:
        bounds = term.value.bounds
        span = float(bounds.max - bounds.min)
        zero = np.clip(term.zero, bounds.min, bounds.max)
        if not term.exact and np.abs(zero - term.zero).max() > 16 * span:
            offset = offset + term.scale * (zero - term.zero)
            term = replace(term, zero=as_floats(zero))
        terms.append(term)
    return replace(x, terms=tuple(terms), offset=offset)


def rescale(
    builder: Builder, x: Linear, to: Format, mode: Rounding = "up", precision: int | None = None
) -> Value:
    """The codes clamp(round(x / to.scale) + to.zero), with multipliers of `precision` bits.

    The default precision is 3 bits more than the format has.
    """
    x = _recentered(x)
    outer_zero = to.zero if mode == "even" else np.zeros(())  # ties depend on x / scale alone
    inner_zero = to.zero - outer_zero
    ends = (_rounded(end / to.scale + inner_zero, mode) + outer_zero for end in (x.lo, x.hi))
    lo, hi = (np.clip(end, to.lo, to.hi) for end in ends)
    lo, hi = np.minimum(lo, hi), np.maximum(lo, hi)
    offset = x.offset / to.scale + inner_zero
    terms = [term for term in x.terms if term.scale.any()]
    if not terms:
        codes = np.clip(_rounded(offset, mode) + outer_zero, lo, hi)
        return builder.add(Constant(integers(codes), x.shape))
    ratios = [term.scale / to.scale for term in terms]
    swing = sum(term.reach * np.abs(ratio) for term, ratio in zip(terms, ratios))
    if np.any(np.abs(offset) > swing + max(-to.lo, to.hi) + np.abs(outer_zero) + 2):  # it saturates
        offset = np.clip(offset, to.lo - outer_zero - swing - 2, to.hi - outer_zero + swing + 2)
    tolerance = 2.0 ** (8 - precision) if precision else 1 / 32
    if precision and mode in ("floor", "ceil"):  # a tiny channel can lie on a threshold
        tolerance *= min(float(np.min(swing, where=swing > 0, initial=1)), 1)
    bits = precision or to.bits + 3
    fits = _magnitude(terms, ratios, offset + outer_zero).max() <= _MAX_SUM
    shift = _shifts(terms, ratios, offset + outer_zero, bits, tolerance) if fits else integers(0)
    lacking = (
        not fits or _lacks_room(term, ratio, shift, bits, tolerance)
        for term, ratio in zip(terms, ratios)
    )
    if too_wide := np.flatnonzero(list(lacking)).tolist():
        sizes = [float((term.reach * np.abs(ratio)).max()) for term, ratio in zip(terms, ratios)]
        widest = max(range(len(terms)), key=sizes.__getitem__)
        index = next((i for i in too_wide if _negligible_bits(terms[i], ratios[i])), widest)
        rest = sum(sizes[:index] + sizes[index + 1 :]) + np.abs(offset + outer_zero).max()
        if shorter := _shortened(builder, terms[index], ratios[index], rest + 2.0**to.bits + 2):
            terms[index] = shorter
        elif fits and (others := [i for i in too_wide if i != widest]):
            terms[others[0]] = _rescaled_alone(builder, terms[others[0]], to, shift)
        else:
            return rescale(builder, _summed_coarsely(builder, x, to), to, mode, precision)
        return rescale(builder, replace(x, terms=tuple(terms)), to, mode, precision)
    if mode == "even" and np.any((shift == 0) & is_whole(2 * offset) & ~is_whole(offset)):
        shift = np.maximum(shift, 1)

    wanted = [np.ldexp(ratio, shift) for ratio in ratios]
    factors = [np.rint(ratio) for ratio in wanted]
    # The offset is added where the terms are zero, so an error in a factor is not multiplied
    # by a zero point. Whole parts stay integers: their products can pass 2^53.
    centres = [np.rint(term.zero) for term in terms]
    whole = -sum(integers(m) * integers(c) for m, c in zip(factors, centres))
    bias = np.ldexp(offset, shift) - sum(
        m * (t.zero - c) for m, t, c in zip(factors, terms, centres)
    )
    reaches = [np.minimum(term.reach, 1 << 24) for term in terms]  # where float32 is exact
    error = sum(np.abs(m - w) * reach for m, w, reach in zip(factors, wanted, reaches))
    error = np.where(error < 1e-3, 0, error)
    # Bias by the multipliers' worst error, so an exact multiple never floors to the wrong side.
    slack = error * (1 + 1e-6) if x.exact else 0
    if precision is None:  # in a calibrated format, most of a wide integer's range saturates
        slack = np.minimum(slack, np.ldexp(0.125, shift))
    ties = (error == 0) & is_whole(bias) & (shift > 0)

    operands = [term.value for term in terms]
    odd_zero = np.zeros((), np.int64)
    to_even = mode == "even" and ties.any()
    if to_even:
        odd_zero = integers(outer_zero % 2)  # added afterwards, or it would flip the ties
        sticky = not is_whole(bias).all()  # one more bit tells a near tie from a true one
        total = integers(_rounded(bias, "floor")) + whole
        if sticky:
            total = 2 * total + ~is_whole(bias)
            shift = shift + 1
            factors = [2 * m for m in factors]
    elif mode == "ceil":
        total = integers(_rounded(bias - slack, "ceil")) + whole + (1 << shift) - 1
    else:
        nudge = slack if mode == "floor" else np.ldexp(0.5, shift)
        total = integers(_rounded(bias + nudge, "floor")) + whole
    total = total + ((integers(outer_zero) - odd_zero) << shift)
    multipliers = tuple(map(integers, factors))
    limits = integers(integers(lo) - odd_zero), integers(integers(hi) - odd_zero)
    total = integers(total)
    if max(value.channels for value in operands) < math.prod(x.shape[-1:]):  # broadcast a channel
        total = total + np.zeros(x.shape[-1:], np.int64)
    op = Rescale(multipliers, total, integers(shift), *limits, "even" if to_even else "floor")
    return combine(builder, [(_emit(builder, op, operands), 1)], odd_zero)
