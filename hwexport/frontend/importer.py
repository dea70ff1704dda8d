"""Lowers an ONNX model to the real graph, or lists every node that stands in the way."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial

import numpy as np
import onnx

from hwexport.errors import InputError, Problem, Refusal
from hwexport.frontend import limits, nodes, operators  # noqa: F401 (importing registers the operators)
from hwexport.frontend.call import LOWERINGS, Call, Scope, Surroundings, numpy_type
from hwexport.frontend.folding import fold, initializers
from hwexport.frontend.reader import check_opset, input_shapes
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Shape, Value, checked_shape
from hwexport.ir.model import Model, Port

_DYNAMIC = "NonZero", "Unique", "NonMaxSuppression", "Compress"


def _is_port_type(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "fiub" and tensor.dtype.type.__module__ == "numpy"


def _is_text(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "OSU"


class _Importer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.builder = Builder()
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.depth = 0

    def function_for(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def is_known(self, node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
        domain = nodes.domain_of(node.domain)
        return (
            (domain, node.op_type) in LOWERINGS
            or self.function_for(node) is not None
            or nodes.is_function(nodes.schema_of(node, opsets.get(domain, 1)))
        )

    def run(self, node: onnx.NodeProto, scope: Scope, opsets: dict[str, int]) -> None:
        """Lower one node, and put its results in `scope`."""
        try:
            with np.errstate(all="ignore"):
                results = self._results(node, scope, opsets)
        except IRError as error:
            raise Unsupported(str(error)) from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Unsupported(f"its inputs and attributes do not fit together ({error})") from None
        if any(node.output[len(results) :]):
            raise Unsupported(f"its output {len(results)} is not supported")
        scope.update(zip(node.output, results))

    def _results(
        self, node: onnx.NodeProto, scope: Scope, opsets: dict[str, int]
    ) -> Sequence[Tensor]:
        domain = nodes.domain_of(node.domain)
        version, lowering = opsets.get(domain, 1), LOWERINGS.get((domain, node.op_type))
        operands = [scope[name] if name else None for name in node.input]
        known = {name: scope[name] for name in nodes.reads(node)}
        constant, schema = (
            all(t.is_constant for t in known.values()),
            nodes.schema_of(node, version),
        )
        limits.check_results(schema, node, scope, constant)
        if (function := self.function_for(node)) and not lowering:
            return self._call(function, node, operands, opsets)
        if (domain, node.op_type) == ("", "If") and scope[node.input[0]].is_constant:
            return self._branch(node, scope, opsets)
        if constant and schema and not (lowering and lowering.folds):
            return fold(node, known, opsets, self.builder)
        if any(map(_is_text, known.values())):
            raise Unsupported("it works on strings")
        if lowering:
            limits.check_numbers(node, () if constant else known.values())
            around = Surroundings(known, opsets, partial(self._inline_in, opsets))
            results = lowering.lower(call := Call(node, version, operands, self.builder, around))
            if call.unread:
                raise Unsupported(f"its attribute `{min(call.unread)}` is not supported")
            return [results] if isinstance(results, Tensor) else results
        if schema and nodes.is_function(schema):
            for name in {item.name for item in node.attribute} - set(schema.attributes):
                raise Unsupported(f"its attribute `{name}` is not supported")
            return self._call(
                nodes.standard_function(schema, node, operands), node, operands, opsets
            )
        raise Unsupported(_why_unknown(node))

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        operands: Sequence[Tensor | None],
        opsets: dict[str, int],
    ) -> list[Tensor]:
        scope = {name: x for name, x in zip(function.input, operands) if x is not None}
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output)]
        inner_opsets = {**opsets, **nodes.opsets_of(function.opset_import)}
        return self._inline(nodes.bound_body(function, node), wanted, scope, inner_opsets)

    def _branch(self, node: onnx.NodeProto, scope: Scope, opsets: dict[str, int]) -> list[Tensor]:
        name = "then_branch" if scope[node.input[0]].array.item() else "else_branch"
        body = onnx.helper.get_node_attr_value(node, name)
        inner = {**scope, **initializers(body, self.builder)}
        return self._inline(body.node, [item.name for item in body.output], inner, opsets)

    def _inline(
        self,
        body: Sequence[onnx.NodeProto],
        outputs: list[str],
        scope: Scope,
        opsets: dict[str, int],
    ) -> list[Tensor]:
        if self.depth >= limits.MAX_NESTING:
            raise Unsupported(f"it calls itself, or nests more than {limits.MAX_NESTING} deep")
        self.depth += 1
        try:
            for node in nodes.needed_nodes(body, filter(None, outputs), scope):
                try:
                    self.run(node, scope, opsets)
                except Unsupported as error:
                    where = f"in its {node.op_type}, " if self.depth == 1 else ""
                    raise Unsupported(f"{where}{error}") from None
        finally:
            self.depth -= 1
        unused = Tensor(self.builder, np.zeros(()), np.dtype(np.float32))
        return [scope[name] if name else unused for name in outputs]

    def _inline_in(
        self,
        opsets: dict[str, int],
        body: Sequence[onnx.NodeProto],
        outputs: list[str],
        scope: Scope,
        builder: Builder,
    ) -> list[Tensor]:
        outer, self.builder = self.builder, builder
        try:
            return self._inline(body, outputs, scope, opsets)
        finally:
            self.builder = outer

    def stand_in(self, node: onnx.NodeProto, scope: Scope, opsets: dict[str, int]) -> None:
        """Give a refused node's results their shapes, so that later nodes can be judged too."""
        schema = nodes.schema_of(node, opsets.get(nodes.domain_of(node.domain), 1))
        for name, (shape, element) in limits.inferred(schema, node, scope).items():
            with suppress(IRError, KeyError):
                scope[name] = Tensor(self.builder, Value(checked_shape(shape)), numpy_type(element))


