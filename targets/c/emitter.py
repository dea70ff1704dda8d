"""Emits elements of a fusion group for a CPU, where the lanes of a vector are adjacent channels."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from hwexport.ir.arrays import compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.movement import Concat, Reshape
from hwexport.ir.ops.pointwise import Lookup
from hwexport.ir.ops.reductions import Reduce
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, Position, repeat
from hwexport.kernels.codegen.integers import Int, RunningTotal, combined, fits_word, select
from hwexport.kernels.codegen.ir import Opcode
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.groups import FusionGroup, is_row_reduction, is_view
from hwexport.kernels.storage import LoadedArray
from hwexport.targets.c.routine import Routine
from hwexport.targets.c.tables import is_permutable, permuted

_MOST_WIDENED = 4096
"""Up to this many constants are stored as words, which a vector loads fastest."""
_LONGEST_FOLDED_ROW = 1024
_REDUCED_VECTORS = 4


class LaneEmitter(ElementEmitter):
    """It replaces all that `ElementEmitter` does in memory, and keeps its `ELEMENT_RULES`."""

    def __init__(self, group: FusionGroup, routine: Routine) -> None:
        self.group = group
        self.routine = routine
        self.builder = routine.builder
        self.zero = routine.zero
        self.team = None
        self.is_folded = False
        """Whether a channel index may run on into the next rows, so as to fill the lanes."""
        self._block: list[Index] = []
        """The vectors of channels whose reductions over rows share one loop."""
        self._producers = {value: node for node in group.nodes for value in node.outputs}

    # Folding

    @cached_property
    def can_fold(self) -> bool:
        """Whether each element, after the group's sums, needs only that element of any tensor."""
        group = self.group
        pending = [group.result]
        seen = set(pending)
        while pending:
            x = pending.pop()
            node = self._producers.get(x)
            if x.channels != group.result.channels:
                return False
            if node and node is not (group.window or group.matmul):
                is_pointwise = node.op.has(Trait.POINTWISE) and not isinstance(node.op, Lookup)
                if not (is_pointwise or is_view(node)):
                    return False
                pending += (x for x in dict.fromkeys(node.inputs) if x not in seen)
                seen.update(node.inputs)
        return True

    def fold(self, rows: int, lanes: int) -> int:
        """Treat a divisor of this many rows as one row: the least that fills the lanes well."""
        channels = self.group.result.channels
        if not self.can_fold:
            return 1

        def cost(count: int) -> float:
            return ceil_div(count * channels, lanes) / count

        longest = rows if channels == 1 else max(_LONGEST_FOLDED_ROW // channels, 1)
        counts = [n for n in divisors(rows) if n <= longest]
        least = min(map(cost, counts))
        count = next(n for n in counts if cost(n) <= 1.1 * least)
        self.is_folded = count > 1
        return count

    # Memory

    def _flat(self, x: Value, index: Index) -> Int:
        bounds = x.bounds
        inside = index.clamped(0, x.size - 1)
        return self.routine.read(
            self.routine.tensor(x), inside, bounds.dtype, bounds.min, bounds.max
        )

    def stored(self, x: Value, row: Index, channel: Index) -> Int:
        return self._flat(x, row * x.channels + channel)

    def store_result(self, row: Index, channel: Index) -> None:
        """Compute elements of the group's result, and store them."""
        y = self.group.result
        element = self.at(y, row, channel)
        self.routine.write(
            self.routine.tensor(y), row * y.channels + channel, y.bounds.dtype, element
        )

    def lookup(self, array: Array, index: Index, loaded: LoadedArray | None = None) -> Int:
        bounds = loaded.bounds if loaded else Bounds.of(array.min(), array.max())
        index = index.clamped(0, array.size - 1)
        if not (index.terms or loaded) or bounds.min == bounds.max:
            return Int.of(self.builder, int(array.flat[0 if index.terms else index.offset]))
        dtype = bounds.dtype
        if self.routine.is_scattered(index) and fits_word(bounds.min, bounds.max):
            entries = array.astype(dtype)
            if is_permutable(self.routine, entries):
                word = permuted(self.routine, entries, index, loaded)
                return Int(self.builder, (word,), bounds.min, bounds.max)
        elif self.routine.cpu.lanes > 1 and dtype.itemsize < 4 and array.size <= _MOST_WIDENED:
            dtype = np.dtype("<i4")
        buffer = self.routine.constant(array.astype(dtype), loaded and loaded.key)
        return self.routine.read(buffer, index, dtype, bounds.min, bounds.max)

    def lookup_row(
        self, rows: Array, y: Value, index: Int, channel: Index, loaded: LoadedArray | None
    ) -> Int:
        row = self.safe_index(index.max(0).min(len(rows) - 1), len(rows))
        return self.lookup(rows, row * y.channels + channel, loaded)

    def constant(
        self, array: Array, y: Value, at: Position, loaded: LoadedArray | None = None
    ) -> Int:
        if not self.is_folded:
            return super().constant(array, y, at, loaded)
        array = array if loaded else compact(array)
        row, channel = at
        if array.size == 1:
            return self.lookup(array, self.zero, loaded)
        if array.size == array.shape[-1]:
            return self.lookup(
                np.tile(array.ravel(), channel.hi // array.size + 1), channel, loaded
            )
        return self.lookup(np.broadcast_to(array, y.shape), row * y.channels + channel, loaded)

    # Computation

    def at(self, x: Value, row: Index, channel: Index) -> Int:
        channel = channel if x.channels > 1 or self.is_folded else self.zero
        found: Int | None = self.builder.cache.get((x, row, channel))
        if found is None:
            found = self._computed(x, row, channel).within(x.bounds.min, x.bounds.max)
            self.provide(x, row, channel, found)
        return found

    def _computed(self, x: Value, row: Index, channel: Index) -> Int:
        source = x
        while (node := self._producers.get(source)) and isinstance(node.op, Reshape):
            source = node.inputs[0]
        if node is None:
            return self._flat(source, row * x.channels + channel)
        node = self._producers[x]
        if isinstance(node.op, Reduce):
            return self._reduced(node, row, channel)
        return ELEMENT_RULES[node.op](self, node, (row, channel))

    def _reduced(self, node: Node, row: Index, channel: Index) -> Int:
        op = node.op
        assert isinstance(op, Reduce)
        (x,) = node.inputs
        lo = node.output.bounds.min
        hi = node.output.bounds.max
        is_uniform = self.builder.lane_dependent.isdisjoint(term.low for term, _ in row.terms)
        has_vectors = self.routine.cpu.lanes > 1 and x.channels > 2
        is_narrow = fits_word(min(lo, x.bounds.min), max(hi, x.bounds.max))
        if is_row_reduction(node) and is_uniform and has_vectors and is_narrow:
            return self._across_lanes(op, x, row, lo, hi)
        together = (
            self._block if channel in self._block and not is_row_reduction(node) else [channel]
        )
        totals = [RunningTotal(self.builder, op.kind, lo, hi) for _ in together]
        places = [self.coordinates(node.output, (row, own)) for own in together]
        with repeat(self.builder, x.shape[op.axis]) as i:
            for total, parts in zip(totals, places):
                parts[op.axis] = i
                if is_row_reduction(node):
                    total.accumulate(self.at(x, row, i))
                else:
                    total.accumulate(self.at_coordinates(x, parts))
                total.commit()
        results = [total.result() for total in totals]
        for own, result in zip(together, results):
            if not self.builder.lane_dependent.isdisjoint(t.low for t, _ in row.terms + own.terms):
                self.builder.lane_dependent.update(result.words)  # it does not follow variables
            self.provide(node.output, row, own, result)
        return results[together.index(channel)]

    def _across_lanes(self, op: Reduce, x: Value, row: Index, lo: int, hi: int) -> Int:
        """Each lane reduces its own channels first."""
        builder = self.builder
        lanes = self.routine.cpu.lanes
        neutral = Int.of(builder, lo if op.kind == "max" else 0)
        variable = builder.variable(neutral.low)
        every = self.routine.lane(lanes).value()
        # A part that is the same in all lanes, as a constant is, still counts once for each.
        for start, length in self.routine.spans(x.channels, lanes):
            part = self.at(x, row, start + self.routine.lane(length))
            if length < lanes:
                part = select(every.less(length), part, neutral)
            total = Int(builder, (builder.load(variable),), lo, hi)
            builder.store(variable, combined(op.kind, total, part, lo, hi).low)
        word = builder.emit(Opcode.ACROSS_LANES, builder.load(variable), attribute=op.kind)
        return Int(builder, (word,), lo, hi)

    def channel_vectors(self, count: int) -> Iterator[Index]:
        """The result's channels, cut where a concatenation changes its source."""
        cuts = {0, count}
        for node in self.group.nodes:
            y = node.output
            joins_channels = isinstance(node.op, Concat) and node.op.axis == len(y.shape) - 1
            if joins_channels and y.channels == count:
                cuts.update(np.cumsum([x.channels for x in node.inputs]).tolist())
        lanes = self.routine.cpu.lanes
        reduces = any(
            isinstance(x.op, Reduce) and not is_row_reduction(x) for x in self.group.nodes
        )
        size = lanes * (_REDUCED_VECTORS if reduces and lanes > 1 else 1)
        for start, stop in pairwise(sorted(cuts)):
            for first, length in self.routine.spans(stop - start, size):
                used = ((n, min(length - n, lanes)) for n in range(0, length, lanes))
                self._block = [first + (start + n) + self.routine.lane(k) for n, k in used]
                yield from self._block
        self._block = []
