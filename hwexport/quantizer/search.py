"""Finds the cheapest widths that reach a given output quality.

Two probes tell how much each layer's activations and weights add to the outputs' error. A bit
more quarters that, so widths can be chosen on paper. Each choice is then tried for real, with
every sample held out in turn, and the next one aims off by what it missed.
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
_NARROWEST = 2

Widths = dict[tuple[str, str], int]
"""By layer name, and `bits` or `weight_bits`."""


@dataclass(frozen=True)
class WidthChoice:
    rules: tuple[LayerRule, ...]
    sqnr_db: float
    """Of the worst output, cross-validated, less one standard error."""
    cost: int


def _rules(widths: Widths) -> tuple[LayerRule, ...]:
    names = dict.fromkeys(name for name, _ in widths)
    return tuple(
        LayerRule(n, widths.get((n, "bits")), widths.get((n, "weight_bits"))) for n in names
    )


def _cost_model(lowered: LoweredModel) -> Callable[[Widths], float]:
    """Products cost their two widths. A stored bit costs a little, which settles the rest."""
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
            count * widths.get((own, "weight_bits"), 8) * widths.get((fed, "bits"), 8)
            for count, own, fed in products
        )

    return cost


def _allocate(
    contributions: dict[tuple[str, str], float], cost: Callable[[Widths], float], budget: float
) -> Widths:
    """Take bits away, always where that saves most for the error it adds."""
    widths = dict.fromkeys(contributions, WIDE)

    def error(key: tuple[str, str], bits: int) -> float:
        return (
            contributions[key] * 4.0 ** (_PROBE_BITS - bits) * (1 + 4.0 ** (3 - bits))
        )  # few bits do worse

    while True:
        room = budget - sum(error(*item) for item in widths.items())
        now = cost(widths)
        added = {k: error(k, n - 1) - error(k, n) for k, n in widths.items() if n > _NARROWEST}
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
            self.folds.append(
                (Calibration(float_model.graph, rest, from_user=True), pick(samples, held_out))
            )

    def attempt(self, widths: Widths) -> WidthChoice:
        rules = _rules(widths)
        settings = with_widths(self.settings, rules)
        models = [
            quantize(self.float_model, calibration, settings).model for calibration, _ in self.folds
        ]
        folds = [
            output_errors(
                model, held_out, self.float_model.restore(run(self.float_model.graph, held_out))
            )
            for model, (_, held_out) in zip(models, self.folds)
        ]
        levels = []
        for errors in zip(*folds):
            noise = sum(e.noise.sum() for e in errors) + np.sqrt(sum(e.variance for e in errors))
            levels.append(decibels(sum(e.signal.sum() for e in errors), noise))
        return WidthChoice(rules, min(levels), bit_operations(models[0].graph))

    def probe(self, bits: int, weight_bits: int) -> tuple[dict[str, float], LoweredModel]:
        contributions: dict[str, float] = {}
        for calibration, held_out in self.folds:
            settings = replace(self.settings, bits=bits, weight_bits=weight_bits)
            lowered = quantize(self.float_model, calibration, settings)
            shares = layer_errors(lowered, held_out).contributions.max(1) / len(self.folds)
            for layer, share in zip(lowered.layers, shares):
                contributions[layer.name] = contributions.get(layer.name, 1e-30) + share
        return contributions, lowered


def with_widths(settings: Settings, rules: tuple[LayerRule, ...]) -> Settings:
    """The user's own rules come last, so they win."""
    return replace(settings, bits=WIDE, weight_bits=WIDE, rules=rules + settings.rules)


def search_widths(
    float_model: Model, samples: Sequence[Array], settings: Settings, target: float
) -> WidthChoice:
    state = _WidthSearch(float_model, samples, settings)
    with working("Choosing widths", _ROUNDS + 3) as advance:
        best = state.attempt({})
        if best.sqnr_db < target:
            shares = state.probe(WIDE, WIDE)[0]
            worst = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
            culprits = ", ".join(
                f"{name!r} ({shares[name] / sum(shares.values()):.0%})" for name in worst
            )
            raise TargetError(
                f"--min-sqnr {target:g} cannot be met: 16 bits reach {best.sqnr_db:.1f} dB. "
                f"Most of the error arises in {culprits or 'the formats of the model'}. Ask for "
                "less, or calibrate on more samples."
            )
        activations, lowered = state.probe(_PROBE_BITS, WIDE)
        weights, _ = state.probe(WIDE, _PROBE_BITS)
        advance(3)
        contributions = {}
        for layer in lowered.layers:
            if layer.format.bits < WIDE and not settings.chosen(layer.onnx_names, "bits"):
                contributions[layer.name, "bits"] = activations[layer.name]
            if layer.weight_bits and not settings.chosen(layer.onnx_names, "weight_bits"):
                contributions[layer.name, "weight_bits"] = weights.get(layer.name, 1e-30)
        best = replace(best, rules=_rules(dict.fromkeys(contributions, WIDE)))
        cost = _cost_model(lowered)
        aim = target
        tried = set()
        for turn in range(3 * _ROUNDS):
            choice = state.attempt(_allocate(contributions, cost, 10 ** (-aim / 10)))
            advance(1)
            reached = choice.sqnr_db >= target
            excess = choice.sqnr_db - target
            if reached and choice.cost <= best.cost:
                best = choice
            tried.add(reached)
            if 0 <= excess < 0.4 or (turn + 1 >= _ROUNDS and True in tried):
                break
            aim -= float(np.clip(excess - 0.2, -6, 6)) * (0.6 if len(tried) == 2 else 1)
    return best
