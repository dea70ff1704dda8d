"""Multipliers: one to a DSP, several packed into a DSP, or in LUTs.

Only products meant for DSPs are written with `*`, so synthesis cannot choose otherwise.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.graph import Array
from hwexport.targets.hdl.devices.families import Family
from hwexport.targets.hdl.rtl.arithmetic import (
    floor_shift,
    low_bits,
    register_in_dsp,
    total,
    within,
)
from hwexport.targets.hdl.rtl.csd import csd_digits
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit, in_luts, span

Range = tuple[int, int]

_MIN_DSP_PRODUCT_BITS = 11
"""Synthesis gives no DSP to a product of fewer bits."""
_MAX_DIGITS = 3
"""A constant with at most this many canonical signed digits is cheaper as shifts and adds."""


@dataclass
class Terms:
    """The terms of a pending sum, collected so that many products can share one adder tree."""

    plus: list[Num] = field(default_factory=list)
    minus: list[Num] = field(default_factory=list)

    def extend(self, other: "Terms", shift: int = 0) -> None:
        self.plus += [x << shift for x in other.plus]
        self.minus += [x << shift for x in other.minus]

    def total(self, dp: Datapath) -> Num:
        return total(dp, self.plus, self.minus)


def product_range(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _range(x: Num) -> Range:
    return x.lo, x.hi


def _signed_bits(lo: int, hi: int) -> int:
    return width(min(lo, -1), hi)


def suits_dsp(a: Range, b: Range, narrowest: int) -> bool:
    wide_enough = min(width(*a), width(*b)) >= narrowest
    return wide_enough and width(*product_range(a, b)) >= _MIN_DSP_PRODUCT_BITS


def _by_constant(x: Num, factor: int) -> Terms:
    found = list(csd_digits(factor))
    return Terms(*([x << place for place, sign in found if sign == side] for side in (1, -1)))


def _by_rows(dp: Datapath, a: Num, b: Num) -> Terms:
    """Long multiplication: one partial product for each bit of the narrower operand."""
    a, b = sorted((a, b), key=lambda x: (-x.bits, x.lo >= 0))
    terms = Terms()
    lo = min(a.lo, 0)
    hi = max(a.hi, 0)
    for place in range(b.bits):
        bit = low_bits(dp, floor_shift(dp, b, place), 1)
        row = dp.apply(
            lambda c, x: hdl.Mux(c, x, 0), [bit, a], lo, hi, 0, "partial_product", mask=a.bits
        )
        (terms.minus if b.lo < 0 and place == b.bits - 1 else terms.plus).append(row << place)
    return terms


@cache
def _sums_of_products(ranges: tuple[Range, ...]) -> tuple[int, ...]:
    """The truth table of a0*a1 + a2*a3 + ..., indexed by the operands' concatenated bits."""
    patterns = np.arange(1 << sum(width(*r) for r in ranges))
    operands = []
    for lo, hi in ranges:
        size = 1 << width(lo, hi)
        patterns, code = np.divmod(patterns, size)
        operands.append(np.where((lo < 0) & (code >= size // 2), code - size, code))
    return tuple(np.sum(np.multiply(operands[::2], operands[1::2]), 0).tolist())


def _by_table(dp: Datapath, pairs: Sequence[tuple[Num, Num]]) -> Num:
    """A sum of products with so few input bits that each result bit is one LUT."""
    operands = [x for pair in pairs for x in pair]
    lo, hi = map(sum, zip(*(product_range(_range(a), _range(b)) for a, b in pairs)))

    def make(*wires: Wire) -> Wire:
        # An unrolled design has no Logic here.
        index = dp.logic.wire(hdl.Cat(wires)) if dp.logic else hdl.Cat(wires)
        return in_luts(index, _sums_of_products(tuple(map(_range, operands))), width(lo, hi))

    return dp.apply(make, operands, lo, hi, dp.fabric.delays.lut, "products", table=width(lo, hi))


def in_fabric(dp: Datapath, pairs: Sequence[tuple[Num, Num]]) -> Terms:
    """The sum of the pairs' products, with no DSP."""
    terms = Terms()
    room = dp.fabric.family.lut_inputs
    tabled: list[tuple[Num, Num]] = []
    for a, b in pairs:
        if a.is_constant or b.is_constant:
            terms.extend(_by_constant(b, a.lo) if a.is_constant else _by_constant(a, b.lo))
        elif a.bits + b.bits > room:
            terms.extend(_by_rows(dp, a, b))
        else:
            if sum(x.bits + y.bits for x, y in tabled) + a.bits + b.bits > room:
                terms.plus.append(_by_table(dp, tabled))
                tabled = []
            tabled.append((a, b))
    if tabled:
        terms.plus.append(_by_table(dp, tabled))
    return terms


def _in_dsp(dp: Datapath, a: Num, b: Num) -> Num:
    operands = dp.registered([a, b], free=dp.fabric.family.dsp_adds)
    lo, hi = product_range(_range(a), _range(b))
    return register_in_dsp(
        dp, dp.apply(lambda x, y: x * y, operands, lo, hi, 1e-3, "product", dsp=1)
    )


def _pieces(dp: Datapath, x: Num, bits: int) -> list[tuple[Num, int]]:
    """Split `x` into parts that each fit a signed operand of `bits`, with their bit positions."""
    if _signed_bits(x.lo, x.hi) <= bits:
        return [(x, 0)]
    rest = _pieces(dp, floor_shift(dp, x, bits - 1), bits)
    return [(low_bits(dp, x, bits - 1), 0), *((part, at + bits - 1) for part, at in rest)]


def suits_own_dsp(a: Range, b: Range, family: Family) -> bool:
    """Whether one product is worth a whole DSP."""
    return suits_dsp(a, b, max(family.dsp_narrowest, 3))


def multiply(dp: Datapath, a: Num, b: Num, dsp: bool) -> Terms:
    """The terms of `a * b`. With `dsp`, each part of the product that is worth a DSP gets one."""

    def worth(x: Num, y: Num) -> bool:
        easy = any(z.is_constant and len(list(csd_digits(z.lo))) <= _MAX_DIGITS for z in (x, y))
        return dsp and not easy and suits_own_dsp(_range(x), _range(y), dp.fabric.family)

    if not worth(a, b):
        return in_fabric(dp, [(a, b)])
    operands = sorted((a, b), key=lambda x: -_signed_bits(x.lo, x.hi))
    terms = Terms()
    pieces = (_pieces(dp, x, bits) for x, bits in zip(operands, dp.fabric.family.dsp))
    for (x, here), (y, there) in itertools.product(*pieces):
        part = Terms([_in_dsp(dp, x, y)]) if worth(x, y) else in_fabric(dp, [(x, y)])
        terms.extend(part, here + there)
    return terms


@dataclass(frozen=True)
class SharedDsp:
    """DSP packing: several weights side by side in one operand, all multiplied by one input."""

    x: Range
    weights: Range
    terms: int = 1
    """The products that are summed in each field before the fields are taken apart."""

    @property
    def products(self) -> Range:
        """The range of one product. It includes zero, which an idle lane gives."""
        return product_range(self.x, (min(self.weights[0], 0), max(self.weights[1], 0)))

    @property
    def pitch(self) -> int:
        """The bits from one packed weight to the next."""
        lo, hi = self.products
        return max(((hi - lo) * self.terms).bit_length(), width(*self.weights) + 1)

    def packed(self, count: int) -> Range:
        """The range of an operand that holds `count` weights."""
        ones = sum(1 << self.pitch * n for n in range(count))
        return min(self.weights[0], 0) * ones, max(self.weights[1], 0) * ones

    def capacity(self, family: Family) -> int:
        """The most products that fit in one DSP."""
        wide, narrow = family.dsp
        if _signed_bits(*self.x) > narrow or min(width(*self.x), width(*self.weights)) < 2:
            return 1
        return next(n for n in itertools.count(1) if _signed_bits(*self.packed(n + 1)) > wide)

    @staticmethod
    def stored(weights: Array) -> Array:
        """The weights as the ROM holds them.

        Along the last axis, a negative field borrows one from the next, so that the fields'
        concatenated bits equal the packed operand.
        """
        fields = weights.astype(np.int64)
        for n in range(1, fields.shape[-1]):
            fields[..., n] -= fields[..., n - 1] < 0
        return fields

    def joined(self, *fields: Wire) -> Wire:
        return hdl.Cat(fit(field, hdl.signed(self.pitch)) for field in fields)

    def offset(self, count: int) -> int:
        """Added to a result of `count` fields, it makes all but the last non-negative."""
        return sum(-self.products[0] * self.terms << self.pitch * n for n in range(count - 1))

    def split(self, dp: Datapath, word: Num, count: int) -> list[Num]:
        """The fields of a result that includes the `offset`."""
        pitch = self.pitch
        lo, hi = (end * self.terms for end in self.products)
        parts = [floor_shift(dp, word, pitch * n) for n in range(count)]
        lower = (within(dp, low_bits(dp, part, pitch), 0, hi - lo) for part in parts[:-1])
        return [*lower, within(dp, parts[-1], lo, hi)]

    def multiply(self, dp: Datapath, x: Num, fields: Sequence[Num]) -> list[Num]:
        """The products of `x` with each field.

        All but the last have `products[0]` subtracted. That makes them non-negative, so none
        borrows from its neighbour. The caller adds the offset back.
        """
        count = len(fields)
        word = _in_dsp(dp, dp.apply(self.joined, fields, *self.packed(count), 0, "weights"), x)
        if offset := self.offset(count):
            bits = 0 if dp.fabric.family.dsp_adds else word.bits - self.pitch
            ends = (word.lo + offset, word.hi + offset)
            shape = span(-1, offset)
            lifted = dp.apply(
                lambda w: w + hdl.C(offset, shape),
                [word],
                *ends,
                1e-3,
                "offset_product",
                counter=bits,
            )
            word = register_in_dsp(dp, lifted)
        return self.split(dp, word, count)
