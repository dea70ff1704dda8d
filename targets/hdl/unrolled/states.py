"""Keeps a model's states in the registers of an unrolled design.

A state, with all the logic on a path from it to its next value, becomes one cell of the circuit.
The pipeline is never cut inside a cell, so that logic takes one cycle, as a sample a cycle demands.
A history has no such logic, and is a plain shift register in whichever stage its layer is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Graph, Node, Op, Shape, Value
from hwexport.ir.ops.movement import Movement, Reshape, Take
from hwexport.targets.hdl.adders.building import CircuitBuilder
from hwexport.targets.hdl.adders.circuit import Bits, Circuit
from hwexport.targets.hdl.adders.pipeline import Pipeline, Pipeliner, costs_by_layer
from hwexport.targets.hdl.adders.sums import bits_of
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.rtl.datapath import Num
from hwexport.targets.hdl.rtl.logic import Logic, Wire, shape_of
from hwexport.targets.hdl.unrolled.lowering import UNROLL_RULES, Unroller


@dataclass(frozen=True, eq=False)
class Recurrence(Movement):
    """Runs `body`, whose last inputs and outputs are states. It exists only in the planner.

    Its result holds the elements of the body's other outputs, one after another.
    """

    body: Graph
    initials: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        raise NotImplementedError

    def evaluate(self, *arrays: Array) -> Array:
        raise NotImplementedError

    def batched(self, count: int) -> Op:
        raise NotImplementedError


def _components(sources: dict[Value, Sequence[Value]]) -> list[list[Value]]:
    """The strongly connected components, in topological order."""
    from scipy.sparse import csgraph, csr_array

    numbers = {x: index for index, x in enumerate(sources)}
    edges = np.array([(numbers[y], numbers[x]) for y, xs in sources.items() for x in xs])
    matrix = csr_array((np.ones(len(edges)), tuple(edges.T)), (len(numbers),) * 2)
    labels = csgraph.connected_components(matrix, connection="strong")[1].tolist()
    members: dict[int, list[Value]] = {}
    for x, label in zip(sources, labels):
        members.setdefault(label, []).append(x)
    before = {
        label: [n for y in values for x in sources[y] if (n := labels[numbers[x]]) != label]
        for label, values in members.items()
    }
    return [members[label] for label in TopologicalSorter(before).static_order()]


def _recurrence(body: Graph, initials: tuple[int, ...]) -> list[Node]:
    """The node that runs the body, and those that take its result apart."""
    results = body.outputs[: -len(initials)]
    origin = (
        max(body.nodes, key=lambda node: node.op.macs(node)).origin if body.nodes else ("state",)
    )
    lo, hi = (
        np.concatenate([np.broadcast_to(end, y.shape).ravel() for y, end in zip(results, ends)])
        for ends in ([y.bounds.lo for y in results], [y.bounds.hi for y in results])
    )
    joined = Value((len(lo),), Bounds.of(lo, hi))
    nodes = [Node(Recurrence(body, initials), body.inputs[: -len(initials)], (joined,), origin)]
    start = 0
    for y in results:
        indices = start + np.arange(y.size)
        flat = Value((y.size,), Bounds.of(lo[indices], hi[indices]))
        nodes.append(Node(Take(0, indices), (joined,), (flat,), origin))
        nodes.append(Node(Reshape(y.shape), (flat,), (y,), origin))
        start += y.size
    return nodes


def with_recurrences(graph: Graph, initials: Sequence[int]) -> Graph:
    """The graph, which has no scans, with `Recurrence` nodes in place of its states."""
    if not initials:
        return graph
    count = len(initials)
    following = dict(zip(graph.inputs[-count:], graph.outputs[-count:]))
    codes = dict(zip(following, initials))
    sources: dict[Value, Sequence[Value]] = dict.fromkeys(graph.inputs, ())
    sources |= {x: [y] for x, y in following.items()}
    sources |= {node.output: node.inputs for node in graph.nodes}
    nodes = []
    for values in _components(sources):
        inner = [graph.producers[y] for y in values if y in graph.producers]
        if not (states := [x for x in values if x in following]):
            nodes += inner
            continue
        inside = set(values)
        read = {x for y, xs in sources.items() if y not in inside for x in xs}
        results = [y for y in values if y in read or y in graph.outputs[:-count]]
        operands = dict.fromkeys(x for y in values for x in sources[y] if x not in inside)
        body = Graph(
            (*operands, *states), tuple(inner), (*results, *map(following.__getitem__, states))
        )
        if results:
            nodes += _recurrence(body, tuple(map(codes.__getitem__, states)))
    return Graph(graph.inputs[:-count], tuple(nodes), graph.outputs[:-count])


@dataclass(frozen=True)
class StateCell:
    """The registers of some states, and the logic around them as a circuit of one stage."""

    circuit: Circuit
    pipeline: Pipeline
    results: Bits
    registers: Sequence[tuple[Bounds, int, Bits]]
    """For each element of the states: its range, its initial code and its next value."""

    @property
    def flip_flops(self) -> int:
        return sum(bounds.bits for bounds, _, _ in self.registers)

    def build(self, logic: Logic, operands: Sequence[Wire], advance: Wire, clear: Wire) -> Wire:
        """`advance` is high as a sample leaves the cell's stage."""
        held = [
            hdl.Signal(bounds.bits, name=logic.numbered("state"), reset_less=True)
            for bounds, _, _ in self.registers
        ]
        builder = CircuitBuilder(self.circuit, self.pipeline, logic, lambda wire, *_: wire, {})
        builder.build([*operands, *held])
        for register, (bounds, initial, bits) in zip(held, self.registers):
            following = hdl.Mux(advance, builder.gather(bits, 0), register)
            first = hdl.C(initial, shape_of(bounds)).as_unsigned()
            logic.m.d.sync += register.eq(hdl.Mux(clear, first, following))
        return builder.gather(self.results, 0)


@UNROLL_RULES.rule(Recurrence)
def _unroll_recurrence(outer: Unroller, node: Node) -> Array:
    op = node.op
    assert isinstance(op, Recurrence)
    body = op.body
    count = len(op.initials)
    operands = [bits_of(n, x.bounds.bits) for x in node.inputs for n in outer.numbers(x).flat]
    inner = Unroller(body, outer.circuit.fabric, outer.depth_penalty, outer.dsp)
    for step in body.nodes:
        inner.lower(step)
    numbers = [(n, y.bounds) for y in body.outputs[:-count] for n in inner.numbers(y).flat]
    results = tuple(bit for n, bounds in numbers for bit in bits_of(n, bounds.bits))
    registers = [
        (x.bounds, initial, bits_of(n, x.bounds.bits))
        for x, y, initial in zip(body.inputs[-count:], body.outputs[-count:], op.initials)
        for n in inner.numbers(y).flat
    ]
    ends = [*results, *(bit for _, _, bits in registers for bit in bits)]
    pipeline = Pipeliner(inner.circuit, ends).cut(1, math.inf)
    cost = Cost.total(costs_by_layer(inner.circuit, pipeline).values())
    cell = StateCell(inner.circuit, pipeline, results, registers)
    bits = outer.circuit.cell(
        "state", operands, len(results), pipeline.slowest, cost.lut, int(cost.dsp), cell
    )
    elements = []
    start = 0
    for _, bounds in numbers:
        elements.append(Num(bounds.min, bounds.max, bits[start : start + bounds.bits]))
        start += bounds.bits
    return np.fromiter(elements, object)
