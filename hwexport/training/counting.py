"""Counts, in the integer graph, the codes that have reached the end of their range."""

from collections.abc import Sequence
from dataclasses import replace

from hwexport.ir.factors import divisors
from hwexport.ir.graph import Builder, Node, Value, results_of
from hwexport.ir.ops.movement import reshape
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.reductions import Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.quantizer.lowering.rescale import combine, integers

_COLUMNS = 64
_LEAST_STATE_BITS = 12
"""A narrower state holds a flag or the codes of a quantizer, which may well be at their limit."""
_MAX_COUNT = (1 << 31) - 1


def _count(builder: Builder, x: Value, limit: int) -> Value | None:
    ends = (1, x.bounds.max), (-1, -x.bounds.min)
    signs = [sign for sign, end in ends if end >= limit]
    if not signs:
        return None
    columns = max(n for n in divisors(x.size) if n <= _COLUMNS and (n % 16 == 0 or x.size % 16))
    x = reshape(builder, x, (x.size // columns, columns))
    flags = [(combine(builder, [(x, sign)], 1 - limit, lo=0, hi=1), 1) for sign in signs]
    sums = builder.add(Reduce("sum", 0), combine(builder, flags))
    return reshape(builder, builder.add(Reduce("sum", 1), sums), (1,))


def _total(builder: Builder, counts: Sequence[Value | None]) -> Value:
    if terms := [(count, 1) for count in counts if count]:
        return combine(builder, terms, hi=_MAX_COUNT)
    return builder.add(Constant(integers(0), (1,)))


def _state_count(builder: Builder, node: Node) -> Value:
    """The scan gets one more output, which counts the states that are at their limit in a step."""
    op = node.op
    assert isinstance(op, Scan)
    body = op.body
    inner = Builder(integer=True)
    inner.producers.update(body.producers)
    inner.origin = builder.origin
    states = zip(body.inputs[: op.states], body.outputs)
    wide = [(y, x.bounds.max) for x, y in states if x.bounds.bits >= _LEAST_STATE_BITS]
    count = _total(inner, [_count(inner, *x) for x in wide])
    if not count.bounds.max:
        return _total(builder, [])
    op = replace(op, body=inner.finish(body.inputs, (*body.outputs, count)))
    counts = results_of(op, node.inputs, integer=True)[-1]
    builder.put(replace(node, op=op, outputs=(*node.outputs, counts)))
    return reshape(builder, builder.add(Reduce("sum", 0), counts), (1,))


def saturation_count(
    builder: Builder, tensors: Sequence[tuple[Value, int]], scans: Sequence[Node] = ()
) -> Value:
    """How many elements of the tensors have at least the magnitude that is given with them.

    The states of the `scans` count too, at each of their steps.
    """
    builder.origin = ("saturated",)
    counts = [_count(builder, *x) for x in tensors]
    return _total(builder, [*counts, *(_state_count(builder, node) for node in scans)])
