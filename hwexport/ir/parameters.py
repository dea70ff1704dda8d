"""Parameters: arrays in an operator that may be replaced after the graph has been proved."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hwexport.ir.bounds import Bounds, IRError, check_magnitude


@dataclass(frozen=True)
class Parameter:
    """Declares that an attribute may hold any values from `lo` to `hi`.

    Ranges are then proved for all of those values, and not only for the present ones.
    """

    name: str
    attribute: str
    lo: int
    hi: int

    @property
    def bounds(self) -> Bounds:
        return Bounds.of(self.lo, self.hi)

    def check(self, values: NDArray[Any] | tuple[NDArray[Any], ...]) -> None:
        check_magnitude(float(max(-self.lo, self.hi)))
        for array in values if isinstance(values, tuple) else (values,):
            if array.min() < self.lo or array.max() > self.hi:
                raise IRError(f"parameter {self.name!r} leaves its range, {self.lo}..{self.hi}")
