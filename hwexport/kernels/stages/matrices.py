"""The schedules, the cost model and the stage for a product of two run-time matrices."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Value
from hwexport.ir.ops.reductions import MatMul
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.integers import WORD_RANGE, Int, RunningTotal, fits_word, words_for
from hwexport.kernels.codegen.ir import Ref
from hwexport.kernels.costs import ITERATION_COST, RESULT_COST, UNPACK_COST, WORKGROUP_COST
from hwexport.kernels.cpu_costs import spill_cost, vectors
from hwexport.kernels.groups import FusionGroup
from hwexport.kernels.problem import FLOATS
from hwexport.kernels.profiles import Profile
from hwexport.kernels.schedules import Schedule
from hwexport.kernels.stages.base import RowCells, SumStage, epilogue, store_rows, tile_channels
from hwexport.kernels.stages.products import FloatProducts, IntegerProducts, Products
from hwexport.kernels.storage import ByteForm, Packing
from hwexport.kernels.strides import StridedView

_ROWS = (1, 2, 3, 4)
_PLANES = (1, 2, 3, 4, 6, 8)

_Element = tuple[Value, Index, Index]
"""A stored tensor, a row and a channel."""


@dataclass(frozen=True)
class MatrixProblem:
    """The problem shape of `matrices` products, each of `rows` by `depth` times `depth` by N."""

    matrices: int
    rows: int
    depth: int
    result: Packing
    accumulator_words: int
    """The size of an integer accumulator: 1 or 2."""
    products: tuple[str, ...]
    """The values of `Schedule.product` that give exact sums."""

    @staticmethod
    def of(group: FusionGroup) -> "MatrixProblem":
        node = group.matmul
        assert node and isinstance(node.op, MatMul)
        a, b = node.inputs
        y = node.output.bounds
        products = ["integer"]
        if all(fits_word(x.bounds.min, x.bounds.max) for x in (a, b)):
            peak = a.channels * math.prod(max(x.bounds.magnitude.max(), 1) for x in (a, b))
            products += [n for n in ("float", "double") if peak < 1 << FLOATS[n].width - 1]
        views = group.matmul_operands
        packed = all(view and _lies_in_words(view) for view in views) and a.channels % 4 == 0
        signed = any(view and view.source.bounds.signed for view in views)
        if packed and signed and node.op.transposed and fits_word(y.min, y.max):
            products.append("dot")
        words = words_for(y.min, y.max)
        result = Packing.of(group.result)
        matrices = math.prod(a.shape[:-2])
        return MatrixProblem(matrices, a.shape[-2], a.channels, result, words, tuple(products))

    def blocks(self, schedule: Schedule, workgroup_size: int) -> tuple[int, ...]:
        """The numbers of matrices, row blocks and channel blocks.

        With `patch` a workgroup computes one block. With `flat` an invocation does.
        """
        block_rows = schedule.pixels
        block_channels = schedule.channels
        if schedule.mapping == "patch":
            block_rows *= schedule.width
            block_channels *= workgroup_size // schedule.width
        row_blocks = ceil_div(self.rows, block_rows)
        return self.matrices, row_blocks, ceil_div(self.result.channels, block_channels)

    def workgroups(self, schedule: Schedule, workgroup_size: int) -> int:
        count = math.prod(self.blocks(schedule, workgroup_size))
        return count if schedule.mapping == "patch" else ceil_div(count, workgroup_size)

    def workgroup_cost(self, schedule: Schedule, profile: Profile) -> float:
        outputs = schedule.pixels * min(schedule.channels, self.result.channels)
        product_costs = {"integer": 3 * self.accumulator_words**3, "dot": 0.25}
        per_product = 1 if schedule.product in FLOATS else product_costs[schedule.product]
        load = 3 if profile.device_addresses and schedule.mapping == "patch" else profile.load_cost
        read = load / 4 if schedule.product == "dot" else load / 2 + UNPACK_COST
        term = outputs * per_product + (schedule.pixels + outputs / schedule.pixels) * read
        if profile.device_addresses:
            size = vectors(schedule.product, profile)
            term += outputs * (size - 1) + spill_cost(
                outputs * size, schedule.pixels * size, profile
            )
        iterations = self.depth // schedule.unroll[2]
        loop_overhead = iterations * (ITERATION_COST + outputs * self.accumulator_words)
        epilogue = outputs * (RESULT_COST + profile.load_cost / self.result.lanes / 2)
        return WORKGROUP_COST + self.depth * term + loop_overhead + epilogue

    def cost(self, schedule: Schedule, profile: Profile) -> float:
        workgroups = self.workgroups(schedule, profile.workgroup_size)
        return profile.waves(workgroups) * self.workgroup_cost(schedule, profile)

    def schedules(self, profile: Profile) -> Iterator[Schedule]:
        """A schedule's `pixels` are rows, and the last entry of its `unroll` counts terms."""
        allowed = {"integer": True, "dot": profile.traits.dot}
        allowed |= dict.fromkeys(FLOATS, profile.device_addresses)
        products = [name for name in self.products if allowed[name]]
        widths = [n for n in divisors(profile.workgroup_size) if n < 2 * self.rows]
        for product, rows, planes in itertools.product(products, _ROWS, _PLANES):
            channels = planes * self.result.lanes
            words = self.accumulator_words if product == "integer" else 1
            fits = rows * channels * words <= profile.max_accumulators or rows == planes == 1
            if fits and rows <= self.rows and planes <= self.result.planes:
                at_once = 4 if product == "dot" else 1
                budget = max(profile.max_unrolled // (max(rows * channels, 8) * words**3), 1)
                terms = at_once * max(d for d in divisors(self.depth // at_once) if d <= budget)
                yield Schedule("flat", product, rows, channels, (1, 1, terms))
                for width in widths:
                    yield Schedule("patch", product, rows, channels, (1, 1, terms), width)


def _lies_in_words(view: StridedView) -> bool:
    """Whether each four adjacent elements of the last axis are the bytes of one word."""
    aligned = math.gcd(view.start, view.source.channels, *view.strides[:-1]) % 4 == 0
    return aligned and view.strides[-1] == 1 and Packing.of(view.source).bits == 8


class MatrixStage(SumStage):
    """An invocation accumulates a register tile of the result, a few terms in each iteration."""

    def __init__(
        self, group: FusionGroup, problem: MatrixProblem, schedule: Schedule, profile: Profile
    ) -> None:
        assert group.matmul and isinstance(group.matmul.op, MatMul)
        self.group = group
        self.node = group.matmul
        self.problem = problem
        self.schedule = schedule
        self.workgroups = problem.workgroups(schedule, profile.workgroup_size)
        self.cost = problem.workgroup_cost(schedule, profile)
        self._transposed = group.matmul.op.transposed
        self._signed_dot = not profile.traits.mixed_dot
        self._views = dict(zip(self.node.inputs, group.matmul_operands))

    def _locate(
        self, emitter: ElementEmitter, workgroup: Index
    ) -> tuple[Index, list[Index], Index, Ref | None]:
        """An invocation's matrix, rows and channel tile, and the condition that they exist."""
        schedule = self.schedule
        memory = emitter.memory
        blocks = self.problem.blocks(schedule, memory.workgroup_size)
        if schedule.mapping == "flat":
            at = workgroup * memory.workgroup_size + memory.invocation
            count = math.prod(blocks)
            tile, matrix, down = at.clamped(0, count - 1).unravel((blocks[2], *blocks[:2]))
            rows = [down + p * blocks[1] for p in range(schedule.pixels)]
            return matrix, rows, tile, at.inside(count)
        matrix, down, across = workgroup.unravel(blocks)
        y, x = memory.grid_position(schedule.width)
        rows = [(down * schedule.pixels + p) * schedule.width + x for p in range(schedule.pixels)]
        return matrix, rows, across * (memory.workgroup_size // schedule.width) + y, None

    def _position(self, x: Value, parts: Sequence[Index]) -> _Element:
        """The tensor, row and channel at which an element of an operand is read."""
        view = self._views[x] or StridedView.plain(x)
        flat = sum(
            (p * n for p, n in zip(parts, view.strides)), Index(parts[0].builder, offset=view.start)
        )
        return view.source, *divmod(flat, view.source.channels)

    def emit(self, emitter: ElementEmitter, workgroup: Index) -> None:
        schedule = self.schedule
        builder = emitter.builder
        a, b = self.node.inputs
        y = self.node.output.bounds
        matrix, rows, tile, in_range = self._locate(emitter, workgroup)
        outer = matrix.unravel(a.shape[:-2])
        terms = schedule.unroll[2]
        count = min(schedule.channels, self.problem.result.channels)
        channels = tile_channels(self.group, tile * schedule.channels, count)
        sums = [[RunningTotal(builder, "sum", y.min, y.max) for _ in channels] for _ in rows]
        iterations = self.problem.depth // terms

        def lefts(k: Index) -> list[_Element]:
            return [self._position(a, [*outer, row, k]) for row in rows]

        def rights(k: Index) -> list[_Element]:
            parts = ((n, k) if self._transposed else (k, n) for n in channels)
            return [self._position(b, [*outer, *part]) for part in parts]

        if schedule.product == "dot":
            self._emit_dots(emitter, sums, lefts, rights)
        else:
            products: Products = IntegerProducts(1, 32)
            if schedule.product in FLOATS:
                products = FloatProducts(1, FLOATS[schedule.product])
            with products.partial_sums(emitter, sums), repeat(builder, iterations) as iteration:
                for k in (iteration * terms + term for term in range(terms)):
                    pairs = itertools.product(enumerate(rights(k)), enumerate(lefts(k)))
                    for (column, right), (p, left) in pairs:
                        products.add(p, column, emitter.at(*left), emitter.at(*right))
                products.commit()
        plane = tile * (schedule.channels // self.problem.result.lanes)
        finished = []
        for row, totals in zip(rows, sums):
            inside = builder.both(in_range, row.inside(self.problem.rows))
            at = matrix * self.problem.rows + row
            cells = epilogue(emitter, self.node, at, plane, [total.result() for total in totals])
            finished.append(RowCells(at, inside, plane, cells))
        store_rows(emitter, finished)

    def _emit_dots(
        self,
        emitter: ElementEmitter,
        sums: Sequence[Sequence[RunningTotal]],
        *operands: Callable[[Index], list[_Element]],
    ) -> None:
        """One operand is signed. The other is flipped to the signedness that the device wants.

        That takes an offset from it, which is made up for by the sums of the first operand.
        """
        builder = emitter.builder
        terms = self.schedule.unroll[2]
        signed, other = operands
        if not Packing.of(signed(emitter.zero)[0][0]).signed:
            other, signed = operands
            sums = list(zip(*sums))
        form = ByteForm.of(Packing.of(other(emitter.zero)[0][0]), self._signed_dot)
        own_sums = [RunningTotal(builder, "sum", *WORD_RANGE) for _ in sums if form.offset]

        def words(elements: list[_Element], flip: int = 0) -> list[Ref]:
            return [emitter.cell(x, row, divmod(at, 4)[0], flip)[0] for x, row, at in elements]

        def dot(a: Ref, b: Ref) -> Int:
            return Int(builder, (builder.dot(a, b, self._signed_dot),), *WORD_RANGE)

        with repeat(builder, self.problem.depth // terms) as iteration:
            for k in (iteration * terms + term for term in range(0, terms, 4)):
                for totals, a in zip(sums, words(signed(k))):
                    for total, b in zip(totals, words(other(k), form.flip)):
                        total.accumulate(dot(a, b))
                for total, a in zip(own_sums, words(signed(k))):
                    total.accumulate(dot(a, builder.constant(0x01010101)))
            for total in itertools.chain(own_sums, *sums):
                total.commit()
        for totals, own in zip(sums, own_sums):
            for total in totals:
                total.accumulate(own.result(), Int.of(builder, form.offset))
                total.commit()
