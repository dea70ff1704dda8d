"""What the users of each real tensor ask of its integer form."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    Map,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.pointwise import Constant, Lookup, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.window import is_padded
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.quantizer.settings import WIDE, Settings


@dataclass(frozen=True)
class Need:
    wide: bool = False
    per_channel: bool = True
    """Each channel may have a scale of its own."""
    padded: bool = False
    """One code must stand for zero in all channels."""
    extra: int = 0
    """Bits beyond the layer's own."""
    step: float = math.inf
    """The coarsest step that will do. A softmax sees differences, however large its inputs."""
    centered: bool = False
    """It is a factor, which a zero point would make a bit wider."""

    def __or__(self, other: "Need") -> "Need":
        return Need(
            self.wide or other.wide,
            self.per_channel and other.per_channel,
            self.padded or other.padded,
            max(self.extra, other.extra),
            min(self.step, other.step),
            self.centered or other.centered,
        )


_MASK = 1000

OUTPUT = Need(wide=True, per_channel=False)


def is_add(node: Node) -> bool:
    return isinstance(node.op, Arithmetic) and node.op.kind == "add"


def is_rounded(graph: Graph, x: Value) -> bool:
    """Whether the model rounds or compares `x` before any weights have touched it."""
    pending = [x]
    seen = {x}
    while pending:
        for node in graph.consumers[pending.pop()]:
            if isinstance(node.op, Round):
                return True
            if (
                node.op.has(Trait.MOVEMENT) or isinstance(node.op, Affine | Clip | Arithmetic)
            ) and node.output not in seen:
                seen.add(node.output)
                pending.append(node.output)
    return False


def mask_entries(array: Array) -> Array:
    """Where an array holds a mask: huge negative values, with a wide gap up to all others."""
    least = array.min(where=np.isfinite(array), initial=0)
    masked = array <= least / 4
    has_gap = least <= -10 * _MASK and np.all(masked | (np.abs(array) < -least / 64))
    return np.asarray(masked & has_gap & ~masked.all())


def _masked(graph: Graph, samples: Sequence[Array]) -> set[Value]:
    """The tensors that may hold a mask's huge constant beside their own values."""
    found = {x for x, array in zip(graph.inputs, samples) if mask_entries(array[:256]).any()}
    for node in graph.nodes:
        op = node.op
        own = [op.data] if isinstance(op, Constant) else []
        own += op.arrays.values() if isinstance(op, Affine) else []
        passes = (
            op.has(Trait.MOVEMENT) or isinstance(op, Select | Affine | Clip | Pool)
        ) or is_add(node)
        passes |= isinstance(op, Softmax) and op.log
        huge = any(array.min() <= -_MASK or array.max() >= _MASK for array in own)
        if huge or (passes and found.intersection(node.inputs)):
            found.add(node.output)
    return found


class Demands:
    def __init__(self, model: Model, settings: Settings, samples: Sequence[Array]) -> None:
        self.graph = graph = model.graph
        self.settings = settings
        self.depth: dict[Value, int] = defaultdict(int)
        self.names: dict[Value, tuple[str, ...]] = {
            x: (port.name,) for port, x in zip(model.inputs, graph.inputs)
        }
        """The ONNX names by which a rule can reach a tensor: those of its whole layer."""
        self.summed: set[Value] = set()
        """Tensors that go into an addition as they are, with no rounding on the way."""
        self.masked = _masked(graph, samples)
        self.softmax_step = 2.0 ** -max(3 + settings.bits // 2, 6)
        self.sums = self._name_layers()
        """A layer's results before any clamp. They can have either sign, whatever was seen."""
        self._needs: dict[Value, dict[bool, Need]] = defaultdict(dict)
        self.table_steps: dict[Node, float] = {}

    def collect(self, resolution: Callable[[Node], float]) -> None:
        """`resolution` gives the step that a table's input needs, once its result's is known."""
        for x in self.graph.outputs:
            self._ask(x, OUTPUT)
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, Map):
                self.table_steps[node] = resolution(node)
            for x in node.inputs:
                self._ask(x, self._asked_by(node))

    def _name_layers(self) -> set[Value]:
        open_sums: set[Value] = set()  # what comes from a convolution and is not yet rounded
        clamped: set[Value] = set()
        for node in self.graph.nodes:
            op = node.op
            depth = max((self.depth[x] for x in node.inputs), default=0)
            self.depth.update(dict.fromkeys(node.outputs, depth))
            y = node.outputs[0]
            sources = []
            if isinstance(op, Conv):
                self.depth[y] += 1
                open_sums.add(y)
            elif is_add(node):
                # Two accumulators would both have to be stored; the earlier one is narrowed.
                private = [x for x in node.inputs if self.graph.uses(x) == 1 and x not in clamped]
                sums = sorted((x for x in private if x in open_sums), key=self.depth.__getitem__)
                sources = [x for x in private if x not in sums[:-1]]
                self.summed.update(sources)
                open_sums.update([y] if sums else [])
            elif isinstance(op, Affine | Clip):
                sources = list(node.inputs)
                open_sums.update([y] if sources[0] in open_sums else [])
                clamped.update([y] if isinstance(op, Clip) or sources[0] in clamped else [])
            elif (op.has(Trait.MOVEMENT) or isinstance(op, Pool | Reduce)) and not isinstance(
                op, Concat
            ):
                sources = list(node.inputs) if getattr(op, "kind", "max") == "max" else []
            inherited = (name for x in sources for name in self.names[x])
            names = tuple(dict.fromkeys((*inherited, *node.origin)))
            self.names.update(dict.fromkeys(node.outputs, names))
        return open_sums - clamped

    def _ask(self, x: Value, need: Need) -> None:
        key = self._is_wide(x, need)
        self._needs[x][key] = self._needs[x].get(key, need) | need

    def _is_wide(self, x: Value, need: Need) -> bool:
        return need.wide or self.bits(x, Need()) == WIDE

    def _asked_by(self, node: Node) -> Need:
        return OPERAND_RULES[node.op](self, node)

    def finest(self, x: Value) -> Need:
        return self._needs[x].get(True) or self._needs[x][False]

    def of(self, node: Node, x: Value) -> Need:
        """The form in which `node` reads `x`. Readers of one width share one form."""
        return self._needs[x][self._is_wide(x, self._asked_by(node))]

    def bits(self, x: Value, need: Need) -> int:
        chosen: int | None = self.settings.chosen(self.names[x], "bits")
        if need.wide:
            return WIDE
        return min((chosen or self.settings.bits) + need.extra, WIDE)

    def weight_bits(self, names: tuple[str, ...]) -> int:
        settings = self.settings
        return int(settings.chosen(names, "weight_bits") or settings.weight_bits or settings.bits)


