"""The SQNR that a quantization should reach, given its widths."""

from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.floating import ArgMax, Map, Round
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.quantizer.lowering.result import LoweredModel


def target_db(bits: int) -> float:
    """The SQNR that widening aims for: 6 dB a bit, less 44 for headroom and accumulated error."""
    return 6 * bits - 44


def warning_db(bits: int) -> float:
    """A channel below this SQNR is far worse than the width should give."""
    return 6 * bits - 56


def narrowest_width(lowered: LoweredModel) -> int:
    """The smallest width in the settings, of activations or of rounded weights."""
    settings = lowered.settings
    widths = [settings.bits, settings.weight_bits if lowered.has_rounded_weights else None]
    for rule in settings.rules:
        widths += rule.bits, rule.weight_bits, rule.format.bits if rule.format else None
    return min(filter(None, widths))


def _is_discontinuous(node: Node) -> bool:
    op = node.op
    if isinstance(op, Map | Scan):
        return any(map(_is_discontinuous, op.body.nodes))
    return isinstance(op, Round | ArgMax | Forest | Suppress)


def discontinuous_outputs(lowered: LoweredModel) -> set[Value]:
    """The outputs that depend on a rounding or a comparison, which the smallest error can flip."""
    graph = lowered.float_model.graph
    affected = set[Value]()
    for node in graph.nodes:
        exact = lowered.exact.issuperset(node.inputs)
        quantizes = isinstance(node.op, Round) and node.op.hi - node.op.lo > 1
        if affected.intersection(node.inputs) or (
            _is_discontinuous(node) and (quantizes or not exact)
        ):
            affected.update(node.outputs)
    return affected.intersection(graph.outputs)
