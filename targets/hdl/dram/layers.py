"""A layer of the engine: a sliding window, and the rescale of its results."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.ops.window import Geometry, WindowAxis, is_padded
from hwexport.targets.hdl.dram.tasks import Task

Range = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Sweep:
    """What the window computes. `weights` is [output, tap, input], with one input if depthwise."""

    kind: Literal["dense", "depthwise", "sum", "max"]
    geometry: Geometry
    bounds: Bounds
    """The range of its results."""
    weights: Array | None = None
    pad_value: int | None = None

    @property
    def gains(self) -> Array:
        """How much each result grows if all inputs grow by one."""
        if self.weights is not None:
            return np.asarray(self.weights.sum((1, 2), np.int64))
        return np.asarray(self.geometry.taps if self.kind == "sum" else 1)


def _in_lines(g: Geometry) -> Geometry:
    """The same window over as few images, and as many lines, as can be. Bands are of lines."""
    plain = WindowAxis()
    if g.y == plain:
        g = replace(g, images=1, height=g.images * g.height)
        if g.x == plain:
            return replace(g, height=g.height * g.width, width=1)
        if g.height == 1:
            return replace(g, height=g.width, width=1, y=g.x, x=plain)
    return g


def _ungrouped(op: Conv) -> Array:
    """A grouped convolution's weights as a dense one's, with zeros between the groups."""
    if op.groups == 1:
        return op.weights
    outputs, taps, inputs = op.weights.shape
    dense = np.zeros((outputs, taps, op.groups, inputs), op.weights.dtype)
    dense[np.arange(outputs), :, np.arange(outputs) // (outputs // op.groups)] = op.weights
    return dense.reshape(outputs, taps, -1)


def sweep_of(node: Node) -> Sweep | None:
    """The sweep that computes a node, if there is one."""
    op = node.op
    if not isinstance(op, Conv | Pool | Reduce):
        return None
    (x,) = node.inputs
    bounds = node.output.bounds
    if isinstance(op, Reduce):
        if op.axis == len(x.shape) - 1:
            return None
        length = x.shape[op.axis]
        lines = math.prod(x.shape[: op.axis + 1])
        down = WindowAxis(length, length)
        g = Geometry(1, lines, x.rows // lines, x.channels, down, WindowAxis())
        return Sweep(op.kind, g, bounds)
    g = _in_lines(Geometry.of(op.window, x.shape))
    pad_value = int(op.pad_value) if is_padded(op.window) else None
    if isinstance(op, Pool):
        return Sweep(op.kind, g, bounds, None, pad_value)
    if 1 < op.groups == x.channels == node.output.channels:
        return Sweep("depthwise", g, bounds, op.weights, pad_value)
    return Sweep("dense", g, bounds, _ungrouped(op), pad_value)


def copy_sweep(pixels: int, channels: int, bounds: Bounds) -> Sweep:
    return Sweep("sum", Geometry(1, pixels, 1, channels, WindowAxis(), WindowAxis()), bounds)


@dataclass(eq=False)
class Layer(Task):
    """The first input is swept. A second is the addend: the rescale's other operand.

    A step is one line of results.
    """

    sweep: Sweep
    rescale: Node | None
    swept: int
    """Which of the rescale's operands the sweep gives."""
    bits: int
    """The width of a lane of the memories."""

    def reads(self, index: int) -> tuple[Array, Array]:
        if index:
            return super().reads(index)
        g = self.sweep.geometry
        image, line = np.divmod(np.arange(self.steps), g.out_height)
        top = line * g.y.stride - g.y.before
        starts, ends = (np.clip(y, 0, g.height) + image * g.height for y in (top, top + g.y.span))
        return starts * g.width, ends * g.width

    def _per_channel(self, array: Array | int) -> Array:
        """As Python's integers, since offsets can carry a sum past 64 bits."""
        return np.broadcast_to(np.ravel(array), self.outputs[0].channels).astype(object)

    @cached_property
    def _surplus(self) -> Array:
        """The true sums, less those of the stored codes."""
        return self._per_channel(self.sweep.gains) * self.inputs[0].offset(self.bits)

    @cached_property
    def constants(self) -> dict[str, Array]:
        """The rescale's numbers for each channel, adjusted to codes as they are stored."""
        y = self.outputs[0]
        wide = self._per_channel
        zero = np.zeros((), np.int64)
        op = Rescale((zero + 1,), zero, zero, zero + y.lo, zero + y.hi)
        if self.rescale:
            assert isinstance(self.rescale.op, Rescale)
            op = self.rescale.op
        offset = y.offset(self.bits)
        shift = wide(op.shift)
        factor = wide(op.multipliers[self.swept])
        addend_factor = wide(op.multipliers[1 - self.swept] if len(self.inputs) > 1 else 0)
        # Half to even is half up, and then a tie loses its lowest bit.
        even = wide((op.shift > 0) * int(op.rounding == "even"))
        bias = wide(op.bias) + factor * self._surplus + (even << shift >> 1) - (offset << shift)
        return {
            "factor": factor,
            "addend_factor": addend_factor,
            "bias": bias + addend_factor * self.inputs[-1].offset(self.bits),
            "shift": shift,
            "even": even,
            "lo": wide(np.maximum(op.lo, y.lo)) - offset,
            "hi": wide(np.minimum(op.hi, y.hi)) - offset,
        }

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The range of each constant, and of each value on the way to the result."""
        constants = self.constants
        shift = constants["shift"]
        sums = total = self.sweep.bounds
        if self.rescale:
            assert isinstance(self.rescale.op, Rescale)
            total = self.rescale.op.total(*self.rescale.inputs)
        moved = (constants["even"] << shift >> 1) - (self.outputs[0].offset(self.bits) << shift)
        totals = np.stack([self._per_channel(end) + moved for end in (total.lo, total.hi)])
        addend = self.inputs[-1]
        values = constants | {
            "sum": np.stack([self._per_channel(end) - self._surplus for end in (sums.lo, sums.hi)]),
            "addend": np.array([0, addend.hi - addend.offset(self.bits)], object),
            "total": totals,
            "quotient": totals >> shift,
        }
        return {name: (int(array.min()), int(array.max())) for name, array in values.items()}
