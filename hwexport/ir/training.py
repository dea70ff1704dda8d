"""What a trainable model holds besides its inference graph. See docs/backpropagation.md."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.verifier import is_input_range, verify_port

Loss = Literal["cross-entropy", "mse"]
LABELS = "labels"
"""The name of the labels' port, with underscores after it if an input has that name."""
USUAL_BATCH = 16
"""The default rate is chosen for batches of so many samples."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that the phases share, and that lasts between their runs."""

    name: str
    lo: int
    hi: int
    codes: Array

    @property
    def bounds(self) -> Bounds:
        return Bounds.of(self.lo, self.hi)

    @property
    def nbytes(self) -> int:
        return self.codes.size * self.bounds.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Phase:
    """A stateless model whose last inputs and outputs are variables."""

    model: Model
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.model.inputs[: len(self.model.inputs) - len(self.reads)]

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.model.outputs[: len(self.model.outputs) - len(self.writes)]

    @property
    def read_values(self) -> dict[str, Value]:
        return dict(zip(self.reads, self.model.graph.inputs[len(self.inputs) :]))

    @property
    def written_values(self) -> dict[str, Value]:
        return dict(zip(self.writes, self.model.graph.outputs[len(self.outputs) :]))


@dataclass(frozen=True)
class TrainedTensor:
    """An ONNX initializer. `port` has its name, and the layout and scale of its master copy."""

    port: Port
    variable: str
    rate_factor: float
    """It learns at this share of the rate."""


@dataclass(frozen=True)
class Prediction:
    """The output that the loss reads, and for cross-entropy the ONNX axis of its classes."""

    output: str
    axis: int = 0
    threshold: float = 0.0
    """If that axis has one element, the class is 1 above this value, and otherwise 0."""

    def classes(self, samples: Array) -> Array:
        """The classes in samples of the output, as [sample, position]."""
        rows = np.moveaxis(samples.reshape(*samples.shape, 1), self.axis + 1, -1)
        rows = rows.reshape(len(samples), -1, rows.shape[-1])
        return rows.argmax(2) if rows.shape[2] > 1 else (rows[..., 0] > self.threshold).astype(int)


@dataclass(frozen=True, eq=False)
class Training:
    infer: Phase
    """From the model's inputs to its outputs, with the current weights."""
    step: Phase
    """From one sample and its labels to the loss and a count of saturations. It sums gradients."""
    update: Phase
    """From the learning rate to a count of saturations. It ends a batch."""
    variables: tuple[Variable, ...]
    weights: tuple[TrainedTensor, ...]
    loss: Loss
    classes: int
    """Zero for `mse`."""
    prediction: Prediction
    rate: float
    """The default learning rate, for a batch of `USUAL_BATCH` or more."""
    source: bytes
    """The ONNX file, with the weights that it had before any training."""

    @property
    def phases(self) -> dict[str, Phase]:
        return {"infer": self.infer, "step": self.step, "update": self.update}

    @property
    def codes(self) -> dict[str, Array]:
        return {x.name: x.codes for x in self.variables}

    def default_rate(self, batch: int) -> float:
        """A small batch has a noisier gradient. At the whole rate, one sample can ruin a model."""
        return self.rate * min(batch / USUAL_BATCH, 1)

    def arrays(self) -> dict[str, Array]:
        """The trained initializers, by name and in their ONNX shapes."""
        codes = self.codes
        return {
            x.port.name: x.port.restore(x.port.real(codes[x.variable][None]))[0, ...]
            for x in self.weights
        }

    def inference_graph(self) -> Graph:
        """The graph of `infer`, with the variables as constants.

        Its values keep the ranges that hold for any weights, as the ports' types must.
        """
        graph = self.infer.model.graph
        codes = self.codes
        constants = (
            Node(Constant(codes[name], x.shape), (), (x,), graph.consumers[x][0].origin)
            for name, x in self.infer.read_values.items()
            if graph.consumers[x]
        )
        inputs = graph.inputs[: len(self.infer.inputs)]
        return Graph(inputs, (*constants, *graph.nodes), graph.outputs)


def verify_training(training: Training) -> None:
    """By induction: a variable starts within its range, and each phase keeps it there."""
    variables = {x.name: x for x in training.variables}
    if len(variables) != len(training.variables):
        raise IRError("every variable needs a name of its own")
    for x in training.variables:
        if not (is_input_range(x.lo, x.hi) and x.lo <= x.codes.min() and x.codes.max() <= x.hi):
            raise IRError(f"variable {x.name!r} lies outside the range that it is proved for")
    if not 0 < training.rate < math.inf:
        raise IRError("its learning rate is not a positive number")
    if training.prediction.output not in (port.name for port in training.infer.outputs):
        raise IRError("its loss reads none of its outputs")
    for tensor in training.weights:
        verify_port(tensor.port, Value(variables[tensor.variable].codes.shape))
    counts = [(len(x.inputs), len(x.outputs)) for x in (training.step, training.update)]
    if counts != [(len(training.infer.inputs) + 1, 2), (1, 1)] or training.infer.writes:
        raise IRError("a phase of its training has the wrong ports")
    for phase in training.phases.values():
        for name, value in phase.read_values.items():
            x = variables[name]
            if value.shape != x.codes.shape or not value.bounds.holds(x.bounds):
                raise IRError(f"variable {name!r} does not suit a graph that reads it")
        for name, value in phase.written_values.items():
            x = variables[name]
            if value.shape != x.codes.shape or not x.bounds.holds(value.bounds):
                raise IRError(f"variable {name!r} can leave the range that it is proved for")


def with_variables(model: Model, codes: Mapping[str, Array]) -> Model:
    """The model with new values for its variables, and so with new weights."""
    assert model.training
    variables = tuple(
        replace(x, codes=np.array(codes[x.name], np.int64).reshape(x.codes.shape))
        for x in model.training.variables
    )
    training = replace(model.training, variables=variables)
    verify_training(training)
    return replace(model, graph=training.inference_graph(), training=training)


def run_phase(
    phase: Phase, inputs: Sequence[Array], variables: MutableMapping[str, Array]
) -> list[Array]:
    """The reference: the codes of the phase's output ports. It replaces the written `variables`.

    The ports' arrays have an axis of samples, of length one if the phase writes anything.
    """
    count = len(inputs[0])
    held = (np.broadcast_to(variables[x], (count, *variables[x].shape)) for x in phase.reads)
    results = run(phase.model.graph, [*inputs, *held])
    variables.update(zip(phase.writes, (y[0, ...] for y in results[len(phase.outputs) :])))
    return results[: len(phase.outputs)]
