"""The one loop. Both graphs use it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Shape, Value
from hwexport.ir.interpreter import run

MAX_STEPS = 1 << 16


@dataclass(frozen=True, eq=False)
class Result(Op):
    """The result of a scan that lies from element `start` on."""

    start: int
    shape: Shape

    @property
    def _span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def infer(self, *shapes: Shape) -> Shape:
        ((size,),) = shapes
        if not 0 <= self.start < self._span.stop <= size:
            raise IRError("a result lies outside its scan")
        return self.shape

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0][:, self._span].reshape(-1, *self.shape)

    def prove(self, *operands: Value) -> Bounds:
        x = operands[0].bounds
        return Bounds.of(*(end[self._span].reshape(self.shape) for end in (x.lo, x.hi)))


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body` `steps` times.

    The first `states` operands are carried: at each step, the body's first outputs take their
    place. The other operands are sequences, of which a step gets one entry of the first axis.
    A node has one value, so this one holds the body's outputs end to end: the last of each state,
    then all steps of each other output. Only `Result` nodes read it.
    """

    body: Graph
    steps: int
    states: int

    @cached_property
    def results(self) -> tuple[Result, ...]:
        """One for each output of the body."""
        shapes = [
            y.shape if index < self.states else (self.steps, *y.shape)
            for index, y in enumerate(self.body.outputs)
        ]
        return tuple(map(Result, itertools.accumulate(map(math.prod, shapes), initial=0), shapes))

    def index_of(self, result: Op) -> int:
        for index, own in enumerate(self.results):
            if isinstance(result, Result) and result.attributes == own.attributes:
                return index
        raise IRError("it reads a scan, and is not one of its results")

    def infer(self, *shapes: Shape) -> Shape:
        body, count = self.body, self.states
        if not 0 < self.steps <= MAX_STEPS:
            raise IRError(f"a loop takes 1 to {MAX_STEPS:,} steps, not {self.steps:,}")
        if any(isinstance(node.op, Scan) for node in body.nodes):
            raise IRError("it holds another loop or recurrent layer; unroll one of the two")
        if not (body.inputs and body.outputs and 0 <= count <= len(body.inputs)):
            raise IRError("a scan's body needs an input for each state, and an output")
        if not all(x.shape for x in (*body.inputs, *body.outputs)):
            raise IRError("the inputs and outputs of a scan's body need an axis")
        carried = [x.shape for x in body.inputs[:count]]
        if carried != [y.shape for y in body.outputs[:count]]:
            raise IRError("a state changes its shape from step to step")
        if list(shapes) != carried + [(self.steps, *x.shape) for x in body.inputs[count:]]:
            raise IRError("the operands of a scan do not suit its body")
        return (sum(math.prod(result.shape) for result in self.results),)

    def passes(self, *arrays: Array) -> Iterator[tuple[list[Array], list[Array]]]:
        """The body's inputs and outputs at each step."""
        states = list(arrays[: self.states])
        for step in range(self.steps):
            inputs = states + [sequence[:, step] for sequence in arrays[self.states :]]
            yield inputs, (outputs := run(self.body, inputs))
            states = outputs[: self.states]

    def evaluate(self, *arrays: Array) -> Array:
        count, columns = len(arrays[0]), [list[Array]() for _ in self.results]
        for _, outputs in self.passes(*arrays):
            for index, array in enumerate(outputs):
                if index < self.states:
                    columns[index].clear()
                columns[index].append(array.reshape(count, -1))
        return np.concatenate([part for column in columns for part in column], 1)

    def prove(self, *operands: Value) -> Bounds:
        """By induction: the body keeps each state within the range that it is proved for."""
        body = self.body
        pairs = [*zip(operands, body.inputs), *zip(body.outputs[: self.states], body.inputs)]
        if any(np.any((x.bounds.lo < y.bounds.lo) | (x.bounds.hi > y.bounds.hi)) for x, y in pairs):
            raise IRError("a value can leave the range that a scan's body is proved for")
        ends = [
            np.broadcast_to([y.bounds.lo, y.bounds.hi], (math.prod(r.shape[:-1]), 2, y.channels))
            for y, r in zip(body.outputs, self.results)
        ]
        return Bounds.of(*(np.concatenate([x[:, side].ravel() for x in ends]) for side in (0, 1)))


def add_scan(builder: Builder, op: Scan, operands: Sequence[Value]) -> list[Value]:
    """Gives its results."""
    whole = builder.add(op, *operands)
    return [builder.add(result, whole) for result in op.results]


def results_of(graph: Graph, scan: Node) -> list[tuple[int, Node]]:
    """The nodes that read a scan, each with the number of the body's output that it gives."""
    assert isinstance(scan.op, Scan)
    return [(scan.op.index_of(node.op), node) for node in graph.consumers[scan.output]]


def check_results(graph: Graph) -> None:
    """The targets never hold a scan's own value, only its results."""
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            results_of(graph, node)
            if node.output in graph.outputs:
                raise IRError("a scan is an output, in place of one of its results")
        elif isinstance(node.op, Result):
            source = graph.producers.get(node.inputs[0])
            if not (source and isinstance(source.op, Scan)):
                raise IRError("a result does not come from a scan")


def every_node(graph: Graph) -> Iterator[Node]:
    """With the nodes of each scan's body after it."""
    for node in graph.nodes:
        yield node
        if isinstance(node.op, Scan):
            yield from node.op.body.nodes
