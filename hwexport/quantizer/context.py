"""The state of one quantization: the integer graph so far, and each real tensor's form in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hwexport.ir.arrays import is_per_channel, is_uniform
from hwexport.ir.bounds import IRError
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Builder, Node, Value, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Clip, Rounding, Softmax
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration import Calibration
from hwexport.quantizer.demands import Demands, Need, is_add
from hwexport.quantizer.grids import common_grid
from hwexport.quantizer.linear import Format, Linear, Term, is_whole
from hwexport.quantizer.ranges import bits_under_mask, choose_format, eased, stretched
from hwexport.quantizer.requirements import OutputRequirements, Requirement
from hwexport.quantizer.rescale import rescale
from hwexport.quantizer.sensitivity import sensitivities
from hwexport.quantizer.settings import WIDE, Settings
from hwexport.quantizer.tables import USUAL

EXACT_PRECISION = 24
"""Multipliers for the model's own scales are as true as a float32."""
_MAX_EXACT_BITS = 32
_MAX_FINE_BITS = 44
_MAX_MASKED_BITS = 52
_MAX_WIDENED_BITS = 40


class LoweringContext:
    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        settings: Settings,
        steps: Mapping[Value, Array] | None = None,
    ) -> None:
        self.graph = model.graph
        self.calibration = calibration
        self.settings = settings
        self.demands = Demands(model, settings, calibration.samples)
        self.outputs = OutputRequirements(model, calibration)
        self.steps = dict(steps or {})
        """The tensors that need a finer step than their width gives, with that step."""
        self.table_tolerance = USUAL
        self.builder = Builder(integer=True)
        self.forms: dict[Value, Linear] = {}
        self.rounded: dict[Value, tuple[Term | None, Format]] = {}
        """The tensors that we rounded to a calibrated or chosen format, at their narrowest."""
        self.layers: dict[Node, tuple[int, Value]] = {}
        """The width of each float layer's weights, and the tensor at which its sums end."""
        self.traces: dict[Value, Array] = {}
        """The codes of integer tensors on the samples that the weights are fitted to."""
        self.fixed: dict[Value, Format] = {}
        """The formats that a scan settles for the tensors around it."""
        self._terms: dict[tuple[Value, Need], Term] = {}
        self._formats: dict[tuple[Value, Need, int], Format] = {}

    @cached_property
    def sensitivities(self) -> dict[Value, Array]:
        return sensitivities(self.calibration, self.outputs.sizes)

    def forced_format(self, x: Value) -> Format | None:
        chosen: Format | None = self.settings.chosen(self.demands.names[x], "format")
        return self.fixed.get(x, chosen)

    def is_fixed(self, x: Value) -> bool:
        """Whether the user or a scan has settled the tensor's format or width."""
        return bool(self.forced_format(x) or self.settings.chosen(self.demands.names[x], "bits"))

    def format(self, x: Value, need: Need, bits: int | None = None) -> Format:
        """The format of a tensor that has no grid of its own. It has `bits` or more."""
        key = x, need, bits or self._bits(x, need)
        if key not in self._formats:
            self._formats[key] = self.forced_format(x) or self._widened(*key)
        return self._formats[key]

    def calibrated(self, x: Value, need: Need, bits: int) -> Format:
        """The best format of just this width."""
        to = choose_format(
            self.calibration[x],
            bits,
            need,
            self.sensitivities[x],
            self._limits(x),
            self.settings.power_of_two,
            may_change_sign=x in self.demands.sums or self._is_summed_output(x),
        )
        if need.per_channel and not self.settings.power_of_two:
            return self._for_narrow_weights(x, to)
        return to

    def _is_summed_output(self, x: Value) -> bool:
        node = self.graph.producers.get(x)
        return bool(node and is_add(node) and x in self.graph.outputs)

    def requirement(self, x: Value, need: Need) -> Requirement:
        wanted = self.outputs.of(x) if need.wide else Requirement()
        if x not in self.steps:
            return wanted
        return Requirement(np.minimum(wanted.step, self.steps[x]), cover=wanted.cover)

    def small_values_matter(self, x: Value) -> bool:
        """As before a logarithm. A least-squares fit would give them up for the large ones."""
        need = self.demands.finest(x)
        steep = need.step < np.inf and self._bits(x, need) > WIDE + 4
        return x in self.steps or (steep and x not in self.demands.masked)

    def _widened(self, x: Value, need: Need, bits: int) -> Format:
        wanted = self.requirement(x, need)
        to = self.calibrated(x, need, bits)
        if wanted.cover:
            to = stretched(to, wanted.cover, _MAX_WIDENED_BITS, self.settings.power_of_two)
        coarseness = float(np.max(to.scale / wanted.step))
        if coarseness > wanted.slack and to.bits < _MAX_WIDENED_BITS:
            return to.refined(min(math.ceil(math.log2(coarseness)), _MAX_WIDENED_BITS - to.bits))
        return to

    def _for_narrow_weights(self, x: Value, to: Format) -> Format:
        reader = self.graph.sole_consumer(x)
        while reader and isinstance(reader.op, Reshape | Pool) and keeps_channels(reader):
            if isinstance(reader.op, Pool) and reader.op.kind == "sum":  # its sums are rounded anew
                return to
            reader = self.graph.sole_consumer(reader.output)
        if not reader or type(reader.op) is not Conv or reader.op.groups > 1 or to.zero.ndim:
            return to
        spare = to.bits - self.demands.weight_bits(self.demands.names[reader.output])
        return (
            eased(to, self.calibration[x], reader.op.weights, 2.0 ** (spare - 2))
            if spare > 2
            else to
        )

    def _bits(self, x: Value, need: Need) -> int:
        bits = self.demands.bits(x, need)
        bits += bits_under_mask(self.calibration[x]) if x in self.demands.masked else 0
        if bits > _MAX_MASKED_BITS:
            raise IRError(
                "the values span too wide a range; for a mask, use a constant like -10000"
            )
        if need.step < np.inf:
            stats = self.calibration[x]
            steps = 8 * max(-stats.lo.min(), stats.hi.max()) / need.step  # with sign and headroom
            widest = _MAX_EXACT_BITS if x in self.graph.inputs else _MAX_FINE_BITS
            bits = max(bits, min(int(steps).bit_length(), widest))
        return bits

    def _limits(self, x: Value) -> tuple[float, float]:
        op = self.graph.producers[x].op if x in self.graph.producers else None
        if isinstance(op, Softmax):
            return (-np.inf, 0.0) if op.log else (0.0, 1.0)
        return (op.lo.min(), op.hi.max()) if isinstance(op, Clip) else (-np.inf, np.inf)

    def operand(self, node: Node, index: int = 0) -> Term:
        x = node.inputs[index]
        return self.term(x, self.demands.of(node, x))

    def term(self, x: Value, need: Need) -> Term:
        """A real tensor as one integer tensor, rounded here if it has to be."""
        if (x, need) not in self._terms:
            outer = self.builder.origin
            self.builder.origin = self.demands.names[x]
            term = self.forms[x].as_term()
            if term is None or not self._suits(term, x, need):
                (term,) = self.in_one_format([self.forms[x]], x, need)
            if x not in self.rounded and any(end is x for _, end in self.layers.values()):
                bounds = term.value.bounds  # the sums fit as they are, but it is still a layer
                self.note_rounding(x, term, Format(term.scale, term.zero, bounds.min, bounds.max))
            self._terms[x, need] = term
            self.builder.origin = outer
        return self._terms[x, need]

    def _suits(self, term: Term, x: Value, need: Need) -> bool:
        if forced := self.forced_format(x):
            return bool(
                np.all(term.scale == forced.scale) and np.all(term.zero == forced.zero)
            ) and (forced.lo <= term.value.bounds.min and term.value.bounds.max <= forced.hi)
        varies = is_per_channel if need.per_channel else is_uniform
        pads = is_uniform(term.zero) and (term.exact or is_whole(term.zero).all())
        if self.settings.power_of_two and not term.exact and not _is_plain(term.scale, term.zero):
            return False
        return (
            varies(term.scale, term.zero)
            and bool(pads or not need.padded)
            and self._may_keep(x, need, term.value.bounds.bits, term.exact, term.scale)
        )

    def _may_keep(self, x: Value, need: Need, bits: int, exact: bool, scale: Array) -> bool:
        """Whether `x` can stay on a grid of this width, and need not be rounded."""
        if exact:
            return bits <= (64 if is_whole(scale).all() and scale.min() > 0.5 else _MAX_EXACT_BITS)
        if need.wide and self.is_from_ports(self.forms.get(x)) and bits <= _MAX_EXACT_BITS:
            return True  # a comparison may follow
        return bits <= self._bits(x, need) or bits <= self.format(x, need).bits

    def is_from_ports(self, form: Linear | None) -> bool:
        """Whether nothing has rounded a tensor since the ports."""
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
        """Put `parts` in a format that suits `x`, which takes all its values from them.

        If each channel may have its own scale, narrower parts are runs of the channels of `x`.
        """
        exact = all(part.exact for part in parts)
        grid = None if self.forced_format(x) else common_grid(parts)
        if grid and self._may_keep(x, need, grid.bits, exact, grid.scale):
            plain = _is_plain(grid.scale, grid.zero) or not self.settings.power_of_two
            if exact or (plain and (is_whole(grid.zero) or not need.padded)):
                return [replace(self.on_grid(part, grid), exact=exact) for part in parts]
        if exact and not self.forced_format(x) and (proved := self._proved_format(parts, x, need)):
            return [self.in_format(part, proved) for part in parts]
        to = self.forced_format(x) or _no_finer_than_useful(self.format(x, need), parts)
        mode: Rounding = self.settings.chosen(self.demands.names[x], "rounding") or "up"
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
        """Without a term, it is the form that `x` is about to get."""
        if x not in self.rounded or to.bits < self.rounded[x][1].bits:
            self.rounded[x] = term, to

    def _proved_format(self, parts: Sequence[Linear], x: Value, need: Need) -> Format | None:
        """Room for all that exact parts can reach, so that a quantized model needs no samples."""
        size = max(abs(end) for part in parts for end in part.range())
        widest = max((t.value.bounds.bits for part in parts for t in part.terms), default=0)
        if self.demands.bits(x, need) < WIDE or not 0 < size < np.inf or widest > 28:
            return None
        bits = max(widest + 4, EXACT_PRECISION, int(4 * size / need.step).bit_length())
        if x in self.graph.outputs:  # each of its channels gets 16 bits, as far as a port allows
            ends = (np.maximum(*map(np.abs, part.unclamped_range())).ravel() for part in parts)
            reaches = np.concatenate(list(ends))
            spread = int(size / reaches.min(where=reaches > 0, initial=size)).bit_length()
            bits = max(bits, min(WIDE + spread, _MAX_EXACT_BITS))
        top = (1 << min(bits, _MAX_FINE_BITS) - 1) - 1
        return Format.of(2.0 ** np.ceil(np.log2(size / top)), 0, -top - 1, top)

    def centered(self, term: Term) -> Term:
        """The same tensor with no zero point, as a product needs it."""
        grid = common_grid([term.linear()], through_zero=True)
        if grid is None or grid.bits > term.value.bounds.bits + 8:
            # An exact step says nothing of the precision: a constant or a flag has a huge one.
            extra = WIDE - np.frexp(term.reach.max())[1] if term.exact else 0
            if term.exact and term.value.bounds.bits > WIDE:  # it seldom uses its whole range
                extra = 10
            grid = Format.of(term.scale / 2.0 ** max(extra, 4), 0, -(1 << 62), 1 << 62)
            term = replace(term, exact=False)
        return self.on_grid(term.linear(), grid)

    def trace(self, value: Value) -> Array:
        """Run the integer graph from the tensors traced before up to `value`."""
        if value not in self.traces:
            part = between(self.builder.producers, self.traces, [value])
            codes = np.empty((self.calibration.kept, *value.shape), value.bounds.dtype)
            for some in chunks(part, len(codes)):
                codes[some] = run(part, [self.traces[x][some] for x in part.inputs])[0]
            self.traces[value] = codes
        return self.traces[value]


def _no_finer_than_useful(to: Format, parts: Sequence[Linear]) -> Format:
    """A tensor whose terms cancel holds only float noise, far below a step of any of them."""
    steps = np.concatenate([[np.inf], *(np.abs(t.scale).ravel() for p in parts for t in p.terms)])
    least = steps[steps > 0].min() * 2.0 ** -(to.bits + 4)
    if all(part.terms for part in parts) and to.scale.min() < least < np.inf:
        scale = np.maximum(to.scale, 2.0 ** math.ceil(math.log2(least)))
        nearest = np.clip(to.zero, to.lo, to.hi)  # this code keeps its value
        zero = nearest + np.rint((to.zero - nearest) * to.scale / scale)
        return Format.of(scale, zero, to.lo, to.hi)
    return to


def _is_plain(scale: Array, zero: Array) -> bool:
    """A Qm.n format."""
    return bool(np.all(np.frexp(scale)[0] == 0.5) and not zero.any())
