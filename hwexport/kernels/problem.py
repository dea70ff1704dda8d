"""The problem shape of a convolution or pool: all that its schedules and their costs depend on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.integers import fits_word, words_for
from hwexport.kernels.storage import Packing


class PackedFloat(NamedTuple):
    """A float whose fraction holds `fields` integer sums side by side, each `width` bits wide."""

    bits: int
    fields: int

    @property
    def fraction(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def width(self) -> int:
        return self.fraction // self.fields


FLOATS = {
    "float": PackedFloat(32, 1),
    "double": PackedFloat(64, 1),
    "double2": PackedFloat(64, 2),
    "double3": PackedFloat(64, 3),
}


@dataclass(frozen=True)
class ProblemShape:
    geometry: Geometry
    source: Packing
    result: Packing
    groups: int
    """The convolution's groups. A pool has one for each channel."""
    cell_inputs: int
    """The input channels that one load brings. A tap needs `cells` such loads."""
    accumulator_words: int
    """The size of an integer accumulator: 1 or 2."""
    pad_value: int
    weight_bits: int
    """The width of the weights as signed integers, or 0 for a pool."""
    splits: tuple[tuple[str, int], ...]
    """For each key of `FLOATS` that can be exact: the number of partial sums that it needs."""

    @staticmethod
    def of(node: Node, result: Value) -> "ProblemShape":
        """`result` is the tensor that the node's fusion group stores."""
        op = node.op
        assert isinstance(op, Conv | Pool)
        (x,) = node.inputs
        y = node.output
        groups = op.groups if isinstance(op, Conv) else y.channels
        source = Packing.of(x)
        inputs = x.channels // groups
        aligned = groups == 1 or inputs % source.lanes == 0
        cell_inputs = min(source.lanes, inputs) if aligned else 1
        weight_bits = 0
        splits = {}
        if isinstance(op, Conv):
            weight_bits = Bounds.around(*op.weight_range, -1).bits
            if weight_bits > 32:
                raise InputError(f"Node {node.label!r} has weights of more than 32 bits.")
            splits = _splits(op, x.bounds, cell_inputs)
        return ProblemShape(
            geometry=Geometry.of(op.window, x.shape),
            source=source,
            result=Packing.of(result),
            groups=groups,
            cell_inputs=cell_inputs,
            accumulator_words=words_for(y.bounds.min, y.bounds.max),
            pad_value=int(op.pad_value),
            weight_bits=weight_bits,
            splits=tuple(splits.items()),
        )

    def splits_for(self, product: str) -> int:
        return dict(self.splits).get(product, 1)

    @property
    def inputs_per_group(self) -> int:
        """The input channels that one output channel reads."""
        return self.source.channels // self.groups

    @property
    def cells(self) -> int:
        return ceil_div(self.inputs_per_group, self.cell_inputs)

    @property
    def outputs_per_group(self) -> int:
        """The number of adjacent output channels that read the same inputs."""
        return self.result.channels // self.groups

    @property
    def keeps_pixels(self) -> bool:
        """Whether input and output have the same pixels, so that a tap is a constant row offset."""
        geometry = self.geometry
        same_size = (geometry.height, geometry.width) == (geometry.out_height, geometry.out_width)
        return same_size and geometry.y.stride == geometry.x.stride == 1

    @property
    def whole_cells(self) -> bool:
        """Whether each input cell belongs to one group of the convolution."""
        return self.groups == 1 or self.cell_inputs == self.source.lanes

    @property
    def suits_dot_product(self) -> bool:
        """Whether the weights are bytes, and the sum over each byte of the inputs fits a word."""
        terms = self.geometry.taps * self.inputs_per_group
        fits = self.accumulator_words == 1 or fits_word(0, terms << 15)
        narrow = self.source.bits <= 16 and 0 < self.weight_bits <= 8
        return narrow and fits and self.source.holds(self.pad_value)

    @property
    def input_bytes(self) -> int:
        """The dot products that an input takes part in for each weight: one for each byte."""
        return self.source.bits // 8

    @property
    def cells_per_dot(self) -> int:
        """The cells whose inputs fill a dot product: several if they are wide, or nearly empty."""
        if self.input_bytes > 1:
            return 2
        return 4 // self.cell_inputs if self.groups == 1 else 1


def _splits(op: Conv, x: Bounds, cell_inputs: int) -> dict[str, int]:
    """For each float format, the fewest equal parts to split the input cells into.

    The sum over a part must stay within the format's field, in whatever order its terms are added.
    """
    lo = min(x.min, int(op.pad_value), 0)
    hi = max(x.max, int(op.pad_value), 1)
    if not fits_word(lo, hi):
        return {}
    starts = np.arange(0, op.weights.shape[2], cell_inputs)
    weights = op.weights
    if op.parameters:  # the worst cases: all weights at one end of their range
        weights = np.multiply.outer(op.weight_range, np.ones(weights.shape[1:], np.int64))
    positive, negative = (
        np.add.reduceat(np.abs(clip(weights, 0).sum(1, np.float64)), starts, 1)
        for clip in (np.maximum, np.minimum)
    )
    peaks = np.concatenate([positive * hi - negative * lo, negative * hi - positive * lo])
    found: dict[str, int] = {}
    for count in divisors(len(starts)):
        peak = peaks.reshape(len(peaks), count, -1).sum(2).max()
        for name, floats in FLOATS.items():
            if peak < 1 << floats.width - 1:
                found.setdefault(name, count)
    return found
