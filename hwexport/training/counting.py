"""Counts, in the integer graph, the codes that have reached the end of their range."""

from collections.abc import Sequence

from hwexport.ir.factors import divisors
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import reshape
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.reductions import Reduce
from hwexport.quantizer.lowering.rescale import combine, integers

_COLUMNS = 64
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


def saturation_count(builder: Builder, tensors: Sequence[tuple[Value, int]]) -> Value:
    """How many elements of the tensors have at least the magnitude that is given with them."""
    builder.origin = ("saturated",)
    counts = [(count, 1) for x in tensors if (count := _count(builder, *x))]
    if not counts:
        return builder.add(Constant(integers(0), (1,)))
    return combine(builder, counts, hi=_MAX_COUNT)
