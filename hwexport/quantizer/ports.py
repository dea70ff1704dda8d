"""The formats of the model's inputs and outputs."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.cost import macs
from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.model import Port
from hwexport.ir.ops.floating import MASK_FLOOR, Affine, Clip, Round
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration import Statistics
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.demands import OUTPUT, is_rounded
from hwexport.quantizer.linear import Format, Term, is_whole
from hwexport.quantizer.ranges import bits_under_mask

PORT_BITS = 32
_UNLIKE = 4
_TOLERATED_LOSS = 2
"""A port keeps one scale unless that costs its finest channel more bits than this."""
_SPARE_WORK = 0.1
"""The share by which a wider port may raise the model's bit operations."""
_MAX_CLIPPED_BITS = 10
_MOST_PROBED = 4
"""Each probe runs the whole model, so only the largest ports get one."""


def type_format(dtype: str) -> Format | None:
    """The format that an integer or boolean input has by its type. Ports have 32 bits at most."""
    if dtype.startswith("float"):
        return None
    if dtype == "bool":
        return Format.of(1, 0, 0, 1)
    limits = np.iinfo(dtype.replace("64", "32"))
    return Format.of(1, 0, limits.min, limits.max)


def _roundings(graph: Graph, source: Value) -> Iterator[tuple[float, float, Round] | None]:
    """For each use of `source`: the Round that it leads to, with a gain and an offset, or None."""
    yield from [None] * (source in graph.outputs)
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
        yield from [None] * (node.output in graph.outputs)
        pending += [(user, gain, offset) for user in reversed(graph.consumers[node.output])]


def _own_format(graph: Graph, x: Value) -> tuple[Format, bool] | None:
    """The format that the model's quantizer on an input implies, and whether it is sticky."""
    uses = list(_roundings(graph, x))
    found = [use for use in uses if use]
    if not uses or len(found) < len(uses):
        return None
    # Each rounding in terms of u = gain * x + offset, which are those of the first.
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
        return Format.of(step, offset + zero, round(lo + zero), round(hi + zero)), False
    finer = 1 << max(2, 8 - int(hi - lo + 2).bit_length())
    return Format.of(1 / gain / finer, offset * finer, (lo - 1) * finer, (hi + 1) * finer), True


def _is_mask(graph: Graph, x: Value) -> bool:
    """Whether all that reads `x` is the clamp that a mask gets on its way to a softmax."""
    return x not in graph.outputs and all(
        _is_mask(graph, node.output)
        if node.op.has(Trait.MOVEMENT)
        else isinstance(node.op, Clip) and np.all(node.op.lo == 2 * MASK_FLOOR)
        for node in graph.consumers[x]
    )


def _peaks(stats: Statistics) -> Array:
    """Each channel's greatest magnitude. One that stayed zero counts as the largest."""
    peaks = np.maximum(stats.hi, -stats.lo).max(0)
    return np.where(peaks > 0, peaks, peaks.max() or 1)


def _per_channel_format(peaks: Array) -> Format:
    """Scales that are powers of two, with room for four times the peaks."""
    top = 1 << PORT_BITS - 1
    return Format.of(2.0 ** np.ceil(np.log2(4 * peaks / top)), 0, -top, top - 1)


def _are_unlike(peaks: Array, bits: int) -> bool:
    return bool(peaks.max() > peaks.min() * 2.0**bits)


def _sticky_format(context: LoweringContext, x: Value) -> Format:
    """On a binary grid, integers and halves stay what they are."""
    peaks = _peaks(context.calibration[x])
    if _are_unlike(peaks, 14) and not context.settings.power_of_two:
        return _per_channel_format(peaks)
    to = context.format(x, OUTPUT)
    scale = 2.0 ** math.ceil(math.log2(float(np.abs(to.real([to.lo, to.hi])).max()) / 2**30))
    return Format.of(scale, 0, -(1 << 30), (1 << 30) - 1)


def _bits_for_channels(context: LoweringContext, x: Value) -> int:
    """The further bits that features in unlike units need, until each has a scale of its own."""
    stats = context.calibration[x]
    weights = context.sensitivities[x]
    spans = stats.hi.max(0) - stats.lo.min(0)
    spans = np.where(spans > 0, spans, spans.max())  # a constant tells nothing of its unit
    fair = math.sqrt(weights @ np.square(spans) / weights.sum())
    whole = float(stats.hi.max() - stats.lo.min())
    unlike = len(stats.lo) > 3 and whole > _UNLIKE * fair > 0
    return math.ceil(math.log2(whole / fair)) if unlike else 0


def _copies(graph: Graph, x: Value) -> list[Value]:
    """`x`, and the tensors that hold its elements in another order."""
    found = [x]
    for y in found:
        found += (n.output for n in graph.consumers[y] if n.op.has(Trait.MOVEMENT))
    return found


