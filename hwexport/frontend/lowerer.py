"""Lowers one ONNX node: by its registered lowering, by constant folding, or by inlining."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from hwexport.frontend import limits, nodes, operators  # noqa: F401 (importing registers the operators)
from hwexport.frontend.call import LOWERINGS, BodyContext, Call, NameScope, numpy_type
from hwexport.frontend.dynamic_scales import mark_unseen_scales
from hwexport.frontend.folding import fold
from hwexport.frontend.padded_rules.dispatch import (
    RULES,
    depends_on_lengths,
    lower_padded,
    share_extent,
)
from hwexport.frontend.padding import Extent, Padded, bare
from hwexport.frontend.sampling import random_nodes
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Value, checked_shape
from hwexport.ir.model import Port

_DYNAMIC = ("Unique",)


def is_text(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "OSU"


class Lowerer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.builder = Builder()
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.depth = 0
        self.extents: dict[Hashable, Extent] = {}
        self.noise: dict[Value, Port] = {}

    def function_for(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def is_known(self, node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
        domain = nodes.domain_of(node.domain)
        return (
            (domain, node.op_type) in LOWERINGS
            or self.function_for(node) is not None
            or nodes.is_function(nodes.schema_of(node, opsets.get(domain, 1)))
        )

    def run(self, node: onnx.NodeProto, scope: NameScope, opsets: dict[str, int]) -> None:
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
        scope.update(zip(node.output, (share_extent(y, self.extents) for y in results)))

    def _results(
        self, node: onnx.NodeProto, scope: NameScope, opsets: dict[str, int]
    ) -> Sequence[Tensor]:
        domain = nodes.domain_of(node.domain)
        version = opsets.get(domain, 1)
        lowering = LOWERINGS.get((domain, node.op_type))
        operands = [scope[name] if name else None for name in node.input]
        known = {name: scope[name] for name in nodes.reads(node)}
        constant = all(t.is_constant for t in known.values())
        schema = nodes.schema_of(node, version)
        by_lengths = depends_on_lengths(known)
        if not by_lengths:  # if so, the rule lowers the node again at its bounds
            limits.check_results(schema, node, scope, constant)
        if (function := self.function_for(node)) and not lowering:
            return self._call(function, node, operands, opsets)
        is_branch = (domain, node.op_type) == ("", "If")  # its own nodes check what they read
        if node.op_type in ("Loop", "Scan") and random_nodes([node]):
            raise Unsupported(
                "its body draws random numbers; export one step, or draw those of all steps "
                "before the loop"
            )
        if (
            by_lengths
            and not is_branch
            and (lowering or not nodes.is_function(schema) or node.op_type in RULES)
        ):
            lower = partial(self._results, opsets=opsets)
            return lower_padded(node, version, known, self.builder, lower)
        if constant and schema and not (lowering and lowering.folds):
            return fold(node, known, opsets, self.builder)
        if not is_branch and any(map(is_text, known.values())):
            raise Unsupported("it works on strings")
        if lowering:
            limits.check_numbers(node, () if constant or is_branch else known.values())
            context = BodyContext(known, opsets, partial(self._inline_in, opsets), self.noise)
            results = lowering.lower(call := Call(node, version, operands, self.builder, context))
            if call.unread:
                raise Unsupported(f"its attribute `{min(call.unread)}` is not supported")
            return [results] if isinstance(results, Tensor) else results
        if schema and nodes.is_function(schema):
            for name in {item.name for item in node.attribute} - set(schema.attributes):
                raise Unsupported(f"its attribute `{name}` is not supported")
            return self._call(
                nodes.standard_function(schema, node, operands), node, operands, opsets
            )
        raise Unsupported(why_unknown(node))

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

    def _inline(
        self,
        body: Sequence[onnx.NodeProto],
        outputs: list[str],
        scope: NameScope,
        opsets: dict[str, int],
    ) -> list[Tensor]:
        if self.depth >= limits.MAX_NESTING:
            raise Unsupported(f"it calls itself, or nests more than {limits.MAX_NESTING} deep")
        self.depth += 1
        try:
            needed = nodes.needed_nodes(body, filter(None, outputs), scope)
            for node in mark_unseen_scales(needed, outputs):
                try:
                    self.run(node, scope, opsets)
                except Unsupported as error:
                    where = f"in its {node.op_type}, " if self.depth == 1 else ""
                    raise Unsupported(f"{where}{error}", *error.cures) from None
        finally:
            self.depth -= 1
        unused = Tensor(self.builder, np.zeros(()), np.dtype(np.float32))
        return [scope[name] if name else unused for name in outputs]

    def _inline_in(
        self,
        opsets: dict[str, int],
        body: Sequence[onnx.NodeProto],
        outputs: list[str],
        scope: NameScope,
        builder: Builder,
    ) -> list[Tensor]:
        outer = self.builder
        self.builder = builder
        try:
            results = self._inline(body, outputs, scope, opsets)
        finally:
            self.builder = outer
        if builder is outer:  # a branch, and not the body of a loop
            return results
        if any(isinstance(y, Padded) for y in results):
            raise Unsupported("the shape of a result of its body depends on the data")
        return list(map(bare, results))

    def add_placeholders(
        self, node: onnx.NodeProto, scope: NameScope, opsets: dict[str, int]
    ) -> None:
        """Give a refused node placeholder results, so that later nodes can be checked too."""
        schema = nodes.schema_of(node, opsets.get(nodes.domain_of(node.domain), 1))
        for name, (shape, element) in limits.inferred(schema, node, scope).items():
            with suppress(IRError, KeyError):
                scope[name] = Tensor(self.builder, Value(checked_shape(shape)), numpy_type(element))


def why_unknown(node: onnx.NodeProto) -> str:
    if node.op_type in _DYNAMIC:
        return "the shape of its result depends on the data"
    if node.domain == "com.microsoft.nchwc":
        return "its layout suits only one processor; optimise the model with ORT_ENABLE_EXTENDED"
    if node.domain.startswith("finn.custom_op.fpgadataflow"):
        return "it is one of FINN's hardware layers; use the model from before their conversion"
    return "the operator is not supported"
