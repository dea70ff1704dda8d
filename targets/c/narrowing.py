"""A peephole pass on the kernel IR: four vectors that are stored as bytes are narrowed together.

The instructions for that saturate, so a clamp to the range of a byte is left out too.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from hwexport.kernels.codegen.ir import (
    BasicType,
    Instruction,
    Kernel,
    MemoryPlace,
    Opcode,
    Ref,
    Statement,
    instructions,
)

_LIMITS = {"u8": (0, 255), "i8": (-128 % 2**32, 127)}
_GROUP = 4


def _access(x: Instruction) -> MemoryPlace:
    assert isinstance(x.attribute, MemoryPlace)
    return x.attribute


class _Narrower:
    def __init__(self, kernel: Kernel) -> None:
        self._lanes = kernel.workgroup_size
        self._made = {x.result: x for x, _ in instructions(kernel.body)}
        self._numbers = itertools.count(max(self._made) + 1)
        self._lane = next(n for n, x in self._made.items() if x.opcode is Opcode.LOCAL_INDEX)

    def _is_candidate(self, x: Statement) -> bool:
        if not (isinstance(x, Instruction) and x.opcode is Opcode.WRITE):
            return False
        access = _access(x)
        step = dict(zip(x.operands[1:], access.factors)).get(self._lane)
        return access.kind in _LIMITS and access.lanes == self._lanes and step == 1

    def _unclamped(self, word: Ref, kind: str) -> Ref:
        lo, hi = _LIMITS[kind]
        for opcode, limit in (Opcode.MIN_SIGNED, hi), (Opcode.MAX_SIGNED, lo):
            x = self._made[word]
            if x.opcode is opcode:
                bound = self._made[x.operands[1]]
                if bound.opcode is Opcode.CONSTANT and bound.attribute == limit:
                    word = x.operands[0]
        return word

    def _intrinsic(self, name: str, *operands: Ref) -> Instruction:
        return Instruction(Opcode.INTRINSIC, BasicType.WORD, next(self._numbers), operands, name)

    def _as_words(self, write: Instruction, word: Ref, lanes: int) -> Instruction:
        access = _access(write)
        terms = write.operands[1:]
        factors = tuple(4 if x == self._lane else k for x, k in zip(terms, access.factors))
        wider = access._replace(kind="i32", factors=factors, lanes=lanes)
        return write._replace(operands=(word, *terms), attribute=wider)

    def _joined(self, writes: Sequence[Instruction]) -> list[Instruction]:
        first = _access(writes[0])
        words = (self._unclamped(x.operands[0], first.kind) for x in writes)
        packed = self._intrinsic(f"narrow_{first.kind}", *words)
        places = {
            (x.operands[1:], _access(x).factors, _access(x).offset - n * self._lanes)
            for n, x in enumerate(writes)
        }
        if len(places) == 1:
            return [packed, self._as_words(writes[0], packed.result, self._lanes)]
        found = [packed]
        for n, write in enumerate(writes):
            part = self._intrinsic(f"quarter_{n}", packed.result)
            found += part, self._as_words(write, part.result, self._lanes // _GROUP)
        return found

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        """A store waits for three more, but not past anything else that uses its buffer."""
        found: list[Statement] = []
        waiting: list[Instruction] = []
        for x in body:
            access = x.attribute if isinstance(x, Instruction) else None
            if waiting:
                first = _access(waiting[0])
                if self._is_candidate(x) and isinstance(access, MemoryPlace):
                    ends_group = (access.buffer, access.kind) != (first.buffer, first.kind)
                else:
                    is_same = isinstance(access, MemoryPlace) and access.buffer == first.buffer
                    ends_group = is_same or not isinstance(x, Instruction)
                if ends_group:
                    found += waiting
                    waiting = []
            if not isinstance(x, Instruction):
                found.append(x._replace(body=self.block(x.body)))
            elif not self._is_candidate(x):
                found.append(x)
            elif len(waiting := [*waiting, x]) == _GROUP:
                found += self._joined(waiting)
                waiting = []
        return found + waiting


def narrowed(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_Narrower(kernel).block(kernel.body))
