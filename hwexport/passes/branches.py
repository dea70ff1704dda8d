"""Gives each side of a branch its own copy of the tensors that it shares with the rest.

A copy costs nothing by itself, but is calibrated on the samples that take its side. So a branch
that handles small inputs does not lose its precision to the large ones that go the other way.
"""

from dataclasses import replace

import numpy as np

from hwexport.ir.branches import Guard, guards
from hwexport.ir.graph import Builder, Node, Value, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Affine
from hwexport.ir.ops.pointwise import Constant


def separate_branches(model: Model) -> Model:
    graph = model.graph
    guarded = guards(graph)
    constants = {node.output for node in graph.nodes if isinstance(node.op, Constant)}
    copies: dict[tuple[Value, Guard], Value] = {}

    def own(builder: Builder, old: Value, x: Value, guard: Guard) -> Value:
        if old in constants or guarded.get(old) == guard:
            return x
        if (old, guard) not in copies:
            copies[old, guard] = builder.add(Affine(np.ones(()), np.zeros(())), x)
        return copies[old, guard]

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        guard = guarded.get(node.output)
        if guard is None or isinstance(node.op, Affine):
            return None
        pairs = zip(node.inputs, operands)
        return builder.add(node.op, *(own(builder, old, x, guard) for old, x in pairs))

    return replace(model, graph=rewrite(graph, rule)) if guarded else model
