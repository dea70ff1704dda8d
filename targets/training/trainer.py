"""`Trainer`, the part of a runner that trains, and the reference's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.interpreter import chunks
from hwexport.ir.training import Phase, Training, run_phase


class Trainer(ABC):
    """Runs the phases `step` and `update` on codes. Its runner infers with the current weights."""

    @abstractmethod
    def accumulate(self, inputs: Sequence[Array]) -> tuple[Array, int]:
        """Add samples to the batch. Gives the code of each loss, and the count of saturations."""

    @abstractmethod
    def update(self, rate: int) -> int:
        """End the batch, and return the count of saturations."""

    @abstractmethod
    def variables(self) -> dict[str, Array]:
        """A copy of each variable's codes."""

    @abstractmethod
    def restore(self, codes: Mapping[str, Array]) -> None: ...


def sample_by_sample(
    step: Callable[[Sequence[Array]], Sequence[Array]], inputs: Sequence[Array]
) -> tuple[Array, int]:
    """`accumulate`, from a function that runs the phase `step` once."""
    found = np.array([[y.item() for y in step(sample)] for sample in zip(*inputs)])
    return found[:, 0], int(found[:, 1].sum())


class ReferenceTrainer(Trainer):
    def __init__(self, training: Training) -> None:
        self._training = training
        self._codes = training.codes

    def _run(self, phase: Phase, inputs: Sequence[Array]) -> list[Array]:
        values = phase.model.graph.inputs
        arrays = [x.astype(np.int64).reshape(-1, *like.shape) for x, like in zip(inputs, values)]
        return run_phase(phase, arrays, self._codes)

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        phase = self._training.infer
        parts = chunks(phase.model.graph, len(inputs[0]))
        results = [self._run(phase, [x[part] for x in inputs]) for part in parts]
        return [np.concatenate(column) for column in zip(*results)]

    def accumulate(self, inputs: Sequence[Array]) -> tuple[Array, int]:
        return sample_by_sample(partial(self._run, self._training.step), inputs)

    def update(self, rate: int) -> int:
        (saturated,) = self._run(self._training.update, [np.array(rate)])
        return int(saturated.item())

    def variables(self) -> dict[str, Array]:
        return dict(self._codes)

    def restore(self, codes: Mapping[str, Array]) -> None:
        self._codes = dict(codes)
