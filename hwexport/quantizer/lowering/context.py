"""The mutable state of one lowering, which no code outside this package sees.

It holds the integer graph so far, and each float tensor's form: a `Linear` expression in integer
tensors. A form is rounded to a single integer tensor, a `Term`, only when a reader needs that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import is_per_channel, is_uniform
from hwexport.ir.graph import Array, Builder, Node, Value, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.floating import Rounding
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.traits import Trait
from hwexport.quantizer.formats.chooser import MAX_EXACT_BITS, MAX_FINE_BITS, FormatChooser
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.formats.propagation import GraphNeeds
from hwexport.quantizer.lowering.grids import common_grid
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import rescale
from hwexport.quantizer.lowering.tables import DEFAULT_TOLERANCE, TableTolerance
from hwexport.quantizer.number_format import Format, is_whole
from hwexport.quantizer.settings import WIDE

EXACT_PRECISION = 24
"""The significant bits of a multiplier for one of the model's own scales, as in a float32."""


class LoweringContext:
    snaps_weight_steps = True
    """Whether weights get steps for which the rescale after them needs a short multiplier."""
    fits_weights = True
    """Whether rounded weights may be fitted to the user's samples."""

    def __init__(
        self,
        chooser: FormatChooser,
        needs: GraphNeeds,
        table_tolerance: TableTolerance = DEFAULT_TOLERANCE,
    ) -> None:
        self.chooser = chooser
        self.needs = needs
        self.table_tolerance = table_tolerance
        self.graph = chooser.graph
        self.calibration = chooser.calibration
        self.settings = chooser.settings
        self.builder = Builder(integer=True)
        self.forms: dict[Value, Linear] = {}
        """Each float tensor lowered so far, as an expression in integer tensors."""
        self.rounded: dict[Value, tuple[Term | None, Format]] = {}
        """The float tensors that we rounded, each with the narrowest format that it got."""
        self.float_layers: dict[Node, tuple[int, Value]] = {}
        """For each node whose weights we rounded: their width, and the tensor ending its layer."""
        self._traces: dict[Value, Array] = {}
        self._terms: dict[tuple[Value, Need], Term] = {}

    def add_input(self, x: Value, term: Term, codes: Array) -> None:
        """`codes` are the input's values on the samples that weights are fitted to."""
        self.forms[x] = term.linear()
        self._traces[term.value] = codes.astype(term.value.bounds.dtype)

    def weight_bits(self, node: Node, end: Value) -> int:
        """The width that the weights of `node` are rounded to. Its layer ends in `end`."""
        return self.chooser.weight_bits(end)

    def operand(self, node: Node, index: int = 0) -> Term:
        """An operand of `node` as one integer tensor, in the format that the node needs."""
        x = node.inputs[index]
        return self.term(x, self.needs.operands[node, x])

    def term(self, x: Value, need: Need) -> Term:
        """A float tensor as one integer tensor that meets `need`, rounded here if necessary."""
        if (x, need) not in self._terms:
            outer = self.builder.origin
            self.builder.origin = self.chooser.layers.names[x]
            term = self.forms[x].as_term()
            if term is None or not self._meets(term, x, need):
                (term,) = self.in_one_format([self.forms[x]], x, need)
            if x not in self.rounded and any(end is x for _, end in self.float_layers.values()):
                self.note_rounding(x, term, term.format)  # the sums fit, but the weights changed
            self._terms[x, need] = term
            self.builder.origin = outer
        return self._terms[x, need]

    def _meets(self, term: Term, x: Value, need: Need) -> bool:
        """Whether `term` already meets `need`, so that no rescale is necessary."""
        if forced := self.chooser.forced_format(x):
            bounds = term.value.bounds
            same_grid = np.all(term.scale == forced.scale) and np.all(term.zero == forced.zero)
            return bool(same_grid and forced.lo <= bounds.min and bounds.max <= forced.hi)
        has_allowed_scales = is_per_channel if need.per_channel else is_uniform
        can_pad = is_uniform(term.zero) and (term.exact or is_whole(term.zero).all())
        if (
            self.settings.power_of_two
            and not term.exact
            and not _is_fixed_point(term.scale, term.zero)
        ):
            return False
        return (
            has_allowed_scales(term.scale, term.zero)
            and bool(can_pad or not need.padded)
            and self._may_keep(x, need, term.value.bounds.bits, term.exact, term.scale)
        )

    def _may_keep(self, x: Value, need: Need, bits: int, exact: bool, scale: Array) -> bool:
        """Whether `x` may stay on a grid of `bits` bits without being rounded."""
        if exact:
            return bits <= (64 if is_whole(scale).all() and scale.min() > 0.5 else MAX_EXACT_BITS)
        if need.wide and self.is_from_ports(self.forms.get(x)) and bits <= MAX_EXACT_BITS:
            return True  # a comparison may follow
        if self._is_moved_spectrum(x):
            return True  # it was rounded before the move, perhaps to a widened format
        return (
            bits <= self.chooser.required_bits(x, need) or bits <= self.chooser.format(x, need).bits
        )

    def _is_moved_spectrum(self, x: Value) -> bool:
        node = self.graph.producers.get(x)
        is_moved = bool(node and node.op.has(Trait.MOVEMENT) and len(node.inputs) == 1)
        return (
            is_moved and x in self.chooser.layers.spectra and not self.chooser.has_forced_width(x)
        )

    def is_from_ports(self, form: Linear | None) -> bool:
        """Whether a form comes from the input ports with no rounding on the way."""
        pending = [term.value for term in form.terms] if form else []
        seen = set()
        while pending:
            if (node := self.builder.producers.get(pending.pop())) and node not in seen:
                op = node.op
                if not (op.has(Trait.MOVEMENT) or (isinstance(op, Rescale) and not op.shift.any())):
                    return False
                seen.add(node)
                pending += node.inputs
        return form is not None

    def in_one_format(self, parts: Sequence[Linear], x: Value, need: Need) -> list[Term]:
        """Put `parts` in one format that suits `x`, whose values all come from them.

        The format is a grid that holds them exactly, else one for their proved range, else a
        calibrated one. A part with fewer channels than `x` is the next slice of its channels.
        """
        exact = all(part.exact for part in parts)
        grid = None if self.chooser.forced_format(x) else common_grid(parts)
        if grid and self._may_keep(x, need, grid.bits, exact, grid.scale):
            allowed = _is_fixed_point(grid.scale, grid.zero) or not self.settings.power_of_two
            if exact or (allowed and (is_whole(grid.zero) or not need.padded)):
                return [replace(self.on_grid(part, grid), exact=exact) for part in parts]
        if (
            exact
            and not self.chooser.forced_format(x)
            and (proved := self._proved_format(parts, x, need))
        ):
            return [self.in_format(part, proved) for part in parts]
        to = self.chooser.forced_format(x) or _limit_resolution(self.chooser.format(x, need), parts)
        if need.wide and not self.chooser.forced_format(x) and any(map(_is_exactly_whole, parts)):
            to = _with_whole_numbers(to)
        mode: Rounding = self.settings.chosen(self.chooser.layers.names[x], "rounding") or "up"
        terms = []
        start = 0
        for part in parts:
            width = part.shape[-1] if part.shape else 1
            own = to.channels(slice(start, start + width)) if width < x.channels else to
            terms.append(Term(rescale(self.builder, part, own, mode), to.scale, to.zero))
            start += width
        self.note_rounding(x, terms[0] if len(parts) == 1 else None, to)
        return terms

    def in_format(self, x: Linear, to: Format) -> Term:
        return Term(rescale(self.builder, x, to), to.scale, to.zero)

    def on_grid(self, x: Linear, grid: Format) -> Term:
        """`x` in a format that holds all its values, so that no error is added."""
        return Term(rescale(self.builder, x, grid, precision=40), grid.scale, grid.zero, x.exact)

    def note_rounding(self, x: Value, term: Term | None, to: Format) -> None:
        """Record that `x` was rounded. With no `term`, the final form of `x` stands for it."""
        if x not in self.rounded or to.bits < self.rounded[x][1].bits:
            self.rounded[x] = term, to

    def _proved_format(self, parts: Sequence[Linear], x: Value, need: Need) -> Format | None:
        """A format for the proved range of exact parts, so a quantized model needs no samples."""
        size = max(abs(end) for part in parts for end in part.range())
        widest = max((t.value.bounds.bits for part in parts for t in part.terms), default=0)
        if self.chooser.nominal_bits(x, need) < WIDE or not 0 < size < np.inf or widest > 28:
            return None
        bits = max(widest + 4, EXACT_PRECISION, int(4 * size / need.step).bit_length())
        if x in self.graph.outputs:  # each of its channels gets 16 bits, as far as a port allows
            ends = (np.maximum(*map(np.abs, part.unclamped_range())).ravel() for part in parts)
            reaches = np.concatenate(list(ends))
            spread = int(size / reaches.min(where=reaches > 0, initial=size)).bit_length()
            bits = max(bits, min(WIDE + spread, MAX_EXACT_BITS))
        top = (1 << min(bits, MAX_FINE_BITS) - 1) - 1
        return Format.of(2.0 ** np.ceil(np.log2(size / top)), 0, -top - 1, top)

    def centered(self, term: Term) -> Term:
        """The same tensor with a zero point of 0, as a factor of a product needs."""
        grid = common_grid([term.linear()], through_zero=True)
        if grid is None or grid.bits > term.value.bounds.bits + 8:
            # An exact tensor can have a huge step, as a flag does, so it is refined to 16 bits.
            extra = WIDE - np.frexp(term.reach.max())[1] if term.exact else 0
            if term.exact and term.value.bounds.bits > WIDE:  # it seldom uses its whole range
                extra = 10
            grid = Format.of(term.scale / 2.0 ** max(extra, 4), 0, -(1 << 62), 1 << 62)
            term = replace(term, exact=False)
        return self.on_grid(term.linear(), grid)

    def trace(self, value: Value) -> Array:
        """The codes of `value` on the samples that weights are fitted to. Results are cached."""
        if value not in self._traces:
            part = between(self.builder.producers, self._traces, [value])
            codes = np.empty((self.calibration.fit_count, *value.shape), value.bounds.dtype)
            for batch in chunks(part, len(codes)):
                codes[batch] = run(part, [self._traces[x][batch] for x in part.inputs])[0]
            self._traces[value] = codes
        return self._traces[value]


