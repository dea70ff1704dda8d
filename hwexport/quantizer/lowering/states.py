"""Lowers delay lines, and turns the ports of each state into a state of the integer model."""

from dataclasses import replace

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.bounds import Bounds, RangeError
from hwexport.ir.graph import Builder, Node, Value
from hwexport.ir.model import Model, Port, State, StatePorts
from hwexport.ir.ops.movement import Concat, Take, Transpose, reshape
from hwexport.ir.verifier import is_input_range, verify
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.rescale import rescale
from hwexport.quantizer.number_format import Format, is_whole


def lower_delay_line(context: LoweringContext, node: Node, held: Value, initial: float) -> Term:
    """Lower the concatenation of the state `held` with a tensor. Returns the state's new input."""
    op = node.op
    assert isinstance(op, Concat)
    (x,) = (x for x in node.inputs if x is not held)
    is_padding = initial in (0, -np.inf)
    own = Need(per_channel=is_padding and op.axis < len(x.shape) - 1, padded=True)
    term = context.term(x, context.needs.operands[node, x] | own)
    context.builder.origin = node.origin
    if not is_whole(term.zero).all():
        term = context.centered(term)
    lo = term.value.bounds.min
    hi = term.value.bounds.max
    if initial > -np.inf:
        code = float(np.max(initial / term.scale + term.zero))
        term = replace(term, exact=term.exact and bool(is_whole(code)))
        lo = min(lo, round(code))
        hi = max(hi, round(code))
    if not is_input_range(lo, hi):
        raise RangeError("its history needs more than 32 bits")
    value = Value(held.shape, Bounds.of(lo, hi).per_channel(held.shape))
    joined = context.builder.add(op, *(value if y is held else term.value for y in node.inputs))
    context.forms[node.output] = term.with_value(joined).linear()
    return term.with_value(value)


def _initial_code(state: StatePorts, port: Port, x: Value) -> int:
    if state.initial == -np.inf:
        return x.bounds.min
    code = state.initial / np.max(port.scale) + port.zero_point
    if state.initial == 0 and not (is_whole(code) and x.bounds.min <= round(code) <= x.bounds.max):
        raise InputError(
            f"The state {state.input!r} starts at zero, which its format cannot hold. Give it "
            "another with --input-format."
        )
    return int(np.clip(round(code), x.bounds.min, x.bounds.max))


def _fed_back(builder: Builder, model: Model, state: StatePorts) -> Value:
    """The state's output, in the format and the layout of its input."""
    to, x = model.input(state.input)
    port, y = model.output(state.output)
    if (port.scale, port.zero_point) != (to.scale, to.zero_point) or not x.bounds.holds(
        y.bounds.overall
    ):
        wanted = Format.of(np.max(to.scale), to.zero_point, x.bounds.min, x.bounds.max)
        y = rescale(builder, Term.of(y, port.scale, port.zero_point).linear(), wanted, "even")
    stored, needed = (
        [sum(n > 1 for n in p.shape[:axis]) for axis in p.axes if p.shape[axis] > 1]
        for p in (port, to)
    )
    if stored != needed:
        lengths = [n for n in port.shape if n > 1]
        y = reshape(builder, y, [lengths[axis] for axis in stored])
        y = builder.add(Transpose(tuple(map(stored.index, needed))), y)
    return reshape(builder, y, x.shape)


def _shifted(builder: Builder, model: Model, x: Value, shift: int) -> Value:
    (node,) = model.graph.consumers[x]
    assert isinstance(node.op, Concat)
    indices = shift + np.arange(x.shape[node.op.axis])
    return builder.add(Take(node.op.axis, indices), node.output, origin=node.origin)


def with_inner_states(model: Model, states: tuple[StatePorts, ...]) -> Model:
    """The integer model with these states inside it, in place of their ports."""
    graph = model.graph
    builder = Builder(integer=True)
    builder.producers = dict(graph.producers)
    kept = []
    for state in states:
        port, x = model.input(state.input)
        if not graph.uses(x):
            continue
        builder.origin = (state.input,)
        if state.shift is None:
            y = _fed_back(builder, model, state)
        else:
            y = _shifted(builder, model, x, state.shift)
        kept.append((State(state.input, _initial_code(state, port, x)), x, y))
    hidden_inputs = {state.input for state in states}
    hidden_outputs = {state.output for state in states if not state.is_port}
    inputs = [(p, x) for p, x in zip(model.inputs, graph.inputs) if p.name not in hidden_inputs]
    outputs = [(p, y) for p, y in zip(model.outputs, graph.outputs) if p.name not in hidden_outputs]
    if not inputs:
        raise InputError("The outputs depend on no input but the states. One must stay a port.")
    closed = replace(
        model,
        graph=builder.finish(
            [x for _, x in inputs] + [x for _, x, _ in kept],
            [y for _, y in outputs] + [y for _, _, y in kept],
        ),
        inputs=tuple(port for port, _ in inputs),
        outputs=tuple(port for port, _ in outputs),
        states=tuple(state for state, _, _ in kept),
    )
    verify(closed, integer=True)
    return closed
