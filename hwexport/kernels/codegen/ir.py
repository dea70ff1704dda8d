"""The kernel IR: what one invocation of a workgroup does, in SSA form with structured control flow.

It has only what SPIR-V, WGSL and C can all say. Integers are 32-bit words that wrap, and each
opcode says whether it reads them as signed. Wider numbers are pairs of words: see `integers.py`.
The types other than `WORD`, `BOOL` and `WORDS2` appear only if the profile allows them.

A renderer for a CPU can take the invocations of a workgroup as SIMD lanes. `Kernel.varying` then
tells the vectors from the scalars.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

Id = int
"""Names the result of an instruction. It is never zero."""

BufferName = Literal["arena", "weights"]
Space = Literal["binding", "address", "shared"]
"""A buffer that the host binds, a buffer at a device address, or a workgroup's own memory."""


class Basic(IntEnum):
    WORD = auto()
    BOOL = auto()
    WORDS2 = auto()
    WORDS3 = auto()
    LONG = auto()
    """An unsigned integer of 64 bits."""
    FLOAT = auto()
    DOUBLE = auto()


class Pointer(NamedTuple):
    space: Space
    element: Basic


class Fragment(NamedTuple):
    """A matrix of signed integers that the invocations of a subgroup hold together."""

    role: Literal["left", "right", "sum"]
    bits: int
    rows: int
    columns: int


Type = Basic | Pointer | Fragment


class BindingSlot(NamedTuple):
    number: int
    writable: bool
    coherent: bool
    """Invocations read what others of their workgroup have stored."""


class Opcode(Enum):
    """An opcode's operands are in parentheses, and its `attribute` is in brackets."""

    DECLARE = auto()
    """The type is needed from here on. A language with no type declarations ignores this."""
    CONSTANT = auto()
    """[bit pattern]. It may be used anywhere later in the kernel, also outside its block."""

    WORKGROUP_ID = auto()
    LOCAL_INDEX = auto()
    """Of the invocation in its workgroup."""
    SUBGROUP_SIZE = auto()
    SUBGROUP_ID = auto()
    SUBGROUP_LANE = auto()
    ARGUMENT = auto()
    """[byte offset] in the arguments that the host gives a dispatch."""

    ADD = auto()
    MULTIPLY = auto()
    DIVIDE_UNSIGNED = auto()
    WIDE_MULTIPLY_SIGNED = auto()
    WIDE_MULTIPLY_UNSIGNED = auto()
    """Both give the low and the high word of the product."""
    EXTRACT = auto()
    """(words) [position]"""
    SHIFT_LEFT = auto()
    SHIFT_RIGHT_SIGNED = auto()
    SHIFT_RIGHT_UNSIGNED = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    MIN_SIGNED = auto()
    MAX_SIGNED = auto()
    MIN_UNSIGNED = auto()
    HIGHEST_BIT = auto()
    """The position of the highest one, or -1 for zero."""
    DOT_SIGNED = auto()
    DOT_MIXED = auto()
    """The sum of the products of two words' bytes. In `DOT_MIXED`, the second's are unsigned."""

    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS_SIGNED = auto()
    LESS_UNSIGNED = auto()
    BOTH = auto()
    EITHER = auto()
    SELECT = auto()
    """(condition, if true, if false)"""

    RESIZE = auto()
    """Between a word and a long, with zeros above."""
    TO_FLOAT = auto()
    BITCAST = auto()
    FMA = auto()

    BINDING = auto()
    """[BindingSlot]: an array of words."""
    VIEW = auto()
    """(address): an array of the pointer type's elements."""
    SHARED = auto()
    """[length]: an array of words."""
    ELEMENT = auto()
    """(array, index): a pointer."""
    VARIABLE = auto()
    """(initial value): a pointer to a value of the type, private to the invocation."""
    LOAD = auto()
    """(pointer)"""
    STORE = auto()
    """(pointer, value)"""
    BARRIER = auto()
    """[Space]. The workgroup meets, and each invocation sees what the others stored there."""

    FRAGMENT_LOAD = auto()
    """(pointer, 1 if column-major, words from one row or column to the next)"""
    FRAGMENT_STORE = auto()
    """(pointer, fragment, and the same two)"""
    FRAGMENT_MULTIPLY_ADD = auto()
    """(left, right, sum)"""

    __hash__ = object.__hash__  # Enum's own is written in Python, and this one is used very often


class Instruction(NamedTuple):
    opcode: Opcode
    type: Type
    result: Id
    operands: tuple[Id, ...]
    attribute: Hashable


class If(NamedTuple):
    condition: Id
    body: Sequence[Statement]


class Loop(NamedTuple):
    """Runs `body` and then `step` until `again` is false, which is after `trip_count` times."""

    trip_count: int
    body: Sequence[Statement]
    step: Sequence[Statement]
    again: Id
    unroll: bool
    """If false, the compiler is asked to keep the loop, which saves compile time."""


Statement = Instruction | If | Loop


@dataclass(frozen=True)
class Kernel:
    body: Sequence[Statement]
    workgroup: int
    """The number of invocations in a workgroup."""
    argument_bytes: int
    varying: frozenset[Id]
    """The results that are computed from an invocation's place in its workgroup."""
    iterations: int
    """Of all the loops that one invocation runs."""


def instructions(body: Sequence[Statement]) -> Iterator[Instruction]:
    """All of them, in the order in which they are written."""
    for statement in body:
        if isinstance(statement, Instruction):
            yield statement
        else:
            yield from instructions(statement.body)
            yield from instructions(statement.step) if isinstance(statement, Loop) else ()
