"""The integer graph of an update: SGD with momentum, on the mean gradient of a batch.

    velocity = 0.9 * velocity + sum / count
    master = master - rate * velocity

A master weight has 31 bits, so that small changes add up. The other phases read its top bits.
"""

import math
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array, Builder, Value
from hwexport.ir.model import Port
from hwexport.ir.ops.pointwise import MAX_SHIFT, Binary, BitLength, Table
from hwexport.quantizer.lowering.rescale import combine, integers
from hwexport.training.scalars import multiplied, ranged, shifted

MAX_COUNT = 1 << 24
"""The most samples in a batch."""
MAX_VELOCITY = (1 << 31) - 1
_MOMENTUM = 0.9
_MASTER_BITS = 31
_VELOCITY_FRACTION = 4
"""The velocity has this many more bits below the point than a sum of gradients."""
_DEFAULT_RATE_CODE = 1 << 16
_MAX_RATE_CODE = 1 << 26
_FACTOR_BITS = 20
_PRECISION = 16


@dataclass(frozen=True)
class MasterFormat:
    """That of a master copy whose working copy has the `scale`, and codes from -`top` to `top`."""

    scale: float
    top: int

    @property
    def fraction(self) -> int:
        return _MASTER_BITS - 1 - self.top.bit_length()

    @property
    def step(self) -> float:
        return self.scale / 2.0**self.fraction

    @property
    def limit(self) -> int:
        return self.top << self.fraction

    def codes(self, real: Array) -> Array:
        return np.clip(np.rint(real / self.step), -self.limit, self.limit).astype(np.int64)


def _rounded(builder: Builder, x: Value, shift: int, limit: int) -> Value:
    return combine(builder, [(x, 1)], 1 << shift >> 1, shift, -limit, limit)


def working_copy(builder: Builder, master: Value, to: MasterFormat) -> Value:
    return _rounded(builder, master, to.fraction, to.top)


class UpdateBuilder:
    """Holds what the updates of all tensors share. An empty batch changes nothing."""

    def __init__(self, rate: float) -> None:
        self.builder = builder = Builder(integer=True)
        builder.origin = ("update",)
        self.port = Port("rate", "float32", (1,), (0,), rate / _DEFAULT_RATE_CODE)
        self.rate = ranged((1,), 0, _MAX_RATE_CODE)
        self.count = ranged((1,), 0, MAX_COUNT)
        self._inverse = self._reciprocal(self.count)
        is_filled = combine(builder, [(self.count, 1)], hi=1)
        one = 1 << _PRECISION
        self._decay = combine(builder, [(is_filled, round(_MOMENTUM * one) - one)], one)
        self._rate = builder.add(Binary("multiply"), self.rate, is_filled)

    def _reciprocal(self, count: Value) -> Value:
        """2^30 / `count`, from a table of one octave. Its 128 entries give 16 bits."""
        builder = self.builder
        length = builder.add(BitLength(), count)
        mantissa = shifted(builder, combine(builder, [(count, 1 << 16)]), length)
        start = 1 << 15
        entries = integers(np.rint(2.0**46 / np.arange(start, 2 * start + 1, 256)))
        inverse = shifted(builder, builder.add(Table(entries, start, 8), mantissa), length)
        return combine(builder, [(inverse, 1)], hi=1 << 30)

    def velocity(self, velocity: Value, gradients: Value) -> Value:
        """The next velocity, given the sum of the batch's gradients."""
        builder = self.builder
        shift = 30 - _VELOCITY_FRACTION
        decay = combine(builder, [(self._decay, 1 << shift - _PRECISION)])
        kept = multiplied(builder, velocity, decay)
        terms = (kept, 1), (multiplied(builder, gradients, self._inverse), 1)
        return combine(builder, terms, 1 << shift - 1, shift, -MAX_VELOCITY, MAX_VELOCITY)

    def master(self, master: Value, velocity: Value, to: MasterFormat, sum_scale: float) -> Value:
        """The next master copy. `sum_scale` is the scale of the sum of gradients."""
        builder = self.builder
        ratio = sum_scale / 2**_VELOCITY_FRACTION * float(np.max(self.port.scale)) / to.step
        shift = min(max(_FACTOR_BITS - _PRECISION - math.frexp(ratio)[1], 0), MAX_SHIFT - 1)
        multiplier = min(round(ratio * 2.0 ** (shift + _PRECISION)), 1 << 35)
        factor = combine(
            builder, [(self._rate, multiplier)], 1 << _PRECISION - 1, _PRECISION, hi=1 << 30
        )
        change = _rounded(builder, multiplied(builder, velocity, factor), shift, to.limit)
        return combine(builder, [(master, 1), (change, -1)], lo=-to.limit, hi=to.limit)
