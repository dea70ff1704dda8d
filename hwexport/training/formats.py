"""The formats of the tensors that training changes.

Each is symmetric, and has headroom above its calibrated range. Its scale is a power of two, so
that a rescale is a shift. The factors of a product are as wide as a 32-bit sum allows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.floating import Arithmetic, Clip, Softmax
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.pointwise import Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.statistics import Calibration, Statistics
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.layers import LayerStructure, find_layers, is_add, mask_entries
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.formats.outputs import OutputRequirements
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.settings import WIDE, Settings
from hwexport.training.backward import StepGraph, dependents

_MAX_SUM = 0.9 * 2**31
"""The rest of a word is for a bias, and for rounding."""
_MIN_FACTOR_BITS = 10
"""A sum that is too long for factors of this width gets more than 32 bits."""
_SCORE_BITS = 24
"""An error can be far smaller than the two numbers whose difference it is."""
_LABEL_HEADROOM = 12
_LOGIT_RANGE = 64.0
_GROWN_RANGE = 48.0
"""Training seldom takes a small activation further."""
_LEAST_GROWTH = 4
_LOSS_BITS = 32
_LOSS_HEADROOM = 128
"""These hold for the tensors that only the reported loss reads."""


@dataclass(frozen=True, eq=False)
class HeadroomChooser(FormatChooser):
    widths: Mapping[Value, int] = field(default_factory=dict)
    """The tensors whose formats are chosen here: those that move, and the factors beside them."""
    moving: frozenset[Value] = frozenset()
    """The tensors that depend on trained weights or on labels."""
    factors: frozenset[Value] = frozenset()
    """The tensors whose elements are multiplied, and summed."""
    least_ranges: Mapping[Value, float] = field(default_factory=dict)

    def headroom(self, x: Value) -> float:
        """2.5 at 11 bits and 8 at 16. Rounding the scale up adds a factor of 1 to 2."""
        return 2 ** ((min(self.widths[x], WIDE) - 7) / 3) if x in self.moving else 1.25

    def statistics(self, x: Value) -> Statistics:
        """Those of a tensor that moves are widened, so tables get the headroom too."""
        stats = super().statistics(x)
        if x not in self.widths:
            return stats
        lo = float(stats.lo.min())
        hi = float(stats.hi.max())
        room = self.headroom(x)
        if x in self.layers.masked and mask_entries(stats.rows).any():  # a mask does not grow
            ordinary = np.abs(stats.rows[~mask_entries(stats.rows)]).max()
            return replace(stats, hi=np.full_like(stats.hi, max(room * ordinary, hi)))
        peak = max(room * max(-lo, hi), self.least_ranges.get(x, 0)) or 1
        least, greatest = _limits(self.graph, x)
        lo = max(-peak if lo < 0 else lo / room**2, least)
        hi = min(peak, greatest)
        return replace(stats, lo=np.full_like(stats.lo, lo), hi=np.full_like(stats.hi, hi))

    def for_body(self, scan: Node) -> FormatChooser:
        """The tensors in a loop that moves have 16 bits, with the headroom of that width."""
        if scan.outputs[0] not in self.moving:
            return super().for_body(scan)
        weight_bits = self.settings.weight_bits or self.settings.bits
        wide = replace(self.settings, bits=WIDE, weight_bits=weight_bits)
        return FormatChooser.for_body(replace(self, settings=wide), scan)

    def nominal_bits(self, x: Value, need: Need | None = None) -> int:
        return self.widths.get(x) or super().nominal_bits(x, need)

    def required_bits(self, x: Value, need: Need) -> int:
        return self.widths[x] if x in self.factors else super().required_bits(x, need)

    def format(self, x: Value, need: Need, bits: int | None = None) -> Format:
        if x not in self.widths or self.forced_format(x):
            return super().format(x, need, bits)
        return self.calibrated(x, need, bits or self.required_bits(x, need))

    def calibrated(self, x: Value, need: Need, bits: int) -> Format:
        if x not in self.widths:
            return super().calibrated(x, need, bits)
        stats = self.statistics(x)
        top = (1 << bits - 1) - 1
        peak = max(-stats.lo.min(), stats.hi.max(), 1e-30)
        return Format.of(2.0 ** math.ceil(math.log2(peak / (top - 1))), 0, -top, top)


def _limits(graph: Graph, x: Value) -> tuple[float, float]:
    """An interval that `x` cannot leave, whatever the weights are."""
    op = node.op if (node := graph.producers.get(x)) else None
    if isinstance(op, Softmax):
        return (-np.inf, 0) if op.log else (0, 1)
    return (op.lo.min(), op.hi.max()) if isinstance(op, Clip) else (-np.inf, np.inf)


def _terms(graph: Graph, node: Node) -> int:
    """How many of a node's products are summed. Zero if it multiplies no two tensors."""
    if isinstance(node.op, MatMul):
        return node.inputs[0].channels
    if not (isinstance(node.op, Arithmetic) and node.op.kind == "multiply"):
        return 0
    count = 1
    while (user := graph.sole_consumer(node.output)) and isinstance(user.op, Reshape | Reduce):
        count *= user.inputs[0].size // user.output.size
        node = user
    return count


