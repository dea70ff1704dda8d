"""The state of a reloadable lowering, and its formats: calibrated scales on fixed ranges."""

from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.ops.floating import ExactConv, Rounding
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.formats.propagation import propagate_needs
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.forms import Form, Layout
from hwexport.quantizer.reloadable.rescale import loaded_rescale

_MAX_COVER = 16
"""An output gives up at most this factor of its resolution to hold its whole known range."""


def spanning(lo: Array, hi: Array, bits: int, centered: bool, unsigned: bool = False) -> Format:
    """A format for the values `lo` to `hi`, whose codes depend only on the other arguments."""
    top = (1 << bits) - 1
    if unsigned:
        return Format.of(np.where(hi > 0, hi, hi - lo) / top, 0, 0, top)
    if centered:
        return Format.of(np.maximum(-lo, hi) / (top // 2), 0, -(top + 1) // 2, top // 2)
    scale = (hi - lo) / top
    return Format.of(scale, np.rint(-lo / scale), 0, top)


class ReloadableContext(LoweringContext):
    snaps_weight_steps = False

    def __init__(self, chooser: FormatChooser) -> None:
        super().__init__(chooser, propagate_needs(chooser))
        self.known: dict[Value, Form] = {}
        self._stored: dict[tuple[Value, Need, int], Form] = {}

    def define(self, x: Value, form: Form) -> None:
        self.known[x] = form
        self.forms[x] = form.linear

    def add_stored_input(self, x: Value, term: Term, layout: Layout | None, codes: Array) -> None:
        self.add_input(x, term, codes)
        self.define(x, Form(term.linear(), layout))

    def calibrated_range(self, x: Value, need: Need, bits: int) -> tuple[Array, Array]:
        to = self.chooser.calibrated(x, need, bits)
        lo = to.real(to.lo)
        hi = to.real(to.hi)
        cover = self.chooser.requirement(x, need).cover
        if cover and np.all(cover[1] - cover[0] <= _MAX_COVER * (hi - lo)):
            return np.minimum(lo, cover[0]), np.maximum(hi, cover[1])
        return lo, hi

    def format(
        self, x: Value, need: Need, bits: int = 0, relu_limit: Array | None = None
    ) -> tuple[Format, Layout]:
        """After a ReLU that ends at `relu_limit`, the format's saturation does the clamping."""
        if forced := self.chooser.forced_format(x):
            return forced, Layout(centered=not forced.zero.any())
        bits = bits or self.chooser.nominal_bits(x, need)
        layout = Layout.allowed_by(need)
        lo, hi = self.calibrated_range(x, need, bits)
        if relu_limit is None:
            return spanning(lo, hi, bits, layout.centered), layout
        hi = np.minimum(np.where(hi > 0, hi, hi - lo), relu_limit)
        return spanning(lo, hi, bits, True, unsigned=True), replace(layout, centered=True)

    def weight_bits(self, node: Node, end: Value) -> int:
        """The model's own weights are taken for bytes, however narrow the activations are."""
        usual = super().weight_bits(node, end)
        is_own = isinstance(node.op, ExactConv) and not self.chooser.given_weight_bits(end)
        return max(usual, 8) if is_own else usual

    def rounding(self, x: Value) -> Rounding:
        return self.settings.chosen(self.chooser.layers.names[x], "rounding") or "up"

    def stored(self, x: Value, need: Need, bits: int = 0) -> Form:
        """`x` as codes that meet `need`, of `bits` bits or else of its nominal width."""
        need = replace(need, step=np.inf)
        bits = bits or self.chooser.nominal_bits(x, need)
        form = self.known[x]
        forced = self.chooser.forced_format(x)
        if form.layout and form.layout.suits(need) and not (forced and x in self.graph.producers):
            own = form.term.value.bounds.bits
            if own <= bits or (form.term.exact and (need.wide or own <= 16)):
                return form
        if (x, need, bits) not in self._stored:
            outer = self.builder.origin
            self.builder.origin = self.chooser.layers.names[x]
            is_relu = form.clamp == "relu" and not forced
            to, layout = self.format(x, need, bits, form.linear.hi if is_relu else None)
            value = loaded_rescale(self.builder, form, to, self.rounding(x), None, is_relu)
            term = Term(value, to.scale, to.zero)
            self.note_rounding(x, term, to)
            self._stored[x, need, bits] = Form.stored(term, layout)
            self.builder.origin = outer
        return self._stored[x, need, bits]

    def term(self, x: Value, need: Need) -> Term:
        return self.stored(x, need).term

    def factor(self, node: Node, index: int) -> Term:
        """An operand with no zero point."""
        x = node.inputs[index]
        return self.term(x, replace(self.needs.operands[node, x], centered=True))
