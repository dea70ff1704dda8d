"""Measures the signal-to-quantization-noise ratio (SQNR) of an integer model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.channels import channel_axes, channel_means
from hwexport.ir.graph import Array, Shape
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.quantizer.formats.layers import mask_entries

_EXACT_DB = 300.0


def decibels(signal: float, noise: float) -> float:
    """The SQNR in dB. An exact result counts as 300 dB, since JSON has no infinity."""
    level = 10 * (np.log10(max(signal, 1e-300)) - np.log10(noise)) if noise else _EXACT_DB
    return round(float(np.clip(np.nan_to_num(level), -_EXACT_DB, _EXACT_DB)), 2)


@dataclass(frozen=True)
class OutputError:
    """The error of one output over some samples."""

    signal: Array
    noise: Array
    """`signal` and `noise` hold the mean square of each element, in the ONNX shape."""
    agreement: float
    """Top-1 agreement: the share of samples whose largest element is at the right index."""
    variance: float
    """The variance of the sum of `noise` as an estimate. A few samples can dominate that sum."""
    masked: bool

    def worst_channel(self, power: Array) -> "Channel":
        """`power` is a floor on the signal. It includes masks, so masked outputs ignore it."""
        signal = self.signal if self.masked else np.maximum(power, self.signal)
        return worst_channel(signal, self.noise)


def output_errors(
    model: Model, samples: Sequence[Array], expected: Mapping[str, Array]
) -> list[OutputError]:
    """The integer model's errors against `expected`, ignoring masked and non-finite entries."""
    return errors_of(model, run(model.graph, model.encode_arranged(samples)), expected)


def errors_of(
    model: Model, results: Sequence[Array], expected: Mapping[str, Array]
) -> list[OutputError]:
    """The same for codes that the model has computed already."""
    errors = []
    for port, codes in zip(model.outputs, results):
        ours = port.restore(port.real(codes))
        masks = mask_entries(expected[port.name])
        finite = np.isfinite(expected[port.name]) & ~masks
        signal = np.where(finite, expected[port.name], 0)
        noise = np.square(np.where(finite, ours - signal, 0))
        winners = [y.reshape(len(y), -1).argmax(1) for y in (expected[port.name], ours)]
        errors.append(
            OutputError(
                np.square(signal).mean(0),
                noise.mean(0),
                float(np.mean(winners[0] == winners[1])),
                float(np.square(noise.reshape(len(noise), -1).sum(1) / len(noise)).sum()),
                bool(masks.any()),
            )
        )
    return errors


@dataclass(frozen=True)
class Channel:
    """A channel or column of an output, with its SQNR."""

    db: float
    axis: int = 0
    index: int = 0

    def __str__(self) -> str:
        return f"index {self.index} of axis {self.axis}"

    def mask(self, shape: Shape) -> Array:
        return np.asarray(np.indices(shape)[self.axis] == self.index if shape else 1, np.float64)


def worst_channel(signal: Array, noise: Array) -> Channel:
    """The channel or column with the lowest SQNR, among those that carry any signal."""
    worst = Channel(_EXACT_DB)
    pairs = zip(channel_means(signal), channel_means(noise))
    for axis, (signals, noises) in zip(channel_axes(signal.ndim) or [0], pairs):
        ratios = np.divide(noises, signals, np.zeros(signals.shape), where=signals > 0).ravel()
        if (level := decibels(1, ratios.max())) < worst.db:
            worst = Channel(level, axis, int(ratios.argmax()))
    return worst
