"""Refuses a model whose sequence length is symbolic.

The importer takes a symbolic first axis for a batch of one. But a recurrent layer has its time axis
there, and would silently get a single step.
"""

from collections.abc import Mapping, Sequence

import onnx

from hwexport.errors import InputError
from hwexport.frontend.importer import import_model
from hwexport.frontend.nodes import every_node
from hwexport.ir.graph import Shape
from hwexport.ir.ops.scan import Scan

_LOOPS = "GRU", "LSTM", "Loop", "RNN", "Scan"
_LENGTHS = 2, 3

_Axis = int | str | tuple[str, int]
"""A size, or the name of a symbolic axis, or (input, axis) for a symbolic axis with no name."""


def _axes(
    graph: onnx.GraphProto, dims: Mapping[str, int], shapes: Mapping[str, Shape]
) -> dict[str, list[_Axis]]:
    weights = {tensor.name for tensor in graph.initializer}
    declared = {x.name: x.type.tensor_type.shape.dim for x in graph.input if x.name not in weights}
    pinned = {d.dim_param: n for k in declared for d, n in zip(declared[k], shapes.get(k, ()))}
    pinned |= dims

    def size(dim: onnx.TensorShapeProto.Dimension, name: str, axis: int) -> _Axis:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return pinned.get(dim.dim_param, dim.dim_param) if dim.dim_param else (name, axis)

    return {
        name: [*shapes[name]] if name in shapes else [size(d, name, i) for i, d in enumerate(own)]
        for name, own in declared.items()
    }


def check_static_lengths(
    model: onnx.ModelProto,
    dims: Mapping[str, int],
    shapes: Mapping[str, Shape],
    outputs: Sequence[str],
) -> None:
    """Import the model with two sizes for each symbolic axis. A scan's steps must not change."""
    bodies = model.graph.node, *(function.node for function in model.functions)
    if not any(node.op_type in _LOOPS for body in bodies for node in every_node(body)):
        return
    axes = _axes(model.graph, dims, shapes)
    symbols = {
        x: (name, i) for name in axes for i, x in enumerate(axes[name]) if type(x) is not int
    }

    def steps(changed: _Axis, length: int) -> list[tuple[str, int]]:
        sizes = {x: _LENGTHS[0] if axis else 1 for x, (_, axis) in symbols.items()}
        sizes[changed] = length
        given = {k: tuple(x if isinstance(x, int) else sizes[x] for x in axes[k]) for k in axes}
        try:
            graph = import_model(model, {}, {k: v for k, v in given.items() if v}, outputs).graph
        except InputError:  # the main import will report it
            return []
        return [(node.label, node.op.steps) for node in graph.nodes if isinstance(node.op, Scan)]

    for symbol, (name, axis) in symbols.items():
        for (label, shorter), (_, longer) in zip(*(steps(symbol, n) for n in _LENGTHS)):
            if shorter != longer:
                sizes = ("N" if x == symbol else x if type(x) is int else 1 for x in axes[name])
                by_shape = f"--shape {name}={'x'.join(map(str, sizes))}"
                flag = f"--dim {symbol}=N" if isinstance(symbol, str) else by_shape
                raise InputError(
                    f"The sequence length of node {label!r} is not static: it follows axis {axis} "
                    f"of input {name!r}, which has no fixed size. Give {flag}, with N = 1 to "
                    "take a frame at a time."
                )
