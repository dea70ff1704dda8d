"""One C function while it is written: its kernel IR, and the buffers that are its parameters.

A workgroup of the kernel IR is one SIMD vector, and a function is one workgroup with its own loops.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array, Value
from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import WORD_RANGE, Int
from hwexport.kernels.codegen.ir import BasicType, MemoryPlace, Opcode, Ref
from hwexport.targets.c.cpus import Cpu

DType = np.dtype[Any]
SCRATCH = "scratch"
_LINE = 64


@dataclass(frozen=True)
class Buffer:
    """Bytes from `start` on, in the function's parameter `name`."""

    name: str
    start: Index

    def __add__(self, distance: Index | int) -> "Buffer":
        return Buffer(self.name, self.start + distance)


def kind_of(dtype: DType) -> str:
    """How an element of up to 32 bits is read."""
    return "i32" if dtype.itemsize >= 4 else f"{dtype.kind}{8 * dtype.itemsize}"


def tensor_bytes(x: Value) -> int:
    """A stored tensor is row-major, in the narrowest type that holds its range."""
    return x.size * x.bounds.dtype.itemsize


def inner_sizes(counts: Sequence[int], most: int) -> list[int]:
    """A divisor of each loop's count, as large as can be from the innermost on: `most` in all."""
    sizes = [1] * len(counts)
    for axis in reversed(range(len(counts))):
        room = max(most // math.prod(sizes), 1)
        sizes[axis] = max(n for n in divisors(counts[axis]) if n <= room)
        if sizes[axis] < counts[axis]:
            break
    return sizes


class Routine:
    """A `read` may pass the end of its buffer by less than a vector of words."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.builder = KernelBuilder(cpu.lanes)
        self.zero = Index(self.builder)
        self.tensors: dict[str, Value] = {}
        self.constants: dict[str, tuple[Hashable, bytes]] = {}
        """Each with a key. Equal keys stand for equal bytes, whatever the parameters' values."""
        self.scratch_bytes = 0
        self._names: dict[Hashable, str] = {}
        self._lane = self.builder.built_in(Opcode.LOCAL_INDEX)

    # Buffers

    def tensor(self, x: Value) -> Buffer:
        name = self._names.setdefault(x, f"t{len(self.tensors)}")
        self.tensors[name] = x
        return Buffer(name, self.zero)

    def constant(self, array: Array, key: Hashable = None) -> Buffer:
        """An array that depends on a parameter needs a key, or its values would shape the code."""
        data = array.tobytes()
        key = data if key is None else (key, array.shape, array.dtype)
        name = self._names.setdefault(key, f"c{len(self.constants)}")
        self.constants[name] = key, data
        return Buffer(name, self.zero)

    def scratch(self, size: int) -> Buffer:
        """Memory that lasts for one call."""
        line = _LINE if self.cpu.lanes > 1 else 4
        start = ceil_div(self.scratch_bytes, line) * line
        self.scratch_bytes = start + size
        return Buffer(SCRATCH, self.zero + start)

    # Loads and stores

    def _access(self, at: Buffer, kind: str, lanes: int = 1) -> tuple[list[Ref], MemoryPlace]:
        terms = at.start.terms
        factors = tuple(factor for _, factor in terms)
        access = MemoryPlace(at.name, kind, factors, at.start.offset, at.start.hi, lanes)
        return [x.low for x, _ in terms], access

    def read_word(self, at: Buffer, kind: str = "i32") -> Ref:
        """Equal reads in one scope are merged, so write a place before it is first read."""
        terms, access = self._access(at, kind)
        return self.builder.compute(Opcode.READ, *terms, attribute=access)

    def write_word(self, at: Buffer, word: Ref, kind: str = "i32") -> None:
        """Stores as many lanes as the address has."""
        lanes = max((x.hi + 1 for x, _ in at.start.terms if x.low == self._lane), default=1)
        terms, access = self._access(at, kind, lanes)
        self.builder.emit(Opcode.WRITE, word, *terms, type=BasicType.VOID, attribute=access)

    def read(self, array: Buffer, index: Index, dtype: DType, lo: int, hi: int) -> Int:
        """An element of an array, which is known to lie in `lo..hi`."""
        at = array + index * dtype.itemsize
        low = self.read_word(at, kind_of(dtype))
        if WORD_RANGE[0] <= lo and hi <= WORD_RANGE[1]:
            return Int(self.builder, (low,), lo, hi)
        high = self.read_word(at + 4) if dtype.itemsize == 8 else self.builder.constant(0)
        return Int(self.builder, (low, high), lo, hi)

    def write(self, array: Buffer, index: Index, dtype: DType, x: Int) -> None:
        at = array + index * dtype.itemsize
        self.write_word(at, x.low, kind_of(dtype))
        if dtype.itemsize == 8:
            self.write_word(at + 4, x.high)

    def intrinsic(self, name: str, *words: Ref) -> Ref:
        """Calls `v_NAME` if an operand is a vector, and `hw_NAME` otherwise."""
        return self.builder.compute(Opcode.INTRINSIC, *words, attribute=name)

    def call(self, name: str, pointers: Sequence[Buffer], numbers: Sequence[int]) -> None:
        """Calls `hw_NAME`, which may write through the first pointer."""
        terms, accesses = zip(*(self._access(at, "u8") for at in pointers))
        words = *itertools.chain(*terms), *map(self.builder.constant, numbers)
        self.builder.emit(Opcode.CALL, *words, type=BasicType.VOID, attribute=(name, accesses))

    # Loops

    def lane(self, count: int) -> Index:
        """The lane's number, where only the first `count` are in use."""
        return Index.of(Int(self.builder, (self._lane,), 0, count - 1))

    def is_scattered(self, index: Index) -> bool:
        """Whether the lanes' indices are known to be neither equal nor consecutive."""
        steps = [(x.low, k) for x, k in index.terms if x.low in self.builder.lane_dependent]
        return steps not in ([], [(self._lane, 1)])

    def spans(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Starts and lengths that cover `count`: a loop over whole spans, and then the rest."""
        whole, rest = divmod(count, size)
        if whole:
            with self.builder.scope(), repeat(self.builder, whole) as number:
                yield number * size, size
        if rest:
            with self.builder.scope():
                yield self.zero + whole * size, rest

    def vectors(self, count: int) -> Iterator[Index]:
        """The numbers below `count`, a vector at a time."""
        for start, length in self.spans(count, self.cpu.lanes):
            yield start + self.lane(length)

    def tiles(self, count: int, size: int) -> Iterator[Index]:
        """A loop over the starts of tiles of one size. The last can overlap the one before."""
        with self.builder.scope(), repeat(self.builder, ceil_div(count, size)) as number:
            yield (number * size).clamped(0, count - size)

    def nest(self, counts: Sequence[int], most: int) -> Iterator[list[tuple[Index, ...]]]:
        """Nested loops, unrolled from the innermost on. Yields up to `most` of their iterations."""
        with ExitStack() as loops:
            axes = []
            for count, size in zip(counts, inner_sizes(counts, most)):
                start = loops.enter_context(repeat(self.builder, count // size)) * size
                axes.append([start + n for n in range(size)])
            yield list(itertools.product(*axes))

    def copy(self, to: Buffer, source: Buffer, size: int) -> None:
        for i in self.vectors(size // 4):
            self.write_word(to + i * 4, self.read_word(source + i * 4))
        for i in self.vectors(size % 4):
            rest = i + size // 4 * 4
            self.write_word(to + rest, self.read_word(source + rest, "u8"), "u8")

    def fill(self, to: Buffer, count: int, dtype: DType, number: int) -> None:
        """Set `count` elements to the number."""
        words = count * dtype.itemsize // 4 if dtype.itemsize < 4 else 0
        if words:
            pattern = np.full(4, number, dtype).view("<u4")[0]
            for i in self.vectors(words):
                self.write_word(to + i * 4, self.builder.constant(int(pattern)))
        done = words * 4 // dtype.itemsize
        for i in self.vectors(count - done):
            self.write(to, i + done, dtype, Int.of(self.builder, number))
