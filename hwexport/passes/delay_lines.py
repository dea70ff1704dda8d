"""Finds the states that are delay lines: they only hold the latest positions of another tensor.

Such a state needs no format of its own, and no output in the float graph. It takes the codes of
that tensor as they are, so a cache or a history adds no rounding.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Builder, Node, Value, between, rewrite
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model, StatePorts
from hwexport.ir.ops.movement import Concat, Reshape, reshape, resized
from hwexport.ir.traits import Trait
from hwexport.passes.layout import absorb_port_reshapes


def _shift(model: Model, state: StatePorts) -> int | None:
    """Where the next state starts in the concatenation that reads this one, if it is a slice."""
    graph = model.graph
    before_port, before = model.input(state.input)
    after_port, after = model.output(state.output)
    node = graph.sole_consumer(before)
    if not (node and isinstance(node.op, Concat) and len(node.inputs) == 2):
        return None
    held = [model.input(x.input)[1] for x in model.state_ports]
    if all(x in held for x in node.inputs):
        return None
    part = between(graph.producers, dict.fromkeys([*node.inputs, *graph.inputs]), [after])
    if set(part.inputs) - set(node.inputs) or not all(x.op.has(Trait.MOVEMENT) for x in part.nodes):
        return None
    starts = 0, node.inputs[0].size
    places = {x: at + np.arange(x.size).reshape(1, *x.shape) for x, at in zip(node.inputs, starts)}
    (moved,) = run(part, [places[x] for x in part.inputs])
    following = before_port.arrange(after_port.restore(moved), before)
    joined = node.op.evaluate(*places.values())
    axis = node.op.axis + 1
    shift = int(np.argwhere(joined == following.flat[0])[0, axis])
    window = joined.take(range(shift, shift + following.shape[axis]), axis, mode="clip")
    fits = shift + following.shape[axis] <= joined.shape[axis]
    return shift if fits and np.array_equal(window, following) else None


def _reshaped_first(model: Model) -> Model:
    """Move axes of length 1 before a delay line, so that it has the channels of its reader."""
    graph = model.graph
    held = model.delay_lines

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not (isinstance(node.op, Reshape) and graph.sole_consumer(node.inputs[0])):
            return None
        source = builder.producers.get(operands[0])
        if not (source and isinstance(source.op, Concat) and held.keys() & source.inputs):
            return None
        shapes = source.output.shape, node.output.shape
        old, new = ({axis: n for axis, n in enumerate(shape) if n > 1} for shape in shapes)
        if list(old.values()) != list(new.values()):
            return None
        axis = dict(zip(old, new))[source.op.axis]
        lengths = [x.shape[source.op.axis] for x in source.inputs]
        parts = [
            reshape(builder, x, resized(node.output.shape, axis, length))
            for x, length in zip(source.inputs, lengths)
        ]
        return builder.add(Concat(axis), *parts, origin=source.origin)

    moved = rewrite(graph, rule)
    return absorb_port_reshapes(replace(model, graph=moved)) if held else model


def cut_delay_lines(model: Model, formatted: Collection[str]) -> Model:
    """Mark each delay line, and drop the outputs that no other state needs.

    A state in `formatted` has a format from the user, and so stays as it is.
    """
    read = {port.name for port in model.inputs}
    states = [
        state
        if state.is_port or state.input in formatted
        else replace(state, shift=_shift(model, state))
        for state in model.state_ports
        if state.input in read
    ]
    dropped = {x.output for x in model.state_ports if not x.is_port}
    dropped -= {x.output for x in states if x.shift is None}
    outputs = [(p, y) for p, y in zip(model.outputs, model.graph.outputs) if p.name not in dropped]
    builder = Builder()
    builder.producers = model.graph.producers
    graph = builder.finish(model.graph.inputs, (y for _, y in outputs))
    unread = {x.input for x in states if not graph.uses(model.input(x.input)[1])}
    inputs = [(p, x) for p, x in zip(model.inputs, graph.inputs) if p.name not in unread]
    cut = replace(
        model,
        graph=replace(graph, inputs=tuple(x for _, x in inputs)),
        inputs=tuple(port for port, _ in inputs),
        outputs=tuple(port for port, _ in outputs),
        state_ports=tuple(x for x in states if x.input not in unread),
    )
    return _reshaped_first(cut)
