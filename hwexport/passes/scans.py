"""Leaves in a scan only what has to be there."""

from collections.abc import Callable
from dataclasses import replace

from hwexport.errors import InputError
from hwexport.ir.graph import Builder, Graph, Node, Value, between, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.scan import Scan
from hwexport.passes.gates import split_gates

_MOST_AHEAD = 1 << 24
"""In elements. A larger tensor is not worth storing for all steps."""


def rewrite_bodies(graph: Graph, improve: Callable[[Graph], Graph]) -> Graph:
    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        assert isinstance(node.op, Scan)
        improved = replace(node.op, body=improve(node.op.body))
        return dict(enumerate(builder.add_all(improved, *operands)))

    return rewrite(graph, multi_result_rule=rule)


def _needed(op: Scan, wanted: set[int]) -> list[int]:
    """The wanted outputs of a body, and the states that they depend on."""
    body = op.body
    while True:
        part = between(body.producers, body.inputs, [body.outputs[index] for index in wanted])
        read = {index for index in range(op.states) if part.uses(body.inputs[index])}
        if read <= wanted:
            return sorted(wanted)
        wanted = wanted | read


def _slim(graph: Graph) -> Graph:
    """Drop what nothing reads. What no state has a say in is done ahead, for all steps at once."""

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        op = node.op
        assert isinstance(op, Scan)
        kept = _needed(op, {index for index, _ in graph.used_outputs(node)})
        states = [index for index in kept if index < op.states]
        body = op.body
        outputs = [op.body.outputs[index] for index in kept]
        ahead = dict(zip(body.inputs[op.states :], operands[op.states :]))
        constants = {n.output for n in body.nodes if isinstance(n.op, Constant)}
        for inner in body.nodes:
            fits = inner.output.shape and inner.output.size * op.steps <= _MOST_AHEAD
            if fits and all(x in ahead for x in inner.inputs):
                inputs = (ahead[x] for x in inner.inputs)
                whole = inner.op.batched(op.steps)
                ahead[inner.output] = builder.add(whole, *inputs, origin=inner.origin)
        found = {i: ahead[y] for i, y in zip(kept, outputs) if i >= op.states and y in ahead}
        if left := [index for index in kept if index not in found]:
            carried = [body.inputs[index] for index in states]
            known = dict.fromkeys([*carried, *(x for x in ahead if x not in constants)])
            part = between(body.producers, known, [body.outputs[index] for index in left])
            sequences = [x for x in part.inputs if x in ahead]
            slim = Scan(replace(part, inputs=(*carried, *sequences)), op.steps, len(states))
            given = [operands[index] for index in states] + [ahead[x] for x in sequences]
            found |= zip(left, builder.add_all(slim, *given))
        return found

    return rewrite(graph, multi_result_rule=rule)


def slim_scans(model: Model) -> Model:
    """An input goes if it fed only a state that nothing reads."""
    graph = _slim(rewrite_bodies(model.graph, split_gates))
    if not (used := {x: port for x, port in zip(graph.inputs, model.inputs) if graph.uses(x)}):
        raise InputError("The outputs do not depend on any input, so there is nothing to compile.")
    return replace(model, graph=replace(graph, inputs=tuple(used)), inputs=tuple(used.values()))
