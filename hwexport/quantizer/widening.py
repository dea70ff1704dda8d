"""Finds the tensors that need more bits than the others, such as a spectrum before a logarithm.

If a channel of an output falls short of what the widths should give, each rounded tensor is rounded
alone in the float graph. One that causes the shortfall by itself gets a step that is fine enough.
"""

import math
from collections.abc import Sequence

import numpy as np

from hwexport.errors import Refusal
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.quantizer.accounting import RoundedTensor, layers_of, output_errors, worst_channel
from hwexport.quantizer.calibration import Calibration
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.expectation import FROM_BITS, aim_db, narrowest_width, stepwise_outputs
from hwexport.quantizer.quantize import quantize
from hwexport.quantizer.settings import Settings

_WORK = 2e10
_FEWEST = 4
_MOST = 128
_SEARCH_WORK = 2e11
_SEARCH_NODES = 200_000
_ROUNDS = 3
_MARGIN_DB = 9
"""Several tensors share the error, so each must do this much better than the aim."""
_WORTHWHILE_DB = 3
_MOST_BITS = 28


class _Scorer:
    """Judges quantizations on some of the calibration samples."""

    def __init__(self, real: Model, context: LoweringContext) -> None:
        self.real = real
        self.aim = aim_db(narrowest_width(context))
        count = min(max(int(_WORK / run_cost(real.graph)), _FEWEST), _MOST)
        self.samples = [array[:count] for array in context.calibration.samples]
        self.truths = run(real.graph, self.samples)
        self.powers = context.outputs.powers
        stepwise = stepwise_outputs(context)
        self.judged = [i for i, y in enumerate(real.graph.outputs) if y not in stepwise]

    def level(self, model: Model) -> float:
        """The SQNR of the worst channel."""
        errors = output_errors(model, self.samples, self.real.restore(self.truths))
        return min(worst_channel(self.powers[i], errors[i].noise).db for i in self.judged)

    def _level_with(self, rest: Graph, known: dict[Value, Array], x: Value, step: Array) -> float:
        """The same, if nothing is rounded but `x`."""
        rounded = known | {x: np.rint(known[x] / step) * step}
        levels = []
        for index, y in zip(self.judged, run(rest, [rounded[x] for x in rest.inputs])):
            truth = self.truths[index][: len(y)]
            error = np.where(np.isfinite(truth), np.nan_to_num(y - truth, nan=1e30), 0)
            noise = np.square(np.clip(self.real.outputs[index].restore(error), -1e30, 1e30))
            levels.append(worst_channel(self.powers[index], noise.mean(0)).db)
        return min(levels)

    def steps(self, layers: Sequence[RoundedTensor]) -> dict[Value, Array]:
        """A finer step for each of the layers that needs one."""
        graph = self.real.graph
        count = max(int(_SEARCH_WORK / (len(layers) * run_cost(graph))), 2)
        tensors = [*graph.inputs, *(layer.tensor for layer in layers)]
        samples = [array[:count] for array in self.samples]
        exact = run(Graph(graph.inputs, graph.nodes, tuple(tensors)), samples)
        known = dict(zip(tensors, exact))
        outputs = [graph.outputs[index] for index in self.judged]
        found = {}
        for layer in layers:
            x = layer.tensor
            bits = 0
            rest = between(graph.producers, dict.fromkeys([x, *graph.inputs]), outputs)
            while bits < _MOST_BITS:
                level = self._level_with(rest, known, x, layer.format.scale / 2.0**bits)
                if (short := self.aim + _MARGIN_DB - level) <= 0:
                    break
                bits += min(math.ceil(short / 6), 8)
                found[x] = layer.format.scale / 2.0**bits
        return found


def quantize_widened(
    real: Model, calibration: Calibration, settings: Settings
) -> tuple[Model, LoweringContext]:
    """As `quantize`, and again with finer steps for as long as that is needed and helps."""
    best = model, context = quantize(real, calibration, settings)
    if not (calibration.genuine and context.rounded and narrowest_width(context) >= FROM_BITS):
        return best
    with np.errstate(all="ignore"):
        trial = _Scorer(real, context)
        if not trial.judged:
            return best
        level = best_level = trial.level(model)
        steps: dict[Value, Array] = {}
        for _ in range(_ROUNDS):
            free = [x for x in layers_of(context) if not context.is_fixed(x.tensor)]
            if level >= trial.aim or not 0 < len(free) * len(real.graph.nodes) < _SEARCH_NODES:
                break
            if not (finer := trial.steps(free)):
                break
            steps |= finer
            try:
                model, context = quantize(real, calibration, settings, steps)
            except Refusal:  # its sums would pass 64 bits
                break
            level = trial.level(model)
            if level > best_level + _WORTHWHILE_DB:
                best = (model, context)
                best_level = level
    return best
