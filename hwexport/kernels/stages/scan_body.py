"""Fuses a scan's body, and finds its tensors at each time step.

The batch is cut into *chunks* of samples. Each chunk runs the body in scratch memory of its own.
States are double-buffered there: the two buffers swap after every time step.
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
from hwexport.ir.parameters import Parameter
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, Position
from hwexport.kernels.codegen.integers import Int
from hwexport.kernels.codegen.ir import Ref
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FUSION_KINDS, FusionGroup, FusionKind, view_source
from hwexport.kernels.profiles import Profile
from hwexport.kernels.storage import Arena, Layout, element_bits


@dataclass(frozen=True, eq=False)
class _BodyInput(Op):
    """The slice of a scan's operand that belongs to the current chunk and time step."""

    traits = frozenset()

    shape: Shape

    def batched(self, count: int) -> Op:
        raise NotImplementedError("a body's inputs are made after the body is batched")

    def infer(self, *shapes: Shape) -> Shape:
        return self.shape

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError("a body's input has a value only within a time step")


FUSION_KINDS.rows[_BodyInput] = FusionKind.INLINE


def merge_dense_layers(body: Graph) -> Graph:
    """Merge dense layers that read the same tensor into one, which has more parallel work."""
    siblings = defaultdict(list)
    for node in body.nodes:
        if isinstance(node.op, Conv) and not node.op.window and node.op.groups == 1:
            siblings[node.inputs[0]].append((node, node.op.weights))
    builder = Builder(integer=True)
    for node in body.nodes:
        members = siblings.get(node.inputs[0], []) if node.inputs else []
        if len(members) > 1 and members[0][0] is node:
            weights = np.concatenate([member_weights for _, member_weights in members])
            start = 0
            ranges = [x.op.weight_range for x, _ in members if isinstance(x.op, Conv)]
            declared = Parameter("merged", "weights", int(np.min(ranges)), int(np.max(ranges)))
            parameters = (declared,) if any(x.op.parameters for x, _ in members) else ()
            conv = Conv(weights, parameters=parameters)
            merged = builder.add(conv, *node.inputs, origin=node.origin)
            for member, member_weights in members:
                op = Take(len(merged.shape) - 1, np.arange(start, start + len(member_weights)))
                start += len(member_weights)
                builder.put(Node(op, (merged,), member.outputs, member.origin))
        builder.producers.setdefault(node.output, node)
    return builder.finish(body.inputs, body.outputs)


class ScanBody:
    """The fusion groups and the scratch arena of a body that is batched for `chunk` samples."""

    def __init__(self, group: FusionGroup, body: Graph, chunk: int, profile: Profile) -> None:
        assert group.scan and isinstance(group.scan.op, Scan)
        op = group.scan.op
        self.time_steps = op.steps
        self.chunk = chunk
        self._origin = group.scan.origin
        self.chunks = samples_of(group) // chunk
        body = batched(body, chunk)
        operands = [view_source(group.graph, x) for x in group.scan.inputs]
        body_inputs = [
            Node(_BodyInput(x.shape), (whole,), (x,), self._origin)
            for x, whole in zip(body.inputs, operands)
        ]
        states = body.inputs[: op.states]
        self.initializers = [
            FusionGroup(n.output, (n,), n.inputs) for n in body_inputs[: op.states]
        ]
        """The groups that copy the initial values into the states."""
        self.next_states = {x: Value(x.shape, x.bounds) for x in states}
        """The second buffer of each state."""
        self.state_updates: dict[Value, list[Value]] = defaultdict(list)
        """For a group's result: the states whose next value it is."""
        self.scan_outputs: dict[Value, list[tuple[Value, bool]]] = defaultdict(list)
        """For a group's result: the scan's results that take it, and which are sequences."""
        self._graph = body
        self._copies = list[Node]()
        for x, y in zip(states, body.outputs):
            self.state_updates[self._stored(y, x.bounds)].append(x)
        for index, result in group.graph.used_outputs(group.scan):
            y = body.outputs[index]
            self.scan_outputs[self._stored(y, y.bounds)].append((result, index >= op.states))
        nodes = (*body_inputs[op.states :], *body.nodes, *self._copies)
        graph = Graph(
            (*states, *operands[op.states :]), nodes, (*self.state_updates, *self.scan_outputs)
        )
        self.groups = partition(graph)
        self.read = {x for inner in self.groups for x in inner.reads} | {*states}
        self.arena = Arena(self.groups, [*states, *self.next_states.values()], profile)

    def _stored(self, y: Value, bounds: Bounds) -> Value:
        """A value equal to `y` that a group can store, at the element width of `bounds`.

        That is a copy if `y` is a state, or has another width.
        """
        y = view_source(self._graph, y)
        if y not in self.next_states and element_bits(y.bounds) == element_bits(bounds):
            return y
        one = np.ones((), np.int64)
        zero = np.zeros((), np.int64)
        op = Rescale((one,), zero, zero, one * bounds.min, one * bounds.max)
        self._copies.append(Node(op, (y,), (Value(y.shape, bounds),), self._origin))
        return self._copies[-1].output


