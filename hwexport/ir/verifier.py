"""Checks that a graph is well formed and that its proved ranges hold."""

import math

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Graph, Node, Value, results_of
from hwexport.ir.model import Model, Port, State

_PORT_KINDS = "fiub"


def is_input_range(lo: int, hi: int) -> bool:
    """Whether an `.hwx` file can give this range to an input: -2^31 to 2^32 - 1, or part of it."""
    return -(1 << 31) <= lo <= hi < 1 << 32


def verify_graph(graph: Graph, integer: bool) -> None:
    """Raise `IRError` unless the graph, and each body in it, is in SSA form and well typed."""
    defined = set(graph.inputs)
    if any((value.proved is not None) != integer for value in graph.inputs):
        raise IRError("inputs have ranges in the integer graph, and only there")
    for node in graph.nodes:
        try:
            if not defined.issuperset(node.inputs):
                raise IRError("an operand is used before it is defined")
            if len(set(node.outputs) - defined) != len(node.outputs):
                raise IRError("its result is defined twice")
            _verify_node(node, integer)
        except IRError as error:
            raise IRError(f"{node.op.name} from {node.label!r}: {error}") from None
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise IRError("an output is never defined")


def _verify_node(node: Node, integer: bool) -> None:
    for name, attribute in node.op.attributes.items():
        if isinstance(attribute, Graph):
            try:
                verify_graph(attribute, integer)
            except IRError as error:
                raise IRError(f"in its {name}, {error}") from None
    expected = results_of(node.op, node.inputs, integer)
    shapes, claimed = ([list(y.shape) for y in side] for side in (expected, node.outputs))
    if shapes != claimed:
        raise IRError(f"its results have the shapes {shapes}, not {claimed}")
    if integer and not all(y.bounds.holds(x.bounds) for x, y in zip(expected, node.outputs)):
        raise IRError("its result can leave the range that it claims")


def _verify_state(state: State, before: Value, after: Value, integer: bool) -> None:
    """By induction: a state starts within its input's range, and each sample keeps it there."""
    if before.shape != after.shape:
        raise IRError(f"state {state.name!r} changes its shape from sample to sample")
    if not integer:
        return
    bounds = before.bounds
    # An `.hwx` file stores one range for each input, and the proof has to hold after loading.
    if not (bounds.holds(bounds.overall) and is_input_range(bounds.min, bounds.max)):
        raise IRError(f"state {state.name!r} needs one range of up to 32 bits for all its channels")
    if not (bounds.min <= state.initial <= bounds.max and bounds.holds(after.bounds)):
        raise IRError(f"state {state.name!r} can leave the range that it is proved for")


def verify_port(port: Port, value: Value) -> None:
    permutes = sorted(port.axes) == list(range(len(port.shape)))
    if not permutes or math.prod(port.shape) != value.size:
        raise IRError(f"port {port.name!r} does not match its tensor")
    scales = port.scale if isinstance(port.scale, tuple) else (port.scale,)
    if port.is_per_channel and len(scales) != value.channels:
        raise IRError(f"port {port.name!r} does not have a scale for each channel")
    if not (
        all(0 < scale < math.inf for scale in scales)
        and math.isfinite(port.zero_point)
        and all(isinstance(x, float) or abs(x) < 1 << 63 for x in (*scales, port.zero_point))
        and port.rounding in ("even", "sticky")
        and np.dtype(port.dtype).kind in _PORT_KINDS
    ):
        raise IRError(f"port {port.name!r} has no valid format")


def verify(model: Model, integer: bool) -> None:
    """Raise `IRError` unless the graph is valid, and the ports and states match it."""
    verify_graph(model.graph, integer)
    verify_interface(model, integer)


def verify_interface(model: Model, integer: bool) -> None:
    """Raise `IRError` unless the ports and states match the graph."""
    graph = model.graph
    for ports, values in (model.inputs, graph.inputs), (model.outputs, graph.outputs):
        count = len(values) - len(model.states)
        if not ports or not len({port.name for port in ports}) == len(ports) == count:
            raise IRError("every input and output needs one port, with a name of its own")
        for port, value in zip(ports, values):
            verify_port(port, value)
    if len({state.name for state in model.states}) != len(model.states):
        raise IRError("every state needs a name of its own")
    before = graph.inputs[len(model.inputs) :]
    after = graph.outputs[len(model.outputs) :]
    for state, x, y in zip(model.states, before, after):
        _verify_state(state, x, y, integer)
