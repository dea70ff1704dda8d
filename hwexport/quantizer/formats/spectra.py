"""Finds the tensors around a Fourier transform, which need more bits than a network's layers.

The bins of a spectrum differ by 60 dB and more, and a logarithm makes the faint ones count as much
as the loud. Rounding noise in the signal spreads over all bins, and would bury them.
"""

import numpy as np

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, FourierConv, Function, Map
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.traits import Trait
from hwexport.quantizer.settings import WIDE

_AMPLITUDE_BITS = 20
_POWER_BITS = 32
_SIGNAL_BITS = 18
"""What a transform reads is multiplied many times, so it gets no more than a DSP block takes."""


def _keeps_size(node: Node) -> bool:
    """Whether the result is a scaled copy, a sum or a choice of the operands' elements."""
    op = node.op
    if isinstance(op, Arithmetic):
        return op.kind not in ("multiply", "divide")
    return op.has(Trait.MOVEMENT) or isinstance(op, Affine | Clip | Pool | Reduce)


def _width_after_function(op: Map, width: int) -> int:
    """Roots and powers turn magnitudes and powers into each other. Other functions give 0."""
    titles = {inner.op.title for inner in op.body.nodes if isinstance(inner.op, Function)}
    if not titles <= {"Sqrt", "Pow"}:
        return 0
    # The operand for two amplitudes, of which the second is twice the first.
    small, large = np.abs(op.evaluate(np.array([1024.0, 4096 if width == _POWER_BITS else 2048])))
    return _POWER_BITS if large > 2.1 * small else _AMPLITUDE_BITS


def _width_after(node: Node, widths: dict[Value, int]) -> int:
    """The width of the node's result if that is a spectrum, a power or a magnitude, or else 0."""
    op = node.op
    operands = [widths.get(x, 0) for x in node.inputs]
    if isinstance(op, FourierConv):
        return _AMPLITUDE_BITS
    if not any(operands):
        return 0
    if isinstance(op, Arithmetic) and op.kind == "multiply":
        return _POWER_BITS if all(operands) else max(operands)
    if isinstance(op, Map):
        return _width_after_function(op, operands[0])
    is_filter_bank = isinstance(op, Conv) and op.weights.min() >= 0
    return max(operands) if all(operands) and (is_filter_bank or _keeps_size(node)) else 0


def _prepares_signal(node: Node) -> bool:
    """Whether the node is like a padding, a window or a pre-emphasis filter."""
    op = node.op
    if isinstance(op, Conv):
        return bool(op.weights.shape[2] == 1)
    return _keeps_size(node) or isinstance(op, Arithmetic)


def spectrum_widths(graph: Graph) -> dict[Value, int]:
    """The least width of each tensor that leads to a Fourier transform, or holds its spectrum."""
    widths: dict[Value, int] = {}
    for node in graph.nodes:
        if width := _width_after(node, widths):
            widths[node.output] = width
    signals: set[Value] = set()
    for node in reversed(graph.nodes):
        leads_there = node.outputs[0] in signals and _prepares_signal(node)
        if leads_there or isinstance(node.op, FourierConv):
            signals.update(x for x in node.inputs if widths.get(x) != _POWER_BITS)
    return widths | dict.fromkeys(signals, _SIGNAL_BITS)


def spectrum_weight_bits(width: int, usual: int) -> int:
    """The width of the weights that give a tensor of this least `width`, if others have `usual`.

    An error in a coefficient leaks the loud bins into the faint ones.
    """
    return WIDE if width == _POWER_BITS else max(WIDE, usual + 2)
