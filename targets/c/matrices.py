"""The product of two run-time matrices: the second is packed as a convolution's weights are."""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.ir.ops.movement import Transpose
from hwexport.ir.ops.reductions import MatMul
from hwexport.ir.ops.window import Geometry, WindowAxis
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import WORD_RANGE, Int, RunningTotal, fits_word, select
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.groups import view_source
from hwexport.targets.c.bands import Band
from hwexport.targets.c.dense import DenseKernel, Multiplication
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.factors import Factors
from hwexport.targets.c.routine import Buffer

_MOST_UNPACKED_ROWS = 3
_COLUMNS = 4


def write_matmul(emitter: LaneEmitter) -> None:
    node = emitter.group.matmul
    assert node and isinstance(node.op, MatMul)
    rows, terms = node.inputs[0].shape[-2:]
    lanes = emitter.routine.cpu.lanes
    is_thin = node.op.transposed and rows <= _MOST_UNPACKED_ROWS and terms >= lanes
    is_narrow = all(fits_word(x.bounds.min, x.bounds.max) for x in (*node.inputs, node.output))
    if is_thin and is_narrow:
        _write_row_products(emitter)
    else:
        MatrixKernel(emitter).write()


def _write_row_products(emitter: LaneEmitter) -> None:
    """Few rows would not repay the packing, so the lanes run along the rows of both operands."""
    node = emitter.group.matmul
    assert node
    routine = emitter.routine
    builder = routine.builder
    lanes = routine.cpu.lanes
    a, b = node.inputs
    y = node.output
    sums = routine.scratch(4 * y.channels)
    with repeat(builder, y.rows // y.shape[-2]) as batch, repeat(builder, y.shape[-2]) as m:
        row = batch * y.shape[-2] + m
        for first, count in routine.spans(y.channels, _COLUMNS):
            totals = [RunningTotal(builder, "sum", *WORD_RANGE) for _ in range(count)]
            for start, used in routine.spans(a.channels, lanes):
                k = start + routine.lane(used)
                left = emitter.at(a, row, k)
                if used < lanes:
                    left = select(routine.lane(lanes).value().less(used), left, Int.of(builder, 0))
                for n, total in enumerate(totals):
                    total.accumulate(left, emitter.at(b, batch * y.channels + first + n, k))
                    total.commit()
            for n, total in enumerate(totals):
                word = total.result().low
                if lanes > 1:
                    word = builder.emit(Opcode.ACROSS_LANES, word, attribute="sum")
                routine.write_word(sums + (first + n) * 4, word)
        for channel in routine.vectors(y.channels):
            element = routine.read(sums, channel, np.dtype("<i4"), y.bounds.min, y.bounds.max)
            emitter.provide(y, row, channel, element)
            emitter.store_result(row, channel)


class MatrixKernel:
    def __init__(self, emitter: LaneEmitter) -> None:
        node = emitter.group.matmul
        assert node and isinstance(node.op, MatMul)
        self._emitter = emitter
        self._routine = routine = emitter.routine
        self._transposed = node.op.transposed
        self._a, self._b = node.inputs
        self._sums = sums = node.output
        self._rows, self._terms = self._a.shape[-2:]
        bounds = self._a.bounds.overall, self._b.bounds.overall
        factors = Factors.choose(routine.cpu, *bounds, sums, offsets_wide_sums=False)
        geometry = Geometry(1, self._rows, 1, self._terms, WindowAxis(), WindowAxis())
        self._shape = shape = Multiplication(geometry, self._rows, 1, sums.channels, factors)
        self._tile = shape.best_tile(routine.cpu, sums.bounds)
        outputs = shape.padded_outputs(routine.cpu)
        self._weights = routine.scratch(outputs * shape.column_bytes)
        self._starts = routine.scratch(4 * outputs) if factors.offset else None

    def write(self) -> None:
        kernel = DenseKernel(
            self._emitter, self._sums, self._shape, self._tile, self._weights, self._starts
        )
        with repeat(self._routine.builder, math.prod(self._sums.shape[:-2])) as batch:
            self._pack(batch)
            kernel.write(
                self._turned(batch) or Band(self._left(batch), self._terms, batch * self._rows)
            )

    def _stored(self, x: Value, itemsize: int) -> Buffer | None:
        """The tensor, if it lies in memory as it is, with elements of this size."""
        source = view_source(self._emitter.group.graph, x)
        is_stored = source in self._emitter.group.reads and x.bounds.dtype.itemsize == itemsize
        return self._routine.tensor(source) if is_stored else None

    def _turned(self, batch: Index) -> Band | None:
        """A first operand that is a transpose is packed as the second is, which needs no gather."""
        routine = self._routine
        factors = self._shape.factors
        node = self._emitter.group.graph.producers.get(self._a)
        *outer, rows, terms = range(len(self._a.shape))
        is_turned = (
            node and isinstance(node.op, Transpose) and node.op.axes == (*outer, terms, rows)
        )
        if not (node and is_turned and factors.dot):
            return None
        words = routine.scratch(4 * self._shape.steps * self._rows)
        for k, count in routine.spans(self._terms, factors.depth):
            for row in routine.vectors(self._rows):
                first = batch * self._terms + k
                elements = (self._emitter.at(node.inputs[0], first + i, row) for i in range(count))
                word = self._joined([x + -factors.offset for x in elements], 32 // factors.depth)
                routine.write_word(words + k * (4 // factors.depth * self._rows) + row * 4, word)
        return Band(words, factors.depth, batch * self._rows, factors.depth * self._rows)

    def _joined(self, terms: Sequence[Int], bits: int) -> Ref:
        builder = self._routine.builder
        word = builder.constant(0)
        for i, term in enumerate(terms):
            field = builder.bitwise(Opcode.AND, term.low, (1 << bits) - 1)
            moved = builder.bitwise(Opcode.SHIFT_LEFT, field, i * bits)
            word = builder.compute(Opcode.OR, word, moved)
        return word

    def _left(self, batch: Index) -> Buffer:
        routine = self._routine
        factors = self._shape.factors
        dtype = factors.input_type
        size = self._rows * self._terms * dtype.itemsize
        if not factors.offset and (stored := self._stored(self._a, dtype.itemsize)):
            return stored + batch * size
        copy = routine.scratch(size)
        with repeat(routine.builder, self._rows) as row:
            for k in routine.vectors(self._terms):
                element = self._emitter.at(self._a, batch * self._rows + row, k)
                routine.write(copy, row * self._terms + k, dtype, element + -factors.offset)
        return copy

    def _position(self, batch: Index, k: Index, column: Index) -> tuple[Index, Index]:
        if self._transposed:
            return batch * self._sums.channels + column, k
        return batch * self._terms + k, column

    def _word(self, batch: Index, k: Index, count: int, column: Index) -> Ref:
        """`count` terms of each column, side by side."""
        builder = self._routine.builder
        size = self._shape.factors.weight_type.itemsize
        bits = 8 * size
        if self._transposed and (stored := self._stored(self._b, size)):
            row, _ = self._position(batch, k, column)
            word = self._routine.read_word(stored + (row * self._terms + k) * size)
            return builder.bitwise(Opcode.AND, word, (1 << count * bits) - 1)
        positions = (self._position(batch, k + i, column) for i in range(count))
        return self._joined([self._emitter.at(self._b, *at) for at in positions], bits)

    def _pack(self, batch: Index) -> None:
        routine = self._routine
        lanes = routine.cpu.lanes
        for first, count in routine.spans(self._shape.outputs, self._tile.vectors * lanes):
            width = ceil_div(count, lanes) * lanes
            for start, used in routine.spans(count, lanes):
                place = first * self._shape.steps + start + routine.lane(lanes)
                self._pack_columns(batch, first + start, used, place, width)

    def _pack_columns(
        self, batch: Index, first: Index, used: int, place: Index, width: int
    ) -> None:
        """One vector of columns. Its words lie `width` apart, from `place` on."""
        routine = self._routine
        builder = routine.builder
        factors = self._shape.factors
        column = first + routine.lane(used)
        dot = factors.dot
        if dot is None:
            with repeat(builder, self._terms) as k:
                element = self._emitter.at(self._b, *self._position(batch, k, column))
                routine.write(self._weights, place + k * width, factors.weight_type, element)
            return
        size = dot.depth * dot.weights.itemsize
        for k, count in routine.spans(self._terms, dot.depth):
            at = self._weights + (place + divmod(k, dot.depth)[0] * width) * size
            routine.write_word(at, self._word(batch, k, count, column), f"i{8 * size}")
        if self._starts:
            ones = int(np.ones(dot.depth, dot.inputs).view("<u4")[0])
            total = RunningTotal(builder, "sum", *WORD_RANGE)
            with repeat(builder, self._shape.steps) as step:
                word = routine.read_word(
                    self._weights + (place + step * width) * size, dot.weight_kind
                )
                total.apply(dot.function, builder.constant(ones), word)
                total.commit()
            start = builder.bitwise(Opcode.MULTIPLY, total.result().low, factors.offset)
            routine.write_word(self._starts + (first + routine.lane(routine.cpu.lanes)) * 4, start)
