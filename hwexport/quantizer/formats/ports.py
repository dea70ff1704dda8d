"""Chooses the formats of the model's input ports, and narrows outputs to fit a 32-bit port."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.cost import macs
from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.model import Port
from hwexport.ir.noise import noise_range
from hwexport.ir.ops.floating import MASK_FLOOR, Affine, Clip, Round
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.statistics import Statistics
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.layers import reaches_rounding
from hwexport.quantizer.formats.need import OUTPUT, Need
from hwexport.quantizer.formats.ranges import bits_under_mask
from hwexport.quantizer.formats.thresholds import only_trees_read, threshold_format
from hwexport.quantizer.formats.whole import integer_format
from hwexport.quantizer.number_format import Format, is_whole, type_format

_PORT_BITS = 32
_UNEVEN_RATIO = 4
"""Channels or columns whose ranges differ by this factor get a wider port."""
_TOLERATED_LOSS = 2
"""A port keeps a single scale unless that costs its smallest channel more bits than this."""
_MAX_ADDED_COST = 0.1
"""The share by which a wider port may raise the model's bit operations."""
_MAX_CLIPPED_BITS = 10
"""Only ports of up to this width are clipped for a finer step, or widened for their columns."""
_MAX_PROBED_PORTS = 4
"""Each clipping probe runs the whole model, so only this many ports, the largest, get one."""


@dataclass(frozen=True)
class InputFormat:
    format: Format
    exact: bool = False
    """The user, the input's type or the model's own quantizer set it, so it adds no error."""
    sticky: bool = False
    """The port rounds to odd, so that the model's own rounding afterwards is still exact."""
    max_steps: Mapping[Value, Array] = field(default_factory=dict)
    """The tensors that must keep the port's fine step on their way to the first layer."""
    crossed: tuple[int, ...] = ()
    """The features in which the port can round a likely value across a threshold of a tree."""


def _roundings(graph: Graph, source: Value) -> Iterator[tuple[float, float, Round] | None]:
    """For each use of `source`: the gain and offset on the way to a `Round`, and that `Round`.

    A use that does not lead to a `Round` gives None.
    """
    if source in graph.outputs:
        yield None
    pending = [(node, 1.0, 0.0) for node in reversed(graph.consumers[source])]
    while pending:
        node, gain, offset = pending.pop()
        op = node.op
        if isinstance(op, Affine) and not (op.scale.ndim or op.offset.ndim) and op.scale:
            gain = gain * float(op.scale)
            offset = offset * float(op.scale) + float(op.offset)
        elif isinstance(op, Round) and not (op.step.ndim or op.zero.ndim) and op.step > 0:
            yield gain / float(op.step), offset / float(op.step), op
            continue
        elif not (op.has(Trait.MOVEMENT) and len(node.inputs) == 1):
            yield None
            continue
        if node.output in graph.outputs:
            yield None
        pending += [(user, gain, offset) for user in reversed(graph.consumers[node.output])]


def own_format(graph: Graph, x: Value) -> InputFormat | None:
    """The format that the model's own quantizer implies, if every use of the input has one."""
    uses = list(_roundings(graph, x))
    found = [use for use in uses if use]
    if not uses or len(found) < len(uses):
        return None
    # Express every rounding in terms of the first one's operand, u = gain * x + offset.
    gain = abs(found[0][0])
    offset = found[0][1] * np.sign(found[0][0])
    first = found[0][2]
    ends: list[float] = []
    for own_gain, own_offset, op in found:
        sign = math.copysign(1, own_gain)
        if abs(own_gain) != gain or not is_whole(2 * (sign * own_offset - offset)):
            return None
        ends += (sign * (end - float(op.zero) - own_offset) + offset for end in (op.lo, op.hi))
    lo = min(ends)
    hi = max(ends)
    if not hi - lo < 1 << 24:
        return None
    alike = all(use[:2] == (gain, offset) and use[2].mode == "even" for use in found)
    if alike and (0 <= offset < 1 or is_whole(offset / 2)):
        step = float(first.step) if gain == 1 / first.step else 1 / gain
        zero = float(first.zero)
        to = Format.of(step, offset + zero, round(lo + zero), round(hi + zero))
        return InputFormat(to, exact=True)
    finer = 1 << max(2, 8 - int(hi - lo + 2).bit_length())
    to = Format.of(1 / gain / finer, offset * finer, (lo - 1) * finer, (hi + 1) * finer)
    return InputFormat(to, exact=True, sticky=True)


