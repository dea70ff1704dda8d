"""Foresees a training run from unlabelled samples: a learning rate, and how far weights will move.

The step runs in float, with random labels. The size of its gradients tells the curvature of the
loss, and so the rate. The samples that calibrate the step then get weights that have moved.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, between
from hwexport.ir.interpreter import run
from hwexport.training.backward import StepGraph, WeightGradient
from hwexport.training.selection import ChosenTensor

_CALIBRATION_MACS = 4e9
_WEIGHT_ELEMENTS = 1 << 23
"""These limit the calibration samples, each of which has weights of its own."""
_MIN_SAMPLES = 12
_MAX_SAMPLES = 512
_RATE_SAMPLES = 16
_CROSS_ENTROPY_STEP = 16.0
_MSE_STEP = 0.25
"""The default rate, times the squared norm of the gradient for an error of norm one."""
_USUAL_RATES = 0.01, 0.1
_TOLERANCE = 1.2
_TRAVEL = 20
"""A weight is expected to move by this many times the rate times its RMS gradient."""


@dataclass(frozen=True)
class Rehearsal:
    samples: list[Array]
    """One array for each input of the step."""
    rate: float
    factors: list[float]
    """Each tensor learns at this share of the rate."""
    error_size: float
    """The typical largest error of a sample whose label is wrong."""


def arranged(gradient: WeightGradient, samples: Array) -> Array:
    for op in gradient.moves:
        samples = op.evaluate(samples)
    return samples


def _with_labels(step: StepGraph, inputs: Sequence[Array]) -> tuple[list[Array], float]:
    """The inputs with random labels and their seeds, and the typical size of the errors."""
    random = np.random.default_rng(0)
    shape = len(inputs[0]), *step.labels.shape
    if step.classes:
        labels = random.integers(0, step.classes, shape).astype(float)
    else:
        y = run(step.part([step.scores], len(inputs)), inputs)[0].reshape(shape)
        spread = math.sqrt(y.var(0).mean()) or float(np.abs(y).max()) or 1
        offsets = random.normal(size=(len(y), *(1,) * (y.ndim - 1)))
        labels = np.roll(y, 1, 0) + spread * (offsets + random.normal(size=shape)) / 2
    (errors,) = run(step.part([step.error], len(inputs) + 1), [*inputs, labels])
    if not np.isfinite(errors).all():
        raise InputError("--train needs a finite loss, and an output is NaN or infinite.")
    peaks = np.abs(errors).max(tuple(range(1, errors.ndim)), keepdims=True)
    size = 1.0 if step.classes else float(np.median(peaks))
    return [*inputs, labels, errors / np.maximum(peaks, 1e-300)], size


def _awake(tensor: ChosenTensor, array: Array, random: np.random.Generator) -> Array:
    """Zero weights would hide the tensors after them, and the gradients before them."""
    if array.any() or tensor.role == "bias":
        return array
    if tensor.role == "gain":
        return np.ones(array.shape)
    outputs = min((n for n in tensor.array.shape[:2] if n > 1), default=1)
    return random.normal(0, math.sqrt(outputs / array.size), array.shape)


def _sample_count(step: StepGraph) -> int:
    graph = step.model.graph
    frozen = set(graph.inputs[: step.input_count])
    for node in graph.nodes:
        if frozen.issuperset(node.inputs):
            frozen.update(node.outputs)
    trained: Graph = between(graph.producers, [*frozen, *graph.inputs], graph.outputs)
    weights = sum(x.size for x in step.weight_values)
    count = min(int(_CALIBRATION_MACS / run_cost(trained)), _WEIGHT_ELEMENTS // weights)
    return min(max(count, _MIN_SAMPLES), _MAX_SAMPLES)


def _two_digits(x: float) -> float:
    return float(f"{x:.2g}")


def _rates(norms: Array, budget: float) -> tuple[float, list[float]]:
    """A rate, and factors on it, for which the tensors' rates times `norms` sum to `budget`.

    One rate serves all if it can be a usual one. Otherwise the stiffest tensors are slowed, and
    share what the others leave: a layer that reads raw pixels must not set the pace for all.
    """
    rate = _two_digits(np.clip(budget / norms.sum(), *_USUAL_RATES))
    loads = np.sort(rate * norms)
    shares = (budget - (np.cumsum(loads) - loads)) / np.arange(len(loads), 0, -1)
    level = next((x for x, load in zip(shares, loads) if _TOLERANCE * x < load), math.inf)
    return rate, [_two_digits(level / x) if x > level else 1.0 for x in rate * norms]


def rehearse(
    step: StepGraph, inputs: Sequence[Array], tensors: Mapping[str, ChosenTensor]
) -> Rehearsal:
    """`inputs` are samples of the model's own inputs."""
    random = np.random.default_rng(0)
    weights = []
    for name in step.weights:
        port, x = step.model.input(name)
        array = port.arrange(tensors[name].array.astype(float), x)
        weights.append(_awake(tensors[name], array, random))
    count = _sample_count(step)
    inputs = [x[np.arange(max(min(len(x), count), _MIN_SAMPLES)) % len(x)] for x in inputs]
    few = [x[:_RATE_SAMPLES] for x in inputs]
    fixed = (np.broadcast_to(w, (len(few[0]), *w.shape[1:])) for w in weights)
    probes, size = _with_labels(step, [*few, *fixed])
    part = step.part([x.value for x in step.gradients], len(probes))
    found = map(arranged, step.gradients, run(part, probes, precision=np.float32))
    powers = [np.square(np.nan_to_num(g), dtype=float).mean(0) for g in found]
    norms = np.array([x.sum() for x in powers]) / np.square(probes[-1]).sum() * len(few[0])
    if not 0 < norms.sum() < math.inf:
        raise InputError(
            "--train found no finite gradient other than zero on the calibration samples. Give "
            "typical samples with --calib, or train later layers."
        )
    rate, factors = _rates(norms, _CROSS_ENTROPY_STEP if step.classes else _MSE_STEP)
    shares = np.linspace(0, 1, len(inputs[0]), dtype=np.float32)
    moved = []
    for w, power, factor in zip(weights, powers, factors):
        travel = (_TRAVEL * rate * factor * step.gain * size * np.sqrt(power)).astype(np.float32)
        noise = random.standard_normal((len(shares), *travel.shape), np.float32)
        moved.append(w.astype(np.float32) + np.multiply.outer(shares, travel) * noise)
    samples, _ = _with_labels(step, [*inputs, *moved])
    return Rehearsal(samples, rate, factors, size)
