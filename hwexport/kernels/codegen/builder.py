"""Builds the kernel IR statement by statement, with common subexpression elimination."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hwexport.kernels.codegen.ir import (
    PER_INVOCATION,
    BasicType,
    If,
    Instruction,
    Kernel,
    Loop,
    Opcode,
    Ref,
    Space,
    Statement,
    Type,
    instructions,
)

_WORD = BasicType.WORD


class KernelBuilder:
    """`after` is a kernel whose statements will be added. Its results keep their numbers."""

    def __init__(self, workgroup_size: int, after: Kernel | None = None) -> None:
        self.workgroup_size = workgroup_size
        self.cache: dict[Hashable, Any] = {}
        """The results that are in scope, by what they compute. Emitters add keys of their own."""
        self.lane_dependent: set[Ref] = set()
        """Results that are computed from the invocation's index. Unlike `ir.varying_values`, this
        does not follow stores to variables, so it serves only to choose between equivalent code."""
        self.barriers = 0
        """The number emitted so far."""
        self.declarations: list[Statement] = []
        self._block: list[Statement] = []
        self._declared: dict[Hashable, Ref] = {}
        self._last_id = max(x.result for x, _ in instructions(after.body)) if after else 0
        self._trip_count = 1
        self._iterations = 0

    def finish(self, argument_bytes: int) -> Kernel:
        body = [*self.declarations, *self._block]
        return Kernel(body, self.workgroup_size, argument_bytes, self._iterations)

    # Instructions

    def emit(
        self, opcode: Opcode, *operands: Ref, type: Type = _WORD, attribute: Hashable = None
    ) -> Ref:
        """Append an instruction, even if an equal one is in scope."""
        self._last_id = result = self._last_id + 1
        self._block.append(Instruction(opcode, type, result, operands, attribute))
        if not self.lane_dependent.isdisjoint(operands):
            self.lane_dependent.add(result)
        return result

    def compute(
        self, opcode: Opcode, *operands: Ref, type: Type = _WORD, attribute: Hashable = None
    ) -> Ref:
        """Append an instruction that has no side effect, or reuse an equal one that is in scope."""
        key = opcode, operands, type, attribute
        result: Ref | None = self.cache.get(key)
        if result is None:
            result = self.cache[key] = self.emit(opcode, *operands, type=type, attribute=attribute)
        return result

    def declare(self, opcode: Opcode, type: Type = _WORD, attribute: Hashable = None) -> Ref:
        """Append one of the `DECLARATIONS`, unless the kernel has it already."""
        key = opcode, type, attribute
        if key not in self._declared:
            with self._writing(self.declarations):
                self._declared[key] = self.emit(opcode, type=type, attribute=attribute)
        return self._declared[key]

    def uses(self, type: Type) -> Type:
        """Declare a type, and return it."""
        self.declare(Opcode.DECLARE, type)
        return type

    def constant(self, number: int, type: Type = _WORD) -> Ref:
        """A word is taken modulo 2^32. For other types, `number` is the bit pattern."""
        if type is not _WORD:
            return self.declare(Opcode.CONSTANT, type, number)
        result = self._declared.get(number)
        if result is None:
            result = self._declared[number] = self.declare(Opcode.CONSTANT, type, number % 2**32)
        return result

    def condition(self, opcode: Opcode, *operands: Ref) -> Ref:
        """An instruction whose result is a `BOOL`."""
        return self.compute(opcode, *operands, type=BasicType.BOOL)

    def both(self, a: Ref | None, b: Ref | None) -> Ref | None:
        """The conjunction of two conditions. None stands for true."""
        return self.condition(Opcode.LOGICAL_AND, a, b) if a and b else a or b

    def extract(self, words: Ref, position: int) -> Ref:
        return self.compute(Opcode.EXTRACT, words, attribute=position)

    def bitwise(self, opcode: Opcode, word: Ref, number: int) -> Ref:
        """An operation on a word and a constant. One that changes nothing is left out."""
        if number == {Opcode.AND: -1, Opcode.MULTIPLY: 1}.get(opcode, 0):
            return word
        return self.compute(opcode, word, self.constant(number))

    def wide_multiply(self, opcode: Opcode, a: Ref, b: Ref) -> tuple[Ref, Ref]:
        """The low and the high word of a product."""
        pair = self.compute(opcode, a, b, type=BasicType.WORD_PAIR)
        return self.extract(pair, 0), self.extract(pair, 1)

    def dot(self, signed: Ref, other: Ref, other_is_signed: bool) -> Ref:
        return self.emit(Opcode.DOT_SIGNED if other_is_signed else Opcode.DOT_MIXED, signed, other)

    def built_in(self, opcode: Opcode, type: Type = _WORD) -> Ref:
        result = self.compute(opcode, type=type)
        if opcode in PER_INVOCATION:
            self.lane_dependent.add(result)
        return result

    def variable(self, initial: Ref, type: Type = _WORD) -> Ref:
        return self.emit(Opcode.VARIABLE, initial, type=type)

    def load(self, pointer: Ref, type: Type = _WORD) -> Ref:
        return self.emit(Opcode.LOAD, pointer, type=type)

    def store(self, pointer: Ref, value: Ref) -> None:
        self.emit(Opcode.STORE, pointer, value, type=BasicType.VOID)

    def barrier(self, space: Space) -> None:
        self.barriers += 1
        self.emit(Opcode.BARRIER, type=BasicType.VOID, attribute=space)

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Results that are computed or loaded within the block are not reused after it."""
        count = len(self.cache)
        yield
        for _ in range(len(self.cache) - count):
            self.cache.popitem()

    @contextmanager
    def _writing(self, block: list[Statement]) -> Iterator[None]:
        outer = self._block
        self._block = block
        yield
        self._block = outer

    @contextmanager
    def captured(self) -> Iterator[list[Statement]]:
        """Yields the block's statements, which join the kernel only through `extend`."""
        block: list[Statement] = []
        with self.scope(), self._writing(block):
            yield block

    def extend(self, statements: Iterable[Statement]) -> None:
        self._block += statements

    @contextmanager
    def when(self, condition: Ref | None) -> Iterator[None]:
        """Put the block under an `If`. None stands for true."""
        if condition is None:
            yield
            return
        with self.captured() as body:
            yield
        self._block.append(If(condition, body))

    @contextmanager
    def loop(self, count: int, unroll: bool) -> Iterator[Ref]:
        """Run the block `count` times, which is at least once. Yields the counter."""
        counter = self.variable(self.constant(0))
        body: list[Statement] = []
        latch: list[Statement] = []
        self._trip_count *= count
        self._iterations += self._trip_count
        with self.scope():
            with self._writing(body):
                current = self.load(counter)
                yield current
            with self._writing(latch):
                following = self.compute(Opcode.ADD, current, self.constant(1))
                self.store(counter, following)
                more = self.condition(Opcode.LESS_UNSIGNED, following, self.constant(count))
        self._trip_count //= count
        self._block.append(Loop(count, body, latch, more, unroll))
