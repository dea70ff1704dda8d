"""The ways to multiply inputs by weights and accumulate them, for a tile of pixels by channels.

A *pack* is the output channels that one multiplication serves: one, or up to three in a double.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import WORD_RANGE, Int, RunningTotal
from hwexport.kernels.codegen.ir import BasicType, Opcode, Ref
from hwexport.kernels.codegen.memory import AddressedMemory
from hwexport.kernels.problem import PackedFloat, ProblemShape
from hwexport.kernels.stages.pixels import Tap
from hwexport.kernels.storage import ByteForm


class WindowTerm(NamedTuple):
    """One cell of inputs under one tap of the window."""

    taps: Sequence[Tap]
    """The tap of each pixel."""
    inputs: Sequence[Index]
    """The input channels."""


class Products(ABC):
    """A *step* multiplies `terms` terms by the weights of one pack."""

    terms = 1
    per_step: int
    """The number of stored weights for one step."""

    @abstractmethod
    def arrange(self, weights: Array) -> Array:
        """Convert weights [..., channel, term, input] to their stored form [..., pack, weight]."""

    @contextmanager
    def partial_sums(
        self, emitter: ElementEmitter, sums: Sequence[Sequence[RunningTotal]]
    ) -> Iterator[None]:
        """Wraps the loop over the terms. After it, `sums[pixel][channel]` include its products."""
        self.emitter = emitter
        self.sums = sums
        yield

    @abstractmethod
    def accumulate(self, terms: Sequence[WindowTerm], packs: Mapping[int, "WeightSlice"]) -> None:
        """Add the products of one step for these packs. The last step may have fewer terms."""

    def add(self, pixel: int, pack: int, x: Int, factor: Int) -> None:
        """Add the product of two run-time integers."""
        self.sums[pixel][pack].accumulate(x, factor)

    def commit(self) -> None:
        """Store the accumulators. Call this at the end of the loop's body."""
        for pixel in self.sums:
            for total in pixel:
                total.commit()


