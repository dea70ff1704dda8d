"""One quantization of a float model: plan the formats, then lower."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from hwexport.errors import Refusal
from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.plan import plan_formats
from hwexport.quantizer.formats.whole import is_integer_network
from hwexport.quantizer.lowering.graph import lower
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.settings import Settings


def quantize(
    float_model: Model,
    calibration: Calibration,
    settings: Settings,
    max_steps: Mapping[Value, Array] | None = None,
) -> LoweredModel:
    """The tensors in `max_steps` get as many bits as it takes to reach that step."""
    with np.errstate(all="ignore"):
        steps = max_steps or {}
        if is_integer_network(float_model, calibration, settings):
            with suppress(Refusal):  # if exact sums could pass 64 bits, rounded ones may still fit
                return lower(plan_formats(float_model, calibration, settings, steps, True))
        return lower(plan_formats(float_model, calibration, settings, steps))
