"""Lowers a whole model for `--reloadable`. A port's range is fixed, and its scale calibrated."""

from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.progress import working
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.need import OUTPUT, Need
from hwexport.quantizer.formats.ports import given_format, own_format
from hwexport.quantizer.formats.refusal import refusal
from hwexport.quantizer.lowering.graph import lowered_model, with_format
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.context import ReloadableContext, spanning
from hwexport.quantizer.reloadable.forms import Layout
from hwexport.quantizer.reloadable.operators import lower_node
from hwexport.quantizer.reloadable.scans import lower_scan
from hwexport.quantizer.settings import WIDE, Settings

_UNEVEN_RATIO = 16


def _is_image(graph: Graph, x: Value) -> bool:
    """Whether only windows read `x`. Its channels are then taken to be in the same units."""
    return x not in graph.outputs and all(
        _is_image(graph, node.output)
        if node.op.has(Trait.MOVEMENT) and len(node.inputs) == 1
        else isinstance(node.op, Conv) and bool(node.op.window)
        for node in graph.consumers[x]
    )


def _feature_format(context: ReloadableContext, x: Value) -> Format:
    """16 bits, with a scale for each channel if their sizes differ much."""
    stats = context.chooser.statistics(x)
    peaks = np.maximum(stats.hi, -stats.lo).max(0)
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    if peaks.max() > _UNEVEN_RATIO * peaks.min():
        return spanning(-4 * peaks, 4 * peaks, WIDE, centered=True)
    lo, hi = context.calibrated_range(x, Need(per_channel=False), WIDE)
    to = spanning(lo, hi, WIDE, centered=True)
    return Format.of(2.0 ** np.ceil(np.log2(to.scale)), 0, to.lo, to.hi)  # integers stay exact


def _lower_input(
    context: ReloadableContext, port: Port, x: Value, samples: Array
) -> tuple[Port, Value]:
    given = given_format(context.chooser, port, x)
    own = own_format(context.graph, x)
    layout: Layout | None = None
    exact = True
    if given:
        to = given
        layout = Layout(centered=not to.zero.any())
    elif own and not own.sticky:
        to = own.format
    elif _is_image(context.graph, x):
        exact = False
        to, layout = context.format(x, replace(context.needs.finest[x], per_channel=False))
    else:
        exact = False
        to = _feature_format(context, x)
    value = Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape))
    term = Term(value, to.scale, to.zero, exact)
    port = with_format(port, term)
    codes = port.encode(samples[: context.calibration.fit_count], value)
    context.add_stored_input(x, term, layout, codes)
    if not exact:
        context.note_rounding(x, term, to)
    return port, value


def _integer_model(context: ReloadableContext, float_model: Model) -> Model:
    graph = float_model.graph
    ports = zip(float_model.inputs, graph.inputs, context.calibration.samples)
    inputs = [_lower_input(context, *port) for port in ports]
    with working("Quantizing", len(graph.nodes)) as advance:
        for node in graph.nodes:
            (lower_scan if node.op.has(Trait.LOOP) else lower_node)(context, node)
            advance(1)
    outputs = [context.term(y, OUTPUT) for y in graph.outputs]
    return Model(
        context.builder.finish((value for _, value in inputs), (y.value for y in outputs)),
        tuple(port for port, _ in inputs),
        tuple(map(with_format, float_model.outputs, outputs)),
    )


def quantize_reloadable(
    float_model: Model, calibration: Calibration, settings: Settings
) -> LoweredModel:
    with np.errstate(all="ignore"):
        context = ReloadableContext(FormatChooser.of(float_model, calibration, settings))
        try:
            model = _integer_model(context, float_model)
        except IRError as error:
            raise refusal(error, context.builder.origin) from error
        return lowered_model(context, float_model, model, ((),) * len(model.inputs))
