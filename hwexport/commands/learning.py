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
from hwexport.io.labels import LabelReader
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


class StepFeeder:
    """Gives the inputs of the phases `step` and `update`, and refuses bad ones."""

    def __init__(self, training: Training, feeder: Feeder) -> None:
        self._default = training.rate
        self._feeder = feeder
        self._labels = LabelReader(training)
        self._port, self._value = training.update.model.input(training.update.inputs[0].name)
        self._limits = self._port.real(np.array([_LEAST_RATE_CODE, self._value.bounds.max]))
        self._last = 0.0, 0

    def batch(self, data: Any, labels: Any) -> list[Array]:
        samples = self._feeder.read(data)
        return [*self._feeder.encode(samples, raw=False), self._labels.codes(labels, len(samples))]

    def rate(self, given: object) -> int:
        """The rate's code. It is rounded to float32 first, as C has it."""
        rate = float(given) if isinstance(given, numbers.Real) else math.nan
        if rate != self._last[0]:
            least, most = self._limits
            if not (rate == 0 or least <= rate <= most):
                raise InputError(
                    f"--rate cannot be {given!r}: this export takes {least:.2g} to {most:.4g}. Its "
                    f"default is {self._default:g}."
                )
            self._last = rate, int(self._port.encode(np.array([rate], np.float32), self._value)[0])
        return self._last[1]


class Learner:
    """A runner that is being trained. Its watch judges `window` samples at a time."""

    def __init__(self, training: Training, runner: Runner, window: int = WINDOW) -> None:
        assert runner.trainer
        self.training = training
        self.trainer = runner.trainer
        self.watch = DivergenceWatch(training, self._infer, window)
        self.saturated = 0
        self._runner = runner
        self._loss = training.step.outputs[0]
        self._loss_scale = float(np.max(self._loss.scale))

    def _mean(self, losses: Array) -> float:
        return float(
            (sum(losses.tolist()) / len(losses) - self._loss.zero_point) * self._loss_scale
        )

    def _infer(self, inputs: Sequence[Array]) -> list[Array]:
        with hidden():
            return self._runner.run([x.astype(np.int64) for x in inputs])

    def step(self, batch: Sequence[Array], rate: int) -> float:
        """The batch's mean loss, before the update."""
        if not self.watch.has_started:
            self.watch.start(batch, self.loss(batch) if len(batch[0]) >= _FEWEST_JUDGED else None)
        losses, saturated = self.trainer.accumulate(batch)
        self.saturated += saturated + self.trainer.update(rate)
        loss = self._mean(losses)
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
        return self._mean(losses)

    def divergence(self, rate: float) -> str:
        return (
            f"Training diverged at a rate of {rate:g}: {self.watch.symptom}. Start again with "
            f"--rate {gentler_rate(self.training, rate):g}."
        )

    def saturation(self) -> str:
        return (
            f"{counted(self.saturated, 'number')} saturated in training. If the result is poor, "
            "lower --rate, or export again with --calib on samples like these."
        )