def _copies_elements(node: Node) -> bool:
    is_max = isinstance(node.op, Pool | Reduce) and node.op.kind == "max"
    return node.op.has(Trait.MOVEMENT) or is_max or isinstance(node.op, Select)


def _factor_widths(graph: Graph, moving: set[Value], settings: Settings) -> dict[Value, int]:
    """A factor is rounded before it is copied, as into the patches of a convolution."""
    least = max(_MIN_FACTOR_BITS, settings.bits)
    widths: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        wanted: list[tuple[Value, int]] = []
        if y in widths and _copies_elements(node):
            wanted = [(x, widths[y]) for x in node.inputs[isinstance(node.op, Select) :]]
        elif y in moving and isinstance(node.op, Conv):
            weight_bits = settings.weight_bits or settings.bits
            room = _MAX_SUM / node.op.weights[0].size / 2 ** (weight_bits - 1)
            wanted = [(node.inputs[0], int(room).bit_length())]
        elif y in moving and (terms := _terms(graph, node)):
            total = int(_MAX_SUM / terms).bit_length() + 1
            a, b = node.inputs
            first = min(widths.get(a, WIDE), max((total + 1) // 2, total - widths.get(b, WIDE)))
            wanted = [(a, first), (b, total - first)]
        for x, bits in wanted:
            widths[x] = min(widths.get(x, WIDE), max(bits, least))
    return widths


def _bias_ranges(step: StepGraph, calibration: Calibration) -> dict[Value, float]:
    """A bias may have to grow to the size of what it is added to."""
    graph = step.model.graph
    ranges = {}
    for w in step.weight_values:
        x = w
        while (users := graph.consumers[x]) and users[0].op.has(Trait.MOVEMENT):
            x = users[0].output
        if users and is_add(users[0]):
            stats = calibration[users[0].output]
            ranges[w] = 2 * float(max(-stats.lo.min(), stats.hi.max()))
    return ranges


def _grown_ranges(
    step: StepGraph, calibration: Calibration, widths: Mapping[Value, int], growth: float
) -> dict[Value, float]:
    """The activations of an untrained classifier fade from layer to layer, and then grow back.

    Each gets room for its share of the logits' `growth`, while its changes still span two codes.
    """
    if growth < _LEAST_GROWTH:
        return {}
    graph = step.forward.graph
    from_data = dependents(graph, graph.inputs[: step.input_count])
    ranges = {}
    for x in from_data & dependents(graph, step.weight_values):
        stats = calibration[x]
        grown = 4 * math.sqrt(growth) * max(-stats.lo.min(), stats.hi.max())
        resolved = stats.rows.std(0).mean() * 2.0 ** (widths[x] - 2)
        ranges[x] = float(min(grown, resolved, _GROWN_RANGE))
    return ranges


def _reshaped_from(graph: Graph, x: Value) -> list[Value]:
    node = graph.producers[x]
    return [x, *_reshaped_from(graph, node.inputs[0])] if isinstance(node.op, Reshape) else [x]


def _layers(step: StepGraph, calibration: Calibration) -> LayerStructure:
    """Weights are inputs here, but a layer is not named after its bias."""
    layers = find_layers(step.model, calibration.samples)
    names = {
        x: tuple(name for name in own if name not in step.weights) or own
        for x, own in layers.names.items()
    }
    return replace(layers, names=names)


def step_chooser(
    step: StepGraph, calibration: Calibration, settings: Settings, growth: float
) -> HeadroomChooser:
    graph = step.model.graph
    moving = dependents(graph, graph.inputs[step.input_count :])
    forward = step.forward
    factors = _factor_widths(graph, moving, settings)
    backward = set(graph.values).difference(forward.graph.values)
    widths = dict.fromkeys(moving | backward, WIDE) | factors
    ranges = _grown_ranges(step, calibration, widths, growth) | _bias_ranges(step, calibration)
    count = len(graph.inputs) - 1
    for x in set(step.part([step.loss], count).values) - {*step.part([step.error], count).values}:
        if x in moving and x not in graph.inputs:
            stats = calibration[x]
            ranges[x] = _LOSS_HEADROOM * float(max(-stats.lo.min(), stats.hi.max()))
            widths[x] = _LOSS_BITS
    if step.classes:
        ranges[step.scores] = _LOGIT_RANGE
    else:
        errors = _reshaped_from(graph, step.error)
        widths |= dict.fromkeys((step.scores, step.labels, *errors), _SCORE_BITS)
        peak = float(np.abs(calibration.samples[-2]).max())
        ranges |= dict.fromkeys((step.scores, step.labels), _LABEL_HEADROOM * peak)
        ranges |= dict.fromkeys(errors, 4 * _LABEL_HEADROOM * peak)
    own = Calibration(forward.graph, calibration.samples[:-2], calibration.from_user)
    return HeadroomChooser(
        calibration,
        settings,
        _layers(step, calibration),
        OutputRequirements(forward, own),
        widths=widths,
        moving=frozenset(moving),
        factors=frozenset(factors),
        least_ranges=ranges,
    )
