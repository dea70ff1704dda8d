"""Decides whether two sets of float results differ by more than rounding errors can explain.

The tolerance is measured by running the graph with random noise on every inexact tensor (Monte
Carlo arithmetic). A fixed tolerance would have to allow for comparisons and steep functions, and
would be too loose everywhere else.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwexport.ir.branches import samples_using
from hwexport.ir.channels import channel_means
from hwexport.ir.graph import Array, Graph, Op, Shape, Value
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    FloatOp,
    FourierConv,
    Function,
    Map,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.pointwise import Constant, Lookup, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait

_PAIRS = 6
"""The largest number of pairs of noisy runs."""
_MARGIN = 4
"""A difference may be this many times the deviation that the noise causes."""
_RELATIVE_ERROR_FUNCTIONS = "Exp", "Pow", "Reciprocal", "Sqrt"
"""Runtimes compute these functions to a relative error, and the others to an absolute one."""
_APPROXIMATION_ERROR = 1 / 16
"""That absolute error, as a multiple of `Tolerance.noise`."""


@dataclass(frozen=True)
class Tolerance:
    noise: float
    """The noise on each tensor, relative to its values."""
    floor: float
    """A difference that is always accepted, relative to a channel's RMS."""
    step_noise: float = 0
    """The noise added before each of the model's own quantizers, in quantization steps."""


@dataclass(frozen=True)
class _Noise:
    generator: np.random.Generator
    sign: int
    tolerance: Tolerance

    def draw(self, shape: Shape) -> Array:
        return self.sign * self.generator.standard_normal(shape, np.float32).astype(np.float64)

    def added(self, x: Array, size: Array | float = 0) -> Array:
        """`x` with noise relative to `abs(x) + size`. Integers below 2^24 are exact in float32."""
        if np.array_equal(x, np.rint(x)) and np.abs(x).max() < 2**24:
            return x
        noise = self.tolerance.noise * self.draw(x.shape) * (np.abs(x) + size)
        return np.where(np.isfinite(x), x + noise, x)


ErrorSize = Callable[[Any, Array, Array], Array | float]
"""From an operator, its first operand and its result: the `size` for `_Noise.added`."""


@dataclass(frozen=True, eq=False)
class _Noisy(FloatOp):
    """Wraps an operator, and evaluates it with noise."""

    traits = frozenset()

    op: Op
    evaluate_noisily: Callable[..., Array]

    def batched(self, count: int) -> Op:
        raise NotImplementedError("noise is added to a graph that is not batched afterwards")

    def infer(self, *shapes: Shape) -> Shape:
        return self.op.infer(*shapes)

    def evaluate(self, *arrays: Array) -> Array:
        return self.evaluate_noisily(*arrays)


NoiseRule = Callable[[Any, _Noise], Op]


def _exact(op: Op, noise: _Noise) -> Op:
    return op


def _inexact(error_size: ErrorSize) -> NoiseRule:
    def rule(op: Op, noise: _Noise) -> Op:
        def evaluate(*arrays: Array) -> Array:
            y = op.evaluate(*arrays)
            return noise.added(y, error_size(op, arrays[0], y))

        return _Noisy(op, evaluate)

    return rule


def _sum_error(op: Op, x: Array, y: Array) -> float:
    """The terms of a sum can cancel, so a small result has the error of a typical one."""
    return float(np.abs(y[np.isfinite(y)]).sum() / y.size)


def _fourier_error(op: FourierConv, x: Array, y: Array) -> Array:
    """onnxruntime uses Bluestein's algorithm, whose float32 angles err more as the length grows."""
    length = max(x.shape[-1], y.shape[-1])
    return np.asarray(np.sqrt(np.square(y).mean(-1, keepdims=True)) * (1 + length / 16))


def _normalization_error(op: Normalize, x: Array, y: Array) -> Array | float:
    """Runtimes compute the variance in one pass, which loses digits where the mean is large."""
    if not op.center:
        return _sum_error(op, x, y)
    variance = x.var(op.axis + 1, keepdims=True) + op.epsilon
    mean = x.mean(op.axis + 1, keepdims=True)
    return np.asarray(_sum_error(op, x, y) + np.square(mean) / variance / 16)


def _function_error(op: Function, x: Array, y: Array) -> float:
    return 0 if op.title in _RELATIVE_ERROR_FUNCTIONS else _APPROXIMATION_ERROR


