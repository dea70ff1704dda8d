"""Lowers the float graph of a step, and adds each gradient to the sum of its batch.

Errors shrink as training goes on. So each sample's error is shifted to fill its format before the
backward pass, and its gradients are shifted back as they are summed: dynamic loss scaling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Node, Value
from hwexport.ir.model import Port
from hwexport.ir.ops.floating import Affine, Clip
from hwexport.ir.ops.movement import Reshape, reshape
from hwexport.ir.ops.pointwise import MAX_SHIFT, Binary, BitLength
from hwexport.ir.ops.reductions import Reduce
from hwexport.ir.traits import Trait
from hwexport.progress import working
from hwexport.quantizer.formats.layers import is_add
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.formats.ports import InputFormat, given_format, input_format, own_format
from hwexport.quantizer.formats.propagation import propagate_needs
from hwexport.quantizer.formats.refusal import refusal
from hwexport.quantizer.formats.scans import scan_formats
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.graph import lower_input, with_format
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.operators import lower_node
from hwexport.quantizer.lowering.rescale import combine
from hwexport.quantizer.lowering.scans import lower_scan
from hwexport.quantizer.number_format import Format
from hwexport.training.backward import StepGraph
from hwexport.training.counting import saturation_count
from hwexport.training.formats import HeadroomChooser
from hwexport.training.scalars import ranged, shifted

MAX_SUM = 1 << 29
"""The limit of a batch's summed gradient. A sample's gradient can be added to it in one word."""
_PEAK_BITS = 17
"""The bits of a sample's largest calibrated gradient in that sum. The rest is for the batch."""
_ERROR_BITS = 24
_PORT_BITS = 32


@dataclass(frozen=True)
class GradientSum:
    before: Value
    after: Value
    scale: float


@dataclass(frozen=True)
class LoweredStep:
    context: LoweringContext
    inputs: list[tuple[Port, Value]]
    """The model's inputs, the weights and the labels."""
    outputs: list[tuple[Port, Value]]
    loss: tuple[Port, Value]
    saturated: Value
    sums: list[GradientSum]


