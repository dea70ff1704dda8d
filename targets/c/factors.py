"""Chooses how the factors of a convolution or a matrix product are stored and multiplied."""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Value
from hwexport.kernels.codegen.integers import WORD_RANGE, fits_word
from hwexport.targets.c.cpus import Cpu, DotProduct
from hwexport.targets.c.routine import DType

_FEWEST_WIDE_ROWS = 16
"""Weights that so many pixels use are widened beforehand. Others stay as small as can be."""
_FEWEST_SAFE_STEPS = 32


def _holds(dtype: DType, lo: int, hi: int) -> bool:
    return bool(np.iinfo(dtype).min <= lo and hi <= np.iinfo(dtype).max)


@dataclass(frozen=True)
class Factors:
    """A dot product's sum is one word. Where the total needs two, it gathers such partial sums."""

    inputs: Bounds
    weights: Bounds
    dot: DotProduct | None = None
    offset: int = 0
    """This is taken from the inputs, so that they suit the dot product."""
    safe_steps: int | None = None
    """If set, how many steps a partial sum can take."""
    splits_weights: bool = False
    """Whether the weights' low and high bytes have partial sums of their own."""

    @staticmethod
    def choose(
        cpu: Cpu, inputs: Bounds, weights: Bounds, sums: Value, offsets_wide_sums: bool = True
    ) -> "Factors":
        is_wide = not fits_word(sums.bounds.min, sums.bounds.max)
        for dot in cpu.products:
            is_plain = _holds(dot.inputs, inputs.min, inputs.max)
            offset = 0 if is_plain else inputs.min - int(np.iinfo(dot.inputs).min)
            lo = inputs.min - offset
            hi = inputs.max - offset
            if not (_holds(dot.inputs, lo, hi) and _holds(dot.weights, weights.min, weights.max)):
                continue
            if (dot.widens and sums.rows >= _FEWEST_WIDE_ROWS) or abs(offset) >= 1 << 24:
                continue
            if not is_wide:
                return Factors(inputs, weights, dot, offset)
            if cpu.lanes > 1 and (offsets_wide_sums or not offset):
                room = WORD_RANGE[1] // (dot.depth * max(-lo, hi, 1))
                steps = room // max(-weights.min, weights.max, 1)
                splits = steps < _FEWEST_SAFE_STEPS
                return Factors(
                    inputs, weights, dot, offset, room // 255 if splits else steps, splits
                )
        return Factors(inputs, weights)

    @property
    def depth(self) -> int:
        """The inputs of one step."""
        return self.dot.depth if self.dot else 1

    @property
    def input_type(self) -> DType:
        return self.dot.inputs if self.dot else self.inputs.dtype

    @property
    def weight_type(self) -> DType:
        return self.dot.weights if self.dot else self.weights.dtype

    @property
    def start_type(self) -> DType:
        """Of what the offset takes from a sum."""
        return np.dtype("<i8" if self.safe_steps else "<i4")