class WeightSlice(NamedTuple):
    """The weights of one loop iteration, from element number `first` on.

    The iteration's words come in runs of `run`, which lie `pitch` words apart from `start` on.
    """

    origin: int
    start: Index
    run: int
    pitch: int
    first: int = 0

    def locate(self, i: int, bits: int) -> tuple[Index, int]:
        """The word that holds the slice's element `i`, and its lane in that word."""
        word, bit = divmod((self.first + i) * bits, 32)
        return self.start + (word // self.run * self.pitch + word % self.run), bit // bits


class PoolingProducts(Products):
    per_step = 0

    def arrange(self, weights: Array) -> Array:
        raise ValueError("a pool has no weights")

    def accumulate(self, terms: Sequence[WindowTerm], packs: Mapping[int, WeightSlice]) -> None:
        ((taps, inputs),) = terms
        for pack, (pixel, tap) in itertools.product(packs, zip(self.sums, taps)):
            pixel[pack].accumulate(tap.element(inputs[0]))


class IntegerProducts(Products):
    def __init__(
        self, cell_inputs: int, bits: int, weight_range: tuple[int, int] = (-1, 0)
    ) -> None:
        self.per_step = cell_inputs
        self.bits = bits
        self._bounds = Bounds.around(*weight_range, -1, 0)

    def arrange(self, weights: Array) -> Array:
        return weights.astype(f"<i{self.bits // 8}")

    def accumulate(self, terms: Sequence[WindowTerm], packs: Mapping[int, WeightSlice]) -> None:
        emitter = self.emitter
        ((taps, inputs),) = terms
        for (i, channel), (pack, weights) in itertools.product(enumerate(inputs), packs.items()):
            index, lane = weights.locate(i, self.bits)
            word = emitter.memory.load("weights", index, weights.origin)
            weight = emitter.unpack([word], self.bits, emitter.zero + lane, self._bounds)
            for pixel, tap in zip(self.sums, taps):
                pixel[pack].accumulate(tap.element(channel), weight)


class DotProducts(Products):
    """Packed dot products of four weights and four input bytes, which are all `signed` or not.

    The sums lack `form.offset` times the sum of the weights. Cells of one or two channels, as in a
    first layer, are packed together. Inputs of 16 bits are sorted into a word of low bytes and one
    of high bytes, each with a sum of its own.
    """

    per_step = 4

    def __init__(self, problem: ProblemShape, signed: bool) -> None:
        self.terms = problem.cells_per_dot
        self.form = ByteForm.of(problem.source, signed)
        self._signed = signed
        self._problem = problem

    def arrange(self, weights: Array) -> Array:
        if self._problem.input_bytes > 1:
            weights = weights.swapaxes(-1, -2)
        flat = weights.reshape(*weights.shape[:-2], -1).astype(np.int8)
        return np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, 4 - flat.shape[-1])])

    @contextmanager
    def partial_sums(
        self, emitter: ElementEmitter, sums: Sequence[Sequence[RunningTotal]]
    ) -> Iterator[None]:
        builder = emitter.builder
        self.emitter = emitter
        totals = [total for pixel in sums for total in pixel]
        self._channels = len(sums[0])
        self._parts = [
            [RunningTotal(builder, "sum", *WORD_RANGE) for _ in totals]
            for _ in range(self._problem.input_bytes)
        ]
        self.sums = self._parts
        yield
        for total, parts in zip(totals, zip(*self._parts)):
            for byte, part in enumerate(parts):
                total.accumulate(part.result(), Int.of(builder, 256) if byte else None)
            total.commit()

    def _input_words(self, cells: Sequence[Ref]) -> list[Ref]:
        """The operand of the dot product for each byte of an input."""
        builder = self.emitter.builder

        def merged(*parts: tuple[Ref, int, int]) -> Ref:
            """Each part is a word, the bits to shift it left by, and then the mask to keep."""
            fields = []
            for word, shift, mask in parts:
                opcode = Opcode.SHIFT_LEFT if shift > 0 else Opcode.SHIFT_RIGHT_UNSIGNED
                shifted = builder.bitwise(opcode, word, abs(shift))
                fields.append(builder.bitwise(Opcode.AND, shifted, mask))
            return reduce(partial(builder.compute, Opcode.OR), fields)

        if self._problem.input_bytes > 1:
            a = cells[0]
            b = cells[-1]
            even = 0x00FF00FF
            return [merged((a, 0, even), (b, 8, ~even)), merged((a, -8, even), (b, 0, ~even))]
        if len(cells) == 1:
            return list(cells)
        bits = 8 * self._problem.cell_inputs
        mask = (1 << bits) - 1
        return [merged(*((cell, i * bits, mask << i * bits) for i, cell in enumerate(cells)))]

    def accumulate(self, terms: Sequence[WindowTerm], packs: Mapping[int, WeightSlice]) -> None:
        builder = self.emitter.builder
        load = self.emitter.memory.load
        factors = {i: load("weights", x.locate(0, 8)[0], x.origin) for i, x in packs.items()}
        planes = [divmod(inputs[0], self._problem.source.lanes)[0] for _, inputs in terms]
        for pixel, taps in enumerate(zip(*(term.taps for term in terms))):
            cells = [tap.cell(plane, self.form.flip)[0] for tap, plane in zip(taps, planes)]
            for parts, word in zip(self._parts, self._input_words(cells)):
                for pack, weights in factors.items():
                    product = Int(builder, (builder.dot(weights, word, self._signed),), *WORD_RANGE)
                    parts[pixel * self._channels + pack].accumulate(product)


class FloatProducts(Products):
    """Exact integer sums in floats, which a CPU multiplies and adds several times as fast.

    An accumulator starts at 2^fraction, so that the bits of its fraction read as an integer. Each
    field is biased by half its range, so that it never borrows from the next. Every product and
    partial sum is an integer that the type holds exactly.
    """

    def __init__(self, cell_inputs: int, floats: PackedFloat) -> None:
        self.per_step = cell_inputs
        self.floats = floats
        self._type = BasicType.DOUBLE if floats.bits == 64 else BasicType.FLOAT
        self._pattern_type = BasicType.LONG if floats.bits == 64 else BasicType.WORD
        self._current: dict[tuple[int, int], Ref] = {}

    def arrange(self, weights: Array) -> Array:
        bits, fields = self.floats
        weights = weights[..., 0, :]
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

    def accumulate(self, terms: Sequence[WindowTerm], packs: Mapping[int, WeightSlice]) -> None:
        ((taps, inputs),) = terms
        memory = self.emitter.memory
        bits = self.floats.bits
        assert isinstance(memory, AddressedMemory)
        for (i, channel), (pack, weights) in itertools.product(enumerate(inputs), packs.items()):
            weight = memory.load_float(weights.locate(i, bits)[0], weights.origin, self._type)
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
