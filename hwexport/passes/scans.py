"""Shrinks the bodies of scans, by dead code elimination and by hoisting out of the loop."""

from collections.abc import Callable
from dataclasses import replace

from hwexport.errors import InputError
from hwexport.ir.graph import Builder, Graph, Node, Value, between, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.scan import Scan

_MAX_HOISTED_ELEMENTS = 1 << 24
"""The most elements that a hoisted tensor may have, for all steps together."""


def rewrite_bodies(graph: Graph, improve: Callable[[Graph], Graph]) -> Graph:
    """Apply `improve` to the body of each scan."""

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        assert isinstance(node.op, Scan)
        improved = replace(node.op, body=improve(node.op.body))
        return dict(enumerate(builder.add_all(improved, *operands)))

    return rewrite(graph, multi_result_rule=rule)


def _needed(op: Scan, wanted: set[int]) -> list[int]:
    """The indices of the wanted outputs of a body, and of the states that they depend on."""
    body = op.body
    while True:
        part = between(body.producers, body.inputs, [body.outputs[index] for index in wanted])
        read = {index for index in range(op.states) if part.uses(body.inputs[index])}
        if read <= wanted:
            return sorted(wanted)
        wanted = wanted | read


def _slim(graph: Graph) -> Graph:
    """Remove unused results and states, and hoist what does not depend on the state.

    A hoisted node runs before the loop, for all steps at once.
    """

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        op = node.op
        assert isinstance(op, Scan)
        kept = _needed(op, {index for index, _ in graph.used_outputs(node)})
        states = [index for index in kept if index < op.states]
        body = op.body
        outputs = [op.body.outputs[index] for index in kept]
        hoisted = dict(zip(body.inputs[op.states :], operands[op.states :]))
        constants = {n.output for n in body.nodes if isinstance(n.op, Constant)}
        for inner in body.nodes:
            fits = inner.output.shape and inner.output.size * op.steps <= _MAX_HOISTED_ELEMENTS
            if fits and all(x in hoisted for x in inner.inputs):
                inputs = (hoisted[x] for x in inner.inputs)
                all_steps = inner.op.batched(op.steps)
                hoisted[inner.output] = builder.add(all_steps, *inputs, origin=inner.origin)
        results = {i: hoisted[y] for i, y in zip(kept, outputs) if i >= op.states and y in hoisted}
        if remaining := [index for index in kept if index not in results]:
            carried = [body.inputs[index] for index in states]
            known = dict.fromkeys([*carried, *(x for x in hoisted if x not in constants)])
            part = between(body.producers, known, [body.outputs[index] for index in remaining])
            sequences = [x for x in part.inputs if x in hoisted]
            slim = Scan(replace(part, inputs=(*carried, *sequences)), op.steps, len(states))
            new_operands = [operands[index] for index in states] + [hoisted[x] for x in sequences]
            results |= zip(remaining, builder.add_all(slim, *new_operands))
        return results

    return rewrite(graph, multi_result_rule=rule)


def slim_scans(model: Model) -> Model:
    """Shrink each scan, and drop any input port that only fed an unused state."""
    graph = _slim(model.graph)
    used = {x: port for x, port in zip(graph.inputs, model.inputs) if graph.uses(x)}
    if not used:
        raise InputError("The outputs do not depend on any input, so there is nothing to compile.")
    return replace(model, graph=replace(graph, inputs=tuple(used)), inputs=tuple(used.values()))
