"""Multiplies two tiles of signed bytes in shared memory, with or without cooperative matrices."""

from abc import ABC, abstractmethod

from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import BasicType, Fragment, Opcode, Pointer, Ref, Type
from hwexport.kernels.profiles import MatrixShape
from hwexport.kernels.schedules import TILE_DEPTH, TILE_WIDTH, Schedule

_ROW_MAJOR = 0
_COLUMN_MAJOR = 1


class Tiles(ABC):
    """Shared memory holds `rows` rows of inputs and then `columns` rows of weights.

    Each row is `TILE_DEPTH` words long.
    """

    pitch: int
    """The words from one row to the next. Rows are padded, to avoid bank conflicts."""

    def __init__(
        self,
        emitter: ElementEmitter,
        schedule: Schedule,
        rows: int,
        columns: int,
        min_words: int = 0,
    ) -> None:
        self.emitter = emitter
        self.builder = emitter.builder
        self.schedule = schedule
        self.rows = rows
        self.columns = columns
        self._array = emitter.builder.declare(
            Opcode.SHARED,
            Pointer("shared", BasicType.WORD),
            max((rows + columns) * self.pitch, min_words),
        )
        y, x = emitter.memory.grid_position(TILE_WIDTH)
        self.pixels = [x + p * TILE_WIDTH for p in range(schedule.pixels)]
        self.channels = [y * schedule.channels + t for t in range(schedule.channels)]

    def _pointer(self, index: Index) -> Ref:
        builder = self.builder
        pointer = builder.uses(Pointer("shared", BasicType.WORD))
        return builder.compute(Opcode.ELEMENT, self._array, index.value().low, type=pointer)

    def _get(self, index: Index) -> Ref:
        return self.builder.load(self._pointer(index))

    def put(self, row: Index, k: Index, word: Ref) -> None:
        """Store word `k` of a row."""
        self.builder.store(self._pointer(row * self.pitch + k), word)

    def multiply(self) -> None:
        """Add the product of the staged tiles to the sums."""
        self.builder.barrier("shared")
        self._accumulate()
        self.builder.barrier("shared")

    @abstractmethod
    def _accumulate(self) -> None: ...

    @abstractmethod
    def results(self) -> list[list[Ref]]:
        """This invocation's sums, as [pixel][channel]."""


class RegisterTiles(Tiles):
    """Each invocation accumulates its own pixels and channels."""

    pitch = TILE_DEPTH + 1

    def __init__(
        self, emitter: ElementEmitter, schedule: Schedule, rows: int, columns: int
    ) -> None:
        super().__init__(emitter, schedule, rows, columns)
        zero = self.builder.constant(0)
        self._sums = [[self.builder.variable(zero) for _ in self.channels] for _ in self.pixels]

    def _terms(self, a: Ref, b: Ref) -> list[Ref]:
        builder = self.builder
        if self.schedule.product == "dot":
            return [builder.dot(a, b, True)]
        lanes = (self.emitter.zero + lane for lane in range(4))
        pairs = ([self.emitter.field(w, 8, lane, True).low for w in (a, b)] for lane in lanes)
        return [builder.compute(Opcode.MULTIPLY, *pair) for pair in pairs]

    def _accumulate(self) -> None:
        builder = self.builder
        with repeat(builder, TILE_DEPTH, unroll=True) as k:
            inputs = [self._get(row * self.pitch + k) for row in self.pixels]
            weights = [self._get((row + self.rows) * self.pitch + k) for row in self.channels]
            for a, variables in zip(inputs, self._sums):
                for b, variable in zip(weights, variables):
                    total = builder.load(variable)
                    for term in self._terms(a, b):
                        total = builder.compute(Opcode.ADD, total, term)
                    builder.store(variable, total)

    def results(self) -> list[list[Ref]]:
        return [list(map(self.builder.load, variables)) for variables in self._sums]


class CooperativeTiles(Tiles):
    """Each subgroup accumulates an equal share of the result's fragments."""

    pitch = TILE_DEPTH + 4  # a fragment's rows must start at multiples of 16 bytes

    def __init__(
        self,
        emitter: ElementEmitter,
        schedule: Schedule,
        rows: int,
        columns: int,
        matrix: MatrixShape,
    ) -> None:
        super().__init__(emitter, schedule, rows, columns, min_words=rows * columns)
        builder = self.builder
        self.matrix = matrix
        self._left_type = builder.uses(Fragment("left", 8, matrix.m, matrix.k))
        self._right_type = builder.uses(Fragment("right", 8, matrix.k, matrix.n))
        self._sum_type = builder.uses(Fragment("sum", 32, matrix.m, matrix.n))
        subgroups = emitter.memory.workgroup_size // matrix.subgroup
        subgroup = Index.of(Int(builder, (builder.built_in(Opcode.SUBGROUP_ID),), 0, subgroups - 1))
        per_subgroup = rows // matrix.m * columns // matrix.n // subgroups
        zero = builder.constant(0, self._sum_type)
        self._fragments = []
        for i in range(per_subgroup):
            down, across = divmod(subgroup * per_subgroup + i, columns // matrix.n)
            self._fragments.append(
                (down * matrix.m, across * matrix.n, builder.variable(zero, self._sum_type))
            )

    def _load(self, type: Type, index: Index, layout: int) -> Ref:
        builder = self.builder
        layout_and_pitch = builder.constant(layout), builder.constant(self.pitch)
        return builder.compute(
            Opcode.FRAGMENT_LOAD, self._pointer(index), *layout_and_pitch, type=type
        )

    def _accumulate(self) -> None:
        builder = self.builder
        for k in range(0, TILE_DEPTH, self.matrix.k // 4):
            for row, column, variable in self._fragments:
                a = self._load(self._left_type, row * self.pitch + k, _ROW_MAJOR)
                weight_row = column + self.rows
                b = self._load(self._right_type, weight_row * self.pitch + k, _COLUMN_MAJOR)
                total = builder.load(variable, self._sum_type)
                total = builder.emit(Opcode.FRAGMENT_MULTIPLY_ADD, a, b, total, type=self._sum_type)
                builder.store(variable, total)

    def results(self) -> list[list[Ref]]:
        """A fragment's layout over the invocations is unspecified, so it goes through memory."""
        builder = self.builder
        layout_and_pitch = builder.constant(_COLUMN_MAJOR), builder.constant(self.rows)
        for row, column, variable in self._fragments:
            pointer = self._pointer(column * self.rows + row)
            operands = pointer, builder.load(variable, self._sum_type), *layout_and_pitch
            builder.emit(Opcode.FRAGMENT_STORE, *operands, type=BasicType.VOID)
        builder.barrier("shared")
        return [[self._get(c * self.rows + p) for c in self.channels] for p in self.pixels]
