"""Replaces each scan with ordinary nodes on whole sequences, and a feedback edge for each state.

A stream carries a sequence one step after another, so one copy of the body's stages serves all
steps.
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
"""A rough latency for one node."""


class _Carry(Movement):
    """An end of a feedback edge. These exist only in the planner, and cannot be evaluated."""

    def infer(self, *shapes: Shape) -> Shape:
        raise NotImplementedError

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError

    def batched(self, count: int) -> Op:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Previous(_Carry):
    """The state at the start of each step: the operand, then `following` without its last step."""

    following: Value


@dataclass(frozen=True, eq=False)
class Feed(_Carry):
    """Connects its second operand back to the `Previous` node that produced its first."""


@dataclass(frozen=True, eq=False)
class ScanLoop:
    """The nodes on the paths from a scan's states to their next values. They are consecutive."""

    steps: int
    nodes: tuple[Node, ...]
    reductions: int
    """The most reductions on one path. Each needs all of its input, so their times add up."""
    length: int
    """The most nodes on one path."""

    def step_ii_for(self, interval: int) -> int:
        """Estimate the cycles that each stage may take per scan step, for a sample's `interval`."""
        return max((interval // self.steps - _NODE_CYCLES * self.length) // self.reductions, 1)

    def interval_for(self, step_ii: int) -> int:
        """An interval that certainly allows each stage `step_ii` cycles per scan step."""
        return self.steps * 2 * (step_ii * self.reductions + _NODE_CYCLES * self.length)


def _loop(steps: int, nodes: list[Node]) -> ScanLoop:
    reductions = dict[Value, int]()
    length = dict[Value, int]()
    for node in nodes:
        own = node.op.has(Trait.REDUCTION)
        reductions[node.output] = own + max(reductions.get(x, 0) for x in node.inputs)
        length[node.output] = 1 + max(length.get(x, 0) for x in node.inputs)
    return ScanLoop(steps, tuple(nodes), max(*reductions.values(), 1), max(length.values()))


def _open(graph: Graph, scan: Node, op: Scan) -> tuple[list[Node], list[Node], list[Node]]:
    """A scan's nodes: those independent of the state, those on a feedback cycle, and the rest."""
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
    stateful = {x for x, _ in states}
    feeding = {n.output for n in nodes if isinstance(n.op, Feed)}
    for node in nodes:
        if stateful.intersection(node.inputs):
            stateful.add(node.output)
    for node in reversed(nodes):
        if node.output in feeding:
            feeding.update(node.inputs)
    after = [node for node in nodes if node.output in stateful - feeding]
    for index, result in graph.used_outputs(scan):
        y = new[body.outputs[index]]
        if index < count:
            last = Value((1, *y.shape[1:]), y.bounds)
            after.append(Node(Take(0, np.array([op.steps - 1])), (y,), (last,), origin))
            y = last
        after.append(Node(Reshape(result.shape), (y,), (result,), origin))
    before = [node for node in nodes if node.output not in stateful]
    return before, [node for node in nodes if node.output in stateful & feeding], after


def open_scans(graph: Graph) -> tuple[Graph, list[ScanLoop]]:
    """The graph with its scans replaced, and the feedback loops that result."""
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
