"""Chooses the format of one tensor from its statistics, its readers' `Need` and the settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.channels import keeps_channels
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import Clip, Softmax
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.quantizer.calibration.statistics import Calibration, Statistics
from hwexport.quantizer.formats.layers import LayerStructure, find_layers, is_add
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.formats.outputs import OutputRequirements, Requirement
from hwexport.quantizer.formats.ranges import bits_under_mask, choose_format, extended, smoothed
from hwexport.quantizer.formats.spectra import spectrum_weight_bits
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.settings import WIDE, Settings

MAX_EXACT_BITS = 32
"""The widest tensor that is kept exact, unless it holds whole numbers."""
MAX_FINE_BITS = 44
"""The widest format that a `Need.step` can cause."""
_MAX_MASKED_BITS = 52
_MAX_WIDENED_BITS = 40


@dataclass(frozen=True, eq=False)
class FormatChooser:
    """Formats are chosen on demand, because a tensor that stays exact needs no calibration."""

    calibration: Calibration
    settings: Settings
    layers: LayerStructure
    outputs: OutputRequirements
    max_steps: Mapping[Value, Array] = field(default_factory=dict)
    """The tensors that need a finer step than their width gives, with that step."""
    fixed: Mapping[Value, Format] = field(default_factory=dict)
    """The formats that scans impose on the tensors in and around them."""
    keeps_integers: bool = False
    """The model is an integer network, whose inputs and weights are not to be rounded."""
    _chosen: dict[tuple[Value, Need, int], Format] = field(default_factory=dict)
    _looked_up: set[Value] = field(default_factory=set)
    """The tensors whose statistics were read. All choosers of one quantization share this log."""

    @staticmethod
    def of(model: Model, calibration: Calibration, settings: Settings) -> FormatChooser:
        layers = find_layers(model, calibration.samples)
        return FormatChooser(calibration, settings, layers, OutputRequirements(model, calibration))

    def for_body(self, scan: Node) -> FormatChooser:
        """A scan's body has power-of-two scales, so that its rescales are shifts."""
        calibration = self.calibration.bodies[scan]
        ports = tuple(Port(scan.label, "float64", x.shape, ()) for x in calibration.graph.inputs)
        settings = replace(self.settings, power_of_two=True, input_formats={})
        body = FormatChooser.of(Model(calibration.graph, ports, ()), calibration, settings)
        return replace(body, _looked_up=self._looked_up)

    def with_fixed(self, formats: Mapping[Value, Format]) -> FormatChooser:
        """A copy with more fixed formats. `format` still gives the answers that it gave before."""
        return replace(self, fixed={**self.fixed, **formats}, _chosen=dict(self._chosen))

    def with_max_steps(self, steps: Mapping[Value, Array]) -> FormatChooser:
        """A copy with more limits on steps. `format` still gives the answers it gave before."""
        return replace(self, max_steps={**self.max_steps, **steps}, _chosen=dict(self._chosen))

    @property
    def graph(self) -> Graph:
        return self.calibration.graph

    def statistics(self, x: Value) -> Statistics:
        self._looked_up.add(x)
        return self.calibration[x]

    @property
    def used_statistics(self) -> bool:
        """Whether any choice so far depended on calibration."""
        return bool(self._looked_up)

    def forced_format(self, x: Value) -> Format | None:
        """The format that a scan or the user's rules impose on `x`."""
        chosen: Format | None = self.settings.chosen(self.layers.names[x], "format")
        return self.fixed.get(x, chosen)

    def has_forced_width(self, x: Value) -> bool:
        return bool(self.forced_format(x) or self.settings.chosen(self.layers.names[x], "bits"))

    def nominal_bits(self, x: Value, need: Need | None = None) -> int:
        """The width that the settings give `x`, whatever its statistics are."""
        need = need or Need()
        if need.wide:
            return WIDE
        chosen: int | None = self.settings.chosen(self.layers.names[x], "bits")
        return min((chosen or self.settings.bits) + need.extra, WIDE)

    def given_weight_bits(self, x: Value) -> int | None:
        """The width that the user gave to the weights in the layer that holds `x`."""
        chosen: int | None = self.settings.chosen(self.layers.names[x], "weight_bits")
        return chosen or self.settings.weight_bits

    def weight_bits(self, x: Value) -> int:
        """The width of the weights in the layer that holds `x`."""
        chosen: int | None = self.settings.chosen(self.layers.names[x], "weight_bits")
        usual = self.settings.weight_bits or self.settings.bits
        if x in self.layers.spectra:
            usual = spectrum_weight_bits(self.layers.spectra[x], usual)
        return chosen or usual

    def required_bits(self, x: Value, need: Need) -> int:
        """The nominal width, plus what it takes to hold a mask and to resolve `need.step`."""
        bits = self.nominal_bits(x, need)
        if x in self.layers.spectra and not self.has_forced_width(x):
            bits = max(bits, self.layers.spectra[x])
        if x in self.layers.masked:
            bits += bits_under_mask(self.statistics(x))
        if bits > _MAX_MASKED_BITS:
            raise IRError(
                "the values span too wide a range; for a mask, use a constant like -10000"
            )
        if need.step < np.inf:
            stats = self.statistics(x)
            codes = 8 * max(-stats.lo.min(), stats.hi.max()) / need.step  # with sign and headroom
            widest = MAX_EXACT_BITS if x in self.graph.inputs else MAX_FINE_BITS
            bits = max(bits, min(int(codes).bit_length(), widest))
        return bits

    def format(self, x: Value, need: Need, bits: int | None = None) -> Format:
        """The format that `x` is rounded to. Unless it is forced, it has `bits` or more."""
        key = x, need, bits or self.required_bits(x, need)
        if key not in self._chosen:
            self._chosen[key] = self.forced_format(x) or self._widened(*key)
        return self._chosen[key]

    def calibrated(self, x: Value, need: Need, bits: int) -> Format:
        """The format of exactly `bits` bits that has the least error."""
        producer = self.graph.producers.get(x)
        is_summed_output = bool(producer and is_add(producer) and x in self.graph.outputs)
        to = choose_format(
            self.statistics(x),
            bits,
            need,
            self.outputs.sensitivities[x],
            _limits(producer),
            self.settings.power_of_two,
            may_change_sign=x in self.layers.accumulators or is_summed_output,
        )
        if need.per_channel and not self.settings.power_of_two:
            return self._for_narrow_weights(x, to)
        return to

    def requirement(self, x: Value, need: Need) -> Requirement:
        """The step and the range that the outputs and `max_steps` require of `x`."""
        wanted = self.outputs.of(x) if need.wide else Requirement()
        if x not in self.max_steps:
            return wanted
        return Requirement(np.minimum(wanted.step, self.max_steps[x]), cover=wanted.cover)

    def _widened(self, x: Value, need: Need, bits: int) -> Format:
        """The calibrated format, with more bits if it does not meet the tensor's requirement."""
        wanted = self.requirement(x, need)
        to = self.calibrated(x, need, bits)
        if wanted.cover:
            to = extended(to, wanted.cover, _MAX_WIDENED_BITS, self.settings.power_of_two)
        coarseness = float(np.max(to.scale / wanted.step))
        if coarseness > wanted.slack and to.bits < _MAX_WIDENED_BITS:
            return to.refined(min(math.ceil(math.log2(coarseness)), _MAX_WIDENED_BITS - to.bits))
        return to

    def _for_narrow_weights(self, x: Value, to: Format) -> Format:
        """If `x` has over 2 bits more than the weights that read it, spend them on the weights."""
        reader = self.graph.sole_consumer(x)
        while reader and isinstance(reader.op, Reshape | Pool) and keeps_channels(reader):
            if isinstance(reader.op, Pool) and reader.op.kind == "sum":  # it gets its own format
                return to
            reader = self.graph.sole_consumer(reader.output)
        if not reader or type(reader.op) is not Conv or reader.op.groups > 1 or to.zero.ndim:
            return to
        spare = to.bits - self.weight_bits(reader.output)
        if spare <= 2:
            return to
        return smoothed(to, self.statistics(x), reader.op.weights, 2.0 ** (spare - 2))


def _limits(producer: Node | None) -> tuple[float, float]:
    """An interval that the node's result cannot leave."""
    op = producer.op if producer else None
    if isinstance(op, Softmax):
        return (-np.inf, 0.0) if op.log else (0.0, 1.0)
    return (op.lo.min(), op.hi.max()) if isinstance(op, Clip) else (-np.inf, np.inf)
