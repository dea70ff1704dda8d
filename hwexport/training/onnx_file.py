"""Writes a model's trained weights into the ONNX file that it was exported from."""

import onnx
from onnx import numpy_helper

from hwexport.ir.model import Model


def trained_onnx(model: Model) -> onnx.ModelProto:
    """The file with the current weights. Nothing else in it changes."""
    assert model.training
    proto = onnx.load_model_from_string(model.training.source)
    arrays = model.training.arrays()
    for tensor in proto.graph.initializer:
        if tensor.name in arrays:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name].astype(dtype), tensor.name))
    return proto
