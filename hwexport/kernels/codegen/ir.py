"""The kernel IR: the code of one invocation, in SSA form with structured control flow.

A target translates it with a *renderer*. This file is the whole specification for one.

**Execution.** A host dispatches a kernel as a grid of workgroups, which may run in any order. Each
has `Kernel.workgroup_size` invocations, and each invocation runs `Kernel.body`. A renderer for a
CPU can run the invocations of a workgroup as SIMD lanes: see `varying_values`.

**Values.** Each result is assigned once, and is visible from there to the end of its block. There
are no phi nodes: a value leaves a block through a `VARIABLE`. The exceptions are the
`DECLARATIONS`, which stay visible to the end of the kernel, so a renderer should hoist them.

**Integers** have no sign of their own. Arithmetic wraps, and an opcode for which the sign matters
has it in its name. Signed means two's complement. Values of 33 to 64 bits are pairs of words, which
`integers.py` lowers to the opcodes below.

**Memory** is little-endian. Every index lies within its array, so a renderer need not check bounds.
An invocation past the edge of a tensor computes on arbitrary data, and does not store its result.
No operation may therefore trap, whatever its operands.

**Optional features.** The `portable` profile uses none of these:

| Feature | Switch in `Profile` | Opcodes and types |
|---|---|---|
| Device addresses, 64-bit integers | `device_addresses` | `VIEW`, `RESIZE`, `LONG` |
| Subgroup queries | `device_addresses` | `SUBGROUP_SIZE`, `SUBGROUP_LANE` |
| Floating point | `device_addresses` | `TO_FLOAT`, `BITCAST`, `FMA`, `FLOAT`, `DOUBLE` |
| Packed dot products | `traits.dot` | `DOT_SIGNED`, `DOT_MIXED` |
| Loads and stores of 128 bits | `wide_loads` | `COMBINE`, `WORD_QUAD` |
| Shared memory | `shared_memory`, `teams` | `SHARED` |
| Shuffles | `traits.subgroup` | `SHUFFLE_XOR`, `SUBGROUP_ID`, `SUBGROUP_LANE` |
| Cooperative matrices | `traits.matrix` | `FRAGMENT_*`, `SUBGROUP_ID`, `Fragment` |

With `device_addresses` a kernel has no `BINDING`, except for its parameters with `shares_kernels`.
A kernel with shuffles or fragments needs full subgroups of the size that its trait names.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

Ref = int
"""The number of an instruction's result. It is unique in its kernel, and never zero."""

BufferName = Literal["arena", "weights"]
"""The arena holds the ports and the stored activations. The weights are read-only."""

Space = Literal["binding", "address", "shared"]
"""A buffer that the host binds, a buffer at a device address, or a workgroup's shared memory."""

QUAD = 4
"""The words of a `WORD_QUAD`."""
SHARED_WORDS = 4096
"""The 16 KiB of shared memory that Vulkan and WebGPU guarantee."""


class BasicType(IntEnum):
    VOID = auto()
    """The type of an instruction that has no result."""
    BOOL = auto()
    WORD = auto()
    """A 32-bit integer."""
    WORD_PAIR = auto()
    WORD_TRIPLE = auto()
    WORD_QUAD = auto()
    """Tuples of two, three and four words. `EXTRACT` reads them."""
    LONG = auto()
    """A 64-bit integer."""
    FLOAT = auto()
    DOUBLE = auto()
    """IEEE 754 binary32 and binary64."""


class Pointer(NamedTuple):
    """The type of an array in memory, and of a pointer to one of its elements."""

    space: Space
    element: BasicType


class Fragment(NamedTuple):
    """A cooperative matrix: signed integers that the invocations of a subgroup hold together."""

    role: Literal["left", "right", "sum"]
    bits: int
    """The width of an element: 8 for the two factors, and 32 for the sum."""
    rows: int
    columns: int


Type = BasicType | Pointer | Fragment


class BindingSlot(NamedTuple):
    number: int
    """An index into `Launch.bindings`."""
    writable: bool
    coherent: bool
    """Whether an invocation loads words that others of its workgroup stored before a barrier."""


class MemoryPlace(NamedTuple):
    """The element at byte `offset + sum(term * factor)` of a buffer. It need not be aligned."""

    buffer: str
    kind: str
    """u8, i8, u16, i16 or i32, or i8x2 for two signed bytes that widen to halves of a word."""
    factors: tuple[int, ...]
    offset: int
    last: int
    """The greatest byte offset that a lane in use can have."""
    lanes: int = 1
    """How many lanes a `WRITE` stores. Those of a `READ` that are not in use get arbitrary data."""


