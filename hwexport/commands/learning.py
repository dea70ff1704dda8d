"""Steps of training on any engine, from the user's values. `train` and `Session` both take them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.errors import InputError
from hwexport.io.feeding import Feeder
from hwexport.io.labels import label_codes
from hwexport.ir.graph import Array
from hwexport.ir.model import Model, Port
from hwexport.ir.training import Training
from hwexport.targets.training.trainer import Trainer

_LEAST_RATE_CODE = 8
_BLOWN_UP = 3
_WINDOW = 256
"""The watch judges the mean loss of about so many samples."""


def training_in(model: Model, path: Path) -> Training:
    if not model.training:
        raise InputError(
            f"{path} cannot be trained. Export it again with --train, as in `hwexport c model.onnx "
            "--calib samples.npz --train '*' --loss cross-entropy`."
        )
    return model.training


def loss_port(model: Model) -> Port:
    """The output that the loss reads."""
    return next(port for port in model.outputs if port.dtype.startswith("float"))


def labelled_codes(model: Model, feeder: Feeder, data: Any, labels: Any) -> list[Array]:
    """The inputs of the phase `step`. Bad samples and labels are refused."""
    assert model.training
    samples = feeder.read(data)
    inputs = feeder.encode(samples, raw=False)
    return [*inputs, label_codes(labels, model.training, loss_port(model).name, len(samples))]


def rate_code(training: Training, rate: object) -> int:
    """The rate is rounded to float32 first, as C has it."""
    rate = training.rate if rate is None else rate
    port, x = training.update.model.input(training.update.inputs[0].name)
    least, most = port.real(np.array([_LEAST_RATE_CODE, x.bounds.max])).tolist()
    is_number = isinstance(rate, int | float | np.integer | np.floating) and rate is not True
    if not (is_number and (rate == 0 or least <= rate <= most)):  # type: ignore[operator]
        raise InputError(
            f"--rate cannot be {rate!r}: this export takes {least:.2g} to {most:.4g}. Its default "
            f"is {training.rate:g}."
        )
    return int(port.encode(np.array([rate], np.float32), x)[0])


def mean_loss(training: Training, codes: Array) -> float:
    port = training.step.outputs[0]
    return float(port.real(codes.mean(keepdims=True))[0])


def gentler_rate(training: Training, rate: float) -> float:
    """The rate to try after a run at `rate` has diverged."""
    return float(f"{min(training.rate, rate / 10 if rate < 3 * training.rate else rate):.2g}")


def chance_loss(training: Training, labels: Array) -> float:
    """The loss of a model that ignores its input, and knows only how the labels are spread."""
    if not training.classes:
        return float(training.step.inputs[-1].real(labels).var(0).mean())
    shares = np.unique(labels, return_counts=True)[1] / labels.size
    return float(-(shares * np.log(shares)).sum())


@dataclass
class Learner:
    training: Training
    trainer: Trainer
    saturated: int = 0

    def step(self, batch: Sequence[Array], rate: int) -> float:
        """The batch's mean loss, before the update."""
        losses, saturated = self.trainer.accumulate(batch)
        self.saturated += saturated + self.trainer.update(rate)
        return mean_loss(self.training, losses)

    def loss(self, samples: Sequence[Array]) -> float:
        """The mean loss with the current weights. Nothing is learnt from the samples."""
        before = self.trainer.variables()
        losses, _ = self.trainer.accumulate(samples)
        self.trainer.restore(before)
        return mean_loss(self.training, losses)
