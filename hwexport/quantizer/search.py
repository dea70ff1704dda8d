"""Mixed-precision search for `--min-sqnr`: the cheapest widths that reach a target SQNR.

Two probe quantizations measure how much error each layer's activations and weights add to the
outputs. Each further bit divides that error by four, so a greedy allocation can choose widths for
an error budget. The choice is checked by two-fold cross-validation, and the budget is corrected by
the amount that it missed the target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.errors import TargetError
from hwexport.ir.cost import bit_operations, macs
from hwexport.ir.graph import Array, Value
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.ir.ops.reductions import Conv
from hwexport.progress import working
from hwexport.quantizer.analysis.attribution import layer_errors
from hwexport.quantizer.analysis.outputs import decibels, output_errors
from hwexport.quantizer.calibration.samples import pick
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.quantize import quantize
from hwexport.quantizer.settings import WIDE, LayerRule, Settings

_PROBE_BITS = 7
_ROUNDS = 6
_FOLDS = 2
_MIN_BITS = 2

Widths = dict[tuple[str, str], int]
"""Widths by layer name and by kind, which is `bits` or `weight_bits`."""


@dataclass(frozen=True)
class WidthChoice:
    rules: tuple[LayerRule, ...]
    sqnr_db: float
    """The cross-validated SQNR of the worst output, less one standard error."""
    cost: int
    """In bit operations."""


def _rules(widths: Widths) -> tuple[LayerRule, ...]:
    names = dict.fromkeys(name for name, _ in widths)
    return tuple(
        LayerRule(n, widths.get((n, "bits")), widths.get((n, "weight_bits"))) for n in names
    )


def _cost_model(lowered: LoweredModel) -> Callable[[Widths], float]:
    """A MAC costs the product of its two widths. A stored bit costs 1, which breaks ties."""
    layers = lowered.layers
    graph = lowered.float_model.graph
    names = {layer.tensor: layer.name for layer in layers}
    owners = {node: layer.name for layer in layers for node in layer.weight_bits}

    def source(x: Value) -> str:
        while x not in names and x in graph.producers and graph.producers[x].inputs:
            x = graph.producers[x].inputs[0]
        return names.get(x, "")

    convolutions = (node for node in graph.nodes if isinstance(node.op, Conv))
    products = [(macs(node), owners.get(node, ""), source(node.inputs[0])) for node in convolutions]

    def cost(widths: Widths) -> float:
        stored = sum(x.size * widths.get((name, "bits"), 0) for x, name in names.items())
        return stored + sum(
            count * widths.get((owner, "weight_bits"), 8) * widths.get((feeder, "bits"), 8)
            for count, owner, feeder in products
        )

    return cost


def _allocate(
    contributions: dict[tuple[str, str], float], cost: Callable[[Widths], float], budget: float
) -> Widths:
    """Starting from 16 bits, keep removing the bit that saves most for the error that it adds."""
    widths = dict.fromkeys(contributions, WIDE)

    def error(key: tuple[str, str], bits: int) -> float:
        penalty = 1 + 4.0 ** (3 - bits)  # very narrow widths lose more than 6 dB a bit
        return contributions[key] * 4.0 ** (_PROBE_BITS - bits) * penalty

    while True:
        room = budget - sum(error(*item) for item in widths.items())
        now = cost(widths)
        added = {k: error(k, n - 1) - error(k, n) for k, n in widths.items() if n > _MIN_BITS}
        gains = {
            k: (now - cost({**widths, k: widths[k] - 1})) / e for k, e in added.items() if e <= room
        }
        if not gains:
            return widths
        widths[max(gains, key=gains.__getitem__)] -= 1


class _WidthSearch:
    def __init__(self, float_model: Model, samples: Sequence[Array], settings: Settings) -> None:
        self.float_model = float_model
        self.settings = settings
        self.folds = []
        order = np.random.default_rng(1).permutation(len(samples[0]))
        for held_out in np.array_split(order, _FOLDS):
            rest = pick(samples, order[~np.isin(order, held_out)])
            calibration = Calibration(float_model.graph, rest, from_user=True)
            self.folds.append((calibration, pick(samples, held_out)))

    def attempt(self, widths: Widths) -> WidthChoice:
        """Quantize with these widths, and measure the result by cross-validation."""
        rules = _rules(widths)
        settings = with_widths(self.settings, rules)
        models = []
        folds = []
        for calibration, held_out in self.folds:
            models.append(quantize(self.float_model, calibration, settings).model)
            expected = self.float_model.restore(run(self.float_model.graph, held_out))
            folds.append(output_errors(models[-1], held_out, expected))
        levels = []
        for errors in zip(*folds):
            noise = sum(e.noise.sum() for e in errors) + np.sqrt(sum(e.variance for e in errors))
            levels.append(decibels(sum(e.signal.sum() for e in errors), noise))
        return WidthChoice(rules, min(levels), bit_operations(models[0].graph))

    def probe(self, bits: int, weight_bits: int) -> tuple[dict[str, float], LoweredModel]:
        """Each layer's contribution to the output error at uniform widths, and the last model."""
        contributions: dict[str, float] = {}
        for calibration, held_out in self.folds:
            settings = replace(self.settings, bits=bits, weight_bits=weight_bits)
            lowered = quantize(self.float_model, calibration, settings)
            shares = layer_errors(lowered, held_out).contributions.max(1) / len(self.folds)
            for layer, share in zip(lowered.layers, shares):
                contributions[layer.name] = contributions.get(layer.name, 1e-30) + share
        return contributions, lowered