def _quantizer(op: Round, noise: _Noise) -> Op:
    """Only a rounding to at most 16 bits gets noise. A comparison gets none."""
    step_noise = noise.tolerance.step_noise
    if not (step_noise and 1 < op.hi - op.lo <= 2**16):
        return op
    return _Noisy(op, lambda x: op.evaluate(x + step_noise * noise.draw(x.shape) * op.step))


NOISE_RULES = Rules[NoiseRule](
    "The model of rounding errors",
    {
        **dict.fromkeys((Trait.MOVEMENT, ArgMax, Clip, Constant, Lookup, Select), _exact),
        **dict.fromkeys((Affine, Arithmetic, Map), _inexact(lambda op, x, y: 0)),
        **dict.fromkeys((Conv, ExactConv, MatMul, Pool, Reduce), _inexact(_sum_error)),
        FourierConv: _inexact(_fourier_error),
        Forest: _inexact(_sum_error),
        Function: _inexact(_function_error),
        Normalize: _inexact(_normalization_error),
        Round: _quantizer,
        Scan: lambda op, noise: replace(op, body=_noisy(op.body, noise)),
        Softmax: _inexact(lambda op, x, y: _APPROXIMATION_ERROR),
        Suppress: _exact,
    },
)


def _noisy(graph: Graph, noise: _Noise) -> Graph:
    nodes = (replace(node, op=NOISE_RULES[node.op](node.op, noise)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _deviations(
    model: Model, samples: Mapping[str, Array], tolerance: Tolerance
) -> Iterator[dict[str, Array]]:
    """Yield the largest deviation of each output element so far, after each pair of noisy runs.

    The runs of a pair have opposite noise, so one of them flips every near tie.
    """
    inputs = [np.asarray(x, np.float64) for x in model.arrange(samples)]
    undefined = np.zeros(len(inputs[0]), bool)
    taken = samples_using(model.graph, inputs)
    seen: dict[Value, int] = {}

    def find_nans(value: Value, array: Array) -> None:
        start = seen.get(value, 0)
        seen[value] = start + len(array)
        used = taken[value][start : seen[value]] if value in taken else True
        undefined[start : seen[value]] |= np.isnan(array).reshape(len(array), -1).any(1) & used

    clean = run(model.graph, inputs, find_nans)
    deviations = [np.zeros(y.shape) for y in clean]
    for deviation in deviations:  # runtimes disagree on a maximum or comparison with NaN
        deviation[undefined] = np.nan
    for seed in range(_PAIRS):
        for sign in 1, -1:
            noise = _Noise(np.random.default_rng(seed), sign, tolerance)
            outputs = run(_noisy(model.graph, noise), list(map(noise.added, inputs)))
            deviations = [
                np.maximum(s, np.abs(a - b)) for s, a, b in zip(deviations, outputs, clean)
            ]
        yield model.restore(deviations)


def _excess(expected: Array, found: Array, deviation: Array | float, floor: float) -> Array:
    """Each element's squared error minus the allowed one. NaN and infinite limits give zero."""
    allowed = np.square(_MARGIN * deviation) + np.square(floor * expected) + 1e-60
    error = np.where(np.isfinite(found), np.square(found - expected), np.inf)
    return np.where(np.isfinite(allowed), error - allowed, 0)


def differences(
    model: Model,
    samples: Mapping[str, Array],
    expected: Mapping[str, Array],
    found: Mapping[str, Array],
    tolerance: Tolerance,
) -> dict[str, int]:
    """The outputs of `model` in which `found` differs from `expected` beyond rounding errors.

    Maps the name of each to the index of its worst sample. Every channel is checked separately.
    """
    misshapen = {name: 0 for name in found if found[name].shape != expected[name].shape}

    def failing(deviations: Mapping[str, Array]) -> dict[str, int]:
        wrong = dict(misshapen)
        for name in found.keys() - misshapen.keys():
            reference = np.asarray(expected[name], np.float64)
            excess = _excess(reference, found[name], deviations.get(name, 0.0), tolerance.floor)
            if any(np.any(mean > 0) for mean in channel_means(excess.sum(0))):
                wrong[name] = int(excess.reshape(len(excess), -1).max(1).argmax())
        return {name: wrong[name] for name in found if name in wrong}

    with np.errstate(all="ignore"):
        wrong = failing({})
        rounds = _deviations(model, samples, tolerance)
        while len(wrong) > len(misshapen) and (deviations := next(rounds, None)):
            wrong = failing(deviations)
    return wrong
