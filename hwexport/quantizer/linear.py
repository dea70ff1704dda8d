"""Real tensors in terms of integer ones. Scales, offsets, sums and clamps are kept symbolic, so
that a run of them costs one rescale and one rounding."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import IRError, width
from hwexport.ir.graph import Array, Shape, Value


def reals(data: ArrayLike) -> Array:
    return compact(np.asarray(data, np.float64))


def picked(per_channel: Array, picks: slice | Array) -> Array:
    return reals(per_channel[picks]) if per_channel.ndim else per_channel


@dataclass(frozen=True, eq=False)
class Format:
    """real = scale * (code - zero), for codes from `lo` to `hi`."""

    scale: Array
    zero: Array
    lo: int
    hi: int

    @staticmethod
    def of(scale: ArrayLike, zero: ArrayLike, lo: SupportsInt, hi: SupportsInt) -> Format:
        return Format(reals(scale), reals(zero), int(lo), int(hi))

    @property
    def bits(self) -> int:
        return width(self.lo, self.hi)

    def __str__(self) -> str:
        """As `--input-format` takes it, with the zero point if there is one."""
        name = f"{'int' if self.lo < 0 else 'uint'}{self.bits}"
        mantissa, exponent = np.frexp(self.scale.max())
        if mantissa == 0.5 and exponent < 1 and not (self.scale.ndim or self.zero.any()):
            return f"{'Q' if self.lo < 0 else 'UQ'}{self.bits + exponent - 1}.{1 - exponent}"
        if self.scale.ndim:
            name += f"*({self.scale.min():.3g}..{self.scale.max():.3g})"
        elif self.scale != 1:
            name += f"*{self.scale:.4g}"
        if self.zero.ndim:
            return f"{name} zero ({self.zero.min():g}..{self.zero.max():g})"
        return f"{name} zero {self.zero:g}" if self.zero else name

    def refined(self, bits: int) -> Format:
        """The same range in more bits."""
        factor = 1 << bits
        return Format.of(
            self.scale / factor, self.zero * factor, self.lo * factor, (self.hi + 1) * factor - 1
        )

    def channels(self, picks: slice) -> Format:
        return Format.of(picked(self.scale, picks), picked(self.zero, picks), self.lo, self.hi)

    def real(self, codes: ArrayLike) -> Array:
        return np.asarray(self.scale * (np.asarray(codes) - self.zero))

    def codes(self, real: Array) -> Array:
        return np.asarray(np.clip(np.floor(real / self.scale + self.zero + 0.5), self.lo, self.hi))


@dataclass(frozen=True, eq=False)
class Term:
    """scale * (value - zero)."""

    value: Value
    scale: Array
    zero: Array
    exact: bool = False
    """It is the model's own number, with no error of ours in it."""

    @staticmethod
    def of(value: Value, scale: ArrayLike = 1, zero: ArrayLike = 0, exact: bool = False) -> Term:
        return Term(value, reals(scale), reals(zero), exact)

    @property
    def reach(self) -> Array:
        """The greatest distance of a code from `zero`."""
        bounds = self.value.bounds
        return np.asarray(np.maximum(bounds.hi - self.zero, self.zero - bounds.lo))

    def holding(self, value: Value) -> Term:
        return replace(self, value=value)

    def linear(self) -> Linear:
        return Linear(self.value.shape, (self,))


@dataclass(frozen=True, eq=False)
class Linear:
    """clamp(sum of the terms + offset, lo, hi)."""

    shape: Shape
    terms: tuple[Term, ...]
    offset: Array = field(default_factory=lambda: reals(0))
    lo: Array = field(default_factory=lambda: reals(-np.inf))
    hi: Array = field(default_factory=lambda: reals(np.inf))

    @property
    def exact(self) -> bool:
        return all(term.exact for term in self.terms)

    def __post_init__(self) -> None:
        if not all(np.isfinite(a).all() for a in (self.offset, *(t.scale for t in self.terms))):
            raise IRError("a constant is infinite or NaN; for a mask, use one like -10000")

    def affine(self, scale: ArrayLike, offset: ArrayLike = 0) -> Linear:
        a = reals(scale)
        b = reals(offset)
        with np.errstate(invalid="ignore"):  # a factor of zero leaves nothing to clamp
            lo = np.where(a == 0, -np.inf, np.where(a > 0, self.lo, self.hi) * a + b)
            hi = np.where(a == 0, np.inf, np.where(a > 0, self.hi, self.lo) * a + b)
        terms = tuple(replace(term, scale=reals(term.scale * a)) for term in self.terms)
        return Linear(self.shape, terms, reals(self.offset * a + b), reals(lo), reals(hi))

    def clip(self, lo: ArrayLike, hi: ArrayLike) -> Linear:
        """A clamp that can never act is dropped."""
        least, greatest = self.unclamped_range()
        bottom = np.clip(self.lo, lo, hi)
        top = np.clip(self.hi, lo, hi)
        return replace(
            self,
            lo=reals(-np.inf if np.all(bottom <= least) else bottom),
            hi=reals(np.inf if np.all(top >= greatest) else top),
        )

    @property
    def is_clamped(self) -> bool:
        return bool(np.isfinite(self.lo).any() or np.isfinite(self.hi).any())

    def __add__(self, other: Linear) -> Linear:
        assert not self.is_clamped and not other.is_clamped
        merged = {term.value: term for term in self.terms}
        offset = self.offset + other.offset
        for term in other.terms:
            if twin := merged.get(term.value):
                offset = offset + term.scale * (twin.zero - term.zero)
                term = replace(twin, scale=reals(twin.scale + term.scale))
            merged[term.value] = term
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Linear(shape, tuple(merged.values()), reals(offset))

    def unclamped_range(self) -> tuple[Array, Array]:
        """What the proved ranges of the terms allow."""
        lo = hi = self.offset
        for term in self.terms:
            bounds = term.value.bounds
            a = term.scale * (bounds.lo - term.zero)
            b = term.scale * (bounds.hi - term.zero)
            lo = lo + np.minimum(a, b)
            hi = hi + np.maximum(a, b)
        return lo, hi

    def range(self) -> tuple[float, float]:
        lo, hi = (np.clip(end, self.lo, self.hi) for end in self.unclamped_range())
        return float(lo.min()), float(hi.max())

    def as_term(self) -> Term | None:
        """The same tensor as one term with a positive scale, if it needs no arithmetic."""
        if len(self.terms) != 1 or self.is_clamped:
            return None
        (term,) = self.terms
        if term.value.shape != self.shape or np.any(term.scale <= 0):
            return None
        zero = term.zero - self.offset / term.scale
        return replace(term, zero=reals(np.where(is_whole(zero), np.rint(zero), zero)))


def is_whole(numbers: ArrayLike) -> Array:
    """True where a number is an integer, but for the rounding errors of double precision."""
    x = np.asarray(numbers)
    return np.asarray(np.abs(x - np.rint(x)) <= 1e-9 + 1e-14 * np.abs(x))
