"""Multiplies two tiles of signed bytes in shared memory, with or without cooperative matrices.

The tiles are `m` rows of inputs and then `n` rows of weights, each `TILE_DEPTH` words long.
"""

from abc import ABC, abstractmethod

from hwexport.targets.spirv.elements import Elements
from hwexport.targets.spirv.index import Index, repeat
from hwexport.targets.spirv.integers import Int
from hwexport.targets.spirv.opcodes import (
    Access,
    BuiltIn,
    Capability,
    Op,
    Scope,
    Semantics,
    Storage,
)
from hwexport.targets.spirv.profiles import Matrix
from hwexport.targets.spirv.schedules import TILE_DEPTH, TILE_WIDTH, Schedule

_A, _B, _ACCUMULATOR = 0, 1, 2
_ROW_MAJOR, _COLUMN_MAJOR = 0, 1
_ALL_SIGNED = 0xF


class Tiles(ABC):
    pitch: int
    """The words from one row to the next. It is longer than a row, to spread rows over banks."""
    access: tuple[int, ...] = ()

    def __init__(self, code: Elements, schedule: Schedule, m: int, n: int, words: int = 0) -> None:
        self.code, self.module, self.schedule, self.m, self.n = code, code.module, schedule, m, n
        module, length = code.module, max((m + n) * self.pitch, words)
        array = module.type(Op.TypeArray, module.word, module.constant(length))
        self._array = module.global_variable(Storage.Workgroup, array)
        y, x = code.memory.lanes(TILE_WIDTH)
        self.pixels = [x + p * TILE_WIDTH for p in range(schedule.pixels)]
        self.channels = [y * schedule.channels + t for t in range(schedule.channels)]

    def _pointer(self, index: Index) -> int:
        m = self.module
        kind = m.pointer(Storage.Workgroup, m.word)
        return m.pure(Op.AccessChain, kind, self._array, index.value().low)

    def _get(self, index: Index) -> int:
        return self.module.fresh(Op.Load, self.module.word, self._pointer(index), *self.access)

    def put(self, row: Index, k: Index, word: int) -> None:
        self.module.emit(Op.Store, self._pointer(row * self.pitch + k), word, *self.access)

    def multiply(self) -> None:
        self.module.barrier(Semantics.WorkgroupMemory)
        self._accumulate()
        self.module.barrier(Semantics.WorkgroupMemory)

    @abstractmethod
    def _accumulate(self) -> None: ...

    @abstractmethod
    def results(self) -> list[list[int]]:
        """This invocation's sums, as [pixel][channel]."""


class RegisterTiles(Tiles):
    pitch = TILE_DEPTH + 1

    def __init__(self, code: Elements, schedule: Schedule, m: int, n: int) -> None:
        super().__init__(code, schedule, m, n)
        zero = self.module.constant(0)
        self._sums = [[self.module.variable(zero) for _ in self.channels] for _ in self.pixels]

    def _terms(self, a: int, b: int) -> list[int]:
        m = self.module
        if self.schedule.product == "dot":
            return [m.dot(a, b, True)]
        lanes = (self.code.zero + lane for lane in range(4))
        pairs = ([self.code.field(w, 8, lane, True).low for w in (a, b)] for lane in lanes)
        return [m.compute(Op.IMul, *pair) for pair in pairs]

    def _accumulate(self) -> None:
        m = self.module
        with repeat(m, TILE_DEPTH, unroll=True) as k:
            inputs = [self._get(row * self.pitch + k) for row in self.pixels]
            weights = [self._get((row + self.m) * self.pitch + k) for row in self.channels]
            for a, variables in zip(inputs, self._sums):
                for b, variable in zip(weights, variables):
                    total = m.get(variable)
                    for term in self._terms(a, b):
                        total = m.compute(Op.IAdd, total, term)
                    m.set(variable, total)

    def results(self) -> list[list[int]]:
        return [list(map(self.module.get, variables)) for variables in self._sums]


class CooperativeTiles(Tiles):
    """Each subgroup takes an equal share of the product's fragments."""

    pitch = TILE_DEPTH + 4  # a fragment's rows must start at multiples of 16 bytes
    access = (Access.NonPrivatePointer,)

    def __init__(self, code: Elements, schedule: Schedule, m: int, n: int, matrix: Matrix) -> None:
        super().__init__(code, schedule, m, n, words=m * n)
        module, self.matrix = self.module, matrix
        module.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}
        self._a = self._type(8, matrix.m, matrix.k, _A)
        self._b = self._type(8, matrix.k, matrix.n, _B)
        self._c = self._type(32, matrix.m, matrix.n, _ACCUMULATOR)
        subgroups = code.memory.workgroup // matrix.subgroup
        subgroup = Index.of(Int(module, (module.built_in(BuiltIn.SubgroupId),), 0, subgroups - 1))
        share = m // matrix.m * n // matrix.n // subgroups
        nothing = module.constant(0, kind=module.integer(32, signed=True))
        zero = module.declare(Op.ConstantComposite, self._c, nothing)
        self._fragments = []
        for i in range(share):
            down, across = divmod(subgroup * share + i, n // matrix.n)
            self._fragments.append(
                (down * matrix.m, across * matrix.n, module.variable(zero, self._c))
            )

    def _type(self, bits: int, rows: int, columns: int, use: int) -> int:
        m = self.module
        numbers = map(m.constant, (Scope.Subgroup, rows, columns, use))
        return m.type(Op.TypeCooperativeMatrix, m.integer(bits, signed=True), *numbers)

    def _load(self, kind: int, index: Index, layout: int) -> int:
        m = self.module
        how = m.constant(layout), m.constant(self.pitch), *self.access
        return m.pure(Op.CooperativeMatrixLoad, kind, self._pointer(index), *how)

    def _accumulate(self) -> None:
        m = self.module
        for k in range(0, TILE_DEPTH, self.matrix.k // 4):
            for row, column, variable in self._fragments:
                a = self._load(self._a, row * self.pitch + k, _ROW_MAJOR)
                b = self._load(self._b, (column + self.m) * self.pitch + k, _COLUMN_MAJOR)
                operands = a, b, m.get(variable, self._c), _ALL_SIGNED
                m.set(variable, m.fresh(Op.CooperativeMatrixMulAdd, self._c, *operands))

    def results(self) -> list[list[int]]:
        """Which invocation holds which element is not specified, so they go through memory."""
        m = self.module
        how = m.constant(_COLUMN_MAJOR), m.constant(self.m), *self.access
        for row, column, variable in self._fragments:
            pointer = self._pointer(column * self.m + row)
            m.emit(Op.CooperativeMatrixStore, pointer, m.get(variable, self._c), *how)
        m.barrier(Semantics.WorkgroupMemory)
        return [[self._get(c * self.m + p) for c in self.channels] for p in self.pixels]
