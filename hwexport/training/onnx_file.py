"""Writes a model's trained weights into the ONNX file that it was exported from."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.source import Source
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.quantizer.analysis.outputs import decibels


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


def trained_sqnr(model: Model, samples: Mapping[str, Array]) -> float | None:
    """That of the output with the loss, against the trained file if onnxruntime can run it."""
    assert model.training
    name = model.training.prediction.output
    shapes = {port.name: port.shape for port in model.inputs if not port.noise}
    try:
        expected = Source(trained_onnx(model), {}, shapes, [name]).run(samples, model)[name]
    except CannotRun:
        return None
    found = model.decode(run(model.graph, model.encode(samples)))[name].astype(float)
    noise = np.square(found - expected.reshape(found.shape)).sum()
    return decibels(np.square(expected, dtype=float).sum(), noise)
