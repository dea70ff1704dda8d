"""Sums, comparisons, muxes and shifts on a `Datapath`. Each result is as wide as its range."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.targets.hdl.rtl import logic
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit, span


def _shifted(wire: Wire, amount: int) -> Wire:
    """A right shift that keeps one bit where Amaranth would return a zero-width value."""
    if amount < len(wire) or wire.shape().signed:
        return wire.shift_right(amount)
    return hdl.C(0, 1)


def materialize(dp: Datapath, x: Num, zeros: int = 0) -> Num:
    """The same number with its implied low zeros written into its wire, all but `zeros`."""
    if (amount := x.zeros - zeros) == 0:
        return x
    wide = dp.apply(lambda w: w.shift_left(amount), [x], x.lo << amount, x.hi << amount)
    return wide << zeros


def within(dp: Datapath, x: Num, lo: int, hi: int) -> Num:
    """`x`, narrowed to the range `lo` to `hi` that has been proved for it. This builds no logic."""
    x = materialize(dp, x)
    if x.is_constant or (lo <= x.lo and x.hi <= hi):
        return x
    return dp.apply(lambda w: w, [x], max(x.lo, lo), min(x.hi, hi))


def low_bits(dp: Datapath, x: Num, count: int) -> Num:
    x = materialize(dp, x)
    mask = (1 << count) - 1
    if x.is_constant:
        return dp.constant(x.lo & mask)
    return x if x.lo >= 0 and x.hi <= mask else dp.apply(lambda w: w, [x], 0, mask)


def floor_shift(dp: Datapath, x: Num, amount: int) -> Num:
    if not amount:
        return materialize(dp, x)
    x = materialize(dp, x)
    return dp.apply(lambda w: _shifted(w, amount), [x], x.lo >> amount, x.hi >> amount)


def add(dp: Datapath, a: Num, b: Num, subtract: bool = False) -> Num:
    """`a + b` or `a - b`. Low bits that only one operand has bypass the adder."""
    if b.lo == b.hi == 0:
        return a
    if not subtract:
        if a.lo == a.hi == 0:
            return b
        a, b = sorted((a, b), key=lambda x: x.zeros)
    zeros = min(a.zeros, b.zeros)
    a = materialize(dp, a, zeros)
    gap = b.zeros - zeros
    lo, hi = (-b.hi, -b.lo) if subtract else (b.lo, b.hi)
    lo = a.lo + (lo << gap)
    hi = a.hi + (hi << gap)
    bits = max(width(lo, hi) - gap, 1)

    def make(x: Wire, y: Wire) -> Wire:
        # The spare low bit stops Yosys from merging adders into a tree of three times the LUTs.
        top = fit(_shifted(x, gap), hdl.signed(bits))
        y = fit(y, hdl.signed(bits))
        total = logic.add_with_carry(top, ~y if subtract else y, hdl.C(subtract, 1))
        return hdl.Cat(fit(x, hdl.unsigned(gap)), total) if gap else total

    amounts: dict[str, float] = {"adder": min(bits, max(a.bits - gap, b.bits) + 1)}
    if a.is_constant or b.is_constant:
        amounts = {"counter": bits / 2}
    return dp.apply(make, [a, b], lo, hi, dp.fabric.adder_delay(bits), "sum", **amounts) << zeros


def tree(dp: Datapath, operands: Sequence[Num], combine: Callable[[Num, Num], Num]) -> Num:
    """Reduce the operands pairwise with `combine`, in a balanced tree."""

    def join(pair: tuple[Num, Num]) -> Num:
        # In a dry run one Num may stand for many, and each needs its own registers.
        return combine(*(pair if dp.logic else map(replace, pair)))

    while len(operands) > 1:
        pairs = list(zip(operands[::2], operands[1::2]))
        joined = dp.each_alike(pairs, join, lambda pair: (pair[0].kind, pair[1].kind))
        operands = [*joined, *operands[len(operands) & ~1 :]]
    return operands[0]


def total(dp: Datapath, plus: Sequence[Num], minus: Sequence[Num] = ()) -> Num:
    def summed(terms: Sequence[Num]) -> Num:
        terms = sorted((x for x in terms if x.lo or x.hi), key=lambda x: (x.zeros, x.level))
        return tree(dp, terms or [dp.constant(0)], lambda a, b: add(dp, a, b))

    return add(dp, summed(plus), summed(minus), subtract=True)


def at_least(dp: Datapath, a: Num, b: Num) -> Num:
    """The flag `a >= b`."""
    lo = int(a.lo >= b.hi)
    hi = int(a.hi >= b.lo)
    bits = max(a.bits, b.bits)
    if not b.is_constant:
        return dp.apply(
            lambda x, y: x >= y,
            [a, b],
            lo,
            hi,
            dp.fabric.adder_delay(bits),
            "at_least",
            compare=bits,
        )
    seen = bits - max((b.lo & -b.lo).bit_length() - 1, 0) if b.lo else 1
    delay = dp.fabric.delays.lut * (1 + (seen > dp.fabric.family.lut_inputs))
    return dp.apply(
        lambda x: logic.at_least(x, b.lo), [a], lo, hi, delay, "at_least", gate=(seen - 1) / 4
    )


def choose(
    dp: Datapath, condition: Num, a: Num, b: Num, kind: str = "mux", name: str = "chosen"
) -> Num:
    """`a` where the condition is not zero, else `b`."""
    if condition.is_constant:
        return a if condition.lo else b
    lo = min(a.lo, b.lo)
    hi = max(a.hi, b.hi)
    return _mux(
        dp, condition, a, b, lo, hi, "mask" if a.is_constant or b.is_constant else kind, name
    )


def _mux(
    dp: Datapath, condition: Num, a: Num, b: Num, lo: int, hi: int, kind: str, name: str
) -> Num:
    def make(c: Wire, x: Wire, y: Wire) -> Wire:
        return hdl.Mux(c, fit(x, span(lo, hi)), fit(y, span(lo, hi)))

    delay = dp.fabric.delays.lut * (0.7 if kind == "select" else 1)
    return dp.apply(make, [condition, a, b], lo, hi, delay, name, **{kind: width(lo, hi)})


def pick(dp: Datapath, index: Num, options: Sequence[Sequence[Num]]) -> Sequence[Num]:
    """A mux tree that gives the lanes of `options[index]`."""
    for place in range((len(options) - 1).bit_length()):
        bit = low_bits(dp, floor_shift(dp, index, place), 1)
        chosen = [
            [choose(dp, bit, b, a, "select") for a, b in zip(*pair)]
            for pair in zip(options[::2], options[1::2])
        ]
        options = [*chosen, *options[len(options) & ~1 :]]
    return options[0]


def min_or_max(dp: Datapath, a: Num, b: Num, greater: bool = True) -> Num:
    """The maximum of `a` and `b`, or with `greater` false, their minimum."""
    best = max if greater else min
    ahead = at_least(dp, a, b)
    first, second = (a, b) if greater else (b, a)
    if ahead.is_constant:
        return first if ahead.lo else second
    return _mux(dp, ahead, first, second, best(a.lo, b.lo), best(a.hi, b.hi), "mux", best.__name__)


def clamp(dp: Datapath, x: Num, lo: Num, hi: Num) -> Num:
    """`x` limited to `lo` and `hi`. The two comparisons run in parallel."""
    above = at_least(dp, x, dp.constant(hi.lo + 1) if hi.is_constant else hi)
    inside = at_least(dp, x, lo)
    least = min(max(x.lo, lo.lo), hi.lo)
    most = min(max(x.hi, lo.hi), hi.hi)
    if (above.hi, inside.lo) == (0, 1):
        return within(dp, x, least, most)

    def make(over: Wire, enough: Wire, *values: Wire) -> Wire:
        value, floor, ceiling = (fit(v, span(least, most)) for v in values)
        return hdl.Mux(over, ceiling, hdl.Mux(enough, value, floor))

    x = x if x.is_constant else dp.apply(lambda w: w, [x], least, most)  # fewer bits to delay
    delay = dp.fabric.delays.lut
    bits = width(least, most)
    return dp.apply(make, [above, inside, x, lo, hi], least, most, delay, "clamped", mux=bits)


def _amount_bits(dp: Datapath, amount: Num) -> tuple[int, list[Num]]:
    """Split a shift amount into a constant and the bits of the remainder, the lowest first."""
    fixed = amount.lo if (amount.hi - amount.lo).bit_length() < amount.hi.bit_length() else 0
    rest = add(dp, amount, dp.constant(-fixed))
    return fixed, [low_bits(dp, floor_shift(dp, rest, n), 1) for n in range(rest.hi.bit_length())]


def shift_left(dp: Datapath, x: Num, amount: Num) -> Num:
    fixed, bits = _amount_bits(dp, amount)
    lo = min(x.lo << amount.hi - fixed, x.lo)
    hi = max(x.hi << amount.hi - fixed, x.hi)
    for place, bit in enumerate(bits):
        x = within(
            dp, choose(dp, bit, materialize(dp, x << (1 << place)), x, "select", "shifted"), lo, hi
        )
    return x << fixed


def shift_right(dp: Datapath, x: Num, amount: Num, lo: int, hi: int) -> Num:
    """A barrel shifter whose result is proved to lie from `lo` to `hi`.

    Each step keeps only the bits that can still reach the result.
    """
    fixed, bits = _amount_bits(dp, amount)
    x = floor_shift(dp, x, fixed)
    for place, bit in reversed(list(enumerate(bits))):
        moved = floor_shift(dp, x, 1 << place)
        rest = (1 << place) - 1
        least = max(min(x.lo, moved.lo), min(lo << rest, lo))
        most = min(max(x.hi, moved.hi), max((hi + 1 << rest) - 1, hi))
        x = _mux(dp, bit, moved, x, least, most, "select", "shifted")
    return within(dp, x, lo, hi)


def bit_length(dp: Datapath, x: Num) -> Num:
    """A priority encoder, built as a tree whose depth is the logarithm of the width."""

    def search(start: int, count: int) -> Num:
        if count == 1:
            bit = low_bits(dp, floor_shift(dp, x, start), 1)
            return dp.apply(
                lambda b: hdl.Mux(b, start + 1, 0),
                [bit],
                bit.lo * (start + 1),
                bit.hi * (start + 1),
            )
        low = search(start, count // 2)
        high = search(start + count // 2, count - count // 2)
        return choose(dp, high, high, low, "select", "bit_length")

    if x.hi <= 0:
        return dp.constant(0)
    zero = dp.constant(0)
    return choose(dp, at_least(dp, x, zero), search(0, x.hi.bit_length()), zero)


def register_in_dsp(dp: Datapath, x: Num) -> Num:
    """`x` after one register, which is free if the family's DSPs absorb it."""
    inside = dp.fabric.family.dsp_adds
    return dp.at(replace(x, in_dsp=inside), x.level + 1)


def bit_at(dp: Datapath, x: Num, place: Num) -> Num:
    bits = [[low_bits(dp, floor_shift(dp, x, n), 1)] for n in range(place.hi + 1)]
    return pick(dp, place, bits)[0]
