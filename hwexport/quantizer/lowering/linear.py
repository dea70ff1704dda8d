"""Symbolic expressions for float tensors in terms of integer tensors.

Scales, offsets, sums and clamps only change the expression, so a whole chain of them costs one
`Rescale` and one rounding.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Shape, Value
from hwexport.quantizer.number_format import Format, as_floats, is_whole


@dataclass(frozen=True, eq=False)
class Term:
    """The float tensor scale * (value - zero), where `value` is an integer tensor."""

    value: Value
    scale: Array
    zero: Array
    exact: bool = False
    """It equals the float model's tensor: the quantizer has added no rounding error."""

    @staticmethod
    def of(value: Value, scale: ArrayLike = 1, zero: ArrayLike = 0, exact: bool = False) -> Term:
        return Term(value, as_floats(scale), as_floats(zero), exact)

    @property
    def reach(self) -> Array:
        """The greatest distance of a code from `zero`, for each channel."""
        bounds = self.value.bounds
        return np.asarray(np.maximum(bounds.hi - self.zero, self.zero - bounds.lo))

    @property
    def format(self) -> Format:
        """The format that spans the value's proved range."""
        return Format(self.scale, self.zero, self.value.bounds.min, self.value.bounds.max)

    def with_value(self, value: Value) -> Term:
        return replace(self, value=value)

    def linear(self) -> Linear:
        return Linear(self.value.shape, (self,))


@dataclass(frozen=True, eq=False)
class Linear:
    """The float tensor clamp(sum of the terms + offset, lo, hi)."""

    shape: Shape
    terms: tuple[Term, ...]
    offset: Array = field(default_factory=lambda: as_floats(0))
    lo: Array = field(default_factory=lambda: as_floats(-np.inf))
    hi: Array = field(default_factory=lambda: as_floats(np.inf))

    @property
    def exact(self) -> bool:
        return all(term.exact for term in self.terms)

    @property
    def holds_whole_numbers(self) -> bool:
        factors = (a for term in self.terms for a in (term.scale, term.scale * term.zero))
        return all(np.all(a == np.rint(a)) for a in (self.offset, *factors, self.lo, self.hi))

    def __post_init__(self) -> None:
        if not all(np.isfinite(a).all() for a in (self.offset, *(t.scale for t in self.terms))):
            raise IRError("a constant is infinite or NaN; for a mask, use one like -10000")

    def affine(self, scale: ArrayLike, offset: ArrayLike = 0) -> Linear:
        a = as_floats(scale)
        b = as_floats(offset)
        with np.errstate(invalid="ignore"):  # a factor of zero leaves nothing to clamp
            lo = np.where(a == 0, -np.inf, np.where(a > 0, self.lo, self.hi) * a + b)
            hi = np.where(a == 0, np.inf, np.where(a > 0, self.hi, self.lo) * a + b)
        terms = tuple(replace(term, scale=as_floats(term.scale * a)) for term in self.terms)
        return Linear(
            self.shape, terms, as_floats(self.offset * a + b), as_floats(lo), as_floats(hi)
        )

    def clip(self, lo: ArrayLike, hi: ArrayLike) -> Linear:
        """Add a clamp, unless the proved range shows that it has no effect."""
        least, greatest = self.unclamped_range()
        bottom = np.clip(self.lo, lo, hi)
        top = np.clip(self.hi, lo, hi)
        return replace(
            self,
            lo=as_floats(-np.inf if np.all(bottom <= least) else bottom),
            hi=as_floats(np.inf if np.all(top >= greatest) else top),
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
                term = replace(twin, scale=as_floats(twin.scale + term.scale))
            merged[term.value] = term
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Linear(shape, tuple(merged.values()), as_floats(offset))

    def unclamped_range(self) -> tuple[Array, Array]:
        """The range before the clamp, from the proved ranges of the terms."""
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
        return replace(term, zero=as_floats(np.where(is_whole(zero), np.rint(zero), zero)))
