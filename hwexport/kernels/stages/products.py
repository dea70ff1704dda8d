"""The ways to multiply inputs by weights and add them up, for a tile of pixels by channels.

A unit is the one to three channels that one multiplication serves.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int, RunningTotal
from hwexport.kernels.codegen.ir import Basic, Opcode
from hwexport.kernels.codegen.memory import AddressedMemory
from hwexport.kernels.problem import Floats
from hwexport.kernels.stages.pixels import Tap


class Products(ABC):
    per_cell: int
    """The stored weights that go with one cell of inputs and one unit."""

    @abstractmethod
    def arrange(self, weights: Array) -> Array:
        """Weights [..., channel, input of a cell] as they are stored: [..., unit, `per_cell`]."""

    @contextmanager
    def round(self, code: Elements, sums: Sequence[Sequence[RunningTotal]]) -> Iterator[None]:
        """When the block ends, its products are in the sums, which are [pixel][channel]."""
        self.code = code
        self.sums = sums
        yield

    @abstractmethod
    def take(
        self, taps: Sequence[Tap], inputs: Sequence[Index], unit: int, weights: "Weights"
    ) -> None:
        """Add a cell's products. `inputs` are its channels, and each pixel has a tap."""

    def add(self, pixel: int, unit: int, x: Int, factor: Int) -> None:
        """Add a product of two run-time numbers."""
        self.sums[pixel][unit].take(x, factor)

    def commit(self) -> None:
        """Call this at the end of the loop's body."""
        for pixel in self.sums:
            for total in pixel:
                total.commit()


class Weights:
    """Those of a pass, from element `first` on. Its words lie `pitch` apart from `start`."""

    def __init__(self, start: Index, pitch: int, first: int) -> None:
        self.start = start
        self.pitch = pitch
        self.first = first

    def locate(self, i: int, bits: int) -> tuple[Index, int]:
        """The word of an element, and its lane in that."""
        word, bit = divmod((self.first + i) * bits, 32)
        return self.start + word * self.pitch, bit // bits


class PoolingProducts(Products):
    per_cell = 0

    def arrange(self, weights: Array) -> Array:
        raise ValueError("a pool has no weights")

    def take(
        self, taps: Sequence[Tap], inputs: Sequence[Index], unit: int, weights: Weights
    ) -> None:
        for pixel, tap in zip(self.sums, taps):
            pixel[unit].take(tap.element(inputs[0]))


class IntegerProducts(Products):
    def __init__(self, cell_inputs: int, bits: int) -> None:
        self.per_cell = cell_inputs
        self.bits = bits

    def arrange(self, weights: Array) -> Array:
        self._bounds = Bounds.around(weights.min(), weights.max(), -1)
        return weights.astype(f"<i{self.bits // 8}")

    def take(
        self, taps: Sequence[Tap], inputs: Sequence[Index], unit: int, weights: Weights
    ) -> None:
        code = self.code
        for i, channel in enumerate(inputs):
            index, lane = weights.locate(i, self.bits)
            word = code.memory.load("weights", index)
            weight = code.unpack([word], self.bits, code.zero + lane, self._bounds)
            for pixel, tap in zip(self.sums, taps):
                pixel[unit].take(tap.element(channel), weight)


class DotProducts(Products):
    per_cell = 4

    def arrange(self, weights: Array) -> Array:
        spare = [(0, 0)] * (weights.ndim - 1) + [(0, 4 - weights.shape[-1])]
        return np.pad(weights, spare).astype(np.int8)

    def take(
        self, taps: Sequence[Tap], inputs: Sequence[Index], unit: int, weights: Weights
    ) -> None:
        m = self.code.builder
        word = self.code.memory.load("weights", weights.locate(0, 8)[0])
        for pixel, tap in zip(self.sums, taps):
            (cell,) = tap.cell(divmod(inputs[0], 4)[0])
            term = m.dot(word, cell, tap.source.bounds.signed)
            pixel[unit].take(Int(m, (term,), -(1 << 17), 1 << 17))


