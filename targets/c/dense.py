"""Convolutions and matrix products as a tiled matrix multiplication.

A lane is an output channel. A register tile is a few vectors of channels in a few pixels: each step
broadcasts a word of each pixel's inputs, and multiplies it with a vector of packed weights. The
inputs under one row of the window are adjacent in memory, so no patch is ever copied.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array, Value
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import WORD_RANGE, Int, RunningTotal, fits_word
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.targets.c.bands import Band, BandedInput, padded_bounds, window_geometry
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.factors import Factors
from hwexport.targets.c.routine import Buffer, inner_sizes

_BAND_BYTES = 64 << 10
_CACHED_WEIGHT_BYTES = 16 << 10
"""More weights than this are not kept in the first cache while the pixels pass."""
_MOST_PIXELS = 14
_MOST_VECTORS = 8
_MOST_UNROLLED_PRODUCTS = 72
_LATENCY = 6
"""A step with fewer independent products than this waits for its accumulators."""
_EPILOGUE_COST = 3
_TILE_COST = 12


class RegisterTile(NamedTuple):
    height: int
    width: int
    vectors: int
    cost: float


@dataclass(frozen=True)
class Multiplication:
    """`geometry` is the window over a band, whose padding is part of the band.

    The packed weights are [group, block of channels, run, step, channel of the block, depth].
    """

    geometry: Geometry
    height: int
    """The rows of results in a band."""
    groups: int
    outputs: int
    """The channels of one group, with those of `fold` adjacent pixels counted as one pixel's."""
    factors: Factors
    fold: int = 1

    @property
    def columns(self) -> int:
        return self.geometry.out_width // self.fold

    @property
    def joins_taps(self) -> bool:
        return self.groups == 1 and self.geometry.x.dilation == 1

    @property
    def runs(self) -> tuple[int, int]:
        """The rows and the columns of the window's runs of adjacent inputs."""
        return self.geometry.y.kernel, 1 if self.joins_taps else self.geometry.x.kernel

    @property
    def run_steps(self) -> int:
        x = self.geometry.x
        taps = x.kernel + (self.fold - 1) * x.stride if self.joins_taps else 1
        return ceil_div(taps * self.geometry.channels // self.groups, self.factors.depth)

    @property
    def steps(self) -> int:
        return math.prod(self.runs) * self.run_steps

    def padded_outputs(self, cpu: Cpu) -> int:
        return ceil_div(self.outputs, cpu.lanes) * cpu.lanes

    @property
    def column_bytes(self) -> int:
        """The packed weights of one output channel."""
        return self.steps * self.factors.depth * self.factors.weight_type.itemsize

    def best_tile(self, cpu: Cpu, sums: Bounds) -> RegisterTile:
        """The cost counts products, or the loads where those take longer."""
        vectors = ceil_div(self.outputs, cpu.lanes)
        registers = cpu.registers
        if self.factors.splits_weights or not (self.factors.dot or fits_word(sums.min, sums.max)):
            registers //= 2
        tiles = []
        for height, width, count in itertools.product(
            range(1, min(self.height, _MOST_PIXELS) + 1),
            range(1, min(self.columns, _MOST_PIXELS) + 1),
            range(1, min(vectors, _MOST_VECTORS) + 1),
        ):
            pixels = height * width
            if pixels > _MOST_PIXELS or pixels * count + min(pixels, count) + 2 > registers:
                continue
            blocks = [count] * (vectors // count) + [vectors % count] * (vectors % count > 0)
            steps = (max(pixels * n, pixels + n, _LATENCY) + (pixels + 1.2 * n) / 4 for n in blocks)
            cost = self.steps * sum(steps) + _TILE_COST * len(blocks)
            cost += _EPILOGUE_COST * pixels * vectors
            cost *= self.groups * ceil_div(self.height, height) * ceil_div(self.columns, width)
            tiles.append(RegisterTile(height, width, count, cost))
        return min(tiles, key=lambda tile: tile.cost)


class DenseKernel:
    """Computes `sums` for bands, and stores the group's result.

    `starts` has a word for each packed channel, with which its sum begins.
    """

    def __init__(
        self,
        emitter: LaneEmitter,
        sums: Value,
        shape: Multiplication,
        tile: RegisterTile,
        weights: Buffer,
        starts: Buffer | None,
    ) -> None:
        self._emitter = emitter
        self._routine = emitter.routine
        self._sums = sums
        self._shape = shape
        self._tile = tile
        self._weights = weights
        self._starts = starts

    def _corners(self) -> Iterator[tuple[Index, Index]]:
        for top in self._routine.tiles(self._shape.height, self._tile.height):
            for left in self._routine.tiles(self._shape.columns, self._tile.width):
                yield top, left

    def write(self, band: Band) -> None:
        routine = self._routine
        shape = self._shape
        block = self._tile.vectors * routine.cpu.lanes
        with repeat(routine.builder, shape.groups) as group:
            if shape.outputs * shape.column_bytes > _CACHED_WEIGHT_BYTES:
                for first, count in routine.spans(shape.outputs, block):
                    for corner in self._corners():
                        self._write_tile(band, group, corner, first, count)
            else:
                for corner in self._corners():
                    for first, count in routine.spans(shape.outputs, block):
                        self._write_tile(band, group, corner, first, count)

    def _write_tile(
        self, band: Band, group: Index, corner: tuple[Index, Index], first: Index, count: int
    ) -> None:
        routine = self._routine
        shape = self._shape
        geometry = shape.geometry
        lanes = routine.cpu.lanes
        vectors = range(ceil_div(count, lanes))
        places = itertools.product(range(self._tile.height), range(self._tile.width))
        pixels = [(corner[0] + y, (corner[1] + x) * shape.fold) for y, x in places]
        packed = group * shape.padded_outputs(routine.cpu) + first
        columns = [routine.lane(lanes) + n * lanes for n in vectors]
        totals = {(p, n): self._total(packed + columns[n]) for p in pixels for n in vectors}
        order = list(totals)
        if len(pixels) < len(vectors):  # the more numerous operands are loaded as they are needed
            order = [(p, n) for n in vectors for p in pixels]
        inputs = geometry.channels // shape.groups
        for sums, steps in self._steps([totals[place] for place in order]):
            for ky, kx, k in steps:
                step = (ky * shape.runs[1] + kx) * shape.run_steps + k
                weights = packed * shape.steps + step * (len(vectors) * lanes)
                for ((y, x), n), parts in zip(order, sums):
                    row = y * geometry.y.stride + ky * geometry.y.dilation
                    column = x * geometry.x.stride + kx * geometry.x.dilation
                    at = row * band.pitch + column * geometry.channels + group * inputs
                    at += k * (band.step or shape.factors.depth)
                    self._multiply(parts, band.pixels, at, weights + columns[n])
            for part in itertools.chain(*sums):
                part.commit()
        for ((y, x), n), total in totals.items():
            row = band.first_row + y * geometry.out_width + x
            used = min(count - n * lanes, lanes)
            channel = group * shape.outputs + first + n * lanes + routine.lane(used)
            self._emitter.provide(self._sums, row, channel, total.result())
            self._emitter.store_result(row, channel)

    def _steps(
        self, totals: Sequence[RunningTotal]
    ) -> Iterator[tuple[list[list[RunningTotal]], list[tuple[Index, ...]]]]:
        """The sums that stand for each total, and steps: a run's row, its column, and a place."""
        routine = self._routine
        factors = self._shape.factors
        counts = *self._shape.runs, self._shape.run_steps
        scales = [1, 256][: 1 + factors.splits_weights]
        most = _MOST_UNROLLED_PRODUCTS // (len(totals) * len(scales)) if factors.dot else 1
        if not factors.safe_steps:
            for steps in routine.nest(counts, most):
                yield [[total] for total in totals], steps
            return
        sizes = inner_sizes(counts, factors.safe_steps)
        for (outer,) in routine.nest([n // size for n, size in zip(counts, sizes)], 1):
            sums = [
                [RunningTotal(routine.builder, "sum", *WORD_RANGE) for _ in scales] for _ in totals
            ]
            for steps in routine.nest(sizes, most):
                yield sums, [tuple(a * n + b for a, n, b in zip(outer, sizes, x)) for x in steps]
            for total, parts in zip(totals, sums):
                for part, scale in zip(parts, scales):
                    total.accumulate(part.result() * scale)
                total.commit()

    def _total(self, column: Index) -> RunningTotal:
        start: Int | None = None
        if self._starts:
            dtype = self._shape.factors.start_type
            start = self._routine.read(
                self._starts, column, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max
            )
        bounds = self._sums.bounds
        return RunningTotal(self._routine.builder, "sum", bounds.min, bounds.max, start)

    def _bytes_of(self, halves: Ref) -> list[Ref]:
        """The unsigned low byte and the signed high byte of each half, as halves."""
        builder = self._routine.builder
        upper = builder.bitwise(Opcode.SHIFT_RIGHT_SIGNED, halves, 8)
        lower = builder.bitwise(Opcode.SHIFT_LEFT, halves, 16)
        lower = builder.bitwise(Opcode.SHIFT_RIGHT_SIGNED, lower, 8)
        upper = builder.bitwise(Opcode.AND, upper, 0xFFFF0000)
        lower = builder.bitwise(Opcode.SHIFT_RIGHT_UNSIGNED, lower, 16)
        return [
            builder.bitwise(Opcode.AND, halves, 0x00FF00FF),
            builder.compute(Opcode.OR, upper, lower),
        ]

    def _multiply(
        self, sums: Sequence[RunningTotal], pixels: Buffer, at: Index, column: Index
    ) -> None:
        routine = self._routine
        factors = self._shape.factors
        if dot := factors.dot:
            inputs = routine.read_word(pixels + at * dot.inputs.itemsize)
            weights = self._weights + column * (dot.depth * dot.weights.itemsize)
            word = routine.read_word(weights, dot.weight_kind)
            for total, part in zip(
                sums, self._bytes_of(word) if factors.splits_weights else [word]
            ):
                total.apply(dot.function, inputs, part)
            return
        x = factors.inputs
        w = factors.weights
        sums[0].accumulate(
            routine.read(pixels, at, x.dtype, x.min, x.max),
            routine.read(self._weights, column, w.dtype, w.min, w.max),
        )


def _merged(weights: Array, groups: int, count: int) -> Array:
    """The weights if each `count` small groups are one, so as to fill a vector: block diagonal."""
    outputs, taps, _ = weights.shape
    is_own = np.eye(count, dtype=bool)[np.arange(outputs) // (outputs // groups) % count]
    return np.where(is_own[:, None, :, None], weights[:, :, None], 0).reshape(outputs, taps, -1)


def _folded(weights: Array, geometry: Geometry, fold: int) -> Array:
    """The weights of a wider window, which gives the results of adjacent pixels as channels."""
    outputs, _, inputs = weights.shape
    x = geometry.x
    taps = weights.reshape(outputs, geometry.y.kernel, x.kernel, inputs)
    shifts = [(n * x.stride, (fold - 1 - n) * x.stride) for n in range(fold)]
    return np.concatenate([np.pad(taps, ((0, 0), (0, 0), pads, (0, 0))) for pads in shifts])


def _packed(
    weights: Array, shape: Multiplication, cpu: Cpu, tile: RegisterTile
) -> tuple[Array, Array]:
    """The weights in the order in which they are read, and the sum of each packed channel's."""
    depth = shape.factors.depth
    runs = weights.reshape(shape.groups, shape.outputs, math.prod(shape.runs), -1)
    more_outputs = shape.padded_outputs(cpu) - shape.outputs
    pads = (0, 0), (0, more_outputs), (0, 0), (0, -runs.shape[3] % depth)
    steps = np.pad(runs.astype(shape.factors.weight_type), pads)
    steps = steps.reshape(shape.groups, -1, shape.steps, depth)
    size = tile.vectors * cpu.lanes
    blocks = (steps[:, n : n + size].swapaxes(1, 2) for n in range(0, steps.shape[1], size))
    packed = np.concatenate([block.reshape(shape.groups, -1) for block in blocks], 1)
    return packed, steps.sum((2, 3), np.int64)


def write_convolution(emitter: LaneEmitter) -> None:
    routine = emitter.routine
    cpu = routine.cpu
    node = emitter.group.window
    assert node and isinstance(node.op, Conv)
    op = node.op
    x = emitter.group.source
    sums = node.output
    geometry = window_geometry(Geometry.of(op.window, node.inputs[0].shape))
    bounds = padded_bounds(x, geometry, int(op.pad_value))
    factors = Factors.choose(cpu, bounds, Bounds.of(*op.weight_range), sums)
    source = BandedInput(x, geometry, int(op.pad_value), factors.input_type, factors.offset)
    height = source.height(routine, _BAND_BYTES)
    plain = Multiplication(geometry, height, op.groups, sums.channels // op.groups, factors)
    shapes = [plain]
    if plain.joins_taps and sums.channels % cpu.lanes and emitter.can_fold:
        folds = (n for n in divisors(geometry.out_width) if 1 < n <= cpu.lanes)
        shapes += (replace(plain, outputs=n * sums.channels, fold=n) for n in folds)
    merges = (n for n in divisors(op.groups)[1:] if n * plain.outputs <= cpu.lanes)
    shapes += (replace(plain, groups=op.groups // n, outputs=n * plain.outputs) for n in merges)
    tiles = [(shape.best_tile(cpu, sums.bounds), shape) for shape in shapes]
    tile, shape = min(tiles, key=lambda pair: pair[0].cost)
    emitter.is_folded = shape.fold > 1
    merged = _merged(op.weights, op.groups, op.groups // shape.groups)
    packed, totals = _packed(_folded(merged, geometry, shape.fold), shape, cpu, tile)
    weights = routine.constant(packed, (node, "weights") if op.parameters else None)
    starts = None
    if factors.offset:
        words = (totals * factors.offset).astype(factors.start_type)
        starts = routine.constant(words, (node, "starts") if op.parameters else None)
    kernel = DenseKernel(emitter, sums, shape, tile, weights, starts)
    for band in source.bands(routine, height):
        kernel.write(band)