def _bits_for_columns(context: LoweringContext, x: Value, bits: int) -> int:
    """The further bits for columns of unlike size that a window slides over, as in an MFCC.

    No scale can even those out, so the first layer reads the wide codes.
    """
    if not context.calibration.genuine or bits > _MAX_CLIPPED_BITS or context.is_fixed(x):
        return 0
    graph = context.graph
    readers = [n for y in _copies(graph, x) for n in graph.consumers[y] if type(n.op) is Conv]
    samples = context.calibration.samples[graph.inputs.index(x)][:256]
    ratios = [1.0]
    for axis in range(1, samples.ndim):
        others = tuple(other for other in range(samples.ndim) if other != axis)
        spans = samples.max(others).astype(np.float64) - samples.min(others)
        ratios.append(spans.max() / (np.median(spans) or np.inf))
    if not readers or len(samples) < 8 or max(ratios) < _UNLIKE:
        return 0
    affordable = _SPARE_WORK * bits * sum(map(macs, graph.nodes)) / sum(map(macs, readers))
    return min(math.ceil(math.log2(max(ratios))) + 2, int(affordable))


def _through_integers(to: Format, samples: Array) -> Format:
    """A slightly coarser step that puts whole numbers on the grid, as a mask's 1.0 must be."""
    per_unit = float(1 / to.scale)
    if is_whole(per_unit) or per_unit < 1:
        return to
    if per_unit < 256 and not np.array_equal(samples, np.rint(samples)):
        return to
    lo = float(to.real(to.lo))
    zero = to.lo - round(lo * math.floor(per_unit)) if to.zero else 0
    return Format.of(1 / math.floor(per_unit), zero, to.lo, to.hi)


def _calibrated_format(context: LoweringContext, x: Value) -> tuple[Format, bool]:
    calibration = context.calibration
    finest = context.demands.finest(x)
    need = replace(finest, per_channel=False)
    free = not context.settings.power_of_two
    if need.step < np.inf and _is_mask(context.graph, x):  # calibration may have masked nothing
        end = 2 * MASK_FLOOR / context.demands.softmax_step
        return Format.of(context.demands.softmax_step, 0, end, -end - 1), False
    if is_rounded(context.graph, x):
        return _sticky_format(context, x), True
    to = context.format(x, need)
    extra = _bits_for_channels(context, x) if finest.per_channel and free else 0
    peaks = _peaks(calibration[x])
    nominal = context.demands.bits(x, need)
    if max(to.bits, nominal + extra) > PORT_BITS + _TOLERATED_LOSS and _are_unlike(peaks, 4):
        return _per_channel_format(peaks), False
    if extra or to.bits > PORT_BITS:
        to = context.calibrated(x, need, min(max(nominal + extra + 5, to.bits), PORT_BITS))
    elif extra := _bits_for_columns(context, x, to.bits):
        to = context.calibrated(x, need, to.bits + extra)
        context.steps.update(dict.fromkeys(_copies(context.graph, x), to.scale))
    probed = sorted(context.graph.inputs, key=lambda port: -port.size)[:_MOST_PROBED]
    if calibration.genuine and to.bits <= _MAX_CLIPPED_BITS and free and x in probed:
        to = calibration.probe(x).tightened(to)
    return _through_integers(to, calibration.samples[context.graph.inputs.index(x)]), False


def lower_input(context: LoweringContext, port: Port, x: Value) -> tuple[Port, Term]:
    given = context.settings.input_formats.get(port.name) or context.forced_format(x)
    given = given or type_format(port.dtype)
    own = (given, False) if given else _own_format(context.graph, x)
    to, sticky = own or _calibrated_format(context, x)
    value = Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape))
    term = Term(value, to.scale, to.zero, exact=own is not None)
    if not own:
        context.note_rounding(x, term, to)
    port = with_format(port, term)
    return replace(port, rounding="sticky" if sticky else "even"), term


def lower_output(context: LoweringContext, y: Value) -> Term:
    """An output that was widened past a port's 32 bits gives up low bits, or else its one scale.

    It stays wide if neither keeps its faint channels, and so does one that holds a mask.
    """
    term = context.term(y, OUTPUT)
    excess = term.value.bounds.bits - PORT_BITS
    if excess <= 0 or term.exact or y not in context.rounded:
        return term
    stats = context.calibration[y]
    peaks = _peaks(stats)
    loudest = stats.rows[:, peaks >= peaks.max() / 4]
    if y in context.demands.masked and bits_under_mask(replace(stats, rows=loudest)):
        return term
    wanted = context.requirement(y, OUTPUT)
    coarsest = wanted.step * wanted.slack * 2**_TOLERATED_LOSS
    wide = context.rounded[y][1]
    to = Format.of(
        wide.scale * 2**excess, wide.zero // 2**excess, wide.lo >> excess, wide.hi >> excess
    )
    if np.any(to.scale > coarsest):
        terms = context.forms[y].terms
        known = max(map(abs, wanted.cover or [0])) / 4
        steps = (np.abs(part.scale).reshape(-1, *part.scale.shape[-1:]).min(0) for part in terms)
        useful = functools.reduce(np.minimum, steps) * 2.0 ** (PORT_BITS - 8)
        to = _per_channel_format(np.maximum(np.maximum(peaks, known), useful))
    if np.any(to.scale > coarsest):
        return term
    narrow = context.in_format(context.forms[y], to)
    context.note_rounding(y, narrow, to)
    return narrow


def with_format(port: Port, term: Term) -> Port:
    zero = float(term.zero)
    scale = tuple(term.scale.tolist()) if term.scale.ndim else float(term.scale)
    return replace(port, scale=scale, zero_point=int(zero) if zero.is_integer() else zero)