class Opcode(Enum):
    """Each opcode is described as `(operands) [attribute] -> type of the result`.

    `T` stands for the instruction's own `type`.
    """

    # Declarations

    DECLARE = auto()
    """() -> nothing. Announces the type `T`, for a language that declares types. It is a hint:
    a type can be used without it."""
    CONSTANT = auto()
    """() [bit pattern, an unsigned int] -> T. A `Fragment` has the pattern in every element."""
    BINDING = auto()
    """() [`BindingSlot`] -> Pointer("binding", WORD or WORD_QUAD). The array that the host binds to
    the slot. With `wide_loads` a kernel can declare a slot several times: as words and as quads, of
    which number i is the words 4i to 4i + 3, and as writable and not. It never loads through a
    read-only declaration what its dispatch stores."""
    SHARED = auto()
    """() [length] -> Pointer("shared", WORD). An uninitialised array for each workgroup. A
    kernel has at most one, of at most `SHARED_WORDS`."""

    # Inputs of an invocation

    WORKGROUP_ID = auto()
    """() -> WORD_TRIPLE. The workgroup's x, y and z in the grid. z is always 0."""
    LOCAL_INDEX = auto()
    """() -> WORD. The invocation's number, from 0 to `workgroup_size` - 1."""
    SUBGROUP_SIZE = auto()
    """() -> WORD. The number of invocations in a subgroup (a warp, or a SIMD vector)."""
    SUBGROUP_ID = auto()
    """() -> WORD. The number of the invocation's subgroup within the workgroup."""
    SUBGROUP_LANE = auto()
    """() -> WORD. The invocation's number within its subgroup."""
    ARGUMENT = auto()
    """() [byte offset] -> WORD or LONG. Reads the dispatch's arguments, which `memory.py` lays out.
    All `ARGUMENT`s of a kernel have the same type."""

    # Integer arithmetic

    ADD = auto()
    MULTIPLY = auto()
    """(T, T) -> T, a WORD or a LONG. Both wrap, modulo 2^32 or 2^64."""
    DIVIDE_UNSIGNED = auto()
    """(WORD, WORD) -> WORD. Rounds down. The divisor is a constant above zero."""
    WIDE_MULTIPLY_SIGNED = auto()
    WIDE_MULTIPLY_UNSIGNED = auto()
    """(WORD, WORD) -> WORD_PAIR. The low word of the 64-bit product, then the high word."""
    EXTRACT = auto()
    """(a tuple of words) [position, from 0] -> WORD."""
    COMBINE = auto()
    """(WORD, WORD, WORD, WORD) -> WORD_QUAD."""
    SHIFT_LEFT = auto()
    SHIFT_RIGHT_SIGNED = auto()
    SHIFT_RIGHT_UNSIGNED = auto()
    """(T, amount: WORD) -> T. `T` is WORD, or also LONG for the unsigned shift. The signed shift
    copies the sign bit. An amount of the type's width or more may give any value, so C masks it."""
    AND = auto()
    OR = auto()
    XOR = auto()
    """(WORD, WORD) -> WORD. Bitwise."""
    MIN_SIGNED = auto()
    MAX_SIGNED = auto()
    MIN_UNSIGNED = auto()
    """(WORD, WORD) -> WORD."""
    HIGHEST_BIT = auto()
    """(WORD) -> WORD. The position, 0 to 31, of the highest bit that is set. Zero gives -1."""
    DOT_SIGNED = auto()
    DOT_MIXED = auto()
    """(WORD, WORD) -> WORD. The dot product of two vectors of four bytes. The first vector's bytes
    are signed. The second's are signed in `DOT_SIGNED`, and unsigned in `DOT_MIXED`."""

    # Conditions

    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS_SIGNED = auto()
    LESS_UNSIGNED = auto()
    """(WORD, WORD) -> BOOL."""
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    """(BOOL, BOOL) -> BOOL."""
    SELECT = auto()
    """(BOOL, if true: T, if false: T) -> T, a WORD or a LONG."""

    # Conversions and floating point

    RESIZE = auto()
    """(WORD) -> LONG extends with zeros, and (LONG) -> WORD keeps the low word."""
    TO_FLOAT = auto()
    """(WORD) -> FLOAT or DOUBLE. The word is signed."""
    BITCAST = auto()
    """(FLOAT) -> WORD, or (DOUBLE) -> LONG. The same bits."""
    FMA = auto()
    """(a: T, b: T, c: T) -> T, a FLOAT or a DOUBLE: a * b + c. The product and the sum are integers
    that `T` holds exactly, so a separate multiplication and addition give the same bits."""

    # Memory

    VIEW = auto()
    """(byte address: LONG) -> Pointer("address", element). The array that starts there."""
    ELEMENT = auto()
    """(array: T, index: WORD) -> T. A pointer to an element. The index counts elements."""
    VARIABLE = auto()
    """(initial value: T) -> a pointer to a `T` that is private to the invocation. Each execution,
    as in an enclosing loop, assigns the initial value again."""
    LOAD = auto()
    """(an `ELEMENT` or a `VARIABLE`) -> T."""
    STORE = auto()
    """(an `ELEMENT` or a `VARIABLE`, value) -> VOID."""
    BARRIER = auto()
    """() [`Space`] -> VOID. Waits for the whole workgroup, and makes its stores to that space
    visible to all its invocations. "binding" also covers buffers that are reached by address.
    All invocations of a workgroup reach the same barriers."""
    SHUFFLE_XOR = auto()
    """(WORD, mask: WORD) -> WORD. The first operand of the invocation whose `SUBGROUP_LANE` is this
    one's XOR the mask, which is a constant. All invocations of a workgroup reach it."""

    # Cooperative matrices. All invocations of a subgroup run these with equal operands.

    FRAGMENT_LOAD = auto()
    """(shared `ELEMENT`, layout: WORD, pitch: WORD) -> Fragment. The layout is 0 for row-major and
    1 for column-major, and the pitch counts the words from one row, or column, to the next. Both
    are constants. Elements of 8 bits lie four to a word."""
    FRAGMENT_STORE = auto()
    """(shared `ELEMENT`, Fragment, layout: WORD, pitch: WORD) -> VOID."""
    FRAGMENT_MULTIPLY_ADD = auto()
    """(left, right, sum: T) -> T: left @ right + sum. It wraps modulo 2^32."""

    # Only for a CPU, where a workgroup is one SIMD vector. `targets/c/routine.py` emits these.

    READ = auto()
    """(the terms of an address: WORD, ...) [`MemoryPlace`] -> WORD. An element, widened."""
    WRITE = auto()
    """(WORD, the terms of an address: WORD, ...) [`MemoryPlace`] -> VOID. Stores its low bytes."""
    INTRINSIC = auto()
    """(WORD, ...) [name] -> WORD. A pure function that the instruction set's header defines."""
    CALL = auto()
    """(the terms of each address, then WORD, ...) [name, a `MemoryPlace` for each] -> VOID. A
    function of that header, which may write through its first pointer."""
    ACROSS_LANES = auto()
    """(WORD) ["sum" or "max"] -> WORD. The same in all invocations. The maximum is signed."""

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and slows down the builder


