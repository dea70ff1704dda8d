"""Automatic mixed precision: widens the tensors that need more bits than the others.

If a channel of an output has a lower SQNR than the widths should give, each rounded tensor is
rounded alone in the float graph. A tensor that causes the shortfall by itself, such as a spectrum
before a logarithm, gets a finer step, and the model is quantized again.
"""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.errors import Refusal
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.quantizer.analysis.expectation import (
    discontinuous_outputs,
    narrowest_width,
    target_db,
)
from hwexport.quantizer.analysis.outputs import output_errors, worst_channel
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.lowering.result import LoweredModel, RoundedTensor
from hwexport.quantizer.quantize import quantize
from hwexport.quantizer.settings import Settings

_MIN_BITS = 10
"""Below this width the user has chosen cost over accuracy, so no tensor is widened."""
_SCORE_MACS = 2e10
"""A quantization is scored on as many samples as fit in this many MACs."""
_MIN_SAMPLES = 4
_MAX_SAMPLES = 128
_SEARCH_MACS = 2e11
"""The limit on MACs for rounding each tensor alone, summed over the tensors."""
_MAX_NODE_RUNS = 200_000
"""No tensor is widened if the rounded tensors times the nodes reach this number."""
_ROUNDS = 3
_MARGIN_DB = 9
"""Several tensors share the error, so each alone must beat the target by this much."""
_MIN_GAIN_DB = 3
_MAX_EXTRA_BITS = 28


class _Scorer:
    """Measures the SQNR of quantizations on some of the calibration samples."""

    def __init__(self, lowered: LoweredModel) -> None:
        self.float_model = lowered.float_model
        graph = self.float_model.graph
        self.target = target_db(narrowest_width(lowered))
        count = min(max(int(_SCORE_MACS / run_cost(graph)), _MIN_SAMPLES), _MAX_SAMPLES)
        self.samples = [array[:count] for array in lowered.calibration.samples]
        self.expected = run(graph, self.samples)
        self.powers = lowered.output_requirements.powers
        discontinuous = discontinuous_outputs(lowered)
        self.outputs = [i for i, y in enumerate(graph.outputs) if y not in discontinuous]

    def level(self, model: Model) -> float:
        """The SQNR in dB of the worst channel of any output."""
        errors = output_errors(model, self.samples, self.float_model.restore(self.expected))
        return min(worst_channel(self.powers[i], errors[i].noise).db for i in self.outputs)

    def _level_with(self, rest: Graph, known: dict[Value, Array], x: Value, step: Array) -> float:
        """That SQNR if only `x` is rounded, to `step`. `rest` is the graph from `x` on."""
        rounded = known | {x: np.rint(known[x] / step) * step}
        levels = []
        for index, y in zip(self.outputs, run(rest, [rounded[x] for x in rest.inputs])):
            expected = self.expected[index][: len(y)]
            error = np.where(np.isfinite(expected), np.nan_to_num(y - expected, nan=1e30), 0)
            noise = np.square(np.clip(self.float_model.outputs[index].restore(error), -1e30, 1e30))
            levels.append(worst_channel(self.powers[index], noise.mean(0)).db)
        return min(levels)

    def finer_steps(self, layers: Sequence[RoundedTensor]) -> dict[Value, Array]:
        """A finer step for each layer whose rounding alone misses the target."""
        graph = self.float_model.graph
        count = max(int(_SEARCH_MACS / (len(layers) * run_cost(graph))), 2)
        tensors = [*graph.inputs, *(layer.tensor for layer in layers)]
        samples = [array[:count] for array in self.samples]
        exact = run(Graph(graph.inputs, graph.nodes, tuple(tensors)), samples)
        known = dict(zip(tensors, exact))
        outputs = [graph.outputs[index] for index in self.outputs]
        found = {}
        for layer in layers:
            x = layer.tensor
            bits = 0
            rest = between(graph.producers, dict.fromkeys([x, *graph.inputs]), outputs)
            while bits < _MAX_EXTRA_BITS:
                level = self._level_with(rest, known, x, layer.format.scale / 2.0**bits)
                if (shortfall := self.target + _MARGIN_DB - level) <= 0:
                    break
                bits += min(math.ceil(shortfall / 6), 8)
                found[x] = layer.format.scale / 2.0**bits
        return found


def quantize_widened(
    float_model: Model, calibration: Calibration, settings: Settings
) -> LoweredModel:
    """Quantize, and repeat with finer steps while an output is below its target SQNR."""
    best = latest = quantize(float_model, calibration, settings)
    if not (calibration.from_user and best.layers and narrowest_width(best) >= _MIN_BITS):
        return best
    with np.errstate(all="ignore"):
        scorer = _Scorer(best)
        if not scorer.outputs:
            return best
        level = best_level = scorer.level(best.model)
        max_steps: dict[Value, Array] = {}
        for _ in range(_ROUNDS):
            free = [layer for layer in latest.layers if not layer.has_forced_width]
            node_runs = len(free) * len(float_model.graph.nodes)
            if level >= scorer.target or not 0 < node_runs < _MAX_NODE_RUNS:
                break
            if not (finer := scorer.finer_steps(free)):
                break
            max_steps |= finer
            try:
                latest = quantize(float_model, calibration, settings, max_steps)
            except Refusal:  # a sum would need more than 64 bits
                break
            level = scorer.level(latest.model)
            if level > best_level + _MIN_GAIN_DB:
                best = latest
                best_level = level
    return best
