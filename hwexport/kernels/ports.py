"""Two kernels that convert between an application's array and a port's codes in the arena.

`pack_kernel` quantizes, transposes and packs an input, and `unpack_kernel` undoes all that for an
output. They serve every port: a host fixes their `PortArguments` when it compiles them, and a
driver folds what is then constant. They do no arithmetic on real numbers. The host tabulates the
port's own rounding instead, so the bits are the same on any device.

Binding 0 is the array, binding 1 holds the codes, and binding 2 is the table.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.ir import (
    BasicType,
    BindingSlot,
    Instruction,
    Kernel,
    Opcode,
    Pointer,
    Ref,
    Statement,
)

WORKGROUP_SIZE = 128
GRID_WIDTH = 1 << 15
"""The workgroups in a row of the grid, if it has several rows. An invocation writes one word."""
MAX_AXES = 5
MAX_LEVEL_BITS = 16
_LANES = 4
_LOWEST = 1 << 31
_ARRAY, _CODES, _TABLE = range(3)


class ConversionMethod(IntEnum):
    COPY = 0
    """The elements are integers, and equal to their codes. An input saturates."""
    LOOK_UP = 1
    """The table has a code for each bit pattern of an input, or an element for each output code."""
    SEARCH = 2
    """For a float32 input. Entry i of the table is the least key with the code `least + i`."""


class PortArguments(NamedTuple):
    """The kernels' first arguments, a word each. `MAX_AXES` sizes follow, and as many strides.

    Those map an index on the side that is written to one on the side that is read. The axis that
    varies fastest comes first. Codes are indexed as [row, channel].
    """

    method: int
    words: int
    """The number to write."""
    element_bits: int
    element_signed: int
    origin: int
    """The index to read for index 0."""
    code_bits: int
    code_signed: int
    first_word: int
    """Where the codes start in their binding."""
    rows: int
    channels: int
    interleaved: int
    least: int
    greatest: int
    levels: int
    """The entries of one table. For a search it is a power of two."""
    tables: int
    table_stride: int
    """The code at index i uses the table `i / table_stride % tables`."""


@dataclass(frozen=True)
class _Word:
    """A run-time word whose operators emit unsigned arithmetic."""

    builder: KernelBuilder
    ref: Ref

    def of(self, x: "_Word | int") -> Ref:
        return x.ref if isinstance(x, _Word) else self.builder.constant(x)

    def apply(self, opcode: Opcode, other: "_Word | int") -> "_Word":
        return _Word(self.builder, self.builder.compute(opcode, self.ref, self.of(other)))

    def test(self, opcode: Opcode, other: "_Word | int") -> Ref:
        return self.builder.condition(opcode, self.ref, self.of(other))

    def unless(self, condition: Ref, other: "_Word | int") -> "_Word":
        chosen = self.builder.compute(Opcode.SELECT, condition, self.of(other), self.ref)
        return _Word(self.builder, chosen)

    def equals(self, other: "_Word | int") -> Ref:
        return self.test(Opcode.EQUAL, other)

    def __lt__(self, other: "_Word | int") -> Ref:
        return self.test(Opcode.LESS_UNSIGNED, other)

    def __add__(self, other: "_Word | int") -> "_Word":
        return self.apply(Opcode.ADD, other)

    def __mul__(self, other: "_Word | int") -> "_Word":
        return self.apply(Opcode.MULTIPLY, other)

    def __sub__(self, other: "_Word") -> "_Word":
        return self + other * -1

    def __floordiv__(self, other: "_Word") -> "_Word":
        return self.apply(Opcode.DIVIDE_UNSIGNED, other)

    def __mod__(self, other: "_Word") -> "_Word":
        return self - self // other * other

    def __lshift__(self, other: "_Word | int") -> "_Word":
        return self.apply(Opcode.SHIFT_LEFT, other)

    def __rshift__(self, other: "_Word | int") -> "_Word":
        return self.apply(Opcode.SHIFT_RIGHT_UNSIGNED, other)

    @property
    def sign(self) -> "_Word":
        """The top bit, in all bits."""
        return self.apply(Opcode.SHIFT_RIGHT_SIGNED, 31)


class _WordVariable:
    def __init__(self, initial: _Word) -> None:
        self._builder = initial.builder
        self._pointer = self._builder.variable(initial.ref)

    def get(self) -> _Word:
        return _Word(self._builder, self._builder.load(self._pointer))

    def set(self, word: _Word) -> None:
        self._builder.store(self._pointer, word.ref)


class _PortKernel:
    """What both kernels share. `written` is the binding that this one writes."""

    def __init__(self, written: int) -> None:
        self.builder = builder = KernelBuilder(WORKGROUP_SIZE)
        self._written = written
        self._count = len(PortArguments._fields) + 2 * MAX_AXES
        words = [
            _Word(builder, builder.compute(Opcode.ARGUMENT, attribute=4 * i))
            for i in range(self._count)
        ]
        self.given = dict(zip(PortArguments._fields, words))
        self._axes = list(zip(words[-2 * MAX_AXES :], words[-MAX_AXES:]))
        self.code_lanes = self.lanes(self.given["code_bits"])
        self.planes = (self.given["channels"] + self.code_lanes + -1) // self.code_lanes

    def constant(self, number: int) -> _Word:
        return _Word(self.builder, self.builder.constant(number))

    def lanes(self, bits: _Word) -> _Word:
        return (self.constant(32) // bits).apply(Opcode.MAX_SIGNED, 1)

    def uses(self, method: ConversionMethod) -> Ref:
        return self.given["method"].equals(method)

    def _pointer(self, slot: int, index: _Word) -> Ref:
        pointer = Pointer("binding", BasicType.WORD)
        binding = BindingSlot(slot, slot == self._written, False)
        array = self.builder.declare(Opcode.BINDING, pointer, binding)
        return self.builder.compute(Opcode.ELEMENT, array, index.ref, type=pointer)

    def load(self, slot: int, index: _Word) -> _Word:
        return _Word(self.builder, self.builder.load(self._pointer(slot, index)))

    def field(self, word: _Word, lane: _Word, bits: _Word, signed: _Word) -> _Word:
        spare = self.constant(32) - bits
        raised = word << spare - lane * bits
        return raised.apply(Opcode.SHIFT_RIGHT_SIGNED, spare).unless(
            signed.equals(0), raised >> spare
        )

    def source(self, index: _Word) -> _Word:
        found = self.given["origin"]
        for size, stride in self._axes:
            found += index % size * stride
            index //= size
        return found

    def table(self, code_index: _Word) -> _Word:
        """The first entry of a code's table."""
        given = self.given
        return code_index // given["table_stride"] % given["tables"] * given["levels"]

    @contextmanager
    def word(self, first: _Word) -> Iterator[tuple[_Word, _WordVariable]]:
        """Yields the invocation's index, and the word that it stores at `first + index`."""
        builder = self.builder
        workgroup = builder.built_in(Opcode.WORKGROUP_ID, BasicType.WORD_TRIPLE)
        x, y = (_Word(builder, builder.extract(workgroup, axis)) for axis in range(2))
        index = (y * GRID_WIDTH + x) * WORKGROUP_SIZE
        index += _Word(builder, builder.built_in(Opcode.LOCAL_INDEX))
        with builder.when(index < self.given["words"]):
            result = _WordVariable(self.constant(0))
            yield index, result
            builder.store(self._pointer(self._written, first + index), result.get().ref)

    def insert(self, result: _WordVariable, value: _Word, lane: int, bits: _Word) -> None:
        mask = self.constant(-1) >> self.constant(32) - bits
        result.set(result.get() + (value.apply(Opcode.AND, mask) << bits * lane))

    def finish(self) -> Kernel:
        return self.builder.finish(4 * self._count)


