"""From a lowered model, its samples and the reference outputs to the error report and warnings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hwexport.ir.cost import macs
from hwexport.ir.error_report import ErrorReport, LayerReport, OutputReport, ReferenceName
from hwexport.ir.graph import Array
from hwexport.ir.model import Port
from hwexport.quantizer.analysis.attribution import LayerErrors, layer_errors
from hwexport.quantizer.analysis.outputs import OutputError, decibels, output_errors
from hwexport.quantizer.analysis.warnings import (
    calibration_warnings,
    output_warnings,
    port_warnings,
)
from hwexport.quantizer.calibration.samples import SampleSet
from hwexport.quantizer.formats.thresholds import only_trees_read
from hwexport.quantizer.lowering.result import LoweredModel


@dataclass(frozen=True)
class ErrorAnalysis:
    report: ErrorReport
    warnings: tuple[str, ...]


def output_report(port: Port, error: OutputError, power: Array) -> OutputReport:
    is_vector = sum(n > 1 for n in port.shape) == 1  # only a vector has a top class
    level = decibels(error.signal.sum(), error.noise.sum())
    return OutputReport(
        port.name,
        level,
        round(error.agreement, 4) if is_vector else None,
        min(error.worst_channel(power).db, level),
    )


def _layer_reports(lowered: LoweredModel, errors: LayerErrors | None) -> Iterator[LayerReport]:
    for index, layer in enumerate(lowered.layers):
        report = LayerReport(
            layer.name,
            str(layer.format),
            layer.format.bits,
            weight_bits=max(layer.weight_bits.values(), default=None),
            macs=sum(map(macs, layer.weight_bits)),
        )
        if errors:
            share = errors.contributions[index].sum() / (errors.contributions.sum() or 1)
            report = replace(
                report,
                sqnr_db=decibels(errors.signal[index], errors.noise[index]),
                clipped=round(float(errors.clipped[index]), 6),
                error_share=round(float(share), 4),
            )
        yield report


def _input_ranges(lowered: LoweredModel, samples: SampleSet) -> dict[str, tuple[float, float]]:
    """The range of the format that the user gave an input, or else its calibrated range."""
    ranges = {}
    has_clamp_figures = len(samples.held_out) and lowered.output_requirements.clamps_outputs
    if lowered.used_statistics or has_clamp_figures:
        graph = lowered.float_model.graph
        for port, x in zip(lowered.float_model.inputs, graph.inputs):
            # For trees, saturation changes nothing.
            if not port.noise and not only_trees_read(graph, x):
                array = samples.arrays[port.name]
                ranges[port.name] = float(array.min()), float(array.max())
    for name, to in lowered.settings.input_formats.items():
        ranges[name] = float(to.real(to.lo)), float(to.real(to.hi))
    return ranges


def analyze(
    lowered: LoweredModel,
    samples: SampleSet,
    expected: Mapping[str, Array],
    reference: ReferenceName,
) -> ErrorAnalysis:
    """Measure the integer model against `expected`, the outputs of the `reference`.

    `expected` covers the held-out samples or, if there are none, the first calibration samples.
    Those can still show that an output is poor, so they can cause a warning but give no figure.
    """
    float_model = lowered.float_model
    count = len(samples.held_out) or len(next(iter(expected.values())))
    indices = samples.held_out if len(samples.held_out) else samples.calibrating[:count]
    tested = float_model.arrange(samples.subset(indices))
    errors = []
    if samples.from_user:
        errors = output_errors(lowered.model, tested, {k: y[:count] for k, y in expected.items()})
    outputs: tuple[OutputReport, ...] = ()
    per_layer = None
    if len(samples.held_out):
        per_layer = layer_errors(lowered, tested) if lowered.layers else None
        powers = lowered.output_requirements.powers
        outputs = tuple(map(output_report, float_model.outputs, errors, powers))
    report = ErrorReport(
        layers=tuple(_layer_reports(lowered, per_layer)),
        outputs=outputs,
        calibration_samples=len(samples.calibrating) if samples.from_user else 0,
        held_out_samples=len(samples.held_out),
        input_ranges=_input_ranges(lowered, samples),
        reference=reference,
    )
    warnings = (
        *calibration_warnings(lowered, samples),
        *port_warnings(lowered, samples),
        *output_warnings(lowered, tested, errors),
    )
    return ErrorAnalysis(report, warnings)
