"""The warnings that a quantization earns."""

from collections.abc import Iterator, Sequence

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.quantizer import samples
from hwexport.quantizer.accounting import (
    OutputError,
    decibels,
    layer_errors,
    layers_of,
)
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.expectation import least_db, narrowest_width, stepwise_outputs
from hwexport.quantizer.settings import WIDE, Settings

_RUINED_DB = 12
_RUINED_CHANNEL_DB = 6
_TOLERATED_CLIPPING = 0.01

UNCALIBRATED = (
    "This float model was calibrated on random numbers, so its ACCURACY ON REAL DATA IS UNKNOWN. "
    "Give some real samples with --calib DATA."
)


def about_calibration(context: LoweringContext, given: int, distinct: int) -> list[str]:
    """What is wrong with the calibration data, short of being unusable."""
    if not context.calibration.consulted:
        return []
    if not context.calibration.genuine:
        return [UNCALIBRATED]
    doubts = []
    if distinct < samples.FEW:
        repeats = " that are not repeats" if distinct < given else ""
        doubts.append(
            f"Calibration had only {distinct} sample(s){repeats}, so ranges may be too narrow, "
            "and none was left to measure the accuracy on. Give 100 or more."
        )
    statistics = ((x.name, context.calibration[x.tensor]) for x in layers_of(context))
    steady = [name for name, s in statistics if np.array_equal(s.lo.min(0), s.hi.max(0))]
    if steady and given > 1:
        doubts.append(
            f"{len(steady)} tensor(s) never varied during calibration, the first at {steady[0]!r}. "
            "Their ranges are guesses; check that the samples are real and scaled as in training."
        )
    return doubts


def about_ports(model: Model, settings: Settings, given: Sequence[Array]) -> Iterator[str]:
    for port, array in zip(model.inputs, given):
        if to := settings.input_formats.get(port.name):
            lo, hi = to.real([to.lo - 1, to.hi + 1])
            if (share := np.mean((array < lo) | (array > hi))) > _TOLERATED_CLIPPING:
                yield f"The format of input {port.name!r} cannot hold {share:.0%} of its values."
    for port in *model.inputs, *model.outputs:
        if port.is_per_channel:
            yield (
                f"Port {port.name!r} has a scale for each channel, since 32 bits with one scale "
                "cannot hold them all. The export therefore has format version 3, in which "
                "`scale` can be a list. Host code of your own must read it so."
            )


def _advice(
    real: Model,
    model: Model,
    context: LoweringContext,
    held: Sequence[Array],
    index: int,
    focus: Array,
) -> str:
    """The tensor to blame for the error at the elements `focus` of an output, and what helps."""
    layers = layers_of(context)
    if not layers:
        return "The model's own roundings fall otherwise there. Check it on your data."
    weights = [np.zeros(y.shape) for y in real.graph.outputs]
    weights[index] = real.outputs[index].arrange(focus, real.graph.outputs[index])[0]
    errors = layer_errors(real, model, context, held, weights)
    worst = int(errors.blame[:, index].argmax())
    layer = layers[worst]
    weight_bits = min((context.layers[node][0] for node in layer.convolutions), default=WIDE)
    if context.forced_format(layer.tensor):
        cure = "Give it a wider format."
    elif errors.clipped[worst] > _TOLERATED_CLIPPING and layer.format.bits >= WIDE:
        cure = "Its values pass the calibrated range, so give --calib more samples."
    elif weight_bits < min(layer.format.bits, context.settings.bits):
        cure = "Try more --weight-bits, or --min-sqnr."
    elif narrowest_width(context) < WIDE:
        cure = "Try more --bits, or --min-sqnr."
    else:
        cure = "Give its input a wider format in a config, or cut the model there with --outputs."
    return f"Most of the error arises at {layer.name!r}. {cure}"


def about_outputs(
    real: Model,
    model: Model,
    context: LoweringContext,
    held: Sequence[Array],
    errors: Sequence[OutputError],
) -> Iterator[str]:
    """The outputs that are far worse than their widths should give, as a whole or in a channel."""
    if not errors:
        return
    bits = narrowest_width(context)
    stepwise = stepwise_outputs(context)
    for index, (port, error) in enumerate(zip(real.outputs, errors)):
        least = -np.inf if real.graph.outputs[index] in stepwise else least_db(bits)
        level = decibels(error.signal.sum(), error.noise.sum())
        channel = error.worst_channel(context.outputs.powers[index])
        if level < max(least, _RUINED_DB):
            what = f"Output {port.name!r}"
            focus = np.ones(port.shape)
        elif channel.db < max(least, _RUINED_CHANNEL_DB):
            what = f"Output {port.name!r}, at {channel},"
            focus = channel.mask(port.shape)
            level = decibels((error.signal * focus).sum(), (error.noise * focus).sum())
        else:
            continue
        advice = _advice(real, model, context, held, index, focus)
        yield f"{what} is FAR FROM THE FLOAT MODEL'S, at {level:.1f} dB SQNR. {advice}"
