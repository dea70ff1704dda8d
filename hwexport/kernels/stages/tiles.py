"""Multiplies two tiles of signed bytes in shared memory, with or without cooperative matrices.

The tiles are `m` rows of inputs and then `n` rows of weights, each `TILE_DEPTH` words long.
"""

from abc import ABC, abstractmethod

from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Basic, Fragment, Id, Opcode, Pointer, Type
from hwexport.kernels.profiles import MatrixShape
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule

_ROW_MAJOR = 0
_COLUMN_MAJOR = 1


class Tiles(ABC):
    pitch: int
    """The words from one row to the next. It is longer than a row, to spread rows over banks."""

    def __init__(self, code: Elements, schedule: Schedule, m: int, n: int, words: Id = 0) -> None:
        self.code = code
        self.builder = code.builder
        self.schedule = schedule
        self.m = m
        self.n = n
        self._array = code.builder.declare(
            Opcode.SHARED, attribute=max((m + n) * self.pitch, words)
        )
        y, x = code.memory.lanes(TILE_WIDTH)
        self.pixels = [x + p * TILE_WIDTH for p in range(schedule.pixels)]
        self.channels = [y * schedule.channels + t for t in range(schedule.channels)]

    def _pointer(self, index: Index) -> Id:
        m = self.builder
        pointer = m.uses(Pointer("shared", Basic.WORD))
        return m.compute(Opcode.ELEMENT, self._array, index.value().low, type=pointer)

    def _get(self, index: Index) -> Id:
        return self.builder.load(self._pointer(index))

    def put(self, row: Index, k: Index, word: Id) -> None:
        self.builder.store(self._pointer(row * self.pitch + k), word)

    def multiply(self) -> None:
        self.builder.barrier("shared")
        self._accumulate()
        self.builder.barrier("shared")

    @abstractmethod
    def _accumulate(self) -> None: ...

    @abstractmethod
    def results(self) -> list[list[int]]:
        """This invocation's sums, as [pixel][channel]."""


class RegisterTiles(Tiles):
    pitch = TILE_DEPTH + 1

    def __init__(self, code: Elements, schedule: Schedule, m: int, n: int) -> None:
        super().__init__(code, schedule, m, n)
        zero = self.builder.constant(0)
        self._sums = [[self.builder.variable(zero) for _ in self.channels] for _ in self.pixels]

    def _terms(self, a: int, b: int) -> list[int]:
        m = self.builder
        if self.schedule.product == "dot":
            return [m.dot(a, b, True)]
        lanes = (self.code.zero + lane for lane in range(4))
        pairs = ([self.code.field(w, 8, lane, True).low for w in (a, b)] for lane in lanes)
        return [m.compute(Opcode.MULTIPLY, *pair) for pair in pairs]

    def _accumulate(self) -> None:
        m = self.builder
        with repeat(m, TILE_DEPTH, unroll=True) as k:
            inputs = [self._get(row * self.pitch + k) for row in self.pixels]
            weights = [self._get((row + self.m) * self.pitch + k) for row in self.channels]
            for a, variables in zip(inputs, self._sums):
                for b, variable in zip(weights, variables):
                    total = m.load(variable)
                    for term in self._terms(a, b):
                        total = m.compute(Opcode.ADD, total, term)
                    m.store(variable, total)

    def results(self) -> list[list[int]]:
        return [list(map(self.builder.load, variables)) for variables in self._sums]


class CooperativeTiles(Tiles):
    """Each subgroup takes an equal share of the product's fragments."""

    pitch = TILE_DEPTH + 4  # a fragment's rows must start at multiples of 16 bytes

    def __init__(
        self, code: Elements, schedule: Schedule, m: int, n: int, matrix: MatrixShape
    ) -> None:
        super().__init__(code, schedule, m, n, words=m * n)
        builder = self.builder
        self.matrix = matrix
        self._a = builder.uses(Fragment("left", 8, matrix.m, matrix.k))
        self._b = builder.uses(Fragment("right", 8, matrix.k, matrix.n))
        self._c = builder.uses(Fragment("sum", 32, matrix.m, matrix.n))
        subgroups = code.memory.workgroup // matrix.subgroup
        subgroup = Index.of(Int(builder, (builder.built_in(Opcode.SUBGROUP_ID),), 0, subgroups - 1))
        share = m // matrix.m * n // matrix.n // subgroups
        zero = builder.constant(0, self._c)
        self._fragments = []
        for i in range(share):
            down, across = divmod(subgroup * share + i, n // matrix.n)
            self._fragments.append(
                (down * matrix.m, across * matrix.n, builder.variable(zero, self._c))
            )

    def _load(self, type: Type, index: Index, layout: int) -> Id:
        m = self.builder
        how = m.constant(layout), m.constant(self.pitch)
        return m.compute(Opcode.FRAGMENT_LOAD, self._pointer(index), *how, type=type)

    def _accumulate(self) -> None:
        m = self.builder
        for k in range(0, TILE_DEPTH, self.matrix.k // 4):
            for row, column, variable in self._fragments:
                a = self._load(self._a, row * self.pitch + k, _ROW_MAJOR)
                b = self._load(self._b, (column + self.m) * self.pitch + k, _COLUMN_MAJOR)
                operands = a, b, m.load(variable, self._c)
                m.store(variable, m.emit(Opcode.FRAGMENT_MULTIPLY_ADD, *operands, type=self._c))

    def results(self) -> list[list[int]]:
        """Which invocation holds which element is not specified, so they go through memory."""
        m = self.builder
        how = m.constant(_COLUMN_MAJOR), m.constant(self.m)
        for row, column, variable in self._fragments:
            pointer = self._pointer(column * self.m + row)
            m.emit(Opcode.FRAGMENT_STORE, pointer, m.load(variable, self._c), *how)
        m.barrier("shared")
        return [[self._get(c * self.m + p) for c in self.channels] for p in self.pixels]
