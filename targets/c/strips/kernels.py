"""Kernels that compute one line of a layer. `include/cortex_m4.h` and `portable.h` serve them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import is_padded
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import WORD_RANGE, Int, RunningTotal, fits_word, select
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.stages.general import row_invariants
from hwexport.targets.c.bands import padded_bounds
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.routine import Buffer, Routine, kind_of
from hwexport.targets.c.strips.lines import MOST_PIXELS, LineLayer
from hwexport.targets.c.strips.rings import RingEmitter

_WORD = np.dtype("<i4")
_HALF = np.dtype("<i2")
_UNROLLED_STEPS = 4
"""As in `hw_multiply_N`."""
_MOST_UNROLLED_TAPS = 25
_MOST_UNROLLED_COPIES = 16
_UNROLLED_CELLS = 4
_BY_HALVES = [0, 2, 1, 3]
"""The order in which `hw_even_*` and `hw_odd_*` leave four bytes."""


def _fits(bits: int, lo: int, hi: int) -> bool:
    return -(1 << bits - 1) <= lo and hi < 1 << bits - 1


def _each(builder: KernelBuilder, count: int, unrolled: int) -> Iterator[Index]:
    """A loop, with up to `unrolled` iterations written out in its body."""
    size = max(n for n in divisors(count) if n <= unrolled)
    with repeat(builder, count // size) as block:
        yield from (block * size + n for n in range(size))


def _both_halves(number: int) -> int:
    return (number & 0xFFFF) * 0x10001


class LineKernel(ABC):
    def __init__(self, layer: LineLayer) -> None:
        self.layer = layer
        self.working_bytes = 0

    @abstractmethod
    def write(self, emitter: RingEmitter, line: Index, working: Buffer) -> None:
        """Compute and store this line of the result."""


class PointwiseLine(LineKernel):
    def write(self, emitter: RingEmitter, line: Index, working: Buffer) -> None:
        group = self.layer.group
        with repeat(emitter.builder, self.layer.width) as column:
            row = line * self.layer.width + column
            for value in row_invariants(group):
                emitter.at(value, row, emitter.zero)
            for channel in emitter.channel_vectors(group.result.channels):
                emitter.store_result(row, channel)


class SourceLine(NamedTuple):
    """The operand's line under one row of the window."""

    start: Buffer
    inside: Ref | None
    """False in the padding, where `start` is the nearest line."""


class WindowLine(LineKernel):
    def __init__(self, layer: LineLayer, cpu: Cpu) -> None:
        super().__init__(layer)
        assert layer.group.window
        self.by_halves = bool(cpu.products)
        """Whether an instruction works on both halves of a word."""
        self.node = layer.group.window
        assert isinstance(self.node.op, Conv | Pool)
        self.geometry = layer.geometry
        self.source = layer.group.source
        self.dtype = self.source.bounds.dtype
        self.pad_value = int(self.node.op.pad_value)
        self.padded = padded_bounds(self.source, self.geometry, self.pad_value)

    def source_line(self, emitter: RingEmitter, line: Index, ky: Index) -> SourceLine:
        geometry = self.geometry
        image, y = divmod(line, geometry.out_height)
        y = y * geometry.y.stride + ky * geometry.y.dilation + -geometry.y.before
        nearest = image * geometry.height + y.clamped(0, geometry.height - 1)
        start = emitter.address(self.source, nearest * (geometry.width * geometry.channels))
        return SourceLine(start, y.inside(geometry.height))

    def source_column(self, column: Index, kx: Index) -> Index:
        x = self.geometry.x
        return column * x.stride + kx * x.dilation + -x.before

    def parameter(self, emitter: RingEmitter, array: Array, role: str) -> Buffer:
        """A constant that is derived from the weights."""
        key = (self.node, role) if self.node.op.parameters else None
        return emitter.routine.constant(array, key)

    def correction(self, emitter: RingEmitter, offset: int, channel: Index) -> Int:
        """What a sum lacks because `offset` was taken from every input, modulo 2^32."""
        if not offset:
            return Int.of(emitter.builder, 0)
        assert isinstance(self.node.op, Conv)
        words = (self.node.op.weights.sum((1, 2), np.int64) * offset).astype(_WORD)
        corrections = self.parameter(emitter, words, "corrections")
        return emitter.routine.read(corrections, channel, _WORD, *WORD_RANGE)

    def finish(self, emitter: RingEmitter, row: Index, channel: Index, total: Int) -> None:
        emitter.provide(self.node.output, row, channel, total)
        emitter.store_result(row, channel)


