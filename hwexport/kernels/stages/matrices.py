"""The stage for a product of two run-time matrices, and its schedules."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Value
from hwexport.ir.ops.reductions import MatMul
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, fits_word, words_for
from hwexport.kernels.costs import EPILOGUE, GROUP, PASS
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import FLOATS
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.base import SumStage
from hwexport.kernels.stages.products import FloatProducts, IntegerProducts, Products
from hwexport.kernels.storage import Packing
from hwexport.kernels.strides import Strides

_ROWS = (1, 2, 3, 4)
_PLANES = (1, 2, 3, 4, 6, 8)
_UNPACK = 3


@dataclass(frozen=True)
class MatrixProblem:
    matrices: int
    rows: int
    depth: int
    result: Packing
    words: int
    """Of one integer accumulator."""
    products: tuple[str, ...]
    """The ways to multiply that give the exact sums."""

    @staticmethod
    def of(step: FusionGroup) -> "MatrixProblem":
        node = step.product
        assert node and isinstance(node.op, MatMul)
        (a, b) = node.inputs
        y = node.output.bounds
        products = ["integer"]
        if all(fits_word(x.bounds.min, x.bounds.max) for x in (a, b)):
            peak = a.channels * math.prod(max(x.bounds.magnitude.max(), 1) for x in (a, b))
            products += [n for n in ("float", "double") if peak < 1 << FLOATS[n].width - 1]
        places = step.factors
        packed = all(p and _lies_in_words(p) for p in places) and a.channels % 4 == 0
        signed = any(p and p.source.bounds.signed for p in places)
        if packed and signed and node.op.transposed and fits_word(y.min, y.max):
            products.append("dot")
        words = words_for(y.min, y.max)
        result = Packing.of(step.result)
        matrices = math.prod(a.shape[:-2])
        return MatrixProblem(matrices, a.shape[-2], a.channels, result, words, tuple(products))

    def blocks(self, s: Schedule, workgroup: int) -> tuple[int, ...]:
        """`patch` has a workgroup for each matrix, block of rows and block of channels.

        `flat` has an invocation for each matrix, tile of rows and tile of channels.
        """
        width, height = (s.width, workgroup // s.width) if s.spread == "patch" else (1, 1)
        tall = s.pixels * width
        wide = s.channels * height
        return self.matrices, ceil_div(self.rows, tall), ceil_div(self.result.channels, wide)

    def groups(self, s: Schedule, workgroup: int) -> int:
        count = math.prod(self.blocks(s, workgroup))
        return count if s.spread == "patch" else ceil_div(count, workgroup)

    def group_cost(self, s: Schedule, profile: Profile) -> float:
        outputs = s.pixels * min(s.channels, self.result.channels)
        each = {"integer": 3 * self.words**3, "dot": 0.25}.get(s.product, 1)
        load = 3 if profile.addresses and s.spread == "patch" else profile.load_cost
        read = load / 4 if s.product == "dot" else load / 2 + _UNPACK
        term = outputs * each + (s.pixels + outputs / s.pixels) * read
        passes = self.depth // s.unroll[2] * (PASS + outputs * self.words)
        finish = outputs * (EPILOGUE + profile.load_cost / self.result.lanes / 2)
        return GROUP + self.depth * term + passes + finish

    def cost(self, s: Schedule, profile: Profile) -> float:
        return profile.waves(self.groups(s, profile.workgroup)) * self.group_cost(s, profile)

    def schedules(self, profile: Profile) -> Iterator[Schedule]:
        allowed = {"integer": True, "dot": profile.traits.dot}
        products = [name for name in self.products if allowed.get(name, profile.addresses)]
        widths = [0, *(n for n in divisors(profile.workgroup) if n < 2 * self.rows)]
        for product, rows, planes in itertools.product(products, _ROWS, _PLANES):
            channels = planes * self.result.lanes
            words = self.words if product == "integer" else 1
            fits = rows * channels * words <= profile.accumulators or rows == planes == 1
            if fits and rows <= self.rows and planes <= self.result.planes:
                unit = 4 if product == "dot" else 1
                room = max(profile.body // (max(rows * channels, 8) * words**3), 1)
                terms = unit * max(d for d in divisors(self.depth // unit) if d <= room)
                for width in widths:
                    spread = Schedule("patch" if width else "flat", product, rows, channels)
                    yield replace(spread, unroll=(1, 1, terms), width=width)


def _lies_in_words(place: Strides) -> bool:
    """Each four neighbours on the last axis are the bytes of one word."""
    aligned = math.gcd(place.start, place.source.channels, *place.steps[:-1]) % 4 == 0
    return aligned and place.steps[-1] == 1 and Packing.of(place.source).bits == 8


class MatrixStage(SumStage):
    """An invocation holds a tile of the result, and reads a few terms of its rows in each pass."""

    def __init__(
        self, step: FusionGroup, work: MatrixProblem, schedule: Schedule, profile: Profile
    ) -> None:
        assert step.product and isinstance(step.product.op, MatMul)
        self.step = step
        self.node = step.product
        self.work = work
        self.schedule = schedule
        self.groups = work.groups(schedule, profile.workgroup)
        self.cost = work.group_cost(schedule, profile)
        self._transposed = step.product.op.transposed
        self._places = dict(zip(self.node.inputs, step.factors))

    def _locate(self, code: Elements, group: Index) -> tuple[Index, list[Index], Index, int | None]:
        """An invocation's matrix, rows and tile of channels, and the test that it has any."""
        s = self.schedule
        memory = code.memory
        blocks = self.work.blocks(s, memory.workgroup)
        if s.spread == "flat":
            at = group * memory.workgroup + memory.lane
            count = math.prod(blocks)
            tile, matrix, down = at.clamped(0, count - 1).unravel((blocks[2], *blocks[:2]))
            return matrix, [down + p * blocks[1] for p in range(s.pixels)], tile, at.inside(count)
        (matrix, down, across) = group.unravel(blocks)
        (y, x) = memory.lanes(s.width)
        rows = [(down * s.pixels + p) * s.width + x for p in range(s.pixels)]
        return matrix, rows, across * (memory.workgroup // s.width) + y, None

    def _position(self, x: Value, parts: Sequence[Index]) -> tuple[Value, Index, Index]:
        """The tensor, row and channel at which an element of an operand is read."""
        place = self._places[x] or Strides.plain(x)
        flat = sum((p * n for p, n in zip(parts, place.steps)), parts[0] * 0 + place.start)
        return place.source, *divmod(flat, place.source.channels)

    def emit(self, code: Elements, group: Index) -> None:
        s = self.schedule
        m = code.builder
        (a, b) = self.node.inputs
        y = self.node.output.bounds
        matrix, rows, tile, wanted = self._locate(code, group)
        outer = matrix.unravel(a.shape[:-2])
        terms = s.unroll[2]
        channels = self.channels(tile, min(s.channels, self.work.result.channels))
        sums = [[RunningTotal(m, "sum", y.min, y.max) for _ in channels] for _ in rows]
        products: Products = (
            FloatProducts(1, FLOATS[s.product]) if s.product in FLOATS else IntegerProducts(1, 32)
        )
        with products.round(code, sums), repeat(m, self.work.depth // terms) as turn:
            for k in (turn * terms + i for i in range(0, terms, 4 if s.product == "dot" else 1)):
                for unit, n in enumerate(channels):
                    right = self._position(b, [*outer, *((n, k) if self._transposed else (k, n))])
                    for p, row in enumerate(rows):
                        left = self._position(a, [*outer, row, k])
                        if s.product == "dot":
                            sums[p][unit].take(_dot(code, left, right))
                        else:
                            products.add(p, unit, code.at(*left), code.at(*right))
            products.commit()
        for row, totals in zip(rows, sums):
            inside = m.both(wanted, row.inside(self.work.rows))
            results = [total.result() for total in totals]
            self.finish_row(code, matrix * self.work.rows + row, inside, tile, results)


def _dot(code: Elements, *operands: tuple[Value, Index, Index]) -> Int:
    signed, other = sorted(operands, key=lambda operand: not operand[0].bounds.signed)
    (a,), (b,) = (code.cell(x, row, divmod(at, 4)[0]) for x, row, at in (signed, other))
    return Int(code.builder, (code.builder.dot(a, b, other[0].bounds.signed),), -(1 << 17), 1 << 17)