def _is_mask(graph: Graph, x: Value) -> bool:
    """Whether `x` is read only by the clamp that a mask gets on its way to a softmax."""
    return x not in graph.outputs and all(
        _is_mask(graph, node.output)
        if node.op.has(Trait.MOVEMENT)
        else isinstance(node.op, Clip) and np.all(node.op.lo == 2 * MASK_FLOOR)
        for node in graph.consumers[x]
    )


def _peaks(stats: Statistics) -> Array:
    """Each channel's greatest magnitude. A channel that stayed zero gets the largest peak."""
    peaks = np.maximum(stats.hi, -stats.lo).max(0)
    return np.where(peaks > 0, peaks, peaks.max() or 1)


def _per_channel_format(peaks: Array) -> Format:
    """A 32-bit format with a power-of-two scale for each channel, and headroom of 4 times."""
    top = 1 << _PORT_BITS - 1
    return Format.of(2.0 ** np.ceil(np.log2(4 * peaks / top)), 0, -top, top - 1)


def _are_uneven(peaks: Array, bits: int) -> bool:
    return bool(peaks.max() > peaks.min() * 2.0**bits)


def _sticky_format(chooser: FormatChooser, x: Value) -> Format:
    """A fine format for an input that the model rounds. Integers and halves stay exact on it."""
    peaks = _peaks(chooser.statistics(x))
    if _are_uneven(peaks, 14) and not chooser.settings.power_of_two:
        return _per_channel_format(peaks)
    to = chooser.format(x, OUTPUT)
    scale = 2.0 ** math.ceil(math.log2(float(np.abs(to.real([to.lo, to.hi])).max()) / 2**30))
    return Format.of(scale, 0, -(1 << 30), (1 << 30) - 1)


def _bits_for_channels(chooser: FormatChooser, x: Value) -> int:
    """The extra bits for features in different units, until a rescale gives each its own scale."""
    stats = chooser.statistics(x)
    weights = chooser.outputs.sensitivities[x]
    spans = stats.hi.max(0) - stats.lo.min(0)
    spans = np.where(spans > 0, spans, spans.max())  # a constant channel's unit is unknown
    typical = math.sqrt(weights @ np.square(spans) / weights.sum())
    whole = float(stats.hi.max() - stats.lo.min())
    uneven = len(stats.lo) > 3 and whole > _UNEVEN_RATIO * typical > 0
    return math.ceil(math.log2(whole / typical)) if uneven else 0


def _copies(graph: Graph, x: Value) -> list[Value]:
    """`x`, and the tensors that hold its elements in another order."""
    found = [x]
    for y in found:
        found += (n.output for n in graph.consumers[y] if n.op.has(Trait.MOVEMENT))
    return found


def _bits_for_columns(chooser: FormatChooser, x: Value, bits: int) -> int:
    """The extra bits for columns of very different size under a convolution, as in an MFCC.

    Per-channel scales cannot equalize columns, so the first layer reads the wide codes.
    """
    if not chooser.calibration.from_user or bits > _MAX_CLIPPED_BITS or chooser.has_forced_width(x):
        return 0
    graph = chooser.graph
    readers = [n for y in _copies(graph, x) for n in graph.consumers[y] if type(n.op) is Conv]
    samples = chooser.calibration.samples[graph.inputs.index(x)][:256]
    ratios = [1.0]
    for axis in range(1, samples.ndim):
        others = tuple(other for other in range(samples.ndim) if other != axis)
        spans = samples.max(others).astype(np.float64) - samples.min(others)
        ratios.append(spans.max() / (np.median(spans) or np.inf))
    if not readers or len(samples) < 8 or max(ratios) < _UNEVEN_RATIO:
        return 0
    affordable = _MAX_ADDED_COST * bits * sum(map(macs, graph.nodes)) / sum(map(macs, readers))
    return min(math.ceil(math.log2(max(ratios))) + 2, int(affordable))


def _with_exact_integers(to: Format, samples: Array) -> Format:
    """Coarsen the step slightly so that whole numbers, such as a mask's 1.0, are exact."""
    per_unit = float(1 / to.scale)
    if is_whole(per_unit) or per_unit < 1:
        return to
    if per_unit < 256 and not np.array_equal(samples, np.rint(samples)):
        return to
    lo = float(to.real(to.lo))
    zero = to.lo - round(lo * math.floor(per_unit)) if to.zero else 0
    return Format.of(1 / math.floor(per_unit), zero, to.lo, to.hi)