OPERAND_RULES = Rules[Callable[[Demands, Node], Need]]("The choice of formats")
"""What each operator needs of its operands, given what is needed of its result."""


@OPERAND_RULES.rule(ArgMax, Constant, Lookup, Round, Scan)
def _wide(demands: Demands, node: Node) -> Need:
    return OUTPUT


@OPERAND_RULES.rule(Conv, ExactConv)
def _convolution(demands: Demands, node: Node) -> Need:
    assert isinstance(node.op, Conv)
    return Need(per_channel=not isinstance(node.op, ExactConv), padded=is_padded(node.op.window))


@OPERAND_RULES.rule(Affine, Clip)
def _linear(demands: Demands, node: Node) -> Need:
    result = demands.finest(node.output)
    gain = float(abs(node.op.scale).max()) if isinstance(node.op, Affine) else 1
    return Need(result.wide, extra=result.extra, step=result.step / (gain or 1))


@OPERAND_RULES.rule(Arithmetic)
def _arithmetic(demands: Demands, node: Node) -> Need:
    assert isinstance(node.op, Arithmetic)
    if node.op.kind == "add":
        return _linear(demands, node)
    if node.op.kind == "divide":
        return OUTPUT
    result = demands.finest(node.output)
    return Need(result.wide, per_channel=False, extra=result.extra)


@OPERAND_RULES.rule(MatMul)
def _matmul(demands: Demands, node: Node) -> Need:
    return Need(per_channel=False, padded=True, centered=True)


@OPERAND_RULES.rule(Softmax)
def _softmax(demands: Demands, node: Node) -> Need:
    return replace(OUTPUT, step=demands.softmax_step)


@OPERAND_RULES.rule(Trait.MOVEMENT, Pool, Reduce)
def _keeping_the_scale(demands: Demands, node: Node) -> Need:
    op = node.op
    result = demands.finest(node.output)
    summing = isinstance(op, Pool) and op.kind == "sum" and is_padded(op.window)
    per_channel = result.per_channel and keeps_channels(node)
    if isinstance(op, Take | Concat):  # a channel takes its scale along
        per_channel = result.per_channel or isinstance(op, Concat) or node.output.channels == 1
    return replace(result, per_channel=per_channel, padded=result.padded or summing)


@OPERAND_RULES.rule(Map)
def _table(demands: Demands, node: Node) -> Need:
    wide = demands.finest(node.output).wide
    return Need(wide, per_channel=False, extra=2, step=demands.table_steps[node])


@OPERAND_RULES.rule(Normalize)
def _normalization(demands: Demands, node: Node) -> Need:
    assert isinstance(node.op, Normalize)
    apart = node.op.center and node.op.axis < len(node.output.shape) - 1
    return Need(demands.finest(node.output).wide, per_channel=apart, extra=4)


@OPERAND_RULES.rule(Select)
def _select(demands: Demands, node: Node) -> Need:
    result = demands.finest(node.output)
    return Need(result.wide, per_channel=False, step=result.step)
