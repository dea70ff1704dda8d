"""Evaluates ONNX nodes on constants at compile time."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import helper, numpy_helper

from hwexport.frontend.nodes import every_node, value_info
from hwexport.frontend.onnxruntime import CannotRun, OnnxSession
from hwexport.ir.graph import Array

_WRONG_IN_REFERENCE = {
    "AveragePool",
    "BatchNormalization",
    "GRU",
    "Hardmax",
    "LSTM",
    "LogSoftmax",
    "MaxPool",
    "RNN",
    "Softmax",
}
"""`onnx.reference` gets some attribute or some opset of each of these wrong."""


class Evaluator:
    """Runs nodes in onnxruntime, or in `onnx.reference` if onnxruntime lacks a kernel for them.

    `run` raises `CannotRun` if neither works.
    """

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        examples: Mapping[str, Array],
        outputs: Sequence[str],
        opsets: Mapping[str, int],
        constants: Mapping[str, Array] | None = None,
    ) -> None:
        """`examples` give the types and shapes of the arrays that `run` will get."""
        weights = [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()]
        inputs = [value_info(name, array) for name, array in examples.items()]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        self._graph = helper.make_graph(nodes, "constants", inputs, results, weights)
        arrays = *examples.values(), *(constants or {}).values()
        self._has_numpy_types = all(x.dtype.isbuiltin == 1 for x in arrays)
        self._opsets = dict(opsets)
        self._session: OnnxSession | None = None
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        with suppress(CannotRun):
            self._session = OnnxSession(helper.make_model(self._graph, opset_imports=imports))

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        if not self._graph.output:
            return []
        if self._session and self._has_numpy_types:
            try:
                return self._session.run(feeds)
            except CannotRun as error:
                if "by zero" in str(error):  # onnx.reference would return an arbitrary number
                    raise CannotRun("it divides an integer by zero") from None
        return self._by_reference(feeds)

    def _by_reference(self, feeds: Mapping[str, Array]) -> list[Any]:
        from onnx.reference import ReferenceEvaluator

        for node in every_node(self._graph.node):
            if node.op_type in _WRONG_IN_REFERENCE:
                raise CannotRun(f"onnxruntime cannot run this {node.op_type}")
        try:
            with warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(self._graph, opsets=self._opsets)
                return list(evaluator.run(None, dict(feeds)))
        except Exception as error:  # the evaluator raises whatever NumPy does
            raise CannotRun(str(error)) from None
