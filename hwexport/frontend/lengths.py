"""Refuses a model whose sequence length is left open.

A symbolic first axis is taken for a batch of one, but that is where a recurrent layer has its time.
"""

from collections.abc import Mapping, Sequence

import onnx

from hwexport.errors import InputError
from hwexport.frontend.importer import import_model
from hwexport.ir.graph import Shape
from hwexport.ir.ops.scan import Scan

_LOOPS = "GRU", "LSTM", "Loop", "RNN", "Scan"
_LENGTHS = 2, 3

_Axis = int | str | tuple[str, int]
"""A size, the name of an open one, or the input and the axis of one with no name."""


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
    """An open axis is a sequence's if two sizes for it give a loop two numbers of steps."""
    bodies = model.graph.node, *(function.node for function in model.functions)
    if not any(node.op_type in _LOOPS for body in bodies for node in body):
        return
    axes = _axes(model.graph, dims, shapes)
    places = {x: (name, i) for name in axes for i, x in enumerate(axes[name]) if type(x) is not int}

    def steps(changed: _Axis, length: int) -> list[tuple[str, int]]:
        sizes = {x: _LENGTHS[0] if axis else 1 for x, (_, axis) in places.items()}
        sizes[changed] = length
        given = {k: tuple(x if isinstance(x, int) else sizes[x] for x in axes[k]) for k in axes}
        try:
            graph = import_model(model, {}, {k: v for k, v in given.items() if v}, outputs).graph
        except InputError:  # the import proper will say what is wrong
            return []
        return [(node.label, node.op.steps) for node in graph.nodes if isinstance(node.op, Scan)]

    for symbol, (name, axis) in places.items():
        for (label, few), (_, more) in zip(*(steps(symbol, n) for n in _LENGTHS)):
            if few != more:
                sizes = ("N" if x == symbol else x if type(x) is int else 1 for x in axes[name])
                whole = f"--shape {name}={'x'.join(map(str, sizes))}"
                raise InputError(
                    f"The sequence length of node {label!r} is not static: it follows axis {axis} "
                    f"of input {name!r}, which has no fixed size. Give "
                    f"{f'--dim {symbol}=N' if isinstance(symbol, str) else whole}, with N = 1 to "
                    "take a frame at a time."
                )
