"""`--const`: turns inputs of an ONNX model into initializers."""

import math
from collections.abc import Mapping
from copy import copy

import numpy as np
import onnx

from hwexport.errors import InputError
from hwexport.frontend.call import numpy_type
from hwexport.frontend.reader import input_shapes
from hwexport.frontend.source import Source
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Shape, checked_shape

_MAX_BYTES = 1 << 30


def _typed(array: Array, info: onnx.ValueInfoProto) -> Array:
    """The values in the input's type, which must hold them."""
    element = info.type.tensor_type.elem_type
    known = element in onnx.helper.get_all_tensor_dtypes()
    dtype = numpy_type(element) if known else np.dtype(object)
    if dtype.kind not in "fiub" and "float" not in dtype.name:
        raise InputError(f"--const cannot fix input {info.name!r}, which is no tensor of numbers.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if "float" in dtype.name:
        wrong = np.isfinite(array) & ~np.isfinite(cast)
    else:
        wrong = (cast != array) | ((cast < 0) != (array < 0))
    if wrong.any():
        raise InputError(
            f"--const {info.name}: the input holds {dtype.name}, and cannot be {array[wrong][0]}."
        )
    return cast


def _shape(array: Array, info: onnx.ValueInfoProto, source: Source, usual: Shape | str) -> Shape:
    """The constant's shape. `usual` is what the input would have as a port, or why it has none.

    An array sets the axes that are still symbolic. One number fills the input, and a flat list is
    taken in row-major order.
    """
    tensor_type = info.type.tensor_type
    sizes = [
        dim.dim_value if dim.HasField("dim_value") else source.dims.get(dim.dim_param, -1)
        for dim in tensor_type.shape.dim
    ]
    sizes = list(source.shapes.get(info.name, sizes))
    if not (tensor_type.HasField("shape") or info.name in source.shapes):
        return array.shape
    if not array.ndim:
        if isinstance(usual, str):
            raise InputError(usual)
        return usual
    own = (1,) * (len(sizes) - array.ndim) + array.shape
    if len(own) == len(sizes) and all(size < 0 or size == n for size, n in zip(sizes, own)):
        return own
    if not isinstance(usual, str) and array.shape == (math.prod(usual),):
        return usual
    wanted = ", ".join("any" if size < 0 else str(size) for size in sizes)
    raise InputError(
        f"--const {info.name}: the input has the shape [{wanted}], and the value has "
        f"{list(array.shape)}. Give that shape, a flat list, or one number for all elements."
    )


def _symbols(info: onnx.ValueInfoProto) -> list[str]:
    return [dim.dim_param for dim in info.type.tensor_type.shape.dim]


def with_constants(source: Source, values: Mapping[str, Array]) -> Source:
    """The source with these inputs fixed. Their shapes pin the dimensions that they share."""
    if not values:
        return source
    model = copy(source.model)
    graph = model.graph
    inputs = {info.name: info for info in graph.input}
    defaults = {tensor.name for tensor in graph.initializer}
    for name in sorted(values.keys() - inputs.keys()):
        free = [other for other in inputs if other not in defaults]
        raise InputError(f"--const names {name!r}, but the inputs are {free}.")
    declared = [info for name, info in inputs.items() if name in values or name not in defaults]
    usual = input_shapes(declared, source.dims, source.shapes)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in values:
            del graph.initializer[index]
    dims: dict[str, int] = {}
    for name, value in values.items():
        array = _typed(value, inputs[name])
        shape = _shape(array, inputs[name], source, usual[name])
        try:
            size = math.prod(checked_shape(max(n, 1) for n in shape)) * array.itemsize
        except IRError as error:
            raise InputError(f"--const {name} cannot be used: {error}.") from None
        if size > _MAX_BYTES:
            raise InputError(f"--const {name} takes {size:,} bytes, past the limit of 1 GiB.")
        filled = array.reshape(shape) if array.ndim else np.broadcast_to(array, shape)
        graph.initializer.append(onnx.numpy_helper.from_array(filled, name))
        if array.ndim or name in source.shapes:
            dims.update(zip(_symbols(inputs[name]), shape))
    dims.update(source.dims)
    left = {symbol for info in declared if info.name not in values for symbol in _symbols(info)}
    return Source(
        model,
        {symbol: n for symbol, n in dims.items() if symbol and symbol in left},
        {name: shape for name, shape in source.shapes.items() if name not in values},
        source.outputs,
    )
