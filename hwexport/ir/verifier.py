"""Checks that a graph is well formed and that its proved ranges hold."""

import math

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Graph, Node, result_of
from hwexport.ir.model import Model
from hwexport.ir.scan import check_results

_PORT_KINDS = "fiub"


def verify_graph(graph: Graph, integer: bool) -> None:
    defined = set(graph.inputs)
    if any((value.proved is not None) != integer for value in graph.inputs):
        raise IRError("inputs have ranges in the integer graph, and only there")
    for node in graph.nodes:
        try:
            if not defined.issuperset(node.inputs):
                raise IRError("an operand is used before it is defined")
            if node.output in defined:
                raise IRError("its result is defined twice")
            _verify_node(node, integer)
        except IRError as error:
            raise IRError(f"{node.op.name} from {node.label!r}: {error}") from None
        defined.add(node.output)
    if not defined.issuperset(graph.outputs):
        raise IRError("an output is never defined")
    check_results(graph)


def _verify_node(node: Node, integer: bool) -> None:
    for attribute in node.op.attributes.values():
        if isinstance(attribute, Graph):
            verify_graph(attribute, integer)
    expected = result_of(node.op, node.inputs, integer)
    if expected.shape != node.output.shape:
        raise IRError(f"its shape is {list(expected.shape)}, not {list(node.output.shape)}")
    if integer:
        claimed, proved = node.output.bounds, expected.bounds
        if np.any(proved.lo < claimed.lo) or np.any(proved.hi > claimed.hi):
            raise IRError("its result can leave the range that it claims")


def verify(model: Model, integer: bool) -> None:
    verify_graph(model.graph, integer)
    for ports, values in (model.inputs, model.graph.inputs), (model.outputs, model.graph.outputs):
        if not ports or not len({port.name for port in ports}) == len(ports) == len(values):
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
