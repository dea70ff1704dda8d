"""One quantization of a float model: plan the formats, then lower."""

from collections.abc import Mapping

import numpy as np

from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.plan import plan_formats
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
        return lower(plan_formats(float_model, calibration, settings, max_steps or {}))
