"""The ways to multiply inputs by weights and accumulate them, for a tile of pixels by channels.

A *pack* is the output channels that one multiplication serves: one, or up to three in a double.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int, RunningTotal
from hwexport.kernels.codegen.ir import BasicType, Opcode, Ref
from hwexport.kernels.codegen.memory import AddressedMemory
from hwexport.kernels.problem import PackedFloat
from hwexport.kernels.stages.pixels import Tap


class Products(ABC):
    per_cell: int
    """The number of stored weights for one cell of inputs and one pack."""

    @abstractmethod
    def arrange(self, weights: Array) -> Array:
        """Convert weights [..., channel, input of a cell] to their stored form [..., pack,
        `per_cell`].
        """

    @contextmanager
    def partial_sums(
        self, emitter: ElementEmitter, sums: Sequence[Sequence[RunningTotal]]
    ) -> Iterator[None]:
        """Wraps the loop over the terms. After it, `sums[pixel][channel]` include its products."""
        self.emitter = emitter
        self.sums = sums
        yield

    @abstractmethod
    def accumulate(
        self, taps: Sequence[Tap], inputs: Sequence[Index], pack: int, weights: "WeightSlice"
    ) -> None:
        """Add the products of one input cell, whose channels are `inputs`. Each pixel has a tap."""

    def add(self, pixel: int, pack: int, x: Int, factor: Int) -> None:
        """Add the product of two run-time integers."""
        self.sums[pixel][pack].accumulate(x, factor)

    def commit(self) -> None:
        """Store the accumulators. Call this at the end of the loop's body."""
        for pixel in self.sums:
            for total in pixel:
                total.commit()


class WeightSlice:
    """The weights of one loop iteration, from element number `first` on.

    The iteration's words lie `pitch` apart, from the word `start`.
    """

    def __init__(self, start: Index, pitch: int, first: int) -> None:
        self.start = start
        self.pitch = pitch
        self.first = first

    def locate(self, i: int, bits: int) -> tuple[Index, int]:
        """The word that holds the slice's element `i`, and its lane in that word."""
        word, bit = divmod((self.first + i) * bits, 32)
        return self.start + word * self.pitch, bit // bits


class PoolingProducts(Products):
    per_cell = 0

    def arrange(self, weights: Array) -> Array:
        raise ValueError("a pool has no weights")

    def accumulate(
        self, taps: Sequence[Tap], inputs: Sequence[Index], pack: int, weights: WeightSlice
    ) -> None:
        for pixel, tap in zip(self.sums, taps):
            pixel[pack].accumulate(tap.element(inputs[0]))


class IntegerProducts(Products):
    def __init__(self, cell_inputs: int, bits: int) -> None:
        self.per_cell = cell_inputs
        self.bits = bits

    def arrange(self, weights: Array) -> Array:
        self._bounds = Bounds.around(weights.min(), weights.max(), -1)
        return weights.astype(f"<i{self.bits // 8}")

    def accumulate(
        self, taps: Sequence[Tap], inputs: Sequence[Index], pack: int, weights: WeightSlice
    ) -> None:
        emitter = self.emitter
        for i, channel in enumerate(inputs):
            index, lane = weights.locate(i, self.bits)
            word = emitter.memory.load("weights", index)
            weight = emitter.unpack([word], self.bits, emitter.zero + lane, self._bounds)
            for pixel, tap in zip(self.sums, taps):
                pixel[pack].accumulate(tap.element(channel), weight)


class DotProducts(Products):
    per_cell = 4

    def arrange(self, weights: Array) -> Array:
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, 4 - weights.shape[-1])]
        return np.pad(weights, padding).astype(np.int8)

    def accumulate(
        self, taps: Sequence[Tap], inputs: Sequence[Index], pack: int, weights: WeightSlice
    ) -> None:
        builder = self.emitter.builder
        word = self.emitter.memory.load("weights", weights.locate(0, 8)[0])
        for pixel, tap in zip(self.sums, taps):
            (cell,) = tap.cell(divmod(inputs[0], 4)[0])
            term = builder.dot(word, cell, tap.source.bounds.signed)
            pixel[pack].accumulate(Int(builder, (term,), -(1 << 17), 1 << 17))


