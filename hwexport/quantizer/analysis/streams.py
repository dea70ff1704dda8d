"""Measures a model with state on its samples in order, so that errors can build up as in use."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hwexport.ir.cost import run_cost
from hwexport.ir.error_report import ReferenceName
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import initial_states, run_in_order
from hwexport.ir.model import Model
from hwexport.quantizer.analysis.expectation import narrowest_width, warning_db
from hwexport.quantizer.analysis.outputs import errors_of
from hwexport.quantizer.analysis.report import output_report
from hwexport.quantizer.calibration.samples import SampleSet
from hwexport.quantizer.lowering.result import LoweredModel

_MAX_MACS = 5e10
_MAX_EVALUATIONS = 100_000
_MIN_HELD_OUT = 4
_DRIFT_DB = 6
_POOR_DB = 20
"""An output that loses `_DRIFT_DB` and falls below this gets a warning at any width."""


def stream_length(model: Model, samples: SampleSet) -> int:
    """How many samples, from the first on, to measure on. It is 0 if none is held out."""
    if not len(samples.held_out):
        return 0
    nodes = sum(1 for _ in model.graph.all_nodes())
    affordable = min(_MAX_MACS / run_cost(model.graph), _MAX_EVALUATIONS / max(nodes, 1))
    least = np.sort(samples.held_out)[:_MIN_HELD_OUT].max() + 1
    return int(min(len(samples), max(affordable, least)))


def with_stream_accuracy(
    model: Model,
    lowered: LoweredModel,
    samples: SampleSet,
    expected: Mapping[str, Array],
    reference: ReferenceName,
) -> Model:
    """Replace the outputs' figures, which were measured with the float model's states as inputs.

    `expected` has the outputs of the `reference` for the first samples, run in order.
    """
    count = len(next(iter(expected.values())))
    held_out = samples.held_out[samples.held_out < count]
    codes = model.encode(samples.subset(np.arange(count)))
    results, _ = run_in_order(model, codes, initial_states(model))
    errors = errors_of(
        model, [y[held_out] for y in results], {k: y[held_out] for k, y in expected.items()}
    )
    names = (port.name for port in lowered.float_model.outputs)
    powers = dict(zip(names, lowered.output_requirements.powers))
    outputs = [output_report(p, error, powers[p.name]) for p, error in zip(model.outputs, errors)]
    single = {x.name: x.sqnr_db for x in model.error_report.outputs}
    poor = max(warning_db(narrowest_width(lowered)), _POOR_DB)
    warnings = (
        f"Output {x.name!r} DRIFTS FROM THE FLOAT MODEL'S as the samples run in order: it has "
        f"{x.sqnr_db:.1f} dB SQNR, and {single[x.name]:.1f} dB with the float model's state. Try "
        "more --bits, or give the state a wider --input-format."
        for x in outputs
        if x.sqnr_db < min(poor, single[x.name] - _DRIFT_DB)
    )
    report = replace(
        model.error_report,
        outputs=tuple(outputs),
        held_out_samples=len(held_out),
        reference=reference,
    )
    return replace(model, error_report=report, warnings=(*model.warnings, *warnings))