class ChannelLine(WindowLine):
    """A pool, or a convolution whose outputs each read one channel, an element at a time."""

    def write(self, emitter: RingEmitter, line: Index, working: Buffer) -> None:
        builder = emitter.builder
        geometry = self.geometry
        op = self.node.op
        sums = self.node.output
        kind = op.kind if isinstance(op, Pool) else "sum"
        copies = sums.channels // geometry.channels
        with repeat(builder, self.layer.width) as column, repeat(builder, geometry.channels) as c:
            with repeat(builder, copies) as copy:
                channel = c * copies + copy
                total = RunningTotal(builder, kind, sums.bounds.min, sums.bounds.max)
                with repeat(builder, geometry.y.kernel) as ky:
                    source = self.source_line(emitter, line, ky)
                    with repeat(builder, geometry.x.kernel) as kx:
                        x = self._input(emitter, source, self.source_column(column, kx), c)
                        tap = (channel * geometry.y.kernel + ky) * geometry.x.kernel + kx
                        total.accumulate(x, self._weight(emitter, tap))
                        total.commit()
                self.finish(emitter, line * self.layer.width + column, channel, total.result())

    def _input(self, emitter: RingEmitter, source: SourceLine, column: Index, c: Index) -> Int:
        width = self.geometry.width
        bounds = self.source.bounds
        index = column.clamped(0, width - 1) * self.geometry.channels + c
        x = emitter.routine.read(source.start, index, self.dtype, bounds.min, bounds.max)
        inside = emitter.builder.both(source.inside, column.inside(width))
        return select(inside, x, x.coerce(self.pad_value)) if inside else x

    def _weight(self, emitter: RingEmitter, index: Index) -> Int | None:
        op = self.node.op
        if not isinstance(op, Conv):
            return None
        dtype = Bounds.of(*op.weight_range).dtype
        weights = self.parameter(emitter, op.weights.astype(dtype), "weights")
        return emitter.routine.read(weights, index, dtype, *op.weight_range)


