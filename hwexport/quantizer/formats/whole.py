"""Recognises an integer network that is stored as floats, which has one exact result."""

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.number_format import Format, type_format
from hwexport.quantizer.settings import Settings

_EXACT_FLOATS = 2**24
_MIN_BITS = 8
_HEADROOM = 4


def _are_integers(numbers: Array) -> bool:
    peak = max(-float(numbers.min()), float(numbers.max()))
    return peak <= _EXACT_FLOATS and np.array_equal(numbers, np.rint(numbers))


def is_integer_network(model: Model, calibration: Calibration, settings: Settings) -> bool:
    """Whether all weights are whole, and all inputs by their format, their type or the samples."""
    nodes = model.graph.nodes
    weights = [node.op.weights for node in nodes if isinstance(node.op, Conv)]
    if not weights or any(node.op.has(Trait.LOOP) for node in nodes):
        return False

    def is_whole_input(name: str, dtype: str, samples: Array) -> bool:
        if given := settings.input_formats.get(name) or type_format(dtype):
            return _are_integers(given.real([0, 1]))
        return calibration.from_user and _are_integers(samples)

    ports = zip(model.inputs, calibration.samples)
    return all(map(_are_integers, weights)) and all(
        is_whole_input(port.name, port.dtype, samples) for port, samples in ports
    )


def integer_format(lo: float, hi: float) -> Format:
    """A format with a step of 1 for samples from `lo` to `hi`. Whole bytes need no headroom."""
    if (lo, hi) in ((0, 255), (-128, 127)):
        return Format.of(1, 0, lo, hi)
    reach = _HEADROOM * int(max(-lo, hi))
    top = 1 << max(width(-reach - 1, reach), _MIN_BITS) - 1
    return Format.of(1, 0, -top, top - 1)
