"""Reductions across the invocations of a *team*, by subgroup shuffles or through shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from hwexport.ir.factors import ceil_div
from hwexport.ir.ops.reductions import Combine
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.integers import Int, combined, select
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.codegen.memory import MemoryAccess

_RADIX = 8
"""The parts that an invocation reads from shared memory between two barriers."""

Share = tuple[Index, list[Int]]
"""The number of an item, which may lie past the last, and its totals."""


def _joined(kind: Combine, a: Int, b: Int) -> Int:
    return combined(kind, a, b, a.lo, a.hi)


def _like(x: Int, words: Sequence[Ref]) -> Int:
    return Int(x.builder, tuple(words), x.lo, x.hi)


@dataclass(frozen=True)
class Team:
    """`size` invocations whose indices lie `stride` apart. Both are powers of two.

    Each member holds a part of every total, with the range of the whole. All invocations of the
    workgroup must reach a reduction.
    """

    memory: MemoryAccess
    size: int
    stride: int
    member: Index
    shuffles: bool
    """Whether the team lies within one subgroup."""

    def _shuffled(self, x: Int, distance: int) -> Int:
        builder = self.memory.builder
        mask = builder.constant(distance * self.stride)
        return _like(x, [builder.emit(Opcode.SHUFFLE_XOR, word, mask) for word in x.words])

    def _publish(self, items: Sequence[Sequence[Int]]) -> None:
        """Shared memory then holds [item, invocation, word]."""
        memory = self.memory
        memory.builder.barrier("shared")
        for number, item in enumerate(items):
            words = [word for x in item for word in x.words]
            first = (memory.invocation + number * memory.workgroup_size) * len(words)
            for i, word in enumerate(words):
                memory.store_shared(first + i, word)
        memory.builder.barrier("shared")

    def _gathered(
        self, kind: Combine, like: Sequence[Int], number: Index, distances: Sequence[int]
    ) -> list[Int]:
        """Combine an item of the members at these XOR distances, which avoids bank conflicts."""
        memory = self.memory
        builder = memory.builder
        size = len(like[0].words)
        own = memory.invocation.value().low

        def item(distance: int) -> list[Int]:
            other = builder.bitwise(Opcode.XOR, own, distance * self.stride)
            invocation = Index.of(Int(builder, (other,), 0, memory.workgroup_size - 1))
            first = (number * memory.workgroup_size + invocation) * (size * len(like))
            return [
                _like(x, [memory.load_shared(first + i * size + j) for j in range(size)])
                for i, x in enumerate(like)
            ]

        def join(a: list[Int], b: list[Int]) -> list[Int]:
            return [_joined(kind, *pair) for pair in zip(a, b)]

        return reduce(join, map(item, distances))

    def total(self, kind: Combine, x: Int) -> Int:
        """An all-reduce: every member gets the total."""
        done = 1
        while done < self.size:
            if self.shuffles:
                x = _joined(kind, x, self._shuffled(x, done))
                done *= 2
            else:
                self._publish([[x]])
                distances = range(0, min(done * _RADIX, self.size), done)
                (x,) = self._gathered(kind, [x], Index(x.builder), distances)
                done *= len(distances)
        return x

    def scatter(self, items: Sequence[Sequence[Int]]) -> list[Share]:
        """A reduce-scatter of sums: member m gets the totals of the items m, m + size and so on."""
        numbers = [self.member + i * self.size for i in range(ceil_div(len(items), self.size))]
        if self.shuffles:
            return list(zip(numbers, self._halved(items)))
        self._publish(items)
        everyone = range(self.size)
        return [
            (number, self._gathered("sum", items[0], number.clamped(0, len(items) - 1), everyone))
            for number in numbers
        ]

    def _halved(self, items: Sequence[Sequence[Int]]) -> list[list[Int]]:
        """In each round, two members keep one item each of every pair, and send the other."""
        builder = self.memory.builder
        found = list(map(list, items))
        for distance in (1 << bit for bit in range(self.size.bit_length() - 1)):
            bit = builder.bitwise(Opcode.AND, self.member.value().low, distance)
            odd = builder.condition(Opcode.NOT_EQUAL, bit, builder.constant(0))

            def exchanged(a: Int, b: Int, odd: Ref = odd, distance: int = distance) -> Int:
                kept, sent = (a, a) if a is b else (select(odd, b, a), select(odd, a, b))
                return _joined("sum", kept, self._shuffled(sent, distance))

            pairs = [found[i : i + 2] for i in range(0, len(found), 2)]
            found = [list(map(exchanged, pair[0], pair[-1])) for pair in pairs]
        return found
