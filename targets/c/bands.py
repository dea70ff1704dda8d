"""Gives a window its input in bands of rows, so that no tap needs to test for the padding.

Where the input is padded, or a dot product wants another type, each band is first copied to scratch
memory, in which it stays in the cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.ir.ops.window import Geometry, WindowAxis, is_padded
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.ir import Opcode
from hwexport.targets.c.routine import Buffer, DType, Routine

_SCALAR_BAND_BYTES = 1 << 12
"""Scalar code may be for a microcontroller, whose memory is scarcer than its time."""


class Band(NamedTuple):
    pixels: Buffer
    """The padded input, from the first tap of the band's first result."""
    pitch: int
    """The elements from one row of it to the next."""
    first_row: Index
    """The first result, as a row of the result's tensor."""
    step: int | None = None
    """The elements from one step of a run to the next, unless they are adjacent."""


def window_geometry(geometry: Geometry) -> Geometry:
    """A window that takes each pixel once, and alone, sees all images as one column of pixels."""
    if geometry.y != WindowAxis() or geometry.x != WindowAxis():
        return geometry
    return Geometry(1, geometry.pixels, 1, geometry.channels, geometry.y, geometry.x)


def padded_bounds(x: Value, geometry: Geometry, pad_value: int) -> Bounds:
    padding = [pad_value] if is_padded((geometry.y, geometry.x)) else []
    return Bounds.around(x.bounds.min, x.bounds.max, *padding)


class BandedInput:
    """The bands hold `x - offset`, as `dtype`."""

    def __init__(
        self, x: Value, geometry: Geometry, pad_value: int, dtype: DType, offset: int = 0
    ) -> None:
        self._x = x
        self._geometry = geometry
        self._pad_value = pad_value
        self._dtype = dtype
        self._offset = offset
        self._converts = offset != 0 or dtype.itemsize != x.bounds.dtype.itemsize
        self.is_copied = self._converts or is_padded((geometry.y, geometry.x))
        self._pitch = (geometry.x.before + geometry.width + geometry.x.after) * geometry.channels

    def height(self, routine: Routine, most_bytes: int) -> int:
        """The rows of results in a band."""
        geometry = self._geometry
        if routine.cpu.lanes == 1 and self.is_copied:
            most_bytes = _SCALAR_BAND_BYTES
        row_bytes = self._pitch * self._dtype.itemsize * geometry.y.stride
        most = max(most_bytes // row_bytes, 2)
        even = ceil_div(geometry.out_height, ceil_div(geometry.out_height, most))
        exact = (n for n in range(even, even // 2, -1) if geometry.out_height % n == 0)
        return next(exact, even)

    def bands(self, routine: Routine, height: int) -> Iterator[Band]:
        geometry = self._geometry
        y = geometry.y
        row_bytes = geometry.width * geometry.channels * self._x.bounds.dtype.itemsize
        with repeat(routine.builder, geometry.images) as image:
            source = routine.tensor(self._x) + image * (geometry.height * row_bytes)
            for top in routine.tiles(geometry.out_height, height):
                first_row = (image * geometry.out_height + top) * geometry.out_width
                if self.is_copied:
                    count = (height - 1) * y.stride + y.span
                    pixels = self._copy(routine, source, top * y.stride + -y.before, count)
                else:
                    pixels = source + top * (y.stride * row_bytes)
                yield Band(pixels, self._pitch, first_row)

    def _copy(self, routine: Routine, image: Buffer, top: Index, count: int) -> Buffer:
        geometry = self._geometry
        builder = routine.builder
        dtype = self._dtype
        bounds = self._x.bounds
        length = geometry.width * geometry.channels
        pixels = routine.scratch(count * self._pitch * dtype.itemsize)
        padding = self._pad_value - self._offset
        before = geometry.x.before * geometry.channels
        if not is_padded((geometry.y, geometry.x)):  # the rows are one run
            self._copy_run(
                routine, pixels, image + top * (length * bounds.dtype.itemsize), length * count
            )
            return pixels
        with repeat(builder, count) as i:
            row = top + i
            to = pixels + i * (self._pitch * dtype.itemsize)
            inside = row.inside(geometry.height)
            with builder.when(inside):
                source = image + row.clamped(0, geometry.height - 1) * (
                    length * bounds.dtype.itemsize
                )
                routine.fill(to, before, dtype, padding)
                self._copy_run(routine, to + before * dtype.itemsize, source, length)
                after = to + (before + length) * dtype.itemsize
                routine.fill(after, self._pitch - before - length, dtype, padding)
            if inside:
                last = builder.constant(geometry.height - 1)
                with builder.when(builder.condition(Opcode.LESS_UNSIGNED, last, row.value().low)):
                    routine.fill(to, self._pitch, dtype, padding)
        return pixels

    def _copy_run(self, routine: Routine, to: Buffer, source: Buffer, count: int) -> None:
        bounds = self._x.bounds
        if not self._converts:
            routine.copy(to, source, count * self._dtype.itemsize)
            return
        for i in routine.vectors(count):
            element = routine.read(source, i, bounds.dtype, bounds.min, bounds.max)
            routine.write(to, i, self._dtype, element + -self._offset)
