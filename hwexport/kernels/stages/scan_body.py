"""A scan's body as steps, and where a pass through them finds its tensors.

A cell works on a chunk of the samples, in scratch memory of its own. Each state has two places
there, which swap after every pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.batching import batched
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Shape, Value
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import BatchedScan, Scan
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, Position
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Id
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup, underlying
from hwexport.kernels.storage import Arena, element_bits


@dataclass(frozen=True, eq=False)
class _Entry(Op):
    """The part of a tensor from outside that belongs to the chunk, and to the pass."""

    traits = frozenset()

    shape: Shape

    def batched(self, count: int) -> Op:
        raise NotImplementedError("an entry is made for a chunk that is batched already")

    def infer(self, *shapes: Shape) -> Shape:
        return self.shape

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError("an entry has a meaning only within a pass")


def with_joint_products(body: Graph) -> Graph:
    """Dense layers on one tensor become one, which can keep more invocations busy."""
    siblings = defaultdict(list)
    for node in body.nodes:
        if isinstance(node.op, Conv) and not node.op.window and node.op.groups == 1:
            siblings[node.inputs[0]].append((node, node.op.weights))
    builder = Builder(integer=True)
    for node in body.nodes:
        group = siblings.get(node.inputs[0], []) if node.inputs else []
        if len(group) > 1 and group[0][0] is node:
            weights = np.concatenate([own for _, own in group])
            start = 0
            joint = builder.add(Conv(weights), *node.inputs, origin=node.origin)
            for member, own in group:
                op = Take(len(joint.shape) - 1, np.arange(start, start := start + len(own)))
                builder.put(Node(op, (joint,), member.outputs, member.origin))
        builder.producers.setdefault(node.output, node)
    return builder.finish(body.inputs, body.outputs)


class ScanBody:
    def __init__(self, step: FusionGroup, body: Graph, chunk: int, longest: int | None) -> None:
        assert step.scan and isinstance(step.scan.op, Scan)
        op = step.scan.op
        self.passes = op.steps
        self.chunk = chunk
        self._origin = step.scan.origin
        self.chunks = samples_of(step) // chunk
        body = batched(body, chunk)
        operands = [underlying(step.graph, x) for x in step.scan.inputs]
        entries = [
            Node(_Entry(x.shape), (whole,), (x,), self._origin)
            for x, whole in zip(body.inputs, operands)
        ]
        states = body.inputs[: op.states]
        self.starts = [FusionGroup(n.output, (n,), n.inputs) for n in entries[: op.states]]
        """They give the states their first values."""
        self.twins = {x: Value(x.shape, x.bounds) for x in states}
        self.feeds: dict[Value, list[Value]] = defaultdict(list)
        """For a step's result, the states that it is the next value of."""
        self.gives: dict[Value, list[tuple[Value, bool]]] = defaultdict(list)
        """And the scan's results that it is part of, with whether they stack the passes."""
        self._body = body
        self._copies = list[Node]()
        for x, y in zip(states, body.outputs):
            self.feeds[self._stored(y, x.bounds)].append(x)
        for index, result in step.graph.used_outputs(step.scan):
            y = body.outputs[index]
            self.gives[self._stored(y, y.bounds)].append((result, index >= op.states))
        nodes = (*entries[op.states :], *body.nodes, *self._copies)
        graph = Graph((*states, *operands[op.states :]), nodes, (*self.feeds, *self.gives))
        self.steps = partition(graph)
        self.read = {x for inner in self.steps for x in inner.reads} | {*states}
        self.arena = Arena(self.steps, [*states, *self.twins.values()], longest)

    def _stored(self, y: Value, bounds: Bounds) -> Value:
        """`y` as the result of a step, in cells that suit `bounds`."""
        y = underlying(self._body, y)
        if y not in self.twins and element_bits(y.bounds) == element_bits(bounds):
            return y
        one = np.ones((), np.int64)
        zero = np.zeros((), np.int64)
        op = Rescale((one,), zero, zero, one * bounds.min, one * bounds.max)
        self._copies.append(Node(op, (y,), (Value(y.shape, bounds),), self._origin))
        return self._copies[-1].output


def samples_of(step: FusionGroup) -> int:
    """How many a scan's operands hold."""
    assert step.scan
    return step.scan.op.count if isinstance(step.scan.op, BatchedScan) else 1


class ScanBodyElements(Elements):
    """The tensors of a cell, for one `chunk` at the pass `time`. Before the first that is None."""

    def __init__(
        self,
        step: FusionGroup,
        outer: Elements,
        cell: ScanBody,
        scratch: Value,
        chunk: Index,
        time: Index | None,
    ) -> None:
        super().__init__(step, outer.memory, cell.arena, outer.pool)
        self._cell = cell
        self._chunk = chunk
        self._time = time
        base = chunk * cell.arena.words + outer.offsets[scratch]
        own = {x: base + offset for x, offset in cell.arena.offsets.items()}
        odd = divmod(time or self.zero, 2)[1]
        for x, twin in cell.twins.items():
            gap = cell.arena.offsets[twin] - cell.arena.offsets[x]
            own[x] = own[x] + odd * gap
            own[twin] = own[twin] + odd * -gap
        self.offsets = {**outer.offsets, **own}

    def _outer_row(self, x: Value, row: Index, stacked: bool) -> Index:
        cell = self._cell
        if not stacked:
            return self._chunk * x.rows + row
        assert self._time
        rows = x.rows // cell.chunk
        sample, within = divmod(row, rows) if cell.chunk > 1 else (self.zero, row)
        return ((self._chunk * cell.chunk + sample) * cell.passes + self._time) * rows + within

    def _compute(self, node: Node, at: Position) -> Int:
        if not isinstance(node.op, _Entry):
            return super()._compute(node, at)
        row = at[0].clamped(0, node.output.rows - 1)
        row = self._outer_row(node.output, row, stacked=self._time is not None)
        return self.at(node.inputs[0], row, at[1])

    def store(self, row: Index, plane: Index, words: Sequence[Id]) -> None:
        cell = self._cell
        y = self.step.result
        places = [(y, row)] if y in cell.read else []
        places += ((cell.twins[x], row) for x in cell.feeds.get(y, ()))
        places += ((z, self._outer_row(y, row, stacked)) for z, stacked in cell.gives.get(y, ()))
        for x, own in places:
            self.store_in(x, own, plane, words)
