"""Warnings about the calibration data, the ports, and outputs with a poor SQNR."""

from collections.abc import Iterator, Sequence

import numpy as np

from hwexport.ir.branches import condition_of, truths
from hwexport.ir.graph import Array
from hwexport.quantizer.analysis.attribution import layer_errors
from hwexport.quantizer.analysis.expectation import (
    discontinuous_outputs,
    narrowest_width,
    warning_db,
)
from hwexport.quantizer.analysis.outputs import OutputError, decibels
from hwexport.quantizer.calibration.samples import MIN_SAMPLES, SampleSet
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.settings import WIDE

_MIN_OUTPUT_DB = 12
_MIN_CHANNEL_DB = 6
"""Below these levels a result gets a warning at any width."""
_TOLERATED_CLIPPING = 0.01
_MIN_BRANCH_SAMPLES = 8


def _branch_warnings(lowered: LoweredModel) -> Iterator[str]:
    """Warn of the first branch of which calibration hardly saw one side."""
    calibration = lowered.calibration
    graph = calibration.graph
    rounded = (node for node in graph.nodes if node.outputs[0] not in lowered.exact)
    branches = {node: x for node in rounded if (x := condition_of(graph, node))}
    found = truths(graph, list(branches.values()), calibration.samples)
    for node, condition in branches.items():
        reached = calibration.taken.get(node.output, True)
        for side in True, False:
            count = np.count_nonzero((found[condition] == side) & reached)
            total = len(found[condition])
            if count < min(_MIN_BRANCH_SAMPLES, total / 4):
                yield (
                    f"The condition of {node.label!r} is {str(side).lower()} in {count} of {total} "
                    "calibration samples, so the ranges of that branch are guesses. Give more "
                    "samples that take it, or fix the input that decides it with --const."
                )
                return


def calibration_warnings(lowered: LoweredModel, samples: SampleSet) -> Iterator[str]:
    if not lowered.used_statistics:
        return
    if not samples.from_user:
        yield (
            "This float model was calibrated on random numbers, so its ACCURACY ON REAL DATA IS "
            "UNKNOWN. Give some real samples with --calib DATA."
        )
        return
    distinct = len(samples.calibrating) + len(samples.held_out)
    if distinct < MIN_SAMPLES:
        repeats = " that are not repeats" if distinct < len(samples) else ""
        yield (
            f"Calibration had only {distinct} sample(s){repeats}, so ranges may be too narrow, "
            "and none was left to measure the accuracy on. Give 100 or more."
        )
    yield from _branch_warnings(lowered)
    statistics = ((x.name, lowered.calibration[x.tensor]) for x in lowered.layers)
    constant = [name for name, s in statistics if np.array_equal(s.lo.min(0), s.hi.max(0))]
    if constant and len(samples) > 1:
        yield (
            f"{len(constant)} tensor(s) never varied during calibration, the first at "
            f"{constant[0]!r}. Their ranges are guesses; check that the samples are real and "
            "scaled as in training."
        )


def port_warnings(lowered: LoweredModel, samples: SampleSet) -> Iterator[str]:
    model = lowered.model
    for port in model.inputs:
        to = lowered.settings.input_formats.get(port.name)
        if to and samples.from_user:
            array = samples.arrays[port.name]
            lo, hi = to.real([to.lo - 1, to.hi + 1])
            if (share := np.mean((array < lo) | (array > hi))) > _TOLERATED_CLIPPING:
                yield f"The format of input {port.name!r} cannot hold {share:.0%} of its values."
    for port, features in zip(model.inputs, lowered.crossed_features):
        if features:
            yield (
                f"32 bits cannot resolve all thresholds of input {port.name!r}, in {len(features)} "
                f"feature(s) from number {features[0]} on. A small value on or next to one can "
                "take the other branch. If that costs accuracy, train on such a feature's "
                "logarithm, or on whole numbers."
            )
    states = {state.input for state in lowered.float_model.state_ports}
    for port in *model.inputs, *model.outputs:
        if port.is_per_channel and port.name not in states:
            yield (
                f"Port {port.name!r} has a scale for each channel, since 32 bits with one scale "
                "cannot hold them all. The export therefore has format version 3, in which "
                "`scale` can be a list. Host code of your own must read it so."
            )


def _advice(lowered: LoweredModel, samples: Sequence[Array], index: int, focus: Array) -> str:
    """Name the layer that causes most error in the elements `focus` of an output, and a remedy."""
    if not lowered.layers:
        return "Some of the model's own roundings go the other way. Check it on your data."
    outputs = lowered.float_model.graph.outputs
    weights = [np.zeros(y.shape) for y in outputs]
    weights[index] = lowered.float_model.outputs[index].arrange(focus, outputs[index])[0]
    errors = layer_errors(lowered, samples, weights)
    worst = int(errors.contributions[:, index].argmax())
    layer = lowered.layers[worst]
    weight_bits = min(layer.weight_bits.values(), default=WIDE)
    if layer.has_forced_format:
        remedy = "Give it a wider format."
    elif errors.clipped[worst] > _TOLERATED_CLIPPING and layer.format.bits >= WIDE:
        remedy = "Its values exceed the calibrated range, so give --calib more samples."
    elif weight_bits < min(layer.format.bits, lowered.settings.bits):
        remedy = "Try more --weight-bits, or --min-sqnr."
    elif narrowest_width(lowered) < WIDE:
        remedy = "Try more --bits, or --min-sqnr."
    else:
        remedy = "Give its input a wider format in a config, or cut the model there with --outputs."
    return f"Most of the error arises at {layer.name!r}. {remedy}"


def output_warnings(
    lowered: LoweredModel, samples: Sequence[Array], errors: Sequence[OutputError]
) -> Iterator[str]:
    """Warn of each output, or channel of one, that is far worse than the widths should give."""
    float_model = lowered.float_model
    expected_db = warning_db(narrowest_width(lowered))
    discontinuous = discontinuous_outputs(lowered)
    for index, (port, error) in enumerate(zip(float_model.outputs, errors)):
        least = -np.inf if float_model.graph.outputs[index] in discontinuous else expected_db
        level = decibels(error.signal.sum(), error.noise.sum())
        channel = error.worst_channel(lowered.output_requirements.powers[index])
        if level < max(least, _MIN_OUTPUT_DB):
            what = f"Output {port.name!r}"
            focus = np.ones(port.shape)
        elif channel.db < max(least, _MIN_CHANNEL_DB):
            what = f"Output {port.name!r}, at {channel},"
            focus = channel.mask(port.shape)
            level = decibels((error.signal * focus).sum(), (error.noise * focus).sum())
        else:
            continue
        advice = _advice(lowered, samples, index, focus)
        yield f"{what} is FAR FROM THE FLOAT MODEL'S, at {level:.1f} dB SQNR. {advice}"
