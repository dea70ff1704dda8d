"""Depthwise convolutions of bytes, with the dot products that other convolutions use.

Four vectors of channels are loaded as one, for each of four taps in a row of the window. Their
bytes are then interleaved, so that each lane has the taps of one channel. A tile is a column of
results, which share those words.
"""

import itertools

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Ref
from hwexport.targets.c.bands import Band, BandedInput, padded_bounds
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.factors import Factors

_DEPTH = 4
_BAND_BYTES = 24 << 10
_MOST_ROWS = 8
_MOST_TAPS = 49
_MOST_PRODUCTS = 30
"""For each vector of a tile."""


class DepthwiseKernel:
    def __init__(self, emitter: LaneEmitter, geometry: Geometry, factors: Factors) -> None:
        node = emitter.group.window
        assert node and isinstance(node.op, Conv) and factors.dot
        self._emitter = emitter
        self._routine = routine = emitter.routine
        self._geometry = geometry
        self._dot = factors.dot.function
        self._sums = node.output
        op = node.op
        self._input = BandedInput(
            emitter.group.source, geometry, int(op.pad_value), factors.input_type, factors.offset
        )
        is_dense = geometry.x.stride == 1
        self._fold = emitter.fold(geometry.out_width, _DEPTH * routine.cpu.lanes) if is_dense else 1
        self._words = ceil_div(geometry.x.kernel, _DEPTH)
        taps = op.weights.reshape(-1, geometry.y.kernel, geometry.x.kernel).astype("i1")
        taps = np.pad(np.tile(taps, (self._fold, 1, 1)), ((0, 0), (0, 0), (0, -taps.shape[2] % 4)))
        packed = taps.reshape(len(taps), -1, _DEPTH).swapaxes(0, 1)
        self._weights = routine.constant(packed, (node, "weights") if op.parameters else None)
        self._starts = None
        if factors.offset:
            starts = (taps.sum((1, 2), np.int64) * factors.offset).astype("<i4")
            self._starts = routine.constant(starts, (node, "starts") if op.parameters else None)

    @staticmethod
    def of(emitter: LaneEmitter) -> "DepthwiseKernel | None":
        """None where it does not apply, or would leave most lanes idle."""
        node = emitter.group.window
        cpu = emitter.routine.cpu
        if not (node and isinstance(node.op, Conv) and cpu.interleaves):
            return None
        op = node.op
        geometry = Geometry.of(op.window, node.inputs[0].shape)
        bounds = padded_bounds(emitter.group.source, geometry, int(op.pad_value))
        factors = Factors.choose(cpu, bounds, Bounds.of(*op.weight_range), node.output)
        can_fold = geometry.x.stride == 1 and emitter.can_fold
        run = geometry.channels * (geometry.out_width if can_fold else 1)
        is_worthwhile = run >= 2 * cpu.lanes and geometry.x.kernel > 1
        if is_worthwhile and factors.depth == _DEPTH and not factors.safe_steps:
            return (
                DepthwiseKernel(emitter, geometry, factors) if geometry.taps <= _MOST_TAPS else None
            )
        return None

    def write(self) -> None:
        routine = self._routine
        geometry = self._geometry
        y = geometry.y
        row_bytes = (geometry.width + geometry.x.span) * geometry.channels * y.stride
        height = self._input.height(routine, max(_BAND_BYTES, _MOST_ROWS * row_bytes))
        most = min(_MOST_ROWS, height, max(_MOST_PRODUCTS // (y.kernel * self._words), 1))
        rows = min(range(1, most + 1), key=lambda n: ceil_div(height, n) * (2 * n + y.kernel))
        length = geometry.channels * self._fold
        for band in self._input.bands(routine, height):
            for top in routine.tiles(height, rows):
                with repeat(routine.builder, geometry.out_width // self._fold) as x:
                    for first, count in routine.spans(length, _DEPTH * routine.cpu.lanes):
                        for row in range(rows):
                            self._write_row(band, top + row, x * self._fold, first, count)

    def _taps(self, band: Band, row: Index, column: Index, word: int, first: Index) -> list[Ref]:
        """A tap past the window's end has a weight of zero, so it repeats the last."""
        x = self._geometry.x
        start = (
            band.pixels + row * band.pitch + first + self._routine.lane(self._routine.cpu.lanes) * 4
        )
        taps = (min(word * _DEPTH + n, x.kernel - 1) for n in range(_DEPTH))
        columns = (column * x.stride + kx * x.dilation for kx in taps)
        return [self._routine.read_word(start + at * self._geometry.channels) for at in columns]

    def _write_row(self, band: Band, y: Index, x: Index, first: Index, count: int) -> None:
        """The builder merges the loads and the interleaving that the row before has done."""
        routine = self._routine
        geometry = self._geometry
        lanes = routine.cpu.lanes
        bounds = self._sums.bounds
        row = band.first_row + y * geometry.out_width + x
        for n in range(ceil_div(count, lanes)):
            channel = first + n * lanes + routine.lane(min(count - n * lanes, lanes))
            total = routine.builder.constant(0)
            if self._starts:
                total = routine.read_word(self._starts + channel * 4)
            steps = itertools.product(range(geometry.y.kernel), range(self._words))
            for step, (ky, word) in enumerate(steps):
                source = y * geometry.y.stride + ky * geometry.y.dilation
                inputs = routine.intrinsic(
                    f"interleave_{n}", *self._taps(band, source, x, word, first)
                )
                at = channel + step * geometry.channels * self._fold
                total = routine.intrinsic(
                    self._dot, total, inputs, routine.read_word(self._weights + at * 4)
                )
            sums = Int(routine.builder, (total,), bounds.min, bounds.max)
            self._emitter.provide(self._sums, row, channel, sums)
            self._emitter.store_result(row, channel)
