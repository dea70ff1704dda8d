"""Steps of training on any engine, from the user's values. `train` and `Session` both take them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.commands.divergence import WINDOW, DivergenceWatch, gentler_rate
from hwexport.errors import InputError
from hwexport.io.feeding import Feeder
from hwexport.io.labels import label_codes
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.training import Training
from hwexport.progress import hidden
from hwexport.targets.base import Runner
from hwexport.wording import counted

_LEAST_RATE_CODE = 8
_FEWEST_JUDGED = 16
"""The loss of a smaller batch says too little about the model that a run starts from."""


def training_in(model: Model, path: Path) -> Training:
    if not model.training:
        raise InputError(
            f"{path} cannot be trained. Export it again with --train, as in `hwexport c model.onnx "
            "--calib samples.npz --train '*' --loss cross-entropy`."
        )
    return model.training


def labelled_codes(model: Model, feeder: Feeder, data: Any, labels: Any) -> list[Array]:
    """The inputs of the phase `step`. Bad samples and labels are refused."""
    assert model.training
    samples = feeder.read(data)
    inputs = feeder.encode(samples, raw=False)
    return [*inputs, label_codes(labels, model.training, len(samples))]


def rate_code(training: Training, rate: object) -> int:
    """The rate is rounded to float32 first, as C has it."""
    rate = training.rate if rate is None else rate
    port, x = training.update.model.input(training.update.inputs[0].name)
    least, most = port.real(np.array([_LEAST_RATE_CODE, x.bounds.max])).tolist()
    number = float(rate) if isinstance(rate, numbers.Real) else math.nan
    if not (number == 0 or least <= number <= most):
        raise InputError(
            f"--rate cannot be {rate!r}: this export takes {least:.2g} to {most:.4g}. Its default "
            f"is {training.rate:g}."
        )
    return int(port.encode(np.array([number], np.float32), x)[0])


def mean_loss(training: Training, codes: Array) -> float:
    port = training.step.outputs[0]
    return float(port.real(codes.mean(keepdims=True))[0])


class Learner:
    """A runner that is being trained. The watch for divergence judges `window` samples at a time."""

    def __init__(self, training: Training, runner: Runner, window: int = WINDOW) -> None:
        assert runner.trainer
        self.training = training
        self.trainer = runner.trainer
        self.watch = DivergenceWatch(training, self._infer, window)
        self.saturated = 0
        self._runner = runner

    def _infer(self, inputs: Sequence[Array]) -> list[Array]:
        with hidden():
            return self._runner.run([x.astype(np.int64) for x in inputs])

    def step(self, batch: Sequence[Array], rate: int) -> float:
        """The batch's mean loss, before the update."""
        if not self.watch.has_started:
            self.watch.start(batch, self.loss(batch) if len(batch[0]) >= _FEWEST_JUDGED else None)
        losses, saturated = self.trainer.accumulate(batch)
        self.saturated += saturated + self.trainer.update(rate)
        loss = mean_loss(self.training, losses)
        self.watch.add(batch, loss)
        return loss

    def restore(self, codes: Mapping[str, Array]) -> None:
        self.trainer.restore(codes)
        self.watch = DivergenceWatch(self.training, self._infer, self.watch.window)

    def loss(self, samples: Sequence[Array]) -> float:
        """The mean loss with the current weights. Nothing is learnt from the samples."""
        before = self.trainer.variables()
        losses, _ = self.trainer.accumulate(samples)
        self.trainer.restore(before)
        return mean_loss(self.training, losses)

    def divergence(self, rate: float | None) -> str:
        rate = self.training.rate if rate is None else rate
        return (
            f"Training diverged at a rate of {rate:g}: {self.watch.symptom}. Start again with "
            f"--rate {gentler_rate(self.training, rate):g}."
        )

    def saturation(self) -> str:
        return (
            f"{counted(self.saturated, 'number')} saturated in training, so the weights moved "
            "otherwise than in floating point. If the result is poor, lower --rate, or export again "
            "with --calib on samples like these."
        )
