"""Parameters: array attributes whose values can be replaced without changing any range."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hwexport.ir.bounds import Bounds, IRError, check_magnitude


@dataclass(frozen=True)
class Parameter:
    """Declares that each element of an operator's `attribute` may be anything from `lo` to `hi`.

    Ranges are then proved for all of those values, and not only for the current ones.
    """

    name: str
    attribute: str
    lo: int
    hi: int

    @property
    def bounds(self) -> Bounds:
        return Bounds.of(self.lo, self.hi)

    def check(self, values: NDArray[Any] | tuple[NDArray[Any], ...]) -> None:
        """Raise `IRError` unless the attribute's current values lie in the declared range."""
        check_magnitude(float(max(-self.lo, self.hi)))
        for array in values if isinstance(values, tuple) else (values,):
            if array.min() < self.lo or array.max() > self.hi:
                raise IRError(f"parameter {self.name!r} leaves its range, {self.lo}..{self.hi}")
