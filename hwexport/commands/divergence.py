"""Tells when a training run has diverged, and which rate to try instead.

Saturating integers give no NaN. A run with too high a rate either has a loss that grows, or kills
every ReLU, after which the output no longer depends on the input.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.training import Training

WINDOW = 256
_PROBES = 16
_GROWTH = 1.5
_NEAR_CHANCE = 0.95
_LEAST_CHANCE = 0.01
"""As a share of the first loss, in case all labels are equal."""


def gentler_rate(training: Training, rate: float) -> float:
    return training.rate if rate >= 3 * training.rate else float(f"{rate / 5:.2g}")


def _chance_loss(training: Training, labels: Array) -> float:
    """The loss of a model that ignores its input, and knows only how the labels are spread."""
    if not training.classes:
        return float(training.step.inputs[-1].real(labels).var(0).mean())
    shares = np.unique(labels, return_counts=True)[1] / labels.size
    return max(float(-(shares * np.log(shares)).sum()), math.log(2))


class DivergenceWatch:
    """Judges the mean loss of each `window` samples. `infer` gives the codes of the outputs."""

    def __init__(
        self, training: Training, infer: Callable[[Sequence[Array]], list[Array]], window: int
    ) -> None:
        self._training = training
        self._infer = infer
        self.window = window
        self._history: list[float] = []
        self._labels: list[Array] = []
        self._probes: list[Sequence[Array]] = []
        self._total = 0.0
        self._count = 0
        self._has_varied = False
        self._strikes = 0
        self.has_started = False
        self.symptom = ""
        """What was wrong in the last window, if anything."""

    @property
    def is_certain(self) -> bool:
        """A run can recover from one bad window."""
        return self._strikes > 1

    def start(self, batch: Sequence[Array], loss: float | None) -> None:
        """Note how the model behaves before it is trained."""
        self.has_started = True
        self._is_constant([x[:_PROBES] for x in batch[:-1]])
        if loss is not None:
            self._history.append(loss)

    def confirm(self, batch: Sequence[Array], loss: float) -> bool:
        """Check a symptom on the samples of `start`, since one outlier can spoil a window."""
        chance = _chance_loss(self._training, batch[-1])
        has_grown = loss > _GROWTH * min(self._history[0], 2 * chance)
        if not (has_grown or self._is_constant([x[:_PROBES] for x in batch[:-1]])):
            self.symptom = ""
            self._strikes = 0
        return bool(self.symptom)

    def _is_constant(self, inputs: Sequence[Array]) -> bool:
        """Whether the outputs are the same for different inputs, as they once were not."""
        if all(np.all(x == x[:1]) for x in inputs):
            return False
        is_constant = all(np.all(y == y[:1]) for y in self._infer(inputs))
        self._has_varied |= not is_constant
        return is_constant and self._has_varied

    def add(self, batch: Sequence[Array], loss: float) -> None:
        *inputs, labels = batch
        self._labels.append(labels)
        if self._count < _PROBES:
            self._probes.append([x[: _PROBES - self._count] for x in inputs])
        self._total += loss * len(labels)
        self._count += len(labels)
        if self._count >= self.window:
            self._judge(self._total / self._count)
            self._labels = []
            self._probes = []
            self._total = self._count = 0

    def _judge(self, loss: float) -> None:
        self._history.append(loss)
        first = self._history[0]
        best = min(self._history)
        chance = _chance_loss(self._training, np.concatenate(self._labels))
        self.symptom = ""
        if loss >= max(_NEAR_CHANCE * chance, _LEAST_CHANCE * first):
            if loss > _GROWTH * best:
                self.symptom = f"the loss rose from {best:.3g} to {loss:.3g}"
            elif self._is_constant([np.concatenate(x) for x in zip(*self._probes)]):
                self.symptom = "the output no longer depends on the input"
        else:
            self._has_varied = True
        self._strikes = self._strikes + 1 if self.symptom else 0
        self._history = [first, best]