def _why_unknown(node: onnx.NodeProto) -> str:
    if node.op_type in _DYNAMIC:
        return "the shape of its result depends on the data"
    if node.op_type == "If":
        return "it is control flow that depends on the input"
    return "the operator is not supported"


def _operator_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if nodes.domain_of(node.domain) else str(node.op_type)


def _output_names(graph: onnx.GraphProto, chosen: Sequence[str]) -> list[str]:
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


def import_model(
    model: onnx.ModelProto,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Shape] | None = None,
    outputs: Sequence[str] = (),
) -> Model:
    """The real graph. Only the inputs' shapes are trusted, and unused inputs are left out."""
    graph, importer, opsets = model.graph, _Importer(model), nodes.opsets_of(model.opset_import)
    if standard := {node.op_type for node in graph.node if not nodes.domain_of(node.domain)}:
        check_opset(opsets.get("", 1), standard)
    builder, wanted = importer.builder, _output_names(graph, outputs)
    try:
        scope = initializers(graph, builder)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The model is damaged: a weight cannot be read ({error}).") from None
    declared = [info for info in graph.input if info.name not in scope]
    pinned = input_shapes(declared, dims or {}, shapes or {})
    order = nodes.needed_nodes(graph.node, wanted, {*scope, *pinned})
    used = {*wanted, *(name for node in order for name in nodes.reads(node))}

    problems, spoiled = [], set()
    for info in (info for info in declared if info.name in used):
        try:
            scope[info.name] = _input_tensor(info, pinned[info.name], builder)
        except Unsupported as error:
            problems.append(Problem(info.name, "input", str(error)))
            spoiled.add(info.name)
    frontier: list[str] = []
    for node in order:
        builder.origin, needs, before = (nodes.label_of(node),), nodes.reads(node), len(problems)
        trimmed = (
            onnx.NodeProto.FromString(node.SerializeToString()) if len(node.output) > 1 else node
        )
        if node.op_type != "Split" and trimmed is not node:
            trimmed.output[1:] = [name if name in used else "" for name in node.output[1:]]
        try:
            if all(name in scope for name in needs):
                importer.run(trimmed, scope, opsets)
            elif not importer.is_known(node, opsets) and not _may_fold(node):
                raise Unsupported(_why_unknown(node))
        except Unsupported as error:
            problems.append(Problem(nodes.label_of(node), _operator_name(node), str(error)))
            importer.stand_in(node, scope, opsets)
        if len(problems) > before or spoiled.intersection(needs):
            spoiled.update(node.output)
            frontier += needs
    for name in wanted:
        if name not in spoiled and not (_is_port_type(scope[name]) and all(scope[name].shape)):
            kind = "strings" if _is_text(scope[name]) else scope[name].dtype.name
            cause = f"it holds {kind}" if all(scope[name].shape) else "it is empty"
            problems.append(Problem(name, "output", cause))
            spoiled.add(name)
    if problems:
        sound = (
            n for n in dict.fromkeys(wanted + frontier) if n not in spoiled and n not in pinned
        )
        cut = [n for n in sound if not scope[n].is_constant and _is_port_type(scope[n])]
        raise Refusal(problems, cut)

    results = [scope[name].value for name in wanted]
    whole = builder.finish((), results)
    inputs = [name for name in pinned if name in used and whole.uses(scope[name].value)]
    if not inputs:
        raise InputError("The outputs do not depend on any input, so there is nothing to compile.")
    return Model(
        builder.finish((scope[name].value for name in inputs), results),
        tuple(_port(name, scope[name]) for name in inputs),
        tuple(_port(name, scope[name]) for name in wanted),
    )


def _may_fold(node: onnx.NodeProto) -> bool:
    """Shape arithmetic, which folds once the nodes before it work."""
    return node.op_type in ("ConstantOfShape", "Range")
