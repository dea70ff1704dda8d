"""Multiplies two tiles of bytes in shared memory, with or without cooperative matrices."""

import itertools
from abc import ABC, abstractmethod

from hwexport.ir.factors import divisors
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import QUAD, BasicType, Fragment, Opcode, Ref, Type
from hwexport.kernels.profiles import MatrixShape
from hwexport.kernels.schedules import TILE_DEPTH, TILE_PADDING, TILE_WIDTH, Schedule, tiled_shape

_ROW_MAJOR = 0
_COLUMN_MAJOR = 1


class Tiles(ABC):
    """Shared memory holds `rows` rows of inputs and then `columns` rows of weights.

    Each row is `depth` words long, and starts `pitch` words after the one before.
    """

    def __init__(self, emitter: ElementEmitter, schedule: Schedule) -> None:
        self.emitter = emitter
        self.builder = emitter.builder
        self.memory = emitter.memory
        self.schedule = schedule
        self.rows, self.columns = tiled_shape(schedule, self.memory.workgroup_size)
        self.depth = TILE_DEPTH * schedule.unroll[2]
        self.pitch = self.depth + TILE_PADDING
        y, x = self.memory.grid_position(TILE_WIDTH)
        self.pixels = [x + p * TILE_WIDTH for p in range(schedule.pixels)]
        self.channels = [y * schedule.channels + t for t in range(schedule.channels)]

    def put(self, row: Index, k: Index, word: Ref) -> None:
        """Store word `k` of a row."""
        self.memory.store_shared(row * self.pitch + k, word)

    @abstractmethod
    def multiply(self) -> None:
        """Add the product of the staged tiles to the sums."""

    @abstractmethod
    def results(self) -> list[list[Ref]]:
        """This invocation's sums, as [pixel][channel]."""


class RegisterTiles(Tiles):
    """Each invocation accumulates its own pixels and channels. `signed` is about the inputs."""

    def __init__(self, emitter: ElementEmitter, schedule: Schedule, signed: bool) -> None:
        super().__init__(emitter, schedule)
        self._signed = signed
        zero = self.builder.constant(0)
        self._sums = [[self.builder.variable(zero) for _ in self.channels] for _ in self.pixels]

    def _terms(self, weights: Ref, inputs: Ref) -> list[Ref]:
        builder = self.builder
        if self.schedule.product == "dot":
            return [builder.dot(weights, inputs, self._signed)]
        lanes = (self.emitter.zero + lane for lane in range(4))
        pairs = ([self.emitter.field(w, 8, i, True).low for w in (weights, inputs)] for i in lanes)
        return [builder.compute(Opcode.MULTIPLY, *pair) for pair in pairs]

    def multiply(self) -> None:
        builder = self.builder
        load = self.memory.load_shared
        unroll = self.schedule.product == "dot"
        with repeat(builder, self.depth // QUAD, unroll) as quad:
            for pixel, variables in zip(self.pixels, self._sums):
                for channel, variable in zip(self.channels, variables):
                    total = builder.load(variable)
                    for k in (quad * QUAD + i for i in range(QUAD)):
                        weights = load((channel + self.rows) * self.pitch + k)
                        for term in self._terms(weights, load(pixel * self.pitch + k)):
                            total = builder.compute(Opcode.ADD, total, term)
                    builder.store(variable, total)

    def results(self) -> list[list[Ref]]:
        return [list(map(self.builder.load, variables)) for variables in self._sums]


class CooperativeTiles(Tiles):
    """Each subgroup accumulates a block of the result's fragments, which is nearly square."""

    def __init__(self, emitter: ElementEmitter, schedule: Schedule, matrix: MatrixShape) -> None:
        super().__init__(emitter, schedule)
        builder = self.builder
        self.matrix = matrix
        self._left_type = builder.uses(Fragment("left", 8, matrix.m, matrix.k))
        self._right_type = builder.uses(Fragment("right", 8, matrix.k, matrix.n))
        self._sum_type = builder.uses(Fragment("sum", 32, matrix.m, matrix.n))
        subgroups = self.memory.workgroup_size // matrix.subgroup
        subgroup = Index.of(Int(builder, (builder.built_in(Opcode.SUBGROUP_ID),), 0, subgroups - 1))
        down = self.rows // matrix.m
        across = self.columns // matrix.n
        each = down * across // subgroups
        shapes = [(n, each // n) for n in divisors(each) if not down % n + across % (each // n)]
        height, width = min(shapes, key=sum)
        top, left = divmod(subgroup, across // width)
        zero = builder.constant(0, self._sum_type)
        self._fragments = [
            (
                (top * height + i) * matrix.m,
                (left * width + j) * matrix.n,
                builder.variable(zero, self._sum_type),
            )
            for i, j in itertools.product(range(height), range(width))
        ]

    def _load(self, type: Type, index: Index, layout: int) -> Ref:
        builder = self.builder
        layout_and_pitch = builder.constant(layout), builder.constant(self.pitch)
        pointer = self.memory.shared_element(index)
        return builder.compute(Opcode.FRAGMENT_LOAD, pointer, *layout_and_pitch, type=type)

    def multiply(self) -> None:
        builder = self.builder
        words = self.matrix.k // 4
        with repeat(builder, self.depth // words, unroll=True) as step:
            k = step * words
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
        builder.barrier("shared")
        for row, column, variable in self._fragments:
            pointer = self.memory.shared_element(column * self.rows + row)
            operands = pointer, builder.load(variable, self._sum_type), *layout_and_pitch
            builder.emit(Opcode.FRAGMENT_STORE, *operands, type=BasicType.VOID)
        builder.barrier("shared")
        load = self.memory.load_shared
        return [[load(c * self.rows + p) for c in self.channels] for p in self.pixels]