DECLARATIONS = frozenset({Opcode.DECLARE, Opcode.CONSTANT, Opcode.BINDING, Opcode.SHARED})
CPU_ONLY = frozenset(
    {Opcode.READ, Opcode.WRITE, Opcode.INTRINSIC, Opcode.CALL, Opcode.ACROSS_LANES}
)
PER_INVOCATION = frozenset({Opcode.LOCAL_INDEX, Opcode.SUBGROUP_ID, Opcode.SUBGROUP_LANE})
"""The inputs that differ between the invocations of a workgroup."""


class Instruction(NamedTuple):
    opcode: Opcode
    type: Type
    result: Ref
    operands: tuple[Ref, ...]
    attribute: Hashable
    """A compile-time argument, or None."""


class If(NamedTuple):
    """Runs `body` in the invocations where `condition` is true. There is no else branch."""

    condition: Ref
    body: Sequence[Statement]


class Loop(NamedTuple):
    """`do { body; latch } while (condition)`, where `body` and `latch` form one block.

    The latch increments a counter, which is a `VARIABLE`, and computes `condition`. The loop always
    runs `trip_count` times, so a renderer may count by itself and ignore the condition.
    """

    trip_count: int
    body: Sequence[Statement]
    latch: Sequence[Statement]
    condition: Ref
    unroll: bool
    """A hint. If false, the loop should not be unrolled, which saves compile time."""


Statement = Instruction | If | Loop


@dataclass(frozen=True)
class Kernel:
    body: Sequence[Statement]
    workgroup_size: int
    argument_bytes: int
    """The size of the arguments that `ARGUMENT` reads from."""
    iterations: int
    """The total of the iterations that one invocation runs, over all loops."""


def instructions(
    body: Sequence[Statement], conditions: tuple[Ref, ...] = ()
) -> Iterator[tuple[Instruction, tuple[Ref, ...]]]:
    """Every instruction in program order, with the conditions of the `If`s around it."""
    for statement in body:
        if isinstance(statement, Instruction):
            yield statement, conditions
        elif isinstance(statement, If):
            yield from instructions(statement.body, (*conditions, statement.condition))
        else:
            yield from instructions([*statement.body, *statement.latch], conditions)


def varying_values(kernel: Kernel) -> set[Ref]:
    """Divergence analysis: the results that can differ between the invocations of a workgroup.

    A SIMD renderer keeps these in vectors, and all others in scalars. A `VARIABLE` is varying if
    its contents are.
    """
    program = list(instructions(kernel.body))
    variables = {x.result for x, _ in program if x.opcode is Opcode.VARIABLE}
    varying = {x.result for x, _ in program if x.opcode in PER_INVOCATION}
    count = 0
    while count < len(varying):  # a store in a loop can make an earlier load varying
        count = len(varying)
        for x, conditions in program:
            if x.opcode is Opcode.STORE and x.operands[0] in variables:
                if not varying.isdisjoint((*x.operands, *conditions)):
                    varying.add(x.operands[0])
            elif x.opcode is not Opcode.ACROSS_LANES and not varying.isdisjoint(x.operands):
                varying.add(x.result)
    return varying
