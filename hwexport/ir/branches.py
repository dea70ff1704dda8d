"""Finds the values of a float graph that only one side of a branch uses.

A branch is a `Select` with one condition for the whole sample, as an ONNX `If` becomes. Both sides
are always computed, but on the side that a sample does not take, values may be NaN or wild.
"""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import Select
from hwexport.ir.traits import Trait

Guard = frozenset[tuple[Value, bool]]
"""The conditions, each with its truth value, that must all hold for a value to be used."""


def condition_of(graph: Graph, node: Node) -> Value | None:
    """The single number that decides a branch, or None if `node` is not one."""
    if not isinstance(node.op, Select):
        return None
    x = node.inputs[0]
    while x.size > 1:
        source = graph.producers.get(x)
        if not (source and source.op.has(Trait.MOVEMENT) and len(source.inputs) == 1):
            return None
        x = source.inputs[0]
    return x


def guards(graph: Graph) -> dict[Value, Guard]:
    """The guard of each value that has one. All results of a node have the same."""
    found = dict.fromkeys(graph.outputs, Guard())
    for node in reversed(graph.nodes):
        used = [found[y] for y in node.outputs if y in found] or [Guard()]
        guard = Guard.intersection(*used)
        found.update(dict.fromkeys(node.outputs, guard))
        condition = condition_of(graph, node)
        for index, x in enumerate(node.inputs):
            own = guard | {(condition, index == 1)} if condition and index else guard
            found[x] = found.get(x, own) & own
    return {x: guard for x, guard in found.items() if guard}


def truths(
    graph: Graph, conditions: Sequence[Value], samples: Sequence[Array]
) -> dict[Value, Array]:
    """Whether each condition holds in each sample."""
    if not conditions:
        return {}
    part = between(graph.producers, graph.inputs, conditions)
    results = run(part, [samples[graph.inputs.index(x)] for x in part.inputs])
    return {x: y.ravel() != 0 for x, y in zip(conditions, results)}


def samples_using(graph: Graph, samples: Sequence[Array]) -> dict[Value, Array]:
    """For each value that has a guard, whether it holds in each sample."""
    guarded = guards(graph)
    found = truths(graph, list({x for guard in guarded.values() for x, _ in guard}), samples)
    return {
        x: np.logical_and.reduce([found[condition] == side for condition, side in guard])
        for x, guard in guarded.items()
    }
