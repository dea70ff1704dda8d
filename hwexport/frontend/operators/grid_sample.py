"""GridSample, which interpolates an image or a volume at the points of a grid, and AffineGrid.

If the grid or the image is constant, the few pixels around each point are gathered and weighted. No
primitive indexes a run-time tensor at run time. If both are computed, each point therefore gets a
weight for every position on each axis, and the image is multiplied by those, one axis at a time.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.operators.resize import interpolation_kernel
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array, checked_shape
from hwexport.ir.ops.floating import Function
from hwexport.ir.ops.pointwise import Lookup

_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}
_CUBIC_COEFFICIENT = -0.75
_MAX_MACS = 1 << 32
_MAX_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class _SampledAxis:
    """One spatial axis of the image. Positions on it count pixels from the first one's centre."""

    length: int
    radius: int
    """How far the interpolation reaches: 0 for nearest, 1 for linear and 2 for cubic."""
    padding: str
    align_corners: bool

    def limited(self, position: Tensor) -> Tensor:
        """A position in or near the image that gives the same result."""
        if not self.radius:
            return self.padded(position)
        if self.padding == "reflection":
            position = self._reflected(position)
        margin = self.radius if self.padding == "zeros" else self.radius - 1
        return position.clip(-margin, self.length - 1 + margin)

    def _reflected(self, position: Tensor) -> Tensor:
        edge = 0 if self.align_corners else -0.5
        period = 2 * (self.length - self.align_corners)
        if not period:
            return position.clip(0, 0)
        distance = position - edge
        return abs(distance - distance.round(step=period) * period) + edge

    def padded(self, index: Tensor) -> Tensor:
        """The pixel that an index reads. Where that is a zero, it is the first one outside."""
        if self.padding == "zeros":
            return index.clip(-1, self.length)
        if self.padding == "reflection":
            index = self._reflected(index)
        return index.clip(0, self.length - 1)

    def _weights(self, distance: Tensor) -> Tensor:
        cubic = _CUBIC_COEFFICIENT if self.radius == 2 else None
        kernel = Function("Interpolation", lambda d: interpolation_kernel(d, cubic), wide=True)
        reach = self.radius + 0.5  # with room to spare, so that far pixels get exactly zero
        return distance.clip(-reach, reach).apply(kernel)

    def near(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels around positions [..., 1] and their weights, along the last axis."""
        if self.radius:
            offsets = np.arange(1 - self.radius, self.radius + 1)
            base = position.round("floor")
            index = self.padded(base + offsets)
            weights = self._weights(position - base - offsets)
        else:
            index = position
            weights = position.like(np.ones(position.shape))
        if self.padding == "zeros":
            weights = weights * ((index + 1).clip(0, 1) - (index + 1 - self.length).clip(0, 1))
        return index.clip(0, self.length - 1), weights

    @property
    def covered(self) -> Array:
        """The indices that get a weight. Only a cubic's taps can read padding other than zeros."""
        margin = 2 if self.radius == 2 and self.padding != "zeros" else 0
        return np.arange(-margin, self.length + margin)

    def everywhere(self, position: Tensor) -> Tensor:
        """For positions [..., 1], the weight of each covered index, along the last axis."""
        if not self.radius:
            return position.one_hot(self.length)
        return self._weights(position - self.covered)


def _in_pixels(grid: Tensor, lengths: Array, align_corners: bool) -> Tensor:
    """Turn coordinates, which run from -1 to 1 over the image, into positions."""
    spans = lengths - align_corners
    if not grid.is_constant:
        return grid.affine(spans / 2, (lengths - 1) / 2)
    dtype = np.promote_types(grid.dtype, np.float32)  # as runtimes do, so that ties go their way
    doubled = (grid.array.astype(dtype) + 1) * spans.astype(dtype) - (not align_corners)
    return grid.like(floats(doubled) / 2)


def _check_size(elements: int) -> None:
    if elements > _MAX_ELEMENTS:
        raise Unsupported(
            f"it needs a tensor of {elements:,} elements, past the limit of 2^26; sample at fewer "
            "points, or from a smaller map"
        )


def _as_column(x: Tensor) -> Tensor:
    return x.reshape((*x.shape[:2], math.prod(x.shape[2:]), 1))


def _gathered(x: Tensor, axes: Sequence[_SampledAxis], positions: Sequence[Tensor]) -> Tensor:
    """Sample [batch, ..., channel] at positions [batch, point, 1], if either is constant."""
    batch, points, _ = positions[0].shape
    channels = x.shape[-1]
    count = max(2 * axes[0].radius, 1)
    taps = count ** len(axes)
    _check_size(batch * points * taps * channels)
    row = x.like(np.arange(batch).reshape(batch, 1, 1, 1))
    weights = x.like(np.ones((1, 1, 1, 1)))
    for axis, position in zip(axes, positions):
        index, own = (part.reshape((batch, points, 1, count)) for part in axis.near(position))
        row = _as_column(row * axis.length + index)
        weights = _as_column(weights * own)
    rows = x.merged(0, x.rank - 1)
    if x.is_constant:
        found = row.apply(Lookup(floats(rows.array)))
        return (found * weights).reduce("sum", [2])
    found = rows.take(0, row.array.ravel()).reshape((batch, points, taps, channels))
    used = [tap for tap in range(taps) if weights.array[:, :, tap].any()] or [0]
    return functools.reduce(operator.add, (found.take(2, [t]) * weights.take(2, [t]) for t in used))


def _multiplied(x: Tensor, axes: Sequence[_SampledAxis], positions: Sequence[Tensor]) -> Tensor:
    """Sample [batch, ..., channel] at positions [batch, point, 1], if both are computed."""
    batch, points, _ = positions[0].shape
    lengths = [len(axis.covered) for axis in axes]
    size = math.prod(lengths) * x.shape[-1]
    if (macs := batch * points * size) > _MAX_MACS:
        raise Unsupported(
            f"with a run-time grid it costs {macs:,} MACs, past the limit of 2^32; make the grid "
            "constant, sample at fewer points, or from a smaller map"
        )
    _check_size(batch * points * max(*lengths, size // max(lengths)))
    for place, axis in enumerate(axes, 1):
        if len(axis.covered) > axis.length:
            x = x.take(place, axis.padded(x.like(axis.covered)).array)
    # The longest axis goes first, since that leaves the smallest tensor.
    first, *others = sorted(range(len(axes)), key=lambda i: -lengths[i])
    x = x.transpose((0, *(i + 1 for i in (first, *others)), x.rank - 1))
    y = product(axes[first].everywhere(positions[first]), x.merged(2, x.rank))
    for i in others:
        y = y.reshape((batch, points, lengths[i], y.shape[-1] // lengths[i]))
        y = (y * _as_column(axes[i].everywhere(positions[i]))).reduce("sum", [2])
    return y


@lowers("GridSample", domains=("", *MICROSOFT))
def grid_sample(call: Call) -> Tensor:
    """A run-time grid on a run-time image [has a limit](signals.md#gridsample)."""
    x = call[0]
    grid = call[1]
    radius = _RADII[call.choice("mode", "linear", _RADII)]
    padding = call.choice("padding_mode", "zeros", ("zeros", "border", "reflection"))
    align_corners = bool(call.attribute("align_corners", 0))
    batch, channels, *lengths = x.shape
    if not lengths or (grid.rank, grid.shape[0], grid.shape[-1]) != (x.rank, batch, len(lengths)):
        raise Unsupported(f"a grid of shape {list(grid.shape)} does not suit {list(x.shape)}")
    if x.is_integer and radius:
        raise Unsupported("it interpolates integers; cast them to float first")
    if radius == 2 and padding == "border" and len(lengths) != 2:
        raise Unsupported(
            "runtimes disagree on cubic interpolation beyond a border; use another padding_mode"
        )
    if any(t.is_constant and not np.isfinite(floats(t.array)).all() for t in (x, grid)):
        raise Unsupported("one of its constants is infinite")
    axes = [_SampledAxis(length, radius, padding, align_corners) for length in lengths]
    _check_size(math.prod(grid.shape))
    # A point lists its coordinates from the innermost axis to the outermost.
    points = _in_pixels(grid, np.array(lengths[::-1]), align_corners)
    points = (points if radius else points.round()).merged(1, grid.rank - 1)
    positions = [axis.limited(points.take(2, [x.rank - 3 - i])) for i, axis in enumerate(axes)]
    sample = _gathered if x.is_constant or grid.is_constant else _multiplied
    y = sample(x.move_axis(1, -1), axes, positions)
    return y.reshape((*grid.shape[:-1], channels)).move_axis(-1, 1).typed(x.dtype)


@lowers("AffineGrid")
def affine_grid(call: Call) -> Tensor:
    """With a constant size."""
    theta = call[0]
    batch, _, *lengths = call.constant(1, "size").tolist()
    align_corners = bool(call.attribute("align_corners", 0))
    rank = len(lengths)
    if theta.shape != (batch, rank, rank + 1):
        raise Unsupported(f"matrices of shape {list(theta.shape)} do not suit {rank} axes")
    if align_corners and 1 in lengths:
        raise Unsupported("runtimes disagree on an axis of one pixel; set align_corners=0")
    _check_size(math.prod(checked_shape((batch, *lengths, rank))))
    # A sum of scaled columns keeps the positions wide, where a layer would round its weights.
    columns = [theta.take(2, [k]).reshape((batch, *[1] * rank, rank)) for k in range(rank + 1)]
    grid = columns.pop()
    for later, (column, length) in enumerate(zip(columns, reversed(lengths))):
        coordinates = (2 * np.arange(length) + 1 - length) / (length - align_corners)
        grid = grid + column * coordinates.reshape(-1, *[1] * (later + 1))
    return grid