def _saturated(k: _PortKernel, element: _Word, index: _Word) -> _Word:
    """The code of an integer whose low word is `element`."""
    given = k.given
    is_unsigned = given["element_signed"].equals(0)
    upper = _WordVariable(element.sign.unless(is_unsigned, 0))
    with k.builder.when(given["element_bits"].equals(64)):
        upper.set(k.load(_ARRAY, index * 2 + 1))
    high = upper.get()
    sign = high.sign.unless(is_unsigned, 0)
    fits = k.builder.condition(Opcode.LOGICAL_AND, high.equals(sign), element.sign.equals(sign))
    word = sign.apply(Opcode.XOR, _LOWEST - 1).unless(fits, element)
    return word.apply(Opcode.MAX_SIGNED, given["least"]).apply(Opcode.MIN_SIGNED, given["greatest"])


def _searched(k: _PortKernel, element: _Word, table: _Word) -> _Word:
    """A binary search. A float's *key* is a signed word that sorts as the float does."""
    builder = k.builder
    is_nan = k.constant(0x7F800000) < element.apply(Opcode.AND, _LOWEST - 1)
    key = element.apply(Opcode.XOR, element.sign >> 1).unless(is_nan, _LOWEST)
    level = _WordVariable(k.constant(0))
    for bit in reversed(range(MAX_LEVEL_BITS)):
        with builder.when(k.constant(1 << bit) < k.given["levels"]):
            known = level.get()
            tried = known + (1 << bit)
            is_below = key.test(Opcode.LESS_SIGNED, k.load(_TABLE, table + tried))
            level.set(tried.unless(is_below, known))
    return level.get() + k.given["least"]


