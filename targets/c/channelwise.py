"""Pools and depthwise convolutions, in which each lane has inputs of its own."""

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, fits_word
from hwexport.targets.c.bands import Band, BandedInput, padded_bounds, window_geometry
from hwexport.targets.c.emitter import LaneEmitter

_BAND_BYTES = 16 << 10
_MOST_UNROLLED = 25
_HALF = Bounds.of(-(1 << 15), (1 << 15) - 1)


class ChannelwiseKernel:
    """A tile is a vector of channels in a few adjacent pixels, which share their loads."""

    def __init__(self, emitter: LaneEmitter) -> None:
        group = emitter.group
        assert group.window and isinstance(group.window.op, Conv | Pool)
        self._emitter = emitter
        self._routine = routine = emitter.routine
        self._node = group.window
        self._op = op = group.window.op
        x = group.source
        y = self._node.output
        geometry = Geometry.of(op.window, self._node.inputs[0].shape)
        self._geometry = geometry = window_geometry(geometry)
        self._bounds = padded_bounds(x, geometry, int(op.pad_value))
        self._input = BandedInput(x, geometry, int(op.pad_value), self._bounds.dtype)
        keeps_order = geometry.x.stride == 1
        self._fold = emitter.fold(geometry.out_width, routine.cpu.lanes) if keeps_order else 1
        self._intrinsic = None
        if isinstance(op, Conv):
            self._weight_bounds = Bounds.of(*op.weight_range)
            narrow = _HALF.holds(self._bounds) and _HALF.holds(self._weight_bounds)
            if narrow and fits_word(y.bounds.min, y.bounds.max):
                self._intrinsic = routine.cpu.lane_product
            weights = np.tile(op.weights.transpose(1, 2, 0), self._fold)
            self._weight_type = self._weight_bounds.dtype
            if self._intrinsic:  # the upper half is zero, whatever the input has there
                self._weight_type = np.dtype("<i4")
                weights = weights.astype("<i4") & 0xFFFF
            key = (self._node, "weights") if op.parameters else None
            self._weights = routine.constant(weights.astype(self._weight_type), key)

    def write(self) -> None:
        routine = self._routine
        geometry = self._geometry
        height = self._input.height(routine, _BAND_BYTES)
        columns = geometry.out_width // self._fold
        most = routine.cpu.registers // 4
        width = min(
            range(1, min(most, columns) + 1), key=lambda n: ceil_div(columns, n) * (n + 1.5)
        )
        for band in self._input.bands(routine, height):
            for channel in routine.vectors(self._node.output.channels * self._fold):
                with repeat(routine.builder, height) as y:
                    for left in routine.tiles(columns, width):
                        xs = [(left + i) * self._fold for i in range(width)]
                        self._tile(band, y, xs, channel)

    def _tile(self, band: Band, y: Index, xs: list[Index], channel: Index) -> None:
        routine = self._routine
        builder = routine.builder
        geometry = self._geometry
        sums = self._node.output
        kind = self._op.kind if isinstance(self._op, Pool) else "sum"
        totals = [RunningTotal(builder, kind, sums.bounds.min, sums.bounds.max) for _ in xs]
        bounds = self._bounds
        counts = geometry.y.kernel, geometry.x.kernel
        for taps in routine.nest(counts, _MOST_UNROLLED):
            for ky, kx in taps:
                weight = self._weight(ky * geometry.x.kernel + kx, channel)
                row = (y * geometry.y.stride + ky * geometry.y.dilation) * band.pitch
                for x, total in zip(xs, totals):
                    column = x * geometry.x.stride + kx * geometry.x.dilation
                    at = row + column * geometry.channels + channel
                    element = routine.read(band.pixels, at, bounds.dtype, bounds.min, bounds.max)
                    if weight and self._intrinsic:
                        total.apply(self._intrinsic, element.low, weight.low)
                    else:
                        total.accumulate(element, weight)
            for total in totals:
                total.commit()
        for x, total in zip(xs, totals):
            row = band.first_row + y * geometry.out_width + x
            self._emitter.provide(sums, row, channel, total.result())
            self._emitter.store_result(row, channel)

    def _weight(self, tap: Index, channel: Index) -> Int | None:
        if isinstance(self._op, Pool):
            return None
        at = tap * (self._node.output.channels * self._fold) + channel
        bounds = self._weight_bounds
        return self._routine.read(self._weights, at, self._weight_type, bounds.min, bounds.max)