def with_widths(settings: Settings, rules: tuple[LayerRule, ...]) -> Settings:
    """Settings with the chosen widths. The user's own rules come last, so they win."""
    return replace(settings, bits=WIDE, weight_bits=WIDE, rules=rules + settings.rules)


def search_widths(
    float_model: Model, samples: Sequence[Array], settings: Settings, target: float
) -> WidthChoice:
    """Raises `TargetError` if even 16 bits do not reach `target`, in dB."""
    search = _WidthSearch(float_model, samples, settings)
    with working("Choosing widths", _ROUNDS + 3) as advance:
        best = search.attempt({})
        if best.sqnr_db < target:
            shares = search.probe(WIDE, WIDE)[0]
            worst = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
            culprits = ", ".join(
                f"{name!r} ({shares[name] / sum(shares.values()):.0%})" for name in worst
            )
            raise TargetError(
                f"--min-sqnr {target:g} cannot be met: 16 bits reach {best.sqnr_db:.1f} dB. "
                f"Most of the error arises in {culprits or 'the formats of the model'}. Ask for "
                "less, or calibrate on more samples."
            )
        activations, lowered = search.probe(_PROBE_BITS, WIDE)
        weights, probed = search.probe(WIDE, _PROBE_BITS)
        stay_wide = {
            x.name for x in probed.layers if max(x.weight_bits.values(), default=0) >= WIDE
        }
        advance(3)
        contributions = {}
        for layer in lowered.layers:
            if layer.format.bits < WIDE and not settings.chosen(layer.onnx_names, "bits"):
                contributions[layer.name, "bits"] = activations[layer.name]
            is_free = layer.weight_bits and layer.name not in stay_wide
            if is_free and not settings.chosen(layer.onnx_names, "weight_bits"):
                contributions[layer.name, "weight_bits"] = weights.get(layer.name, 1e-30)
        best = replace(best, rules=_rules(dict.fromkeys(contributions, WIDE)))
        cost = _cost_model(lowered)
        budget_db = target
        has_reached = has_missed = False
        for iteration in range(3 * _ROUNDS):
            choice = search.attempt(_allocate(contributions, cost, 10 ** (-budget_db / 10)))
            advance(1)
            reached = choice.sqnr_db >= target
            excess = choice.sqnr_db - target
            if reached and choice.cost <= best.cost:
                best = choice
            has_reached |= reached
            has_missed |= not reached
            if 0 <= excess < 0.4 or (iteration + 1 >= _ROUNDS and has_reached):
                break
            damping = 0.6 if has_reached and has_missed else 1
            budget_db -= float(np.clip(excess - 0.2, -6, 6)) * damping
    return best
