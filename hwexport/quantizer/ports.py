"""The formats of the model's inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Graph, Value
from hwexport.ir.model import Port
from hwexport.ir.movement import Movement
from hwexport.ir.real import MASK_FLOOR, Affine, Arithmetic, Clip, Round
from hwexport.quantizer.context import Context
from hwexport.quantizer.demands import OUTPUT
from hwexport.quantizer.linear import Format, Term, is_whole

_UNLIKE = 4
_MAX_CLIPPED_BITS = 10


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
            gain, offset = gain * float(op.scale), offset * float(op.scale) + float(op.offset)
        elif isinstance(op, Round) and not (op.step.ndim or op.zero.ndim) and op.step > 0:
            yield gain / float(op.step), offset / float(op.step), op
            continue
        elif not (isinstance(op, Movement) and len(node.inputs) == 1):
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
    gain, offset, first = abs(found[0][0]), found[0][1] * np.sign(found[0][0]), found[0][2]
    ends: list[float] = []
    for own_gain, own_offset, op in found:
        sign = math.copysign(1, own_gain)
        if abs(own_gain) != gain or not is_whole(2 * (sign * own_offset - offset)):
            return None
        ends += (sign * (end - float(op.zero) - own_offset) + offset for end in (op.lo, op.hi))
    lo, hi = min(ends), max(ends)
    if not hi - lo < 1 << 24:
        return None
    alike = all(use[:2] == (gain, offset) and use[2].mode == "even" for use in found)
    if alike and (0 <= offset < 1 or is_whole(offset / 2)):
        step, zero = float(first.step) if gain == 1 / first.step else 1 / gain, float(first.zero)
        return Format.of(step, offset + zero, round(lo + zero), round(hi + zero)), False
    finer = 1 << max(2, 8 - int(hi - lo + 2).bit_length())
    return Format.of(1 / gain / finer, offset * finer, (lo - 1) * finer, (hi + 1) * finer), True


def _is_rounded(graph: Graph, x: Value) -> bool:
    """Whether the model rounds or compares `x` before any weights have touched it."""
    pending, seen = [x], {x}
    while pending:
        for node in graph.consumers[pending.pop()]:
            if isinstance(node.op, Round):
                return True
            if (
                isinstance(node.op, Movement | Affine | Clip | Arithmetic)
                and node.output not in seen
            ):
                seen.add(node.output)
                pending.append(node.output)
    return False


def _is_mask(graph: Graph, x: Value) -> bool:
    """Whether all that reads `x` is the clamp that a mask gets on its way to a softmax."""
    return x not in graph.outputs and all(
        _is_mask(graph, node.output)
        if isinstance(node.op, Movement)
        else isinstance(node.op, Clip) and np.all(node.op.lo == 2 * MASK_FLOOR)
        for node in graph.consumers[x]
    )


def _calibrated_format(context: Context, x: Value) -> tuple[Format, bool]:
    need = replace(context.demands.finest(x), per_channel=False)
    if need.step < np.inf and _is_mask(context.graph, x):  # calibration may have masked nothing
        end = 2 * MASK_FLOOR / context.demands.softmax_step
        return Format.of(context.demands.softmax_step, 0, end, -end - 1), False
    if _is_rounded(context.graph, x):  # on a binary grid, integers and halves stay what they are
        to = context.format(x, OUTPUT)
        scale = 2.0 ** math.ceil(math.log2(float(np.abs(to.real([to.lo, to.hi])).max()) / 2**30))
        return Format.of(scale, 0, -(1 << 30), (1 << 30) - 1), True
    to, stats = context.format(x, need), context.calibration[x]
    if context.demands.finest(x).per_channel and not context.settings.power_of_two:
        # A port has one scale. Features in unlike units need more bits there, until each is scaled.
        weights, spans = context.sensitivities[x], stats.hi.max(0) - stats.lo.min(0)
        fair = math.sqrt(weights @ np.square(spans) / weights.sum())
        whole = float(stats.hi.max() - stats.lo.min())
        if len(stats.lo) > 3 and whole > _UNLIKE * fair > 0:
            to = context.format(x, need, min(to.bits + math.ceil(math.log2(whole / fair)) + 5, 32))
    if (
        context.calibration.genuine
        and to.bits <= _MAX_CLIPPED_BITS
        and not context.settings.power_of_two
    ):
        to = context.calibration.probe(x).tightened(to)
    return to, False


def lower_input(context: Context, port: Port, x: Value) -> tuple[Port, Term]:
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


def with_format(port: Port, term: Term) -> Port:
    zero = float(term.zero)
    return replace(
        port, scale=float(term.scale), zero_point=int(zero) if zero.is_integer() else zero
    )
