"""Backpropagation through time: the gradient of a scan is a second scan, which runs backwards.

The second scan carries the gradients of the states. It reads the values that it needs of each
step from the first scan, which gets an output for each of them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hwexport.autodiff.adjoints import Gradients, tensor_of
from hwexport.autodiff.dependence import differentiable_in_body
from hwexport.frontend.scans import in_step_order, scan
from hwexport.frontend.tensor import Tensor
from hwexport.ir.graph import Builder, Graph, Node, Value, between, results_of
from hwexport.ir.ops.movement import reshape
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.scan import Scan

BodyPass = Callable[[Mapping[Value, Tensor], Collection[Value]], Mapping[Value, Tensor]]
"""The backward pass over one step, from its seeds and its sources."""


def _history(builder: Builder, node: Node, x: Value) -> Tensor:
    """The value `x` of the scan's body at every step. The scan is given an output if need be."""
    node = builder.producers[node.outputs[0]]  # it may have got outputs already
    op = node.op
    assert isinstance(op, Scan)
    body = op.body
    inside = (*body.inputs[op.states :], *body.outputs[op.states :])
    outside = (*node.inputs[op.states :], *node.outputs[op.states :])
    if x in inside:
        return tensor_of(builder, outside[inside.index(x)])
    inner = Builder()
    inner.producers.update(body.producers)
    inner.origin = node.origin
    emitted = reshape(inner, x, x.shape or (1,))
    op = replace(op, body=inner.finish(body.inputs, (*body.outputs, emitted)))
    history = results_of(op, node.inputs, integer=False)[-1]
    builder.put(replace(node, op=op, outputs=(*node.outputs, history)))
    return tensor_of(builder, history).reshape((op.steps, *x.shape))


def _inlined(graph: Graph, arguments: Mapping[Value, Tensor], builder: Builder) -> list[Tensor]:
    new = {x: tensor.value for x, tensor in arguments.items()}
    for node in graph.nodes:
        new[node.output] = builder.add(node.op, *(new[x] for x in node.inputs), origin=node.origin)
    return [tensor_of(builder, new[y]) for y in graph.outputs]


def _is_uniform(g: Tensor) -> bool:
    """Whether the sequence is one constant at every step."""
    return g.is_constant and bool(np.all(g.array == g.array[:1]))


def _backward_scan(
    step: Graph, states: Mapping[Value, Tensor], sequences: Mapping[Value, Tensor], steps: int
) -> Sequence[Tensor]:
    """Run `step` from the last entry of `sequences` to the first."""

    def traced(*entries: Tensor) -> list[Tensor]:
        return _inlined(step, dict(zip((*states, *sequences), entries)), entries[0].builder)

    backwards = [in_step_order(x, backwards=True) for x in sequences.values()]
    results = scan([*states.values()], backwards, traced, steps)
    stacks = (in_step_order(y, backwards=True) for y in results[len(states) :])
    return [*results[: len(states)], *stacks]


def scan_gradients(
    builder: Builder,
    node: Node,
    reached: Mapping[Value, Tensor],
    varying: Collection[Value],
    inner: Builder,
    through_body: BodyPass,
) -> Gradients:
    """The gradients of a scan's operands, from those of its results in `reached`.

    `through_body` adds its nodes to `inner`, which holds those of the body.
    """
    op = node.op
    assert isinstance(op, Scan)
    body = op.body
    active = differentiable_in_body(node, varying)
    states: dict[Value, Tensor] = {}
    sequences: dict[Value, Tensor] = {}
    seeds: dict[Value, Tensor] = {}
    inner.origin = builder.origin
    for index, (y, result) in enumerate(zip(body.outputs, node.outputs)):
        g = reached.get(result)
        seed = tensor_of(inner, entry := Value(y.shape))
        if index < op.states and body.inputs[index] in active:
            states[entry] = g or Tensor(builder, np.zeros(y.shape), seed.dtype)
        elif g is None:
            continue
        elif _is_uniform(g):
            seed = seed.like(g.array[0])
        else:
            sequences[entry] = g
        seeds[y] = seeds[y] + seed if y in seeds else seed

    sources = [x for x in body.inputs if x in active]
    found = through_body(seeds, sources)
    wanted = [x for x in sources if x in found or x in body.inputs[: op.states]]
    if not wanted:
        return []
    results = [(found.get(x) or tensor_of(inner, x).like(np.zeros(x.shape))).value for x in wanted]
    forward = [x for x in body.values if constant_of(body.producers.get(x)) is None]
    step = between(inner.producers, dict.fromkeys([*states, *sequences, *forward]), results)
    sequences |= {x: _history(builder, node, x) for x in step.inputs if x in forward}
    gradients = dict(zip(wanted, _backward_scan(step, states, sequences, op.steps)))
    return [gradients.get(x) for x in body.inputs]