def samples_of(group: FusionGroup) -> int:
    """The batch size of the group's scan."""
    assert group.scan
    return group.scan.op.count if isinstance(group.scan.op, BatchedScan) else 1


class ScanBodyEmitter(ElementEmitter):
    """Emits a group of the body, for one `chunk` at the step `time`, or None for an initializer."""

    def __init__(
        self,
        group: FusionGroup,
        outer: ElementEmitter,
        body: ScanBody,
        scratch: Value,
        chunk: Index,
        time: Index | None,
    ) -> None:
        super().__init__(group, outer.memory, body.arena, outer.pool)
        self._body = body
        self._chunk = chunk
        self._time = time
        self._outer = outer
        self._scratch = scratch
        starts = {x: chunk * body.arena.words + at for x, at in body.arena.offsets.items()}
        odd = divmod(time or self.zero, 2)[1]
        for x, following in body.next_states.items():
            gap = body.arena.offsets[following] - body.arena.offsets[x]
            starts[x] += odd * gap
            starts[following] += odd * -gap
        self._starts = starts
        """Where the body's own tensors start in the scratch memory."""

    def layout(self, x: Value) -> Layout:
        return super().layout(x) if x in self._starts else self._outer.layout(x)

    def _locate(self, x: Value, row: Index, plane: Index) -> tuple[Index, int]:
        word = self.layout(x).word(row, plane)
        if x in self._starts:
            return word + self._starts[x], self._outer.arena.offsets[self._scratch]
        return word, self._outer.arena.offsets[x]

    def _outer_row(self, x: Value, row: Index, stacked: bool) -> Index:
        """The row of the scan's operand or result that matches a row of `x` in the body.

        A `stacked` tensor is a sequence, with an entry for each time step.
        """
        body = self._body
        if not stacked:
            return self._chunk * x.rows + row
        assert self._time
        rows = x.rows // body.chunk
        sample, within = divmod(row, rows) if body.chunk > 1 else (self.zero, row)
        return ((self._chunk * body.chunk + sample) * body.time_steps + self._time) * rows + within

    def body_input(self, node: Node, at: Position) -> Int:
        row = at[0].clamped(0, node.output.rows - 1)
        row = self._outer_row(node.output, row, stacked=self._time is not None)
        return self.at(node.inputs[0], row, at[1])

    def store(self, row: Index, plane: Index, words: Sequence[Ref]) -> None:
        """Store the cell wherever it is needed: in scratch memory, next states and scan results."""
        body = self._body
        y = self.group.result
        destinations = [(y, row)] if y in body.read else []
        destinations += ((body.next_states[x], row) for x in body.state_updates.get(y, ()))
        for result, stacked in body.scan_outputs.get(y, ()):
            destinations.append((result, self._outer_row(y, row, stacked)))
        for x, destination_row in destinations:
            size = self.layout(x).cell_words  # in this layout, the cells may not be adjacent
            for i in range(len(words) // size):
                self.store_in(x, destination_row, plane + i, words[i * size : (i + 1) * size])


@ELEMENT_RULES.rule(_BodyInput)
def _body_input(emitter: ElementEmitter, node: Node, at: Position) -> Int:
    assert isinstance(emitter, ScanBodyEmitter)
    return emitter.body_input(node, at)
