"""How far rounding errors can move the outputs of a float graph.

The graph is run with noise on every tensor. A fixed tolerance would be too tight behind a
comparison or a steep function, and therefore too loose everywhere else.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.channels import channel_means
from hwexport.ir.graph import Array, Graph, Op, Shape
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import (
    Affine,
    Arithmetic,
    FloatOp,
    Function,
    Map,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan

_PAIRS = 6
_MARGIN = 4
"""A difference may be this many times what the noise causes."""
_SUMS = Conv, MatMul, Pool, Reduce, Normalize
_INEXACT = *_SUMS, Affine, Arithmetic, Function, Map, Softmax
_TRUE_NEAR_ZERO = "Exp", "Pow", "Reciprocal", "Sqrt"
"""Runtimes approximate the other functions to an absolute error, however small the result is."""


@dataclass(frozen=True)
class Tolerance:
    noise: float
    """The noise on each tensor, relative to its values."""
    floor: float
    """A difference that is always accepted, relative to a channel's RMS."""
    step_noise: float = 0
    """The noise before each of the model's own quantizers, in steps."""


@dataclass(frozen=True)
class _Noise:
    generator: np.random.Generator
    sign: int
    tolerance: Tolerance

    def draw(self, shape: Shape) -> Array:
        return self.sign * self.generator.standard_normal(shape, np.float32).astype(np.float64)

    def added(self, x: Array, size: Array | float = 0) -> Array:
        """Whole numbers are exact in single precision too, up to 2^24."""
        if np.array_equal(x, np.rint(x)) and np.abs(x).max() < 2**24:
            return x
        noise = self.tolerance.noise * self.draw(x.shape) * (np.abs(x) + size)
        return np.where(np.isfinite(x), x + noise, x)


@dataclass(frozen=True, eq=False)
class _Noisy(FloatOp):
    traits = frozenset()

    op: Op
    noise: _Noise

    def batched(self, count: int) -> Op:
        return replace(self, op=self.op.batched(count))

    def infer(self, *shapes: Shape) -> Shape:
        return self.op.infer(*shapes)

    def evaluate(self, *arrays: Array) -> Array:
        op = self.op
        x = arrays[0]
        if isinstance(op, Round):
            steps = self.noise.tolerance.step_noise * self.noise.draw(x.shape)
            return op.evaluate(x + steps * op.step)
        y = op.evaluate(*arrays)
        size: Array | float = 0
        if isinstance(op, _SUMS):  # the error follows the terms, which can cancel
            size = np.abs(y[np.isfinite(y)]).sum() / y.size
        if isinstance(op, Normalize) and op.center:  # runtimes take the variance in one pass
            spread = x.var(op.axis + 1, keepdims=True) + op.epsilon
            size = size + np.square(x.mean(op.axis + 1, keepdims=True)) / spread / 16
        if isinstance(op, Softmax | Function) and getattr(op, "title", "") not in _TRUE_NEAR_ZERO:
            size = 1 / 16
        return self.noise.added(y, size)


def _noisy(graph: Graph, noise: _Noise) -> Graph:
    def changed(op: Op) -> Op:
        if isinstance(op, Scan):
            return replace(op, body=_noisy(op.body, noise))
        quantizes = isinstance(op, Round) and 1 < op.hi - op.lo <= 2**16
        if isinstance(op, _INEXACT) or (quantizes and noise.tolerance.step_noise):
            return _Noisy(op, noise)
        return op

    return replace(graph, nodes=tuple(replace(n, op=changed(n.op)) for n in graph.nodes))


def _spreads(
    model: Model, samples: Mapping[str, Array], tolerance: Tolerance
) -> Iterator[dict[str, Array]]:
    """The greatest change of each output element so far, after each further pair of noisy runs.

    The runs of a pair have opposite noise, so one of them tips every near tie.
    """
    inputs = [np.asarray(x, np.float64) for x in model.arrange(samples)]
    undefined = np.zeros(len(inputs[0]), bool)
    seen: dict[object, int] = {}

    def find_nans(value: object, array: Array) -> None:
        start = seen.get(value, 0)
        seen[value] = start + len(array)
        undefined[start : seen[value]] |= np.isnan(array).reshape(len(array), -1).any(1)

    clean = run(model.graph, inputs, find_nans)
    spreads = [np.zeros(y.shape) for y in clean]
    for spread in spreads:  # runtimes differ in what a maximum or a comparison makes of a NaN
        spread[undefined] = np.nan
    for seed in range(_PAIRS):
        for sign in 1, -1:
            noise = _Noise(np.random.default_rng(seed), sign, tolerance)
            outputs = run(_noisy(model.graph, noise), list(map(noise.added, inputs)))
            spreads = [np.maximum(s, np.abs(a - b)) for s, a, b in zip(spreads, outputs, clean)]
        yield model.restore(spreads)


def _excess(expected: Array, found: Array, spread: Array | float, floor: float) -> Array:
    """The squared error of each element less what is allowed. Undefined elements count as zero."""
    allowed = np.square(_MARGIN * spread) + np.square(floor * expected) + 1e-60
    error = np.where(np.isfinite(found), np.square(found - expected), np.inf)
    return np.where(np.isfinite(allowed), error - allowed, 0)


def differences(
    model: Model,
    samples: Mapping[str, Array],
    expected: Mapping[str, Array],
    found: Mapping[str, Array],
    tolerance: Tolerance,
) -> dict[str, int]:
    """The outputs of `model` in which two results differ by more than its rounding errors explain.

    Each comes with the sample that differs most. Every channel is judged by itself.
    """
    misshapen = {name: 0 for name in found if found[name].shape != expected[name].shape}

    def beyond(spreads: Mapping[str, Array]) -> dict[str, int]:
        wrong = dict(misshapen)
        for name in found.keys() - misshapen.keys():
            truth = np.asarray(expected[name], np.float64)
            excess = _excess(truth, found[name], spreads.get(name, 0.0), tolerance.floor)
            if any(np.any(mean > 0) for mean in channel_means(excess.sum(0))):
                wrong[name] = int(excess.reshape(len(excess), -1).max(1).argmax())
        return {name: wrong[name] for name in found if name in wrong}

    with np.errstate(all="ignore"):
        wrong = beyond({})
        rounds = _spreads(model, samples, tolerance)
        while len(wrong) > len(misshapen) and (spreads := next(rounds, None)):
            wrong = beyond(spreads)
    return wrong