def _code(k: _PortKernel, code_index: _Word) -> _Word:
    bits = k.given["element_bits"]
    index = k.source(code_index)
    lanes = k.lanes(bits)
    word = k.load(_ARRAY, (index // lanes).unless(bits.equals(64), index * 2))
    signed = k.given["element_signed"].unless(k.uses(ConversionMethod.LOOK_UP), 0)
    element = k.field(word, index % lanes, bits.apply(Opcode.MIN_UNSIGNED, 32), signed)
    code = _WordVariable(element)
    with k.builder.when(k.uses(ConversionMethod.COPY)):
        code.set(_saturated(k, element, index))
    with k.builder.when(k.uses(ConversionMethod.LOOK_UP)):
        code.set(k.load(_TABLE, k.table(code_index) + element))
    with k.builder.when(k.uses(ConversionMethod.SEARCH)):
        code.set(_searched(k, element, k.table(code_index)))
    return code.get()


def pack_kernel() -> Kernel:
    k = _PortKernel(_CODES)
    given = k.given
    rows = given["rows"]
    is_planar = given["interleaved"].equals(0)
    with k.word(given["first_word"]) as (cell, result):
        row = (cell // k.planes).unless(is_planar, cell % rows)
        plane = (cell % k.planes).unless(is_planar, cell // rows)
        is_narrow = k.planes.equals(1)  # as an image is, whose spare lanes then fold away
        row = row.unless(is_narrow, cell)
        plane = plane.unless(is_narrow, 0)
        for lane in range(_LANES):
            channel = plane * k.code_lanes + lane
            is_used = k.builder.both(k.constant(lane) < k.code_lanes, channel < given["channels"])
            with k.builder.when(is_used):
                code = _code(k, row * given["channels"] + channel)
                k.insert(result, code, lane, given["code_bits"])
    return k.finish()


def _element(k: _PortKernel, index: _Word, half: _Word, halves: _Word) -> _Word:
    """An element's bits or, if it has 64, one half of them."""
    given = k.given
    code_index = k.source(index)
    row = code_index // given["channels"]
    channel = code_index % given["channels"]
    plane = channel // k.code_lanes
    cell = (row * k.planes + plane).unless(
        given["interleaved"].equals(0), plane * given["rows"] + row
    )
    word = k.load(_CODES, given["first_word"] + cell)
    code = k.field(word, channel % k.code_lanes, given["code_bits"], given["code_signed"])
    element = _WordVariable(code.sign.unless(half.equals(0), code))
    with k.builder.when(k.uses(ConversionMethod.LOOK_UP)):
        level = (code - given["least"]).apply(Opcode.MIN_UNSIGNED, given["levels"] + -1)
        element.set(k.load(_TABLE, (k.table(code_index) + level) * halves + half))
    return element.get()


def unpack_kernel() -> Kernel:
    k = _PortKernel(_ARRAY)
    bits = k.given["element_bits"]
    lanes = k.lanes(bits)
    halves = (bits >> 5).apply(Opcode.MAX_SIGNED, 1)
    count = k.given["rows"] * k.given["channels"]
    with k.word(k.constant(0)) as (word, result):
        for lane in range(_LANES):
            index = word // halves * lanes + lane
            with k.builder.when(k.builder.both(k.constant(lane) < lanes, index < count)):
                element = _element(k, index, word % halves, halves)
                k.insert(result, element, lane, bits.apply(Opcode.MIN_UNSIGNED, 32))
    return k.finish()


def with_arguments(kernel: Kernel, words: Sequence[int]) -> Kernel:
    """One of these kernels, with constants in the place of its arguments."""

    def fixed(x: Statement) -> Statement:
        if not isinstance(x, Instruction) or x.opcode is not Opcode.ARGUMENT:
            return x
        assert isinstance(x.attribute, int)
        return x._replace(opcode=Opcode.CONSTANT, attribute=words[x.attribute // 4] % 2**32)

    return replace(kernel, body=list(map(fixed, kernel.body)))
