"""Refuses a model that is too large or too deeply nested, before memory is allocated for it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import Message

from hwexport.errors import InputError
from hwexport.frontend import nodes
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Shape, checked_shape

MAX_WEIGHTS = 1 << 30
MAX_NODES = 1 << 20
MAX_NESTING = 64

_EXPANDING_OPERATORS = "Attention ConvTranspose Expand Gather GatherND Pad Resize Tile Upsample"
_UNREAD_FIELDS = "metadata_props", "value_info"
_SHAPE_LIKE = 1024
"""Shape inference gets the data of constants up to this size, which may be shapes or axes."""


def _messages(message: Message) -> Iterator[Message]:
    """The message and all messages inside it. Checks on the way that their strings are UTF-8."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_STRING:
            item = getattr(message, field.name)
            texts = [item] if isinstance(item, str | bytes) else item
            if "doc" not in field.name and any(isinstance(text, bytes) for text in texts):
                raise InputError(f"The model is damaged: a {field.name} in it is not UTF-8.")
        elif field.type == field.TYPE_MESSAGE and field.name not in _UNREAD_FIELDS:
            item = getattr(message, field.name)
            if not isinstance(item, Message):
                for inner in item:
                    yield from _messages(inner)
            elif message.HasField(field.name):
                yield from _messages(item)


def _check_calls(model: onnx.ModelProto) -> None:
    """Count the nodes after inlining. Nested calls can make that exponential in the file's size."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(body: Iterable[onnx.NodeProto], depth: int) -> int:
        total = 0
        for node in body:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                sizes[key] = 0  # the importer refuses a call that is too deep, with its place
                sizes[key] = count(functions[key].node, depth + 1) if depth < MAX_NESTING else 0
            total += 1 + sizes.get(key, 0)
            total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
        return total

    if count(model.graph.node, 0) > MAX_NODES:
        raise InputError(
            "With its functions inlined, the model is past the limit of 2^20 nodes. Export a "
            "smaller part of it."
        )


def check_model(model: onnx.ModelProto) -> None:
    total = 0
    for part in (part for root in (model.graph, *model.functions) for part in _messages(root)):
        if isinstance(part, onnx.TensorProto | onnx.SparseTensorProto) and all(part.dims):
            name = part.name if isinstance(part, onnx.TensorProto) else part.values.name
            try:
                total += math.prod(checked_shape(part.dims))
            except IRError as error:
                raise InputError(f"The weight {name!r} cannot be used: {error}.") from None
    if total > MAX_WEIGHTS:
        raise InputError(
            f"The model has {total:,} weights, past the limit of 2^30. Export a smaller part of it."
        )
    _check_calls(model)


def check_numbers(node: onnx.NodeProto, operands: Iterable[Tensor]) -> None:
    """Refuse NaN in constants and attributes. A comparison or a table would silently hide it."""
    arrays = [x.array for x in operands if x.is_constant and x.array.dtype.kind == "f"]
    arrays += [np.array([a.f, *a.floats]) for a in node.attribute]
    if any(np.isnan(x).any() for x in arrays):
        raise Unsupported("one of its constants is NaN; see whether the training diverged")


def inferred(
    schema: onnx.defs.OpSchema | None, node: onnx.NodeProto, scope: Mapping[str, Tensor]
) -> dict[str, tuple[Shape, int]]:
    """The shapes and element types that ONNX expects of a node's results. Unknown sizes are 0."""
    with suppress(Exception):  # inference is optional, and raises many kinds of error
        assert schema
        operands = {name: scope[name] for name in node.input if name}
        types = {name: nodes.type_of(x) for name, x in operands.items()}
        data = {
            name: onnx.numpy_helper.from_array(x.array.astype(x.dtype))
            for name, x in operands.items()
            if x.is_constant and x.array.size <= _SHAPE_LIKE
        }
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        return {
            name: (tuple(dim.dim_value for dim in x.tensor_type.shape.dim), x.tensor_type.elem_type)
            for name, x in found.items()
            if x.tensor_type.HasField("shape")
        }
    return {}


def check_results(
    schema: onnx.defs.OpSchema | None,
    node: onnx.NodeProto,
    scope: Mapping[str, Tensor],
    folds: bool,
) -> None:
    """Check the result sizes of nodes whose lowering or folding allocates that much memory."""
    if node.op_type in _EXPANDING_OPERATORS.split() or (folds and node.op_type != "Constant"):
        for shape, _ in inferred(schema, node, scope).values():
            checked_shape(max(n, 1) for n in shape)
