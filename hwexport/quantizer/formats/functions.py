"""The precision that the input of a tabulated function (a `Map`) needs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.floating import Map, Round
from hwexport.quantizer.calibration.statistics import Statistics
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.number_format import Format

_MAX_INPUT_BITS = 40


def function_of(op: Map) -> Callable[[Array], Array]:
    return lambda x: op.evaluate(np.asarray(x, np.float64)[None])[0]


def observed_values(stats: Statistics) -> Array:
    """Up to 4,096 of a tensor's values and the extremes of each sample group, sorted."""
    return np.unique(np.concatenate([stats.rows.ravel()[:4096], stats.lo.min(1), stats.hi.max(1)]))


def table_result_format(chooser: FormatChooser, node: Node, result: Need) -> Format:
    return chooser.format(node.output, replace(result, per_channel=False))


def table_input_bits(chooser: FormatChooser, node: Node, result: Need) -> tuple[int, Format]:
    """The width at which rounding the input moves the result by a quarter of a step or less.

    Also returns the format that the input would have if the function were not steep.
    """
    assert isinstance(node.op, Map)
    x = node.inputs[0]
    function = function_of(node.op)
    usual = chooser.format(x, Need(result.wide, per_channel=False, extra=2))
    seen = observed_values(chooser.statistics(x))
    bits = usual.bits
    input_error = float(usual.scale) / 4
    step = float(table_result_format(chooser, node, result).scale)
    while bits < _MAX_INPUT_BITS and not chooser.forced_format(x):
        errors = np.abs(function(seen + input_error) - function(seen))
        if np.square(errors[np.isfinite(errors)]).sum() <= len(seen) * (step / 4) ** 2:
            break
        bits += 2
        input_error /= 4
    return bits, usual


def table_input_step(chooser: FormatChooser, node: Node, result: Need) -> float:
    """The step that the tensors before a very steep function, such as a logarithm, must keep.

    It is infinite for any other function.
    """
    assert isinstance(node.op, Map)
    if isinstance(node.op.body.nodes[-1].op, Round):
        return np.inf
    bits, usual = table_input_bits(chooser, node, result)
    return float(usual.scale) * 2.0 ** (usual.bits - bits) if bits > usual.bits + 4 else np.inf
