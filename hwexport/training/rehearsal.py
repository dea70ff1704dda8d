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
from hwexport.ir.graph import Array, between
from hwexport.ir.interpreter import run
from hwexport.ir.training import USUAL_BATCH
from hwexport.training.backward import StepGraph, WeightGradient
from hwexport.training.selection import ChosenTensor

_CALIBRATION_MACS = 4e9
_WEIGHT_ELEMENTS = 1 << 26
"""These limit the calibration samples, each of which has weights of its own."""
_MIN_SAMPLES = 12
_MAX_SAMPLES = 512
_RATE_SAMPLES = 32
_GROUP = 4
_LEAST_RATE = 0.01
_GREATEST_RATE = 0.05
_GREATEST_DEEP_MSE_RATE = 0.02
"""Stacked layers grow stiffer as they learn, and `mse` has no bound on its error."""
_CROSS_ENTROPY_BUDGET = 11.0
_MSE_BUDGET = 0.25
"""These scale the limit on the rate times the curvature. They were found by trial."""
_FEW_LAYERS = 3
_TOLERANCE = 1.2
_BIAS_SHARE = 0.15
"""A bias has few directions to learn in, so it gets less of the budget than weights do."""
_LOGIT_CHANGE = 8
_LOGIT_SPREAD = 2
"""About the least standard deviation of a trained classifier's logits."""
_TRAVEL = 20
"""A weight is expected to move by this many times the rate times its RMS gradient."""


@dataclass(frozen=True)
class Rehearsal:
    samples: list[Array]
    """One array for each input of the step."""
    used: int
    """How many of the given samples they come from."""
    rate: float
    factors: list[float]
    """Each tensor learns at this share of the rate."""
    error_size: float
    """The typical largest error of a sample whose label is wrong."""
    growth: float
    """The factor by which a classifier's logits have yet to spread: large if it is untrained."""


def arranged(gradient: WeightGradient, samples: Array) -> Array:
    for op in gradient.moves:
        samples = op.evaluate(samples)
    return samples


def _spread(y: Array) -> float:
    """A likely size of errors: that of the output's changes, unless it hardly changes."""
    sizes = np.sqrt(y.var(0).mean()), y.std() / 4, np.abs(y).mean() / 64
    return float(max(sizes)) or 1


def _with_labels(step: StepGraph, inputs: Sequence[Array]) -> tuple[list[Array], float]:
    """The inputs with random labels and their seeds, and the typical size of the errors."""
    random = np.random.default_rng(0)
    shape = len(inputs[0]), *step.labels.shape
    if step.classes:
        labels = random.integers(0, step.classes, shape).astype(float)
    elif step.label_range:
        labels = random.uniform(*step.label_range, shape)
    else:
        y = run(step.part([step.scores], len(inputs)), inputs)[0].reshape(shape)
        offsets = random.normal(size=(len(y), *(1,) * (y.ndim - 1)))
        labels = np.roll(y, 1, 0) + _spread(y) * (offsets + random.normal(size=shape)) / 2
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


