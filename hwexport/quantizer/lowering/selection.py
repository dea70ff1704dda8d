"""Lowers the operators that select elements in order of size: top-k and non-maximum suppression.

Each element gets a key, which is its code with its reversed index as low bits. So the keys differ,
and a maximum finds the first of equal elements. A scan takes the greatest key in each step, and
clears the keys that may no longer be taken.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Literal

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Node, Value
from hwexport.ir.ops.floating import ArgMax
from hwexport.ir.ops.movement import Take, Transpose, expand, reshape
from hwexport.ir.ops.pointwise import Binary, Constant, Select
from hwexport.ir.ops.reductions import Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.unrolling import unroll_scan
from hwexport.quantizer.formats.propagation import MAX_COORDINATE_BITS
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import combine, integers, rescale
from hwexport.quantizer.number_format import Format

_STATE_BITS = 31
"""A key that is wider than this is carried in several states."""
_MAX_UNROLLED_STEPS = 3
_RATIO_BITS = 16
"""The threshold on an overlap becomes a fraction, whose denominator has at most this many."""

_Exclusion = Callable[[Builder, Value, Sequence[Value]], Value]
"""From the flags of the elements that a step takes, and the fixed operands: flags to clear."""


def _index_bits(length: int) -> int:
    return (length - 1).bit_length()


def _index_of(builder: Builder, key: Value, length: int) -> Value:
    bits = _index_bits(length)
    high = combine(builder, [(key, 1)], shift=bits)
    return combine(builder, [(high, 1 << bits), (key, -1)], length - 1, lo=0, hi=length - 1)


def _keys(builder: Builder, x: Value) -> Value:
    """The keys along the last axis. They are positive, so zero can stand for a cleared one."""
    bits = _index_bits(x.channels)
    raised = combine(builder, [(x, 1)], 1 - x.bounds.min)
    return combine(builder, [(raised, 1 << bits)], np.arange(x.channels)[::-1])


def _kept(builder: Builder, flags: Value, x: Value, where: bool = True) -> Value:
    """`x` where the flags equal `where`, and zero elsewhere."""
    zero = builder.add(Constant(integers(0), x.shape))
    return builder.add(Select(), flags, *((x, zero) if where else (zero, x)))


def _limbs(builder: Builder, keys: Value) -> list[Value]:
    """The keys in parts that each fit a state, the lowest first."""
    if not keys.bounds.max >> _STATE_BITS:
        return [keys]
    high = combine(builder, [(keys, 1)], shift=_STATE_BITS)
    base = 1 << _STATE_BITS
    low = combine(builder, [(keys, 1), (high, -base)], lo=0, hi=base - 1)
    return [low, *_limbs(builder, high)]


def _body_input(x: Value) -> Value:
    return Value(
        x.shape, Bounds.of(min(x.bounds.min, 0), max(x.bounds.max, 0)).per_channel(x.shape)
    )


def _greatest_keys(
    builder: Builder,
    keys: Value,
    count: int,
    exclude: _Exclusion | None = None,
    fixed: Sequence[Value] = (),
) -> Value:
    """The key that each of `count` steps takes, on the last axis. It is zero once none is left."""
    body = Builder(integer=True)
    body.origin = builder.origin
    states = _limbs(builder, keys)
    limbs = list(map(_body_input, states))
    invariants = list(map(_body_input, fixed))
    left = combine(body, [(limb, 1 << _STATE_BITS * i) for i, limb in enumerate(limbs)])
    rank = len(keys.shape)
    best = body.add(Reduce("max", rank - 1), left)
    cleared = combine(body, [(left, 1), (best, -1)], 1, lo=0, hi=1)
    if exclude:
        cleared = combine(body, [(cleared, 1), (exclude(body, cleared, invariants), 1)], hi=1)
    following = [_kept(body, cleared, limb, where=False) for limb in limbs]
    graph = body.finish([*limbs, *invariants], [*following, *invariants, best])
    scan = Scan(graph, count, len(graph.inputs))
    if count > _MAX_UNROLLED_STEPS:
        found = builder.add_all(scan, *states, *fixed)[-1]
    else:
        found = unroll_scan(builder, scan, [*states, *fixed])[-1]
    return _moved(builder, reshape(builder, found, (count, *keys.shape[:-1])), 0, rank - 1)


def _moved(builder: Builder, x: Value, source: int, target: int) -> Value:
    axes = list(range(len(x.shape)))
    axes.insert(target, axes.pop(source))
    long_axes = [axis for axis in axes if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return reshape(builder, x, [x.shape[axis] for axis in axes])
    return builder.add(Transpose(tuple(axes)), x)


def lower_argmax(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    x = context.operand(node).value
    assert isinstance(op, ArgMax)
    length = x.shape[op.axis]
    last_axis = len(x.shape) - 1
    if op.count == 1:
        ranks = np.arange(length)[::-1].reshape(-1, *(1,) * (last_axis - op.axis))
        keys = combine(builder, [(x, 1 << _index_bits(length))], ranks)
        index = _index_of(builder, builder.add(Reduce("max", op.axis), keys), length)
    else:
        keys = _keys(builder, _moved(builder, x, op.axis, last_axis))
        index = _index_of(builder, _greatest_keys(builder, keys, op.count), length)
        index = _moved(builder, index, last_axis, op.axis)
    return Term.of(index, exact=True).linear()


def _coordinates(context: LoweringContext, node: Node) -> Value:
    """The codes of the boxes, from zero up. Overlaps do not depend on the scale or the origin."""
    term = context.operand(node)
    if (term.value.bounds.max - term.value.bounds.min) >> MAX_COORDINATE_BITS:
        stats = context.chooser.statistics(node.inputs[0])
        top = 1 << MAX_COORDINATE_BITS - 1
        peak = max(-stats.lo.min(), stats.hi.max()) or 1
        scale = 2.0 ** np.ceil(np.log2(4 * peak / top))
        term = context.in_format(term.linear(), Format.of(scale, 0, -top, top - 1))
    return combine(context.builder, [(term.value, 1)], -term.value.bounds.min)


def _overlapping(overlap: float, body: Builder, taken: Value, edges: Sequence[Value]) -> Value:
    """Flags for the boxes that overlap the taken one. `edges` has two starts and two stops."""
    edges = [expand(body, x, taken.shape) for x in edges]
    last_axis = len(taken.shape) - 1
    own = [body.add(Reduce("max", last_axis), _kept(body, taken, x)) for x in edges]
    kinds: tuple[Literal["min", "max"], ...] = "max", "max", "min", "min"
    common = [body.add(Binary(kind), x, y) for kind, x, y in zip(kinds, edges, own)]

    def area(box: Sequence[Value]) -> Value:
        sides = (combine(body, [(box[i + 2], 1), (box[i], -1)], lo=0) for i in (0, 1))
        return body.add(Binary("multiply"), *sides)

    # shared / (a + b - shared) > p / q, with no division
    shared = area(common)
    room = 60 - shared.bounds.max.bit_length()
    p, q = Fraction(overlap).limit_denominator(1 << min(room, _RATIO_BITS)).as_integer_ratio()
    return combine(body, [(shared, p + q), (area(edges), -p), (area(own), -p)], lo=0, hi=1)


def lower_suppress(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    assert isinstance(op, Suppress)
    axis = len(node.output.shape) - 2
    boxes = _moved(builder, _coordinates(context, node), axis + 1, axis)
    corners = [builder.add(Take(axis, np.array([i])), boxes) for i in range(4)]
    edges = [builder.add(Binary("min"), corners[i], corners[i + 2]) for i in (0, 1)]
    edges += [builder.add(Binary("max"), corners[i], corners[i + 2]) for i in (0, 1)]
    flags = rescale(builder, context.forms[node.inputs[2]], Format.of(1, 0, 0, 1))
    keys = _kept(builder, flags, _keys(builder, context.operand(node, 1).value))
    best = _greatest_keys(builder, keys, op.count, partial(_overlapping, op.overlap), edges)
    number = combine(builder, [(_index_of(builder, best, keys.channels), 1)], 1)
    found = _kept(builder, combine(builder, [(best, 1)], hi=1), number)
    return Term.of(combine(builder, [(found, 1)], -1), exact=True).linear()
