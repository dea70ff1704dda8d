"""The arithmetic of a rescale: multiply, shift and clamp, or compare with a few thresholds."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from amaranth import hdl

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import Terms, multiply


class Fetch(Protocol):
    def __call__(
        self, role: str, array: Array, beside: Sequence[Num], declared: Bounds | None = None
    ) -> list[Num]: ...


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
    declared = op.declared_range("multipliers")
    for n, (lanes, factors) in enumerate(zip(operands, op.multipliers)):
        shifts = not declared and _is_shift(factors)
        stored = np.round(np.log2(factors)).astype(np.int64) if shifts else factors
        least = int(stored.min()) if shifts else 0
        fetched = fetch(f"factor{n}", stored - least, lanes, declared)
        for terms, x, factor in zip(sums, lanes, fetched):
            part = (
                Terms([arith.shift_left(dp, x, factor)]) if shifts else multiply(dp, x, factor, dsp)
            )
            terms.extend(part, least)
    biases = fetch("bias", op.bias, sums[0].plus + sums[0].minus, op.declared_range("bias"))
    for terms, bias in zip(sums, biases):
        terms.plus.append(bias)
    return [terms.total(dp) for terms in sums]


def suits_thresholds(node: Node) -> bool:
    op = node.op
    y = node.output.bounds
    assert isinstance(op, Rescale)
    few = 0 < y.max - y.min <= _MAX_THRESHOLDS and not op.parameters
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
    declared = op.declared_range("shift")
    least = 0 if declared else int(op.shift.min())
    sums = [arith.within(dp, x, total.min, total.max) for x in _sums(dp, op, operands, fetch, dsp)]
    shifts = fetch("shift", op.shift - least, sums, declared)
    if op.rounding == "even" and (declared or op.shift.any()):
        # Round half to even: add just under half a step, plus the quotient's low bit.
        half = declared and Bounds.of(0, (1 << declared.max) - 1 >> 1)
        halves = fetch("half", np.asarray(((1 << op.shift) - 1) >> 1), sums, half)
        rounds = fetch(
            "rounds", (op.shift > 0).astype(np.int64), sums, declared and Bounds.of(0, 1)
        )
        for lane, (x, shift) in enumerate(zip(sums, shifts)):
            window = arith.low_bits(dp, arith.floor_shift(dp, x, least), shift.hi + 1)
            odd = arith.choose(dp, rounds[lane], arith.bit_at(dp, window, shift), dp.constant(0))
            sums[lane] = arith.total(dp, [x, halves[lane], odd])
    quotients = [
        arith.shift_right(dp, arith.floor_shift(dp, x, least), shift, free.min, free.max)
        for x, shift in zip(sums, shifts)
    ]
    lo = op.lo
    hi = op.hi
    floor = op.declared_range("lo")
    ceiling = op.declared_range("hi")
    if not (floor or ceiling):  # a limit that no channel reaches becomes one that needs no logic
        lo = compact(lo) if np.any(free.lo < lo) else np.array(min(free.min, hi.min()))
        hi = compact(hi) if np.any(free.hi > hi) else np.array(max(free.max, lo.max()))
    limits = fetch("lo", lo, quotients, floor), fetch("hi", hi, quotients, ceiling)
    return [arith.clamp(dp, *lane) for lane in zip(quotients, *limits)]
