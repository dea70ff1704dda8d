"""Rewrites pairs of operators whose intermediate result would need a huge fixed-point range."""

from hwexport.ir.graph import Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import ArgMax, Function, Softmax

_INCREASING = "Exp", "Sigmoid", "Softplus", "Tanh"


def _applies(node: Node, *titles: str) -> bool:
    return isinstance(node.op, Function) and node.op.title in titles


def rewrite_idioms(graph: Graph) -> Graph:
    """Turn log(softmax(x)) into a log-softmax, and drop an increasing function before an ArgMax.

    The exponential or the softmax of a log-softmax is a plain softmax.
    """

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not operands or not (first := builder.producers.get(operands[0])):
            return None
        op = node.op
        origin = node.origin + first.origin
        softmax = first.op if isinstance(first.op, Softmax) else None
        if _applies(node, "Log") and softmax and not (softmax.log or softmax.masked):
            return builder.add(Softmax(softmax.axis, log=True), *first.inputs, origin=origin)
        if softmax and softmax.log:
            renormalizes = isinstance(op, Softmax) and op.axis == softmax.axis and not op.masked
            if renormalizes or _applies(node, "Exp"):
                plain = op if renormalizes else Softmax(softmax.axis)
                return builder.add(plain, *first.inputs, origin=origin)
        if isinstance(op, ArgMax) and (
            _applies(first, *_INCREASING) or (softmax and softmax.axis == op.axis)
        ):
            return builder.add(op, *first.inputs)
        return None

    return rewrite(graph, rule)
