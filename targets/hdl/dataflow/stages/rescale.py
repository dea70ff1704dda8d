"""The arithmetic of a rescale: multiply, shift and clamp, or compare with a few thresholds."""

from collections.abc import Callable, Sequence

import numpy as np
from amaranth import hdl

from hwexport.ir.arrays import compact
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import Terms, multiply

Fetch = Callable[[str, Array, Sequence[Num]], list[Num]]

_MAX_THRESHOLDS = 7


def _is_shift(factors: Array) -> bool:
    """Factors that are all powers of two need a shifter and no multiplier."""
    return bool(factors.min() > 0 and not np.any(factors & (factors - 1)))


def thresholds(op: Rescale, x: Value, levels: range) -> tuple[list[Array], Array]:
    """For each level, the least operand at which the result crosses it, found by bisection.

    A rising result is at least the level from there on, and a falling one is below it. Also returns
    which channels fall.
    """
    falls = op.multipliers[0] < 0
    found = []
    for level in levels:
        lo = x.bounds.lo
        hi = x.bounds.hi + 1
        while np.any(lo < hi):
            middle = np.minimum(lo + (hi - lo) // 2, x.bounds.hi)
            crossed = (op.evaluate(middle) >= level) != falls
            lo = np.where(crossed, lo, middle + 1)
            hi = np.where(crossed, np.minimum(middle, hi), hi)
        found.append(lo)
    return found, falls


def _by_thresholds(dp: Datapath, node: Node, lanes: Sequence[Num], fetch: Fetch) -> list[Num]:
    assert isinstance(node.op, Rescale)
    lo = node.output.bounds.min
    hi = node.output.bounds.max
    limits, falls = thresholds(node.op, node.inputs[0], range(lo + 1, hi + 1))
    columns = [fetch(f"threshold{n}", limit, lanes) for n, limit in enumerate(limits)]
    passed = [[arith.at_least(dp, x, limit) for limit in own] for x, *own in zip(lanes, *columns)]

    def count(flip: Num, flags: Sequence[Num]) -> Num:
        def make(inverse: Wire, *wires: Wire) -> Wire:
            value = hdl.C(lo)
            for level, wire in enumerate(wires, lo + 1):
                value = hdl.Mux(wire ^ inverse, level, value)
            return value

        return dp.apply(
            make, [flip, *flags], lo, hi, dp.fabric.delays.lut, "level", gate=len(flags)
        )

    return list(map(count, fetch("falls", falls.astype(np.int64), lanes), passed))


def _sums(
    dp: Datapath, op: Rescale, operands: Sequence[list[Num]], fetch: Fetch, dsp: bool
) -> list[Num]:
    sums = [Terms() for _ in operands[0]]
    for n, (lanes, factors) in enumerate(zip(operands, op.multipliers)):
        shifts = _is_shift(factors)
        stored = np.round(np.log2(factors)).astype(np.int64) if shifts else factors
        least = int(stored.min()) if shifts else 0
        for terms, x, factor in zip(sums, lanes, fetch(f"factor{n}", stored - least, lanes)):
            part = (
                Terms([arith.shift_left(dp, x, factor)]) if shifts else multiply(dp, x, factor, dsp)
            )
            terms.extend(part, least)
    for terms, bias in zip(sums, fetch("bias", op.bias, sums[0].plus + sums[0].minus)):
        terms.plus.append(bias)
    return [terms.total(dp) for terms in sums]


def suits_thresholds(node: Node) -> bool:
    op = node.op
    y = node.output.bounds
    assert isinstance(op, Rescale)
    few = 0 < y.max - y.min <= _MAX_THRESHOLDS
    return few and len(node.inputs) == 1 and not _is_shift(op.multipliers[0])


def rescale(
    dp: Datapath, node: Node, operands: Sequence[list[Num]], fetch: Fetch, dsp: bool
) -> list[Num]:
    op = node.op
    assert isinstance(op, Rescale)
    if suits_thresholds(node):
        return _by_thresholds(dp, node, operands[0], fetch)
    total = op.total(*node.inputs)
    free = op.unclamped(*node.inputs)
    least = int(op.shift.min())
    sums = [arith.within(dp, x, total.min, total.max) for x in _sums(dp, op, operands, fetch, dsp)]
    shifts = fetch("shift", op.shift - least, sums)
    if op.rounding == "even" and op.shift.any():
        # Round half to even: add just under half a step, plus the quotient's low bit.
        halves = fetch("half", np.asarray(((1 << op.shift) - 1) >> 1), sums)
        rounds = fetch("rounds", (op.shift > 0).astype(np.int64), sums)
        for lane, (x, shift) in enumerate(zip(sums, shifts)):
            window = arith.low_bits(dp, arith.floor_shift(dp, x, least), shift.hi + 1)
            odd = arith.choose(dp, rounds[lane], arith.bit_at(dp, window, shift), dp.constant(0))
            sums[lane] = arith.total(dp, [x, halves[lane], odd])
    quotients = [
        arith.shift_right(dp, arith.floor_shift(dp, x, least), shift, free.min, free.max)
        for x, shift in zip(sums, shifts)
    ]
    # A limit that no channel reaches is replaced with one that needs no logic.
    lo = compact(op.lo) if np.any(free.lo < op.lo) else np.array(min(free.min, op.hi.min()))
    hi = compact(op.hi) if np.any(free.hi > op.hi) else np.array(max(free.max, lo.max()))
    limits = fetch("lo", lo, quotients), fetch("hi", hi, quotients)
    return [arith.clamp(dp, *lane) for lane in zip(quotients, *limits)]
