"""Runs ONNX models in onnxruntime, with its graph optimizations switched off."""

import os
from collections.abc import Mapping
from copy import copy
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import onnx

from hwexport.frontend.nodes import every_node
from hwexport.io.environment import variables_set
from hwexport.ir.graph import Array

_IR_VERSION = 10
"""A later version only adds types that we refuse, and onnxruntime may not know it yet."""
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_SIGNED_WEIGHTS = {
    "ConvInteger": [(1, 3)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}
"""For each integer product, the input indices of its weights and of their zero points."""


class CannotRun(Exception):
    """onnxruntime rejects the model or its inputs."""


@cache
def _runtime() -> Any:
    """Import onnxruntime with its telemetry off, which takes a variable set during the import."""
    with variables_set({_NO_TELEMETRY: os.environ.get(_NO_TELEMETRY, "1")}):
        return import_module("onnxruntime")


def _with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model with uint8 weights. Without VNNI, onnxruntime's int8 sums saturate."""
    changed = copy(model)
    graph = changed.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    products = [(node, at) for node in graph.node for at in _SIGNED_WEIGHTS.get(node.op_type, ())]
    for node, indices in products:
        node.input.extend([""] * (indices[1] + 1 - len(node.input)))
        weights, zero = (node.input[index] for index in indices)
        if {weights, zero or weights} - constants.keys():
            continue
        if constants[weights].data_type != onnx.TensorProto.INT8:
            continue
        for index, name in zip(indices, (weights, zero)):
            codes = onnx.numpy_helper.to_array(constants[name]) if name else np.zeros((), np.int8)
            node.input[index] = f"{'/'.join(node.output)}/unsigned/{index}"
            unsigned = np.asarray(codes.astype(np.int16) + 128, np.uint8)
            graph.initializer.append(onnx.numpy_helper.from_array(unsigned, node.input[index]))
    return changed


def _ask_for_full_accuracy(model: onnx.ModelProto) -> None:
    """MatMulNBits may let a runtime round its input, which each processor does in its own way."""
    for node in every_node(model.graph.node):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0


def _load(model: onnx.ModelProto) -> Any:
    runtime = _runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    model.ir_version = _IR_VERSION
    try:
        data = model.SerializeToString()
        return runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base class
        raise CannotRun(str(error)) from None


class OnnxSession:
    """A loaded model. The model's IR version and accuracy levels are overwritten."""

    def __init__(self, model: onnx.ModelProto) -> None:
        _ask_for_full_accuracy(model)
        if any(node.op_type in _SIGNED_WEIGHTS for node in model.graph.node):
            try:
                self._session = _load(_with_unsigned_weights(model))
                return
            except CannotRun:
                pass  # signed activations need signed weights, and do not saturate
        self._session = _load(model)

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        try:
            return list(self._session.run(None, dict(feeds)))
        except Exception as error:
            raise CannotRun(str(error)) from None
