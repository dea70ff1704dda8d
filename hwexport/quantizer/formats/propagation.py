"""Propagates `Need`s backward through a float graph, from the outputs to the inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Arithmetic,
    Clip,
    ExactConv,
    FourierConv,
    Function,
    Map,
    Normalize,
    Round,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Constant, Lookup, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.ops.window import is_padded
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.functions import table_input_step
from hwexport.quantizer.formats.need import OUTPUT, Need
from hwexport.quantizer.formats.refusal import refusing
from hwexport.quantizer.settings import WIDE

OPERAND_RULES = Rules[Callable[[FormatChooser, Node, Need], Need | list[Need]]](
    "The choice of formats"
)
"""What each operator needs of its operands, or of each, given what is needed of its result."""

MAX_COORDINATE_BITS = 24
"""The widest box coordinates. An area times a threshold must fit in 64 bits."""
_STEPS_PER_SIDE = 1024


@dataclass(frozen=True)
class GraphNeeds:
    """A tensor has at most two integer forms: one for its 16-bit readers, one for the others."""

    operands: Mapping[tuple[Node, Value], Need]
    """The need of the form in which each node reads each operand."""
    finest: Mapping[Value, Need]
    """The need of each tensor's widest form."""


def propagate_needs(chooser: FormatChooser) -> GraphNeeds:
    graph = chooser.graph
    merged: dict[tuple[Value, bool], Need] = {}  # by tensor, and by whether the form is wide
    forms: dict[tuple[Node, Value], tuple[Value, bool]] = {}

    def request(x: Value, need: Need) -> tuple[Value, bool]:
        form = x, need.wide or chooser.nominal_bits(x) == WIDE
        merged[form] = merged.get(form, need) | need
        return form

    def finest(x: Value) -> Need:
        return merged.get((x, True)) or merged.get((x, False)) or Need()

    for y in graph.outputs:
        request(y, OUTPUT)
    for node in reversed(graph.nodes):
        with refusing(node.origin):
            need = OPERAND_RULES[node.op](chooser, node, finest(node.outputs[0]))
        for x, own in zip(node.inputs, need if isinstance(need, list) else repeat(need)):
            forms[node, x] = request(x, own)
    operands = {use: merged[form] for use, form in forms.items()}
    return GraphNeeds(operands, {x: finest(x) for x in graph.values})


@OPERAND_RULES.rule(ArgMax, Constant, Lookup, Round, Scan)
def _wide(chooser: FormatChooser, node: Node, result: Need) -> Need:
    return OUTPUT


@OPERAND_RULES.rule(Forest)
def _trees(chooser: FormatChooser, node: Node, result: Need) -> Need:
    return Need(wide=True)


@OPERAND_RULES.rule(Conv, ExactConv, FourierConv)
def _convolution(chooser: FormatChooser, node: Node, result: Need) -> Need:
    assert isinstance(node.op, Conv)
    return Need(per_channel=not isinstance(node.op, ExactConv), padded=is_padded(node.op.window))


@OPERAND_RULES.rule(Affine, Clip)
def _linear(chooser: FormatChooser, node: Node, result: Need) -> Need:
    gain = float(abs(node.op.scale).max()) if isinstance(node.op, Affine) else 1
    return Need(result.wide, extra=result.extra, step=result.step / (gain or 1))


@OPERAND_RULES.rule(Arithmetic)
def _arithmetic(chooser: FormatChooser, node: Node, result: Need) -> Need:
    assert isinstance(node.op, Arithmetic)
    if node.op.kind == "add":
        return Need(result.wide, extra=result.extra, step=result.step)
    if node.op.kind == "divide":
        return OUTPUT
    return Need(result.wide, per_channel=False, extra=result.extra)


def _is_one_hot(graph: Graph, x: Value) -> bool:
    """Whether `x` is one minus a distance that is clamped to 0..1, as an index's code is."""
    flipped = False
    while node := graph.producers.get(x):
        op = node.op
        if isinstance(op, Affine) and not flipped:
            flipped = True
        elif not (op.has(Trait.MOVEMENT) and len(node.inputs) == 1):
            return flipped and isinstance(op, Clip) and not op.lo.any() and bool(np.all(op.hi == 1))
        x = node.inputs[0]
    return False


@OPERAND_RULES.rule(MatMul)
def _matmul(chooser: FormatChooser, node: Node, result: Need) -> Need:
    wide = result.wide and _is_one_hot(chooser.graph, node.inputs[0])  # a gather keeps its width
    return Need(wide, per_channel=False, padded=True, centered=True)


@OPERAND_RULES.rule(Suppress)
def _suppression(chooser: FormatChooser, node: Node, result: Need) -> list[Need]:
    """A box must be resolved even where it lies far out, as when each class has an offset."""
    corners = chooser.statistics(node.inputs[0]).rows
    sides = np.abs(corners[:, 2:] - corners[:, :2])
    if not sides.any():
        return [OUTPUT] * 3
    finest = np.abs(corners).max() / 2.0 ** (MAX_COORDINATE_BITS - 4)
    step = max(np.median(sides[sides > 0]) / _STEPS_PER_SIDE, finest)
    return [replace(OUTPUT, step=float(step)), OUTPUT, OUTPUT]


@OPERAND_RULES.rule(Softmax)
def _softmax(chooser: FormatChooser, node: Node, result: Need) -> Need:
    return replace(OUTPUT, step=chooser.settings.softmax_step)


def _sums_blocks(graph: Graph, node: Node) -> bool:
    """Whether `node` adds up the groups of a dense layer, as weights with a scale by block need."""
    if not (isinstance(node.op, Reduce) and node.op.kind == "sum"):
        return False
    source = graph.producers.get(node.inputs[0])
    while source and isinstance(source.op, Affine | Reshape | Transpose):
        source = graph.producers.get(source.inputs[0])
    op = source.op if source else None
    return isinstance(op, ExactConv) and op.groups > 1 and not op.window


@OPERAND_RULES.rule(Trait.MOVEMENT, Pool, Reduce)
def _same_scale(chooser: FormatChooser, node: Node, result: Need) -> Need:
    op = node.op
    if _sums_blocks(chooser.graph, node):  # the layer should be rounded once, after the sum
        result = replace(result, wide=True)
    sums_padding = isinstance(op, Pool) and op.kind == "sum" and is_padded(op.window)
    per_channel = result.per_channel and keeps_channels(node)
    if isinstance(op, Take | Concat):  # each channel's scale moves with the channel
        per_channel = result.per_channel or isinstance(op, Concat) or node.output.channels == 1
    return replace(result, per_channel=per_channel, padded=result.padded or sums_padding)


@OPERAND_RULES.rule(Map)
def _table(chooser: FormatChooser, node: Node, result: Need) -> Need:
    assert isinstance(node.op, Map)
    step = table_input_step(chooser, node, result)
    wide = any(isinstance(inner.op, Function) and inner.op.wide for inner in node.op.body.nodes)
    return Need(result.wide or wide, per_channel=False, extra=2, step=step)


@OPERAND_RULES.rule(Normalize)
def _normalization(chooser: FormatChooser, node: Node, result: Need) -> Need:
    assert isinstance(node.op, Normalize)
    within_channels = node.op.center and node.op.axis < len(node.output.shape) - 1
    return Need(result.wide, per_channel=within_channels, extra=4)


@OPERAND_RULES.rule(Select)
def _select(chooser: FormatChooser, node: Node, result: Need) -> Need:
    return Need(result.wide, per_channel=False, step=result.step)