def _sample_count(step: StepGraph, given: int) -> int:
    """The trained part may take as long as the layers before it take on all `given` samples."""
    graph = step.model.graph
    frozen = set(graph.inputs[: step.input_count])
    for node in graph.nodes:
        if frozen.issuperset(node.inputs):
            frozen.update(node.outputs)
    trained = run_cost(between(graph.producers, {*frozen, *graph.inputs}, graph.outputs))
    affordable = max(_CALIBRATION_MACS, given * (run_cost(graph) - trained)) // trained
    weights = sum(x.size for x in step.weight_values)
    count = min(given, int(affordable), _WEIGHT_ELEMENTS // weights, _MAX_SAMPLES)
    return max(count, _MIN_SAMPLES)


def _chosen_samples(inputs: Sequence[Array], count: int) -> Array:
    """The first `count`, and those that hold a value beyond theirs and so might saturate."""
    first = np.arange(count) % len(inputs[0])
    rows = [x.reshape(len(x), -1) for x in inputs]
    peaks = [peak for x in rows for peak in (-x.min(1).astype(float), x.max(1))]
    extremes = {int(peak.argmax()) for peak in peaks if peak.max() > peak[first].max()}
    return np.array([*first, *sorted(extremes)])


def _two_digits(x: float) -> float:
    return float(f"{x:.2g}")


def _curvature(gradients: Array) -> float:
    """That of the loss in one tensor, from groups of samples whose seeds are equal and of norm one.

    What the samples of a group have in common adds up over a batch, and the rest averages out.
    """
    groups = gradients.reshape(-1, _GROUP, gradients[0].size)
    each = np.square(groups).sum(2).mean()
    common = (np.square(groups.sum(1)).sum(1).mean() / _GROUP - each) / (_GROUP - 1)
    return float(max(common, 0) + each / USUAL_BATCH)


def _rates(
    curvatures: Array, shares: Array, budget: float, greatest: float
) -> tuple[float, list[float]]:
    """A rate, and factors on it, for which the tensors' rates times `curvatures` sum to `budget`.

    One rate serves all if it can be a usual one. Otherwise the stiffest tensors are slowed, and get
    `shares` of what the others leave: a layer that reads raw pixels must not set the pace for all.
    """
    rate = _two_digits(np.clip(budget / curvatures.sum(), _LEAST_RATE, greatest))
    loads = rate * curvatures
    if loads.sum() <= _TOLERANCE * budget:
        return rate, [1.0] * len(loads)
    is_slowed = np.ones(len(loads), bool)
    for _ in loads:
        allowed = shares * (budget - loads[~is_slowed].sum()) / shares[is_slowed].sum()
        is_slowed &= loads > allowed
    return rate, [
        _two_digits(x / y) if slow else 1.0 for x, y, slow in zip(allowed, loads, is_slowed)
    ]


def _budget(step: StepGraph, layers: int) -> float:
    """Many layers get less, as their changes compound. Each of many outputs has its own share."""
    if not step.classes:
        return _MSE_BUDGET * math.sqrt(step.scores.size)
    return _CROSS_ENTROPY_BUDGET / math.sqrt(max(layers, _FEW_LAYERS))


@dataclass(frozen=True)
class _Probe:
    curvatures: Array
    slopes: list[Array]
    """The RMS gradient of each weight, for an error of norm one."""
    error_size: float
    error_norm: float


def _probe(step: StepGraph, inputs: Sequence[Array], weights: Sequence[Array]) -> _Probe:
    count = min(len(inputs[0]), _RATE_SAMPLES) // _GROUP * _GROUP
    fixed = (np.broadcast_to(w, (count, *w.shape[1:])) for w in weights)
    probes, size = _with_labels(step, [*(x[:count] for x in inputs), *fixed])
    seeds = probes.pop()[np.arange(count) // _GROUP]
    norms = np.sqrt(np.square(seeds).sum(tuple(range(1, seeds.ndim)), keepdims=True))
    probes.append(seeds / np.maximum(norms, 1e-300))
    part = step.part([x.value for x in step.gradients], len(probes))
    curvatures = []
    slopes = []
    for gradient, found in zip(step.gradients, run(part, probes, precision=np.float32)):
        found = np.nan_to_num(arranged(gradient, found).astype(float), posinf=0, neginf=0)
        curvatures.append(_curvature(found))
        slopes.append(np.sqrt(np.square(found).mean(0)))
    if not 0 < sum(curvatures) < math.inf:
        raise InputError(
            "--train found no finite gradient other than zero on the calibration samples. Give "
            "typical samples with --calib, or train later layers."
        )
    return _Probe(np.array(curvatures), slopes, size, float(norms.mean()) * size)


def _travels(step: StepGraph, probe: _Probe, rates: Sequence[float]) -> list[Array]:
    """How far each weight may move. Together they change a score by no more than labels ask."""
    gain = _TRAVEL * step.gain * probe.error_norm
    travels = [gain * rate * slope for rate, slope in zip(rates, probe.slopes)]
    change = math.sqrt(sum(np.square(x * slope).sum() for x, slope in zip(travels, probe.slopes)))
    limit = _LOGIT_CHANGE if step.classes else probe.error_size
    return [np.asarray(x * limit / max(change, limit), np.float32) for x in travels]


def _growth(step: StepGraph, inputs: Sequence[Array], weights: Sequence[Array]) -> float:
    if not step.classes:
        return 1
    few = [x[:_RATE_SAMPLES] for x in inputs]
    few += [np.broadcast_to(w, (len(few[0]), *w.shape[1:])) for w in weights]
    (scores,) = run(step.part([step.scores], len(few)), few, precision=np.float32)
    spread = float(scores.std(0).mean())
    return _LOGIT_SPREAD / spread if spread > 0 else 1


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
    chosen = _chosen_samples(inputs, _sample_count(step, len(inputs[0])))
    count = len(chosen)
    inputs = [x[chosen] for x in inputs]
    probe = _probe(step, inputs, weights)
    shares = np.array([_BIAS_SHARE if tensors[x].role == "bias" else 1 for x in step.weights])
    layers = sum(x.role == "weights" for x in tensors.values())
    greatest = _GREATEST_RATE if step.classes or layers < 2 else _GREATEST_DEEP_MSE_RATE
    rate, factors = _rates(probe.curvatures, shares, _budget(step, layers), greatest)
    progress = np.linspace(0, 1, count, dtype=np.float32)
    moved = []
    for w, travel in zip(weights, _travels(step, probe, [rate * x for x in factors])):
        noise = random.standard_normal((count, *travel.shape), np.float32)
        moved.append(w.astype(np.float32) + np.multiply.outer(progress, travel) * noise)
    samples, _ = _with_labels(step, [*inputs, *moved])
    return Rehearsal(
        samples, len(set(chosen)), rate, factors, probe.error_size, _growth(step, inputs, weights)
    )
