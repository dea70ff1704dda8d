"""Lowers an ONNX model to the float graph, or raises a `Refusal` with every unsupported node."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from difflib import get_close_matches

import onnx

from hwexport.errors import InputError, Problem, Refusal
from hwexport.frontend import limits, nodes, operators  # noqa: F401 (importing registers the operators)
from hwexport.frontend.call import numpy_type
from hwexport.frontend.cures import const_hint
from hwexport.frontend.dynamic_scales import mark_unseen_scales
from hwexport.frontend.folding import initializers
from hwexport.frontend.lowerer import Lowerer, is_text, why_unknown
from hwexport.frontend.padding import Padded, as_output
from hwexport.frontend.reader import check_opset, input_shapes
from hwexport.frontend.sampling import with_noise_names
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Shape, Value, checked_shape
from hwexport.ir.model import Model, Port


def _is_port_type(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "fiub" and tensor.dtype.type.__module__ == "numpy"


def _operator_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if nodes.domain_of(node.domain) else str(node.op_type)


def output_names(graph: onnx.GraphProto, chosen: Sequence[str]) -> list[str]:
    tensors = [name for node in graph.node for name in node.output] + [i.name for i in graph.input]
    for name in set(chosen) - set(tensors):
        near = get_close_matches(name, tensors) or [item.name for item in graph.output]
        raise InputError(f"--outputs names {name!r}, which is no tensor of the model. Try {near}.")
    return list(dict.fromkeys(chosen or [item.name for item in graph.output]))


def _input_tensor(info: onnx.ValueInfoProto, shape: Shape | str, builder: Builder) -> Tensor:
    if not info.type.tensor_type.elem_type:
        raise Unsupported("it is not a tensor")
    if info.type.tensor_type.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported("its type is unknown to the installed onnx package")
    dtype = numpy_type(info.type.tensor_type.elem_type)
    if not _is_port_type(Tensor(builder, Value(()), dtype)):
        raise Unsupported(f"it holds {'strings' if dtype.kind == 'O' else dtype.name}")
    if isinstance(shape, str):
        raise InputError(shape)
    try:
        return Tensor(builder, Value(checked_shape(shape)), dtype)
    except IRError as error:
        raise Unsupported(str(error)) from None


def _port(name: str, tensor: Tensor) -> Port:
    return Port(name, tensor.dtype.name, tensor.shape, tuple(range(tensor.rank)))


def _without_unused_outputs(node: onnx.NodeProto, used: Collection[str]) -> onnx.NodeProto:
    """Blank the names of unused optional outputs, which a lowering then need not support."""
    if len(node.output) <= 1 or node.op_type == "Split":
        return node
    trimmed = copy(node)
    trimmed.output[1:] = [name if name in used else "" for name in node.output[1:]]
    return trimmed


def import_model(
    model: onnx.ModelProto,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Shape] | None = None,
    outputs: Sequence[str] = (),
) -> Model:
    """The float model. Only the inputs' declared shapes are trusted. Unused inputs are dropped.

    The noise ports of random operators follow the model's own inputs.
    """
    model = with_noise_names(model)
    graph = model.graph
    lowerer = Lowerer(model)
    opsets = nodes.opsets_of(model.opset_import)
    if standard := {node.op_type for node in graph.node if not nodes.domain_of(node.domain)}:
        check_opset(opsets.get("", 1), standard)
    builder = lowerer.builder
    wanted = output_names(graph, outputs)
    try:
        scope = initializers(graph, builder)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The model is damaged: a weight cannot be read ({error}).") from None
    declared = [info for info in graph.input if info.name not in scope]
    shape_of = input_shapes(declared, dims or {}, shapes or {})
    order = nodes.needed_nodes(graph.node, wanted, {*scope, *shape_of})
    used = {*wanted, *(name for node in order for name in nodes.reads(node))}

    problems = []
    tainted = set()  # the tensors that depend on a problem
    for info in (info for info in declared if info.name in used):
        try:
            scope[info.name] = _input_tensor(info, shape_of[info.name], builder)
        except Unsupported as error:
            problems.append(Problem(info.name, "input", str(error)))
            tainted.add(info.name)
    input_names = {scope[name].value: name for name in shape_of if name in scope}
    frontier: list[str] = []  # the operands of their nodes, where --outputs could cut the model
    for node in mark_unseen_scales(order, wanted):
        builder.origin = (nodes.label_of(node),)
        needs = nodes.reads(node)
        before = len(problems)
        try:
            if all(name in scope for name in needs):
                lowerer.run(_without_unused_outputs(node, used), scope, opsets)
            elif not lowerer.is_known(node, opsets) and not _may_fold(node):
                raise Unsupported(why_unknown(node))
        except Unsupported as error:
            cause = f"{error}{const_hint(error, node, scope, input_names)}"
            problems.append(Problem(nodes.label_of(node), _operator_name(node), cause))
            lowerer.add_placeholders(node, scope, opsets)
        if len(problems) > before or tainted.intersection(needs):
            tainted.update(node.output)
            frontier += needs
    for name in wanted:
        if name not in tainted and not (_is_port_type(scope[name]) and all(scope[name].shape)):
            kind = "strings" if is_text(scope[name]) else scope[name].dtype.name
            cause = f"it holds {kind}" if all(scope[name].shape) else "it is empty"
            problems.append(Problem(name, "output", cause))
            tainted.add(name)
    if problems:
        untainted = (
            n for n in dict.fromkeys(wanted + frontier) if n not in tainted and n not in shape_of
        )
        cut = [n for n in untainted if not scope[n].is_constant and _is_port_type(scope[n])]
        raise Refusal(problems, cut)

    padded_axes = {name: y.along for name in wanted if isinstance(y := scope[name], Padded)}
    for name in padded_axes:
        builder.origin = (name,)
        scope[name] = as_output(scope[name])
    results = [scope[name].value for name in wanted]
    whole = builder.finish((), results)
    ports = {x: _port(name, scope[name]) for x, name in input_names.items()} | lowerer.noise
    inputs = [x for x in ports if whole.uses(x)]
    if not inputs:
        raise InputError("The outputs do not depend on any input, so there is nothing to compile.")
    return Model(
        builder.finish(inputs, results),
        tuple(ports[x] for x in inputs),
        tuple(_port(name, scope[name]) for name in wanted),
        padded_axes=padded_axes,
    )


def _may_fold(node: onnx.NodeProto) -> bool:
    """Whether this is shape arithmetic, which would be folded if the nodes before it worked."""
    return node.op_type in ("ConstantOfShape", "Range")
