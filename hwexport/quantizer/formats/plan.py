"""Settles all that can be known about formats before the integer graph is built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.ports import InputFormat, input_format
from hwexport.quantizer.formats.propagation import GraphNeeds, propagate_needs
from hwexport.quantizer.formats.refusal import refusing
from hwexport.quantizer.formats.scans import ScanFormats, scan_formats
from hwexport.quantizer.formats.states import state_formats
from hwexport.quantizer.settings import Settings


@dataclass(frozen=True)
class FormatPlan:
    float_model: Model
    inputs: tuple[InputFormat, ...]
    needs: GraphNeeds
    scans: ScanFormats
    chooser: FormatChooser
    """Gives the format of any other tensor. Only lowering can tell which ones must be rounded."""


def plan_formats(
    float_model: Model,
    calibration: Calibration,
    settings: Settings,
    max_steps: Mapping[Value, Array],
    keeps_integers: bool = False,
) -> FormatPlan:
    """The tensors in `max_steps` get as many bits as it takes to reach that step."""
    chooser = FormatChooser.of(float_model, calibration, settings).with_max_steps(max_steps)
    chooser = replace(chooser, keeps_integers=keeps_integers)
    scans = scan_formats(chooser, float_model.inputs)
    chooser = chooser.with_fixed(scans.fixed)
    chooser = chooser.with_fixed(state_formats(chooser, float_model))
    needs = propagate_needs(chooser)
    inputs = []
    for port, x in zip(float_model.inputs, float_model.graph.inputs):
        with refusing([port.name]):
            inputs.append(input_format(chooser, port, x, needs.finest[x]))
    chooser = chooser.with_max_steps({x: s for to in inputs for x, s in to.max_steps.items()})
    return FormatPlan(float_model, tuple(inputs), needs, scans, chooser)