class FloatProducts(Products):
    """A CPU multiplies and adds floats several times as fast as integers.

    A sum starts at 2^fraction plus half the range of each field, so the bits of its fraction are
    the fields. Every product and partial sum is an integer that the type holds exactly.
    """

    def __init__(self, cell_inputs: int, floats: Floats) -> None:
        self.per_cell = cell_inputs
        self.floats = floats
        self._type = Basic.DOUBLE if floats.bits == 64 else Basic.FLOAT
        self._pattern_type = Basic.LONG if floats.bits == 64 else Basic.WORD
        self._current: dict[tuple[int, int], int] = {}

    def arrange(self, weights: Array) -> Array:
        bits, fields = self.floats
        packed = np.zeros_like(weights[..., ::fields, :], f"<f{bits // 8}")
        for field in range(fields):
            packed += weights[..., field::fields, :] * 2.0 ** (field * self.floats.width)
        return packed

    @contextmanager
    def round(self, code: Elements, sums: Sequence[Sequence[RunningTotal]]) -> Iterator[None]:
        m = code.builder
        (bits, fields) = self.floats
        width = self.floats.width
        self.code = code
        self.sums = sums
        middle = sum(1 << width * (field + 1) - 1 for field in range(fields))
        pattern = np.array((1 << self.floats.fraction) + middle, f"f{bits // 8}")
        start = m.constant(int(pattern.view(f"u{bits // 8}")), self._type)
        units = range(len(sums[0]) // fields)
        self._variables = {
            (p, unit): m.variable(start, self._type) for p in range(len(sums)) for unit in units
        }
        yield
        for (p, unit), variable in self._variables.items():
            whole = m.emit(Opcode.BITCAST, m.load(variable, self._type), type=self._pattern_type)
            for field in range(fields):
                sums[p][unit * fields + field].take(self._field(whole, field))
        super().commit()

    def _field(self, whole: int, field: int) -> Int:
        m = self.code.builder
        bits = self.floats.bits
        width = self.floats.width

        def part(at: int, count: int) -> int:
            word = m.compute(
                Opcode.SHIFT_RIGHT_UNSIGNED, whole, m.constant(at), type=self._pattern_type
            )
            word = m.compute(Opcode.RESIZE, word) if bits > 32 else word
            return m.compute(Opcode.AND, word, m.constant((1 << count) - 1))

        words = (part(field * width, width),) if width < 32 else (part(0, 32), part(32, width - 32))
        return Int(m, words, 0, (1 << width) - 1) - (1 << width - 1)

    def take(
        self, taps: Sequence[Tap], inputs: Sequence[Index], unit: int, weights: Weights
    ) -> None:
        memory = self.code.memory
        bits = self.floats.bits
        assert isinstance(memory, AddressedMemory)
        for i, channel in enumerate(inputs):
            weight = memory.load_float(weights.locate(i, bits)[0], self._type)
            for p, tap in enumerate(taps):
                self._accumulate(p, unit, tap.element(channel), weight)

    def add(self, pixel: int, unit: int, x: Int, factor: Int) -> None:
        self._accumulate(pixel, unit, x, self._converted(factor))

    def _converted(self, x: Int) -> int:
        return self.code.builder.compute(Opcode.TO_FLOAT, x.low, type=self._type)

    def _accumulate(self, pixel: int, unit: int, x: Int, factor: int) -> None:
        m = self.code.builder
        key = (pixel, unit)
        real = self._converted(x)
        total = self._current.get(key) or m.load(self._variables[key], self._type)
        self._current[key] = m.compute(Opcode.FMA, real, factor, total, type=self._type)

    def commit(self) -> None:
        for key, total in self._current.items():
            self.code.builder.store(self._variables[key], total)
        self._current = {}
