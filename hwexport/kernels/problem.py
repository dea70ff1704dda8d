"""What a schedule needs to know of a convolution or pool."""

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


class Floats(NamedTuple):
    """Integer sums that lie side by side in the fraction of one floating-point number."""

    bits: int
    fields: int

    @property
    def fraction(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def width(self) -> int:
        return self.fraction // self.fields


FLOATS = {
    "float": Floats(32, 1),
    "double": Floats(64, 1),
    "double2": Floats(64, 2),
    "double3": Floats(64, 3),
}


@dataclass(frozen=True)
class ProblemShape:
    geometry: Geometry
    source: Packing
    result: Packing
    groups: int
    cell_inputs: int
    """The inputs of one tap come in `cells` loads of this many each."""
    words: int
    """Of one integer accumulator."""
    pad_value: int
    weight_bits: int
    """As signed numbers. A pool has none."""
    rounds: tuple[tuple[str, int], ...]
    """For each kind of float that can hold the sums exactly, the parts to split the cells in."""

    @staticmethod
    def of(node: Node, result: Value) -> "ProblemShape":
        op = node.op
        x = node.inputs[0]
        y = node.output
        assert isinstance(op, Conv | Pool)
        groups = op.groups if isinstance(op, Conv) else y.channels
        source = Packing.of(x)
        inputs = x.channels // groups
        lanes = source.lanes
        together = min(lanes, inputs) if groups == 1 or inputs % lanes == 0 else 1
        bits = 0
        rounds = {}
        if isinstance(op, Conv):
            bits = Bounds.around(op.weights.min(), op.weights.max(), -1).bits
            if bits > 32:
                raise InputError(f"Node {node.label!r} has weights of more than 32 bits.")
            rounds = _rounds(op, x.bounds, together)
        geometry = Geometry.of(op.window, x.shape)
        words = words_for(y.bounds.min, y.bounds.max)
        parts = tuple(rounds.items())
        return ProblemShape(
            geometry,
            source,
            Packing.of(result),
            groups,
            together,
            words,
            int(op.pad_value),
            bits,
            parts,
        )

    def rounds_of(self, product: str) -> int:
        return dict(self.rounds).get(product, 1)

    @property
    def inputs(self) -> int:
        """The channels that one output reads."""
        return self.source.channels // self.groups

    @property
    def cells(self) -> int:
        return ceil_div(self.inputs, self.cell_inputs)

    @property
    def sharing(self) -> int:
        """How many neighbouring output channels read the same inputs."""
        return self.result.channels // self.groups

    @property
    def keeps_pixels(self) -> bool:
        """Each tap lies at a fixed distance from its output's row."""
        g = self.geometry
        same_size = (g.height, g.width) == (g.out_height, g.out_width)
        return same_size and g.y.stride == g.x.stride == 1

    @property
    def in_bytes(self) -> bool:
        """A word of inputs times a word of weights is a packed dot product."""
        aligned = self.groups == 1 or self.cell_inputs == 4
        narrow = self.source.bits == 8 and 0 < self.weight_bits <= 8 and self.words == 1
        return aligned and narrow and self.source.holds(self.pad_value)


def _rounds(op: Conv, x: Bounds, cell_inputs: int) -> dict[str, int]:
    """No partial sum of a round, in any order, may leave its field."""
    lo = min(x.min, int(op.pad_value), 0)
    hi = max(x.max, int(op.pad_value), 1)
    if not fits_word(lo, hi):
        return {}
    starts = np.arange(0, op.weights.shape[2], cell_inputs)
    positive, negative = (
        np.add.reduceat(np.abs(clip(op.weights, 0).sum(1, np.float64)), starts, 1)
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
