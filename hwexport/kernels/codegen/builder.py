"""Writes a kernel statement by statement, with common subexpression elimination on the way."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hwexport.kernels.codegen.ir import (
    Basic,
    Id,
    If,
    Instruction,
    Kernel,
    Loop,
    Opcode,
    Space,
    Statement,
    Type,
)

_PER_INVOCATION = Opcode.LOCAL_INDEX, Opcode.SUBGROUP_ID, Opcode.SUBGROUP_LANE
_WORD = Basic.WORD


class KernelBuilder:
    def __init__(self, workgroup: int) -> None:
        self.workgroup = workgroup
        self.known: dict[Hashable, Any] = {}
        """What has been computed in the blocks that enclose the current one."""
        self.varying: set[Id] = set()
        self._block: list[Statement] = []
        self._declared: dict[Hashable, Id] = {}
        self._last_id = 0
        self._trip_count = 1
        self._iterations = 0

    def finish(self, argument_bytes: int) -> Kernel:
        varying = frozenset(self.varying)
        return Kernel(self._block, self.workgroup, argument_bytes, varying, self._iterations)

    # Instructions

    def emit(self, opcode: Opcode, *operands: Id, type: Type = _WORD, attribute: Any = None) -> Id:
        """Always a new instruction."""
        self._last_id = result = self._last_id + 1
        self._block.append(Instruction(opcode, type, result, operands, attribute))
        if not self.varying.isdisjoint(operands):
            self.varying.add(result)
        return result

    def compute(
        self, opcode: Opcode, *operands: Id, type: Type = _WORD, attribute: Any = None
    ) -> Id:
        """An instruction with no side effect. If an equal one is in scope, that is reused."""
        key = opcode, operands, type, attribute
        result: Id | None = self.known.get(key)
        if result is None:
            result = self.known[key] = self.emit(opcode, *operands, type=type, attribute=attribute)
        return result

    def declare(self, opcode: Opcode, type: Type = _WORD, attribute: Hashable = None) -> Id:
        """An instruction that holds for the rest of the kernel, whatever block it stands in."""
        key = opcode, type, attribute
        if key not in self._declared:
            self._declared[key] = self.emit(opcode, type=type, attribute=attribute)
        return self._declared[key]

    def uses(self, type: Type) -> Type:
        self.declare(Opcode.DECLARE, type)
        return type

    def constant(self, number: int, type: Type = _WORD) -> Id:
        if type is not _WORD:
            return self.declare(Opcode.CONSTANT, type, number)
        result = self._declared.get(number)
        if result is None:
            result = self._declared[number] = self.declare(Opcode.CONSTANT, type, number % 2**32)
        return result

    def test(self, opcode: Opcode, *operands: Id) -> Id:
        return self.compute(opcode, *operands, type=Basic.BOOL)

    def both(self, a: Id | None, b: Id | None) -> Id | None:
        """The conjunction of two tests, of which None always holds."""
        return self.test(Opcode.BOTH, a, b) if a and b else a or b

    def extract(self, words: Id, position: int) -> Id:
        return self.compute(Opcode.EXTRACT, words, attribute=position)

    def wide_multiply(self, opcode: Opcode, a: Id, b: Id) -> tuple[Id, Id]:
        """The low and the high word of a product."""
        pair = self.compute(opcode, a, b, type=Basic.WORDS2)
        return self.extract(pair, 0), self.extract(pair, 1)

    def dot(self, signed: Id, other: Id, other_is_signed: bool) -> Id:
        return self.emit(Opcode.DOT_SIGNED if other_is_signed else Opcode.DOT_MIXED, signed, other)

    def built_in(self, opcode: Opcode, type: Type = _WORD) -> Id:
        result = self.compute(opcode, type=type)
        if opcode in _PER_INVOCATION:
            self.varying.add(result)
        return result

    def variable(self, initial: Id, type: Type = _WORD) -> Id:
        return self.emit(Opcode.VARIABLE, initial, type=type)

    def load(self, pointer: Id, type: Type = _WORD) -> Id:
        return self.emit(Opcode.LOAD, pointer, type=type)

    def store(self, pointer: Id, value: Id) -> None:
        self.emit(Opcode.STORE, pointer, value)

    def barrier(self, space: Space) -> None:
        self.emit(Opcode.BARRIER, attribute=space)

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed or loaded inside is not reused afterwards."""
        count = len(self.known)
        yield
        for _ in range(len(self.known) - count):
            self.known.popitem()

    @contextmanager
    def _writing(self, block: list[Statement]) -> Iterator[None]:
        outer = self._block
        self._block = block
        yield
        self._block = outer

    @contextmanager
    def when(self, condition: Id | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        body: list[Statement] = []
        with self.scope(), self._writing(body):
            yield
        self._block.append(If(condition, body))

    @contextmanager
    def loop(self, count: int, unroll: bool) -> Iterator[Id]:
        """Run the block `count` times, which is at least once. Yields the counter."""
        counter = self.variable(self.constant(0))
        body: list[Statement] = []
        step: list[Statement] = []
        self._trip_count *= count
        self._iterations += self._trip_count
        with self.scope():
            with self._writing(body):
                current = self.load(counter)
                yield current
            with self._writing(step):
                following = self.compute(Opcode.ADD, current, self.constant(1))
                self.store(counter, following)
                again = self.test(Opcode.LESS_UNSIGNED, following, self.constant(count))
        self._trip_count //= count
        self._block.append(Loop(count, body, step, again, unroll))
