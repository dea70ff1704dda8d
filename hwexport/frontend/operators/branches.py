"""ONNX's If. A constant condition picks a branch. Otherwise both are computed, and one selected."""

import numpy as np
import onnx

from hwexport.frontend import nodes
from hwexport.frontend.call import Call, lowers
from hwexport.frontend.dynamic_scales import mark_unseen_scales
from hwexport.frontend.folding import initializers
from hwexport.frontend.padding import Padded, bare
from hwexport.frontend.tensor import Tensor, Unsupported


def _branch(call: Call, side: str) -> list[Tensor]:
    """The results of one branch. A layer pattern finds its nodes by their own names or the If's."""
    assert call.context
    graph: onnx.GraphProto = call.attribute(f"{side}_branch")
    builder = call.builder
    scope = call.context.scope | initializers(graph, builder)
    pairs = zip(graph.output, call.outputs, strict=True)
    wanted = [inner.name if outer else "" for inner, outer in pairs]
    outer_origin = builder.origin
    try:
        needed = nodes.needed_nodes(graph.node, filter(None, wanted), scope)
        for node in mark_unseen_scales(needed, wanted):
            label = nodes.label_of(node)
            builder.origin = (label, *outer_origin)
            call.context.inline([node], list(node.output), scope, builder)
    except Unsupported as error:
        place = "" if node.op_type == "If" else f", at node {label!r}"  # name the innermost
        raise Unsupported(f"{error}{place}", *error.cures) from None
    finally:
        builder.origin = outer_origin
    return [scope[name] if name else call.tensor(0.0) for name in wanted]


def _selected(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, Padded) or isinstance(b, Padded):
        raise Unsupported("under a run-time condition, the length of a result must be static")
    a, b = bare(a), bare(b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        raise Unsupported(
            f"its branches give {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}, but under "
            "a run-time condition their results must have the same shape and type"
        )
    if a.data is b.data or (a.is_constant and b.is_constant and np.array_equal(a.array, b.array)):
        return a
    return condition.select(a, b)


@lowers("If", folds=True)
def if_(call: Call) -> list[Tensor]:
    """With a run-time condition, both [branches](control.md#if) must give the same shapes."""
    call.ignore("then_branch", "else_branch")
    if isinstance(call[0], Padded):
        raise Unsupported("the length of its condition depends on the data")
    condition = bare(call[0]).reshape(())
    if condition.is_constant:
        return _branch(call, "then" if condition.array.item() else "else")
    try:
        pairs = zip(_branch(call, "then"), _branch(call, "else"))
        return [_selected(condition, a, b) for a, b in pairs]
    except Unsupported as error:
        raise Unsupported(str(error), *error.cures, [condition]) from None
