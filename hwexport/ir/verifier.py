"""Checks that a graph is well formed and that its proved ranges hold."""

import math

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Graph, Node, results_of
from hwexport.ir.model import Model

_PORT_KINDS = "fiub"


def verify_graph(graph: Graph, integer: bool) -> None:
    defined = set(graph.inputs)
    if any((value.proved is not None) != integer for value in graph.inputs):
        raise IRError("inputs have ranges in the integer graph, and only there")
    for node in graph.nodes:
        try:
            if not defined.issuperset(node.inputs):
                raise IRError("an operand is used before it is defined")
            if not defined.isdisjoint(node.outputs):
                raise IRError("its result is defined twice")
            _verify_node(node, integer)
        except IRError as error:
            raise IRError(f"{node.op.name} from {node.label!r}: {error}") from None
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise IRError("an output is never defined")


def _verify_node(node: Node, integer: bool) -> None:
    for attribute in node.op.attributes.values():
        if isinstance(attribute, Graph):
            verify_graph(attribute, integer)
    expected = results_of(node.op, node.inputs, integer)
    shapes, claimed = ([list(y.shape) for y in side] for side in (expected, node.outputs))
    if shapes != claimed:
        raise IRError(f"its results have the shapes {shapes}, not {claimed}")
    if integer and not all(y.bounds.holds(x.bounds) for x, y in zip(expected, node.outputs)):
        raise IRError("its result can leave the range that it claims")


def _verify_states(model: Model, integer: bool) -> None:
    """By induction: a state starts within its input's range, and each sample keeps it there."""
    before = model.graph.inputs[len(model.inputs) :]
    after = model.graph.outputs[len(model.outputs) :]
    for state, x, y in zip(model.states, before, after):
        if x.shape != y.shape:
            raise IRError(f"state {state.name!r} changes its shape from sample to sample")
        start = Bounds.of(state.initial, state.initial)
        if integer and not (x.bounds.holds(start) and x.bounds.holds(y.bounds)):
            raise IRError(f"state {state.name!r} can leave the range that it is proved for")


def verify(model: Model, integer: bool) -> None:
    verify_graph(model.graph, integer)
    _verify_states(model, integer)
    for ports, values in (model.inputs, model.graph.inputs), (model.outputs, model.graph.outputs):
        count = len(values) - len(model.states)
        if not ports or not len({port.name for port in ports}) == len(ports) == count:
            raise IRError("every input and output needs one port, with a name of its own")
        for port, value in zip(ports, values):
            permutes = sorted(port.axes) == list(range(len(port.shape)))
            if not permutes or math.prod(port.shape) != value.size:
                raise IRError(f"port {port.name!r} does not match its tensor")
            scales = port.scale if isinstance(port.scale, tuple) else (port.scale,)
            if port.is_per_channel and len(scales) != value.channels:
                raise IRError(f"port {port.name!r} does not have a scale for each channel")
            finite = all(0 < scale < math.inf for scale in scales) and math.isfinite(
                port.zero_point
            )
            if (
                not finite
                or port.rounding not in ("even", "sticky")
                or np.dtype(port.dtype).kind not in _PORT_KINDS
            ):
                raise IRError(f"port {port.name!r} has no valid format")