class FloatProducts(Products):
    """Exact integer sums in floats, which a CPU multiplies and adds several times as fast.

    An accumulator starts at 2^fraction, so that the bits of its fraction read as an integer. Each
    field is biased by half its range, so that it never borrows from the next. Every product and
    partial sum is an integer that the type holds exactly.
    """

    def __init__(self, cell_inputs: int, floats: PackedFloat) -> None:
        self.per_cell = cell_inputs
        self.floats = floats
        self._type = BasicType.DOUBLE if floats.bits == 64 else BasicType.FLOAT
        self._pattern_type = BasicType.LONG if floats.bits == 64 else BasicType.WORD
        self._current: dict[tuple[int, int], Ref] = {}

    def arrange(self, weights: Array) -> Array:
        bits, fields = self.floats
        packed = np.zeros_like(weights[..., ::fields, :], f"<f{bits // 8}")
        for field in range(fields):
            packed += weights[..., field::fields, :] * 2.0 ** (field * self.floats.width)
        return packed

    @contextmanager
    def partial_sums(
        self, emitter: ElementEmitter, sums: Sequence[Sequence[RunningTotal]]
    ) -> Iterator[None]:
        builder = emitter.builder
        bits, fields = self.floats
        width = self.floats.width
        self.emitter = emitter
        self.sums = sums
        midpoints = sum(1 << width * (field + 1) - 1 for field in range(fields))
        pattern = np.array((1 << self.floats.fraction) + midpoints, f"f{bits // 8}")
        start = builder.constant(int(pattern.view(f"u{bits // 8}")), self._type)
        packs = range(len(sums[0]) // fields)
        self._variables = {
            (p, pack): builder.variable(start, self._type)
            for p in range(len(sums))
            for pack in packs
        }
        yield
        for (p, pack), variable in self._variables.items():
            pattern_bits = builder.emit(
                Opcode.BITCAST, builder.load(variable, self._type), type=self._pattern_type
            )
            for field in range(fields):
                sums[p][pack * fields + field].accumulate(self._field(pattern_bits, field))
        super().commit()

    def _field(self, pattern_bits: Ref, field: int) -> Int:
        """One channel's sum, from the bits of an accumulator."""
        builder = self.emitter.builder
        bits = self.floats.bits
        width = self.floats.width

        def part(at: int, count: int) -> Ref:
            word = builder.compute(
                Opcode.SHIFT_RIGHT_UNSIGNED,
                pattern_bits,
                builder.constant(at),
                type=self._pattern_type,
            )
            word = builder.compute(Opcode.RESIZE, word) if bits > 32 else word
            return builder.compute(Opcode.AND, word, builder.constant((1 << count) - 1))

        words = (part(field * width, width),) if width < 32 else (part(0, 32), part(32, width - 32))
        return Int(builder, words, 0, (1 << width) - 1) - (1 << width - 1)

    def accumulate(
        self, taps: Sequence[Tap], inputs: Sequence[Index], pack: int, weights: WeightSlice
    ) -> None:
        memory = self.emitter.memory
        bits = self.floats.bits
        assert isinstance(memory, AddressedMemory)
        for i, channel in enumerate(inputs):
            weight = memory.load_float(weights.locate(i, bits)[0], self._type)
            for p, tap in enumerate(taps):
                self._accumulate(p, pack, tap.element(channel), weight)

    def add(self, pixel: int, pack: int, x: Int, factor: Int) -> None:
        self._accumulate(pixel, pack, x, self._converted(factor))

    def _converted(self, x: Int) -> Ref:
        return self.emitter.builder.compute(Opcode.TO_FLOAT, x.low, type=self._type)

    def _accumulate(self, pixel: int, pack: int, x: Int, factor: Ref) -> None:
        builder = self.emitter.builder
        key = (pixel, pack)
        converted = self._converted(x)
        total = self._current.get(key) or builder.load(self._variables[key], self._type)
        self._current[key] = builder.compute(Opcode.FMA, converted, factor, total, type=self._type)

    def commit(self) -> None:
        for key, total in self._current.items():
            self.emitter.builder.store(self._variables[key], total)
        self._current = {}
