"""Makes a model's trained arrays generic, so that `--reloadable` builds in no accident of theirs.

The import drops a gain of ones and a bias of zeros, and treats an array of equal values as one
number. Training changes all that. So one element of such an array moves by its last bit.
"""

import numpy as np
import onnx
from onnx import numpy_helper

_TRAINED = frozenset(
    {"Add", "Sub", "Mul", "Div", "PRelu", "Gather", "Concat", "Expand"}
    | {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}
)
_MOVES = frozenset({"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_LEAST = 1e-30


def _trained_names(graph: onnx.GraphProto) -> set[str]:
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in _TRAINED or node.op_type.endswith("Normalization"):
            is_recurrent = node.op_type in ("LSTM", "GRU", "RNN")
            names.update(node.input[: 4 if is_recurrent else None])
        elif node.op_type in _MOVES and names.intersection(node.output):
            names.update(node.input[:1])
    return names


def with_generic_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, changed in place. Only initializers count as trained."""
    names = _trained_names(model.graph)
    for number, tensor in enumerate(model.graph.initializer):
        if tensor.name not in names:
            continue
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind != "f" or array.size < 2 or np.any(array != array.flat[0]):
            continue
        array = array.copy()
        value = array.flat[0]
        if np.isfinite(value):
            nearest = np.nextafter(value, np.inf, dtype=array.dtype)
            array.flat[number % array.size] = nearest if value else max(float(nearest), _LEAST)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model
