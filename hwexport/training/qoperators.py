"""Rewrites QOperator layers as QDQ ones with float weights, which can be trained."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hwexport.frontend import nodes
from hwexport.training.initializers import WeightIndex

QOPERATORS = {
    "QLinearConv": ("Conv", 8, 6),
    "QLinearMatMul": ("MatMul", None, 6),
    "QGemm": ("Gemm", 6, 7),
}
"""The float operator, and the places of the bias and of the result's scale among the operands."""
_WEIGHTS = 3
_OPERANDS = 9


def _expand(graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    """It stays if a parameter is computed, or if its input or its result has several scales."""
    index = WeightIndex(graph)
    kind, bias_at, result_at = QOPERATORS[node.op_type]
    names = [*node.input, *[""] * _OPERANDS][:_OPERANDS]
    if not all(name in index.constants for name in names[1:] if name):
        return
    given = {
        at: numpy_helper.to_array(index.constants[x]) for at, x in enumerate(names) if at and x
    }
    result_format = names[result_at : result_at + 2]
    is_per_tensor = all(given[at].size == 1 for at in (1, result_at) if at in given)
    if not is_per_tensor or any(result_format) != all(result_format):
        return
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    codes = given[_WEIGHTS].astype(float)
    scale = given[_WEIGHTS + 1]
    zero = given.get(_WEIGHTS + 2, np.zeros(()))
    if (kind == "Conv" or attributes.get("transB")) and scale.ndim == 1:
        scale, zero = (x.reshape(-1, *(1,) * (codes.ndim - 1)) for x in (scale, zero))
    arrays = {names[_WEIGHTS]: (codes - zero) * scale}
    if bias_at in given:
        steps = given[1].item() * scale.ravel().astype(float)
        arrays[names[bias_at]] = given[bias_at] * steps * attributes.get("alpha", 1)
    tensors = [
        numpy_helper.from_array(x.astype(scale.dtype), index.new_name(k)) for k, x in arrays.items()
    ]
    graph.initializer.extend(tensors)
    (result,) = node.output
    x = index.new_name(f"{result}_input")
    y = index.new_name(f"{result}_sums") if all(result_format) else result
    operands = [x, *(tensor.name for tensor in tensors)]
    layer = helper.make_node(kind, operands, [y], nodes.label_of(node))
    layer.attribute.extend(node.attribute)
    expanded = [helper.make_node("DequantizeLinear", names[:_WEIGHTS], [x]), layer]
    if all(result_format):
        expanded.append(helper.make_node("QuantizeLinear", [y, *result_format], [result]))
    position = next(n for n, other in enumerate(graph.node) if result in other.output)
    del graph.node[position]
    for new in reversed(expanded):
        graph.node.insert(position, new)


def expand_qoperators(graph: onnx.GraphProto, chosen: Iterable[onnx.NodeProto]) -> None:
    """Replace those of the `chosen` nodes that are such layers. Each keeps its name."""
    for node in [x for x in chosen if x.op_type in QOPERATORS]:
        _expand(graph, node)
