"""What SQNR a quantization should reach, given its widths."""

from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.floating import ArgMax, Map, Round
from hwexport.ir.ops.scan import Scan
from hwexport.quantizer.context import LoweringContext

FROM_BITS = 10
"""Narrower widths are the user's choice of cost over accuracy, so no tensor is widened."""


def aim_db(bits: int) -> float:
    """For every channel. A bit gives 6 dB, and headroom and a long chain of layers take some."""
    return 6 * bits - 44


def least_db(bits: int) -> float:
    """Under this, a channel is far worse than the width should give."""
    return 6 * bits - 56


def narrowest_width(context: LoweringContext) -> int:
    settings = context.settings
    widths = [settings.bits, settings.weight_bits if context.layers else None]
    for rule in settings.rules:
        widths += rule.bits, rule.weight_bits, rule.format.bits if rule.format else None
    return min(filter(None, widths))


def _is_stepwise(node: Node) -> bool:
    op = node.op
    if isinstance(op, Map | Scan):
        return any(map(_is_stepwise, op.body.nodes))
    return isinstance(op, Round | ArgMax)


def stepwise_outputs(context: LoweringContext) -> set[Value]:
    """The outputs behind a rounding or a comparison that the least error can tip, at any width."""
    graph = context.graph
    tipped = set[Value]()
    for node in graph.nodes:
        exact = all(x in context.forms and context.forms[x].exact for x in node.inputs)
        quantizes = isinstance(node.op, Round) and node.op.hi - node.op.lo > 1
        if tipped.intersection(node.inputs) or (_is_stepwise(node) and (quantizes or not exact)):
            tipped.update(node.outputs)
    return tipped.intersection(graph.outputs)
