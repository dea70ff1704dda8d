"""Helpers for ONNX graphs: topological order, captured names, schemas and function bodies."""

import graphlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy

import onnx

from hwexport.errors import InputError
from hwexport.frontend.tensor import Tensor
from hwexport.ir.graph import Array


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def label_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their bodies and branches, recursively."""
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from every_node(body.node)


def value_info(name: str, example: Array) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    return onnx.helper.make_tensor_value_info(name, element, example.shape)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names of the tensors that a node reads, including those that its bodies capture."""
    names = list(node.input)
    for body in bodies_of(node):
        own = {item.name for item in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in used + [item.name for item in body.output] if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in the file's order if that is a topological one."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources: dict[int, list[int]] = {}
    pending = list(outputs)
    while pending:
        name = pending.pop()
        if name not in producers:
            if name not in given:
                raise InputError(f"The model is damaged: nothing produces the tensor {name!r}.")
        elif (index := producers[name]) not in sources:
            wanted = reads(nodes[index])
            sources[index] = [producers[source] for source in wanted if source in producers]
            pending += wanted
    if all(source < index for index in sources for source in sources[index]):
        return [nodes[index] for index in sorted(sources)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        name = label_of(nodes[error.args[1][0]])
        raise InputError(f"The model is damaged: node {name!r} depends on itself.") from None


def type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return onnx.helper.make_tensor_type_proto(element, tensor.shape)


def schema_of(node: onnx.NodeProto, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, version, domain_of(node.domain))
    except onnx.defs.SchemaError:
        return None


def is_function(schema: onnx.defs.OpSchema | None) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))  # type: ignore[attr-defined]


def standard_function(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, operands: Sequence[Tensor | None]
) -> onnx.FunctionProto:
    """The body by which ONNX defines an operator, with its attributes' defaults."""
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [type_of(operand).SerializeToString() for operand in operands]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            schema.context_dependent_function_opset_versions[-1],  # type: ignore[attr-defined]
            node.SerializeToString(),
            types,
        )
    else:
        data = schema.get_function_with_opset_version(schema.function_opset_versions[-1])  # type: ignore[attr-defined]
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def bound_body(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """A function's nodes, with the attributes of one call filled in."""
    values = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    absent = {name for i, name in enumerate(function.input) if not any(call.input[i : i + 1])}

    def bind(node: onnx.NodeProto) -> None:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for body in bodies_of(node):
            for inner in body.node:
                bind(inner)
        for attribute in [item for item in node.attribute if item.ref_attr_name]:
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)

    nodes = [copy(node) for node in function.node]
    for node in nodes:
        bind(node)
    return nodes
