"""The sliding window of convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Shape, checked_shape


@dataclass(frozen=True)
class WindowAxis:
    """A sliding window along one axis. `before` and `after` are the lengths of the padding."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1

    def taps(self, length: int) -> Array:
        """The input index of each tap, as [position, tap]. Padding has indices out of range."""
        starts = np.arange(self.positions(length)) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


Window = tuple[WindowAxis, ...]
"""One entry for each of the zero, one or two spatial axes just before the channels."""


def is_padded(window: Window) -> bool:
    return any(axis.before or axis.after for axis in window)


def windowed_shape(window: Window, shape: Shape) -> Shape:
    """The shape of the window's positions over a tensor, without the channel axis."""
    if len(window) > 2 or len(shape) <= len(window):
        raise IRError(f"a window of {len(window)} axes does not suit shape {list(shape)}")
    if any(min(s.kernel, s.stride, s.dilation) < 1 or min(s.before, s.after) < 0 for s in window):
        raise IRError("kernels, strides and dilations must be positive, and pads not negative")
    batch = shape[: -len(window) - 1]
    lengths = shape[-len(window) - 1 : -1]
    positions = tuple(axis.positions(n) for axis, n in zip(window, lengths))
    if any(n < 1 for n in positions):
        raise IRError(f"the window is larger than the padded input of size {list(lengths)}")
    checked_shape((*batch, *(n + s.before + s.after for s, n in zip(window, lengths)), shape[-1]))
    return (*batch, *positions)


@dataclass(frozen=True)
class Geometry:
    """A window and its input in one canonical form: a 2-D window over a stack of images."""

    images: int
    height: int
    width: int
    channels: int
    y: WindowAxis
    x: WindowAxis

    @staticmethod
    def of(window: Window, shape: Shape) -> Geometry:
        y, x = (WindowAxis(), WindowAxis(), *window)[-2:]
        height, width = (1, 1, *shape[-len(window) - 1 : -1])[-2:]
        return Geometry(math.prod(shape[: -len(window) - 1]), height, width, shape[-1], y, x)

    @property
    def out_height(self) -> int:
        return self.y.positions(self.height)

    @property
    def out_width(self) -> int:
        return self.x.positions(self.width)

    @property
    def pixels(self) -> int:
        return self.images * self.out_height * self.out_width

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    def _windows(self, samples: Array, pad_value: float) -> Array:
        """A view as [image, y, x, kernel y, kernel x, channel]."""
        y = self.y
        x = self.x
        images = samples.reshape(-1, self.height, self.width, self.channels)
        if is_padded((y, x)):
            pads = (0, 0), (y.before, y.after), (x.before, x.after), (0, 0)
            images = np.pad(images, pads, constant_values=pad_value)
        spans = np.lib.stride_tricks.sliding_window_view(images, (y.span, x.span), (1, 2))
        windows = spans[:, :: y.stride, :: x.stride, :, :: y.dilation, :: x.dilation]
        return np.asarray(windows.transpose(0, 1, 2, 4, 5, 3))

    def views(self, samples: Array, pad_value: float) -> Iterator[Array]:
        """What each tap sees, as [image, y, x, channel], in the kernel's row-major order."""
        windows = self._windows(samples, pad_value)
        for ky, kx in np.ndindex(self.y.kernel, self.x.kernel):
            yield windows[:, :, :, ky, kx]

    def patches(self, samples: Array, pad_value: float, groups: int) -> Array:
        """The inputs of each result, as [group, result, tap and input] (im2col)."""
        windows = self._windows(samples, pad_value)
        grouped = np.moveaxis(windows.reshape(*windows.shape[:-1], groups, -1), -2, 0)
        columns = self.taps * self.channels // groups
        return np.ascontiguousarray(grouped).reshape(groups, -1, columns)
