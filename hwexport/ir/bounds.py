"""Integer intervals. Interval arithmetic gives each value a range, and the range its bit width."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Magnitudes are checked in floating point, so the limit keeps a margin below 2^63.
LIMIT = 1.5 * 2.0**62


class IRError(ValueError):
    """A graph that breaks a rule of the IR."""


class RangeError(IRError):
    """A value that could outgrow 64 bits."""


def width(lo: int, hi: int) -> int:
    """The bits that hold every integer from `lo` to `hi`; two's complement if `lo` is negative."""
    if lo >= 0:
        return max(hi.bit_length(), 1)
    return max((~lo).bit_length(), max(hi, 0).bit_length()) + 1


def check_magnitude(magnitude: ArrayLike) -> None:
    if np.max(magnitude) >= LIMIT:
        raise RangeError("a value could need more than 64 bits")


@dataclass(frozen=True, eq=False)
class Bounds:
    """The least and the greatest value of each element, as arrays that broadcast to a tensor."""

    lo: NDArray[Any]
    hi: NDArray[Any]

    @staticmethod
    def of(lo: ArrayLike, hi: ArrayLike) -> Bounds:
        return Bounds(np.asarray(lo, np.int64), np.asarray(hi, np.int64))

    @staticmethod
    def around(*candidates: ArrayLike) -> Bounds:
        """The smallest intervals that contain all the candidates, element by element."""
        stacked = np.stack(np.broadcast_arrays(*candidates))
        return Bounds.of(stacked.min(0), stacked.max(0))

    @cached_property
    def min(self) -> int:
        return int(self.lo.min())

    @cached_property
    def max(self) -> int:
        return int(self.hi.max())

    @property
    def signed(self) -> bool:
        return self.min < 0

    @property
    def bits(self) -> int:
        return width(self.min, self.max)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest NumPy type that holds every value."""
        size = next(n for n in (1, 2, 4, 8) if self.bits <= 8 * n)
        return np.dtype(f"<{'i' if self.signed or size == 8 else 'u'}{size}")

    @property
    def magnitude(self) -> NDArray[np.float64]:
        """The largest absolute value of each element, as a float so that it cannot overflow."""
        return np.asarray(np.maximum(self.lo * -1.0, self.hi))

    def times(self, other: Bounds) -> Bounds:
        """The range of a product. The caller checks first that it cannot overflow."""
        factors = (other.lo,) if other.lo is other.hi else (other.lo, other.hi)
        return Bounds.around(*(x * y for x in (self.lo, self.hi) for y in factors))

    @property
    def overall(self) -> Bounds:
        """One interval for the whole tensor."""
        return Bounds.of(self.min, self.max)

    def holds(self, other: Bounds) -> bool:
        """Whether these intervals contain those of `other`."""
        return bool(np.all((self.lo <= other.lo) & (other.hi <= self.hi)))

    def per_channel(self, shape: tuple[int, ...]) -> Bounds:
        """One interval for each position on the last axis of `shape`."""
        lo = self.lo.min(axis=tuple(range(self.lo.ndim - 1)))
        hi = self.hi.max(axis=tuple(range(self.hi.ndim - 1)))
        return Bounds.of(np.broadcast_to(lo, shape[-1:]), np.broadcast_to(hi, shape[-1:]))

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"