class DepthwiseLine(WindowLine):
    """Four channels of bytes at a time.

    Widening takes the padding's value from each input at no cost, so padded taps are just skipped.
    """

    def serves(self, op: Conv) -> bool:
        channels = self.geometry.channels
        sums = self.node.output
        is_depthwise = op.groups == channels == sums.channels and channels % 4 == 0
        is_narrow = _fits(16, *op.weight_range) and _fits(15, self.padded.min, self.padded.max)
        is_small = self.dtype.itemsize == 1 and self.geometry.taps <= _MOST_UNROLLED_TAPS
        return (
            is_depthwise and is_narrow and is_small and fits_word(sums.bounds.min, sums.bounds.max)
        )

    def write(self, emitter: RingEmitter, line: Index, working: Buffer) -> None:
        builder = emitter.builder
        routine = emitter.routine
        geometry = self.geometry
        op = self.node.op
        assert isinstance(op, Conv)
        bounds = self.node.output.bounds
        offset = self.pad_value * is_padded(op.window)
        packed = op.weights.reshape(-1, 4, geometry.taps)[:, _BY_HALVES].swapaxes(1, 2)
        weights = self.parameter(emitter, packed.astype(_HALF), "weights")
        multiply = self._multiply_halves if self.by_halves else self._multiply_each
        rows = [self.source_line(emitter, line, emitter.zero + n) for n in range(geometry.y.kernel)]
        taps = [emitter.zero + n for n in range(geometry.x.kernel)]
        with repeat(builder, self.layer.width) as column:
            columns = [self.source_column(column, kx) for kx in taps]
            conditions = [x.inside(geometry.width) for x in columns]
            with repeat(builder, geometry.channels // 4) as quad:
                channels = [quad * 4 + n for n in range(4)]
                starts = [self.correction(emitter, offset, channel) for channel in channels]
                totals = [RunningTotal(builder, "sum", bounds.min, bounds.max, x) for x in starts]
                for ky, row in enumerate(rows):
                    with builder.when(row.inside):
                        for kx, (x, inside) in enumerate(zip(columns, conditions)):
                            tap = quad * geometry.taps + (ky * geometry.x.kernel + kx)
                            with builder.when(inside):
                                inputs = row.start + x * geometry.channels + quad * 4
                                multiply(routine, totals, inputs, offset, weights + tap * 8)
                                for total in totals:
                                    total.commit()
                for channel, total in zip(channels, totals):
                    self.finish(emitter, line * self.layer.width + column, channel, total.result())

    def _multiply_halves(
        self, routine: Routine, totals: list[RunningTotal], x: Buffer, offset: int, w: Buffer
    ) -> None:
        word = routine.read_word(x)
        addend = routine.builder.constant(_both_halves(-offset))
        for n, part in enumerate(("even", "odd")):
            inputs = routine.intrinsic(f"{part}_{kind_of(self.dtype)}", addend, word)
            factors = routine.read_word(w + 4 * n)
            totals[n].apply("mla_low", inputs, factors)
            totals[n + 2].apply("mla_high", inputs, factors)

    def _multiply_each(
        self, routine: Routine, totals: list[RunningTotal], x: Buffer, offset: int, w: Buffer
    ) -> None:
        for n, total in enumerate(totals):
            word = routine.read_word(x + n, kind_of(self.dtype))
            factor = routine.read_word(w + 2 * _BY_HALVES[n], "i16")
            total.apply("mla", routine.builder.bitwise(Opcode.ADD, word, -offset), factor)


class PatchLine(WindowLine):
    """A convolution with bytes for weights (partial im2col).

    The inputs of up to three pixels are gathered as 16-bit patches, a shared function multiplies
    those with all weights, and the epilogue reads its sums.
    """

    def __init__(self, layer: LineLayer, cpu: Cpu, op: Conv) -> None:
        super().__init__(layer, cpu)
        self._op = op
        self._outputs = len(op.weights) // op.groups
        self._inputs = op.weights.shape[2]
        is_plain = _fits(16, self.padded.min, self.padded.max)
        self._offset = 0 if is_plain else self.padded.min + (1 << 15)
        per_word = 4 // self.dtype.itemsize
        by_words = self.by_halves and is_plain and per_word > 1 and self._inputs % per_word == 0
        self._cell = per_word if by_words else 1
        """The inputs that one load brings."""
        self._row_steps = ceil_div(self.geometry.x.kernel * self._inputs, 2)
        steps = self.geometry.y.kernel * self._row_steps
        self._steps = ceil_div(steps, _UNROLLED_STEPS) * _UNROLLED_STEPS
        self._pairs = ceil_div(self._outputs, 2)
        self._pixels = 2 if layer.width == 4 else min(layer.width, MOST_PIXELS)
        self.working_bytes = 4 * self._pixels * (self._steps + 2 * self._pairs)

    def serves(self) -> bool:
        sums = self.node.output.bounds
        inputs = self.padded.min - self._offset, self.padded.max - self._offset
        is_narrow = _fits(8, *self._op.weight_range) and _fits(16, *inputs)
        return is_narrow and fits_word(sums.min, sums.max) and self.dtype.itemsize <= 4

    def _packed(self) -> Array:
        """In the order that `hw_multiply_N` states, for each group."""
        groups = self._op.groups
        weights = self._op.weights.astype(np.int8)
        if self._cell == 4:
            weights = weights.reshape(-1, 4)[:, _BY_HALVES]
        rows = weights.reshape(groups, self._outputs, self.geometry.y.kernel, -1)
        rows = np.pad(rows, ((0, 0), (0, self._outputs % 2), (0, 0), (0, rows.shape[3] % 2)))
        flat = rows.reshape(groups, self._pairs, 2, -1)
        flat = np.pad(flat, ((0, 0), (0, 0), (0, 0), (0, 2 * self._steps - flat.shape[3])))
        return flat.swapaxes(2, 3) if self.by_halves else flat

    def write(self, emitter: RingEmitter, line: Index, working: Buffer) -> None:
        builder = emitter.builder
        routine = emitter.routine
        bounds = self.node.output.bounds
        weights = self.parameter(emitter, self._packed(), "weights")
        sums = working + 4 * self._pixels * self._steps
        for first, pixels in routine.spans(self.layer.width, self._pixels):
            with builder.scope(), repeat(builder, self._op.groups) as group:
                with builder.scope(), repeat(builder, self.geometry.y.kernel) as ky:
                    source = self.source_line(emitter, line, ky)
                    source = source._replace(
                        start=source.start + group * (self._inputs * self.dtype.itemsize)
                    )
                    with repeat(builder, pixels) as pixel:
                        pitch = 4 * pixels if self.by_halves else 4
                        patch = working + pixel * (4 if self.by_halves else 4 * self._steps)
                        patch += ky * (self._row_steps * pitch)
                        self._gather(emitter, source, first + pixel, patch, pitch)
                own = weights + group * (4 * self._pairs * self._steps)
                routine.call(f"multiply_{pixels}", (sums, working, own), (self._steps, self._pairs))
                with repeat(builder, self._outputs) as output:
                    channel = group * self._outputs + output
                    correction = self.correction(emitter, self._offset, channel)
                    for n in range(pixels):
                        word = routine.read_word(sums + (output * pixels + n) * 4)
                        word = (
                            builder.compute(Opcode.ADD, word, correction.low)
                            if self._offset
                            else word
                        )
                        total = Int(builder, (word,), bounds.min, bounds.max)
                        self.finish(emitter, line * self.layer.width + first + n, channel, total)

    def _gather(
        self, emitter: RingEmitter, source: SourceLine, column: Index, patch: Buffer, pitch: int
    ) -> None:
        """One row of one pixel's window. `pitch` is the bytes from one step to the next."""
        builder = emitter.builder
        routine = emitter.routine
        geometry = self.geometry
        cells = self._inputs // self._cell
        padding = builder.constant(_both_halves(self.pad_value - self._offset))
        kind = "i32" if self._cell > 1 else "i16"

        def places(first: Index) -> list[Buffer]:
            if not self.by_halves:
                return [patch + first * 2]
            step, half = divmod(first, 2)
            return [patch + (step + n) * pitch + half * 2 for n in range(ceil_div(self._cell, 2))]

        is_short = self._cell == 1 and geometry.x.kernel * cells <= _MOST_UNROLLED_COPIES
        unrolled = cells if is_short else _UNROLLED_CELLS
        for kx in _each(builder, geometry.x.kernel, _MOST_UNROLLED_COPIES if is_short else 1):
            x = self.source_column(column, kx)
            inside = builder.both(source.inside, x.inside(geometry.width))
            with builder.when(inside):
                for cell in _each(builder, cells, unrolled):
                    index = x * geometry.channels + cell * self._cell
                    words = self._widened(emitter, source.start + index * self.dtype.itemsize)
                    for at, word in zip(places(kx * self._inputs + cell * self._cell), words):
                        routine.write_word(at, word, kind)
            if inside:
                with _unless(builder, inside):
                    for cell in _each(builder, cells, unrolled):
                        for at in places(kx * self._inputs + cell * self._cell):
                            routine.write_word(at, padding, kind)

    def _widened(self, emitter: RingEmitter, at: Buffer) -> list[Ref]:
        builder = emitter.builder
        routine = emitter.routine
        kind = kind_of(self.dtype)
        if self._cell == 1:
            word = routine.read_word(at, kind)
            return [builder.bitwise(Opcode.ADD, word, -self._offset)]
        word = routine.read_word(at)
        if self._cell == 2:
            return [word]
        zero = builder.constant(0)
        return [routine.intrinsic(f"{part}_{kind}", zero, word) for part in ("even", "odd")]


@contextmanager
def _unless(builder: KernelBuilder, condition: Ref) -> Iterator[None]:
    with builder.when(builder.condition(Opcode.EQUAL, condition, builder.constant(0))):
        yield


def line_kernel(layer: LineLayer, cpu: Cpu) -> LineKernel | None:
    """None for a convolution that the general kernels compute, as one of wide numbers."""
    if not layer.group.window:
        return PointwiseLine(layer)
    op = layer.group.window.op
    if not isinstance(op, Conv):
        return ChannelLine(layer, cpu)
    if (depthwise := DepthwiseLine(layer, cpu)).serves(op):
        return depthwise
    if op.weights.shape[2] == 1 and len(op.weights) < 4 * op.groups:
        return ChannelLine(layer, cpu)
    patches = PatchLine(layer, cpu, op)
    is_worthwhile = patches.by_halves or layer.lines * layer.width > 1
    return patches if is_worthwhile and patches.serves() else None