class _StepLowering:
    def __init__(self, step: StepGraph, chooser: HeadroomChooser, error_size: float) -> None:
        self.step = step
        self.error_size = error_size
        self.scans = scan_formats(chooser, step.model.inputs)
        self.chooser = replace(chooser, fixed=self.scans.fixed)
        self.context = LoweringContext(self.chooser, propagate_needs(self.chooser))
        self.builder = self.context.builder

    def _input_format(self, port: Port, x: Value) -> InputFormat:
        chooser = self.chooser
        need = self.context.needs.finest[x]
        if x is self.step.labels and self.step.classes:
            return InputFormat(Format.of(1, 0, 0, self.step.classes - 1), exact=True)
        if x in chooser.moving:
            return InputFormat(chooser.calibrated(x, need, chooser.widths[x]))
        is_free = not (given_format(chooser, port, x) or own_format(chooser.graph, x))
        if x in chooser.factors and is_free:
            return InputFormat(chooser.format(x, need))
        return input_format(chooser, port, x, need)

    def _plain(self, y: Value, most_bits: int) -> Term:
        """`y` with one scale and no zero point: as it is if it can be, and otherwise rounded."""
        term = self.context.forms[y].as_term()
        if term is None or term.scale.ndim or term.zero.any():
            term = self.context.centered(self.context.term(y, OUTPUT))
        excess = max(term.value.bounds.bits - most_bits, 0)
        if not excess:
            return term
        value = combine(self.builder, [(term.value, 1)], 1 << excess >> 1, excess)
        return Term.of(value, term.scale * 2.0**excess)

    def _lower_seed(self) -> tuple[Value, float]:
        """Normalize the error. Returns n and s, for which the error is the seed times s * 2^n."""
        builder = self.builder
        seed = self.step.seed
        error = self._plain(self.step.error, _ERROR_BITS)
        builder.origin = ("loss",)
        flat = reshape(builder, error.value, (1, seed.size))
        sizes = builder.add(Binary("max"), flat, combine(builder, [(flat, -1)]))
        length = builder.add(BitLength(), builder.add(Reduce("max", 1), sizes))
        bits = self.chooser.widths[seed] - 1
        top = (1 << bits) - 1
        twice = shifted(builder, combine(builder, [(flat, 2 << bits)]), length)
        codes = combine(builder, [(twice, 1)], 1, 1, -top, top)
        self.context.forms[seed] = Term.of(reshape(builder, codes, seed.shape), 2.0**-bits).linear()
        return length, float(error.scale)

    def _summed(self, y: Value, length: Value, error_scale: float) -> GradientSum:
        """One code of the sum is 2^`place` codes of the gradient, for a `length` of zero."""
        builder = self.builder
        term = self._plain(y, 64)
        builder.origin = tuple(self.chooser.layers.names[y])
        stats = self.chooser.calibration[y]
        largest = max(-stats.lo.min(), stats.hi.max()) / float(term.scale)
        largest = largest or float(term.value.bounds.magnitude.max()) / 16 or 1
        place = math.ceil(math.log2(largest * self.error_size / error_scale)) - _PEAK_BITS
        longest = length.bounds.max
        lift = max(min(longest + 1 - place, _PORT_BITS - term.value.bounds.bits), 0)
        place = min(max(place, longest + 1 - lift), MAX_SHIFT - lift)
        amount = combine(builder, [(length, -1)], place + lift - 1)
        twice = shifted(builder, combine(builder, [(term.value, 1 << lift)]), amount)
        before = ranged(y.shape, -MAX_SUM, MAX_SUM)
        addend = combine(builder, [(twice, 1)], 1, 1)
        after = combine(builder, [(before, 1), (addend, 1)], lo=-MAX_SUM, hi=MAX_SUM)
        scale = float(term.scale) * error_scale * self.step.gain * 2.0**place
        return GradientSum(before, after, scale)

    def _output(self, port: Port, y: Value) -> tuple[Port, Value]:
        term = self.context.term(y, OUTPUT)
        if term.value.bounds.bits > _PORT_BITS and y in self.chooser.widths:
            to = self.chooser.calibrated(y, OUTPUT, _PORT_BITS)
            term = self.context.in_format(term.linear(), to)
        return with_format(port, term), term.value

    def _clamped(self, live: set[Value]) -> list[tuple[Value, int]]:
        """The activations, and the gradients that are factors. Others have more headroom."""
        step = self.step
        watched = {*step.forward.graph.values, *self.chooser.factors} & self.chooser.moving
        watched.difference_update(step.model.graph.inputs)
        found = {
            term.value: to.hi
            for x, (term, to) in self.context.rounded.items()
            if x in watched and term and term.value in live and to.lo == -to.hi
        }
        return list(found.items())

    def _reshaped(self, node: Node) -> Linear | None:
        """A layer's sums need no rounding for a reshape on the way to their bias and clamp."""
        graph = self.chooser.graph
        y = node.outputs[0]
        if not (isinstance(node.op, Reshape) and y in self.chooser.moving):
            return None
        (x,) = node.inputs
        form = self.context.forms[x]
        user = graph.sole_consumer(y)
        is_pointwise = user and (isinstance(user.op, Affine | Clip) or is_add(user))
        arrays = form.offset, form.lo, form.hi, *(a for t in form.terms for a in (t.scale, t.zero))
        is_whole = all(t.value.shape == x.shape for t in form.terms)
        keeps_channels = x.channels == y.channels and all(a.ndim <= 1 for a in arrays)
        if not (is_pointwise and graph.uses(x) == 1 and is_whole and keeps_channels):
            return None
        self.builder.origin = node.origin
        terms = (t.with_value(reshape(self.builder, t.value, y.shape)) for t in form.terms)
        return replace(form, shape=y.shape, terms=tuple(terms))

    def _lower_nodes(self, nodes: Sequence[Node]) -> None:
        context = self.context
        with working("Quantizing", len(nodes)) as advance:
            for node in nodes:
                if node.op.has(Trait.LOOP):
                    lower_scan(context, self.scans, node)
                elif form := self._reshaped(node):
                    context.forms[node.output] = form
                else:
                    lower_node(context, node)
                y = node.outputs[0]
                is_clamp = isinstance(node.op, Clip) and y in self.chooser.moving
                if is_clamp and not context.forms[y].exact:  # its gradient then reads no wide sums
                    context.forms[y] = context.term(y, context.needs.finest[y]).linear()
                advance(1)

    def run(self) -> LoweredStep:
        context = self.context
        step = self.step
        model = step.model
        graph = model.graph
        inputs = [
            lower_input(context, port, x, self._input_format(port, x), samples)
            for port, x, samples in zip(
                model.inputs[:-1], graph.inputs, context.calibration.samples
            )
        ]
        forward = step.part(graph.outputs[: -len(step.weights)], len(inputs)).nodes
        known = set(forward)
        self._lower_nodes(forward)
        exponent = self._lower_seed()
        context.fits_weights = False  # the calibration's seeds have other scales and other labels
        self._lower_nodes([node for node in graph.nodes if node not in known])
        count = step.output_count
        outputs = list(map(self._output, model.outputs[:count], graph.outputs))
        loss = self._output(Port("loss", "float32", (1,), (0,)), step.loss)
        sums = [self._summed(x.value, *exponent) for x in step.gradients]
        live = self.builder.finish((), [loss[1], *(x.after for x in sums)])
        scans = [node for node in live.nodes if node.op.has(Trait.LOOP)]
        saturated = saturation_count(self.builder, self._clamped(set(live.producers)), scans)
        return LoweredStep(context, inputs, outputs, loss, saturated, sums)


def lower_step(step: StepGraph, chooser: HeadroomChooser, error_size: float) -> LoweredStep:
    with np.errstate(all="ignore"):
        lowering = _StepLowering(step, chooser, error_size)
        try:
            return lowering.run()
        except IRError as error:
            raise refusal(error, lowering.builder.origin) from error