def _limit_resolution(to: Format, parts: Sequence[Linear]) -> Format:
    """Limit how fine `to` is. If terms cancel, calibration saw only float rounding noise."""
    steps = np.concatenate([[np.inf], *(np.abs(t.scale).ravel() for p in parts for t in p.terms)])
    least = steps[steps > 0].min() * 2.0 ** -(to.bits + 4)
    if all(part.terms for part in parts) and to.scale.min() < least < np.inf:
        scale = np.maximum(to.scale, 2.0 ** math.ceil(math.log2(least)))
        nearest = np.clip(to.zero, to.lo, to.hi)  # this code keeps its value
        zero = nearest + np.rint((to.zero - nearest) * to.scale / scale)
        return Format.of(scale, zero, to.lo, to.hi)
    return to


def _is_exactly_whole(x: Linear) -> bool:
    return bool(x.terms) and x.exact and x.holds_whole_numbers


def _with_whole_numbers(to: Format) -> Format:
    """A slightly coarser format that holds whole numbers, such as a class beside a box, exactly."""
    fits = (to.scale < 1 / 2) & is_whole(to.zero) & (to.lo <= to.zero) & (to.zero <= to.hi)
    scale = np.where(fits & ~is_whole(1 / to.scale), 1 / np.floor(1 / to.scale), to.scale)
    return Format.of(scale, to.zero, to.lo, to.hi)


def _is_fixed_point(scale: Array, zero: Array) -> bool:
    """Whether this is a Qm.n format: a power-of-two scale and no zero point."""
    return bool(np.all(np.frexp(scale)[0] == 0.5) and not zero.any())
