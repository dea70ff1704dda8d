"""Opens each scan into ordinary nodes on whole sequences, with a way back for each state.

A stream carries a tensor's steps one after another, so the stages of one cell serve them all.
"""

from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.batching import batched_node, batched_value
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Shape, Value
from hwexport.ir.ops.movement import Movement, Reshape, Take
from hwexport.ir.ops.scan import Scan
from hwexport.ir.traits import Trait
from hwexport.ir.unrolling import without_scans

_NODE_CYCLES = 4
"""A guess at a node's latency."""


class _Carry(Movement):
    """These mean nothing outside the planner, since together they close a cycle."""

    def infer(self, *shapes: Shape) -> Shape:
        raise NotImplementedError

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError

    def batched(self, count: int) -> Op:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Previous(_Carry):
    """A state at each step: its operand, and then all steps of `following` but the last."""

    following: Value


@dataclass(frozen=True, eq=False)
class Feed(_Carry):
    """Leads its second operand back to the `Previous` that made its first."""


@dataclass(frozen=True, eq=False)
class ScanLoop:
    """The nodes on the way from a scan's states to their next values. They follow each other."""

    steps: int
    nodes: tuple[Node, ...]
    sums: int
    """The most on one way that take a whole turn each, since they need all of their input."""
    length: int

    def turn_for(self, interval: int) -> int:
        """A guess at the cycles that each stage may take for a step."""
        return max((interval // self.steps - _NODE_CYCLES * self.length) // self.sums, 1)

    def interval_for(self, turn: int) -> int:
        """One at which each stage surely has so many."""
        return self.steps * 2 * (turn * self.sums + _NODE_CYCLES * self.length)


def _loop(steps: int, nodes: list[Node]) -> ScanLoop:
    sums = dict[Value, int]()
    length = dict[Value, int]()
    for node in nodes:
        own = node.op.has(Trait.REDUCTION)
        sums[node.output] = own + max(sums.get(x, 0) for x in node.inputs)
        length[node.output] = 1 + max(length.get(x, 0) for x in node.inputs)
    return ScanLoop(steps, tuple(nodes), max(*sums.values(), 1), max(length.values()))


def _open(graph: Graph, scan: Node, op: Scan) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes that no state has a say in, those that lead on to a state, and the rest."""
    body = op.body
    count = op.states
    origin = scan.origin
    new = {x: batched_value(x, op.steps) for x in body.values}
    new |= zip(body.inputs[count:], scan.inputs[count:])
    states = [(new[x], new[y]) for x, y in zip(body.inputs[:count], body.outputs)]
    nodes = [
        Node(Previous(y), (first,), (x,), origin) for (x, y), first in zip(states, scan.inputs)
    ]
    nodes += (batched_node(node, op.steps, new) for node in body.nodes)
    nodes += (Node(Feed(), (x, y), (replace(x),), origin) for x, y in states)
    later = {x for x, _ in states}
    feeding = {n.output for n in nodes if isinstance(n.op, Feed)}
    for node in nodes:
        if later.intersection(node.inputs):
            later.add(node.output)
    for node in reversed(nodes):
        if node.output in feeding:
            feeding.update(node.inputs)
    after = [node for node in nodes if node.output in later - feeding]
    for index, result in graph.used_outputs(scan):
        y = new[body.outputs[index]]
        if index < count:
            last = Value((1, *y.shape[1:]), y.bounds)
            after.append(Node(Take(0, np.array([op.steps - 1])), (y,), (last,), origin))
            y = last
        after.append(Node(Reshape(result.shape), (y,), (result,), origin))
    before = [node for node in nodes if node.output not in later]
    return before, [node for node in nodes if node.output in later & feeding], after


def opened(graph: Graph) -> tuple[Graph, list[ScanLoop]]:
    graph = without_scans(graph, 1)
    builder = Builder(integer=True)
    loops = []
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            before, cycle, after = _open(graph, node, node.op)
            builder.producers |= {n.output: n for n in (*before, *cycle, *after)}
            if cycle:
                loops.append(_loop(node.op.steps, cycle))
        else:
            builder.put(node)
    ends = [*graph.outputs, *(node.output for loop in loops for node in loop.nodes)]
    return replace(builder.finish(graph.inputs, ends), outputs=graph.outputs), loops