def _calibrated_format(chooser: FormatChooser, x: Value, finest: Need) -> InputFormat:
    graph = chooser.graph
    calibration = chooser.calibration
    need = replace(finest, per_channel=False)
    any_scale = not chooser.settings.power_of_two
    if need.step < np.inf and _is_mask(graph, x):  # the samples may have masked nothing
        step = chooser.settings.softmax_step
        end = 2 * MASK_FLOOR / step
        return InputFormat(Format.of(step, 0, end, -end - 1))
    if reaches_rounding(graph, x):
        return InputFormat(_sticky_format(chooser, x), sticky=True)
    to = chooser.format(x, need)
    extra = _bits_for_channels(chooser, x) if finest.per_channel and any_scale else 0
    peaks = _peaks(chooser.statistics(x))
    nominal = chooser.nominal_bits(x, need)
    if max(to.bits, nominal + extra) > _PORT_BITS + _TOLERATED_LOSS and _are_uneven(peaks, 4):
        return InputFormat(_per_channel_format(peaks))
    max_steps = {}
    if extra or to.bits > _PORT_BITS:
        to = chooser.calibrated(x, need, min(max(nominal + extra + 5, to.bits), _PORT_BITS))
    elif extra := _bits_for_columns(chooser, x, to.bits):
        to = chooser.calibrated(x, need, to.bits + extra)
        max_steps = dict.fromkeys(_copies(graph, x), to.scale)
    probed = sorted(graph.inputs, key=lambda port: -port.size)[:_MAX_PROBED_PORTS]
    if calibration.from_user and to.bits <= _MAX_CLIPPED_BITS and any_scale and x in probed:
        to = calibration.clipping_probe(x).tightened(to)
    to = _with_exact_integers(to, calibration.samples[graph.inputs.index(x)])
    return InputFormat(to, max_steps=max_steps)


def given_format(chooser: FormatChooser, port: Port, x: Value) -> Format | None:
    """The format that a noise port has, that the user gave, or that the input's type implies."""
    if port.noise:
        return Format.of(port.scale, port.zero_point, *noise_range(port))
    given = chooser.settings.input_formats.get(port.name) or chooser.forced_format(x)
    return given or type_format(port.dtype)


def input_format(chooser: FormatChooser, port: Port, x: Value, finest: Need) -> InputFormat:
    """The user's format comes first, then the type's, the model's own, and a calibrated one."""
    if given := given_format(chooser, port, x):
        return InputFormat(given, exact=True)
    if only_trees_read(chooser.graph, x):
        to, sticky, crossed = threshold_format(chooser, port, x)
        return InputFormat(to, exact=True, sticky=sticky, crossed=crossed)
    if own := own_format(chooser.graph, x):
        return own
    if chooser.keeps_integers and not chooser.has_forced_width(x):
        stats = chooser.statistics(x)
        return InputFormat(integer_format(stats.lo.min(), stats.hi.max()), exact=True)
    return _calibrated_format(chooser, x, finest)


def narrowed_output_format(
    chooser: FormatChooser, y: Value, wide: Format, bits: int, scales: Sequence[Array]
) -> Format | None:
    """A 32-bit format for an output that was widened to `bits` bits in the format `wide`.

    The output loses its low bits, or else gets a scale for each channel. The result is None if it
    fits already, if it holds a mask, or if neither way resolves its smallest channels. `scales`
    are those of the integer tensors that the output is summed from.
    """
    excess = bits - _PORT_BITS
    if excess <= 0:
        return None
    stats = chooser.statistics(y)
    peaks = _peaks(stats)
    largest = stats.rows[:, peaks >= peaks.max() / 4]
    if y in chooser.layers.masked and bits_under_mask(replace(stats, rows=largest)):
        return None
    wanted = chooser.requirement(y, OUTPUT)
    coarsest = wanted.step * wanted.slack * 2**_TOLERATED_LOSS
    to = Format.of(
        wide.scale * 2**excess, wide.zero // 2**excess, wide.lo >> excess, wide.hi >> excess
    )
    if np.any(to.scale > coarsest):
        known = max(map(abs, wanted.cover or [0])) / 4
        steps = (np.abs(scale).reshape(-1, *scale.shape[-1:]).min(0) for scale in scales)
        useful = functools.reduce(np.minimum, steps) * 2.0 ** (_PORT_BITS - 8)
        to = _per_channel_format(np.maximum(np.maximum(peaks, known), useful))
    return None if np.any(to.scale > coarsest) else to
