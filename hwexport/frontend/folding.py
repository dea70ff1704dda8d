"""Constant folding: reads initializers, and evaluates nodes whose operands are all constant."""

from collections.abc import Mapping
from copy import copy

import numpy as np
import onnx
from onnx import numpy_helper

from hwexport.frontend.evaluator import Evaluator
from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array, Builder


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    where = np.unravel_index(indices, array.shape) if indices.ndim == 1 else tuple(indices.T)
    array[where] = values
    return array


def initializers(graph: onnx.GraphProto, builder: Builder) -> dict[str, Tensor]:
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    arrays.update({sparse.values.name: _dense(sparse) for sparse in graph.sparse_initializer})
    return {name: Tensor(builder, array, array.dtype) for name, array in arrays.items()}


def fold(
    node: onnx.NodeProto, known: Mapping[str, Tensor], opsets: dict[str, int], builder: Builder
) -> list[Tensor]:
    """The results of a node whose operands are the constants in `known`."""
    if node.op_type == "Constant" and node.attribute[0].name in ("value", "sparse_value"):
        (item,) = node.attribute  # by far the commonest case, and it needs no evaluator
        results = [
            numpy_helper.to_array(item.t) if item.HasField("t") else _dense(item.sparse_tensor)
        ]
    else:
        results = _evaluate(node, known, opsets)
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        raise Unsupported("its result is not a tensor")
    quantized = any(tensor.quantized for tensor in known.values())
    return [Tensor(builder, np.asarray(result), result.dtype, quantized) for result in results]


def _with_names(node: onnx.NodeProto) -> onnx.NodeProto:
    """onnxruntime fails on a node with a body if one of its results has no name."""
    if node.op_type not in ("If", "Loop", "Scan"):
        return node
    named = copy(node)
    stem = "/".join(node.output)
    named.output[:] = [name or f"{stem}/unused{i}" for i, name in enumerate(node.output)]
    return named


def _evaluate(
    node: onnx.NodeProto, known: Mapping[str, Tensor], opsets: dict[str, int]
) -> list[Array]:
    constants = {name: tensor.array.astype(tensor.dtype) for name, tensor in known.items()}
    wanted = [name for name in node.output if name]
    try:
        results = iter(Evaluator([_with_names(node)], {}, wanted, opsets, constants).run({}))
    except CannotRun as error:
        raise Unsupported(f"it is constant, but cannot be computed: {error}") from None
    return [next(results) if name else np.zeros(()) for name in node.output]
